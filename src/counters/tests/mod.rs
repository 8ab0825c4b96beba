//! Both stores on a clock that is handed in. Every step runs on memory and on a real Redis, which must agree.

mod backlog;
mod clock;
mod credits;
mod eviction;
mod format;
mod leases;
mod modes;
mod repeats;
mod sequences;
mod shares;
mod vectors;

use std::sync::Arc;

use super::redis::script::{self, ScriptCall, ScriptClock, ScriptOutput};
use super::*;
use crate::policy::algorithm::{Algorithm, CalendarUnit, DAY, HOUR, Limit, Millis, Window};
use crate::policy::{Allowance, Charge, ClientId, Mode, Standing, Standings, Terms, Tier};
use crate::test_servers::redis_server::RedisServer;

/// A multiple of every round window.
const START: Millis = 1_800_000_000_000;

const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowLog,
    Algorithm::SlidingWindowCounter,
    Algorithm::SlidingWindowRing { slots: 7 },
];

type Request = (Operation, HoldId, CounterUpdates);

struct Twins {
    memory: MemoryStore,
    redis: ::redis::Connection,
    server: RedisServer,
}

impl Twins {
    fn start() -> Self {
        let server = RedisServer::start();
        Self { memory: MemoryStore::new(1_000_000), redis: server.connection().unwrap(), server }
    }

    fn empty(&mut self) {
        self.memory = MemoryStore::new(1_000_000);
        self.server.run("FLUSHALL");
    }

    fn in_redis(&mut self, now: Millis, requests: &[Request]) -> Vec<Standings> {
        let mut call = ScriptCall::new("test:v1:", ScriptClock::Given(now), requests.len());
        for (operation, hold, updates) in requests {
            call.add(*operation, *hold, updates);
        }
        let (command, layout) = call.command(true);
        let reply: Vec<u8> = command.query(&mut self.redis).unwrap();
        let mut reply = ScriptOutput::parse(&reply, layout).unwrap();
        requests.iter().map(|(operation, _, updates)| reply.standings(*operation, updates).unwrap()).collect()
    }

    /// Redis gets the requests as one call, and memory one by one.
    #[track_caller]
    fn batch(&mut self, now: Millis, requests: &[Request]) -> Vec<Standings> {
        let in_redis = self.in_redis(now, requests);
        for (request @ (operation, hold, updates), in_redis) in requests.iter().zip(&in_redis) {
            let in_memory = self.memory.apply(*operation, *hold, updates, Scope::Whole, now);
            assert_eq!(*in_redis, in_memory, "Redis, then memory, at {now}: {request:?}");
        }
        in_redis
    }

    #[track_caller]
    fn apply(&mut self, now: Millis, operation: Operation, update: CounterUpdate) -> Standing {
        self.batch(now, &[(operation, HoldId(7), [update].into_iter().collect())])[0][0].unwrap()
    }

    #[track_caller]
    fn decide(&mut self, now: Millis, tier: &Arc<Tier>, cost: u64) -> Standing {
        self.apply(now, Operation::Decide, update(tier, "client", cost))
    }

    /// The standings of one request.
    #[track_caller]
    fn request(&mut self, now: Millis, operation: Operation, hold: u64, updates: &[CounterUpdate]) -> Vec<Standing> {
        self.batch(now, &[(operation, HoldId(hold), updates.to_vec())]).remove(0).into_iter().flatten().collect()
    }

    #[track_caller]
    fn grant(&mut self, now: Millis, CounterUpdate { tier, client, .. }: &CounterUpdate, grant: &Grant) -> Granted {
        let (_, command) = script::grant("test:v1:", ScriptClock::Given(now), tier, *client, grant);
        let in_redis = script::granted(&command.query(&mut self.redis).unwrap()).unwrap();
        assert_eq!(in_redis, self.memory.grant(tier, *client, grant, now), "Redis, then memory, at {now}: {grant:?}");
        in_redis
    }

    /// How many requests pass at one moment.
    #[track_caller]
    fn passes(&mut self, now: Millis, tier: &Arc<Tier>) -> usize {
        (0..100).take_while(|_| self.decide(now, tier, 1).refusal.is_none()).count()
    }
}

fn limit(algorithm: Algorithm, rate: u64, window: Millis) -> Limit {
    Limit { algorithm, window: Window::Span(window), rate, capacity: rate }
}

fn tier(limit: Limit) -> Arc<Tier> {
    Arc::new(Tier::new("rule", Allowance::Rate(limit), Terms::default()))
}

fn with_holds(limit: Limit) -> Arc<Tier> {
    Arc::new(Tier::new("rule", Allowance::Rate(limit), Terms { response_costs: true, ..Terms::default() }))
}

/// An update whose cost is not cut to the capacity.
fn in_mode(mode: Mode, tier: &Arc<Tier>, cost: u64) -> CounterUpdate {
    CounterUpdate { mode, cost, ..update(tier, "client", 1) }
}

fn hold(tier: &Arc<Tier>, held: u64) -> CounterUpdate {
    CounterUpdate { held, ..in_mode(Mode::Exact, tier, 0) }
}

fn credits(amount: i64) -> Grant {
    Grant { amount, ..Grant::default() }
}

fn update(tier: &Arc<Tier>, client: &str, cost: u64) -> CounterUpdate {
    let client = ClientId::of([("user", client)]);
    CounterUpdate::from(&Charge::new(0, tier.clone(), client, cost))
}
