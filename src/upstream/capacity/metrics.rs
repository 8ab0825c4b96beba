//! The metrics of one upstream's queue.

use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

use super::decay::Seconds;
use crate::config::Priority;
use crate::telemetry::fixed;

const WAIT_BUCKETS: [f64; 13] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 30., 300.];

pub struct GateMetrics {
    upstream: String,
    all_waits: HistogramVec,
    all_shed: IntCounterVec,
    /// By priority.
    waits: [Histogram; Priority::ALL.len()],
    shed: [IntCounter; Priority::ALL.len()],
}

/// What is read from the scheduler for each scrape.
pub struct Levels {
    pub limit: Option<u32>,
    pub in_flight: u32,
    pub waiting: [usize; Priority::ALL.len()],
}

impl GateMetrics {
    pub fn new(upstream: &str) -> Self {
        let waits =
            HistogramOpts::new("penstock_capacity_wait_seconds", "How long requests waited before they were sent.");
        let waits = waits.const_label("upstream", upstream).buckets(WAIT_BUCKETS.to_vec());
        let shed = Opts::new("penstock_capacity_shed_total", "Requests that the upstream had no room for.");
        let all_waits = fixed(HistogramVec::new(waits, &["priority"]));
        let all_shed = fixed(IntCounterVec::new(shed.const_label("upstream", upstream), &["priority"]));
        Self {
            upstream: upstream.to_owned(),
            waits: Priority::ALL.map(|priority| all_waits.with_label_values(&[priority.name()])),
            shed: Priority::ALL.map(|priority| all_shed.with_label_values(&[priority.name()])),
            all_waits,
            all_shed,
        }
    }

    pub fn sent(&self, priority: Priority, waited: Seconds) {
        self.waits[priority as usize].observe(waited);
    }

    pub fn shed(&self, priority: Priority) {
        self.shed[priority as usize].inc();
    }

    pub fn shed_so_far(&self, priority: Priority) -> u64 {
        self.shed[priority as usize].get()
    }

    pub fn register(&self, levels: Levels, registry: &Registry) -> prometheus::Result<()> {
        let options = |name, help| Opts::new(name, help).const_label("upstream", &self.upstream);
        let gauge = |options, value: u32| {
            let gauge = IntGauge::with_opts(options)?;
            gauge.set(value.into());
            registry.register(Box::new(gauge))
        };
        if let Some(limit) = levels.limit {
            gauge(options("penstock_capacity_limit", "How many requests this gateway may have in flight."), limit)?;
        }
        gauge(options("penstock_capacity_in_flight", "Requests that have a slot."), levels.in_flight)?;
        let waiting =
            IntGaugeVec::new(options("penstock_capacity_waiting", "Requests that wait for a slot."), &["priority"])?;
        for (priority, count) in Priority::ALL.into_iter().zip(levels.waiting) {
            waiting.with_label_values(&[priority.name()]).set(count as i64);
        }
        registry.register(Box::new(waiting))?;
        registry.register(Box::new(self.all_waits.clone()))?;
        registry.register(Box::new(self.all_shed.clone()))
    }
}
