//! What gateways have leased of one counter: the twin of `redis/script/leases.lua`. No gateway leases from its own
//! memory. This is what the Lua is compared with, and what stands in for it in the simulation.

use super::shard::{StoredCounter, StoredLease};
use super::update::{Checked, OpenUpdate};
use crate::counters::Operation;
use crate::counters::operation::{CounterEffect, LEASE_LASTS};
use crate::counters::stamp::{ABANDONED_AFTER, LeaseRequest};
use crate::policy::Standing;
use crate::policy::algorithm::{Counter, Millis};

const MOST_LEASES: usize = 256;

/// A counter's leases, added up.
#[derive(Clone, Copy, Default)]
pub(super) struct Leased {
    /// For gateways that will give it back.
    pub live: u64,
    /// The rest, which counts as used.
    pub overdue: u64,
    is_recalled: bool,
}

impl OpenUpdate<'_> {
    pub fn leased(&self) -> Leased {
        let mut sum = Leased::default();
        for lease in self.shard.leases.get(&self.id).into_iter().flatten() {
            let is_live = lease.due > self.now && lease.due <= self.now + 2 * LEASE_LASTS;
            *(if is_live { &mut sum.live } else { &mut sum.overdue }) += lease.amount;
            sum.is_recalled |= is_live && lease.is_recalled;
        }
        sum
    }

    /// Under a short limit, a lease that has ended is charged as of its last moment.
    pub fn lapse_leases(&mut self) {
        let (Some(leases), now) = (self.shard.leases.get_mut(&self.id), self.now) else { return };
        let mut lapsed: Vec<_> = leases.extract_if(.., |lease| lease.ends <= now).collect();
        lapsed.sort_by_key(|lease| lease.ends);
        let Some(limit) = self.update.tier.allowance.limit().filter(|limit| !limit.is_lasting()) else { return };
        for lease in lapsed {
            if self.shard.counter(self.id).is_none() {
                self.shard.insert_counter(self.id, StoredCounter::new(Counter::new(limit.algorithm)), now);
            }
            if let Some(stored) = self.shard.counter(self.id) {
                stored.counter.usage().add(limit, lease.ends - 1, lease.amount);
                stored.expires = now + stored.counter.usage().lifetime(limit, now);
            }
        }
    }

    pub fn recall_leases(&mut self) {
        self.shard.leases.get_mut(&self.id).into_iter().flatten().for_each(|lease| lease.is_recalled = true);
    }

    pub fn lease(&mut self, request: &LeaseRequest, checked: Checked) -> Standing {
        let Checked { refusal, banned_for, .. } = checked;
        let (added, leased, wait) = self.change_lease(request, banned_for > 0).unwrap_or_default();
        let effect = CounterEffect { refusal, banned_for, added, held: self.occupied(), ..CounterEffect::default() };
        Standing { leased, wait, ..self.conclude(Operation::Lease, effect, self.update.stamp.is_some()) }
    }

    /// What the counter gains, what is set aside now, and for how long if that was granted.
    fn change_lease(&mut self, request: &LeaseRequest, is_banned: bool) -> Option<(u64, u64, Millis)> {
        let (limit, now) = (self.update.tier.allowance.limit()?, self.now);
        let leases = self.shard.leases.entry(self.id).or_default();
        let (index, mut lease) = match leases.iter().position(|lease| lease.id == request.id) {
            Some(index) => (index, leases.remove(index)),
            None if !request.is_new || leases.len() >= MOST_LEASES => return None,
            None => (leases.len(), StoredLease { id: request.id, ..StoredLease::default() }),
        };
        let served = request.spent.saturating_sub(lease.settled).min(lease.amount);
        let (added, mut lasts) = (if limit.is_lasting() { 0 } else { served }, 0);
        (lease.settled, lease.amount) = (lease.settled + served, request.keep.min(lease.amount - served));

        let (others, capacity) = (self.leased(), self.capacity);
        let free = (capacity - capacity / 10).saturating_sub(self.counted() + self.held() + added + others.overdue);
        let room = free.min(capacity / 100).saturating_sub(others.live);
        let is_barred = is_banned || others.is_recalled || lease.is_recalled;
        if request.want > 0 && room >= request.least.max(lease.amount) && !is_barred {
            lease.amount = lease.amount.max(request.least).max(request.want.min(room - room / 4));
            let ends = match self.shard.counter(self.id) {
                Some(stored) => stored.counter.usage().window_end(limit, now),
                None => Counter::new(limit.algorithm).usage().window_end(limit, now),
            };
            let kept = match self.update.stamp {
                _ if !limit.is_lasting() => LEASE_LASTS,
                Some(stamp) if stamp.is_copy => ABANDONED_AFTER,
                _ => ends.map_or(limit.window.length(), |ends| ends - now),
            };
            lease.ends = ends.unwrap_or(Millis::MAX).min(now + kept);
            lease.due = lease.ends.min(now + LEASE_LASTS);
            lasts = lease.due - now;
        }
        let amount = lease.amount;
        if amount > 0 {
            self.shard.leases.entry(self.id).or_default().insert(index, lease);
        }
        Some((added, amount, lasts))
    }
}
