//! Why each rule does or does not apply to a request.

use std::ops::Not;

use schemars::JsonSchema;
use serde::Serialize;

use super::assess::one_per_counter;
use super::rule::Due;
use super::{Effect, KeyFault, Limiting, Rule, RuleSet, Test};
use crate::policy::pricing::{Unit, Unpriced};
use crate::policy::request::{Facts, Field, Reading};
use crate::policy::{Allowance, Charge, Charges, Tier};

/// A failed test shows this many of its patterns.
const MAX_PATTERNS: usize = 5;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Finding<'r> {
    pub name: &'r str,
    pub applies: bool,
    pub action: &'static str,
    pub shadow: bool,
    /// Why the rule does not apply, or why it refuses the request without counting it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(flatten)]
    pub counter: Option<ChargedCounter>,
    /// The second counter, where other readings of the path charge more than one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub also: Option<ChargedCounter>,
}

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Charge")]
pub struct ChargedCounter {
    pub key: String,
    /// A client's ID, as in the access log.
    pub id: String,
    pub limit: String,
    pub algorithm: Option<&'static str>,
    pub capacity: u64,
    pub cost: u64,
    /// Of `capacity` and `cost`.
    #[serde(skip_serializing_if = "Unit::is_plain")]
    pub unit: Unit,
    /// The index of the override that gave the limit.
    #[serde(rename = "override")]
    pub tier: Option<usize>,
    /// The field that gave the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_from: Option<String>,
    /// The day on which this client's month begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resets_on: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodelay: Option<u64>,
    #[serde(skip_serializing_if = "Not::not")]
    pub overage: bool,
}

impl RuleSet {
    /// One finding for each rule, in the rules' order.
    pub fn explain(&self, facts: &Facts) -> Vec<Finding<'_>> {
        let exempts = |rule: &Rule, reading: Reading| rule.is_exemption() && !rule.shadow && rule.applies(reading);
        let is_liable = |&reading: &Reading| !self.rules().iter().any(|rule| exempts(rule, reading));
        let liable: Vec<_> = facts.readings().filter(is_liable).collect();
        self.rules().iter().enumerate().map(|(index, rule)| self.finding(index, rule, facts, &liable)).collect()
    }

    /// `liable` are the readings under which the request is not exempt.
    fn finding<'r>(&self, index: usize, rule: &'r Rule, facts: &Facts, liable: &[Reading]) -> Finding<'r> {
        let (applies, outcome) = match &rule.effect {
            _ if facts.descriptor().is_some() && !rule.is_for_descriptors() => {
                (false, Err("match names no domain, so the rule is for HTTP requests".to_owned()))
            }
            _ if !facts.readings().any(|reading| rule.applies(reading)) => {
                (false, Err(mismatch(rule, facts.resolved())))
            }
            Effect::Exempt if liable.iter().any(|&reading| !rule.applies(reading)) => {
                (false, Err("the path has two readings, and only one of them is exempt".to_owned()))
            }
            Effect::Exempt | Effect::Block => (true, Ok(Charges::new())),
            Effect::Limit(limiting) => charges(index, rule, limiting, liable),
        };
        let mut counters = outcome.iter().flatten().map(|charge| self.counter(rule, charge, facts));
        let (counter, also) = (counters.next(), counters.next());
        let action = rule.effect.name();
        Finding { name: &rule.name, applies, action, shadow: rule.shadow, reason: outcome.err(), counter, also }
    }

    fn counter(&self, rule: &Rule, charge: &Charge, facts: &Facts) -> ChargedCounter {
        let allowance = &charge.tier.allowance;
        let limit_from = rule.limiting().and_then(|limiting| limiting.limit_source(facts));
        ChargedCounter {
            key: self.shown_key(charge, facts).unwrap_or_default(),
            id: charge.client.to_string(),
            limit: match allowance {
                Allowance::Rate(limit) => format!("{}/{}", charge.unit().show(limit.rate), limit.window),
                Allowance::Concurrency(permits) => format!("{permits} in flight"),
            },
            algorithm: allowance.limit().map(|limit| limit.algorithm.name()),
            capacity: allowance.capacity(),
            cost: charge.cost,
            unit: charge.unit(),
            tier: rule.limiting().filter(|_| limit_from.is_none()).and_then(|it| override_behind(it, charge, facts)),
            limit_from: limit_from.map(Field::to_string),
            resets_on: allowance.limit().and_then(|limit| limit.window.billing_day()),
            nodelay: Some(charge.tier.nodelay()).filter(|&nodelay| nodelay > 1),
            overage: charge.overage,
        }
    }
}

