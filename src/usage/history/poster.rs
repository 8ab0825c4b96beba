//! Takes the workers' sums to the outbox and on to the database, each exactly once.
//!
//! A parcel has a number in this process's series, and the database takes the numbers of a series only in rising order.
//! Each second's sums are saved as parcels of their own, which only the next gateway would post. This one merges several
//! seconds into new parcels first, and swaps those in.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::sums::{HistorySums, ModelBound, Rows, Sign, unpack};
use crate::books::{BooksError, HistoryBook, ItemKind, Outbox};
use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;
use crate::telemetry::Throttle;
use crate::usage::label::Label;
use crate::usage::sums::{Amounts, Counts};

/// A crash may lose one second, and the disk needs a part of it.
const TURN: Duration = Duration::from_millis(900);
const SHORTEST_TURN: Duration = Duration::from_millis(100);
/// So many rows are worth a transaction only every few seconds.
const BUSY_ROWS: usize = 100;
const BUSY_POSTING: Duration = Duration::from_secs(5);
/// While the database is down, the seconds are merged this often.
const MERGE_EVERY: Duration = Duration::from_secs(60);
const ADOPT_EVERY: Duration = Duration::from_secs(5);
/// For each worker's sums, should the thread hang.
const MOST_ROWS: usize = 500_000;
const MOST_WAITING_BYTES: usize = 256 << 20;
const LONGEST_CATCH_UP: Duration = Duration::from_secs(2);
const LONGEST_STOP: Duration = Duration::from_secs(20);

pub struct History {
    pub(super) book: HistoryBook,
    /// One for each worker, and `shared`.
    filling: Mutex<Vec<HistoryWriter>>,
    shared: HistoryWriter,
    /// For a turn that posts, and for one that need only save.
    wanted: Notify,
    stirred: Notify,
    stopping: AtomicBool,
    /// Whether the thread may have sums that are not posted.
    has_unposted: AtomicBool,
    /// When the latest turn that has ended began, and why something would be lost with the gateway.
    turns: watch::Sender<(Instant, Option<BooksError>)>,
}

/// One worker's way into the history. It never waits for the disk.
#[derive(Clone, Default)]
pub struct HistoryWriter(Arc<Mutex<HistorySums>>);

/// What the history has of a request that still runs.
pub struct Provisional {
    time: Millis,
    label: Label,
    counts: Counts,
    paid: Vec<(Box<str>, Amounts)>,
}

impl HistoryWriter {
    /// `paid` is by the name of the rule.
    pub fn add<'a>(&self, time: Millis, label: &Label, counts: Counts, paid: impl Iterator<Item = (&'a str, Amounts)>) {
        let mut sums = self.0.lock();
        if sums.len() < MOST_ROWS { sums.add(time, Sign::Adds, label, counts, paid) } else { report_loss() }
    }

    pub fn add_for_now(&self, label: &Label, counts: Counts, paid: &[(&str, Amounts)]) -> Provisional {
        let time = wall_clock();
        self.add(time, label, counts, paid.iter().copied());
        Provisional {
            time,
            label: label.clone(),
            counts,
            paid: paid.iter().map(|&(rule, it)| (rule.into(), it)).collect(),
        }
    }

    pub fn retract(&self, Provisional { time, label, counts, paid }: Provisional) {
        self.0.lock().add(time, Sign::Retracts, &label, counts, paid.iter().map(|(rule, amounts)| (&**rule, *amounts)));
    }
}

impl History {
    pub fn start(book: HistoryBook, outbox: Arc<dyn Outbox>) -> io::Result<Arc<Self>> {
        let (shared, turns) = (HistoryWriter::default(), watch::Sender::new((Instant::now(), None)));
        let filling = vec![shared.clone()].into();
        let history = Arc::new(Self {
            book,
            filling,
            shared,
            wanted: Notify::new(),
            stirred: Notify::new(),
            stopping: false.into(),
            has_unposted: true.into(),
            turns,
        });
        let mut series = [0; 16];
        aws_lc_rs::rand::fill(&mut series).map_err(|_| io::Error::other("the system gives no random numbers"))?;
        let (number, open, open_ids, waiting, waiting_bytes, obsolete, models) = Default::default();
        let poster = Poster {
            history: history.clone(),
            outbox,
            series,
            number,
            open,
            open_ids,
            waiting,
            waiting_bytes,
            obsolete,
            models,
        };
        thread::Builder::new().name("history".into()).spawn(
            move || match tokio::runtime::Builder::new_current_thread().enable_time().build() {
                Ok(runtime) => runtime.block_on(poster.run()),
                Err(error) => tracing::error!(%error, "cannot keep the history"),
            },
        )?;
        Ok(history)
    }

