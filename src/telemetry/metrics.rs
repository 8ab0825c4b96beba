//! The metrics that last as long as the process, and the text in which Prometheus scrapes all metrics.

use std::fmt::{Display, Write};
use std::fs;
use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

use super::per_worker::{Counts, Durations};
use super::series::fixed;
use super::{Decision, RuleDecision, Series};
use crate::counters::StoreStats;

/// In microseconds.
const DECISION_BUCKETS: [u64; 12] = [10, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 50_000, 250_000, 1_000_000];

/// A static, since diagnostics are written before there are any [`Metrics`].
pub(super) static DIAGNOSTICS_DROPPED: LazyLock<IntCounter> = LazyLock::new(|| {
    fixed(IntCounter::new("penstock_diagnostics_dropped_total", "Lines of diagnostics that were not written."))
});

pub struct Metrics {
    /// Open connections on the proxy listener.
    pub connections: IntGauge,
    /// Requests that wait for their turn in a leaky bucket.
    pub queued_requests: IntGauge,
    pub(super) access_log_dropped: IntCounter,
    registry: Registry,
    requests: Counts<{ Decision::ALL.len() }>,
    decision_duration: Durations,
    reloads_ok: IntCounter,
    reloads_failed: IntCounter,
    last_reload_successful: IntGauge,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let gauge = |name, help| registered(&registry, IntGauge::new(name, help));
        let reloads = Opts::new("penstock_reloads_total", "Reloads of the configuration and the rules.");
        let reloads = registered(&registry, IntCounterVec::new(reloads, &["result"]));
        let last_reload_successful =
            gauge("penstock_last_reload_successful", "0 while the files on disk have an error and are not live.");
        last_reload_successful.set(1);
        let dropped = IntCounter::new("penstock_access_log_dropped_total", "Access log lines that were not written.");

        registered(&registry, Ok(DIAGNOSTICS_DROPPED.clone()));

        let build = Opts::new("penstock_build_info", "Always 1; the label tells the version.");
        registered(&registry, IntGauge::with_opts(build.const_label("version", env!("CARGO_PKG_VERSION")))).set(1);

        Self {
            connections: gauge("penstock_connections", "Open client connections."),
            queued_requests: gauge("penstock_queued_requests", "Requests waiting for their turn in a leaky bucket."),
            access_log_dropped: registered(&registry, dropped),
            requests: Counts::default(),
            decision_duration: Durations::new(&DECISION_BUCKETS),
            reloads_ok: reloads.with_label_values(&["ok"]),
            reloads_failed: reloads.with_label_values(&["error"]),
            last_reload_successful,
            registry,
        }
    }

    /// Adds a metric that a feature keeps itself. Its name must be a constant, and be added once.
    pub fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        registered(&self.registry, metric)
    }

    /// Counts a request. Call it once for each.
    pub fn count(&self, decision: Decision) {
        self.requests.add(decision as usize, 1);
    }

    pub fn total(&self, decision: Decision) -> u64 {
        self.requests.total(decision as usize)
    }

    /// Records how long a verdict took, without the wait in a leaky bucket.
    pub fn decided_in(&self, time: Duration) {
        self.decision_duration.observe(time);
    }

    /// How many reloads have succeeded.
    pub fn reloads(&self) -> u64 {
        self.reloads_ok.get()
    }

    pub fn reloaded(&self, successfully: bool) {
        if successfully { &self.reloads_ok } else { &self.reloads_failed }.inc();
        self.last_reload_successful.set(successfully.into());
    }

    /// The text that Prometheus scrapes. `upstreams` has what else is known of them for this scrape.
    pub fn render(
        &self,
        series: &Series,
        rules_digest: &str,
        upstreams: Registry,
        store: &StoreStats,
    ) -> prometheus::Result<String> {
        let mut text =
            Exposition(TextEncoder.encode_to_string(&[self.registry.gather(), upstreams.gather()].concat())?);
        text.requests(self);
        text.upstreams(series);
        text.rules(series, rules_digest);
        text.store(store);
        if let Some(process) = ProcessStats::read() {
            text.process(&process);
        }
        Ok(text.0)
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

fn registered<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = fixed(metric);
    fixed(registry.register(Box::new(metric.clone())));
    metric
}

/// Writes the figures that are kept outside the registry. Their labels never need escaping.
struct Exposition(String);

