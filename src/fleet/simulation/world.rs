//! Everything outside the gateways: the servers, the links to them, the faults, and the record of what happened.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use super::crowd::Visit;
use super::scenario::{Fault, FaultKind, Scenario};
use super::stand_in::{Role, ScriptRequests, StandIn, Step};
use crate::books::{ClaimId, FolioKey, ItemKind, LedgerEntry};
use crate::counters::{CounterUpdate, HOLD_LIFETIME, HoldId, Operation, Statement, WallClock, refused};
use crate::policy::algorithm::Millis;
use crate::policy::{RecordId, Standing, Standings};

pub type SharedWorld = Arc<Mutex<World>>;

/// The contents of an outbox, by kind and ID.
pub type Items = BTreeMap<(ItemKind, Vec<u8>), Vec<u8>>;

pub struct World {
    pub rng: Rng,
    pub start: Instant,
    time_of_start: Millis,

    pub latency: Millis,
    /// Every server process that there has been.
    pub processes: Vec<Process>,
    /// The one that the name leads to, and that the Sentinel names.
    pub master: usize,
    /// The faults under way.
    pub faults: Vec<FaultKind>,
    /// When each gateway's partition ends.
    pub partitioned_until: Vec<Millis>,
    /// Goes up whenever Redis may have forgotten something.
    pub epoch: u32,
    pub connections: usize,

    pub decisions: Vec<Decision>,
    pub sent: Vec<Call>,
    pub executed: Vec<Call>,
    /// Calls that a restart or a failover undid.
    pub forgotten: Vec<Call>,
    /// Holds that a gateway still had in its own memory at the end.
    pub left_in_memory: Vec<HoldId>,

    pub tables: Tables,
    /// These two are by gateway.
    pub outboxes: Vec<Items>,
    pub doors: Vec<Option<Door>>,
    pub sales: Vec<Sale>,
    /// The units, credits and overage in each customer's usage records.
    pub records: Vec<[u64; 3]>,
    pub looks: BTreeMap<usize, Look>,
    pub failed_stops: Vec<String>,
    /// In the order in which they were asked.
    pub visits: Vec<Visit>,
    /// At the end.
    pub crowd_standing: Standing,
}

/// The database.
#[derive(Default)]
pub struct Tables {
    pub folios: BTreeMap<FolioKey, Vec<u8>>,
    pub entries: BTreeMap<(FolioKey, u64), LedgerEntry>,
    pub claims: BTreeMap<ClaimId, Vec<u8>>,
    pub granted: BTreeMap<String, String>,
    pub frozen_until: Millis,
    /// Until when each gateway takes it to be down.
    pub down_until: Vec<Millis>,
}

/// Takes orders, each with where its answer goes.
pub type Door = mpsc::UnboundedSender<(Order, oneshot::Sender<String>)>;

/// The numbers are indexes in the scenario.
pub enum Order {
    Buy(usize),
    /// A purchase, by its ticket.
    Settle(usize, String),
    Grant {
        customer: usize,
        grant: usize,
    },
    Look(usize),
    Visit(usize),
    LookAtCrowd,
    Reset(usize),
}

/// What became of a purchase that reached a gateway.
#[derive(Debug)]
pub struct Sale {
    pub purchase: usize,
    pub life: usize,
    pub asked: Millis,
    pub ended: Option<Millis>,
    /// With the time of the decision.
    pub standing: Option<(Millis, Standing)>,
    pub is_served: bool,
}

/// What a gateway says of a customer at the end.
pub struct Look {
    pub standing: Standing,
    pub statement: Statement,
}

pub struct Process {
    pub server: StandIn,
    pub host: usize,
    pub is_alive: bool,
    pub frozen_until: Millis,
    pub clock_skew: i64,
}

/// How a request was answered.
#[derive(Debug)]
pub struct Decision {
    /// Its index in the scenario.
    pub request: usize,
    pub hold: HoldId,
    pub life: usize,
    pub asked: Millis,
    pub answered: Millis,
    /// When it began to give its holds back.
    pub ended: Option<Millis>,
    /// The epoch when it was asked, and when it was answered.
    pub epochs: [u32; 2],
    pub standings: Standings,
    pub passed: bool,
    pub fell_back: bool,
}

/// One update of a request to the script.
#[derive(Debug)]
pub struct Call {
    pub origin: Origin,
    pub at: Millis,
    pub operation: Operation,
    pub hold: HoldId,
    pub counter: RecordId,
    pub cost: u64,
    pub held: u64,
    /// Whether it is a customer's, which the audit sees to.
    pub is_sale: bool,
    /// Whether its cost was charged, or its hold taken.
    pub is_charged: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    pub life: usize,
    pub gateway: usize,
    pub connection: usize,
}

