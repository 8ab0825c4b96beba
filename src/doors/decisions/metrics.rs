//! What the decision service counts and logs, besides what is counted for every request.

use std::sync::LazyLock;

use prometheus::{IntCounter, IntCounterVec, Opts};

use super::CallError;
use super::route::DecisionRoute;
use crate::telemetry::{Metrics, Throttle};

static COUNTERS: LazyLock<Counters> = LazyLock::new(|| Counters::new().expect("metric names are valid"));

struct Counters {
    calls: IntCounterVec,
    /// The series that nearly every call counts in, looked up ahead of time.
    answered: [IntCounter; DecisionRoute::ALL.len()],
    unknown_domains: IntCounter,
}

impl Counters {
    fn new() -> prometheus::Result<Self> {
        let calls = Opts::new("penstock_decision_calls_total", "Calls to the decision service.");
        let calls = IntCounterVec::new(calls, &["door", "result"])?;
        Ok(Self {
            answered: DecisionRoute::ALL.map(|route| calls.with_label_values(&[route.name(), "answered"])),
            unknown_domains: IntCounter::new(
                "penstock_unknown_domain_total",
                "Calls for a domain that no rule names.",
            )?,
            calls,
        })
    }
}

/// Call it once, if the decision listener opens.
pub fn register_metrics(metrics: &Metrics) {
    metrics.add(Ok(COUNTERS.calls.clone()));
    metrics.add(Ok(COUNTERS.unknown_domains.clone()));
}

pub fn count_answer(route: DecisionRoute) {
    COUNTERS.answered[route as usize].inc();
}

/// Proxies rarely show why a call failed, so the cause is logged here.
pub fn count_error(route: DecisionRoute, error: &CallError) {
    static UNKNOWN_CALLERS: Throttle = Throttle::new();
    static OTHER_ERRORS: Throttle = Throttle::new();
    let (result, throttle) = match error {
        CallError::UnknownCaller(_) => ("forbidden", &UNKNOWN_CALLERS),
        CallError::Unavailable(_) | CallError::Unsettled => ("unavailable", &OTHER_ERRORS),
        _ => ("invalid", &OTHER_ERRORS),
    };
    COUNTERS.calls.with_label_values(&[route.name(), result]).inc();
    if throttle.admit().is_some() {
        tracing::warn!("a call to {} failed: {:?}", route.path(), error.to_string());
    }
}

/// The domain is no label, since a caller could send any number of them.
pub fn count_unknown_domain(domain: &str) {
    static THROTTLE: Throttle = Throttle::new();
    COUNTERS.unknown_domains.inc();
    if THROTTLE.admit().is_some() {
        let shown = &domain[..domain.floor_char_boundary(80)];
        tracing::warn!("no rule names the domain {shown:?}, so its calls pass unlimited");
    }
}
