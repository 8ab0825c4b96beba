//! Runs the tests of rule files through the pipeline, each with empty counters and on a clock of its own.
//!
//! `effort` refuses tests that would take too long, `rehearsal` sends a step's requests, and `tally` holds what became
//! of them against what was expected.

mod effort;
mod rehearsal;
mod tally;

use self::rehearsal::Rehearsal;
use crate::config::{ConfigError, Diagnostics, Loaded, Place, RuleTest};

/// A test ends at its first step that fails.
pub fn run_tests(loaded: &Loaded) -> Result<(), Diagnostics> {
    Diagnostics::unless_none(effort::excess(loaded))?;
    Diagnostics::unless_none(loaded.tests.iter().filter_map(|test| failure(test, loaded)))
}

fn failure<'t>(test: &'t RuleTest, loaded: &Loaded) -> Option<(&'t Place, ConfigError)> {
    test.unknown_rules(&loaded.rules).next().or_else(|| {
        let rehearsal = Rehearsal::new(test, loaded);
        let (step, flaw) = test.steps.iter().find_map(|step| Some((step, rehearsal.play(step).err()?)))?;
        Some((&step.place, ConfigError { problem: format!("test {} failed: {}", test.name, flaw.problem), ..flaw }))
    })
}