impl Exposition {
    fn requests(&mut self, metrics: &Metrics) {
        let name = "penstock_requests_total";
        self.family(name, "counter", "Requests, by what the gateway did with them.");
        for decision in Decision::ALL {
            self.sample(name, format_args!(r#"{{decision="{}"}}"#, decision.name()), metrics.total(decision));
        }
        let name = "penstock_decision_duration_seconds";
        self.family(name, "histogram", "Time taken to allow or refuse a request.");
        self.histogram(name, "", &metrics.decision_duration);
    }

    fn upstreams(&mut self, series: &Series) {
        let name = "penstock_upstream_responses_total";
        self.family(name, "counter", "Responses to forwarded requests, by status.");
        for upstream in series.upstreams() {
            for (status, count) in upstream.responses() {
                self.sample(name, format_args!(r#"{{code="{status}",upstream="{}"}}"#, upstream.name), count);
            }
        }
        let name = "penstock_upstream_duration_seconds";
        self.family(name, "histogram", "Time from forwarding a request to the head of its response.");
        for upstream in series.upstreams() {
            self.histogram(name, &format!(r#"upstream="{}""#, upstream.name), &upstream.duration);
        }
    }

    fn histogram(&mut self, name: &str, label: &str, durations: &Durations) {
        let (labels, comma) = if label.is_empty() { (String::new(), "") } else { (format!("{{{label}}}"), ",") };
        let mut all = 0;
        for (bound, count) in durations.buckets() {
            let bound = bound.map_or("+Inf".to_owned(), |seconds| seconds.to_string());
            self.sample(name, format_args!(r#"_bucket{{{label}{comma}le="{bound}"}}"#), count);
            all = count;
        }
        self.sample(name, format_args!("_sum{labels}"), durations.seconds());
        self.sample(name, format_args!("_count{labels}"), all);
    }

    fn rules(&mut self, series: &Series, digest: &str) {
        self.family("penstock_rules_info", "gauge", "Always 1; the label is the same at gateways with equal rules.");
        self.sample("penstock_rules_info", format_args!(r#"{{digest="{digest}"}}"#), 1);
        self.single("penstock_rules", "gauge", "Live rules.", series.rules().len() as u64);
        let name = "penstock_rule_decisions_total";
        self.family(name, "counter", "Requests, by rule and by what the rule made of them.");
        for rule in series.rules() {
            for decision in RuleDecision::ALL {
                let labels = format_args!(r#"{{decision="{}",rule="{}"}}"#, decision.name(), rule.name());
                self.sample(name, labels, rule.total(decision));
            }
        }
    }

    fn store(&mut self, store: &StoreStats) {
        self.single(
            "penstock_store_up",
            "gauge",
            "0 while Redis, or a shard of it, is not in use.",
            u8::from(store.up),
        );
        let calls = "penstock_store_calls_total";
        self.family(calls, "counter", "Calls to Redis, each of which may decide many requests.");
        self.sample(calls, r#"{result="error"}"#, store.calls_failed);
        self.sample(calls, r#"{result="ok"}"#, store.calls_ok);
        self.single("penstock_store_fallbacks_total", "counter", "Requests decided without Redis.", store.fallbacks);
        self.single("penstock_leases", "gauge", "Busy counters that this gateway leases a part of.", store.leases);
        self.single("penstock_local_keys", "gauge", "Counters held in this process.", store.local_keys);
        let evictions = store.local_evictions;
        self.single("penstock_local_evictions_total", "counter", "Counters dropped at max_keys.", evictions);
        self.single(
            "penstock_database_up",
            "gauge",
            "0 while the database is down.",
            u8::from(!store.is_database_down),
        );
        let help = "Counters with charges that wait for the database or for Redis.";
        self.single("penstock_unbooked_counters", "gauge", help, store.unbooked);
    }

    fn process(&mut self, process: &ProcessStats) {
        self.single("process_cpu_seconds_total", "counter", "User and system CPU time.", process.cpu_seconds);
        self.single("process_max_fds", "gauge", "The limit on open file descriptors.", process.most_files);
        self.single("process_open_fds", "gauge", "Open file descriptors.", process.open_files);
        self.single("process_resident_memory_bytes", "gauge", "Resident memory.", process.resident_bytes);
        self.single("process_start_time_seconds", "gauge", "When the process started, since 1970.", process.started);
        self.single("process_threads", "gauge", "Threads of the process.", process.threads);
        self.single("process_virtual_memory_bytes", "gauge", "Virtual memory.", process.virtual_bytes);
    }

    fn single(&mut self, name: &str, kind: &str, help: &str, value: impl Display) {
        self.family(name, kind, help);
        self.sample(name, "", value);
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: impl Display, value: impl Display) {
        let _ = writeln!(self.0, "{name}{labels} {value}");
    }
}

/// What Linux says about this process. The `prometheus` crate can read it too, but would add a twentieth to the build.
struct ProcessStats {
    cpu_seconds: f64,
    threads: u64,
    /// In seconds since 1970.
    started: u64,
    virtual_bytes: u64,
    resident_bytes: u64,
    open_files: u64,
    most_files: u64,
}

impl ProcessStats {
    /// `None` on a system without `/proc`.
    fn read() -> Option<Self> {
        let (process, system) = (fs::read_to_string("/proc/self/stat").ok()?, fs::read_to_string("/proc/stat").ok()?);
        // proc_pid_stat(5) numbers the fields from 1. The second is a name in brackets, which may hold spaces.
        let fields: Vec<&str> = process.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let booted: u64 = system.lines().find_map(|line| line.strip_prefix("btime "))?.parse().ok()?;
        Some(Self {
            cpu_seconds: (field(14)? + field(15)?) as f64 / clock_ticks_per_second() as f64,
            threads: field(20)?,
            started: booted + field(22)? / clock_ticks_per_second(),
            virtual_bytes: field(23)?,
            resident_bytes: field(24)? * page_size() as u64,
            open_files: open_files()?,
            most_files: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        })
    }
}

/// Since Linux 6.2 the folder's size is the count, which spares listing an fd for each connection.
fn open_files() -> Option<u64> {
    match fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.count() as u64),
        count => Some(count),
    }
}
