//! What an operation does with one update: the twin of `redis/script/update.lua`. All updates of a request are
//! checked before the first is applied.

use std::borrow::Cow;

use super::purse::{MadeClaim, Purse};
use super::shard::{Hold, Priority, Shard, StoredCounter};
use crate::counters::credits::Credits;
use crate::counters::operation::{CounterEffect, MOST_USAGE};
use crate::counters::{CounterUpdate, HoldId, Operation};
use crate::policy::algorithm::{Algorithm, Counter, Limit, Millis, Window};
use crate::policy::{Mode, RecordId, Refusal, Standing};

/// How much of each allowance the memory store enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Whole,
    /// One part in so many, while Redis is down. It bans nobody, since only Redis has the true count.
    Share(u32),
}

/// What [`OpenUpdate::check`] found.
#[derive(Clone, Copy)]
pub(super) struct Checked {
    pub refusal: Option<Refusal>,
    /// How much of the counter it will take if its request passes.
    pub takes: u64,
    starts_ban: bool,
    pub banned_for: Millis,
    ahead: u64,
    reads_credits: bool,
}

/// An update, with the shard that has its client's records.
pub(super) struct OpenUpdate<'a> {
    pub shard: &'a mut Shard,
    pub update: &'a CounterUpdate,
    pub id: RecordId,
    /// None under `concurrency`.
    limit: Option<Cow<'a, Limit>>,
    pub capacity: u64,
    is_share: bool,
    pub now: Millis,
}

impl<'a> OpenUpdate<'a> {
    pub fn new(shard: &'a mut Shard, update: &'a CounterUpdate, scope: Scope, now: Millis) -> Self {
        let (limit, capacity) = (update.tier.allowance.limit(), update.tier.allowance.capacity());
        let (limit, capacity) = match scope {
            Scope::Whole => (limit.map(Cow::Borrowed), capacity),
            Scope::Share(parts) => (limit.map(|limit| Cow::Owned(limit.share(parts))), capacity.div_ceil(parts.into())),
        };
        Self { shard, update, id: update.counter(), limit, capacity, is_share: scope != Scope::Whole, now }
    }

    /// False if the store lacks its copy of the books, or if the update comes after its slip was closed.
    pub fn is_known(&mut self, operation: Operation) -> bool {
        let (Some(stamp), now) = (&self.update.stamp, self.now) else { return true };
        let lacks_counter = self.update.tier.is_lasting() && self.shard.counter(self.id).is_none();
        let purse = self.purse();
        if stamp.needs_copy && (lacks_counter || purse.as_ref().is_none_or(|purse| purse.version.is_none())) {
            return false;
        }
        let is_open = purse.is_none_or(|purse| purse.mark(stamp, now).is_some_and(|mark| !mark.is_closed));
        stamp.slip == 0 || is_open || matches!(operation, Operation::Post | Operation::Align)
    }

    /// May start a ban. `ahead` is what earlier updates of the request want of the same counter.
    pub fn check(&mut self, operation: Operation, ahead: u64) -> Checked {
        self.lapse_leases();
        let update = self.update;
        let need = if operation == Operation::Settle { update.cost } else { update.need() };
        let used = self.counted() + self.owed();
        let fits = self.capacity > 0
            && (used + ahead + need).saturating_add(self.occupied()) <= self.capacity
            && update.uncut == 0;
        let is_wanted = match operation {
            Operation::Decide | Operation::Check | Operation::Settle => !fits || update.tier.is_lasting(),
            Operation::Refund => update.returned_credits.0 > 0 || update.tier.is_lasting(),
            Operation::Peek | Operation::Post | Operation::Align => true,
            Operation::Restore | Operation::Renew | Operation::Lease => false,
        };
        let reads_credits = self.limit.is_some() && (is_wanted || update.stamp.is_some());

        let mut refusal = None;
        if operation.decides() && !fits {
            let (credits, leased, held) =
                (if reads_credits { self.credits().0 } else { 0 }, self.leased(), self.held());
            let wanted = ahead + need + update.uncut.min(credits);
            // A need above the share passes when the share is unused.
            let wanted = if self.is_share && self.capacity > 0 { wanted.min(self.capacity + credits) } else { wanted };
            // Credits and overage pay only once the leases are back, since those may have room left.
            let of_leases =
                (leased.live > 0).then_some(if update.tier.terms.shadow { Refusal::Held } else { Refusal::Leased });
            refusal =
                self.refusal(used + leased.overdue, held, wanted, credits).filter(|_| !update.overage).or(of_leases);
        }
        if operation.decides() && update.held > 0 && update.lifetime.is_some() && !self.shard.has_room_for_holds() {
            refusal = refusal.or(Some(Refusal::Held));
        }
        let (banned_for, starts_ban) = self.ban(refusal == Some(Refusal::Spent) && !update.is_look());
        let refusal = if banned_for > 0 { Some(Refusal::Banned) } else { refusal };
        let takes = if update.is_forced() || (refusal.is_none_or(|it| it == Refusal::Leased) && !update.is_look()) {
            need
        } else {
            0
        };
        Checked { refusal, takes, starts_ban, banned_for, ahead, reads_credits }
    }

