//! What became of a step's requests, and which rule is behind it if that was not expected.

use crate::config::{ConfigError, Expectation, Fate};
use crate::pipeline::{Passage, detail};
use crate::policy::rules::{Denial, RuleIndexes, RuleSet};
use crate::telemetry::printable;

/// A message names at most so many rules.
const MOST_NAMED: usize = 5;

pub struct Tally<'a> {
    expected: &'a Expectation,
    rules: &'a RuleSet,
    /// How many requests the step sends.
    all: u64,
    /// By [`Fate`].
    counts: [u64; 3],
    /// The rules of `limited_by`, and whether each has refused a request.
    refusers: Vec<(usize, bool)>,
    /// The last request's fate, and the number of the request since which all have had it.
    streak: Option<(Fate, u64)>,
    /// The first request after which the step could no longer pass.
    culprit: Option<String>,
}

impl<'a> Tally<'a> {
    pub fn new(expected: &'a Expectation, all: u64, rules: &'a RuleSet) -> Self {
        let refusers = expected.limited_by.iter().filter_map(|name| Some((rules.find(name)?.0, false))).collect();
        Self { expected, rules, all, counts: [0; 3], refusers, streak: None, culprit: None }
    }

    pub fn note(&mut self, passage: &Passage) {
        let (fate, refusing) = (fate_of(passage), passage.refusing_rules());
        self.counts[fate as usize] += 1;
        self.refusers.iter_mut().for_each(|(rule, has_refused)| *has_refused |= refusing.contains(rule));

        let sent: u64 = self.counts.iter().sum();
        let (_, since) = *self.streak.insert(self.streak.filter(|it| it.0 == fate).unwrap_or((fate, sent)));
        let is_missed = |(&count, expected): (&u64, &Option<u64>)| {
            expected.is_some_and(|expected| !(count..=count + self.all - sent).contains(&expected))
        };
        let is_named = self.refusers.is_empty() || self.refusers.iter().any(|(rule, _)| refusing.contains(rule));
        let has_failed = self.counts.iter().zip(&self.expected.counts).any(is_missed)
            || (fate != Fate::Allowed && !is_named)
            || (sent == self.all && self.refusers.iter().any(|&(_, has_refused)| !has_refused));
        if has_failed && self.culprit.is_none() {
            // Where no number of them was expected, it is the first of these refusals that tells.
            let is_uncounted = fate != Fate::Allowed && is_named && self.expected.counts[fate as usize].is_none();
            let number = if is_uncounted { since } else { sent };
            let request = if self.all == 1 { "the request".to_owned() } else { format!("request {number}") };
            self.culprit = Some(format!("{request} was {}", self.story(passage, fate, &refusing)));
        }
    }

    pub fn conclude(self) -> Result<(), ConfigError> {
        let Some(culprit) = self.culprit else { return Ok(()) };
        let spelt = |counts: [Option<u64>; 3]| {
            let named = counts.into_iter().zip(Fate::ALL);
            Vec::from_iter(named.filter_map(|(count, (name, _))| Some(format!("{} {name}", count?))))
        };
        let (mut expected, got) = (spelt(self.expected.counts), spelt(self.counts.map(|it| (it > 0).then_some(it))));
        expected.extend(self.expected.limited_by.iter().map(|rule| format!("a refusal by {rule}")));
        let problem = format!("expected {}, but got {}", expected.join(" and "), got.join(" and "));
        Err(ConfigError::new(problem, printable(&culprit)))
    }

    fn story(&self, passage: &Passage, fate: Fate, refusing: &RuleIndexes) -> String {
        let (verdict, name) = (&passage.verdict, Fate::ALL[fate as usize].0);
        let mut story = match fate {
            Fate::Allowed if verdict.exempting.is_empty() => name.to_owned(),
            Fate::Allowed => format!("exempted by {}", self.listed(&verdict.exempting)),
            Fate::Blocked if !matches!(verdict.denial, Some(Denial::Blocked(_))) => {
                let by = if refusing.is_empty() { "the gateway".to_owned() } else { self.listed(refusing) };
                format!("{name} with {} by {by}, saying \"{}\"", passage.status().as_u16(), detail(passage))
            }
            Fate::Limited | Fate::Blocked => format!("{name} by {}", self.listed(refusing)),
        };
        // Those that were expected to refuse it, or else those that could have.
        let mut idle = Vec::from_iter(self.refusers.iter().map(|&(rule, _)| rule).filter(|it| !refusing.contains(it)));
        if idle.is_empty() && fate == Fate::Allowed && verdict.exempting.is_empty() {
            idle.extend(verdict.counted().map(|(charge, _)| charge.rule).chain(verdict.shadowed.iter().copied()));
            story += if idle.is_empty() { ", since no rule applies to it" } else { "" };
        }
        let findings = self.rules.explain(&passage.facts);
        for &rule in idle.iter().take(MOST_NAMED) {
            let (finding, counted) = (&findings[rule], verdict.counted().find(|(charge, _)| charge.rule == rule));
            let cause = match (&finding.reason, counted) {
                (Some(reason), _) => format!("does not apply: {reason}"),
                _ if finding.shadow => "is in shadow".to_owned(),
                (None, Some((charge, standing))) => format!("had {} left", charge.unit().show(standing.remaining())),
                (None, None) => "was not asked".to_owned(),
            };
            story += &format!("; {} {cause}", self.listed(&[rule]));
        }
        story
    }

    fn listed(&self, indexes: &[usize]) -> String {
        let rules = indexes.iter().take(MOST_NAMED).map(|&index| &self.rules.rules()[index]);
        Vec::from_iter(rules.map(|rule| format!("rule {} ({})", rule.name, rule.location()))).join(" and ")
    }
}

fn fate_of(passage: &Passage) -> Fate {
    match passage.verdict.denial {
        Some(Denial::Limited) => Fate::Limited,
        None if passage.status().is_success() => Fate::Allowed,
        _ => Fate::Blocked,
    }
}
