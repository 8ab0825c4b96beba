//! What `on_failure` does with an operation that Redis could not take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::store::operation::refused;
use crate::store::redis::Failure;
use crate::store::{
    HoldId, MemoryStore, OnFailure, Operation, Outcome, Outcomes, Posting, Postings, Refusal, SHORT_RETRY, Scope,
    Shared, wall_clock,
};

/// Local counters outlive an outage, so a second one grants no second share.
pub struct Fallback {
    pub memory: Arc<MemoryStore>,
    on_failure: OnFailure,
    pub requests: AtomicU64,
}

impl Fallback {
    pub fn new(memory: Arc<MemoryStore>, on_failure: OnFailure) -> Self {
        Self { memory, on_failure, requests: AtomicU64::new(0) }
    }

    pub fn policy(&self, posting: &Posting) -> OnFailure {
        posting.meter.terms.on_failure.unwrap_or(self.on_failure)
    }
}

impl Shared {
    pub(super) fn share(&self) -> Scope {
        Scope::Share(self.fleet.gateways.load(Relaxed))
    }

    /// Decides, checks or settles from memory.
    pub(in crate::store) fn fall_back(
        &self,
        operation: Operation,
        hold: HoldId,
        postings: &[Posting],
        failure: Failure,
    ) -> Outcomes {
        let (deciding, now) = (operation != Operation::Settle, Instant::now());
        let mut outcomes: Outcomes = postings
            .iter()
            .map(|posting| match self.fallback.policy(posting) {
                OnFailure::Local if deciding => self.refusals.standing(posting, now),
                OnFailure::Deny if deciding => {
                    Some(Outcome { refusal: Some(Refusal::Unavailable), wait: SHORT_RETRY, ..Outcome::default() })
                }
                _ => None,
            })
            .collect();
        let operation = if refused(postings, &outcomes) { Operation::Check } else { operation };

        let is_local =
            |&index: &usize| outcomes[index].is_none() && self.fallback.policy(&postings[index]) == OnFailure::Local;
        let places: Vec<usize> = (0..postings.len()).filter(is_local).collect();
        let local: Postings = places.iter().map(|&index| postings[index].clone()).collect();
        let counted = self.fallback.memory.apply(operation, hold, &local, self.share(), wall_clock());

        // A call whose reply was lost may have been charged in Redis already.
        if failure == Failure::Unsent && operation != Operation::Check && !refused(&local, &counted) {
            let charged =
                local.iter().zip(&counted).filter(|(_, outcome)| outcome.is_some_and(|it| it.refusal.is_none()));
            charged.for_each(|(posting, _)| self.backlog.owe_usage(posting));
        }
        places.into_iter().zip(counted).for_each(|(index, outcome)| outcomes[index] = outcome);
        outcomes
    }
}
