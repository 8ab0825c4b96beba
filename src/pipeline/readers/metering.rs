//! Takes each request to the usage records and to the history.

use std::cell::OnceCell;
use std::error::Error;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::books::Books;
use crate::config::Settings;
use crate::counters::limiter::{Paid, Verdict};
use crate::counters::{LateUsage, wall_clock};
use crate::pipeline::receipt::Receipt;
use crate::pipeline::running::{Running, amounts};
use crate::pipeline::{Snapshot, SnapshotError};
use crate::policy::Mode;
use crate::policy::pricing::Usage;
use crate::telemetry::Metrics;
use crate::usage::{self, Amounts, BufferWriter, Counts, History, HistoryWriter, Label};

/// Empty until a configuration has `usage`. It then stays, so that requests in flight outlast any reload.
type SharedRecorder = Arc<OnceLock<usage::Recorder>>;

/// The same, until one has accounts.
type SharedHistory = Arc<OnceLock<Arc<History>>>;

/// The part that all threads share.
#[derive(Clone)]
pub struct Metering {
    metrics: Arc<Metrics>,
    recorder: SharedRecorder,
    history: SharedHistory,
    /// A reload that hangs may be overtaken by the next.
    following: Arc<Mutex<()>>,
}

impl Metering {
    pub fn start(snapshot: &Snapshot, metrics: &Arc<Metrics>) -> Result<Self, SnapshotError> {
        let metering = Self {
            metrics: metrics.clone(),
            recorder: Arc::default(),
            history: Arc::default(),
            following: Arc::default(),
        };
        metering.follow(snapshot)?;
        Ok(metering)
    }

    /// Call it before a reloaded snapshot goes live. It may wait for the disk.
    pub fn follow(&self, snapshot: &Snapshot) -> Result<(), SnapshotError> {
        let _alone = self.following.lock();
        match (self.recorder.get(), &snapshot.settings.usage) {
            (Some(recorder), Some(settings)) => recorder.reconfigure(settings)?,

            (None, Some(settings)) => {
                _ = self.recorder.set(usage::Recorder::start(settings, snapshot.settings.workers, &self.metrics)?)
            }
            (_, None) => {}
        }
        Ok(())
    }

    /// Call it before settings go live. A gateway whose `data` can't be written serves all the same.
    pub async fn open_history(&self, settings: &Settings, books: &Books) {
        if settings.keeps_history() && self.history.get().is_none() {
            let start = |book| History::start(book, books.outbox()).map_err(|error| error.to_string());
            match books
                .open_history()
                .await
                .map_err(|error| error.to_string())
                .and_then(|book| book.map(start).transpose())
            {
                Ok(history) => history.into_iter().for_each(|history| _ = self.history.set(history)),
                Err(error) => tracing::warn!(error, "no history of the accounts is kept"),
            }
        }
    }

    pub fn history(&self) -> Option<&History> {
        self.history.get().map(Arc::as_ref)
    }

    /// `None` if usage has never been recorded.
    pub fn status(&self) -> Option<usage::UsageStatus> {
        self.recorder.get().map(usage::Recorder::status)
    }

    /// Records what was learnt late of a request, in the minute of `time`. [`Label::note`] gave the `note`.
    ///
    /// It waits only if so many come at once that they fill the buffer, and then for two seconds at most.
    pub fn late(&self, LateUsage { note, time, rule, units, credits, overage, is_money, status }: LateUsage) {
        let counts = Counts { errors: is_error(status).into(), ..Counts::default() };
        let amounts = Amounts { units, credits, overage, refunded: 0, is_money };
        let paid = ((units, credits, overage) != (0, 0, 0)).then_some((rule, amounts));
        for label in note.lines().filter_map(Label::parse).filter(|_| paid.is_some() || counts.errors > 0) {
            if !label.is_of_history() {
                self.recorder.get().into_iter().for_each(|recorder| recorder.add_late(time, &label, counts, paid));
            } else if let Some(history) = self.history.get() {
                history.add_late(time, &label, counts, paid);
            }
        }
    }

    /// Records what a request that still runs has come to. Its receipt will replace that.
    pub(in crate::pipeline) fn so_far(&self, running: &Running, instalments: &[Paid]) {
        let (progress, (metered, of_history)) = (running.progress.borrow(), split(&running.labels));
        let usage = progress.ending.usage.as_ref();
        let cost = running.tariff.as_ref().zip(usage).map(|(tariff, usage)| tariff.bill(usage).units);
        let counts = counts(true, progress.status, usage, cost);
        let paid = progress.paid.iter().map(|(tier, amounts)| (&*tier.rule, *amounts));
        let paid: Vec<_> = paid.chain(instalments.iter().copied().map(by_rule)).collect();
        if let Some((history, label)) = self.history.get().map(|history| history.shared_writer()).zip(of_history) {
            let provisional = history.add_for_now(&label.served_by(progress.server.as_deref()), counts, &paid);
            running.in_history.replace(Some(provisional.into())).into_iter().for_each(|old| history.retract(*old));
        }
        let Some(recorder) = self.recorder.get().filter(|_| !metered.is_empty()) else { return };
        let Some(number) = running.records.get().or_else(|| recorder.running().begin(metered)) else { return };
        running.records.set(Some(number));
        recorder.running().set(number, &served_by(metered, progress.server.as_deref()), counts, &paid, false);
    }

