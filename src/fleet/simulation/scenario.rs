//! What a seed stands for: a deployment, its rules, the requests, and the faults. Times are milliseconds from the start.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::crowd::Crowd;
use super::customers::{CUSTOMERS, Customer, Purchase, customers};
use crate::counters::{CounterUpdate, CounterUpdates, HoldId, StoreSettings};
use crate::policy::algorithm::{Algorithm, DAY, Limit, Millis, Window};
use crate::policy::{Allowance, Charge, ClientId, OnFailure, Terms, Tier};

/// The rules that are not about money, by their index. Only the window of `RATE` ends during a run. `PRICED` learns its cost from the response.
pub const QUOTA: usize = 0;
pub const RATE: usize = 1;
pub const PERMITS: usize = 2;
pub const PRICED: usize = 3;

/// Lets the gateways count each other, and the first grants be confirmed, before anything happens.
pub const WARM_UP: Millis = 1_700;
/// After each burst of faults, long enough to recover and to show it.
pub const CALM: Millis = 3_000;
/// Shorter than a lasting one, and none ends at noon.
pub const LONG_WINDOW: Millis = DAY / 3;
pub const LONG_OUTAGE: Millis = 35_000;
pub const MIDNIGHT: Millis = 20_001 * DAY;
const REQUESTS: usize = 180;
const PURCHASES: usize = 130;
/// After the last fault, the books have ten seconds to agree.
pub const SETTLING: Millis = 10_000;

pub struct Scenario {
    pub seed: u64,
    pub settings: StoreSettings,
    pub gateways: usize,
    pub workers: usize,
    /// One way, before jitter.
    pub latency: Millis,
    pub tiers: [Arc<Tier>; 4],
    pub lives: Vec<GatewayLifetime>,
    pub faults: Vec<Fault>,
    /// In order of time.
    pub requests: Vec<Request>,
    pub has_database: bool,
    pub customers: Vec<Customer>,
    pub purchases: Vec<Purchase>,
    pub crowd: Option<Crowd>,
    /// When the books are looked at.
    pub audit: Millis,
    /// By the clocks. It is noon, so that no day ends during a seed.
    pub time_of_start: Millis,
    /// When an operator resets every customer.
    pub reset: Option<Millis>,
}

/// One gateway process, from its start until it is killed or the run ends.
pub struct GatewayLifetime {
    pub gateway: usize,
    pub span: Range<Millis>,
    pub is_killed: bool,
    /// It ends its sales and closes its books first.
    pub stops_cleanly: bool,
    pub clock_skew: i64,
}

#[derive(Debug)]
pub struct Fault {
    pub span: Range<Millis>,
    pub kind: FaultKind,
}

/// A number is that of a gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    Freeze,
    Full,
    FlushScripts,
    Restart {
        keeps_data: bool,
    },
    /// The master turns replica and keeps its sockets. At the end, its name moves to a server that lacks the last calls.
    Failover {
        lag: usize,
    },
    Partition(usize),
    SlowLink(usize),
    LostReplies(usize),
    SenderPanic(usize),
    Kill(usize),
    Stop(usize),
    /// Redis loses this customer's counter, or else its credits.
    Evict {
        customer: usize,
        is_counter: bool,
    },
    DatabaseAway,
    DatabaseFrozen,
    DatabaseCut(usize),
    /// Transactions are made, and their gateways hear that they have failed.
    LostCommits,
}

impl FaultKind {
    /// Whether Redis loses something.
    pub fn forgets(self) -> bool {
        matches!(self, Self::Restart { keeps_data: false } | Self::Failover { lag: 1.. } | Self::Evict { .. })
    }

    pub fn is_of_database(self) -> bool {
        matches!(self, Self::DatabaseAway | Self::DatabaseFrozen | Self::DatabaseCut(_) | Self::LostCommits)
    }

    pub fn ends_gateway(self) -> bool {
        matches!(self, Self::Kill(_) | Self::Stop(_))
    }
}

