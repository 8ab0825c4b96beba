//! The metrics that come and go with rules and upstreams. Requests reach them by index, never by label.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use http::StatusCode;

use super::RuleDecision;
use super::per_worker::{Counts, Durations};

/// In microseconds.
const UPSTREAM_BUCKETS: [u64; 14] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000, 5_000_000,
    15_000_000, 60_000_000,
];
/// Where a rule's counts have the requests that it found no key in: after its decisions.
const UNIDENTIFIED: usize = RuleDecision::ALL.len();
/// Then come the requests that it allowed in shadow, and those that it shadowed and would not have refused.
const ALLOWED_IN_SHADOW: usize = UNIDENTIFIED + 1;
const SPARED_IN_SHADOW: usize = UNIDENTIFIED + 2;

/// The series of one snapshot. Only the current snapshot's are scraped, so those of removed rules go by themselves.
#[derive(Default)]
pub struct Series {
    rules: Vec<Arc<RuleSeries>>,
    upstreams: Vec<Arc<UpstreamSeries>>,
}

impl Series {
    /// The series of the snapshot that follows this one, in the order of the names. A name that stays keeps its counts.
    pub fn next<'a>(
        &self,
        rules: impl IntoIterator<Item = &'a str>,
        upstreams: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        Self {
            rules: carry_over(&self.rules, rules, RuleSeries::name, RuleSeries::new),
            upstreams: carry_over(&self.upstreams, upstreams, |series| &series.name, UpstreamSeries::new),
        }
    }

    pub fn rules(&self) -> &[Arc<RuleSeries>] {
        &self.rules
    }

    pub fn upstreams(&self) -> &[Arc<UpstreamSeries>] {
        &self.upstreams
    }

    /// Counts a decision of the rule with this index.
    pub fn count(&self, rule: usize, decision: RuleDecision) {
        if let Some(series) = self.rules.get(rule) {
            series.counts.add(decision as usize, 1);
        }
    }

    /// Notes that a decision was a shadow rule's, and no refusal.
    pub fn count_passed_in_shadow(&self, rule: usize, decision: RuleDecision) {
        if let Some(series) = self.rules.get(rule) {
            series.counts.add(if decision == RuleDecision::Allowed { ALLOWED_IN_SHADOW } else { SPARED_IN_SHADOW }, 1);
        }
    }

    /// Counts a request that the rule turned away because its key was missing or ambiguous.
    pub fn count_unidentified(&self, rule: usize) {
        if let Some(series) = self.rules.get(rule) {
            series.counts.add(UNIDENTIFIED, 1);
        }
    }
}

fn carry_over<'a, T>(
    old: &[Arc<T>],
    names: impl IntoIterator<Item = &'a str>,
    name_of: fn(&T) -> &str,
    new: fn(&str) -> T,
) -> Vec<Arc<T>> {
    let old: HashMap<_, _> = old.iter().map(|series| (name_of(series), series)).collect();
    names.into_iter().map(|name| old.get(name).map_or_else(|| Arc::new(new(name)), |&kept| kept.clone())).collect()
}

pub struct RuleSeries {
    name: Box<str>,
    counts: Counts<{ SPARED_IN_SHADOW + 1 }>,
}

impl RuleSeries {
    fn new(name: &str) -> Self {
        Self { name: name.into(), counts: Counts::default() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn total(&self, decision: RuleDecision) -> u64 {
        self.counts.total(decision as usize)
    }

    pub fn unidentified(&self) -> u64 {
        self.counts.total(UNIDENTIFIED)
    }

    /// How many requests it has passed and refused: in earnest, or while it was in shadow.
    pub fn passed_and_refused(&self, in_shadow: bool) -> [u64; 2] {
        use RuleDecision::{Allowed, Blocked, Delayed, Exempt, Limited, Shadowed};
        let [allowed, spared] = [ALLOWED_IN_SHADOW, SPARED_IN_SHADOW].map(|index| self.counts.total(index));
        if in_shadow {
            return [allowed + spared, self.total(Shadowed).saturating_sub(spared)];
        }
        let passed = self.total(Allowed) + self.total(Delayed) + self.total(Exempt);
        [passed.saturating_sub(allowed), self.total(Limited) + self.total(Blocked) + self.unidentified()]
    }
}

pub struct UpstreamSeries {
    pub(super) name: Box<str>,
    /// Indexed by status, which has three digits.
    by_status: Box<[Counts<1>]>,
    pub(super) duration: Durations,
}

impl UpstreamSeries {
    fn new(name: &str) -> Self {
        let by_status = (0..1000).map(|_| Counts::default()).collect();
        Self { name: name.into(), by_status, duration: Durations::new(&UPSTREAM_BUCKETS) }
    }

    /// Counts a response head, or the 502 or 504 that the gateway gave in its place.
    pub fn responded(&self, status: StatusCode, after: Duration) {
        self.by_status.get(usize::from(status.as_u16())).into_iter().for_each(|counts| counts.add(0, 1));
        self.duration.observe(after);
    }

    /// Each status that a response has had, with how many had it.
    pub(super) fn responses(&self) -> impl Iterator<Item = (usize, u64)> {
        self.by_status.iter().map(|counts| counts.total(0)).enumerate().filter(|&(_, count)| count > 0)
    }

    /// How many responses had a 5xx status.
    pub fn errors(&self) -> u64 {
        self.by_status[500..600].iter().map(|counts| counts.total(0)).sum()
    }
}

/// Making a metric fails only on a bad or repeated name, and all names are constants.
pub fn fixed<T>(result: prometheus::Result<T>) -> T {
    result.expect("metric names are valid and distinct")
}
