//! The limit that a client has under a rule, apart from any one request.

use std::sync::Arc;

use crate::policy::request::{Facts, Field};
use crate::policy::rules::{Condition, Rule, Test};
use crate::policy::{ClientId, Tier};

pub struct ClientLimit {
    /// `None` is unlimited.
    pub tier: Option<Arc<Tier>>,
    /// The index of the override that fits the client.
    pub override_index: Option<usize>,
    /// False if the limit also depends on fields that were not known.
    pub is_certain: bool,
}

impl Rule {
    /// Whether the rule can apply to some request of this client. Only the fields that are `known` are tested.
    pub fn concerns(&self, facts: &Facts, known: impl Fn(&Field) -> bool) -> bool {
        let holds = |condition: &Condition, test: &Test| test.holds(facts.resolved(), condition.repeats);
        let may_match = |tests: &Vec<Test>| tests.iter().all(|it| !known(&it.field) || holds(&self.matching, it));
        let is_left_out = |unless: &Condition| {
            unless.alternatives.iter().any(|tests| tests.iter().all(|it| known(&it.field) && holds(unless, it)))
        };
        self.matching.alternatives.iter().any(may_match) && !self.unless.as_ref().is_some_and(is_left_out)
    }

    /// Whether the rule applies to every request of this client, as the fields that are `known` tell.
    pub fn always_applies(&self, facts: &Facts, known: impl Fn(&Field) -> bool) -> bool {
        let holds = |test: &Test| known(&test.field) && test.holds(facts.resolved(), self.matching.repeats);
        self.matching.alternatives.iter().any(|tests| tests.iter().all(holds))
            && self.unless.as_ref().is_none_or(|unless| unless.fields().all(&known) && !unless.matches(facts))
    }

    /// `None` for a rule that blocks or exempts.
    pub fn client_limit(&self, facts: &Facts, known: impl Fn(&Field) -> bool) -> Option<ClientLimit> {
        let (limiting, reading) = (self.limiting()?, facts.resolved());
        let tiers = || limiting.overrides.iter().enumerate().filter(|(_, it)| it.limit.is_some());
        let fits = |when: &Condition| {
            let holds = |test: &Test| known(&test.field) && test.holds(reading, when.repeats);
            when.alternatives.iter().any(|tests| tests.iter().all(holds))
        };
        let chosen = tiers().find(|(_, it)| fits(&it.when));
        let passed_over = tiers().take_while(|(index, _)| chosen.is_none_or(|(chosen, _)| *index < chosen));
        let mut deciding = passed_over.flat_map(|(_, it)| it.when.fields()).chain(limiting.billing.limit_fields());
        let tier = chosen.map_or(Some(&limiting.tier), |(_, it)| it.tier());
        Some(ClientLimit {
            tier: limiting.billing.tier(tier, &limiting.tier, reading),
            override_index: chosen.map(|(index, _)| index),
            is_certain: deciding.all(&known),
        })
    }

    /// The counter that a request has under this rule, whether or not the rule's `match` holds for it.
    pub fn client_of(&self, facts: &Facts) -> Option<ClientId> {
        self.limiting()?.key.client(facts.resolved(), &self.matching).ok()
    }
}
