//! What the rules, taken together, ask of one request.

use std::collections::{BTreeSet, HashMap};

use super::denial::{Denial, RuleIndexes};
use super::index::{Candidates, Index};
use super::rule::Due;
use super::{Effect, KeyFault, Quote, Rule, ShownKey, TextSet};
use crate::policy::request::{Facts, Field, Reading};
use crate::policy::{Charge, Charges};

#[derive(Debug, Default)]
pub struct RuleSet {
    rules: Vec<Rule>,
    /// The rules that may depend on a body.
    body_readers: Vec<usize>,
    for_requests: Index,
    for_descriptors: Index,
    domains: TextSet,
    /// The index of each rule that has been renamed, by its first name.
    renamed: HashMap<Box<str>, usize>,
    /// The names whose credits are out of use on purpose.
    pub(super) retired: BTreeSet<String>,
}

/// What the rules ask of a request, before any counter is read.
#[derive(Debug, Default)]
pub struct Assessment {
    /// A denial that needs no counter. There are no charges then.
    pub denial: Option<Denial>,
    pub charges: Charges,
    /// The rules that exempt the request from all limits.
    pub exempting: RuleIndexes,
    /// Shadow rules that would have acted without a counter. Shadow limits are among the charges.
    pub shadowed: RuleIndexes,
    /// The rules under which the request has an unlimited tier, and what it costs there.
    pub unlimited: Vec<(usize, Quote)>,
}

impl From<Denial> for Assessment {
    fn from(denial: Denial) -> Self {
        Self { denial: Some(denial), ..Self::default() }
    }
}

impl From<Charges> for Assessment {
    fn from(charges: Charges) -> Self {
        Self { charges, ..Self::default() }
    }
}

impl RuleSet {
    /// The rules' names must be unique, and so must those that they are stored under.
    pub fn new(mut rules: Vec<Rule>, retired: BTreeSet<String>) -> Self {
        rules.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let index = |descriptors| {
            Index::new(rules.iter().enumerate().filter(|(_, rule)| rule.is_for_descriptors() == descriptors))
        };
        let mut domains = TextSet::default();
        let tests = rules.iter().flat_map(|rule| rule.matching.tests()).filter(|test| test.field == Field::Domain);
        let patterns: foldhash::HashSet<_> =
            tests.flat_map(|test| test.digested.as_ref().unwrap_or(&test.shown)).collect();
        patterns.into_iter().for_each(|pattern| domains.insert(pattern.as_bytes()));
        Self {
            body_readers: (0..rules.len()).filter(|&index| rules[index].reads_body()).collect(),
            for_requests: index(false),
            for_descriptors: index(true),
            domains,
            renamed: rules.iter().zip(0..).filter_map(|(it, index)| Some((it.renamed_from()?.into(), index))).collect(),
            retired,
            rules,
        }
    }

    pub(super) fn body_readers(&self) -> impl Iterator<Item = &Rule> {
        self.body_readers.iter().map(|&index| &self.rules[index])
    }

    /// Sorted by name.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The rule of this name, and its index.
    pub fn find(&self, name: &str) -> Option<(usize, &Rule)> {
        let index = self.rules.binary_search_by(|rule| (*rule.name).cmp(name)).ok()?;
        Some((index, &self.rules[index]))
    }

    /// The rule that keeps its counters and credits under this name, and its index.
    pub fn stored_under(&self, name: &str) -> Option<(usize, &Rule)> {
        let renamed = self.renamed.get(name).map(|&index| (index, &self.rules[index]));
        renamed.or_else(|| self.find(name).filter(|(_, rule)| rule.renamed_from().is_none()))
    }

    pub fn is_retired(&self, name: &str) -> bool {
        self.retired.contains(name)
    }

    pub fn has_lasting_limit(&self) -> bool {
        self.rules.iter().flat_map(Rule::tiers).any(|tier| tier.is_lasting())
    }

    pub fn counts_tokens(&self) -> bool {
        self.rules.iter().flat_map(Rule::token_costs).any(|is_in_tokens| is_in_tokens)
    }

    /// Whether any rule is for descriptors of this domain.
    pub fn knows_domain(&self, domain: &str) -> bool {
        self.domains.contains(domain.as_bytes())
    }

    /// The request owes what it would under any reading of its path.
    pub fn assess(&self, facts: &Facts) -> Assessment {
        let mut findings = Findings::default();
        for reading in facts.readings() {
            self.assess_reading(reading, &mut findings);
        }
        findings.conclude()
    }

    /// The key of one of the request's charges, with secrets redacted.
    pub fn shown_key(&self, charge: &Charge, facts: &Facts) -> Option<String> {
        Some(self.key_of(charge, facts)?.to_string())
    }

