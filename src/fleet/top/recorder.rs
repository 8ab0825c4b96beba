//! A worker's way to count requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::By;
use super::chart::KeyKind;
use super::key::{self, ANY_SHADOW_RULE, Tag};
use super::spending::SpendingTable;
use super::tally::{KeyRuns, Tallies};
use crate::counters::limiter::Verdict;
use crate::fleet::refusals::{LANES, Objection, Refusals};
use crate::policy::Refusal;
use crate::policy::pricing::Tokens;
use crate::policy::request::Facts;
use crate::policy::rules::{Denial, RuleSet};

/// So many requests between two flushes are all counted rule by rule. Beyond that, a sample is.
const UNSAMPLED: u32 = 512;

/// What all workers have recorded.
#[derive(Default)]
pub(super) struct Recorded {
    pub lanes: [Lane; LANES],
    pub tallies: [Mutex<Tallies>; KeyKind::COUNT],
    pub spending: SpendingTable,
    recorders: AtomicUsize,
}

impl Recorded {
    pub fn recorder(self: &Arc<Self>, refusals: Arc<Refusals>) -> TopRecorder {
        TopRecorder { recorded: self.clone(), refusals, lane: self.recorders.fetch_add(1, Ordering::Relaxed) % LANES }
    }
}

/// A worker's notes, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Lane(pub Mutex<Notes>);

pub struct TopRecorder {
    recorded: Arc<Recorded>,
    refusals: Arc<Refusals>,
    lane: usize,
}

/// What one worker has noted.
#[derive(Default)]
pub(super) struct Notes {
    pub batches: [KeyRuns; KeyKind::COUNT],
    /// For requests that met no objection, and for the others.
    pub samplers: [Sampler; 2],
}

/// Picks ever fewer requests as traffic grows.
#[derive(Default)]
pub(super) struct Sampler {
    seen: u32,
}

impl Sampler {
    /// How many requests this one stands for, if it is picked.
    fn pick(&mut self) -> Option<u32> {
        let weight = (self.seen / UNSAMPLED + 1).next_power_of_two();
        self.seen = self.seen.saturating_add(1);
        (fastrand::u32(..) & (weight - 1) == 0).then_some(weight)
    }
}

impl TopRecorder {
    /// A request has no verdict if it was stopped before it could be decided. `shed_by` is the upstream that had no room for it.
    pub fn record(&self, facts: &Facts, verdict: Option<&Verdict>, shed_by: Option<&str>, rules: &RuleSet) {
        let is_blamed = |denial: &Denial| !matches!(denial, Denial::Account(_) | Denial::StoreDown);
        let limited = verdict.and_then(|verdict| verdict.denial.as_ref()).is_some_and(is_blamed);
        let notes = &mut *self.recorded.lanes[self.lane].0.lock();
        key::each_key(facts, |by, key| self.note(notes, KeyKind { by, per_rule: false }, key, 1, limited.into()));

        let Some(verdict) = verdict else { return };
        let mut met_objection = false;
        Objection::each(verdict, rules.rules(), |objection| {
            met_objection = true;
            self.refusals.note(self.lane, &objection, facts, rules);
        });
        if let Some(upstream) = shed_by {
            self.refusals.note(self.lane, &Objection::of_upstream(upstream), facts, rules);
        }
        if let Some(weight) = notes.samplers[usize::from(met_objection)].pick() {
            self.note_counters(notes, facts, verdict, rules, weight);
            self.note_objections(notes, facts, verdict, rules, weight);
        }
    }

    /// Adds a model call to the spending. `is_real`: the provider has answered it, so its model exists.
    pub fn record_spending(&self, facts: &Facts, verdict: &Verdict, tokens: Tokens, cost: Option<u64>, is_real: bool) {
        self.recorded.spending.add(facts, verdict, tokens, cost, is_real);
    }

    /// Spelling out a rule's key takes a hash and an allocation, which is why only a sample comes here.
    fn note_counters(&self, notes: &mut Notes, facts: &Facts, verdict: &Verdict, rules: &RuleSet, weight: u32) {
        for (charge, standing) in verdict.counted() {
            let named = key::of_counter(charge.client, rules.key_of(charge, facts));
            let key = key::tagged(key::tag(&charge.tier.rule, charge.tier.terms.shadow), named.as_bytes());
            let refused = standing.refusal.is_some_and(|refusal| refusal != Refusal::Unavailable);
            self.note(notes, KeyKind { by: By::Key, per_rule: true }, &key, weight, weight * u32::from(refused));
        }
    }

    fn note_objections(&self, notes: &mut Notes, facts: &Facts, verdict: &Verdict, rules: &RuleSet, weight: u32) {
        let mut tags = SmallVec::<[Tag; 4]>::new();
        Objection::each(verdict, rules.rules(), |objection| {
            let Some(rule) = objection.blaming_rule() else { return };
            tags.push(key::tag(rule, objection.shadow));
            tags.extend(objection.shadow.then(|| key::tag(ANY_SHADOW_RULE, false)));
        });
        tags.sort_unstable();
        tags.dedup();
        for tag in tags {
            key::each_key(facts, |by, key| {
                self.note(notes, KeyKind { by, per_rule: true }, &key::tagged(tag, key), 0, weight);
            });
        }
    }

    fn note(&self, notes: &mut Notes, stream: KeyKind, key: &[u8], requests: u32, limited: u32) {
        let batch = &mut notes.batches[stream.index()];
        batch.note(key, requests, limited);
        if batch.is_full() {
            batch.fold_into(&mut self.recorded.tallies[stream.index()].lock());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn light_traffic_is_counted_exactly_and_heavy_traffic_by_a_small_fair_sample() {
        fastrand::seed(1);
        let mut sampler = Sampler::default();
        assert!((0..UNSAMPLED).all(|_| sampler.pick() == Some(1)));
        let weights: Vec<_> = (0..200_000).filter_map(|_| sampler.pick()).collect();
        assert!(weights.len() < 3_000, "{}", weights.len());
        assert!((180_000..220_000).contains(&weights.iter().sum::<u32>()));
    }
}
