//! Scenarios that seeds seldom make: the database is amiss for long, while customers keep asking.

use fastrand::Rng;

use super::customers::{CUSTOMERS, Customer, Purchase, Style};
use super::scenario::{CALM, Fault, FaultKind, LONG_OUTAGE, MIDNIGHT, SETTLING, Scenario, WARM_UP, lives};
use super::world::World;
use super::{audit, play_out};
use crate::policy::algorithm::Algorithm;

impl Scenario {
    /// The same deployment with nothing else amiss. Its customers ask for one unit after the other, at every gateway,
    /// from before the fault until well after it.
    fn with_one_long_fault(mut self, kind: FaultKind) -> Self {
        let (rng, span) = (&mut Rng::with_seed(self.seed), 2 * WARM_UP..2 * WARM_UP + LONG_OUTAGE);
        self.purchases.clear();
        for customer in &mut self.customers {
            customer.style = Style::Plain;
            customer.grants.truncate(1);
        }
        for (turn, at) in (WARM_UP..span.end + CALM).step_by(200).enumerate() {
            for customer in 0..CUSTOMERS {
                let purchase = Purchase::new(rng, at, &self.customers, customer, turn % self.gateways, 0);
                self.purchases.push(Purchase { estimate: 1, price: 1, deadline: None, ..purchase });
            }
        }
        (self.audit, self.faults) = (span.end + SETTLING, vec![Fault { span, kind }]);
        let lives = (0..self.gateways).flat_map(|gateway| lives(rng, gateway, &self.faults, self.audit)).collect();
        Self { lives, requests: Vec::new(), crowd: None, ..self }
    }

    /// Lets a day end halfway through the long fault, or else resets the customers then.
    fn with_renewal(mut self, is_midnight: bool) -> Self {
        let halfway = self.faults[0].span.start + LONG_OUTAGE / 2 + 100;
        self.lives.iter_mut().for_each(|life| life.clock_skew = 0);
        if is_midnight {
            Self { time_of_start: MIDNIGHT - halfway, ..self }
        } else {
            Self { reset: Some(halfway), ..self }
        }
    }
}

/// Those with Redis and a database, in which one of these is amiss for long.
fn long_faults(kinds: &[FaultKind]) -> impl Iterator<Item = Scenario> {
    let has_both = |scenario: &Scenario| scenario.has_database && scenario.settings.redis.is_some();
    (0..).map(Scenario::new).filter(has_both).zip(kinds).map(|(scenario, &kind)| scenario.with_one_long_fault(kind))
}

pub fn renewals() -> impl Iterator<Item = Scenario> {
    let cut_off = long_faults(&[FaultKind::DatabaseCut(1); 12]);
    cut_off.zip([true, false].repeat(6)).map(|(scenario, is_midnight)| scenario.with_renewal(is_midnight))
}

fn served(scenario: &Scenario, world: &World, customer: usize) -> u64 {
    let purchases = world.sales.iter().filter(|sale| sale.is_served).map(|sale| &scenario.purchases[sale.purchase]);
    purchases.filter(|purchase| purchase.customer == customer).map(|purchase| purchase.price).sum()
}

#[test]
fn a_customer_that_keeps_asking_through_a_long_outage_of_the_database_gets_no_more_than_it_has() {
    let kinds = [FaultKind::DatabaseAway, FaultKind::DatabaseFrozen, FaultKind::DatabaseCut(1), FaultKind::LostCommits];
    for (scenario, world) in long_faults(&kinds.repeat(3)).map(play_out) {
        let world = world.lock();
        assert_eq!(audit::check(&scenario, &world), Ok(()));
        for (number, it) in scenario.customers.iter().enumerate().filter(|(_, it)| !it.has_overage) {
            assert_eq!(served(&scenario, &world, number), it.limit() + it.granted(), "{it:?}\n{scenario}");
        }
    }
}

#[test]
fn a_midnight_or_a_reset_while_a_gateway_lacks_the_database_renews_the_limit_and_nothing_else() {
    let is_daily = |customer: &Customer| {
        !customer.has_overage && customer.tier.lasting_limit().is_some_and(|it| it.algorithm == Algorithm::FixedWindow)
    };
    for (scenario, world) in renewals().map(play_out) {
        for (number, it) in scenario.customers.iter().enumerate().filter(|(_, it)| is_daily(it)) {
            let served = served(&scenario, &world.lock(), number);
            assert_eq!(served, 2 * it.limit() + it.granted(), "reset at {:?}\n{scenario}", scenario.reset);
        }
    }
}
