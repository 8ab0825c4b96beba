//! One upstream's scheduler, for all threads to use.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::Registry;
use quick_cache::sync::Cache;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};
use xxhash_rust::xxh3::xxh3_64;

use super::claim::{Claim, Outcome, QuotaReading, TokenCount};
use super::decay::Seconds;
use super::division::{Bid, Grant, Peers, Report};
use super::metrics::{GateMetrics, Levels};
use super::queue::Place;
use super::scheduler::{Decided, Pass, Plan, Scheduler, Shed};
use super::seat::ServerPlan;
use crate::config::{Priority, UpstreamSettings};
use crate::upstream::report::{PriorityReport, QueueReport, ServerLoad};
use crate::upstream::server::Server;

/// How long the timer outlasts its gate.
const IDLE_GLANCE: Duration = Duration::from_secs(1);
const MOST_CONTEXTS: usize = 50_000;
const MOST_MODEL_NAMES: usize = 1_024;

type Decision = Result<(Pass, Arc<Server>), Shed>;

pub struct Gate {
    state: Mutex<State>,
    started: Instant,
    /// For the timer, which is to go off sooner than it was set.
    alarm: Arc<Notify>,
    /// The other gateways should hear of this one now.
    pub news: Arc<Notify>,
    /// By the hash of a stored context's name, the ID of the server that has it.
    contexts: Cache<u64, u64>,
    /// The scheduler knows a model only by its hash.
    model_names: Cache<u64, Arc<str>>,
    metrics: GateMetrics,
}

struct State {
    scheduler: Scheduler<oneshot::Sender<Decision>>,
    /// In the scheduler's order.
    servers: Vec<Arc<Server>>,
    timer: Seconds,
}

pub enum Entry {
    Slot(Box<Slot>),
    Waiting(Waiting),
}

impl Gate {
    /// A gate that `is_shared` has no part of any bound until it is given one.
    pub(in crate::upstream) fn new(settings: &UpstreamSettings, servers: &[Arc<Server>], is_shared: bool) -> Arc<Self> {
        let scheduler = Scheduler::new(plan(settings, servers), is_shared, 0.);
        Arc::new(Self {
            state: Mutex::new(State { scheduler, servers: servers.to_vec(), timer: f64::INFINITY }),
            started: Instant::now(),
            alarm: Arc::default(),
            news: Arc::default(),
            contexts: Cache::new(MOST_CONTEXTS),
            model_names: Cache::new(MOST_MODEL_NAMES),
            metrics: GateMetrics::new(&settings.name),
        })
    }

    pub(in crate::upstream) fn change_to(&self, settings: &UpstreamSettings, servers: &[Arc<Server>]) {
        self.change(|state, now| {
            state.scheduler.change_to(plan(settings, servers), now);
            state.servers = servers.to_vec();
        });
        self.news.notify_one();
    }

    /// Lets through those whom time alone makes room for. Ends with the gate.
    pub(in crate::upstream) async fn keep_time(gate: Weak<Self>) {
        while let Some((due, alarm)) = gate.upgrade().map(|gate| (gate.tick(), gate.alarm.clone())) {
            let _ = timeout_at(due, alarm.notified()).await;
        }
    }

    /// Gives the time of the next tick.
    fn tick(&self) -> Instant {
        // The timer is awake, so nothing needs to wake it.
        self.change(|state, _| state.timer = f64::NEG_INFINITY);
        let mut state = self.state.lock();
        state.timer = state.scheduler.due().unwrap_or(f64::INFINITY);
        Duration::try_from_secs_f64(state.timer).map_or(Instant::now() + IDLE_GLANCE, |due| self.started + due)
    }

    /// No more than `most_waiting` requests stay in the queue.
    pub fn enter(self: &Arc<Self>, claim: Claim, most_waiting: impl FnOnce() -> usize, now: Instant) -> Entry {
        let (mut state, now) = (self.state.lock(), self.seconds(now));
        if let Some(pass) = state.scheduler.pass_at_once(&claim, now) {
            let server = state.servers[pass.server.0].clone();
            drop(state);
            return Entry::Slot(self.slot(pass, server));
        }
        let ((sender, decision), mut decided) = (oneshot::channel(), Decided::new());
        let was_empty = state.scheduler.due().is_none();
        let place = state.scheduler.enqueue(claim, sender, most_waiting(), now, &mut decided);
        self.announce(&mut state, decided);
        if was_empty {
            self.news.notify_one();
        }
        Entry::Waiting(Waiting { gate: self.clone(), place, decision, has_given_up: false })
    }

    pub fn count_shed(&self, priority: Priority) {
        self.metrics.shed(priority);
    }

    pub fn note_context(&self, name: &[u8], server: &Server) {
        self.contexts.insert(xxh3_64(name), server.id);
    }

    /// The ID of the server that stores this context.
    pub fn server_of_context(&self, name: &[u8]) -> Option<u64> {
        self.contexts.get(&xxh3_64(name))
    }

    /// What a claim has for this model. `shown` gives its name for reports.
    pub fn model_key(&self, name: &str, shown: impl FnOnce() -> String) -> u64 {
        let key = xxh3_64(name.as_bytes());
        if self.model_names.get(&key).is_none() {
            self.model_names.insert(key, shown().into());
        }
        key
    }

    /// This gateway's side of what gateways tell each other.
    pub fn bid(&self, peers: &Peers) -> (Report, Vec<Bid>) {
        self.state.lock().scheduler.bid(peers, self.seconds(Instant::now()))
    }

    pub fn take_grants(&self, grants: &[(Bid, Grant)], peers: &Peers) {
        self.change(|state, now| state.scheduler.take_grants(grants, peers, now));
    }