    fn refusal(&self, used: u64, held: u64, wanted: u64, credits: u64) -> Option<Refusal> {
        let whole = self.update.tier.allowance.capacity();
        // Credits make up for no debt, but a debt does not keep them from being spent either.
        let used = if credits > 0 { used.min(self.capacity) } else { used };
        let most = self.capacity + credits;
        if self.update.mode == Mode::Exact && whole > 0 && self.update.need() > whole + credits {
            Some(Refusal::TooLarge)
        } else if used + wanted > most || most == 0 {
            Some(Refusal::Spent)
        } else {
            ((used + wanted).saturating_add(held) > most).then_some(Refusal::Held)
        }
    }

    /// Charges and holds what the operation calls for.
    pub fn apply(&mut self, operation: Operation, hold: HoldId, checked: Checked, request_passes: bool) -> Standing {
        let (update, Checked { refusal, starts_ban, banned_for, ahead, reads_credits, .. }) = (self.update, checked);
        let refusal = refusal.filter(|&refusal| refusal != Refusal::Leased || request_passes);
        if refusal == Some(Refusal::Leased) {
            self.recall_leases();
        }
        let is_granted = operation == Operation::Decide
            && (update.is_forced() || (request_passes && refusal.is_none() && !update.is_look()));

        let (hold, ends) = (Hold { id: hold.of(update), amount: update.held }, self.now + update.hold_lifetime());
        if update.held > 0 && (is_granted || operation == Operation::Renew) {
            self.shard.change_holds(self.id, |holds| holds.take(hold, ends));
        } else if update.held > 0 && operation == Operation::Settle {
            self.shard.change_holds(self.id, |holds| holds.release(hold));
        }

        let held = self.occupied();
        let mut effect = CounterEffect { refusal, starts_ban, banned_for, ahead, held, ..CounterEffect::default() };
        let claim = update.claim().map(|claim| (update.tier.claim(hold.id).of(update.client), claim));
        let made = claim.and_then(|(id, (token, _))| Some((self.shard.claim(id, self.now)?, token)));
        if let Some((made, token)) = made {
            effect.refusal = (made.token != token).then_some(Refusal::Spent);
            if made.token == token {
                (effect.paid_by_credits, effect.paid_by_overage) = (made.credits, made.overage);
            }
        } else if update.cost > 0 && (is_granted || operation == Operation::Settle) {
            let cost = update.cost_for(update.uncut > 0 && self.credits().1.is_some());
            let used = self.counted();
            self.pay(&mut effect, used, cost, reads_credits);
        } else if operation == Operation::Restore {
            effect.added = update.cost.min(self.capacity.saturating_sub(self.counted()));
        } else if operation == Operation::Refund {
            effect.added = update.cost.min(self.counted());
            if let (amount @ 1.., expires) = update.returned_credits
                && reads_credits
            {
                let now = self.now;
                self.make_purse().credits.add(amount, expires, now);
            }
        }
        if let (Some((id, (token, life))), None) = (claim, made) {
            let (credits, overage) = (effect.paid_by_credits, effect.paid_by_overage);
            self.shard.make_claim(id, MadeClaim { token, credits, overage, ends: self.now + life });
            effect.refusal = None;
        }
        self.note(operation, &effect);
        self.conclude(operation, effect, reads_credits)
    }

