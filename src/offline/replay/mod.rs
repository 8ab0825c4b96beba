//! What a set of rules would have done to the requests in some logs.

mod comparison;
mod coverage;
mod figures;
mod order;
mod rebuild;
mod replaying;

use http::HeaderMap;
use indexmap::IndexSet;
use serde::Serialize;

pub use self::comparison::{Changed, Comparison};
use self::comparison::{Differences, Refused};
use self::coverage::Coverage;
pub use self::figures::RuleFigures;
use self::order::{Merge, Reorder};
pub use self::rebuild::Scenario;
use self::rebuild::{Rebuilder, WaitingRequest};
use self::replaying::Replaying;
pub use self::replaying::RequestTotals;
use super::error::check_memory;
use super::format::Parser;
use super::{Log, LogError, Skipped};
use crate::policy::algorithm::Millis;
use crate::policy::rules::{Rule, RuleSet};

/// In lines.
const CHECK_MEMORY_EVERY: u64 = 256;

#[derive(Debug, Default, Serialize)]
pub struct Replay {
    pub requests: u64,
    pub skipped: Skipped,
    #[serde(flatten)]
    pub totals: RequestTotals,
    pub rules: Vec<RuleFigures>,
    /// Set if there are old rules to compare with.
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// The rules that the logs fall short of, but for those that are the same among the old rules.
    #[serde(skip)]
    pub unjudged: IndexSet<String>,
}

/// `max_memory` is in bytes.
pub fn replay(
    logs: Vec<Log>,
    scenario: Scenario,
    old_rules: Option<&RuleSet>,
    max_memory: usize,
) -> Result<Replay, LogError> {
    let (rules, identity) = (scenario.rules, &scenario.settings.identity);
    let all_rules = || rules.rules().iter().chain(old_rules.into_iter().flat_map(RuleSet::rules));
    let account_keys = scenario.settings.accounts.iter().flat_map(|accounts| &accounts.key);
    let mut coverage: Vec<_> = logs.iter().map(|log| Coverage::of(log.path().into())).collect();
    let mut parser = Parser::new(identity, all_rules().flat_map(Rule::fields).chain(account_keys));
    let (mut lines, mut skipped, mut run) = (Merge::new(logs), Skipped::default(), Run::new(scenario, old_rules));

    let mut lines_read = 0_u64;
    while let Some((log, line)) = lines.next_line()? {
        let number = line.number;
        let read = parser.parse(&line).and_then(|request| {
            let kept = run.new.rebuilder.keep(&request, &parser.headers)?;
            coverage[log].note(&request, &parser.headers, &kept);
            Ok((request.time, kept))
        });
        match read {
            Ok((time, request)) => {
                lines.reached(time);
                run.waiting_bytes += request.bytes();
                run.waiting.push((time, log, number), request);
            }
            Err(reason) => skipped.note(log, number, reason),
        }
        run.replay_before(lines.settled());
        lines_read += 1;
        if lines_read.is_multiple_of(CHECK_MEMORY_EVERY) {
            check_memory(run.bytes(), max_memory)?;
        }
    }
    run.replay_before(Millis::MAX);

    let shortfalls = all_rules().flat_map(|rule| coverage::warnings(&coverage, rule, identity));
    let warnings = IndexSet::<_>::from_iter(shortfalls.chain(run.waiting.warning())).into_iter().collect();
    let is_unchanged = |rule: &Rule| {
        [Some(rules), old_rules]
            .iter()
            .all(|set| set.and_then(|it| it.find(&rule.name)).is_some_and(|it| it.1.says_the_same_as(rule)))
    };
    let unjudged =
        all_rules().filter(|rule| !coverage::warnings(&coverage, rule, identity).is_empty() && !is_unchanged(rule));
    let unjudged = unjudged.map(|rule| rule.name.to_string()).collect();
    let ((totals, rules), comparison) = (run.new.replaying.conclude(), run.old.map(|(_, it)| it.conclude()));
    Ok(Replay { requests: run.requests, skipped, totals, rules, comparison, warnings, unjudged })
}

struct Run<'a> {
    new: Judge<'a>,
    old: Option<(Judge<'a>, Differences)>,
    waiting: Reorder<WaitingRequest>,
    waiting_bytes: usize,
    requests: u64,
    /// Room to work in.
    headers: HeaderMap,
}

/// One set of rules, with counters of its own.
struct Judge<'a> {
    rebuilder: Rebuilder<'a>,
    replaying: Replaying,
}

impl<'a> Run<'a> {
    fn new(scenario: Scenario<'a>, old_rules: Option<&'a RuleSet>) -> Self {
        let judge = |rules| Judge {
            rebuilder: Rebuilder::new(Scenario { rules, ..scenario }),
            replaying: Replaying::new(rules),
        };
        Self {
            new: judge(scenario.rules),
            old: old_rules.map(|rules| (judge(rules), Differences::default())),
            waiting: Reorder::default(),
            waiting_bytes: 0,
            requests: 0,
            headers: HeaderMap::new(),
        }
    }

    fn replay_before(&mut self, end: Millis) {
        let is_compared = self.old.is_some();
        while let Some((time, request)) = self.waiting.pop_before(end) {
            let mut judge = |Judge { rebuilder, replaying }: &Judge| {
                rebuilder.with_passage(&request, &mut self.headers, |passage| {
                    replaying.replay(passage, time);
                    is_compared.then(|| Refused::of(passage))?
                })?
            };
            let new = judge(&self.new);
            if let Some((old, differences)) = &mut self.old {
                differences.note(judge(old), new);
            }
            (self.waiting_bytes, self.requests) = (self.waiting_bytes - request.bytes(), self.requests + 1);
        }
    }

    /// An estimate of the memory in use.
    fn bytes(&self) -> usize {
        let of_old = self.old.as_ref().map_or(0, |(old, differences)| old.replaying.bytes() + differences.bytes);
        self.new.replaying.bytes() + of_old + self.waiting_bytes
    }
}
