//! What was decided about a request, and what it finally costs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use http::StatusCode;

use super::holds::KeptHold;
use crate::counters::operation::{CounterUpdate, CounterUpdates, HIGHEST_COST, SHORT_RETRY};
use crate::policy::algorithm::{Limit, Millis};
use crate::policy::pricing::Usage;
use crate::policy::rules::{Assessment, Denial, RuleIndexes};
use crate::policy::{Charge, Charges, Few, Mode, Refusal, Source, Standing, Standings, Tier};

/// What the rules and their counters say of a request.
#[derive(Default)]
pub struct Verdict {
    /// `None` if the request passes.
    pub denial: Option<Denial>,
    /// The rules that exempt the request from all limits.
    pub exempting: RuleIndexes,
    /// Shadow rules that would have acted without a counter.
    pub shadowed: RuleIndexes,
    charges: Charges,
    /// Empty until the counters have been asked.
    standings: Few<Option<Standing>>,
    /// Set while a counter holds something for the request.
    pub(super) hold: Option<KeptHold>,
    held_costs: HeldCosts,
    /// The gateway has failed the request, and has given back what is worth money.
    is_refunded: bool,
    /// The books have been told of what was charged without the store.
    is_confirmed: bool,
}

/// What has become of the costs that wait for the response.
#[derive(Default)]
enum HeldCosts {
    #[default]
    Open,
    /// By position.
    Settled(Vec<(usize, u64)>),
    /// Whoever settles the ticket reports them.
    Ticketed,
}

/// How a request that passed has gone so far. What it holds is settled by this.
#[derive(Clone, Debug, Default)]
pub struct Ending {
    pub response: ResponseStatus,
    /// The costs that were stated: under the rule of that index, or under every rule.
    pub stated: BTreeMap<Option<usize>, u64>,
    /// Set for a model call whose tokens are counted.
    pub usage: Option<Usage>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ResponseStatus {
    /// If the client leaves now, `count_status` spares it nothing.
    #[default]
    Awaited,
    Answered(u16),
    /// The gateway's own error, which costs the client nothing but the tokens that were used all the same.
    GatewayError,
}

impl Ending {
    pub fn of(response: ResponseStatus) -> Self {
        Self { response, ..Self::default() }
    }

    /// `None` if the estimate stands.
    fn units(&self, charge: &Charge) -> Option<u64> {
        let counted = &charge.tier.terms.count_status;
        let in_tokens = || Some(charge.token_pricing()?.units(self.usage.as_ref()?));
        let is_free = match self.response {
            ResponseStatus::Awaited => false,
            ResponseStatus::Answered(status) => !counted.is_empty() && !counted.iter().any(|it| it.contains(&status)),
            ResponseStatus::GatewayError => return Some(in_tokens().unwrap_or(0)),
        };
        if is_free || charge.tier.is_concurrency() {
            return Some(0);
        }
        let stated = self.stated.get(&Some(charge.rule)).or(self.stated.get(&None));
        stated.copied().or_else(in_tokens)
    }

    /// The update that gives a hold back, and charges what it came to.
    pub(super) fn settling(&self, position: usize, charge: &Charge) -> CounterUpdate {
        let hold = CounterUpdate::new(position, charge);
        let (cost, uncut) = self.units(charge).map_or((hold.held, hold.uncut), |units| (units.min(HIGHEST_COST), 0));
        CounterUpdate { cost, uncut, ..hold }
    }

    /// What a request that still runs would pay if its client left now. Before its status is known, only tokens count.
    pub(super) fn cost_so_far(&self, charge: &Charge) -> u64 {
        let is_known =
            self.response != ResponseStatus::Awaited || charge.token_pricing().and(self.usage.as_ref()).is_some();
        if is_known { self.cost(charge) } else { 0 }
    }

    /// Not cut to any capacity.
    pub(super) fn cost(&self, charge: &Charge) -> u64 {
        self.units(charge).unwrap_or(charge.cost)
    }
}

/// The final cost of a request under one rule.
#[derive(Clone, Copy, Debug)]
pub struct Paid<'a> {
    pub charge: &'a Charge,
    /// The whole cost, even where the counter took less.
    pub units: u64,
    /// The part of `units` that credits paid.
    pub credits: u64,
    /// The part of `units` that is overage.
    pub overage: u64,
}

impl<'a> Paid<'a> {
    pub(super) fn new(charge: &'a Charge, units: u64, standing: Option<&Standing>) -> Self {
        let (credits, overage) = standing.map_or((0, 0), Standing::certain_split);
        Self { charge, units, credits, overage }
    }
}

impl Verdict {
    pub(super) fn charges(&self) -> &[Charge] {
        &self.charges
    }

    /// Takes the standings of the charges that reach a counter. Then it must be [concluded](Self::conclude).
    pub(super) fn standings_mut(&mut self) -> &mut Few<Option<Standing>> {
        &mut self.standings
    }

