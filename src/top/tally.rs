//! Counts keys as they come, and keeps the text of those that may be among the heaviest. Adding never allocates.

use std::cmp::Reverse;
use std::ops::Range;

use foldhash::{HashSet, HashSetExt};

use super::Summary;
use super::key::MAX_KEY;
use super::sketch::{Fingerprint, Sketch};
use super::summary::CANDIDATES;

/// Candidates are let in until there are this many, and then the lighter half goes. That keeps the same keys as a
/// heap would, at a constant cost for each.
const ROOM: usize = 2 * CANDIDATES;

pub struct Tally {
    sketch: Sketch,
    candidates: Vec<Candidate>,
    known: HashSet<Fingerprint>,
    /// The candidates' keys, end to end.
    keys: Vec<u8>,
    /// A key must be heavier than this to become a candidate.
    floor: u32,
}

struct Candidate {
    fingerprint: Fingerprint,
    key: Range<usize>,
    weight: u32,
}

impl Tally {
    pub fn add(&mut self, key: &[u8], count: u32) {
        let fingerprint = Fingerprint::of(key);
        let weight = self.sketch.add(fingerprint, count);
        if weight > self.floor && self.known.insert(fingerprint) {
            let start = self.keys.len();
            self.keys.extend_from_slice(key);
            self.candidates.push(Candidate { fingerprint, key: start..self.keys.len(), weight });
            if self.candidates.len() == ROOM {
                self.drop_lighter_half();
            }
        }
    }

    fn drop_lighter_half(&mut self) {
        for candidate in &mut self.candidates {
            candidate.weight = self.sketch.estimate(candidate.fingerprint);
        }
        self.floor = self.candidates.select_nth_unstable_by_key(CANDIDATES, |c| Reverse(c.weight)).1.weight;
        self.candidates.truncate(CANDIDATES);

        // In this order, each key moves down over bytes that are no longer needed.
        self.candidates.sort_unstable_by_key(|candidate| candidate.key.start);
        self.known.clear();
        let mut end = 0;
        for candidate in &mut self.candidates {
            self.known.insert(candidate.fingerprint);
            self.keys.copy_within(candidate.key.clone(), end);
            candidate.key = end..end + candidate.key.len();
            end = candidate.key.end;
        }
        self.keys.truncate(end);
    }

    /// What was counted since the last call, if anything.
    pub fn take(&mut self) -> Option<Summary> {
        if self.candidates.is_empty() {
            return None;
        }
        let counts = self
            .candidates
            .drain(..)
            .map(|candidate| (self.keys[candidate.key].into(), self.sketch.estimate(candidate.fingerprint).into()))
            .collect();
        self.known.clear();
        self.keys.clear();
        self.floor = 0;
        Some(Summary { sketch: std::mem::take(&mut self.sketch), counts })
    }
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            sketch: Sketch::default(),
            candidates: Vec::with_capacity(ROOM),
            known: HashSet::with_capacity(ROOM),
            keys: Vec::with_capacity(ROOM * MAX_KEY),
            floor: 0,
        }
    }
}