    /// The same, in its parts.
    pub fn key_of(&self, charge: &Charge, facts: &Facts) -> Option<ShownKey> {
        let rule = self.rules.get(charge.rule)?;
        let key = &rule.limiting()?.key;
        let made_it = |&reading: &Reading| key.client(reading, &rule.matching) == Ok(charge.client);
        rule.shown_key(facts.readings().find(made_it)?)
    }

    /// The indexes of every rule whose `match` holds, and perhaps of others.
    pub fn candidates(&self, reading: Reading) -> Candidates {
        if reading.facts.descriptor().is_some() { &self.for_descriptors } else { &self.for_requests }
            .candidates(reading)
    }

    fn assess_reading(&self, reading: Reading, findings: &mut Findings) {
        let mut applying = self.candidates(reading);
        applying.retain(|index| self.rules[*index].applies(reading));

        let mut exempt = false;
        for &index in &applying {
            let rule = &self.rules[index];
            match rule.effect {
                Effect::Limit(_) => {}
                _ if rule.shadow => findings.shadowed.push(index),
                Effect::Block => findings.blocking.push(index),
                Effect::Exempt => {
                    exempt = true;
                    findings.exempting.push(index);
                }
            }
        }
        if exempt {
            return;
        }
        findings.liable = true;
        for &index in &applying {
            let rule = &self.rules[index];
            let Effect::Limit(limiting) = &rule.effect else { continue };
            match limiting.due(index, &rule.matching, reading) {
                Due::Charge(charge) => findings.charges.push(charge),
                Due::Unlimited(Some(quote)) => findings.unlimited.push((index, quote)),
                Due::Unlimited(None) | Due::Free | Due::Skipped(_) => {}
                Due::Refused(_) | Due::Unpriced(_) if rule.shadow => findings.shadowed.push(index),
                Due::Unpriced(reason) => {
                    _ = findings.unpriced.get_or_insert(Denial::Unpriced { rule: index, reason: reason.into() })
                }
                Due::Refused(KeyFault::Missing(field)) => {
                    _ = findings
                        .unidentified
                        .get_or_insert(Denial::Unidentified { rule: index, field: field.clone().into() })
                }
                Due::Refused(KeyFault::Conflict(field)) => {
                    _ = findings.ambiguous.get_or_insert(Denial::Ambiguous { rule: index, field: field.clone().into() })
                }
            }
        }
    }
}

/// What the readings of a request have turned up so far.
#[derive(Default)]
struct Findings {
    /// Some reading is not exempt.
    liable: bool,
    charges: Charges,
    blocking: RuleIndexes,
    exempting: RuleIndexes,
    shadowed: RuleIndexes,
    unidentified: Option<Denial>,
    ambiguous: Option<Denial>,
    unpriced: Option<Denial>,
    unlimited: Vec<(usize, Quote)>,
}

impl Findings {
    fn conclude(mut self) -> Assessment {
        self.unlimited.sort_by_key(|&(rule, _)| rule);
        self.unlimited.dedup_by_key(|&mut (rule, _)| rule);
        let mut assessment = if !self.blocking.is_empty() {
            Denial::Blocked(distinct(self.blocking)).into()
        } else if !self.liable {
            Assessment { exempting: distinct(self.exempting), ..Assessment::default() }
        } else if let Some(denial) = self.ambiguous.or(self.unidentified).or(self.unpriced) {
            denial.into()
        } else {
            Assessment { unlimited: self.unlimited, ..one_per_counter(self.charges).into() }
        };
        assessment.shadowed = distinct(self.shadowed);
        assessment
    }
}

fn distinct(mut rules: RuleIndexes) -> RuleIndexes {
    rules.sort_unstable();
    rules.dedup();
    rules
}

/// Where several readings charge a counter, it is charged once, at the higher cost and the lower limit.
pub(super) fn one_per_counter(mut charges: Charges) -> Charges {
    let generosity = |charge: &Charge| {
        let allowance = &charge.tier.allowance;
        (allowance.limit().map(|limit| limit.rate), allowance.capacity())
    };
    charges.sort_by_key(|charge| charge.rule);
    let mut next = 1;
    while let Some((before, [other, ..])) = charges.split_at_mut_checked(next) {
        let mut of_rule = before.iter_mut().rev().take_while(|kept| kept.rule == other.rule);
        let Some(kept) = of_rule.find(|kept| other.client == kept.client && other.tier.shares_counter_with(&kept.tier))
        else {
            next += 1;
            continue;
        };
        if generosity(other) < generosity(kept) {
            kept.tier = other.tier.clone();
        }
        if other.cost > kept.cost {
            (kept.cost, kept.pricing) = (other.cost, other.pricing.take());
        }
        charges.remove(next);
    }
    charges
}
