//! What slips do to a folio and its ledger, and the stored forms of both.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::database::key_of;
use super::folio::Folio;
use super::slip::{Run, Slip, Split};
use super::tab::Tab;
use crate::books::{EntryKind, FolioKey};
use crate::counters::CounterUpdate;
use crate::counters::credits::Grant;
use crate::policy::algorithm::{Algorithm, DAY, Limit, Millis, Window};
use crate::policy::{Allowance, ClientId, Terms, Tier};

const NOON: Millis = 20_000 * DAY + DAY / 2;

fn daily() -> Arc<Tier> {
    let limit = Limit { algorithm: Algorithm::FixedWindow, window: Window::Span(DAY), rate: 10, capacity: 10 };
    Arc::new(Tier::new("daily", Allowance::Rate(limit), Terms::default()))
}

fn key() -> FolioKey {
    key_of(&CounterUpdate::on(daily(), ClientId::of([("user", "ada")])))
}

fn granted(amount: i64, expires: Option<Millis>) -> Folio {
    let mut folio = Folio::default();
    folio.ledger.grant(&Grant { amount, expires, ..Grant::default() }, NOON);
    folio
}

/// Units that were served without the store.
fn late(tab: u64, number: u64, time: Millis, units: u64) -> Slip {
    let mut slip = Slip::new(tab, number, time);
    slip.add(Run { time, capacity: 10, late: units, ..Run::default() }, "", false);
    slip
}

fn post(folio: &mut Folio, slip: &Slip) -> Split {
    folio.post(&daily(), slip, |time| time, slip.time)
}

fn used_credits_and_debt(folio: &Folio, now: Millis) -> (u64, u64, Option<u64>) {
    let standing = folio.standing(&daily(), now);
    (standing.used, standing.credits, standing.debt)
}

fn entries(folio: &Folio) -> Vec<(EntryKind, i64, i64)> {
    folio.ledger.entries.iter().map(|entry| (entry.kind, entry.amount, entry.balance)).collect()
}

#[test]
fn the_limit_pays_first_then_credits_and_the_rest_is_owed() {
    let mut folio = granted(5, None);
    assert_eq!(post(&mut folio, &late(1, 1, NOON, 18)), Split { credits: 8, overage: 0 });
    assert_eq!(used_credits_and_debt(&folio, NOON), (10, 0, Some(3)));

    assert_eq!(post(&mut folio, &late(1, 2, NOON + DAY, 4)), Split::default());
    assert_eq!(used_credits_and_debt(&folio, NOON + DAY), (4, 0, Some(3)));
    folio.ledger.grant(&Grant { amount: 7, ..Grant::default() }, NOON + DAY);
    assert_eq!(used_credits_and_debt(&folio, NOON + DAY), (4, 4, Some(0)));
}

#[test]
fn overage_takes_the_place_of_a_debt() {
    let (mut folio, mut slip) = (granted(5, None), late(1, 1, NOON, 18));
    slip.runs[0].has_overage = true;
    assert_eq!(post(&mut folio, &slip), Split { credits: 5, overage: 3 });
    assert_eq!(folio.standing(&daily(), NOON).debt, Some(0));
}

#[test]
fn a_slip_counts_once_and_is_told_the_same_each_time() {
    let (mut folio, first) = (granted(50, None), late(1, 1, NOON, 12));
    assert_eq!([post(&mut folio, &first), post(&mut folio, &first)], [Split { credits: 2, overage: 0 }; 2]);
    post(&mut folio, &late(2, 1, NOON, 1));
    post(&mut folio, &late(1, 2, NOON, 1));
    post(&mut folio, &first);
    assert_eq!(used_credits_and_debt(&folio, NOON), (10, 46, Some(0)));
}

#[test]
fn what_was_served_before_a_reset_or_in_an_earlier_window_is_not_counted_after() {
    let mut folio = Folio::default();
    post(&mut folio, &late(1, 1, NOON, 3));
    post(&mut folio, &late(2, 1, NOON - DAY, 4));
    assert_eq!(folio.standing(&daily(), NOON).used, 3);

    folio.clear(&daily(), NOON + 10);
    post(&mut folio, &late(3, 1, NOON + 9, 5));
    post(&mut folio, &late(1, 2, NOON + 11, 1));
    assert_eq!(folio.standing(&daily(), NOON + 11).used, 1);
}

