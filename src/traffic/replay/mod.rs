//! What a set of rules would have done to the requests in some logs.
//!
//! Matching needs no clock, so each line is matched as it is read. Only what it owes waits to be put in order.

mod coverage;
mod judge;
mod ledger;
mod order;
mod rebuild;

use serde::Serialize;

use self::coverage::Coverage;
use self::judge::Judge;
pub use self::ledger::RuleFigures;
use self::order::{Merge, Reorder};
use self::rebuild::Rebuilder;
use super::record::Parser;
use super::{Log, LogError, Skipped};
use crate::request::Identity;
use crate::rules::RuleSet;

#[derive(Debug, Default, Serialize)]
pub struct Replay {
    pub requests: u64,
    pub skipped: Skipped,
    /// Exempt requests too.
    pub allowed: u64,
    pub limited: u64,
    pub blocked: u64,
    /// Turned down as faulty, or for lack of a key.
    pub invalid: u64,
    pub rules: Vec<RuleFigures>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

pub fn replay(logs: Vec<Log>, rules: &RuleSet, identity: &Identity) -> Result<Replay, LogError> {
    let (mut lines, mut parser, mut waiting) = (Merge::new(logs), Parser::default(), Reorder::default());
    let (mut rebuilder, mut judge) = (Rebuilder::new(rules, identity), Judge::new(rules));
    let (mut coverage, mut skipped) = (Coverage::default(), Skipped::default());

    while let Some((log, number, line)) = lines.next_line()? {
        let read = parser.parse(line).and_then(|record| {
            let owed = rebuilder.with_facts(&record, |facts| judge.assess(facts, &record))?;
            coverage.note(&record);
            Ok((record.time, owed))
        });
        match read {
            Ok((time, owed)) => {
                lines.reached(time);
                if let Some(owed) = owed {
                    waiting.push((time, log, number), owed);
                }
            }
            Err(flaw) => skipped.note(log, number, flaw),
        }
        while let Some((time, owed)) = waiting.pop_before(lines.settled()) {
            judge.decide(owed, time);
        }
    }
    while let Some((time, owed)) = waiting.pop_before(u64::MAX) {
        judge.decide(owed, time);
    }

    let lacks = rules.rules().iter().filter_map(|rule| coverage.warning(rule, identity));
    Ok(Replay { skipped, warnings: lacks.chain(waiting.warning()).collect(), ..judge.conclude() })
}