    pub(super) fn conclude(&mut self) {
        for (position, _) in self.charges.iter().enumerate().filter(|(_, charge)| charge.mode == Mode::Unlimited) {
            self.standings.insert(position, None);
        }
        if self.standings.iter().flatten().all(|standing| standing.refusal.is_none())
            && !self.charges.iter().any(|it| it.is_alternative)
        {
            return;
        }
        // The best of the alternatives speaks for them all.
        let hope = |(charge, it): (&Charge, &Option<Standing>)| {
            it.filter(|it| it.refusal.is_some() && !charge.tier.terms.shadow).map(|it| (it.is_final(), it.wait))
        };
        let alternatives =
            self.charges.iter().zip(&self.standings).enumerate().filter(|(_, (charge, _))| charge.is_alternative);
        if let Some((best, _)) = alternatives.min_by_key(|&(_, entry)| hope(entry)) {
            self.charges[best].is_alternative = false;
        }
        if self.refuser().is_some() {
            self.denial = Some(Denial::Limited);
        } else if self.live().any(|(_, standing)| standing.refusal.is_some()) {
            self.denial = Some(Denial::StoreDown);
        }
    }

    /// Call it before the counters are asked.
    pub fn leave_out(&mut self, rule: usize) {
        self.charges.retain(|charge| charge.rule != rule);
    }

    pub fn passes(&self) -> bool {
        self.denial.is_none()
    }

    /// How long a request that passes must wait for its turn in the leaky buckets.
    pub fn delay(&self) -> Millis {
        self.live().filter(|_| self.passes()).map(|(_, standing)| standing.wait).max().unwrap_or(0)
    }

    /// How long a refused client should wait, if waiting can help.
    pub fn retry(&self) -> Option<Millis> {
        match self.denial.as_ref()? {
            Denial::Limited => {
                self.refuser().filter(|(_, standing)| !standing.is_final()).map(|(_, standing)| standing.wait)
            }
            Denial::Banned { retry } => Some(*retry),
            denial => (denial.status() == StatusCode::SERVICE_UNAVAILABLE).then_some(SHORT_RETRY),
        }
    }

    /// The rules that a refusal names to the client.
    pub fn violated(&self) -> RuleIndexes {
        match &self.denial {
            Some(Denial::Limited) => {
                let mut rules: RuleIndexes = self.refusals().map(|(charge, _)| charge.rule).collect();
                rules.dedup();
                rules
            }
            Some(Denial::Ambiguous { .. }) | None => RuleIndexes::new(),
            Some(denial) => denial.rules().into(),
        }
    }

    /// Every charge, those of shadow rules too, with its standing if its counter was consulted.
    pub fn entries(&self) -> impl Iterator<Item = (&Charge, Option<&Standing>)> {
        let consulted =
            self.standings.iter().map(|it| it.as_ref().filter(|standing| standing.source != Source::Skipped));
        self.charges.iter().zip(consulted)
    }

    /// The charges whose counters were consulted.
    pub fn counted(&self) -> impl Iterator<Item = (&Charge, &Standing)> {
        self.entries().filter_map(|(charge, standing)| Some((charge, standing?)))
    }

    /// The live rules with a `limit` that were counted.
    pub fn limits(&self) -> impl Iterator<Item = (&Charge, &Limit, &Standing)> {
        let counted = self.live().filter(|(_, standing)| standing.refusal != Some(Refusal::Unavailable));
        counted.filter_map(|(charge, standing)| Some((charge, charge.tier.allowance.limit()?, standing)))
    }

    /// The limit that matters most to the client: the longest retry, or else the least remaining.
    pub fn headline(&self) -> Option<(&Charge, &Standing)> {
        let urgency = |&(charge, standing): &(&Charge, &Standing)| match standing.refusal {
            Some(_) => (Reverse(standing.wait), 0, charge.rule),
            None => (Reverse(0), standing.remaining(), charge.rule),
        };
        self.limits().map(|(charge, _, standing)| (charge, standing)).min_by_key(urgency)
    }

    /// Of the live rules that refused, the one with the longest retry. A cost that can never pass comes first.
    pub fn refuser(&self) -> Option<(&Charge, &Standing)> {
        self.refusals().min_by_key(|(charge, it)| {
            (it.refusal != Some(Refusal::TooLarge), !it.is_final(), Reverse(it.wait), charge.rule)
        })
    }

