//! What the rules, taken together, ask of one request.

use smallvec::SmallVec;

use super::index::Index;
use super::rule::Due;
use super::{Effect, KeyFault, Rule};
use crate::request::{Facts, Field, Reading};
use crate::store::{Charge, Charges};

/// Places in [`RuleSet::rules`], in ascending order.
pub type RuleIndexes = SmallVec<[usize; 2]>;

#[derive(Debug, Default)]
pub struct RuleSet {
    rules: Vec<Rule>,
    index: Index,
}

#[derive(Debug)]
pub struct Assessment<'r> {
    pub action: Action<'r>,
    /// Shadow rules that would have blocked, exempted, or answered 400 or 401. Shadow limits are among the charges.
    pub shadowed: RuleIndexes,
}

#[derive(Debug)]
pub enum Action<'r> {
    /// Pass if the store grants all of these. There may be none.
    Charge(Charges),
    Exempt(RuleIndexes),
    /// 403.
    Block(RuleIndexes),
    /// 401: the rule says `if_missing: deny`, and the request lacks `field`.
    Unidentified {
        rule: usize,
        field: &'r Field,
    },
    /// 400: `field` keys the rule, and came twice with different values.
    Ambiguous {
        rule: usize,
        field: &'r Field,
    },
}

impl RuleSet {
    /// The rules' names must be unique.
    pub fn new(mut rules: Vec<Rule>) -> Self {
        rules.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Self { index: Index::new(&rules), rules }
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

    /// The request owes what it would under either reading of its path.
    pub fn assess(&self, facts: &Facts) -> Assessment<'_> {
        let mut tally = Tally::default();
        for reading in facts.readings() {
            self.assess_reading(reading, &mut tally);
        }
        tally.conclude()
    }

    /// The key of one of the request's charges, with secrets redacted.
    pub fn shown_key(&self, charge: &Charge, facts: &Facts) -> Option<String> {
        let rule = self.rules.get(charge.rule)?;
        let key = &rule.limiting()?.key;
        let made_it = |&reading: &Reading| key.client(reading, &rule.matching) == Ok(charge.client);
        rule.shown_key(facts.readings().find(made_it)?)
    }

    fn assess_reading<'r>(&'r self, reading: Reading, tally: &mut Tally<'r>) {
        let mut applying = self.index.candidates(reading);
        applying.retain(|index| self.rules[*index].applies(reading));

        let mut exempt = false;
        for &index in &applying {
            let rule = &self.rules[index];
            match rule.effect {
                Effect::Limit(_) => {}
                _ if rule.shadow => tally.shadowed.push(index),
                Effect::Block => tally.blocking.push(index),
                Effect::Exempt => {
                    exempt = true;
                    tally.exempting.push(index);
                }
            }
        }
        if exempt {
            return;
        }
        tally.liable = true;
        for &index in &applying {
            let rule = &self.rules[index];
            let Effect::Limit(limiting) = &rule.effect else { continue };
            match limiting.due(index, &rule.matching, reading) {
                Due::Charge(charge) => tally.charges.push(charge),
                Due::Unlimited(_) | Due::Skipped(_) => {}
                Due::Refused(_) if rule.shadow => tally.shadowed.push(index),
                Due::Refused(KeyFault::Missing(field)) => _ = tally.unidentified.get_or_insert((index, field)),
                Due::Refused(KeyFault::Conflict(field)) => _ = tally.ambiguous.get_or_insert((index, field)),
            }
        }
    }
}

/// What the readings of a request have turned up so far.
#[derive(Default)]
struct Tally<'r> {
    /// Some reading is not exempt.
    liable: bool,
    charges: Charges,
    blocking: RuleIndexes,
    exempting: RuleIndexes,
    shadowed: RuleIndexes,
    unidentified: Option<(usize, &'r Field)>,
    ambiguous: Option<(usize, &'r Field)>,
}

impl<'r> Tally<'r> {
    fn conclude(self) -> Assessment<'r> {
        let action = if !self.blocking.is_empty() {
            Action::Block(distinct(self.blocking))
        } else if !self.liable {
            Action::Exempt(distinct(self.exempting))
        } else if let Some((rule, field)) = self.ambiguous {
            Action::Ambiguous { rule, field }
        } else if let Some((rule, field)) = self.unidentified {
            Action::Unidentified { rule, field }
        } else {
            Action::Charge(one_per_counter(self.charges))
        };
        Assessment { action, shadowed: distinct(self.shadowed) }
    }
}

fn distinct(mut rules: RuleIndexes) -> RuleIndexes {
    rules.sort_unstable();
    rules.dedup();
    rules
}

/// Where both readings charge a counter, it is charged once, at the higher cost and the lower limit.
pub(super) fn one_per_counter(mut charges: Charges) -> Charges {
    let generosity = |charge: &Charge| {
        let allowance = &charge.meter.allowance;
        (allowance.limit().map(|limit| limit.rate), allowance.capacity())
    };
    charges.sort_by_key(|charge| charge.rule);
    charges.dedup_by(|other, kept| {
        let same = other.client == kept.client && other.meter.shares_counter_with(&kept.meter);
        if same && generosity(other) < generosity(kept) {
            kept.meter = other.meter.clone();
        }
        if same && other.cost > kept.cost {
            (kept.cost, kept.cost_header) = (other.cost, other.cost_header.take());
        }
        same
    });
    charges
}
