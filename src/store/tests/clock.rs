//! Clocks that jump, calendars and leases.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::*;

const WINDOW: Millis = 60_000;

#[test]
fn a_clock_that_steps_back_and_returns_frees_nothing() {
    let mut twins = Twins::start();
    for algorithm in ALGORITHMS {
        // The first step back crosses the edge of a window.
        for now in [START + 1_000, START + 30_000] {
            twins.empty();
            let meter = meter(limit(algorithm, 60, WINDOW));
            let passes = [now, now - 2_000, now - 1, now].map(|time| twins.passes(time, &meter));
            assert_eq!(passes, [60, 0, 0, 0], "{algorithm:?}");
        }
    }
}

#[test]
fn a_clock_that_returns_from_an_hour_ahead_blocks_nobody_for_more_than_two_windows() {
    let mut twins = Twins::start();
    for algorithm in ALGORITHMS {
        for now in [START, START + 30_000, START + WINDOW - 1] {
            twins.empty();
            let meter = meter(limit(algorithm, 5, WINDOW));
            assert_eq!(twins.passes(now + HOUR, &meter), 5);
            let refused = twins.decide(now, &meter, 1);
            assert!(refused.refusal.is_some() && refused.wait <= 2 * WINDOW, "{algorithm:?}: {refused:?}");
            assert_eq!(twins.passes(now + refused.wait - 1, &meter), 0, "{algorithm:?}");
            assert_ne!(twins.passes(now + refused.wait, &meter), 0, "{algorithm:?}");
        }
    }
}

fn at(time: &str) -> Millis {
    time.parse::<Timestamp>().unwrap().as_millisecond() as Millis
}

fn once_per(unit: CalendarUnit) -> Arc<Meter> {
    let window = Window::Calendar(unit, TimeZone::get("Europe/Berlin").unwrap());
    meter(Limit { window, ..limit(Algorithm::FixedWindow, 1, DAY) })
}

#[test]
fn calendar_windows_reset_at_local_midnight() {
    let mut twins = Twins::start();
    for (unit, start, hours) in [
        (CalendarUnit::Day, "2027-03-28T00:00+01", 23),
        (CalendarUnit::Day, "2027-10-31T00:00+02", 25),
        (CalendarUnit::Week, "2027-03-22T00:00+01", 7 * 24 - 1),
        (CalendarUnit::Month, "2027-02-01T00:00+01", 28 * 24),
        (CalendarUnit::Month, "2028-02-01T00:00+01", 29 * 24),
    ] {
        twins.empty();
        let (meter, start, length) = (once_per(unit), at(start), hours * HOUR);
        assert_eq!(twins.decide(start, &meter, 1).reset, length);
        assert_eq!(twins.decide(start + length - 1, &meter, 1).wait, 1);
        assert_eq!(twins.passes(start + length, &meter), 1);
    }
}

#[test]
fn a_gateway_whose_clock_is_in_another_day_is_told_the_time_and_charges_nothing() {
    let mut twins = Twins::start();
    let postings = [posting(&once_per(CalendarUnit::Day), "client", 1)];
    let mut call = Call::new("test:v1:", Clock::Redis { estimate: wall_clock() - 2 * DAY }, 1);
    call.add(Operation::Decide, HoldId::default(), &postings);
    let (command, layout) = call.command(true);
    let reply: Vec<u8> = command.query(&mut twins.redis).unwrap();
    let reply = Reply::parse(&reply, layout).unwrap();
    assert!(!reply.has_run && reply.now.abs_diff(wall_clock()) < HOUR);
    assert_eq!(twins.server.query::<u64>("DBSIZE"), 0);
}

#[test]
fn a_hold_in_redis_lapses_unless_it_is_renewed() {
    let mut twins = Twins::start();
    let meter = Arc::new(Meter::new("rule", Allowance::Concurrency(1), Terms::default()));
    let place: Postings = [posting(&meter, "client", 1)].into_iter().collect();
    let mut run =
        |now, operation, hold| twins.in_redis(now, &[(operation, HoldId(hold), place.clone())])[0][0].unwrap().refusal;
    assert_eq!(run(START, Operation::Decide, 1), None);
    run(START + 10_000, Operation::Renew, 1);
    assert_eq!(run(START + 10_000 + LEASE - 1, Operation::Decide, 2), Some(Refusal::Held));
    assert_eq!(run(START + 10_000 + LEASE, Operation::Decide, 2), None);
    // Giving back the lapsed hold does not free the new one's place.
    run(START + 10_000 + LEASE, Operation::Settle, 1);
    assert_eq!(run(START + 10_000 + LEASE, Operation::Decide, 3), Some(Refusal::Held));
}
