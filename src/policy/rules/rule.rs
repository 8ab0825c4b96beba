//! One checked rule.

use std::iter;
use std::sync::Arc;

use super::{Billing, Condition, Cost, IfMissing, InvalidKeyValues, Key, KeyFault, Quote, ShownKey};
use crate::policy::pricing::{Unit, Unpriced};
use crate::policy::request::{Facts, Field, Identity, Reading};
use crate::policy::{Charge, ClientId, Tier};

#[derive(Debug)]
pub struct Rule {
    pub name: Box<str>,
    /// The file that defines it, or `--limit`.
    pub file: Arc<str>,
    pub line: Option<usize>,
    pub matching: Condition,
    pub unless: Option<Condition>,
    pub effect: Effect,
    pub shadow: bool,
    /// Replaces `detail` in the refusal.
    pub message: Option<Box<str>>,
    /// What an Envoy caller is told that the limit is called. Several rules may share one.
    pub label: Option<Box<str>>,
    /// The names or labels of rules that are left out of a call that this rule applies to.
    pub replaces: Vec<Box<str>>,
    /// It refuses a call only if all of the call's other rules with this flag do too.
    pub quota_mode: bool,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "most rules are limits, and a box would cost each request a cache miss")]
pub enum Effect {
    Limit(Limiting),
    Exempt,
    Block,
}

#[derive(Debug)]
pub struct Limiting {
    pub key: Key,
    pub tier: Arc<Tier>,
    pub cost: Cost,
    pub overrides: Vec<Override>,
    pub billing: Billing,
}

#[derive(Debug)]
pub struct Override {
    pub when: Condition,
    pub limit: Option<OwnLimit>,
    pub cost: Option<Cost>,
}

#[derive(Debug)]
pub enum OwnLimit {
    Tier(Arc<Tier>),
    Unlimited,
}

impl Rule {
    pub const FLAG: &str = "--limit";

    /// A rule for every request, with nothing optional set.
    pub fn new(name: &str, file: Arc<str>, effect: Effect) -> Self {
        Self {
            name: name.into(),
            file,
            line: None,
            matching: Condition::always(),
            unless: None,
            effect,
            shadow: false,
            message: None,
            label: None,
            replaces: Vec::new(),
            quota_mode: false,
        }
    }

    pub fn applies(&self, reading: Reading) -> bool {
        self.matching.holds(reading) && !self.unless.as_ref().is_some_and(|unless| unless.holds(reading))
    }

    /// Such a rule applies to descriptors, and never to an HTTP request.
    pub fn is_for_descriptors(&self) -> bool {
        self.matching.fields().any(|field| *field == Field::Domain)
    }

    pub fn limiting(&self) -> Option<&Limiting> {
        if let Effect::Limit(limiting) = &self.effect { Some(limiting) } else { None }
    }

    pub fn is_exemption(&self) -> bool {
        matches!(self.effect, Effect::Exempt)
    }

    pub fn is_from_flag(&self) -> bool {
        &*self.file == Self::FLAG
    }

    /// `FILE:LINE`, or `--limit`.
    pub fn location(&self) -> String {
        self.line.map_or_else(|| self.file.to_string(), |line| format!("{}:{line}", self.file))
    }

    pub fn unit(&self) -> Unit {
        self.limiting().map(|limiting| limiting.tier.terms.unit).unwrap_or_default()
    }

    pub fn renamed_from(&self) -> Option<&str> {
        self.limiting()?.tier.renamed_from()
    }

    /// The name under which its counters and credits are stored.
    pub fn stored_as(&self) -> &str {
        self.renamed_from().unwrap_or(&self.name)
    }

    /// The rule's own tier, then those of its overrides. None for a rule that blocks or exempts.
    pub fn tiers(&self) -> impl Iterator<Item = &Arc<Tier>> {
        self.limiting()
            .into_iter()
            .flat_map(|limiting| iter::once(&limiting.tier).chain(limiting.overrides.iter().filter_map(Override::tier)))
    }

    /// The tier of the override with this index, or the rule's own. `None` if there is no such, or it is unlimited.
    pub fn tier(&self, index: Option<usize>) -> Option<&Arc<Tier>> {
        let limiting = self.limiting()?;
        let Some(index) = index else { return Some(&limiting.tier) };
        let chosen = limiting.overrides.get(index)?;
        if chosen.limit.is_some() { chosen.tier() } else { Some(&limiting.tier) }
    }

