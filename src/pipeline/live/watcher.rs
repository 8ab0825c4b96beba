//! Tells when the files on disk may have changed.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// For file systems that send no events.
const POLL_EVERY: Duration = Duration::from_secs(2);
/// A save is several events. They are taken to be over after this much quiet, or at the latest after `LONGEST_SAVE`.
const QUIET: Duration = Duration::from_millis(75);
pub const LONGEST_SAVE: Duration = Duration::from_millis(400);

/// Watches folders and not files, since editors and Kubernetes replace a file instead of writing to it.
pub struct FileWatcher {
    watcher: Option<RecommendedWatcher>,
    folders: BTreeSet<PathBuf>,
    stirred: Arc<Notify>,
}

pub struct FileEvents(Arc<Notify>);

impl FileWatcher {
    pub fn new() -> (Self, FileEvents) {
        let stirred = Arc::new(Notify::new());
        let notifier = stirred.clone();
        // Our own reading must not count as an event.
        let changes = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher = RecommendedWatcher::new(move |_| notifier.notify_one(), changes)
            .inspect_err(|error| tracing::warn!(%error, "cannot watch files, so edits take up to 2 s longer to apply"));
        (Self { watcher: watcher.ok(), folders: BTreeSet::new(), stirred: stirred.clone() }, FileEvents(stirred))
    }

    /// Renews every watch, since a folder may have been replaced under its name. Polling covers those that fail.
    pub fn watch(&mut self, folders: BTreeSet<PathBuf>) {
        let Some(watcher) = &mut self.watcher else { return };
        for gone in self.folders.difference(&folders) {
            let _ = watcher.unwatch(gone);
        }
        for folder in &folders {
            let _ = watcher.watch(folder, RecursiveMode::NonRecursive);
        }
        if folders != self.folders {
            // A new folder was not watched while it was being read.
            self.stirred.notify_one();
        }
        self.folders = folders;
    }
}

impl FileEvents {
    /// Waits until the files are worth a look.
    pub async fn next_lull(&self) {
        tokio::select! {
            () = sleep(POLL_EVERY) => {}
            () = self.0.notified() => {
                let quiet = async { while timeout(QUIET, self.0.notified()).await.is_ok() {} };
                let _ = timeout(LONGEST_SAVE, quiet).await;
            }
        }
    }
}
