//! The operations on one client's counter, holds and ban. The twin of `redis/script/requests.lua`.

use std::borrow::Cow;

use super::Scope;
use super::shard::{Record, Shard};
use crate::algorithm::{Algorithm, Counter, Limit, Millis, Usage};
use crate::store::meter::RecordId;
use crate::store::{HoldId, Outcome, Posting, Refusal, SHORT_RETRY};

/// How far past the capacity a cost that was known only from the response may go.
const DEBT_WINDOWS: u64 = 10;

pub(super) struct Account<'a> {
    shard: &'a mut Shard,
    posting: &'a Posting,
    id: RecordId,
    /// None under `concurrency`.
    limit: Option<Cow<'a, Limit>>,
    capacity: u64,
    ban: Option<Millis>,
    now: Millis,
}

impl<'a> Account<'a> {
    pub fn open(shard: &'a mut Shard, posting: &'a Posting, scope: Scope, now: Millis) -> Self {
        let (limit, capacity) = (posting.meter.allowance.limit(), posting.meter.allowance.capacity());
        let (limit, capacity, ban) = match scope {
            Scope::Whole => (limit.map(Cow::Borrowed), capacity, posting.meter.terms.ban),
            Scope::Share(parts) => {
                (limit.map(|limit| Cow::Owned(limit.share(parts))), capacity.div_ceil(parts.into()), None)
            }
        };
        Self { shard, posting, id: posting.counter(), limit, capacity, ban, now }
    }

    pub fn check(&mut self) -> Outcome {
        let (used, held, mut banned_for) = (self.used(), self.held(), self.banned_for());
        let room = self.capacity - self.posting.need().min(self.capacity);
        if used > room
            && banned_for == 0
            && let Some(ban) = self.ban
        {
            self.start_ban(ban);
            banned_for = ban;
        }
        let (refusal, wait) = if banned_for > 0 {
            (Some(Refusal::Banned), self.wait(room).max(banned_for))
        } else if used > room {
            (Some(Refusal::Spent), self.wait(room))
        } else if used + held > room {
            (Some(Refusal::Held), SHORT_RETRY)
        } else {
            (None, 0)
        };
        let reset = self.wait(0).max(banned_for);
        if refusal.is_some()
            && let Some(record) = self.shard.get(self.id)
        {
            record.needed_until = self.now + reset;
        }
        Outcome { refusal, capacity: self.capacity, used: used + held, reset, wait }
    }

    /// Follows a `check` that passed, and brings its outcome up to date.
    pub fn charge(&mut self, hold: HoldId, outcome: &mut Outcome) {
        if self.limit.as_ref().is_some_and(|limit| limit.algorithm == Algorithm::LeakyBucket) {
            outcome.wait = outcome.reset;
        }
        let cost = self.posting.cost.min(self.capacity);
        outcome.reset = self.add(cost).unwrap_or(outcome.reset);
        if self.posting.held > 0 {
            self.shard.hold(self.id, hold, self.posting.held);
        }
        outcome.used += cost + self.posting.held;
    }

    pub fn peek(&mut self) -> Outcome {
        let (used, banned_for) = (self.used() + self.held(), self.banned_for());
        let refusal = (banned_for > 0).then_some(Refusal::Banned);
        Outcome { refusal, capacity: self.capacity, used, reset: self.wait(0).max(banned_for), wait: banned_for }
    }

    pub fn settle(&mut self, hold: HoldId) -> Outcome {
        self.shard.release(self.id, hold, self.posting.held);
        // A share of a bucket has a longer window than its rule, but its debt lasts no longer.
        let rule_window = self.posting.meter.allowance.limit().map_or(1, |limit| limit.window.length());
        let debt = |limit: &Cow<Limit>| DEBT_WINDOWS * limit.rate / (limit.window.length() / rule_window);
        self.add_up_to(self.capacity + self.limit.as_ref().map_or(0, debt))
    }

    pub fn restore(&mut self) -> Outcome {
        self.add_up_to(self.capacity)
    }

    pub fn used_rounded_down(&mut self) -> u64 {
        let counter = self.shard.get(self.id).and_then(|record| record.counter.as_mut());
        counter.zip(self.limit.as_ref()).map_or(0, |(counter, limit)| counter.used_rounded_down(limit, self.now))
    }

    fn add_up_to(&mut self, most: u64) -> Outcome {
        let room = most.saturating_sub(self.used());
        self.add(self.posting.cost.min(room));
        self.peek()
    }

    /// Reads the counter, if there is one, once it has followed a clock that stepped back.
    fn read(&mut self, read: impl FnOnce(&dyn Usage, &Limit, Millis) -> u64) -> u64 {
        let (Some(limit), Some(Record { counter: Some(counter), expires, .. })) =
            (&self.limit, self.shard.get(self.id))
        else {
            return 0;
        };
        let usage = counter.usage();
        if usage.rewind(limit, self.now) {
            *expires = self.now + usage.wait(limit, self.now, 0);
        }
        read(usage, limit, self.now)
    }

    fn used(&mut self) -> u64 {
        self.read(|usage, limit, now| usage.used(limit, now))
    }

    fn wait(&mut self, level: u64) -> Millis {
        self.read(|usage, limit, now| usage.wait(limit, now, level))
    }

    /// Returns the new reset. Adding nothing creates no counter.
    fn add(&mut self, cost: u64) -> Option<Millis> {
        let (limit, now) = (self.limit.as_ref().filter(|_| cost > 0)?, self.now);
        let add_to = |record: &mut Record| {
            let usage = record.counter.get_or_insert_with(|| Counter::new(limit.algorithm)).usage();
            usage.add(limit, now, cost);
            let reset = usage.wait(limit, now, 0);
            (record.expires, record.needed_until) = (now + reset, record.needed_until.max(now));
            Some(reset)
        };
        if let Some(record) = self.shard.get(self.id) {
            return add_to(record);
        }
        let mut record = Record { counter: None, expires: 0, needed_until: 0 };
        let reset = add_to(&mut record);
        self.shard.insert(self.id, record, now);
        reset
    }

    fn held(&self) -> u64 {
        self.shard.held(self.id)
    }

    /// Never more than the rule's `ban`, which may have been shortened, as the clock may have stepped back.
    fn banned_for(&mut self) -> Millis {
        let Some(ban) = self.ban else { return 0 };
        self.shard.get(self.posting.ban()).map_or(0, |record| {
            record.expires = record.expires.min(self.now + ban);
            record.expires.saturating_sub(self.now)
        })
    }

    fn start_ban(&mut self, ban: Millis) {
        let ends = self.now + ban;
        self.shard.insert(self.posting.ban(), Record { counter: None, expires: ends, needed_until: ends }, self.now);
    }
}
