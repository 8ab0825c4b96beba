//! Puts a client's records right, from a gateway's slip or from the database: the twin of `redis/script/mend.lua`.

use super::purse::Mark;
use super::shard::{Priority, StoredCounter};
use super::update::{Checked, OpenUpdate};
use crate::counters::Operation;
use crate::counters::credits::NEVER;
use crate::counters::operation::CounterEffect;
use crate::counters::stamp::{
    ABANDONED_AFTER, COPY_LASTS, Detail, FolioCopy, Heard, PENDING_MARK_LASTS, Posting, Stamp,
};
use crate::policy::Standing;
use crate::policy::algorithm::{Counter, Millis};

pub(super) fn mend(open: &mut OpenUpdate, operation: Operation, checked: Checked) -> Standing {
    let (refusal, banned_for) = (checked.refusal, checked.banned_for);
    let mut effect = CounterEffect { refusal, banned_for, held: open.occupied(), ..CounterEffect::default() };
    match (&open.update.stamp, open.update.detail.as_deref()) {
        (Some(stamp), Some(Detail::Posting(posting))) => {
            let late = post(open, stamp, posting);
            (effect.paid_by_credits, effect.paid_by_overage) = (late.credits as u64, late.overage);
        }
        (Some(stamp), Some(Detail::Copy(copy))) => align(open, stamp, copy),
        _ => {}
    }
    open.conclude(operation, effect, true)
}

/// Returns how the slip's late units have been paid.
fn post(open: &mut OpenUpdate, stamp: &Stamp, posting: &Posting) -> Heard {
    let now = open.now;
    let Some(mut mark) = open.make_purse().mark(stamp, now) else { return Heard::default() };
    // Its time is about to be of this window, and what it counts is not.
    let is_outdated = !posting.still_counts && open.make_purse().version.is_some();
    if mark.is_closed {
        if !posting.closes {
            mark.forget_count_if(is_outdated);
            open.make_purse().put_mark(Mark { time: now, ..mark }, stamp.life, now);
        }
        return mark.late;
    }
    if let Some(heard) = posting.heard {
        correct(open, &mut mark, heard, posting);
    }

    let due = posting.late.saturating_sub(mark.late_units);
    let stale = posting.stale.saturating_sub(mark.late_units).min(due);
    let [mut of_stale, mut of_rest] = [CounterEffect::default(); 2];
    open.pay(&mut of_stale, open.update.tier.allowance.capacity(), stale.min(posting.stale_beyond), true);
    let used = open.counted();
    open.pay(&mut of_rest, used, due - stale, true);
    adjust(open, of_rest.added as i64);
    mark.late.counted += of_rest.added as i64;
    mark.late.credits += (of_stale.paid_by_credits + of_rest.paid_by_credits) as i64;
    mark.late.overage += of_stale.paid_by_overage + of_rest.paid_by_overage;
    mark.forget_count_if(is_outdated);
    (mark.late_units, mark.time, mark.is_closed) = (mark.late_units + due, now, posting.closes);
    open.make_purse().put_mark(mark, stamp.life, now);
    mark.late
}

/// Makes the mark what the gateway has heard. Calls whose replies were lost have been charged beyond that. As far as
/// their requests were served all the same, those charges stand, and pay for as many late units.
fn correct(open: &mut OpenUpdate, mark: &mut Mark, heard: Heard, posting: &Posting) {
    let on_counter = i64::from(open.update.tier.counts_overage() && open.update.tier.is_lasting());
    let (mut counted, mut credits) = (mark.heard.counted - heard.counted, mark.heard.credits - heard.credits);
    let overage = mark.heard.overage as i64 - heard.overage as i64;
    if counted >= 0 && credits >= 0 && overage >= 0 {
        let due = posting.late.saturating_sub(mark.late_units) as i64;
        let by_limit = (counted - on_counter * overage).clamp(0, due);
        let by_credits = credits.min(due - by_limit);
        let by_overage = overage.min(due - by_limit - by_credits);
        let kept = by_limit + on_counter * by_overage;
        (counted, credits) = (counted - kept, credits - by_credits);
        mark.late = mark.late + Heard { counted: kept, credits: by_credits, overage: by_overage as u64, expires: 0 };
        mark.late_units += (by_limit + by_credits + by_overage) as u64;
    }
    adjust(open, if posting.still_counts { -counted } else { 0 });
    adjust_credits(open, -credits, mark.heard.expires.max(heard.expires));
    mark.heard = Heard { expires: mark.heard.expires, ..heard };
}

