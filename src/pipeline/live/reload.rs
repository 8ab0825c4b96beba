//! Keeps the live snapshot in step with the files on disk.
//!
//! A reload first prepares a snapshot, which only reads, and then commits it. So one that fails changes nothing.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use parking_lot::Mutex;
use prometheus::IntGauge;
use rustix::fs::Access;
use rustix::io::Errno;
use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::catalogue::CatalogueUpkeep;
use super::changes::RuleChanges;
use super::snapshot::SnapshotError;
use super::stranded::{check_edit, stranded_credits};
use super::watcher::{FileWatcher, LONGEST_SAVE};
use crate::accounts::{Directory, FileError};
use crate::books::Books;
use crate::config::{self, Diagnostics, Inputs, Loaded, Settings, Sources};
use crate::pipeline::{Gateway, KeySets, Snapshot};
use crate::policy::rules::RuleSet;
use crate::upstream::Upstream;

/// A file system that hangs must not stop reloads without a word.
const DISK_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs the tests of the rule files. It is handed in, since it is built on the pipeline.
type TestRunner = fn(&Loaded, &dyn Fn() -> bool) -> Result<(), Diagnostics>;

pub struct Reloader {
    gateway: Arc<Gateway>,
    sources: Arc<Sources>,
    /// What the last load read, whether or not it succeeded.
    inputs: Arc<Inputs>,
    /// Set if the last load failed for the accounts file: how often that had been read.
    awaits_accounts: Option<u64>,
    /// The last load was dropped for a newer edit, which may have been undone since.
    is_behind: bool,
    run_tests: TestRunner,
    /// How many the rules in force have.
    tests: usize,
    key_sets: KeySets,
    catalogue: CatalogueUpkeep,
    restart_needed: IntGauge,
}

impl Reloader {
    /// Also starts the upkeep of the first snapshot, which was made from `inputs`.
    pub async fn start(
        gateway: Arc<Gateway>,
        sources: Sources,
        inputs: Inputs,
        tests: usize,
        run_tests: TestRunner,
    ) -> Self {
        let first = gateway.live.snapshot();
        let help = "1 while the configuration on disk has a change that only a restart applies.";
        let restart_needed = gateway.metrics.add(IntGauge::new("penstock_restart_needed", help));
        let key_sets = KeySets::new(&gateway.metrics);
        let mut reloader = Self {
            catalogue: CatalogueUpkeep::new(&gateway.metrics),
            gateway,
            sources: sources.into(),
            inputs: inputs.into(),
            awaits_accounts: None,
            is_behind: false,
            restart_needed,
            run_tests,
            tests,
            key_sets,
        };
        reloader.look_after(&first).await;
        reloader
    }

    pub async fn run(mut self, mut hangups: Signal) {
        self.warn_of_stranded_credits();
        let (watcher, events) = FileWatcher::new();
        let watcher = Arc::new(Mutex::new(watcher));
        loop {
            let (watcher, inputs) = (watcher.clone(), self.inputs.clone());
            // While an earlier call still hangs, polling stands in.
            _ = on_disk(move || watcher.try_lock().map(|mut watcher| watcher.watch(inputs.folders()))).await;
            tokio::select! {
                _ = hangups.recv() => {
                    let snapshot = self.gateway.live.snapshot();
                    snapshot.access_log.iter().for_each(|log| log.reopen());
                    snapshot.accounts.iter().for_each(Directory::confirm);
                    self.reload().await;
                }
                () = events.next_lull() => {
                    let inputs = self.inputs.clone();
                    let may_fit = self.awaits_accounts.is_some_and(|then| then != self.account_readings());
                    if may_fit || self.is_behind || on_disk(move || inputs.changed()).await.unwrap_or(true) {
                        self.reload().await;
                    }
                }
            }
        }
    }

    async fn reload(&mut self) {
        self.is_behind = false;
        let outcome = match self.prepare().await {
            Ok(None) => {
                self.is_behind = true;
                return;
            }
            Ok(Some((snapshot, tests))) => self.commit(snapshot).await.map(|()| self.note_tests(tests)),
            Err(error) => Err(error),
        };
        if let Err(error) = &outcome {
            tracing::error!("the reload failed, so the old configuration and rules stay in force\n{error}");
        }
        let succeeded = outcome.is_ok();
        self.gateway.live.reload_error.store(outcome.err().map(Arc::new));
        self.gateway.metrics.reloaded(succeeded);
    }

