//! What Redis missed: usage of long windows, and holds that have ended.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use parking_lot::Mutex;

use crate::algorithm::HOUR;
use crate::store::meter::RecordId;
use crate::store::{HoldId, LEASE, Posting};

/// Past `most` of either kind, the rest is let go: usage is then forgiven, and holds lapse.
pub struct Backlog {
    /// Each posting's cost is all that was charged here and not in Redis.
    usage: Mutex<IndexMap<RecordId, Posting, RandomState>>,
    /// Spares live requests the lock.
    has_usage: AtomicBool,
    releases: Mutex<VecDeque<Release>>,
    most: usize,
}

pub(super) struct Release {
    pub hold: HoldId,
    pub posting: Posting,
    lapses: Instant,
}

impl Backlog {
    pub fn new(most: usize) -> Self {
        Self { usage: Mutex::default(), has_usage: AtomicBool::new(false), releases: Mutex::default(), most }
    }

    /// Shorter windows are not worth the writes: they end soon anyway.
    pub(super) fn owe_usage(&self, posting: &Posting) {
        if posting.cost == 0 || posting.meter.allowance.limit().is_none_or(|limit| limit.window.length() < HOUR) {
            return;
        }
        let mut usage = self.usage.lock();
        let before = usage.get(&posting.counter()).map(|owed| owed.cost);
        if before.is_some() || usage.len() < self.most {
            let cost = posting.cost.saturating_add(before.unwrap_or(0));
            usage.insert(posting.counter(), Posting { cost, held: 0, ..posting.clone() });
            self.has_usage.store(true, Relaxed);
        }
    }

    pub fn has_usage(&self) -> bool {
        self.has_usage.load(Relaxed)
    }

    pub fn take_usage_of(&self, posting: &Posting) -> Option<Posting> {
        self.usage.lock().swap_remove(&posting.counter())
    }

    /// Looks at up to `most` entries below `cursor`, moves it past them, and takes those that are `wanted`.
    pub(super) fn take_usage(
        &self,
        cursor: &mut usize,
        most: usize,
        wanted: impl Fn(&Posting) -> bool,
    ) -> Vec<Posting> {
        let mut usage = self.usage.lock();
        let end = usage.len().min(*cursor);
        *cursor = end.saturating_sub(most);
        let taken = (*cursor..end)
            .rev()
            .filter_map(|index| wanted(&usage[index]).then(|| usage.swap_remove_index(index))?)
            .map(|(_, posting)| posting)
            .collect();
        if usage.is_empty() {
            *usage = IndexMap::default();
            self.has_usage.store(false, Relaxed);
        }
        taken
    }

    /// For holds that Redis has, or may have, and that no request will give back. Their costs are charged then.
    pub fn owe_releases(&self, hold: HoldId, postings: impl IntoIterator<Item = Posting>) {
        let lapses = Instant::now() + Duration::from_millis(LEASE);
        let owed = postings.into_iter().filter(|posting| posting.held > 0);
        self.keep(owed.map(|posting| Release { hold, posting, lapses }));
    }

    pub(super) fn keep(&self, owed: impl IntoIterator<Item = Release>) {
        let mut releases = self.releases.lock();
        let room = self.most.saturating_sub(releases.len());
        releases.extend(owed.into_iter().take(room));
    }

    pub(super) fn take_releases(&self) -> impl Iterator<Item = Release> + use<> {
        let releases = std::mem::take(&mut *self.releases.lock());
        releases.into_iter().filter(|release| release.lapses > Instant::now())
    }
}