fn align(open: &mut OpenUpdate, stamp: &Stamp, copy: &FolioCopy) {
    let (now, used, version) = (open.now, open.counted() as i64, open.purse().and_then(|purse| purse.version));
    let is_current = copy.version >= version.unwrap_or(0);
    let purse = open.make_purse();
    let posted = |mark: &Mark| copy.posted.iter().any(|&(tab, slip)| tab == mark.tab && slip >= mark.slip);
    if let Some(own) = purse.mark(stamp, now).filter(|own| stamp.slip > 0 && is_current && posted(own)) {
        purse.put_mark(own, stamp.life, now);
    }
    // A gateway that never learnt that its slip was posted may yet tell of it. A closed mark keeps that from counting.
    for &(tab, slip) in copy.posted.iter().filter(|_| is_current) {
        purse.mark(&Stamp { tab, slip, ..*stamp }, now).into_iter().for_each(|mark| purse.put_mark(mark, 0, now));
    }
    purse.marks.retain(|mark| mark.time + PENDING_MARK_LASTS > now);

    let (mut counted, mut spent) = (0, 0);
    for mark in &mut purse.marks {
        if !posted(mark) {
            let is_own = mark.tab.is_for_counter_of(stamp.tab);
            let counts = copy.counter.as_ref().is_none_or(|counter| mark.time >= counter.since);
            mark.forget_count_if(is_own && is_current && !counts);
            if mark.time + ABANDONED_AFTER > now {
                spent += mark.heard.credits + mark.late.credits;
                counted += if is_own && counts { mark.heard.counted + mark.late.counted } else { 0 };
            }
        } else if is_current {
            *mark = Mark { tab: mark.tab, slip: mark.slip, time: mark.time, is_closed: true, ..Mark::default() };
        }
    }
    if is_current {
        (purse.version, purse.ends) = (Some(copy.version), purse.ends.max(now + COPY_LASTS));
        purse.credits.clone_from(&copy.credits);
        adjust_credits(open, spent, NEVER);
    }

    let (Some(counter), Some(limit)) = (&copy.counter, open.update.tier.allowance.limit()) else { return };
    let is_wrong = is_current && !(counter.least as i64..=counter.most as i64).contains(&(used - counted));
    if is_wrong || open.shard.counter(open.id).is_none() {
        let mut counter = Counter::from_numbers(limit.algorithm, &counter.numbers);
        let expires = now + counter.usage().lifetime(limit, now).max(COPY_LASTS);
        let priority = Priority::charged(0, 0, now).of_account(open.update.is_account);
        open.shard.remove(open.id);
        open.shard.insert_counter(open.id, StoredCounter { counter, expires, priority, is_copy: true }, now);
        adjust(open, counted);
    }
}

fn adjust(open: &mut OpenUpdate, amount: i64) {
    let (operation, added) = match amount.unsigned_abs() {
        taken if amount < 0 => (Operation::Refund, taken.min(open.counted())),
        added => (Operation::Settle, added),
    };
    open.count(operation, &CounterEffect { added, ..CounterEffect::default() });
}

fn adjust_credits(open: &mut OpenUpdate, amount: i64, expires: Millis) {
    let now = open.now;
    let credits = &mut open.make_purse().credits;
    match amount {
        1.. => _ = credits.charge(amount.unsigned_abs(), now),
        ..0 => _ = credits.add(amount.unsigned_abs(), expires, now),
        0 => {}
    }
}