pub struct Request {
    pub at: Millis,
    pub gateway: usize,
    pub worker: usize,
    pub hold: HoldId,
    pub updates: CounterUpdates,
    pub deadline: Option<Millis>,
    /// When the client gives up waiting for the decision.
    pub leaves_after: Option<Millis>,
    pub lasts: Millis,
    /// Under `PRICED`.
    pub price: u64,
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (has_redis, has_database) = [(false, true), (true, false), (true, true)][rng.usize(..9).div_ceil(4)];
        let gateways = if has_redis { rng.usize(2..=4) } else { 1 };
        let url = rng.choice(["redis://name", "redis://name", "redis+sentinel://sentinel/main"]).unwrap();
        let settings = StoreSettings {
            redis: url.parse().ok().filter(|_| has_redis),
            has_database,
            sharded: rng.u8(..4) == 0,
            timeout: Duration::from_millis(rng.u64(60..=250)),
            on_failure: [OnFailure::Allow, OnFailure::Deny].get(rng.usize(..10)).copied().unwrap_or(OnFailure::Local),
            gateways: gateways as u32,
            max_keys: 1_000,
            ..StoreSettings::default()
        };
        let (workers, latency) = (rng.usize(1..=2), rng.choice([0, 0, 1, 3, 10]).unwrap());
        // The longer one outlasts a mark that nobody keeps fresh.
        let longest_database_fault = if seed % 4 == 2 { 12_000 } else { 4_000 };
        let (tiers, faults) = (tiers(rng), faults(rng, gateways, has_database.then_some(longest_database_fault)));
        let audit = faults.iter().map(|fault| fault.span.end).max().unwrap() + SETTLING;
        let lives = (0..gateways).flat_map(|gateway| lives(rng, gateway, &faults, audit)).collect();
        let customers = customers(rng, 200, |rng| moment(rng, &faults));
        let mut purchases = Vec::new();
        while purchases.len() < PURCHASES {
            let (at, customer) = (moment(rng, &faults), rng.usize(..customers.len()));
            for _ in 0..rng.usize(1..=4) {
                let (at, gateway, worker) = (at + rng.u64(..3), rng.usize(..gateways), rng.usize(..workers));
                purchases.push(Purchase::new(rng, at, &customers, customer, gateway, worker));
            }
        }
        let requests = Vec::new();
        let mut scenario = Self {
            seed,
            settings,
            gateways,
            workers,
            latency,
            tiers,
            lives,
            faults,
            requests,
            has_database,
            customers,
            purchases,
            crowd: None,
            audit,
            time_of_start: MIDNIGHT - DAY / 2,
            reset: None,
        };
        while has_redis && scenario.requests.len() < REQUESTS {
            scenario.add_requests(rng);
        }
        scenario.requests.sort_by_key(|request| request.at);
        scenario.crowd = (has_redis && rng.u8(..4) == 0).then(|| Crowd::new(rng, &scenario));
        scenario
    }

    /// A few at once.
    fn add_requests(&mut self, rng: &mut Rng) {
        let at = moment(rng, &self.faults);
        let (gateway, worker) = (rng.usize(..self.gateways), rng.usize(..self.workers));
        for _ in 0..rng.usize(1..=4) {
            let user = ClientId::of([("user", (at / 5_000 * 3 + rng.u64(..3)).to_string())]);
            let rules: &[usize] =
                rng.choice([&[QUOTA][..], &[QUOTA], &[RATE], &[PRICED], &[PERMITS], &[QUOTA, PERMITS]]).unwrap();
            let charge = |(position, &rule): (usize, &usize)| {
                let capacity = self.tiers[rule].allowance.capacity();
                let (client, cost) = match rule {
                    PERMITS => (ClientId::of([("global", "")]), 1),
                    _ => (user, if rng.u8(..8) == 0 { capacity * 2 / 3 } else { rng.u64(1..=3) }),
                };
                CounterUpdate::new(position, &Charge::new(rule, self.tiers[rule].clone(), client, cost))
            };
            let updates = rules.iter().enumerate().map(charge).collect();
            self.requests.push(Request {
                at: at + rng.u64(..3),
                gateway,
                worker,
                hold: HoldId(16 * (1 + self.requests.len() as u64)),
                updates,
                deadline: (rng.u8(..6) == 0).then_some(20),
                leaves_after: (rng.u8(..20) == 0).then(|| rng.u64(..10)),
                lasts: rng.choice([0, 20, 200, 400, 1_000]).unwrap(),
                price: rng.u64(..8),
            });
        }
    }

    pub fn rule_of(&self, update: &CounterUpdate) -> usize {
        self.tiers.iter().position(|tier| Arc::ptr_eq(tier, &update.tier)).unwrap()
    }
}

/// Near a fault, and often just as it begins.
fn moment(rng: &mut Rng, faults: &[Fault]) -> Millis {
    let fault = &faults[rng.usize(..faults.len())].span;
    match rng.u8(..4) {
        0 => fault.start - 30 + rng.u64(..60),
        1 => fault.start - 300 + rng.u64(..fault.end - fault.start + 300),
        _ => fault.end + rng.u64(..CALM),
    }
}

