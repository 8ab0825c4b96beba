//! Bounds the work of tests before any has run. It counts and does not time, so every machine refuses the same tests.

use super::rehearsal::{MOST_YEARS, facts_of};
use crate::config::{ConfigError, Loaded, Place, TestRequest};
use crate::policy::algorithm::DAY;
use crate::policy::request::Account;
use crate::policy::rules::{Condition, Rule};

/// For all tests together, in units of about what one rule takes to judge one request.
const MOST_EFFORT: u64 = 8_000_000;
/// What the plainest request counts for. So there may be a million.
const LEAST_PER_REQUEST: u64 = 8;
/// Making a test's counters, and explaining its failure.
const PER_TEST: u64 = 100;
const BYTES_PER_UNIT: usize = 128;
const PATTERNS_PER_UNIT: usize = 8;

/// The first step that goes too far.
pub fn excess(loaded: &Loaded) -> Option<(&Place, ConfigError)> {
    let weights: Vec<_> = loaded.rules.rules().iter().map(weight).collect();
    let mut left = MOST_EFFORT;
    for test in &loaded.tests {
        let mut time = 0;
        left = left.saturating_sub(PER_TEST + weights.len() as u64);
        for step in &test.steps {
            let each = step.request.as_ref().map_or(1, |request| of_request(request, &weights, loaded));
            time += step.schedule.duration;
            let (problem, fix) = if step.schedule.count > left / each {
                let fix = format!(
                    "it sends {} requests, and the tests have room for {} more",
                    step.schedule.count,
                    left / each
                );
                ("would take too long", fix + "; use a wait, or a smaller limit")
            } else if time > MOST_YEARS * 366 * DAY {
                ("lasts too long", format!("a test may span {MOST_YEARS} years"))
            } else {
                left -= step.schedule.count * each;
                continue;
            };
            return Some((&step.place, ConfigError::new(format!("test {} {problem}", test.name), fix)));
        }
    }
    None
}

fn weight(rule: &Rule) -> usize {
    let patterns = rule.conditions().flat_map(Condition::tests).map(|test| 1 + test.wildcards());
    1 + patterns.sum::<usize>() / PATTERNS_PER_UNIT
}

fn of_request(request: &TestRequest, weights: &[usize], Loaded { settings, rules, .. }: &Loaded) -> u64 {
    let (head, facts) = (&request.head, facts_of(request, &request.head, settings));
    let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    let of_client = request.user.as_ref().map_or(0, String::len) + request.account.as_ref().map_or(0, Account::size);
    let size = head.uri.path_and_query().map_or(0, |it| it.as_str().len()) + headers.sum::<usize>() + of_client;
    let of_rules: usize = facts.readings().flat_map(|it| rules.candidates(it)).map(|rule| weights[rule]).sum();
    // Each rule may read the head, and the body is read once.
    LEAST_PER_REQUEST.max((of_rules * (1 + size / (8 * BYTES_PER_UNIT)) + request.body.len() / BYTES_PER_UNIT) as u64)
}
