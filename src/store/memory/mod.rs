//! Counters in this process, shared exactly between workers.

mod account;
mod shard;
mod table;

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use self::account::Account;
use self::shard::Shard;
use super::operation::refused;
use super::{ClientId, HoldId, Operation, Outcomes, Posting};
use crate::algorithm::Millis;

const MOST_SHARDS: usize = 64;
/// Smaller shards would fill too unevenly, and evict long before `max_keys`.
const SMALLEST_SHARD: usize = 4_096;
/// Records that one sweep looks at, give or take a shard.
const SWEEP_BUDGET: usize = 131_072;

/// How much of each allowance a [`MemoryStore`] enforces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Whole,
    /// One part in so many, while Redis is down. A share starts no ban.
    Share(u32),
}

/// All of a client's records are in one shard, and an operation locks all of its shards at once.
pub struct MemoryStore {
    shards: Box<[Mutex<Shard>]>,
    next_to_sweep: AtomicUsize,
}

impl MemoryStore {
    pub fn new(max_keys: usize) -> Self {
        let count = (max_keys / SMALLEST_SHARD).clamp(1, MOST_SHARDS);
        let shards = (0..count).map(|_| Mutex::new(Shard::new(max_keys / count))).collect();
        Self { shards, next_to_sweep: AtomicUsize::new(0) }
    }

    pub fn apply(
        &self,
        operation: Operation,
        hold: HoldId,
        postings: &[Posting],
        scope: Scope,
        now: Millis,
    ) -> Outcomes {
        let mut locked = self.lock(postings);
        let mut outcomes: Outcomes = postings
            .iter()
            .map(|posting| {
                let mut account = Account::open(locked.shard(posting.client), posting, scope, now);
                Some(match operation {
                    Operation::Decide | Operation::Check => account.check(),
                    // Holds in memory die with the process, so they need no leases.
                    Operation::Peek | Operation::Renew => account.peek(),
                    Operation::Settle => account.settle(hold),
                    Operation::Restore => account.restore(),
                })
            })
            .collect();
        if operation == Operation::Decide && !refused(postings, &outcomes) {
            for (posting, outcome) in postings.iter().zip(outcomes.iter_mut().flatten()) {
                if outcome.refusal.is_none() {
                    Account::open(locked.shard(posting.client), posting, scope, now).charge(hold, outcome);
                }
            }
        }
        outcomes
    }

    /// Forgets a client's usage and ban. Holds stay: their requests are still running.
    pub(super) fn clear(&self, posting: &Posting) {
        let mut shard = self.shard(posting.client).lock();
        shard.remove(posting.counter());
        shard.remove(posting.ban());
    }

    pub(super) fn is_holding(&self, hold: HoldId, posting: &Posting) -> bool {
        self.shard(posting.client).lock().is_holding(posting.counter(), hold)
    }

    pub(super) fn used_rounded_down(&self, posting: &Posting, scope: Scope, now: Millis) -> u64 {
        Account::open(&mut self.shard(posting.client).lock(), posting, scope, now).used_rounded_down()
    }

    /// Drops expired records from the next few shards.
    pub fn sweep(&self, now: Millis) {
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
    fn lock(&self, postings: &[Posting]) -> Locked<'_> {
        let wanted = postings.iter().fold(0, |wanted, posting| wanted | 1 << self.index(posting.client));
        let mut guards = SmallVec::new();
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
    guards: SmallVec<[MutexGuard<'a, Shard>; 3]>,
}

impl Locked<'_> {
    fn shard(&mut self, client: ClientId) -> &mut Shard {
        let lower = self.wanted & ((1 << self.store.index(client)) - 1);
        &mut self.guards[lower.count_ones() as usize]
    }
}
