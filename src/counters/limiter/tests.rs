//! Payments and tickets, on the memory store. The stores' own tests show that Redis counts alike.

use std::sync::Arc;

use jiff::tz::TimeZone;
use tokio::task::LocalSet;

use super::live::Limiter;
use super::settlement::Settlement;
use super::ticket::{ClaimKeeper, DamagedTicket, Ticket};
use super::verdict::{Ending, Paid, ResponseStatus, Verdict};
use crate::counters::credits::Grant;
use crate::counters::operation::HoldId;
use crate::counters::{Store, StoreSettings};
use crate::policy::algorithm::{Algorithm, CalendarUnit, DAY, HOUR, Limit, Window};
use crate::policy::{Allowance, Charge, Charges, ClientId, Mode, Terms, Tier};

fn answered(status: u16, cost: Option<u64>) -> Ending {
    Ending {
        stated: cost.map(|cost| (None, cost)).into_iter().collect(),
        ..Ending::of(ResponseStatus::Answered(status))
    }
}

fn with_limiter(test: impl AsyncFnOnce(Limiter)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        test(Limiter::new(&Store::open(&StoreSettings::default(), Default::default()).unwrap())).await;
    });
}

fn charge_on(rule: &str, allowance: Allowance, terms: Terms, cost: u64) -> Charge {
    Charge::new(0, Arc::new(Tier::new(rule, allowance, terms)), ClientId::of([("user", "a")]), cost)
}

fn ten_a_year() -> Allowance {
    Allowance::Rate(Limit {
        algorithm: Algorithm::TokenBucket,
        window: Window::Span(365 * DAY),
        rate: 10,
        capacity: 10,
    })
}

fn plain(cost: u64) -> Charge {
    charge_on("plain", ten_a_year(), Terms::default(), cost)
}

fn held(cost: u64) -> Charge {
    let mut charge = charge_on("held", ten_a_year(), Terms { count_status: vec![200..=299], ..Terms::default() }, cost);
    charge.lifetime = Some(HOUR);
    charge
}

/// The units, credits and overage of each cost.
fn figures<'a>(paid: impl IntoIterator<Item = Paid<'a>>) -> Vec<[u64; 3]> {
    paid.into_iter().map(|paid| [paid.units, paid.credits, paid.overage]).collect()
}

#[test]
fn a_cost_that_is_cut_or_has_no_counter_is_reported_whole() {
    with_limiter(async |limiter| {
        let mut unlimited = plain(7);
        unlimited.mode = Mode::Unlimited;
        let verdict = limiter.decide(Charges::from(vec![unlimited, plain(500), plain(0)]).into(), None).await;
        assert_eq!(figures(verdict.paid()), [[7, 0, 0], [500, 0, 0]]);
        let used: Vec<_> = verdict.entries().map(|(_, standing)| standing.map(|it| it.used)).collect();
        assert_eq!(used, [None, Some(10), Some(10)]);
    });
}

#[test]
fn a_refused_request_pays_only_what_is_forced() {
    with_limiter(async |limiter| {
        let mut forced = plain(11);
        forced.mode = Mode::Forced;
        let verdict = limiter.decide(Charges::from(vec![held(1), forced]).into(), None).await;
        assert_eq!(figures(verdict.paid()), [[11, 0, 0]]);
    });
}

#[test]
fn held_costs_are_reported_however_the_request_ends() {
    for (ending, expected) in [
        (answered(200, Some(20)), [20, 3, 7]),
        (answered(404, Some(20)), [0; 3]),
        (Ending::of(ResponseStatus::GatewayError), [0; 3]),
        (Ending { stated: [(Some(0), 1)].into(), ..Ending::default() }, [1, 0, 0]),
        (Ending::default(), [4, 0, 0]),
    ] {
        with_limiter(async |limiter| {
            let mut charge = held(4);
            charge.overage = true;
            limiter.add_credits(&[held(1)], &Grant { amount: 3, ..Grant::default() }, String::new()).await.unwrap();
            let mut verdict = limiter.decide(Charges::from(vec![plain(1), charge]).into(), None).await;
            limiter.settle(&mut verdict, &ending).await;
            assert_eq!(figures(verdict.paid()), [[1, 0, 0], expected], "{ending:?}");
        });
    }
}

#[test]
fn costs_are_settled_once_and_permits_last() {
    with_limiter(async |limiter| {
        let permit = charge_on("permits", Allowance::Concurrency(1), Terms::default(), 1);
        let used = async || {
            (limiter.standing(permit.clone()).await.unwrap().used, limiter.standing(held(1)).await.unwrap().used)
        };
        let mut verdict = limiter.decide(Charges::from(vec![permit.clone(), held(4)]).into(), None).await;
        limiter.settle_costs(&mut verdict, &answered(200, Some(2))).await;
        assert_eq!(used().await, (1, 2));
        limiter.settle(&mut verdict, &answered(200, Some(9))).await;
        assert_eq!((used().await, figures(verdict.paid())), ((0, 2), vec![[2, 0, 0]]));
    });
}