    /// Call it once the workers have drained, and nothing more will be learnt [`Self::late`].
    pub async fn stop(&self) -> Result<(), Box<dyn Error + Send + Sync>> {
        let recorder = self.recorder.clone();
        Ok(spawn_blocking(move || recorder.get().map_or(Ok(()), usage::Recorder::stop)).await??)
    }

    /// As [`Self::stop`].
    pub async fn stop_history(&self) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Some(history) = self.history.get() else { return Ok(()) };
        Ok(history.stop().await?)
    }

    pub fn recorder(&self) -> WorkerMetering {
        let (recorder, history) = (self.recorder.clone(), self.history.clone());
        WorkerMetering { recorder, writer: OnceCell::new(), history, history_writer: OnceCell::new() }
    }
}

/// One worker's part.
pub struct WorkerMetering {
    recorder: SharedRecorder,
    writer: OnceCell<BufferWriter>,
    history: SharedHistory,
    history_writer: OnceCell<HistoryWriter>,
}

impl WorkerMetering {
    pub fn record(&self, receipt: &Receipt) {
        let Some(verdict) = receipt.verdict.filter(|_| !receipt.labels().is_empty()) else { return };
        let ((metered, of_history), running) = (split(receipt.labels()), receipt.running);
        let counts = counts(verdict.passes(), receipt.status, receipt.usage, receipt.bill.map(|bill| bill.units));
        let paid = || verdict.paid().map(by_rule).chain(refunds(verdict));
        let server = receipt.forwarded.and_then(|(.., forwarded)| forwarded.server.as_deref());
        if let Some((history, label)) = self.history_writer().zip(of_history) {
            running.and_then(|running| running.in_history.take()).into_iter().for_each(|old| history.retract(*old));
            history.add(wall_clock(), &label.served_by(server), counts, paid());
        }
        match (running.and_then(|running| running.records.get()).zip(self.recorder.get()), self.writer()) {
            (Some((number, recorder)), _) => {
                recorder.running().set(number, &served_by(metered, server), counts, &Vec::from_iter(paid()), true)
            }
            (None, Some(writer)) => metered.iter().for_each(|it| writer.add(&it.served_by(server), counts, paid())),
            (None, None) => {}
        }
    }

    /// Records what a ticket came to. Its request was counted at the check, which left the `note`.
    pub fn settled(&self, note: &[u8], paid: &[Paid], status: Option<u16>) {
        let counts = Counts { errors: is_error(status).into(), ..Counts::default() };
        for label in String::from_utf8_lossy(note).lines().filter_map(Label::parse) {
            let paid = paid.iter().copied().map(by_rule);
            match (label.is_of_history(), self.history_writer(), self.writer()) {
                (true, Some(history), _) => history.add(wall_clock(), &label, counts, paid),
                (false, _, Some(writer)) => writer.add(&label, counts, paid),
                _ => {}
            }
        }
    }

    fn writer(&self) -> Option<&BufferWriter> {
        let recorder = self.recorder.get()?;
        Some(self.writer.get_or_init(|| recorder.writer()))
    }

    fn history_writer(&self) -> Option<&HistoryWriter> {
        let history = self.history.get()?;
        Some(self.history_writer.get_or_init(|| history.writer()))
    }
}

/// The meters' labels, and that of the history, which comes last.
fn split(labels: &[Label]) -> (&[Label], Option<&Label>) {
    match labels {
        [metered @ .., last] if last.is_of_history() => (metered, Some(last)),
        metered => (metered, None),
    }
}

fn served_by(labels: &[Label], server: Option<&str>) -> Vec<Label> {
    labels.iter().map(|label| label.served_by(server).into_owned()).collect()
}

fn counts(passed: bool, status: Option<u16>, usage: Option<&Usage>, cost: Option<u64>) -> Counts {
    Counts {
        requests: passed.into(),
        refused: (!passed).into(),
        errors: (passed && is_error(status)).into(),
        tokens: usage.map(|usage| usage.all_tokens().counts()).unwrap_or_default(),
        cost,
    }
}

fn by_rule(paid: Paid<'_>) -> (&str, Amounts) {
    (&paid.charge.tier.rule, amounts(paid))
}

/// What the caller had the counters give back, as far as they did.
fn refunds(verdict: &Verdict) -> impl Iterator<Item = (&str, Amounts)> {
    let refunds = verdict.counted().filter(|(charge, _)| charge.mode == Mode::Refund);
    refunds.map(|(charge, it)| (&*charge.tier.rule, Amounts { refunded: it.counted, ..Amounts::default() }))
}

fn is_error(status: Option<u16>) -> bool {
    matches!(status, Some(500..600))
}
