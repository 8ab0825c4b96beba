//! Runs several gateways' real store clients, outage logic and bookkeeping against stand-ins for Redis and the database,
//! on a paused clock and an in-process network.
//! One seed decides every request, delay and fault. `docs/simulation.md` describes it.

/// Fails a check with this complaint, unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($complaint:tt)+) => {
        if !$holds {
            return Err(format!($($complaint)+));
        }
    };
}

mod audit;
mod crowd;
mod customers;
mod faithfulness;
mod gateway;
mod keepers;
mod long_faults;
mod network;
mod promises;
mod scenario;
mod shop;
mod stand_in;
mod world;

use std::env;
use std::ops::Range;
use std::panic::catch_unwind;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use futures_util::future::{join_all, join3};
use tokio::runtime;
use tokio::task::{LocalSet, spawn_local};

use self::scenario::Scenario;
use self::world::{SharedWorld, World};

fn play(seed: u64) -> (Rc<Scenario>, SharedWorld) {
    play_out(Scenario::new(seed))
}

/// Returns all that happened.
fn play_out(scenario: Scenario) -> (Rc<Scenario>, SharedWorld) {
    // The store's own jitter and names come from this thread's generator.
    fastrand::seed(scenario.seed);
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let scenario = Rc::new(scenario);
        let world = World::new(&scenario);
        let gateways = (0..scenario.gateways).map(|it| spawn_local(gateway::run(scenario.clone(), it, world.clone())));
        let faults = scenario.faults.iter().map(|fault| world::inflict(&scenario, &world, fault));
        let (gateways, ..) = join3(join_all(gateways), join_all(faults), shop::trade(&scenario, &world)).await;
        gateways.into_iter().for_each(Result::unwrap);
        (scenario, world)
    })
}

/// `PENSTOCK_SEEDS` is one seed, or a range such as `0..100000`.
fn seeds() -> Range<u64> {
    let Ok(text) = env::var("PENSTOCK_SEEDS") else { return 0..300 };
    let number = |text: &str| text.parse::<u64>().expect("PENSTOCK_SEEDS is a seed, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

fn check(seed: u64) -> Result<(), String> {
    let checked = catch_unwind(|| {
        let (scenario, world) = play(seed);
        let world = world.lock();
        promises::check(&scenario, &world)
            .and_then(|()| audit::check(&scenario, &world))
            .and_then(|()| crowd::check(&scenario, &world))
            .map_err(|broken| format!("{broken}\n{scenario}"))
    });
    let checked = checked.unwrap_or_else(|_| Err("it panicked".to_owned()));
    checked.map_err(|cause| format!("seed {seed} fails (`scripts/simulate {seed}` repeats it): {cause}"))
}

#[test]
fn the_promises_hold_on_every_seed() {
    let (threads, has_failed) = (thread::available_parallelism().unwrap().get(), &AtomicBool::new(false));
    let failures: Vec<String> = thread::scope(|scope| {
        let run = |first| {
            let mut seeds = seeds().skip(first).step_by(threads).take_while(|_| !has_failed.load(Relaxed));
            seeds.find_map(|seed| check(seed).err()).inspect(|_| has_failed.store(true, Relaxed))
        };
        let threads: Vec<_> = (0..threads).map(|first| scope.spawn(move || run(first))).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_gateway_that_stops_while_redis_is_frozen_leaves_its_lease_to_the_next() {
    assert_eq!(check(1_261), Ok(()));
}

#[test]
fn a_lease_that_waiting_requests_have_drawn_empty_is_not_renewed_in_a_loop() {
    assert_eq!(check(18_209), Ok(()));
}

#[test]
fn a_seed_plays_the_same_way_each_time() {
    let story = |seed| {
        let world = play(seed).1;
        let world = world.lock();
        format!("{:?} {:?} {:?} {:?}", world.decisions, world.executed, world.sales, world.visits)
    };
    for seed in 0..10 {
        assert!(story(seed) == story(seed), "seed {seed}");
    }
}

/// A simulation in which nothing goes wrong would prove nothing.
#[test]
fn the_seeds_meet_every_kind_of_event() {
    let (mut decisions, mut money, mut visits) = ([0; 5], [0; 5], [0; 3]);
    for seed in 0..60 {
        let (scenario, world) = play(seed);
        let world = world.lock();
        count_decisions(&world, &mut decisions);
        count_payments(&world, &mut money);
        count_visits(&scenario, &world, &mut visits);
    }
    let are_common = |seen: &[usize], least| seen.iter().all(|&count| count >= least);
    assert!(are_common(&decisions, 40), "refused, passed, the same by a share, lost replies: {decisions:?}");
    assert!(are_common(&money, 20), "served without Redis, credits, overage, debts, posts: {money:?}");
    assert!(are_common(&visits, 10), "passed from a lease, passed after a wait, refused: {visits:?}");
}

fn count_decisions(world: &World, seen: &mut [usize; 5]) {
    let ran_in_redis = |hold| world.executed.iter().any(|call| call.hold == hold && call.is_charged);
    for decision in &world.decisions {
        seen[usize::from(decision.fell_back) * 2 + usize::from(decision.passed)] += 1;
        seen[4] += usize::from(decision.fell_back && ran_in_redis(decision.hold));
    }
}

fn count_payments(world: &World, seen: &mut [usize; 5]) {
    let is_local = |sale: &&world::Sale| sale.is_served && sale.standing.is_none_or(|(_, it)| it.source.is_local());
    seen[0] += world.sales.iter().filter(is_local).count();
    for (customer, [_, credits, overage]) in world.records.iter().enumerate() {
        seen[1] += usize::from(*credits > 0);
        seen[2] += usize::from(*overage > 0);
        seen[3] += usize::from(world.looks[&customer].statement.balance.debt > 0);
    }
    seen[4] += world.executed.iter().filter(|call| call.operation == crate::counters::Operation::Post).count();
}

fn count_visits(scenario: &Scenario, world: &World, seen: &mut [usize; 3]) {
    for visit in world.visits.iter().filter(|visit| !visit.fell_back && scenario.latency > 0) {
        let took = visit.answered.map_or(0, |answered| answered - visit.asked);
        seen[0] += usize::from(visit.passed && took == 0);
        seen[1] += usize::from(visit.passed && took > 100);
        seen[2] += usize::from(visit.standing.is_some_and(|standing| standing.refusal.is_some()));
    }
}