    /// What the request pays, with estimates for what is not settled yet. A refused one pays only its forced charges.
    pub fn paid(&self) -> impl Iterator<Item = Paid<'_>> {
        self.entries().enumerate().filter_map(|(position, (charge, standing))| {
            let is_due =
                (self.passes() || charge.mode == Mode::Forced) && !charge.is_look() && charge.mode != Mode::Refund;
            let units = match &self.held_costs {
                _ if !is_due || charge.tier.is_concurrency() => return None,
                HeldCosts::Settled(costs) if charge.is_hold() => {
                    costs[costs.binary_search_by_key(&position, |it| it.0).ok()?].1
                }
                HeldCosts::Ticketed if charge.is_hold() => return None,
                _ if self.is_refunded && (charge.tier.is_lasting() || charge.mode == Mode::Unlimited) => 0,
                _ => charge.cost,
            };
            Some(Paid::new(charge, units, standing.filter(|_| charge.is_hold() || !self.is_refunded)))
        })
    }

    /// The charges that wait for the response, with their positions.
    pub fn held(&self) -> impl Iterator<Item = (usize, &Charge)> {
        self.charges.iter().enumerate().filter(|(_, charge)| self.passes() && charge.is_hold())
    }

    /// The updates that would settle all that counters hold for the request.
    pub(super) fn settling(&self, ending: &Ending) -> CounterUpdates {
        let is_open = |charge: &Charge| matches!(self.held_costs, HeldCosts::Open) || charge.tier.is_concurrency();
        let open = self.held().filter(|&(position, charge)| self.is_granted(position) && is_open(charge));
        open.map(|(position, charge)| ending.settling(position, charge)).collect()
    }

    /// Fixes what the held costs come to. Only the first call counts.
    pub(super) fn fix_costs(&mut self, ending: &Ending) {
        if matches!(self.held_costs, HeldCosts::Open) {
            self.held_costs = HeldCosts::Settled(self.held().map(|(at, charge)| (at, ending.cost(charge))).collect());
        }
    }

    /// The updates that undo what was charged at once, `elapsed` ago: all credits, and the counters that are `wanted`.
    pub(super) fn refunding(&self, elapsed: Millis, is_wanted: impl Fn(&Tier) -> bool) -> CounterUpdates {
        let refund = |(position, (charge, standing)): (usize, (&Charge, Option<&Standing>))| {
            let standing = standing.filter(|_| !charge.is_hold())?;
            // A window that has ended since has forgotten the charge.
            CounterUpdate::new(position, charge).undoing(standing, is_wanted(&charge.tier) && elapsed < standing.reset)
        };
        self.entries().enumerate().filter_map(refund).collect()
    }

    /// What was charged at once without the store, and stands. Only the first call finds any.
    pub(super) fn take_unconfirmed(&mut self) -> impl Iterator<Item = (CounterUpdate, Standing)> {
        let (is_first, stands) = (!std::mem::replace(&mut self.is_confirmed, true), self.passes() && !self.is_refunded);
        self.charges.iter().zip(&self.standings).filter_map(move |(charge, standing)| {
            let standing = standing.filter(|it| is_first && it.source.is_local() && !charge.is_hold())?;
            let update = CounterUpdate::from(charge);
            (update.mode != Mode::Refund && update.is_charged(&standing, stands)).then_some((update, standing))
        })
    }

    /// Tells whether the request had passed, and was not refunded before.
    pub(super) fn begin_refund(&mut self) -> bool {
        self.passes() && !std::mem::replace(&mut self.is_refunded, true)
    }

    /// Takes in what the counters said to the updates that settled them.
    pub(super) fn note_settled(&mut self, updates: &[CounterUpdate], standings: Standings) {
        for (update, settled) in updates.iter().zip(standings) {
            let settled = settled.filter(|settled| settled.refusal != Some(Refusal::Unavailable));
            if let Some((standing, settled)) = self.standings[update.position as usize].as_mut().zip(settled) {
                *standing = Standing { refusal: None, wait: standing.wait, ..settled };
            }
        }
    }

    /// Gives up the held charges, for a ticket to carry.
    pub(super) fn hand_over(&mut self) -> Vec<(usize, Charge)> {
        self.held_costs = HeldCosts::Ticketed;
        let copy = |(position, charge): (usize, &Charge)| {
            let mut charge = charge.clone();
            if !self.is_granted(position) {
                charge.mode = Mode::Unlimited;
            }
            (position, charge)
        };
        self.held().map(copy).collect()
    }

    /// Whether a counter took the charge. A shadow rule may have refused it, or no counter was asked.
    fn is_granted(&self, position: usize) -> bool {
        self.granted(position).is_some()
    }

    pub(super) fn granted(&self, position: usize) -> Option<Standing> {
        self.standings[position].filter(|standing| standing.refusal.is_none())
    }

    fn live(&self) -> impl Iterator<Item = (&Charge, &Standing)> {
        self.counted().filter(|(charge, _)| !charge.tier.terms.shadow && !charge.is_alternative)
    }

    fn refusals(&self) -> impl Iterator<Item = (&Charge, &Standing)> {
        self.live().filter(|(_, standing)| standing.refusal.is_some_and(|why| why != Refusal::Unavailable))
    }
}

/// One that has yet to be judged.
impl From<Assessment> for Verdict {
    fn from(Assessment { denial, charges, exempting, shadowed, .. }: Assessment) -> Self {
        Self { denial, exempting, shadowed, charges, ..Self::default() }
    }
}

/// One update for each charge that reaches a counter.
pub(super) fn counted(charges: &[Charge]) -> impl Iterator<Item = CounterUpdate> {
    let counted = charges.iter().enumerate().filter(|(_, charge)| charge.mode != Mode::Unlimited);
    counted.map(|(position, charge)| CounterUpdate::new(position, charge))
}