    /// Tells where the client stands once the effect has been applied.
    pub fn conclude(&mut self, operation: Operation, mut effect: CounterEffect, reads_credits: bool) -> Standing {
        (effect.credits, effect.debt) = if reads_credits { self.credits() } else { (0, None) };
        let standing = self.count(operation, &effect);
        self.with_debt(operation, standing)
    }

    /// Pays a cost from what the limit has beside `used`, then from credits, and then as overage or debt.
    pub fn pay(&mut self, effect: &mut CounterEffect, used: u64, cost: u64, reads_credits: bool) {
        let (CounterUpdate { tier, overage, .. }, now) = (self.update, self.now);
        let Some(whole) = tier.allowance.limit() else { return };
        let from_limit = cost.min(self.capacity.saturating_sub(used));
        if reads_credits
            && cost > from_limit
            && let Some(purse) = self.purse()
        {
            let take = if *overage { Credits::spend } else { Credits::charge };
            (effect.paid_by_credits, effect.credits_expire) = take(&mut purse.credits, cost - from_limit, now);
        }
        let rest = cost - from_limit - effect.paid_by_credits;
        let most = match overage {
            true if tier.counts_overage() => MOST_USAGE,
            true => whole.capacity,
            false => whole.debt_cap(),
        };
        effect.added = (from_limit + rest).min(most.saturating_sub(used + self.owed()));
        effect.paid_by_overage = if *overage { rest } else { 0 };
        if effect.added > from_limit
            && let Some(debt) = self.debt()
        {
            debt.add(self.shard, now, effect.added - from_limit);
            effect.added = from_limit;
        }
    }

    /// Adds to the mark of the update's slip.
    fn note(&mut self, operation: Operation, effect: &CounterEffect) {
        let (update, now) = (self.update, self.now);
        let Some(stamp) = update.stamp.filter(|stamp| stamp.slip > 0) else { return };
        let heard = update.heard(
            operation,
            effect.added,
            (effect.paid_by_credits, effect.credits_expire),
            effect.paid_by_overage,
        );
        if !heard.is_nothing() {
            let purse = self.make_purse();
            if let Some(mut mark) = purse.mark(&stamp, now) {
                (mark.heard, mark.time) = (mark.heard + heard, now);
                purse.put_mark(mark, stamp.life, now);
            }
        }
    }

    /// Applies the effect to the counter. Adding nothing creates none.
    pub fn count(&mut self, operation: Operation, effect: &CounterEffect) -> Standing {
        let Self { update, capacity, now, .. } = *self;
        let Some(limit) = self.limit.as_deref() else { return effect.apply(operation, update, capacity, None, now) };
        let apply_to = |stored: &mut StoredCounter| {
            let standing = effect.apply(operation, update, capacity, Some((limit, stored.counter.usage())), now);
            let is_quota = update.is_account && limit.is_lasting();
            if effect.added > 0 {
                stored.expires = now + stored.counter.usage().lifetime(limit, now);
                stored.priority = Priority::charged(standing.used, capacity, now).of_account(is_quota);
            }
            if operation.decides() && matches!(effect.refusal, Some(Refusal::Spent | Refusal::Banned)) {
                stored.priority = Priority::refused(now).of_account(is_quota);
            }
            standing
        };
        if let Some(stored) = self.shard.counter(self.id) {
            return apply_to(stored);
        }
        let mut stored = StoredCounter::new(Counter::new(limit.algorithm));
        let standing = apply_to(&mut stored);
        if effect.added > 0 {
            self.shard.insert_counter(self.id, stored, now);
        }
        standing
    }

    fn with_debt(&mut self, operation: Operation, mut standing: Standing) -> Standing {
        if let Some(debt) = self.debt() {
            standing.used += debt.owed(self.shard, self.now);
            standing.reset = standing.reset.max(debt.wait(self.shard, self.now, 0));
            if operation.decides() && standing.refusal == Some(Refusal::Spent) {
                let room = self.capacity.saturating_sub(self.update.need());
                standing.wait = standing.wait.max(debt.wait(self.shard, self.now, room));
            }
        }
        standing
    }

    pub fn used_rounded_down(&mut self) -> u64 {
        let counter = self.shard.counter(self.id).zip(self.limit.as_ref());
        counter.map_or(0, |(stored, limit)| stored.counter.used_rounded_down(limit, self.now)) + self.owed()
    }

