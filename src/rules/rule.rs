//! One checked rule.

use std::iter;
use std::sync::Arc;

use http::HeaderName;

use super::{Condition, IfMissing, InvalidKeyValues, Key, KeyFault};
use crate::request::{Field, Identity, Reading};
use crate::store::{Charge, ClientId, Meter};

#[derive(Debug)]
pub struct Rule {
    pub name: Box<str>,
    /// The file that defines it, or `--limit`.
    pub file: Arc<str>,
    pub matching: Condition,
    pub unless: Option<Condition>,
    pub effect: Effect,
    pub shadow: bool,
    /// Replaces `detail` in the refusal.
    pub message: Option<Box<str>>,
}

#[derive(Debug)]
pub enum Effect {
    Limit(Limiting),
    Exempt,
    Block,
}

#[derive(Debug)]
pub struct Limiting {
    pub key: Key,
    pub meter: Arc<Meter>,
    pub cost: Cost,
    pub overrides: Vec<Override>,
}

#[derive(Debug)]
pub struct Override {
    pub when: Condition,
    pub tier: Option<Tier>,
    pub cost: Option<Cost>,
}

#[derive(Debug)]
pub enum Tier {
    Metered(Arc<Meter>),
    Unlimited,
}

#[derive(Clone, Debug)]
pub struct Cost {
    pub units: u64,
    /// The response header that gives the real cost; `units` is then the default.
    pub header: Option<Arc<HeaderName>>,
}

impl Default for Cost {
    fn default() -> Self {
        Self { units: 1, header: None }
    }
}

impl Rule {
    pub fn applies(&self, reading: Reading) -> bool {
        self.matching.holds(reading) && !self.unless.as_ref().is_some_and(|unless| unless.holds(reading))
    }

    pub fn limiting(&self) -> Option<&Limiting> {
        if let Effect::Limit(limiting) = &self.effect { Some(limiting) } else { None }
    }

    /// The rule's own meter, then those of its overrides. None for a rule that blocks or exempts.
    pub fn tiers(&self) -> impl Iterator<Item = &Arc<Meter>> {
        self.limiting().into_iter().flat_map(|limiting| {
            iter::once(&limiting.meter).chain(limiting.overrides.iter().filter_map(Override::meter))
        })
    }

    /// The meter of the override with this index, or the rule's own. `None` if there is no such, or it is unlimited.
    pub fn tier(&self, index: Option<usize>) -> Option<&Arc<Meter>> {
        let limiting = self.limiting()?;
        let Some(index) = index else { return Some(&limiting.meter) };
        let chosen = limiting.overrides.get(index)?;
        if chosen.tier.is_some() { chosen.meter() } else { Some(&limiting.meter) }
    }

    /// Every field that the rule reads, some more than once.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        let whens = self.limiting().into_iter().flat_map(|limiting| &limiting.overrides).map(|tier| &tier.when);
        let conditions = iter::once(&self.matching).chain(&self.unless).chain(whens);
        conditions.flat_map(Condition::fields).chain(self.limiting().into_iter().flat_map(|rule| rule.key.fields()))
    }

    /// The client whose key fields have these values, in the rule's order.
    pub fn client_id(&self, values: &[&str], identity: &Identity) -> Result<ClientId, InvalidKeyValues> {
        self.limiting().ok_or(InvalidKeyValues::NoCounter)?.key.client_named(values, identity)
    }

    /// The request's key under this rule, with secrets redacted.
    pub fn shown_key(&self, reading: Reading) -> Option<String> {
        self.limiting()?.key.shown(reading, &self.matching)
    }
}

/// What a request owes a limit whose conditions hold.
pub(super) enum Due<'r> {
    Charge(Charge),
    /// Nothing, by the override with this index.
    Unlimited(usize),
    /// Nothing, for lack of this field.
    Skipped(&'r Field),
    Refused(KeyFault<'r>),
}

impl Limiting {
    /// `rule` is the rule's place in its set, and `matching` its `match`.
    pub(super) fn due(&self, rule: usize, matching: &Condition, reading: Reading) -> Due<'_> {
        let meter = match self.tier_for(reading) {
            Some((index, Tier::Unlimited)) => return Due::Unlimited(index),
            Some((_, Tier::Metered(meter))) => meter,
            None => &self.meter,
        };
        match self.key.client(reading, matching) {
            Ok(client) => {
                let Cost { units, header } = self.cost_for(reading).clone();
                Due::Charge(Charge { rule, meter: Arc::clone(meter), client, cost: units, cost_header: header })
            }
            Err(KeyFault::Missing(field)) if self.key.if_missing == IfMissing::Skip => Due::Skipped(field),
            Err(fault) => Due::Refused(fault),
        }
    }

    /// The first override that holds and sets a limit, with its index.
    fn tier_for(&self, reading: Reading) -> Option<(usize, &Tier)> {
        let mut overrides = self.overrides.iter().enumerate();
        overrides.find_map(|(index, it)| Some((index, it.tier.as_ref().filter(|_| it.when.holds(reading))?)))
    }

    fn cost_for(&self, reading: Reading) -> &Cost {
        let mut overrides = self.overrides.iter();
        overrides.find_map(|it| it.cost.as_ref().filter(|_| it.when.holds(reading))).unwrap_or(&self.cost)
    }
}

impl Override {
    pub(super) fn meter(&self) -> Option<&Arc<Meter>> {
        if let Some(Tier::Metered(meter)) = &self.tier { Some(meter) } else { None }
    }
}