    /// Goes on with an even share, for as long as the others can't be reached.
    pub fn fall_back(&self, gateways: u32) {
        self.change(|state, now| state.scheduler.fall_back(gateways, now));
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        let levels = {
            let scheduler = &self.state.lock().scheduler;
            let waiting = Priority::ALL.map(|priority| scheduler.waiting(priority));
            Levels { limit: scheduler.limit(), in_flight: scheduler.in_flight(), waiting }
        };
        self.metrics.register(levels, registry)
    }

    pub(in crate::upstream) fn report(&self) -> QueueReport {
        let scheduler = &self.state.lock().scheduler;
        let of_priority = |priority: Priority| {
            let (in_flight, waiting) = (scheduler.in_flight_of(priority), scheduler.waiting(priority));
            (
                priority.name().to_owned(),
                PriorityReport { in_flight, waiting, shed: self.metrics.shed_so_far(priority) },
            )
        };
        QueueReport { limit: scheduler.limit(), priorities: Priority::ALL.map(of_priority).into() }
    }

    pub(in crate::upstream) fn load_of(&self, server: u64) -> Option<ServerLoad> {
        let name_of = |model| self.model_names.peek(&model).map(|name| name.to_string());
        Some(self.state.lock().scheduler.seat_of(server)?.load(name_of, self.seconds(Instant::now())))
    }

    /// Lets through whoever can go after the change.
    fn change(&self, change: impl FnOnce(&mut State, Seconds)) {
        let (mut state, now) = (self.state.lock(), self.seconds(Instant::now()));
        change(&mut state, now);
        if state.scheduler.due().is_some() {
            let mut decided = Decided::new();
            state.scheduler.dispatch(now, &mut decided);
            self.announce(&mut state, decided);
        }
    }

    /// Under the lock, so that a request that is no longer in the queue has its decision.
    fn announce(&self, state: &mut State, decided: Decided<oneshot::Sender<Decision>>) {
        for (waiter, decision) in decided {
            let _ = waiter.send(decision.map(|pass| (pass, state.servers[pass.server.0].clone())));
        }
        if let Some(due) = state.scheduler.due().filter(|&due| due < state.timer) {
            state.timer = due;
            self.alarm.notify_one();
        }
    }

    fn slot(self: &Arc<Self>, pass: Pass, server: Arc<Server>) -> Box<Slot> {
        self.metrics.sent(pass.claim.client.priority, pass.waited);
        Box::new(Slot { gate: self.clone(), pass, server, used: None })
    }

    fn seconds(&self, time: Instant) -> Seconds {
        time.saturating_duration_since(self.started).as_secs_f64()
    }
}

fn plan(settings: &UpstreamSettings, servers: &[Arc<Server>]) -> Plan {
    let server = |server: &Arc<Server>| ServerPlan {
        id: server.id,
        weight: server.settings.weight,
        is_backup: server.settings.is_backup,
        bounds: server.settings.bounds,
        up: server.up.clone(),
    };
    Plan {
        bounds: settings.capacity.bounds,
        max_wait: settings.capacity.max_wait.as_secs_f64(),
        servers: servers.iter().map(server).collect(),
        is_model_api: settings.model_api.is_some(),
        has_low: settings.capacity.priorities.iter().any(|class| class.priority == Priority::Low),
    }
}

/// A place in the queue, which is given up when this is dropped.
pub struct Waiting {
    gate: Arc<Gate>,
    place: Place,
    decision: oneshot::Receiver<Decision>,
    /// Set it if the client has left.
    pub has_given_up: bool,
}

impl Waiting {
    /// Fails if the request is shed, with how long it is until one might be served.
    pub async fn slot(&mut self) -> Result<Box<Slot>, Duration> {
        match (&mut self.decision).await.unwrap_or(Err(Shed(0.))) {
            Ok((pass, server)) => Ok(self.gate.slot(pass, server)),
            Err(Shed(wait)) => Err(Duration::try_from_secs_f64(wait).unwrap_or_default()),
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.decision.is_terminated() {
            return;
        }
        self.gate.change(|state, now| {
            state.scheduler.leave(self.place, self.has_given_up, now);
            if let Ok(Ok((pass, _))) = self.decision.try_recv() {
                state.scheduler.finish(pass, Some(TokenCount::default()), now);
            }
        });
    }
}

/// The right to have one request at one server. Dropping it makes room for the next.
pub struct Slot {
    gate: Arc<Gate>,
    pass: Pass,
    pub server: Arc<Server>,
    /// The tokens that the call has used, once that is known.
    pub used: Option<TokenCount>,
}

impl Slot {
    pub fn claim(&self) -> &Claim {
        &self.pass.claim
    }

    pub fn waited(&self) -> Seconds {
        self.pass.waited
    }

    /// The position of its server.
    pub fn position(&self) -> usize {
        self.pass.server.0
    }

    /// An answer has begun that changes nothing for other requests.
    pub fn note_answer(&mut self, outcome: Outcome, now: Instant) {
        self.pass.note_answer(outcome, self.gate.seconds(now));
    }

    /// The head of an answer has come, or will not come.
    pub fn hear(&mut self, outcome: Outcome, readings: &[QuotaReading]) {
        self.gate.change(|state, now| state.scheduler.hear(&mut self.pass, outcome, readings, now));
        if matches!(outcome, Outcome::Limited(Some(_)) | Outcome::Busy(Some(_))) {
            self.gate.news.notify_one();
        }
    }

    /// A model has put out its first token.
    pub fn output_began(&mut self) {
        self.gate.change(|state, now| state.scheduler.answer_began(&mut self.pass, now));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gate.change(|state, now| state.scheduler.finish(self.pass, self.used, now));
    }
}
