//! Counters in this process, shared exactly between workers.

mod leases;
mod mend;
mod purse;
mod shard;
mod update;

pub use self::update::Scope;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use self::shard::{Hold, Shard};
use self::update::{Debt, OpenUpdate};
use super::credits::{Credits, NEVER};
use super::operation::{CounterEffect, refusal_only};
use super::stamp::Detail;
use super::{CounterUpdate, Grant, Granted, HoldId, Operation};
use crate::policy::algorithm::Millis;
use crate::policy::{ClientId, Few, Refusal, Standing, Standings, Tier};

const MOST_SHARDS: usize = 64;
/// Smaller shards would fill too unevenly, and evict long before `max_keys`.
const SMALLEST_SHARD: usize = 4_096;
/// Records that one sweep looks at, give or take a shard.
const SWEEP_BUDGET: usize = 131_072;

/// All of a client's records are in one shard, and an operation locks all of its shards at once.
pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    next_to_sweep: AtomicUsize,
    has_warned: AtomicBool,
}

impl MemoryStore {
    pub fn new(max_keys: usize) -> Self {
        let count = (max_keys / SMALLEST_SHARD).clamp(1, MOST_SHARDS);
        let shards = (0..count).map(|_| Mutex::new(Shard::new(max_keys / count))).collect();
        Self { shards, next_to_sweep: AtomicUsize::new(0), has_warned: AtomicBool::new(false) }
    }

    pub fn apply(
        &self,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
        scope: Scope,
        now: Millis,
    ) -> Standings {
        let mut standings = Standings::with_capacity(updates.len());
        self.apply_into(&mut standings, operation, hold, updates, scope, now);
        standings
    }

    /// Allocates nothing for a few updates on counters that exist.
    pub fn apply_into(
        &self,
        standings: &mut impl Extend<Option<Standing>>,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
        scope: Scope,
        now: Millis,
    ) {
        let mut locked = self.lock(updates);
        let mut is_known = |update: &CounterUpdate| {
            update.stamp.is_none()
                || OpenUpdate::new(locked.shard(update.client), update, scope, now).is_known(operation)
        };
        if !updates.iter().all(&mut is_known) {
            return standings.extend(updates.iter().map(|_| Some(refusal_only(Refusal::Unknown))));
        }
        // What the updates so far want of each counter. Those of a request seldom share one.
        let (mut wanted, mut checks, mut passes) = (HashMap::default(), Few::new(), true);
        for (index, update) in updates.iter().enumerate() {
            let ahead = wanted.get(&update.counter()).copied().unwrap_or(0);
            let checked = OpenUpdate::new(locked.shard(update.client), update, scope, now).check(operation, ahead);
            passes &= checked.refusal.is_none_or(|refusal| refusal == Refusal::Leased) || update.tier.terms.shadow;
            checks.push(checked);
            let later = &updates[index + 1..];
            if later.len() >= checks.inline_size() || later.iter().any(|other| other.counter() == update.counter()) {
                wanted.insert(update.counter(), ahead + checked.takes);
            }
        }
        let is_deferred = passes && checks.iter().any(|checked| checked.refusal == Some(Refusal::Leased));
        let operation = if is_deferred { Operation::Check } else { operation };
        standings.extend(updates.iter().zip(checks).map(|(update, checked)| {
            let mut open = OpenUpdate::new(locked.shard(update.client), update, scope, now);
            Some(match (operation, update.detail.as_deref()) {
                (Operation::Post | Operation::Align, _) => mend::mend(&mut open, operation, checked),
                (_, Some(Detail::Lease(request))) => open.lease(request, checked),
                _ => open.apply(operation, hold, checked, passes),
            })
        }));
    }

    pub fn grant(&self, tier: &Tier, client: ClientId, grant: &Grant, now: Millis) -> Granted {
        let grant_id = grant.id.as_ref().map(|id| tier.grant(id).of(client));
        self.shard(client).lock().grant(tier.credits.of(client), grant_id, grant, now)
    }