#[test]
fn a_door_that_sees_no_response_pays_at_once() {
    with_limiter(async |limiter| {
        assert!(charge_on("permits", Allowance::Concurrency(1), Terms::default(), 1).paid_at_once().is_none());
        let mut verdict = limiter.decide(Charges::from(vec![held(4).paid_at_once().unwrap()]).into(), None).await;
        limiter.settle(&mut verdict, &Ending::of(ResponseStatus::GatewayError)).await;
        assert_eq!(limiter.standing(held(1)).await.unwrap().used, 4);
    });
}

#[test]
fn a_ticket_is_settled_once() {
    with_limiter(async |limiter| {
        let permit = charge_on("permits", Allowance::Concurrency(1), Terms::default(), 1);
        let mut verdict = limiter.decide(Charges::from(vec![plain(1), permit.clone(), held(4)]).into(), None).await;
        let ticket: Ticket = limiter.issue_ticket(&mut verdict, HOUR, b"note").to_string().parse().unwrap();
        limiter.settle(&mut verdict, &Ending::default()).await;
        assert_eq!((figures(verdict.paid()), ticket.note()), (vec![[1, 0, 0]], &b"note"[..]));
        let used = async || {
            (limiter.standing(permit.clone()).await.unwrap().used, limiter.standing(held(1)).await.unwrap().used)
        };
        assert_eq!(used().await, (1, 4));

        assert!(
            matches!(limiter.settle_ticket(&ticket, 200, Some(2)).await, Settlement::Settled(paid) if figures(paid.clone()) == [[2, 0, 0]])
        );
        assert!(matches!(limiter.settle_ticket(&ticket, 200, Some(2)).await, Settlement::AlreadySettled));
        assert_eq!(used().await, (0, 2));
    });
}

#[test]
fn a_ticket_is_settled_once_up_to_an_hour_after_it_has_lapsed() {
    with_limiter(async |limiter| {
        for (age, is_in_time) in [(0, true), (2 * HOUR - 10_000, true), (2 * HOUR, false)] {
            let ticket: Ticket = limiter.issue_ticket(&mut Verdict::default(), HOUR, b"note");
            let ticket = Ticket { issued: ticket.issued - age, ..ticket };
            match [limiter.settle_ticket(&ticket, 200, None).await, limiter.settle_ticket(&ticket, 200, None).await] {
                [Settlement::Settled(_), Settlement::AlreadySettled] => assert!(is_in_time),
                [Settlement::Lapsed, Settlement::Lapsed] => assert!(!is_in_time),
                other => panic!("{other:?}"),
            }
        }
    });
}

fn sample_ticket() -> Ticket {
    let berlin = TimeZone::get("Europe/Berlin").unwrap();
    let limits = [
        (Algorithm::FixedWindow, Window::Calendar(CalendarUnit::BillingMonth(31), berlin)),
        (Algorithm::FixedWindow, Window::Calendar(CalendarUnit::Week, TimeZone::UTC)),
        (Algorithm::SlidingWindowRing { slots: 7 }, Window::Span(HOUR)),
    ];
    let terms = Terms { count_status: vec![200..=299], response_costs: true, ..Terms::default() };
    let charges = limits.into_iter().map(|(algorithm, window)| {
        charge_on("rule", Allowance::Rate(Limit { algorithm, window, rate: 10, capacity: 10 }), terms.clone(), 3)
    });
    Ticket {
        hold: HoldId(7),
        issued: DAY,
        lifetime: HOUR,
        charges: charges.enumerate().collect(),
        note: b"note".to_vec(),
        keeper: ClaimKeeper::EarlierRelease,
    }
}

#[test]
fn a_ticket_of_version_1_keeps_its_meaning() {
    let (text, expected) = (include_str!("ticket-v1.txt").trim(), sample_ticket());
    assert_eq!(expected.to_string(), text);
    let ticket: Ticket = text.parse().unwrap();
    assert_eq!(ticket.to_string(), text);
    for ((_, read), (_, written)) in ticket.charges.iter().zip(&expected.charges) {
        assert!(read.tier.shares_counter_with(&written.tier) && read.tier.terms == written.tier.terms);
    }
}

#[test]
fn any_change_to_a_ticket_is_noticed() {
    let text = sample_ticket().to_string();
    for index in 0..text.len() {
        let other = if &text[index..=index] == "A" { "B" } else { "A" };
        for damaged in [&text[..index], &format!("{}{other}{}", &text[..index], &text[index + 1..])] {
            assert_eq!(damaged.parse::<Ticket>().err(), Some(DamagedTicket), "{damaged}");
        }
    }
}

#[test]
fn each_label_is_first_once() {
    with_limiter(async |limiter| {
        for (label, is_first) in [("80", true), ("80", false), ("100", true), ("80", false)] {
            assert_eq!(limiter.first_in_window(&plain(1), label).await, Ok(is_first));
        }
    });
}
