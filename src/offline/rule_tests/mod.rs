//! Runs the tests of rule files through the pipeline, each with empty counters and on a clock of its own.
//!
//! `effort` refuses tests that would take too long, `rehearsal` sends a step's requests, and `tally` holds what became
//! of them against what was expected.

mod effort;
mod rehearsal;
mod tally;

use self::rehearsal::Rehearsal;
use crate::config::{ConfigError, Diagnostics, Loaded, Place, RuleTest, Settings, UpstreamSettings};
use crate::policy::rules::RuleSet;

/// A test ends at its first step that fails.
pub fn run_tests(loaded: &Loaded) -> Result<(), Diagnostics> {
    run_tests_while(loaded, &|| true)
}

/// Once `is_wanted` is false, no more requests are sent, and the result means nothing.
pub fn run_tests_while(loaded: &Loaded, is_wanted: &dyn Fn() -> bool) -> Result<(), Diagnostics> {
    Diagnostics::unless_none(effort::excess(loaded))?;
    let Loaded { settings, rules, tests, .. } = loaded;
    // Rules that are tested on their own must read a model call as their gateway will.
    let lacks_model_api = settings.upstreams.is_empty() && settings.decisions.is_none() && rules.counts_tokens();
    let completed = lacks_model_api.then(|| Settings { upstreams: UpstreamSettings::stand_ins(), ..settings.clone() });
    let settings = completed.as_ref().unwrap_or(settings);
    Diagnostics::unless_none(tests.iter().filter_map(|test| failure(test, settings, rules, is_wanted)))
}

fn failure<'t>(
    test: &'t RuleTest,
    settings: &Settings,
    rules: &RuleSet,
    is_wanted: &dyn Fn() -> bool,
) -> Option<(&'t Place, ConfigError)> {
    test.unknown_rules(rules).next().or_else(|| {
        let rehearsal = Rehearsal::new(test, settings, rules);
        let (step, flaw) = test.steps.iter().find_map(|step| Some((step, rehearsal.play(step, is_wanted).err()?)))?;
        Some((&step.place, ConfigError { problem: format!("test {} failed: {}", test.name, flaw.problem), ..flaw }))
    })
}
