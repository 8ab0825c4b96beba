use std::time::Duration;

use tokio::time::Instant;

use super::busy::BusyCounters;
use super::lease::{Lease, ROUND, Step, Unanswered, is_leasable};
use crate::counters::CounterUpdate;
use crate::counters::stamp::LeaseRequest;
use crate::policy::algorithm::{Algorithm, HOUR, Limit, Window};
use crate::policy::{Allowance, Charge, ClientId, Standing, Terms, Tier};

fn update(algorithm: Algorithm, rate: u64, terms: Terms) -> CounterUpdate {
    let limit = Limit { algorithm, window: Window::Span(HOUR), rate, capacity: rate };
    (&Charge::new(0, Tier::new("rule", Allowance::Rate(limit), terms).into(), ClientId::default(), 1)).into()
}

fn plain() -> CounterUpdate {
    update(Algorithm::FixedWindow, 10_000_000, Terms::default())
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn asked(lease: &mut Lease, now: Instant) -> LeaseRequest {
    let Step::Ask(_, request) = lease.next_step(false, now) else { panic!("it asks nothing") };
    request
}

fn granted(request: LeaseRequest) -> Result<Standing, Unanswered> {
    let leased = request.want.max(request.keep);
    Ok(Standing {
        leased,
        used: leased,
        held: leased,
        wait: if request.want > 0 { 3_000 } else { 0 },
        ..Standing::default()
    })
}

fn held(update: &CounterUpdate, now: Instant) -> Lease {
    let mut lease = Lease::wanted(update, 8, now, now);
    let request = asked(&mut lease, now);
    lease.hear(request, granted(request), now);
    lease
}

#[test]
fn ten_requests_a_second_make_a_counter_busy_and_five_do_not() {
    for (pause, is_busy) in [(100, true), (200, false)] {
        let (busy, start) = (BusyCounters::default(), Instant::now());
        assert_eq!((0..50).any(|n| busy.count(plain().counter(), start + millis(n * pause)).is_some()), is_busy);
    }
}

#[test]
fn logs_queues_shadows_holds_overage_and_small_limits_are_not_leased() {
    assert!(is_leasable(&plain()) && is_leasable(&update(Algorithm::TokenBucket, 400, Terms::default())));
    for never in [
        update(Algorithm::SlidingWindowLog, 100_000, Terms::default()),
        update(Algorithm::SlidingWindowRing { slots: 5 }, 100_000, Terms::default()),
        update(Algorithm::LeakyBucket, 100_000, Terms::default()),
        update(Algorithm::TokenBucket, 399, Terms::default()),
        update(Algorithm::TokenBucket, 100_000, Terms { shadow: true, ..Terms::default() }),
        update(Algorithm::TokenBucket, 100_000, Terms { count_status: vec![401..=401], ..Terms::default() }),
        CounterUpdate { overage: true, ..plain() },
    ] {
        assert!(!is_leasable(&never), "{never:?}");
    }
}

#[test]
fn a_steady_client_never_misses_and_holds_about_a_seconds_use_even_far_from_redis() {
    for (per_second, round_trip) in [(10, 1), (10, 70), (1_000, 70), (1_000, 200)] {
        let (update, start) = (plain(), Instant::now());
        let (mut lease, mut under_way, mut calls) = (Lease::wanted(&update, 8, start, start), None, 0);
        for time in 0..20_000 {
            let (now, is_warm) = (start + millis(time), time >= 5_000);
            if let Some((_, request)) = under_way.take_if(|&mut (answered, _)| answered == time) {
                lease.hear(request, granted(request), now);
            }
            if time.is_multiple_of(1_000 / per_second) {
                match lease.draw(&update, now) {
                    Some(_) => lease.conclude(1, true),
                    None if is_warm => panic!("a miss at {time} ms, with {per_second} a second, {round_trip} ms away"),
                    None => lease.note_miss(&update, now),
                }
            }
            if (lease.becomes_urgent(now) || time.is_multiple_of(ROUND.as_millis() as u64))
                && let Step::Ask(_, request) = lease.next_step(false, now)
            {
                assert!(!is_warm || (per_second..=per_second * 3 / 2).contains(&request.want), "{request:?}");
                (under_way, calls) = (Some((time + round_trip, request)), calls + u64::from(is_warm));
            }
        }
        assert!(calls <= 15 * 1_000 / (800 - 2 * round_trip), "{calls} calls");
    }
}

#[test]
fn an_idle_lease_is_returned_with_what_was_spent_and_then_forgotten() {
    let (update, start) = (plain(), Instant::now());
    let mut lease = held(&update, start);
    assert_eq!(lease.draw(&update, start).map(|standing| standing.used), Some(1));
    lease.conclude(1, true);
    let later = start + millis(500);
    let request = asked(&mut lease, later);
    assert_eq!((request.spent, request.keep, request.want), (1, 0, 0));
    assert_eq!(lease.draw(&update, later), None);

    lease.hear(request, Err(Unanswered { may_have_run: true }), later);
    assert_eq!(asked(&mut lease, later), request);
    lease.hear(request, granted(request), later);
    assert!(matches!(lease.next_step(false, later), Step::Forget));
}

#[test]
fn what_an_undecided_request_has_drawn_is_kept_when_the_rest_is_returned() {
    let (update, now) = (plain(), Instant::now());
    let mut lease = held(&update, now);
    lease.draw(&update, now).unwrap();
    lease.end(now);
    let request = asked(&mut lease, now);
    assert_eq!((request.spent, request.keep), (0, 1));
    lease.hear(request, granted(request), now);
    lease.conclude(1, true);
    let request = asked(&mut lease, now);
    assert_eq!((request.spent, request.keep), (1, 0));
}

#[test]
fn a_lease_serves_its_own_limit_alone_and_for_less_than_a_second() {
    let now = Instant::now();
    let mut lease = held(&plain(), now);
    assert!(lease.draw(&plain(), now + millis(900)).is_some());
    assert_eq!(lease.draw(&update(Algorithm::FixedWindow, 9_000_000, Terms::default()), now), None);
    assert_eq!(lease.draw(&plain(), now + millis(1_000)), None);
}
