//! Everything that a reload can change, as one value that is swapped whole.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::{ArcSwap, ArcSwapOption};

use crate::accounts::Directory;
use crate::books::Books;
use crate::config::{AccessLogTarget, Settings};
use crate::policy::rules::RuleSet;
use crate::telemetry::{AccessLog, Metrics, Series};
use crate::upstream::Upstream;

pub type SnapshotError = Box<dyn std::error::Error + Send + Sync>;

pub struct Snapshot {
    pub settings: Settings,
    pub rules: RuleSet,
    pub rules_digest: String,
    /// In the order of the settings, as their series are.
    pub upstreams: Vec<Upstream>,
    pub series: Series,
    pub accounts: Option<Directory>,
    pub access_log: Option<Arc<AccessLog>>,
    /// The settings whose values on disk only a restart will apply.
    pub awaiting_restart: Vec<&'static str>,
}

impl Snapshot {
    /// The one that a gateway starts with.
    pub async fn new(
        settings: Settings,
        rules: RuleSet,
        books: &Books,
        metrics: &Metrics,
    ) -> Result<Self, SnapshotError> {
        let snapshot = Self::prepare(settings, rules, books, None)?.with_access_log(metrics)?;
        if let Some(accounts) = &snapshot.accounts {
            accounts.load().await;
            accounts.go_live(metrics);
        }
        Ok(snapshot)
    }

    /// Only reads: nothing changes on disk, or for the `previous` one. What is the same in both carries over:
    /// connections, health, counts, accounts, the open log.
    pub(super) fn prepare(
        settings: Settings,
        rules: RuleSet,
        books: &Books,
        previous: Option<&Self>,
    ) -> Result<Self, SnapshotError> {
        let namesakes: foldhash::HashMap<_, _> =
            previous.iter().flat_map(|old| &old.upstreams).map(|old| (&old.settings.name, old)).collect();
        let upstreams = settings.upstreams.iter().map(|upstream| {
            Upstream::new(upstream.clone(), settings.store.redis.is_some(), namesakes.get(&upstream.name).copied())
        });
        let series = previous.map_or(&Series::default(), |old| &old.series).next(
            rules.rules().iter().map(|rule| &*rule.name),
            settings.upstreams.iter().map(|upstream| upstream.name.as_str()),
        );
        let open_log = previous.and_then(|old| old.access_log.clone());
        Ok(Self {
            access_log: open_log.filter(|log| Some(log.path()) == access_log_path(&settings)),
            accounts: Directory::open(&settings, &rules, books, previous.and_then(|old| old.accounts.as_ref()))?,
            upstreams: upstreams.collect(),
            awaiting_restart: Vec::new(),
            rules_digest: rules.digest(),
            series,
            settings,
            rules,
        })
    }

    /// Opens the access log, unless it was carried over. That may create its file.
    pub(super) fn with_access_log(mut self, metrics: &Metrics) -> Result<Self, String> {
        if let (None, Some(path)) = (&self.access_log, access_log_path(&self.settings)) {
            let failed = |cause| format!("cannot open the access log {}: {cause}", path.display());
            self.access_log = Some(AccessLog::open(path, metrics).map_err(failed)?.into());
        }
        Ok(self)
    }
}

fn access_log_path(settings: &Settings) -> Option<&Path> {
    settings.log.access.as_ref().map(|target| match target {
        AccessLogTarget::Stdout => Path::new("-"),
        AccessLogTarget::File(path) => path,
    })
}

/// The state of the running gateway, for all threads to read.
pub struct Live {
    pub(in crate::pipeline) snapshot: ArcSwap<Snapshot>,
    pub(super) reload_error: ArcSwapOption<String>,
    ready: AtomicBool,
}

impl Live {
    pub fn new(snapshot: Snapshot) -> Self {
        Self {
            snapshot: ArcSwap::from_pointee(snapshot),
            reload_error: ArcSwapOption::empty(),
            ready: AtomicBool::new(false),
        }
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    /// Why the files on disk are not the ones in force.
    pub fn reload_error(&self) -> Option<Arc<String>> {
        self.reload_error.load_full()
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }
}