    /// Reads and checks everything. It changes nothing, so it does no harm if it goes on past its time. Also tells how
    /// many tests have passed. `None` if a newer edit has come meanwhile.
    async fn prepare(&mut self) -> Result<Option<(Snapshot, usize)>, String> {
        let (sources, running, books) =
            (self.sources.clone(), self.gateway.live.snapshot(), self.gateway.books.clone());
        let readings = self.account_readings();
        self.awaits_accounts = None;
        let mut loaded = on_disk(move || config::load(&sources)).await?;
        self.inputs = mem::take(loaded.as_mut().map_or_else(|it| &mut it.inputs, |it| &mut it.inputs)).into();
        let loaded = loaded.map_err(|diagnostics| diagnostics.to_string())?;
        loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let Some(Loaded { settings, rules, tests, .. }) = self.tested(loaded).await? else { return Ok(None) };
        let snapshot = on_disk(move || successor(&running, settings, rules, &books)).await?;
        self.awaits_accounts = snapshot.as_ref().is_err_and(|error| error.is::<FileError>()).then_some(readings);
        let snapshot = snapshot.map_err(|error| error.to_string())?;
        check_edit(&self.gateway.live.snapshot(), &snapshot, &self.gateway.store.granted_rules())?;
        Ok(Some((snapshot, tests.len())))
    }

    /// Long tests must not keep a newer edit waiting, nor put the older one live before it. Their work has its own bound.
    async fn tested(&self, loaded: Loaded) -> Result<Option<Loaded>, String> {
        let (run_tests, wanted) = (self.run_tests, Arc::new(()));
        let interest = Arc::downgrade(&wanted);
        let testing = spawn_blocking(move || run_tests(&loaded, &|| interest.strong_count() > 0).map(|()| loaded));
        let outdated = async {
            loop {
                sleep(LONGEST_SAVE).await;
                let inputs = self.inputs.clone();
                if on_disk(move || inputs.changed()).await == Ok(true) {
                    return;
                }
            }
        };
        tokio::select! {
            tested = testing => tested.map_err(|it| it.to_string())?.map(Some).map_err(|it| it.to_string()),
            () = outdated => Ok(None),
        }
    }

    /// Half of a file may be valid, and have lost its guard.
    fn note_tests(&mut self, tests: usize) {
        let before = mem::replace(&mut self.tests, tests);
        if tests < before {
            tracing::warn!(before, tests, "the rule files have fewer tests than they had");
        }
    }

    fn account_readings(&self) -> u64 {
        self.gateway.live.snapshot().accounts.as_ref().map_or(0, Directory::readings)
    }

    /// The steps that create something on disk come first, since they can still fail. A log that can't be opened
    /// leaves nothing behind, and the usage folder has been checked.
    async fn commit(&mut self, snapshot: Snapshot) -> Result<(), String> {
        let needs_books = |it: &Snapshot| it.rules.has_lasting_limit() || it.settings.keeps_accounts();
        if needs_books(&snapshot) && !needs_books(&self.gateway.live.snapshot()) {
            self.gateway.books.start(true).await.map_err(|error| error.to_string())?;
        }
        if let Some(accounts) = &snapshot.accounts {
            accounts.load().await;
        }
        let metrics = self.gateway.metrics.clone();
        let snapshot = Arc::new(on_disk(move || snapshot.with_access_log(&metrics)).await??);
        let (gateway, next) = (self.gateway.clone(), snapshot.clone());
        match on_disk(move || gateway.metering.follow(&next)).await {
            Ok(followed) => followed.map_err(|error| error.to_string())?,
            // It can't be called off, so the rest goes live with it.
            Err(error) => tracing::warn!(error, "the usage settings apply once their folder answers"),
        }
        self.gateway.metering.open_history(&snapshot.settings, &self.gateway.books).await;
        self.look_after(&snapshot).await;
        snapshot.accounts.iter().for_each(|accounts| accounts.go_live(&self.gateway.metrics));
        self.restart_needed.set((!snapshot.awaiting_restart.is_empty()).into());
        self.gateway.open_gates(&snapshot);
        let previous = self.gateway.live.snapshot.swap(snapshot.clone());
        let RuleChanges { added, removed, renamed, afresh } = RuleChanges::between(&previous, &snapshot);
        tracing::info!(
            rules = snapshot.rules.rules().len(),
            added,
            removed,
            renamed,
            started_afresh = afresh,
            "reloaded"
        );
        self.warn_of_stranded_credits();
        Ok(())
    }

