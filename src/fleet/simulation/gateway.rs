//! One gateway process: a real [`Store`] with a [`Session`] for each worker, which it uses as the limiter does,
//! and a [`Shop`] with real limiters.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::keepers::SimulatedKeepers;
use super::network::SimulatedNetwork;
use super::scenario::{Request, Scenario};
use super::shop::{Shop, noting_fallback};
use super::world::{Decision, Origin, SharedWorld, wait_until};
use crate::counters::limiter::Limiter;
use crate::counters::{CounterUpdate, CounterUpdates, Keepers, Session, Store, refused};
use crate::fleet::census::{self, Census};
use crate::fleet::{Link, every};
use crate::policy::Standings;

/// Far more often than the limiter renews, so that renewals race with settlements.
const RENEWAL: u64 = 200;

struct Gateway {
    scenario: Rc<Scenario>,
    world: SharedWorld,
    life: usize,
    store: Store,
    workers: Vec<Session>,
}

/// One process after the other.
pub async fn run(scenario: Rc<Scenario>, gateway: usize, world: SharedWorld) {
    for life in (0..scenario.lives.len()).filter(|&life| scenario.lives[life].gateway == gateway) {
        live(scenario.clone(), life, world.clone()).await;
    }
}

async fn live(scenario: Rc<Scenario>, life: usize, world: SharedWorld) {
    let plan = &scenario.lives[life];
    wait_until(&world, plan.span.start).await;
    let origin = Origin { life, gateway: plan.gateway, connection: 0 };
    let network = SimulatedNetwork { world: world.clone(), origin, timeout: scenario.settings.timeout };
    let keepers = Arc::new(SimulatedKeepers { world: world.clone(), gateway: plan.gateway });
    let keepers = Keepers { folios: scenario.has_database.then(|| keepers.clone() as _), outbox: keepers };
    let store = Store::with(&scenario.settings, Some(Box::new(network)), world.lock().clock(plan.clock_skew), keepers);
    let records = Arc::downgrade(&world);
    store.report_late_usage_to(move |it| {
        records.upgrade().unwrap().lock().record(it.note, [it.units, it.credits, it.overage])
    });
    let workers = (0..scenario.workers).map(|_| Session::new(&store)).collect();
    let gateway = Rc::new(Gateway { scenario: scenario.clone(), world: world.clone(), life, store, workers });

    // Dropping a gateway's own set of tasks ends them all at once, as `kill -9` does.
    let end = world.lock().instant(plan.span.end);
    let tasks = LocalSet::new();
    if plan.stops_cleanly {
        tasks.run_until(gateway.clone().serve()).await;
    } else {
        let _ = timeout_at(end, tasks.run_until(gateway.clone().serve())).await;
    }
    drop(tasks);
    world.lock().doors[plan.gateway] = None;
    let holds_any =
        |request: &&Request| request.updates.iter().any(|it| gateway.store.memory().is_holding(request.hold, it));
    let left = scenario.requests.iter().filter(|request| !plan.is_killed && holds_any(request));
    world.lock().left_in_memory.extend(left.map(|request| request.hold));
}

impl Gateway {
    async fn serve(self: Rc<Self>) {
        self.store.start().await.unwrap();
        let (link, courier) = Link::new(&self.store);
        spawn_local(courier.serve());
        let mut census = Census::new(link, self.store.clone());
        census.update().await;
        spawn_local(every(census::INTERVAL, async move || census.update().await));
        spawn_local(self.clone().take_requests());
        self.keep_shop().await;
        if let Err(loss) = self.store.stop().await {
            self.world.lock().failed_stops.push(loss);
        }
    }

    /// Ends only if the gateway stops cleanly, once it has served all the orders that it had taken.
    async fn keep_shop(&self) {
        let (plan, workers) =
            (&self.scenario.lives[self.life], (0..self.scenario.workers).map(|_| Limiter::new(&self.store)));
        let shop = Rc::new(Shop {
            scenario: self.scenario.clone(),
            world: self.world.clone(),
            life: self.life,
            store: self.store.clone(),
            workers: workers.collect(),
        });
        spawn_local(Limiter::new(&self.store).keep_settling());
        let ((door, mut orders), mut served) = (unbounded_channel(), Vec::new());
        self.world.lock().doors[plan.gateway] = Some(door);
        let closing = self.world.lock().instant(plan.span.end + u64::from(!plan.stops_cleanly));
        while let Ok(Some((order, answer))) = timeout_at(closing, orders.recv()).await {
            let shop = shop.clone();
            served.push(spawn_local(async move { shop.serve(order).await.map(|text| answer.send(text)) }));
        }
        drop(orders);
        join_all(served).await.into_iter().for_each(|outcome| drop(outcome.unwrap()));
    }

    async fn take_requests(self: Rc<Self>) {
        let (gateway, listens_from) = (self.scenario.lives[self.life].gateway, self.world.lock().now());
        for (index, request) in self.scenario.requests.iter().enumerate() {
            if request.gateway == gateway
                && (listens_from..self.scenario.lives[self.life].span.end).contains(&request.at)
            {
                wait_until(&self.world, request.at).await;
                spawn_local(self.clone().handle(index));
            }
        }
    }

    async fn handle(self: Rc<Self>, index: usize) {
        let request = &self.scenario.requests[index];
        let (session, hold) = (&self.workers[request.worker], request.hold);
        let (asked, epoch) = (request.at, self.world.lock().epoch);
        let patience = Duration::from_millis(request.leaves_after.unwrap_or(60_000));
        let Ok((standings, fell_back)) = timeout(patience, self.decide(request)).await else {
            assert!(request.leaves_after.is_some(), "a decision never came");
            let wanted: CounterUpdates = request.updates.iter().filter(|update| update.held > 0).cloned().collect();
            session.settle(hold, &wanted).await;
            return;
        };
        let passed = !refused(&request.updates, &standings);
        let granted =
            request.updates.iter().zip(&standings).filter(|(it, standing)| passed && it.held > 0 && standing.is_some());
        let held: CounterUpdates = granted.map(|(update, _)| update.clone()).collect();
        let number = {
            let mut world = self.world.lock();
            let (life, answered, epochs) = (self.life, world.now(), [epoch, world.epoch]);
            let decision = Decision {
                request: index,
                hold,
                life,
                asked,
                answered,
                ended: None,
                epochs,
                standings,
                passed,
                fell_back,
            };
            world.decisions.push(decision);
            world.decisions.len() - 1
        };
        if held.is_empty() {
            return;
        }
        for _ in 0..request.lasts / RENEWAL {
            sleep(Duration::from_millis(RENEWAL)).await;
            let (gateway, worker, held) = (self.clone(), request.worker, held.clone());
            spawn_local(async move { gateway.workers[worker].renew(hold, &held).await });
        }
        // Lets the last renewal be queued, and often not yet sent.
        tokio::task::yield_now().await;
        sleep(Duration::from_millis(request.lasts % RENEWAL)).await;
        let ended = self.world.lock().now();
        self.world.lock().decisions[number].ended = Some(ended);
        let price = |update: &CounterUpdate| CounterUpdate {
            cost: if update.is_permit() { 0 } else { request.price },
            ..update.clone()
        };
        session.settle(hold, &held.iter().map(price).collect::<CounterUpdates>()).await;
    }

    async fn decide(&self, request: &Request) -> (Standings, bool) {
        let deadline = request.deadline.map(|deadline| Instant::now() + Duration::from_millis(deadline));
        noting_fallback(&self.store, self.workers[request.worker].decide(request.hold, &request.updates, deadline))
            .await
    }
}
