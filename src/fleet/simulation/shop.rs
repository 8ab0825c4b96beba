//! Customers at work: each sends its orders to a gateway, which serves them with its real [`Limiter`].

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::crowd::Visit;
use super::customers::{Style, by_address};
use super::scenario::Scenario;
use super::world::{Look, Order, Sale, SharedWorld, wait_until};
use crate::counters::limiter::{Ending, Limiter, Paid, ResponseStatus, Settlement, Ticket};
use crate::counters::{Grant, Granted, Store};
use crate::policy::Charges;
use crate::policy::algorithm::HOUR;

const RETRY: Duration = Duration::from_millis(400);

/// `None` if the gateway is not there, goes away, or says to try again.
async fn order(world: &SharedWorld, gateway: usize, order: Order) -> Option<String> {
    let (answer, answered) = oneshot::channel();
    world.lock().doors[gateway].as_ref()?.send((order, answer)).ok()?;
    answered.await.ok()
}

/// Tries `gateways` until one confirms, and often once more.
async fn insist(world: &SharedWorld, gateways: &[usize], make: impl Fn() -> Order) {
    let times = world.lock().rng.usize(1..=2);
    for _ in 0..times {
        loop {
            let gateway = *world.lock().rng.choice(gateways).unwrap();
            if order(world, gateway, make()).await.is_some() {
                break;
            }
            sleep(RETRY).await;
        }
    }
}

/// Ends when all grants are confirmed and all purchases have been made. Then it looks where each customer stands.
pub async fn trade(scenario: &Scenario, world: &SharedWorld) {
    let everywhere = &Vec::from_iter(0..scenario.gateways);
    let grants = scenario.customers.iter().enumerate().flat_map(|(customer, it)| {
        it.grants.iter().enumerate().map(move |(grant, &(at, _))| async move {
            wait_until(world, at).await;
            insist(world, everywhere, || Order::Grant { customer, grant }).await;
        })
    });
    let purchases = scenario.purchases.iter().enumerate().map(async |(index, purchase)| {
        wait_until(world, purchase.at).await;
        let Some(ticket) = order(world, purchase.gateway, Order::Buy(index)).await.filter(|it| !it.is_empty()) else {
            return;
        };
        sleep(Duration::from_millis(purchase.lasts)).await;
        // A gateway whose clock is days off would take the ticket for lapsed.
        let skew = |gateway| scenario.lives.iter().find(|life| life.gateway == gateway).unwrap().clock_skew;
        let agreeing = everywhere.iter().copied().filter(|&it| skew(it).abs_diff(skew(purchase.gateway)) < HOUR);
        insist(world, &Vec::from_iter(agreeing), || Order::Settle(index, ticket.clone())).await;
    });
    let visiting = async {
        for (index, visitor) in scenario.crowd.iter().flat_map(|crowd| &crowd.visitors).enumerate() {
            wait_until(world, visitor.at).await;
            world.lock().doors[visitor.gateway]
                .iter()
                .for_each(|door| _ = door.send((Order::Visit(index), oneshot::channel().0)));
        }
    };
    let resets = scenario.reset.iter().flat_map(|&at| (0..scenario.customers.len()).map(move |it| (at, it)));
    let resets = resets.map(async |(at, customer)| {
        wait_until(world, at).await;
        order(world, 0, Order::Reset(customer)).await.expect("a reset has failed");
    });
    let trading = futures_util::future::join4(join_all(grants), join_all(purchases), visiting, join_all(resets));
    let audit = world.lock().instant(scenario.audit);
    tokio::time::timeout_at(audit, trading).await.expect("a grant or a settle was never confirmed");
    wait_until(world, scenario.audit).await;
    let looks =
        (0..scenario.customers.len()).map(|customer| order(world, customer % scenario.gateways, Order::Look(customer)));
    assert!(join_all(looks).await.iter().all(Option::is_some), "a customer could not be looked up");
    order(world, 0, Order::LookAtCrowd).await.expect("the crowd's counter could not be read");
}

/// Also tells whether the store counted it as a fallback, which it does in the poll that ends the decision.
pub async fn noting_fallback<T>(store: &Store, decision: impl Future<Output = T>) -> (T, bool) {
    let mut decision = pin!(decision);
    poll_fn(|cx| {
        let before = store.fallbacks();
        decision.as_mut().poll(cx).map(|decided| (decided, store.fallbacks() > before))
    })
    .await
}

/// The gateway's side.
pub struct Shop {
    pub scenario: Rc<Scenario>,
    pub world: SharedWorld,
    pub life: usize,
    pub store: Store,
    pub workers: Vec<Limiter>,
}

