//! What requests are served with: the part that all workers share, and each worker's own.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::answer::RepeatedRefusals;
use super::readers::{Metering, Notifier, WorkerMetering};
use super::running::RunningRequests;
use super::sweep::sweep;
use super::to_the_end::Stragglers;
use super::unsaved::Unsaved;
use super::usage_endpoint::UsageReadings;
use super::{Live, Snapshot, SnapshotError};
use crate::accounts::Directory;
use crate::body;
use crate::books::Books;
use crate::counters::limiter::Limiter;
use crate::counters::{Store, wall_clock};
use crate::fleet::{Bans, Fleet, Top, TopRecorder};
use crate::models::{Habits, ModelMetrics};
use crate::policy::algorithm::Millis;
use crate::policy::request::Facts;
use crate::telemetry::{Exporter, Metrics};
use crate::upstream::Pool;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const STALE_ACCOUNTS_INTERVAL: Duration = Duration::from_millis(400);
const LAST_SPANS_TIMEOUT: Duration = Duration::from_secs(1);

/// Requests count their references in the `Rc`, so that workers don't contend for the `Arc`.
pub type LocalSnapshot = Rc<Arc<Snapshot>>;

pub struct Gateway {
    pub started: jiff::Timestamp,
    pub live: Arc<Live>,
    pub store: Store,
    pub books: Arc<Books>,
    pub fleet: Arc<Fleet>,
    pub bans: Arc<Bans>,
    pub metrics: Arc<Metrics>,
    pub top: Arc<Top>,
    /// The file descriptors that connections to clients and upstreams may use between them.
    pub fds: Arc<Semaphore>,
    /// How many of them clients may have.
    pub most_clients: usize,
    /// Requests in flight or waiting.
    pub requests: AtomicUsize,
    /// Once shutdown has begun, when the last request must have ended.
    pub closing_time: watch::Sender<Option<Instant>>,
    pub models: ModelMetrics,
    pub habits: Habits,
    pub usage_readings: UsageReadings,
    pub metering: Metering,
    pub notifier: Notifier,
    pub spans: Exporter,
}

impl Gateway {
    /// Call it on the main thread's runtime, where the background work runs.
    pub fn start(
        live: Arc<Live>,
        store: Store,
        books: Arc<Books>,
        metrics: Arc<Metrics>,
        fds: usize,
        most_clients: usize,
    ) -> Result<Arc<Self>, SnapshotError> {
        let fleet = Fleet::new(&live.snapshot().settings.name, &store, Some(&books));
        metrics.add(body::memory_gauge());
        let metering = Metering::start(&live.snapshot(), &metrics)?;
        let records = metering.clone();
        store.report_late_usage_to(move |usage| records.late(usage));
        spawn_local(Limiter::new(&store).keep_settling());
        Ok(Arc::new(Self {
            started: jiff::Timestamp::now(),
            bans: fleet.bans.clone(),
            top: fleet.top.clone(),
            fleet,
            fds: Arc::new(Semaphore::new(fds)),
            most_clients,
            requests: 0.into(),
            closing_time: watch::Sender::new(None),
            models: ModelMetrics::new(&metrics),
            habits: Habits::default(),
            usage_readings: UsageReadings::default(),
            metering,
            notifier: Notifier::start(&store, books.outbox(), live.clone(), &metrics),
            spans: Exporter::new(&metrics),
            live,
            store,
            books,
            metrics,
        }))
    }

    /// Puts a snapshot's capacities in force. Call it on the main thread, once the fleet has started.
    pub fn open_gates(&self, snapshot: &Snapshot) {
        for upstream in &snapshot.upstreams {
            if let Some(gate) = upstream.open_gate() {
                self.fleet.capacity.share(&upstream.settings.name, gate);
            }
        }
    }

    /// Saves what must outlive the process. Call it once the workers have drained.
    pub async fn stop(&self) -> Result<(), Unsaved> {
        // First, since booking charges adds to the usage records.
        let charges = self.store.stop().await.map_err(Into::into);
        let (records, history, events, ()) =
            tokio::join!(self.metering.stop(), self.metering.stop_history(), self.notifier.stop(), async {
                if let Some(accounts) = &self.live.snapshot().accounts {
                    accounts.stop().await;
                }
                _ = timeout(LAST_SPANS_TIMEOUT, self.flush_spans()).await
            });
        self.fleet.leave().await;
        self.books.close().await;
        Unsaved::of([charges, records, history, events])
    }

    /// What is left of the longest ban by hand on a request's client.
    pub fn ban(&self, facts: &Facts) -> Option<Millis> {
        self.bans.against(facts).first().map(|ban| ban.ends.saturating_sub(wall_clock()))
    }

    /// Never ends. Forgets what a look-up service has said of the accounts that another gateway has named as stale.
    pub async fn follow_stale_accounts(self: Arc<Self>) {
        loop {
            sleep(STALE_ACCOUNTS_INTERVAL).await;
            let snapshot = self.live.snapshot();
            if snapshot.accounts.as_ref().is_some_and(Directory::has_cache)
                && let Some(stale) = self.fleet.stale_accounts.news().await
            {
                spawn_blocking(move || snapshot.accounts.iter().for_each(|it| it.forget(|id| stale.has(id))));
            }
        }
    }

    /// Never ends. Run it once, on the main runtime.
    pub async fn export_spans(self: Arc<Self>) {
        loop {
            self.spans.batch_is_due().await;
            self.flush_spans().await;
        }
    }

    async fn flush_spans(&self) {
        let settings = self.live.snapshot().settings.tracing.clone();
        self.spans.flush(settings.as_ref()).await;
    }
}

/// One worker's gateway. It is made on that worker's thread, and never leaves it.
pub struct Worker {
    pub gateway: Arc<Gateway>,
    pub limiter: Limiter,
    pub pool: Pool,
    pub server_state: Cell<ServerState>,
    pub(crate) top: TopRecorder,
    pub usage: WorkerMetering,
    pub(crate) refusals: RepeatedRefusals,
    pub(super) running: Rc<RunningRequests>,
    pub(super) stragglers: Stragglers,
    snapshot: RefCell<LocalSnapshot>,
}

impl Worker {
    pub fn new(gateway: Arc<Gateway>) -> Rc<Self> {
        let (limiter, running) = (Limiter::new(&gateway.store), Rc::default());
        spawn_local(sweep(Rc::downgrade(&running), limiter.clone(), gateway.metering.clone()));
        Rc::new(Self {
            limiter,
            running,
            pool: Pool::new(gateway.fds.clone()),
            server_state: Cell::new(ServerState::Serving),
            top: gateway.top.recorder(),
            usage: gateway.metering.recorder(),
            refusals: RepeatedRefusals::default(),
            stragglers: Stragglers::default(),
            snapshot: RefCell::new(Rc::new(gateway.live.snapshot())),
            gateway,
        })
    }

    pub fn snapshot(&self) -> LocalSnapshot {
        let (live, mut known) = (self.gateway.live.snapshot.load(), self.snapshot.borrow_mut());
        if !Arc::ptr_eq(&live, &known) {
            *known = Rc::new(Arc::clone(&live));
        }
        known.clone()
    }

    /// Waits a little for the requests whose clients have just left to be settled and recorded.
    pub async fn drain(&self) {
        _ = timeout(DRAIN_TIMEOUT, self.stragglers.have_ended()).await;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerState {
    Serving,
    Draining,
}
