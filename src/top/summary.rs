//! Traffic in a form that can be added up across time and across gateways.

use foldhash::HashMap;

use super::sketch::{Fingerprint, Sketch};

/// How many keys a stored summary keeps by name.
pub const CANDIDATES: usize = 400;

/// A sketch of all keys, and counts of their own for the heaviest. Noise in a sketch grows with all that is added to
/// it; a candidate's count only picks up the noise of the parts in which it was no candidate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub(super) sketch: Sketch,
    pub(super) counts: HashMap<Box<[u8]>, u64>,
}

impl Summary {
    /// Adds `other`, and keeps the `keep` heaviest candidates of both.
    pub fn merge(&mut self, other: &Self, keep: usize) {
        for (key, count) in &mut self.counts {
            *count = count.saturating_add(other.counts.get(key).copied().unwrap_or_else(|| other.estimate(key)));
        }
        for (key, count) in &other.counts {
            if !self.counts.contains_key(key) {
                self.counts.insert(key.clone(), count.saturating_add(self.estimate(key)));
            }
        }
        self.sketch.merge(&other.sketch);
        if self.counts.len() > keep {
            self.counts = self.heaviest(keep).into_iter().map(|(key, count)| (key.into(), count)).collect();
        }
    }

    /// The heaviest first; equal counts in the order of their keys.
    pub fn heaviest(&self, k: usize) -> Vec<(&[u8], u64)> {
        let mut ranked: Vec<_> = self.counts.iter().map(|(key, count)| (&**key, *count)).collect();
        ranked.sort_unstable_by_key(|&(key, count)| (std::cmp::Reverse(count), key));
        ranked.truncate(k);
        ranked
    }

    fn estimate(&self, key: &[u8]) -> u64 {
        self.sketch.estimate(Fingerprint::of(key)).into()
    }
}
