//! Finds the counters that get many requests, in fixed memory and without a lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::policy::RecordId;

/// A counter is busy once it has had so many requests within a second.
const BUSY: u64 = 8;
const SLOTS: usize = 1 << 15;
/// A slot has, from its highest bits down, a part of its counter's ID, the time of the first request, and their count.
const TIME_BITS: u32 = 32;
const COUNT_BITS: u32 = 8;

/// Counters that meet in a slot push each other out, and threads may lose each other's counts. Either only puts a lease
/// off, and the busier a counter is, the less.
pub struct BusyCounters {
    slots: Box<[AtomicU64]>,
    began: Instant,
}

impl Default for BusyCounters {
    fn default() -> Self {
        Self { slots: (0..SLOTS).map(|_| 0.into()).collect(), began: Instant::now() }
    }
}

impl BusyCounters {
    /// Counts a request. If that makes the counter busy, tells how many there were, and since when.
    pub fn count(&self, id: RecordId, now: Instant) -> Option<(u64, Instant)> {
        let hash = u128::from_le_bytes(id.0) as u64;
        let (slot, time) = (&self.slots[hash as usize % SLOTS], (now - self.began).as_millis() as u32);
        let (known, tag) = (slot.load(Relaxed), |bits: u64| bits >> (TIME_BITS + COUNT_BITS));
        let (age, count) = (time.wrapping_sub((known >> COUNT_BITS) as u32), known % (1 << COUNT_BITS) + 1);
        let goes_on = tag(known) == tag(hash) && age < 1_000;
        let is_busy = goes_on && count >= BUSY;
        let fresh = (tag(hash) << TIME_BITS | u64::from(time)) << COUNT_BITS | 1;
        slot.store(if goes_on && !is_busy { known + 1 } else { fresh }, Relaxed);
        is_busy.then(|| (count, now - Duration::from_millis(age.into())))
    }
}
