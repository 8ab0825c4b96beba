//! The process's top talkers: recording, flushing and answering.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;

use super::batch::{Batch, Tallies};
use super::exchange::Exchange;
use super::history::History;
use super::{By, Chart, Span, Summary, key};
use crate::algorithm::Millis;
use crate::request::Facts;
use crate::store::{Store, Unavailable};

const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
/// Workers beyond this many share their batches, so that memory does not grow with them.
const LANES: usize = 32;
/// How many candidates are carried along while slices are added up for an answer.
const RANKED: usize = 2_000;

pub struct Top {
    /// Names this process among the gateways.
    gateway: String,
    lanes: [Lane; LANES],
    recorders: AtomicUsize,
    tallies: [Mutex<Tallies>; By::ALL.len()],
    history: Mutex<History>,
}

/// A worker's batches, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Lane(Mutex<[Batch; By::ALL.len()]>);

/// A worker's way to count requests.
pub struct Recorder {
    top: Arc<Top>,
    lane: usize,
}

#[derive(Debug, Serialize)]
pub struct Ranking {
    pub top: Vec<Talker>,
    /// Redis could not be read, so other gateways' traffic is missing.
    pub partial: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Talker {
    pub key: String,
    pub count: u64,
}

impl Recorder {
    /// `limited`: a rule refused the request.
    pub fn record(&self, facts: &Facts, limited: bool) {
        let mut batches = self.top.lanes[self.lane].0.lock();
        key::each_key(facts, |by, key| {
            let batch = &mut batches[by as usize];
            batch.note(key, limited);
            if batch.is_full() {
                batch.fold_into(&mut self.top.tallies[by as usize].lock());
            }
        });
    }
}

impl Top {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            gateway: format!("{:016x}", fastrand::u64(..)),
            lanes: Default::default(),
            recorders: AtomicUsize::new(0),
            tallies: Default::default(),
            history: Mutex::default(),
        })
    }

    pub fn recorder(self: &Arc<Self>) -> Recorder {
        Recorder { top: self.clone(), lane: self.recorders.fetch_add(1, Ordering::Relaxed) % LANES }
    }

    /// Never ends. Run it once, on the main runtime.
    pub async fn maintain(self: Arc<Self>, store: Store) {
        loop {
            tokio::time::sleep(FLUSH_INTERVAL).await;
            let now = now();
            self.collect(now);
            // The store reports outages, and what was not published is tried again next time.
            let _ = self.publish(&store, now).await;
        }
    }

    /// The `k` heaviest keys of all gateways; of this one alone if there is no Redis, or while it is down.
    pub async fn ranking(&self, store: &Store, chart: Chart, k: usize) -> Ranking {
        let now = now();
        self.collect(now);
        let mut sum = self.own_summary(chart, now);
        let partial = self.add_others(&mut sum, store, chart, now).await.is_err();
        let talker = |(key, count)| Talker { key: key::show(key), count };
        Ranking { top: sum.heaviest(k).into_iter().map(talker).collect(), partial }
    }

    /// Moves all that was recorded into the current slices.
    fn collect(&self, now: Millis) {
        for lane in &self.lanes {
            for (batch, tallies) in lane.0.lock().iter_mut().zip(&self.tallies) {
                batch.fold_into(&mut tallies.lock());
            }
        }
        let mut history = self.history.lock();
        history.expire(now);
        for (by, tallies) in By::ALL.into_iter().zip(&self.tallies) {
            let mut tallies = tallies.lock();
            let fresh = [(false, tallies.all.take()), (true, tallies.limited.take())];
            drop(tallies);
            for (only_limited, summary) in fresh {
                let Some(summary) = summary else { continue };
                for span in Span::ALL {
                    history.add(Chart { by, only_limited, span }, &summary, now);
                }
            }
        }
    }

    async fn publish(&self, store: &Store, now: Millis) -> Result<(), Unavailable> {
        let Some(exchange) = self.exchange(store) else { return Ok(()) };
        let unpublished = self.history.lock().unpublished();
        for (slice, bytes) in unpublished {
            exchange.publish(slice, &bytes, now).await?;
            self.history.lock().mark_published(slice, &bytes);
        }
        Ok(())
    }

    fn own_summary(&self, chart: Chart, now: Millis) -> Summary {
        let history = self.history.lock();
        let mut sum = Summary::default();
        chart.slices(now).filter_map(|slice| history.summary(slice)).for_each(|part| sum.merge(&part, RANKED));
        sum
    }

    async fn add_others(&self, sum: &mut Summary, store: &Store, chart: Chart, now: Millis) -> Result<(), Unavailable> {
        let Some(exchange) = self.exchange(store) else { return Ok(()) };
        for slice in chart.slices(now) {
            exchange.read_others(slice, |part| sum.merge(&part, RANKED)).await?;
        }
        Ok(())
    }

    fn exchange(&self, store: &Store) -> Option<Exchange<'_>> {
        store.redis_commands().map(|redis| Exchange { redis, gateway: &self.gateway })
    }
}

fn now() -> Millis {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as Millis
}