    fn warn_of_stranded_credits(&self) {
        let stranded = stranded_credits(&self.gateway.live.snapshot(), &self.gateway.store.granted_rules());
        stranded.iter().for_each(|warning| tracing::warn!("{warning}"));
    }

    async fn look_after(&mut self, snapshot: &Snapshot) {
        self.key_sets.follow(&snapshot.settings.identity).await;
        self.catalogue.follow(&snapshot.settings).await;
        snapshot.upstreams.iter().for_each(Upstream::monitor);
    }
}

/// Runs off the main thread, which must go on accepting connections whatever a disk does.
async fn on_disk<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> Result<T, String> {
    match timeout(DISK_TIMEOUT, spawn_blocking(read)).await {
        Ok(result) => result.map_err(|error| error.to_string()),
        Err(_) => Err(format!("reading the files took more than {} s", DISK_TIMEOUT.as_secs())),
    }
}

fn successor(
    running: &Snapshot,
    mut settings: Settings,
    rules: RuleSet,
    books: &Books,
) -> Result<Snapshot, SnapshotError> {
    // Only a start makes do with the last good copy.
    if let Some(fault) = settings.catalogue().and_then(|slot| slot.fault.load_full()) {
        return Err(fault.as_str().into());
    }
    let awaiting_restart = keep_running_values(&mut settings, &running.settings);
    awaiting_restart.iter().for_each(|name| tracing::warn!("the change to `{name}` needs a restart"));
    if let Some(folder) = settings.usage.as_ref().map(|usage| &usage.folder) {
        check_folder(folder).map_err(|cause| format!("cannot write usage records to {}: {cause}", folder.display()))?;
    }
    Ok(Snapshot { awaiting_restart, ..Snapshot::prepare(settings, rules, books, Some(running))? })
}

/// Whether `folder` takes files or could be made, without making it.
fn check_folder(folder: &Path) -> io::Result<()> {
    // With the dot, a file in a folder's place is an error.
    match (rustix::fs::access(folder.join("."), Access::WRITE_OK | Access::EXEC_OK), folder.parent()) {
        (Err(Errno::NOENT), Some(parent)) if !folder.is_symlink() => check_folder(parent),
        (outcome, _) => Ok(outcome?),
    }
}

/// Puts the running values back into `new`, and names the settings that differed.
fn keep_running_values(new: &mut Settings, running: &Settings) -> Vec<&'static str> {
    fn keep<T: Clone + PartialEq>(name: &'static str, new: &mut T, running: &T) -> Option<&'static str> {
        (new != running).then(|| new.clone_from(running)).map(|()| name)
    }
    // That is a change to `database`, and not to `store`.
    new.store.has_database = running.store.has_database;
    let changed = [
        keep("name", &mut new.name, &running.name),
        keep("listen", &mut new.listen, &running.listen),
        keep("admin.listen", &mut new.admin.listen, &running.admin.listen),
        keep("workers", &mut new.workers, &running.workers),
        keep("store", &mut new.store, &running.store),
        keep("data", &mut new.books.data, &running.books.data),
        keep("database", &mut new.books.database, &running.books.database),
        keep("log.format", &mut new.log.format, &running.log.format),
        match (&mut new.decisions, &running.decisions) {
            (Some(new), Some(running)) => keep("decisions.listen", &mut new.listen, &running.listen),
            (None, None) => None,
            (new, running) => {
                new.clone_from(running);
                Some("decisions")
            }
        },
        // Without upstreams, no proxy listener was opened.
        (running.upstreams.is_empty() && !mem::take(&mut new.upstreams).is_empty()).then_some("upstreams"),
    ];
    changed.into_iter().flatten().collect()
}