#[test]
fn spending_is_one_entry_a_day_and_a_new_one_after_any_other() {
    let mut folio = granted(100, None);
    for (cost, time) in [(1, NOON), (2, NOON + 1), (4, NOON + DAY)] {
        folio.ledger.spend(cost, time, true);
    }
    folio.ledger.grant(&Grant { amount: -500, ..Grant::default() }, NOON + DAY);
    folio.ledger.spend(8, NOON + DAY, true);
    use EntryKind::{Grant as Given, Spend, TakeBack};
    assert_eq!(
        entries(&folio),
        [(Given, 100, 100), (Spend, -3, 97), (Spend, -4, 93), (TakeBack, -93, 0), (Spend, -8, -8)]
    );
}

#[test]
fn credits_that_have_expired_still_pay_for_what_was_served_before() {
    let mut folio = granted(10, Some(NOON + 100));
    folio.ledger.write_off(NOON + 200);
    folio.ledger.spend(4, NOON + 99, true);
    folio.ledger.spend(1, NOON + 100, true);
    use EntryKind::{Expiry, Grant, Spend};
    assert_eq!(entries(&folio), [(Grant, 10, 10), (Expiry, -10, 0), (Expiry, 4, 4), (Spend, -5, -1)]);
}

#[test]
fn a_damaged_or_newer_folio_is_an_error_and_not_an_empty_one() {
    for content in [&[][..], &[1, 0xff], &[2]] {
        assert!(Folio::read(&key(), Some(content)).is_err_and(|error| error.0.contains("daily")), "{content:?}");
    }
}

/// An account with 50 credits for a day and 7 for ever, after slip 3 of tab 9 has charged 12.
const FOLIO_1: &str = "AQiA3Jq7pTISIAoPgJS05KUyMP///////z8HEAAgAyiA3Jq7pTIwAzgCGjMKC2Z3Ojg2NDAwMDAwEgkIAhgKIIC4mSkYCiIHCoC458+lMiiA3Jq7pTI4\
    gLjnz6UySAoiFAkJAAAAAAAAABADGIDcmrulMiACOAE=";
/// Slip 4 of that tab, with 6 units.
const SLIP_1: &str =
    "AQoFZGFpbHkSBWRhaWx5GhBSr3l8jgWs1YPgwJhO2RafIgkIAhgKIIC4mSkoCjABSh8JCQAAAAAAAAAQBBiA3Jq7pTJKCwiA3Jq7pTIQClAG";

#[test]
fn credits_that_a_share_paid_before_midnight_are_still_spent_after_it() {
    let mut slip = late(1, 1, NOON, 14);
    slip.runs[0].late_beyond = 4;
    let tab = Tab::recover(&Tab::new(&CounterUpdate::on(daily(), key().client)).save(&slip)).unwrap();
    assert_eq!([tab.untold(NOON), tab.untold(NOON + DAY)], [(14, 0), (0, 4)]);
}

#[test]
fn folios_and_slips_of_format_1_open_whole() {
    let [folio, slip] = [FOLIO_1, SLIP_1].map(|text| BASE64_STANDARD.decode(text).unwrap());
    let mut folio = Folio::read(&key(), Some(&folio)).unwrap();
    assert_eq!(post(&mut folio, &late(9, 3, NOON, 12)).credits, 2);
    assert_eq!(used_credits_and_debt(&folio, NOON), (10, 55, Some(0)));

    let tab = Tab::recover(&slip).unwrap();
    assert!(tab.is_account && key_of(&tab.update()) == key());
    assert_eq!(folio.post(&tab.tier, &tab.slips[0].slip, |time| time, NOON).credits, 6);
    assert_eq!(folio.ledger.open_entry().map(|entry| (entry.number, entry.amount)), Some((3, -8)));
    assert_eq!(used_credits_and_debt(&folio, NOON + DAY), (0, 7, Some(0)));
    assert_eq!(folio.write(key(), NOON).rank, None);
}