impl Shop {
    pub async fn serve(&self, order: Order) -> Option<String> {
        let (limiter, customers) = (&self.workers[0], &self.scenario.customers);
        match order {
            Order::Buy(purchase) => return Some(self.sell(purchase).await),
            Order::Settle(purchase, ticket) => {
                let ticket: Ticket = ticket.parse().unwrap();
                match limiter.settle_ticket(&ticket, 200, Some(self.scenario.purchases[purchase].price)).await {
                    Settlement::Settled(paid) => self.record(paid),
                    Settlement::AlreadySettled => {}
                    Settlement::Unconfirmed => return None,
                    Settlement::Lapsed => panic!("a ticket has lapsed"),
                }
            }
            Order::Grant { customer, grant } => {
                let amount = customers[customer].grants[grant].1 as i64;
                let grant = Grant { amount, id: Some(grant.to_string()), ..Grant::default() };
                let granted =
                    limiter.add_credits(&[customers[customer].charge(customer, 1)], &grant, String::new()).await;
                assert_ne!(granted.ok()?, Granted::TooMany);
            }
            Order::Look(customer) => {
                let charge = customers[customer].charge(customer, 1);
                let standing = limiter.standing(charge.clone()).await.ok()?;
                let statement = limiter.statement(&[charge], u64::MAX, 1_000).await.ok()?;
                self.world.lock().looks.insert(customer, Look { standing, statement });
            }
            Order::Reset(customer) => limiter.clear(vec![customers[customer].charge(customer, 1)].into()).await.ok()?,
            Order::Visit(visitor) => self.admit(visitor).await,
            Order::LookAtCrowd => {
                if let Some(crowd) = &self.scenario.crowd {
                    let standing = limiter.standing(crowd.charge(1)).await.ok()?;
                    self.world.lock().crowd_standing = standing;
                }
            }
        }
        Some(String::new())
    }

    async fn admit(&self, visitor: usize) {
        let crowd = self.scenario.crowd.as_ref().unwrap();
        let (limiter, charges) =
            (&self.workers[crowd.visitors[visitor].worker], Charges::from_iter(crowd.charges(visitor)));
        let (asked, number) = {
            let world = self.world.lock();
            (world.now(), world.visits.len())
        };
        let visit = Visit { visitor, asked, answered: None, standing: None, passed: false, fell_back: false };
        self.world.lock().visits.push(visit);
        let (mut verdict, fell_back) = noting_fallback(&self.store, limiter.decide(charges.into(), None)).await;
        limiter.confirm(&mut verdict);
        let (standing, passed) =
            (verdict.entries().next().and_then(|(_, standing)| standing.copied()), verdict.passes());
        let mut world = self.world.lock();
        world.visits[number] = Visit { visitor, asked, answered: Some(world.now()), standing, passed, fell_back };
    }

    /// Takes the steps that the pipeline does. Returns the ticket, if there is one.
    async fn sell(&self, index: usize) -> String {
        let purchase = &self.scenario.purchases[index];
        let (limiter, customer) = (&self.workers[purchase.worker], &self.scenario.customers[purchase.customer]);
        let charge = customer.charge(purchase.customer, purchase.estimate);
        let charges = match customer.style {
            Style::Plain => vec![charge],
            Style::Unlucky if customer.has_overage => vec![charge.held(), by_address(purchase.customer)],
            Style::Unlucky => vec![charge, by_address(purchase.customer)],
            Style::Stream => vec![charge.held()],
            Style::Ticket => {
                let mut charge = charge.held();
                charge.lifetime = Some(60_000);
                vec![charge]
            }
        };
        let sale = {
            let mut world = self.world.lock();
            let sale = Sale {
                purchase: index,
                life: self.life,
                asked: world.now(),
                ended: None,
                standing: None,
                is_served: false,
            };
            world.sales.push(sale);
            world.sales.len() - 1
        };

        let deadline = purchase.deadline.map(|deadline| Instant::now() + Duration::from_millis(deadline));
        let mut verdict = limiter.decide(Charges::from(charges).into(), deadline).await;
        let standing = verdict.entries().next().and_then(|(_, standing)| standing.copied());
        let decided = self.world.lock().now();
        self.world.lock().sales[sale].standing = standing.map(|standing| (decided, standing));
        let (mut ticket, lasts) = (String::new(), Duration::from_millis(purchase.lasts));
        let mut ending =
            Ending { stated: [(None, purchase.price)].into(), ..Ending::of(ResponseStatus::Answered(200)) };
        match customer.style {
            _ if !verdict.passes() => {}
            Style::Ticket => {
                ticket =
                    limiter.issue_ticket(&mut verdict, 60_000, purchase.customer.to_string().as_bytes()).to_string()
            }
            Style::Stream => sleep(lasts).await,
            _ if purchase.fails => {
                sleep(lasts).await;
                ending.response = ResponseStatus::GatewayError;
                limiter.settle(&mut verdict, &ending).await;
                limiter.refund(&mut verdict, lasts).await;
            }
            _ => {}
        }
        limiter.settle(&mut verdict, &ending).await;
        limiter.confirm(&mut verdict);
        self.record(verdict.paid().filter(|_| !purchase.fails).collect());
        let mut world = self.world.lock();
        (world.sales[sale].ended, world.sales[sale].is_served) =
            (Some(world.now()), verdict.passes() && !purchase.fails);
        ticket
    }

    fn record(&self, paid: Vec<Paid>) {
        for Paid { charge, units, credits, overage } in paid {
            charge.note.iter().for_each(|note| self.world.lock().record(note, [units, credits, overage]));
        }
    }
}