fn tiers(rng: &mut Rng) -> [Arc<Tier>; 4] {
    use Algorithm::*;
    let mut limit = |capacities: Range<u64>, length| {
        let algorithms =
            [TokenBucket, FixedWindow, SlidingWindowLog, SlidingWindowCounter, SlidingWindowRing { slots: 5 }];
        let (algorithm, rate) = (rng.choice(algorithms).unwrap(), rng.u64(capacities));
        let window = Window::Span(length);
        Allowance::Rate(Limit { algorithm, window, rate, capacity: rate })
    };
    let after_response = Terms { count_status: vec![200..=299], ..Terms::default() };
    [
        Tier::new("quota", limit(9..40, LONG_WINDOW), Terms::default()),
        Tier::new("rate", limit(4..12, 1_000), Terms::default()),
        Tier::new("permits", Allowance::Concurrency(4), Terms::default()),
        Tier::new("priced", limit(20..60, LONG_WINDOW), after_response),
    ]
    .map(Arc::new)
}

/// Two bursts. Each has at most one fault of Redis, up to two of a gateway or its link, and one of the database.
fn faults(rng: &mut Rng, gateways: usize, longest_database_fault: Option<Millis>) -> Vec<Fault> {
    use FaultKind::*;
    let (mut faults, mut burst) = (Vec::<Fault>::new(), WARM_UP + 300);
    for _ in 0..2 {
        for turn in rng.usize(..2)..rng.usize(2..=3) {
            let gateway = rng.usize(..gateways);
            let kinds = match turn {
                0 => [Freeze, Full, FlushScripts, Restart { keeps_data: rng.bool() }, Failover { lag: rng.usize(..5) }],
                1 => [Partition, SlowLink, LostReplies, Stop, Kill].map(|kind| kind(gateway)),
                _ => [Partition, SlowLink, LostReplies, LostReplies, SenderPanic].map(|kind| kind(gateway)),
            };
            let length =
                if turn == 0 && rng.u8(..20) == 0 { LONG_OUTAGE } else { rng.choice([5, 100, 700, 1_500]).unwrap() };
            let start = burst + rng.u64(..500);
            faults.push(Fault { span: start..start + length, kind: rng.choice(kinds).unwrap() });
        }
        let (start, gateway) = (burst + rng.u64(..500), rng.usize(..gateways));
        if let Some(longest) = longest_database_fault.filter(|_| rng.u8(..3) == 0) {
            let kind = rng.choice([DatabaseAway, DatabaseFrozen, DatabaseCut(gateway), LostCommits]).unwrap();
            faults.push(Fault { span: start..start + rng.choice([100, 1_500, longest]).unwrap(), kind });
        }
        for _ in 0..longest_database_fault.map_or(0, |_| rng.usize(..3)) {
            let start = burst + rng.u64(..CALM);
            faults.push(Fault {
                span: start..start + 1,
                kind: Evict { customer: rng.usize(..CUSTOMERS), is_counter: rng.bool() },
            });
        }
        burst = faults.iter().map(|fault| fault.span.end).max().unwrap() + CALM;
    }
    faults
}

pub fn lives(rng: &mut Rng, gateway: usize, faults: &[Fault], end: Millis) -> Vec<GatewayLifetime> {
    let clock_skew = rng.i64(-60_000..60_000) + rng.choice([0, 0, -2, 1]).unwrap() * DAY as i64;
    let (mut lives, mut start) = (Vec::new(), 0);
    for fault in
        faults.iter().filter(|fault| [FaultKind::Kill, FaultKind::Stop].map(|it| it(gateway)).contains(&fault.kind))
    {
        let (span, stops_cleanly) = (start..fault.span.start, fault.kind == FaultKind::Stop(gateway));
        lives.push(GatewayLifetime { gateway, span, is_killed: true, stops_cleanly, clock_skew });
        start = fault.span.end;
    }
    lives.push(GatewayLifetime { gateway, span: start..end + 500, is_killed: false, stops_cleanly: false, clock_skew });
    lives
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StoreSettings { redis, sharded, timeout, on_failure, gateways, .. } = &self.settings;
        let (url, latency) = (redis.as_ref().map_or("memory".to_owned(), ToString::to_string), self.latency);
        let url = if self.has_database { url + " with a database" } else { url };
        writeln!(
            f,
            "{gateways} gateways on {url}, {latency} ms away; sharded: {sharded}, {timeout:?}, {on_failure:?}"
        )?;
        self.tiers.iter().try_for_each(|tier| writeln!(f, "  {}: {:?}", tier.rule, tier.allowance))?;
        self.faults.iter().try_for_each(|fault| writeln!(f, "  {fault:?}"))
    }
}
