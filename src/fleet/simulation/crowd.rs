//! A crowd on one counter, which is busy enough to be leased and at last fills it, and the promises of leases.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use jiff::tz::TimeZone;

use super::scenario::{FaultKind, LONG_WINDOW, Scenario};
use super::world::World;
use crate::policy::algorithm::{Algorithm, CalendarUnit, DAY, Limit, Millis, Window};
use crate::policy::{Allowance, Charge, ClientId, Refusal, Standing, Terms, Tier};

/// By then all gateways are counting in Redis again.
const RECOVERY: Millis = 2_500;
const LASTS: Millis = 4_000;

type Checked = Result<(), String>;
type Promise = fn(&Record) -> Checked;

pub struct Crowd {
    pub tier: Arc<Tier>,
    span: Range<Millis>,
    /// In order of time.
    pub visitors: Vec<Visitor>,
}

pub struct Visitor {
    pub at: Millis,
    pub gateway: usize,
    pub worker: usize,
    cost: u64,
    /// It is also under a log of its own, which is never leased, and which refuses it if `is_unwelcome`.
    has_second_rule: bool,
    is_unwelcome: bool,
}

/// What became of a visitor that reached a gateway.
#[derive(Debug)]
pub struct Visit {
    pub visitor: usize,
    pub asked: Millis,
    pub answered: Option<Millis>,
    pub standing: Option<Standing>,
    pub passed: bool,
    pub fell_back: bool,
}

impl Crowd {
    /// It comes among the faults, or in the calm after them. It wants half as much again as there is, in bursts, and each
    /// gateway falls idle at some time.
    pub fn new(rng: &mut Rng, scenario: &Scenario) -> Self {
        use Algorithm::*;
        let (algorithm, capacity) =
            (rng.choice([TokenBucket, FixedWindow, SlidingWindowCounter]).unwrap(), rng.u64(1_200..2_400));
        let (window, rate) = match (rng.u8(..3), algorithm) {
            (0, TokenBucket) => (Window::Span(1_000), capacity / 10),
            (0, FixedWindow) => (Window::Span(2_000), capacity),
            (1, FixedWindow) => (Window::Calendar(CalendarUnit::Day, TimeZone::UTC), capacity),
            (1, _) => (Window::Span(DAY), capacity),
            _ => (Window::Span(LONG_WINDOW), capacity),
        };
        let tier =
            Tier::new("by-crowd", Allowance::Rate(Limit { algorithm, window, rate, capacity }), Terms::default());
        let calm = scenario.faults.iter().map(|fault| fault.span.end).max().unwrap() + RECOVERY;
        let near_fault = rng.choice(&scenario.faults).unwrap().span.start.saturating_sub(rng.u64(..LASTS)).max(1_800);
        let start = if rng.bool() { calm } else { near_fault };
        let leaving =
            Vec::from_iter((0..scenario.gateways).map(|it| if it == 0 { LASTS } else { rng.u64(500..LASTS) }));
        let (mut visitors, mut wanted) = (Vec::new(), 0);
        while wanted < capacity * 3 / 2 {
            let gateway = rng.usize(..scenario.gateways);
            let (at, count) = (start + rng.u64(..leaving[gateway]), if rng.u8(..150) == 0 { 150 } else { 1 });
            for _ in 0..count {
                let (worker, cost, has_second_rule) = (rng.usize(..scenario.workers), rng.u64(1..=3), rng.u8(..5) == 0);
                visitors.push(Visitor {
                    at,
                    gateway,
                    worker,
                    cost,
                    has_second_rule,
                    is_unwelcome: has_second_rule && rng.bool(),
                });
                wanted += cost;
            }
        }
        visitors.sort_by_key(|visitor| visitor.at);
        Self { tier: tier.into(), span: start..start + LASTS, visitors }
    }

    pub fn charge(&self, cost: u64) -> Charge {
        Charge::new(0, self.tier.clone(), ClientId::of([("global", "")]), cost)
    }

    pub fn charges(&self, index: usize) -> impl Iterator<Item = Charge> {
        let visitor = &self.visitors[index];
        let rate = u64::from(!visitor.is_unwelcome);
        let limit = Limit { algorithm: Algorithm::SlidingWindowLog, window: Window::Span(1_000), rate, capacity: rate };
        let tier = visitor.has_second_rule.then(|| Tier::new("by-visitor", Allowance::Rate(limit), Terms::default()));
        let second = tier.map(|tier| Charge::new(1, tier.into(), ClientId::of([("visitor", index.to_string())]), 1));
        [self.charge(visitor.cost)].into_iter().chain(second)
    }

    fn limit(&self) -> &Limit {
        self.tier.allowance.limit().unwrap()
    }
}

pub fn check(scenario: &Scenario, world: &World) -> Checked {
    let Some(crowd) = &scenario.crowd else { return Ok(()) };
    let promises: [(&str, Promise); 4] = [
        ("no limit is passed", keeps_limit),
        ("nothing is refused for a lease that lies unused", refuses_only_when_full),
        ("leases take a hundredth of the limit at most", leases_little),
        ("what was served is counted, and not what was leased", counts_what_was_served),
    ];
    let record = Record { scenario, world, crowd };
    promises.into_iter().try_for_each(|(name, check)| {
        check(&record)
            .map_err(|cause| format!("\"{name}\" is broken for {:?} in {:?}: {cause}", crowd.limit(), crowd.span))
    })
}

struct Record<'a> {
    scenario: &'a Scenario,
    world: &'a World,
    crowd: &'a Crowd,
}