impl Call {
    /// `standings` is empty for requests that have not run yet.
    pub fn list(origin: Origin, at: Millis, requests: &ScriptRequests, standings: &[Standings]) -> Vec<Self> {
        let mut calls = Vec::new();
        for (index, &(operation, hold, ref updates)) in requests.iter().enumerate() {
            let is_charged = standings.get(index).is_some_and(|standings| match operation {
                Operation::Decide => !refused(updates, standings),
                operation => matches!(operation, Operation::Settle | Operation::Restore | Operation::Renew),
            });
            for update in updates {
                let (counter, cost, held) = (update.counter(), update.cost, update.held);
                let is_sale =
                    update.stamp.is_some() || update.tier.rule.starts_with("by-") || &*update.tier.rule == "settled";
                calls.push(Self { origin, at, operation, hold, counter, cost, held, is_sale, is_charged });
            }
        }
        calls
    }
}

impl World {
    pub fn new(scenario: &Scenario) -> SharedWorld {
        let process = Process { server: StandIn::after(&[]), host: 0, is_alive: true, frozen_until: 0, clock_skew: 0 };
        Arc::new(Mutex::new(Self {
            rng: Rng::with_seed(!scenario.seed),
            start: Instant::now(),
            time_of_start: scenario.time_of_start,
            latency: scenario.latency,
            processes: vec![process],
            master: 0,
            faults: Vec::new(),
            partitioned_until: vec![0; scenario.gateways],
            epoch: 0,
            connections: 0,
            decisions: Vec::new(),
            sent: Vec::new(),
            executed: Vec::new(),
            forgotten: Vec::new(),
            left_in_memory: Vec::new(),
            tables: Tables { down_until: vec![0; scenario.gateways], ..Tables::default() },
            outboxes: vec![BTreeMap::new(); scenario.gateways],
            doors: vec![None; scenario.gateways],
            sales: Vec::new(),
            records: vec![[0; 3]; scenario.customers.len()],
            looks: BTreeMap::new(),
            failed_stops: Vec::new(),
            visits: Vec::new(),
            crowd_standing: Standing::default(),
        }))
    }

    pub fn now(&self) -> Millis {
        self.start.elapsed().as_millis() as Millis
    }

    pub fn instant(&self, at: Millis) -> Instant {
        self.start + Duration::from_millis(at)
    }

    pub fn clock(&self, skew: i64) -> WallClock {
        let (start, time_of_start) = (self.start, self.time_of_start);
        WallClock(Arc::new(move || time_of_start.saturating_add_signed(skew) + start.elapsed().as_millis() as Millis))
    }

    /// `note` is the customer's number.
    pub fn record(&mut self, note: &str, amounts: [u64; 3]) {
        self.records[note.parse::<usize>().unwrap()].iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount);
    }

    fn begin(&mut self, scenario: &Scenario, fault: &Fault) {
        self.faults.push(fault.kind);
        self.epoch += u32::from(fault.span.end - fault.span.start >= HOLD_LIFETIME / 2);
        let master = &mut self.processes[self.master];
        match fault.kind {
            FaultKind::Freeze => master.frozen_until = fault.span.end,
            FaultKind::Full => master.server.role = Role::Full,
            FaultKind::FlushScripts => master.server.knows_script = false,
            FaultKind::Restart { .. } => master.is_alive = false,
            FaultKind::Failover { .. } => master.server.role = Role::Replica,
            FaultKind::Evict { customer, is_counter } => {
                master.server.evict(CounterUpdate::from(&scenario.customers[customer].charge(customer, 1)), is_counter);
            }
            FaultKind::DatabaseFrozen => self.tables.frozen_until = fault.span.end,
            FaultKind::Partition(gateway) => {
                self.partitioned_until[gateway] = self.partitioned_until[gateway].max(fault.span.end);
            }
            _ => {}
        }
    }

    fn end(&mut self, fault: &Fault) {
        if let Some(index) = self.faults.iter().position(|&kind| kind == fault.kind) {
            self.faults.remove(index);
        }
        let master = &mut self.processes[self.master];
        let (steps, host) = (master.server.history.len(), master.host);
        match fault.kind {
            FaultKind::Full => master.server.role = Role::Master,
            FaultKind::Restart { keeps_data } => self.replace_master(host, if keeps_data { steps } else { 0 }),
            FaultKind::Failover { lag } => self.replace_master(host + 1, steps.saturating_sub(lag)),
            _ => {}
        }
    }

    /// The new process has only the first `steps` of the old one's history.
    fn replace_master(&mut self, host: usize, steps: usize) {
        let (kept, lost) = self.processes[self.master].server.history.split_at(steps);
        for step in lost {
            if let Step::Script(_, requests, standings) = step {
                self.forgotten.extend(Call::list(Origin::default(), 0, requests, standings));
            }
        }
        let (server, clock_skew) = (StandIn::after(kept), self.rng.i64(-2_000..2_000));
        self.processes.push(Process { server, host, is_alive: true, frozen_until: 0, clock_skew });
        self.master = self.processes.len() - 1;
        self.epoch += 1;
    }
}

pub async fn wait_until(world: &SharedWorld, at: Millis) {
    let instant = world.lock().instant(at);
    if instant > Instant::now() {
        sleep_until(instant).await;
    }
}

pub async fn inflict(scenario: &Scenario, world: &SharedWorld, fault: &Fault) {
    wait_until(world, fault.span.start).await;
    world.lock().begin(scenario, fault);
    wait_until(world, fault.span.end).await;
    world.lock().end(fault);
}