/// The index of the override whose limit the charge has. A billing day changes the window, but never these figures.
fn override_behind(limiting: &Limiting, charge: &Charge, facts: &Facts) -> Option<usize> {
    let figures = |it: &Allowance| (it.capacity(), it.limit().map(|limit| (limit.rate, limit.window.length())));
    let mut chosen = facts.readings().filter_map(|reading| limiting.override_for(reading));
    let has_it = |tier: &Tier| figures(&tier.allowance) == figures(&charge.tier.allowance);
    chosen.find(|(_, it)| it.tier().is_some_and(|tier| has_it(tier))).map(|(index, _)| index)
}

/// Whether a limit whose conditions hold applies, and its charges or the reason for none.
fn charges(index: usize, rule: &Rule, limiting: &Limiting, liable: &[Reading]) -> (bool, Result<Charges, String>) {
    let mut charges = Charges::new();
    let mut excuse = "the request is exempt".to_owned();
    for &reading in liable.iter().filter(|&&reading| rule.applies(reading)) {
        match limiting.due(index, &rule.matching, reading) {
            Due::Charge(charge) => charges.push(charge),
            Due::Unlimited(_) => {
                excuse = match limiting.override_for(reading).filter(|(_, chosen)| chosen.tier().is_none()) {
                    Some((index, _)) => format!("override {index} is unlimited"),
                    None => "limit_from is unlimited".to_owned(),
                };
            }
            Due::Free => excuse = "the request is free".to_owned(),
            Due::Unpriced(reason @ Unpriced::WebSocket) => return (true, Err(format!("426: {reason}"))),
            Due::Unpriced(reason) => return (true, Err(format!("403: {reason}"))),
            Due::Skipped(field) => excuse = format!("{field} is missing, and if_missing is skip"),
            Due::Refused(KeyFault::Missing(field)) => return (true, Err(format!("401: {field} is missing"))),
            Due::Refused(KeyFault::Conflict(field)) => return (true, Err(format!("400: {field} has several values"))),
        }
    }
    if charges.is_empty() { (false, Err(excuse)) } else { (true, Ok(one_per_counter(charges))) }
}

fn mismatch(rule: &Rule, reading: Reading) -> String {
    if !rule.matching.holds(reading) {
        let failures = rule.matching.failures(reading);
        let failures = failures.map(|test| format!("{} is {}, not {}", test.field, found(test, reading), wanted(test)));
        return format!("match: {}", failures.collect::<Vec<_>>().join("; "));
    }
    let tests = rule.unless.as_ref().and_then(|unless| unless.holding(reading)).unwrap_or_default();
    let tests: Vec<_> = tests.iter().map(|test| format!("{} fits {}", test.field, wanted(test))).collect();
    format!("unless: {}", tests.join(" and "))
}

fn found(test: &Test, Reading { facts, .. }: Reading) -> String {
    let show = |value: &[u8]| facts.identity().redaction.show(&test.field, value).into_owned();
    let values: Vec<_> = match &test.field {
        Field::Ip => vec![show(facts.ip().to_string().as_bytes())],
        field => facts.values(field).iter().map(|value| show(value)).collect(),
    };
    if values.is_empty() { "absent".to_owned() } else { values.join(" and ") }
}

fn wanted(test: &Test) -> String {
    match test.shown.split_at_checked(MAX_PATTERNS) {
        Some((first, rest @ [_, ..])) => format!("{} or {} more", first.join(", "), rest.len()),
        _ => test.shown.join(" or "),
    }
}