    /// Its `match`, its `unless` and each override's `when`.
    pub fn conditions(&self) -> impl Iterator<Item = &Condition> {
        let whens = self.limiting().into_iter().flat_map(|limiting| &limiting.overrides).map(|it| &it.when);
        iter::once(&self.matching).chain(&self.unless).chain(whens)
    }

    /// Every field that the rule reads, some more than once.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.conditions()
            .flat_map(Condition::fields)
            .chain(self.limiting().into_iter().flat_map(|rule| rule.key.fields().chain(rule.billing.fields())))
    }

    pub(super) fn reads_body(&self) -> bool {
        !self.is_for_descriptors() && (self.fields().any(Field::is_in_body) || self.token_costs().any(|it| it))
    }

    /// For each of its costs, whether it is in tokens.
    pub(super) fn token_costs(&self) -> impl Iterator<Item = bool> {
        self.limiting().into_iter().flat_map(Limiting::costs).map(|cost| cost.tokens.is_some())
    }

    /// The client whose key fields have these values, in the rule's order.
    pub fn client_id(&self, values: &[&str], identity: &Identity) -> Result<ClientId, InvalidKeyValues> {
        self.limiting().ok_or(InvalidKeyValues::NoCounter)?.key.client_named(values, identity)
    }

    /// The request's key under this rule, with secrets redacted.
    pub fn shown_key(&self, reading: Reading) -> Option<ShownKey> {
        self.limiting()?.key.shown(reading, &self.matching)
    }
}

/// What a request owes a limit whose conditions hold.
pub(super) enum Due<'r> {
    Charge(Charge),
    /// Nothing, since its tier is unlimited. Usage records still want the cost.
    Unlimited(Option<Quote>),
    Free,
    Unpriced(Unpriced),
    /// Nothing, for lack of this field.
    Skipped(&'r Field),
    Refused(KeyFault<'r>),
}

impl Limiting {
    /// One tier, at a cost of 1.
    pub fn new(key: Key, tier: Tier) -> Self {
        Self { key, tier: tier.into(), cost: Cost::default(), overrides: Vec::new(), billing: Billing::default() }
    }

    /// `rule` is the rule's index in its set, and `matching` its `match`.
    pub(super) fn due(&self, rule: usize, matching: &Condition, reading: Reading) -> Due<'_> {
        let tier = self.override_for(reading).map_or(Some(&self.tier), |(_, chosen)| chosen.tier());
        // Before the key, which a free or unpriced call may lack.
        let quote = match self.cost_for(reading).quote(reading.facts) {
            Ok(Some(quote)) => quote,
            Ok(None) => return Due::Free,
            Err(reason) => return Due::Unpriced(reason),
        };
        let Some(tier) = self.billing.tier(tier, &self.tier, reading) else {
            return Due::Unlimited(Some(quote));
        };
        match self.key.client(reading, matching) {
            Ok(client) => {
                let mut charge = quote.charge(rule, tier, client);
                charge.is_account = self.key.names_account(reading.facts);
                self.billing.adjust(&mut charge, reading);
                Due::Charge(charge)
            }
            Err(KeyFault::Missing(field)) if self.key.if_missing == IfMissing::Skip => Due::Skipped(field),
            Err(fault) => Due::Refused(fault),
        }
    }

    /// The first override that holds and sets a limit, with its index.
    pub fn override_for(&self, reading: Reading) -> Option<(usize, &Override)> {
        self.overrides.iter().enumerate().find(|(_, it)| it.limit.is_some() && it.when.holds(reading))
    }

    /// The field of `limit_from`, if the request has a limit in it.
    pub(super) fn limit_source(&self, facts: &Facts) -> Option<&Field> {
        let limit_from = self.billing.limit_from.as_ref()?;
        limit_from.allowance(&self.tier.allowance, facts).map(|_| &limit_from.field)
    }

    /// The rule's own cost, then those of its overrides.
    pub fn costs(&self) -> impl Iterator<Item = &Cost> {
        iter::once(&self.cost).chain(self.overrides.iter().filter_map(|it| it.cost.as_ref()))
    }

    pub fn cost_for(&self, reading: Reading) -> &Cost {
        let mut overrides = self.overrides.iter();
        overrides.find_map(|it| it.cost.as_ref().filter(|_| it.when.holds(reading))).unwrap_or(&self.cost)
    }
}

impl Override {
    pub fn tier(&self) -> Option<&Arc<Tier>> {
        if let Some(OwnLimit::Tier(tier)) = &self.limit { Some(tier) } else { None }
    }
}