impl Record<'_> {
    fn cost(&self, is_meant: impl Fn(&Visit) -> bool) -> u64 {
        self.world.visits.iter().filter(|visit| is_meant(visit)).map(|it| self.crowd.visitors[it.visitor].cost).sum()
    }

    /// The faults that may have met a lease. A clean stop loses nothing.
    fn faults(&self) -> u64 {
        let Range { start, end } = self.crowd.span;
        let faults = self.scenario.faults.iter().filter(|fault| !matches!(fault.kind, FaultKind::Stop(_)));
        faults.filter(|fault| fault.span.start < end + RECOVERY && start < fault.span.end + RECOVERY).count() as u64
    }

    /// Whether Redis has lost something since the crowd came, or with a database has let a lost gateway's charges go.
    fn may_be_forgotten(&self) -> bool {
        let is_booked = self.crowd.tier.is_lasting() && self.scenario.has_database;
        let forgets = |kind: FaultKind| {
            kind.forgets() || is_booked && (matches!(kind, FaultKind::Kill(_)) || kind.is_of_database())
        };
        self.scenario.faults.iter().any(|fault| forgets(fault.kind) && fault.span.end >= self.crowd.span.start)
    }

    /// What faults may have left counted though it was not served: a lease for each, and calls that were not answered.
    fn counted_in_vain(&self) -> u64 {
        let lost_race = |visit: &Visit| {
            self.scenario.settings.sharded && !visit.passed && visit.standing.is_some_and(|it| it.counted > 0)
        };
        self.faults() * self.crowd.limit().capacity / 100
            + self.cost(|it| it.answered.is_none() || it.fell_back || lost_race(it))
    }

    /// How much a bucket drains in this long.
    fn drained(&self, time: Millis) -> u64 {
        let limit = self.crowd.limit();
        if limit.is_bucket() { (time * limit.rate).div_ceil(limit.window.length()) } else { 0 }
    }

    fn has_short_window(&self) -> bool {
        self.crowd.limit().window.length() < LONG_WINDOW
    }
}

fn keeps_limit(record: &Record) -> Checked {
    let limit = record.crowd.limit();
    let has_other_clock = |kind| matches!(kind, FaultKind::Restart { .. } | FaultKind::Failover { .. });
    if record.may_be_forgotten()
        || record.has_short_window() && record.scenario.faults.iter().any(|it| has_other_clock(it.kind))
    {
        return Ok(());
    }
    let per_milli = if limit.is_bucket() { limit.rate as f64 / limit.window.length() as f64 } else { 0. };
    let window = |time: Millis| if limit.is_bucket() { 0 } else { time / limit.window.length() };
    // For each window: what has passed, and the least that had at any earlier time, less what drains until then.
    let (mut windows, mut end) = (BTreeMap::<_, (f64, f64)>::new(), 0);
    for visit in record.world.visits.iter().filter(|visit| visit.passed && !visit.fell_back) {
        end = visit.answered.unwrap().max(end);
        if window(visit.asked) == window(visit.answered.unwrap()) {
            let (sum, least) = windows.entry(window(visit.asked)).or_default();
            *least = least.min(*sum - visit.asked as f64 * per_milli);
            *sum += record.crowd.visitors[visit.visitor].cost as f64;
            let level = *sum - end as f64 * per_milli - *least;
            ensure!(level as u64 <= limit.capacity, "{level} counted at {visit:?}");
        }
    }
    Ok(())
}

fn refuses_only_when_full(record: &Record) -> Checked {
    let is_refused = |visit: &&Visit| !visit.fell_back && visit.standing.is_some_and(|it| it.refusal.is_some());
    // A repeated refusal is for the same cost as the first.
    let first_of_cost = |cost| {
        record
            .world
            .visits
            .iter()
            .filter(is_refused)
            .filter(|it| record.crowd.visitors[it.visitor].cost == cost)
            .min_by_key(|it| it.answered)
    };
    for (cost, visit) in (1..=3).filter_map(|cost| Some((cost, first_of_cost(cost)?))) {
        let served = record.cost(|other| other.passed && Some(other.asked) <= visit.answered);
        let is_full = served + record.counted_in_vain() + cost > record.crowd.limit().capacity;
        ensure!(is_full, "{served} had been served at {visit:?}");
        ensure!(
            record.faults() > 0 || visit.standing.unwrap().refusal == Some(Refusal::Spent),
            "it did not wait: {visit:?}"
        );
    }
    Ok(())
}

fn leases_little(record: &Record) -> Checked {
    let most = (1 + record.faults()) * record.crowd.limit().capacity / 100;
    let greedy = record.world.visits.iter().find(|visit| visit.standing.is_some_and(|it| it.held > most));
    ensure!(greedy.is_none(), "{greedy:?}");
    Ok(())
}

fn counts_what_was_served(record: &Record) -> Checked {
    let (Standing { used, held, .. }, served) = (record.world.crowd_standing, record.cost(|visit| visit.passed));
    let is_killed = record.scenario.faults.iter().any(|fault| matches!(fault.kind, FaultKind::Kill(_)));
    if record.may_be_forgotten() || record.has_short_window() {
        return Ok(());
    }
    let (least, most) = match record.crowd.tier.is_lasting() && !is_killed {
        true => (served, served + record.cost(|it| record.scenario.settings.sharded && !it.passed && it.fell_back)),
        false => (record.cost(|visit| visit.passed && !visit.fell_back), served + record.counted_in_vain()),
    };
    let drained = record.drained(record.scenario.audit - record.crowd.span.start);
    ensure!((least.saturating_sub(drained)..=most).contains(&used), "{used} is counted for {served}");
    ensure!(held == 0 || is_killed, "{held} is still leased");
    Ok(())
}
