//! Lets a gateway decide on a busy counter without asking Redis.
//!
//! Redis sets a little of the counter aside for this gateway: a `lease`. Requests *draw* on it, and the `keeper` tells
//! Redis about once a second what they have spent, and asks for more or gives the rest back. Redis counts a lease as
//! held, so no limit is passed. A request that only leases keep from passing is deferred until they are back, so nothing
//! is refused for them either. `busy` finds the counters that are worth it, and `redis/script/leases.lua` is Redis's side.

mod busy;
mod keeper;
mod lease;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::busy::BusyCounters;
use self::lease::{Lease, is_leasable};
use super::CounterUpdate;
use crate::policy::{Few, RecordId, Standing};

const SHARDS: usize = 16;
const MOST_PER_SHARD: usize = 1_024;

/// All of this gateway's leases. Its workers share them, so that a counter has one lease for each gateway.
#[derive(Default)]
pub(super) struct Leases {
    shards: [Shard; SHARDS],
    /// Spares requests the locks while there are none.
    count: AtomicUsize,
    busy: BusyCounters,
    /// Those that can't wait for the keeper's next round. Each is listed once for each call to Redis.
    urgent: Mutex<Vec<RecordId>>,
    news: Notify,
    is_closing: AtomicBool,
}

/// In order of their making, so that a seed of the simulation always plays alike.
#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<IndexMap<RecordId, Lease, RandomState>>);

impl Leases {
    pub fn len(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Sets the costs of as many updates aside as have a lease that covers them.
    pub fn draw<'a>(&'a self, updates: &'a [CounterUpdate], now: Instant) -> Draw<'a> {
        let mut draw = Draw { leases: self, updates, time: now, drawn: Few::new() };
        if self.len() > 0 {
            let covered = |(index, update): (usize, &CounterUpdate)| {
                Some((index, self.with(update.counter(), now, |lease| lease.draw(update, now))??))
            };
            draw.drawn.extend(updates.iter().enumerate().filter(|(_, update)| is_leasable(update)).filter_map(covered));
        }
        draw
    }

    /// Takes note of an update that Redis has passed.
    pub fn note(&self, update: &CounterUpdate, standing: &Standing, now: Instant) {
        let id = update.counter();
        if !is_leasable(update) || !lease::is_far_from_limit(standing) {
            return;
        }
        let is_known = self.len() > 0 && self.with(id, now, |lease| lease.note_miss(update, now)).is_some();
        if let Some((requests, since)) = (!is_known).then(|| self.busy.count(id, now)).flatten() {
            let mut shard = self.shard(id).lock();
            if shard.len() < MOST_PER_SHARD && !shard.contains_key(&id) && !self.is_closing.load(Relaxed) {
                shard.insert(id, Lease::wanted(update, requests, since, now));
                if self.count.fetch_add(1, Relaxed) == 0 {
                    self.news.notify_one();
                }
            }
        }
    }

    /// Has the lease on this update's counter given back, if there is one.
    pub fn end(&self, update: &CounterUpdate, now: Instant) {
        self.with(update.counter(), now, |lease| lease.end(now));
    }

    fn with<T>(&self, id: RecordId, now: Instant, work: impl FnOnce(&mut Lease) -> T) -> Option<T> {
        let (done, is_urgent) =
            self.shard(id).lock().get_mut(&id).map(|lease| (work(lease), lease.becomes_urgent(now)))?;
        if is_urgent {
            self.urgent.lock().push(id);
            self.news.notify_one();
        }
        Some(done)
    }

    fn shard(&self, id: RecordId) -> &Mutex<IndexMap<RecordId, Lease, RandomState>> {
        &self.shards[usize::from(id.0[3]) % SHARDS].0
    }
}

/// What one request has set aside of leases. Dropping it puts that back.
pub(super) struct Draw<'a> {
    leases: &'a Leases,
    updates: &'a [CounterUpdate],
    time: Instant,
    /// The index of each update that is covered, in order, with where its client stands once it is spent.
    drawn: Few<(usize, Standing)>,
}

impl Draw<'_> {
    pub fn len(&self) -> usize {
        self.drawn.len()
    }

    pub fn covers(&self, index: usize) -> bool {
        self.drawn.binary_search_by_key(&index, |&(drawn, _)| drawn).is_ok()
    }

    /// Spends what is due, and puts the rest back. `take` hears of each update first, with its index.
    pub fn conclude(mut self, request_passes: bool, mut take: impl FnMut(usize, Standing)) {
        for (index, standing) in self.drawn.drain(..) {
            let update = &self.updates[index];
            let is_spent = request_passes || update.is_forced();
            take(
                index,
                if is_spent {
                    standing
                } else {
                    Standing { used: standing.used - update.cost, counted: 0, ..standing }
                },
            );
            self.leases.with(update.counter(), self.time, |lease| lease.conclude(update.cost, is_spent));
        }
    }
}

impl Drop for Draw<'_> {
    fn drop(&mut self) {
        for update in self.drawn.iter().map(|&(index, _)| &self.updates[index]) {
            self.leases.with(update.counter(), self.time, |lease| lease.conclude(update.cost, false));
        }
    }
}