    /// Call it once for each worker.
    pub fn writer(&self) -> HistoryWriter {
        self.filling.lock().push_mut(HistoryWriter::default()).clone()
    }

    /// For what is too rare to need a writer of its own.
    pub fn shared_writer(&self) -> &HistoryWriter {
        &self.shared
    }

    /// Adds amounts without a request. They are a second old already, so they are saved at once.
    pub fn add_late(&self, time: Millis, label: &Label, counts: Counts, paid: Option<(&str, Amounts)>) {
        self.shared.add(time, label, counts, paid.into_iter());
        self.stirred.notify_one();
    }

    /// Waits a little for all that this gateway has counted to be posted.
    pub(super) async fn catch_up(&self) {
        let is_filling = self.filling.lock().iter().any(|writer| writer.0.lock().len() > 0);
        if is_filling || self.has_unposted.load(Relaxed) {
            _ = timeout(LONGEST_CATCH_UP, self.next_turn()).await;
        }
    }

    /// Fails if something is in neither the database nor the outbox.
    pub async fn stop(&self) -> Result<(), String> {
        self.stopping.store(true, Relaxed);
        let outcome = timeout(LONGEST_STOP, self.next_turn())
            .await
            .unwrap_or_else(|_| Some(BooksError("it takes too long".into())));
        outcome.map_or(Ok(()), |cause| Err(format!("the latest history is lost: {cause}")))
    }

    async fn next_turn(&self) -> Option<BooksError> {
        let (asked, mut turns) = (Instant::now(), self.turns.subscribe());
        self.wanted.notify_one();
        turns.wait_for(|(began, _)| *began >= asked).await.ok()?.1.clone()
    }
}

struct Poster {
    history: Arc<History>,
    outbox: Arc<dyn Outbox>,
    series: [u8; 16],
    /// That of the last parcel.
    number: u64,
    /// The seconds that have not been merged into parcels, and what they are saved under.
    open: Rows,
    open_ids: Vec<Vec<u8>>,
    /// In the order of each series.
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// What the outbox still has, and no longer needs.
    obsolete: Vec<Vec<u8>>,
    models: ModelBound,
}

struct Waiting {
    /// The series, and then the number.
    id: Vec<u8>,
    parcel: Vec<u8>,
    is_saved: bool,
}

impl Poster {
    async fn run(mut self) {
        let history = self.history.clone();
        let (mut merged, mut adopted, mut is_wanted) = (Instant::now(), Instant::now(), true);
        self.take_over(self.outbox.load(ItemKind::History).await.unwrap_or_default());
        loop {
            let (began, is_up) = (Instant::now(), history.book.is_up());
            if began >= adopted + ADOPT_EVERY && !history.stopping.load(Relaxed) {
                adopted = began;
                self.take_over(self.outbox.adopt(ItemKind::History).await.unwrap_or_default());
            }
            history.has_unposted.store(true, Relaxed);
            let second = self.gather();
            let is_busy = self.open.len() + second.len() >= BUSY_ROWS && self.outbox.lasts();
            let pause = if !is_up {
                MERGE_EVERY
            } else if is_wanted {
                Duration::ZERO
            } else if is_busy {
                BUSY_POSTING
            } else {
                TURN
            };
            let mut saved = if began >= merged + pause || history.stopping.load(Relaxed) {
                merged = began;
                self.open.absorb(second);
                self.merge();
                self.save(Vec::new()).await
            } else {
                let parcels = Vec::from_iter(second.parcels().into_iter().map(|parcel| (self.next_id(), parcel)));
                self.open_ids.extend(parcels.iter().map(|(id, _)| id.clone()));
                self.open.absorb(second);
                self.save(parcels).await
            };
            if let Err(error) = self.post(began + TURN).await {
                saved = saved.map_err(|unsaved| BooksError(format!("{error}; {unsaved}")));
            }
            if history.stopping.load(Relaxed) {
                _ = self.save(Vec::new()).await;
            }
            history.has_unposted.store(self.open.len() + self.waiting.len() > 0, Relaxed);
            history.turns.send_replace((began, saved.err().filter(|_| self.waiting.iter().any(|it| !it.is_saved))));
            let wanted = async {
                sleep_until(began + SHORTEST_TURN).await;
                history.wanted.notified().await;
            };
            is_wanted = tokio::select! {
                () = sleep_until(began + TURN) => false,
                () = history.stirred.notified() => false,
                () = wanted => true,
            };
        }
    }

