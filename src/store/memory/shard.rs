//! A bounded table of records, which knows what to forget when it is full.

use std::collections::hash_map;

use foldhash::{HashMap, HashSet};

use super::table::Table;
use crate::algorithm::{Counter, Millis};
use crate::store::HoldId;
use crate::store::meter::RecordId;

/// How many neighbours compete for an eviction.
const CANDIDATES: usize = 16;
/// Expired records stay this long, so that those of busy clients are not dropped and made again all the time.
const LINGER: Millis = 1_000;

pub(super) struct Shard {
    records: Table<Record>,
    /// Never evicted: `max_requests` bounds them.
    holds: HashMap<RecordId, Holds>,
    most_records: usize,
    pub evictions: u64,
}

pub(super) struct Record {
    /// A ban has none: its expiry says it all.
    pub counter: Option<Counter>,
    pub expires: Millis,
    /// The record with the earliest goes first. It is the last charge, or lies ahead while the client is refused.
    pub needed_until: Millis,
}

#[derive(Default)]
struct Holds {
    total: u64,
    holders: HashSet<HoldId>,
}

impl Shard {
    pub fn new(most_records: usize) -> Self {
        let most_records = most_records.clamp(1, Table::<Record>::MOST_ENTRIES);
        Self { records: Table::new(), holds: HashMap::default(), most_records, evictions: 0 }
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn get(&mut self, id: RecordId) -> Option<&mut Record> {
        self.records.place_of(id).map(|place| self.records.at(place))
    }

    pub fn insert(&mut self, id: RecordId, record: Record, now: Millis) {
        self.remove(id);
        if self.len() >= self.most_records {
            self.evict(now);
        }
        self.records.push(id, record);
    }

    pub fn remove(&mut self, id: RecordId) {
        if let Some(place) = self.records.place_of(id) {
            self.records.swap_remove(place);
        }
    }

    fn evict(&mut self, now: Millis) {
        let (len, first) = (self.len(), fastrand::usize(..self.len()));
        let mut worth = |&place: &usize| {
            let record = self.records.at(place);
            (record.expires > now).then_some(record.needed_until)
        };
        let victim = (first..first + CANDIDATES).map(|place| place % len).min_by_key(&mut worth).unwrap_or(first);
        self.evictions += u64::from(worth(&victim).is_some());
        self.records.swap_remove(victim);
    }

    pub fn sweep(&mut self, now: Millis) {
        self.records.retain(|record| record.expires + LINGER > now);
    }

    pub fn held(&self, counter: RecordId) -> u64 {
        self.holds.get(&counter).map_or(0, |holds| holds.total)
    }

    pub fn is_holding(&self, counter: RecordId, hold: HoldId) -> bool {
        self.holds.get(&counter).is_some_and(|holds| holds.holders.contains(&hold))
    }

    pub fn hold(&mut self, counter: RecordId, hold: HoldId, amount: u64) {
        let holds = self.holds.entry(counter).or_default();
        if holds.holders.insert(hold) {
            holds.total += amount;
        }
    }

    /// Giving back what is not held does nothing.
    pub fn release(&mut self, counter: RecordId, hold: HoldId, amount: u64) {
        if let hash_map::Entry::Occupied(mut holds) = self.holds.entry(counter)
            && holds.get_mut().holders.remove(&hold)
        {
            holds.get_mut().total -= amount;
            if holds.get().holders.is_empty() {
                holds.remove();
            }
        }
    }
}