    /// The counter's usage, once it has followed a clock that stepped back.
    pub fn counted(&mut self) -> u64 {
        let (Some(limit), Some(stored)) = (&self.limit, self.shard.counter(self.id)) else { return 0 };
        let usage = stored.counter.usage();
        if usage.rewind(limit, self.now) {
            stored.expires = self.now + usage.lifetime(limit, self.now);
        }
        usage.used(limit, self.now)
    }

    fn debt(&self) -> Option<Debt> {
        Debt::of(self.update, self.limit.as_ref().filter(|_| self.is_share)?)
    }

    fn owed(&mut self) -> u64 {
        self.debt().map_or(0, |debt| debt.owed(self.shard, self.now))
    }

    pub fn held(&mut self) -> u64 {
        self.shard.held(self.id, self.now)
    }

    /// What requests in flight and leases take of the counter.
    pub fn occupied(&mut self) -> u64 {
        let leased = self.leased();
        self.held().saturating_add(leased.live + leased.overdue)
    }

    pub fn purse(&mut self) -> Option<&mut Purse> {
        self.shard.purse(self.update.tier.credits.of(self.update.client))
    }

    pub fn make_purse(&mut self) -> &mut Purse {
        self.shard.make_purse(self.update.tier.credits.of(self.update.client))
    }

    /// With the debt, if the client has had a grant.
    fn credits(&mut self) -> (u64, Option<u64>) {
        let now = self.now;
        self.purse().map_or((0, None), |purse| (purse.credits.total(now), purse.credits.debt))
    }

    /// The rest of the client's ban, and whether that starts now. It never has longer to run than the rule says, since
    /// the rule may have been edited.
    fn ban(&mut self, is_earned: bool) -> (Millis, bool) {
        let Some(ban) = self.update.tier.terms.ban.filter(|_| !self.is_share) else { return (0, false) };
        let rest = self.shard.ban(self.update.ban()).map_or(0, |ends| {
            *ends = (*ends).min(self.now + ban);
            ends.saturating_sub(self.now)
        });
        if rest > 0 || !is_earned {
            return (rest, false);
        }
        self.shard.start_ban(self.update.ban(), self.now + ban, self.now);
        (ban, true)
    }
}

/// The debt of a gateway's share while Redis is down.
///
/// A cost may be larger than the whole share. A bucket simply takes longer to drain it. A window would forget it when
/// it ends, and let each gateway pass such a request in every window. So what a window has no room for goes into a
/// bucket beside it, which starts to drain one window later, at the share's rate.
pub(super) struct Debt {
    id: RecordId,
    limit: Limit,
}

impl Debt {
    /// None if the share's own counter carries its debt.
    pub fn of(update: &CounterUpdate, share: &Limit) -> Option<Self> {
        let limit = Limit { algorithm: Algorithm::TokenBucket, window: Window::Span(share.window.length()), ..*share };
        (!share.is_bucket()).then(|| Self { id: Self::id(update), limit })
    }

    /// In memory, holds go by their counter's ID, so the name of theirs is free.
    pub fn id(update: &CounterUpdate) -> RecordId {
        update.tier.holds.of(update.client)
    }

    pub fn owed(&self, shard: &mut Shard, now: Millis) -> u64 {
        shard.counter(self.id).map_or(0, |stored| stored.counter.usage().used(&self.limit, now))
    }

    /// The least wait until at most `level` is owed.
    pub fn wait(&self, shard: &mut Shard, now: Millis, level: u64) -> Millis {
        shard.counter(self.id).map_or(0, |stored| stored.counter.usage().wait(&self.limit, now, level))
    }

    pub fn add(&self, shard: &mut Shard, now: Millis, amount: u64) {
        let drains_from = if self.owed(shard, now) == 0 { now + self.limit.window.length() } else { now };
        if shard.counter(self.id).is_none() {
            let stored = StoredCounter::new(Counter::new(self.limit.algorithm));
            shard.insert_counter(self.id, StoredCounter { priority: Priority::refused(now), ..stored }, now);
        }
        if let Some(stored) = shard.counter(self.id) {
            let usage = stored.counter.usage();
            usage.add(&self.limit, drains_from, amount);
            stored.expires = now + usage.wait(&self.limit, now, 0);
        }
    }
}