    /// Leaves a share so much `room` under a lasting limit, and so many `credits`. Without a `room`, it keeps its usage.
    pub(super) fn allot(
        &self,
        update: &CounterUpdate,
        scope: Scope,
        room: Option<u64>,
        credits: Option<u64>,
        now: Millis,
    ) {
        let mut shard = self.shard(update.client).lock();
        let by_expiry = credits.filter(|&credits| credits > 0).map(|credits| (NEVER, credits)).into_iter().collect();
        let id = update.tier.credits.of(update.client);
        if credits.is_some() || shard.purse(id).is_some() {
            shard.make_purse(id).credits = Credits { by_expiry, debt: credits.map(|_| 0) };
        }
        if let Some(room) = room {
            shard.remove(update.counter());
            shard.remove(Debt::id(update));
            let mut open = OpenUpdate::new(&mut shard, update, scope, now);
            let added = open.capacity.saturating_sub(room);
            open.count(Operation::Restore, &CounterEffect { added, ..CounterEffect::default() });
        }
    }

    /// Forgets a client's usage and ban. Credits stay, and so do holds, whose requests are still running.
    pub(super) fn clear(&self, update: &CounterUpdate) {
        let mut shard = self.shard(update.client).lock();
        shard.remove(update.counter());
        shard.remove(Debt::id(update));
        shard.remove(update.ban());
    }

    pub(crate) fn is_holding(&self, hold: HoldId, update: &CounterUpdate) -> bool {
        let hold = Hold { id: hold.of(update), amount: update.held };
        self.shard(update.client).lock().is_holding(update.counter(), hold)
    }

    pub(super) fn used_rounded_down(&self, update: &CounterUpdate, scope: Scope, now: Millis) -> u64 {
        OpenUpdate::new(&mut self.shard(update.client).lock(), update, scope, now).used_rounded_down()
    }

    /// Drops expired records from the next few shards, and warns once that others have had to go.
    pub fn sweep(&self, now: Millis) {
        if self.evictions() > 0 && !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the memory store is full and evicts the least used counters, whose clients start afresh; \
                 raise store.max_keys"
            );
        }
        let mut seen = 0;
        for _ in 0..self.shards.len() {
            let next = self.next_to_sweep.fetch_add(1, Ordering::Relaxed) % self.shards.len();
            let mut shard = self.shards[next].lock();
            seen += shard.len();
            shard.sweep(now);
            if seen >= SWEEP_BUDGET {
                break;
            }
        }
    }

    /// Loses the update's counter, or else its client's credits, as an eviction from Redis would.
    #[cfg(test)]
    pub fn evict(&self, update: &CounterUpdate, is_counter: bool) {
        let mut shard = self.shard(update.client).lock();
        if is_counter {
            shard.remove(update.counter());
            shard.leases.remove(&update.counter());
        } else if let Some(purse) = shard.purse(update.tier.credits.of(update.client)) {
            *purse = Default::default();
        }
    }

    pub fn keys(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().len() as u64).sum()
    }

    pub fn evictions(&self) -> u64 {
        self.shards.iter().map(|shard| shard.lock().evictions).sum()
    }

    fn index(&self, client: ClientId) -> usize {
        (usize::from(u16::from_be_bytes([client.0[0], client.0[1]])) * self.shards.len()) >> 16
    }

    fn shard(&self, client: ClientId) -> &Mutex<Shard> {
        &self.shards[self.index(client)]
    }

    /// Locks in ascending order, so that two requests never wait for each other.
    fn lock(&self, updates: &[CounterUpdate]) -> Locked<'_> {
        let wanted = updates.iter().fold(0, |wanted, update| wanted | 1 << self.index(update.client));
        let mut guards = Few::new();
        let mut rest: u64 = wanted;
        while rest != 0 {
            guards.push(self.shards[rest.trailing_zeros() as usize].lock());
            rest &= rest - 1;
        }
        Locked { store: self, wanted, guards }
    }
}

struct Locked<'a> {
    store: &'a MemoryStore,
    /// A bit for each shard that has a guard.
    wanted: u64,
    guards: Few<MutexGuard<'a, Shard>>,
}

impl Locked<'_> {
    fn shard(&mut self, client: ClientId) -> &mut Shard {
        let lower = self.wanted & ((1 << self.store.index(client)) - 1);
        &mut self.guards[lower.count_ones() as usize]
    }
}