    fn gather(&mut self) -> Rows {
        let (writers, mut rows) = (self.history.filling.lock().clone(), Rows::default());
        self.models.move_on(wall_clock());
        for writer in writers {
            let sums = mem::take(&mut *writer.0.lock());
            rows.add(&sums, &mut self.models);
        }
        rows
    }

    fn merge(&mut self) {
        self.obsolete.append(&mut self.open_ids);
        for parcel in mem::take(&mut self.open).parcels() {
            if self.waiting_bytes < MOST_WAITING_BYTES {
                let id = self.next_id();
                self.wait(Waiting { id, parcel, is_saved: false });
            } else {
                report_loss();
            }
        }
    }

    /// One write, so that the outbox never has both a second and the parcel that it went into.
    async fn save(&mut self, seconds: Vec<(Vec<u8>, Vec<u8>)>) -> Result<(), BooksError> {
        let unsaved = self.waiting.iter().filter(|it| !it.is_saved).map(|it| (it.id.clone(), it.parcel.clone()));
        let added = unsaved.chain(seconds).map(|(id, parcel)| (id, Some(parcel)));
        if !self.outbox.lasts() {
            self.obsolete.clear();
            return Err(BooksError("there is no outbox".into()));
        }
        let items: Vec<_> = self.obsolete.iter().map(|id| (id.clone(), None)).chain(added).collect();
        if !items.is_empty() {
            self.outbox.write(ItemKind::History, items).await?;
            self.waiting.iter_mut().for_each(|it| it.is_saved = true);
            self.obsolete.clear();
        }
        Ok(())
    }

    /// Gives way to the next turn at `deadline`, unless the gateway is stopping and has no outbox.
    async fn post(&mut self, deadline: Instant) -> Result<(), BooksError> {
        while let Some(Waiting { id, parcel, is_saved }) = self.waiting.front() {
            let is_last_chance = !is_saved && self.history.stopping.load(Relaxed);
            let id_parts = id.split_first_chunk().and_then(|(series, number)| Some((*series, number.try_into().ok()?)));
            match id_parts.zip(unpack(parcel)) {
                Some(((series, number), rows)) => {
                    self.history.book.post(series, u64::from_be_bytes(number), rows).await?;
                    self.obsolete.push(id.clone());
                }
                None => tracing::error!("the outbox has history that is damaged or newer, and it is left there"),
            }
            self.waiting_bytes -= self.waiting.pop_front().map_or(0, |it| it.parcel.len());
            if Instant::now() >= deadline && !is_last_chance {
                break;
            }
        }
        Ok(())
    }

    fn take_over(&mut self, mut items: Vec<(Vec<u8>, Vec<u8>)>) {
        items.sort_unstable();
        items.into_iter().for_each(|(id, parcel)| self.wait(Waiting { id, parcel, is_saved: true }));
    }

    fn wait(&mut self, waiting: Waiting) {
        self.waiting_bytes += waiting.parcel.len();
        self.waiting.push_back(waiting);
    }

    fn next_id(&mut self) -> Vec<u8> {
        self.number += 1;
        [&self.series[..], &self.number.to_be_bytes()].concat()
    }
}

fn report_loss() {
    static THROTTLE: Throttle = Throttle::new();
    if let Some(suppressed) = THROTTLE.admit() {
        tracing::error!(suppressed, "too much history waits for the database, so some is lost");
    }
}
