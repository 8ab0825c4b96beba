//! The gateway's decisions on a clock that is handed in, for replaying past traffic.

use std::cell::Cell;

use super::verdict::counted;
use super::{Ending, Verdict};
use crate::counters::{HoldId, MemoryStore, Operation, Scope};
use crate::policy::Few;
use crate::policy::algorithm::Millis;
use crate::policy::rules::Assessment;

/// Decisions between sweeps. A sweep looks at about as many records, so it adds a constant to each.
const SWEEP_EVERY: u32 = 65_536;

/// Never evicts: memory follows the counters that are live at the log's time.
pub struct OfflineLimiter {
    store: MemoryStore,
    until_sweep: Cell<u32>,
}

impl Default for OfflineLimiter {
    fn default() -> Self {
        Self::new()
    }
}

impl OfflineLimiter {
    pub fn new() -> Self {
        Self { store: MemoryStore::new(usize::MAX), until_sweep: Cell::new(SWEEP_EVERY) }
    }

    pub fn decide(&self, assessment: Assessment, now: Millis) -> Verdict {
        let mut verdict = assessment.into();
        self.judge(&mut verdict, now);
        verdict
    }

    pub fn judge(&self, verdict: &mut Verdict, now: Millis) {
        self.until_sweep.set(self.until_sweep.get().checked_sub(1).unwrap_or_else(|| {
            self.store.sweep(now);
            SWEEP_EVERY
        }));
        let updates: Few<_> = counted(verdict.charges()).collect();
        self.store.apply_into(
            verdict.standings_mut(),
            Operation::Decide,
            HoldId::default(),
            &updates,
            Scope::Whole,
            now,
        );
        verdict.conclude();
    }

    /// Call it before the next decision, since all requests here hold under one ID.
    pub fn settle(&self, verdict: &mut Verdict, ending: &Ending, now: Millis) {
        self.store.apply(Operation::Settle, HoldId::default(), &verdict.settling(ending), Scope::Whole, now);
        verdict.fix_costs(ending);
    }
}
