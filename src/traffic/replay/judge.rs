//! Passes logged requests through the gateway's own matching and counting.

use super::Replay;
use super::ledger::Ledger;
use crate::algorithm::Millis;
use crate::limiter::{Offline, Ruling};
use crate::request::{Facts, Field, fingerprint};
use crate::rules::{Action, Effect, RuleSet};
use crate::store::{Charge, Charges, ClientId};
use crate::traffic::record::{Format, Record};

pub struct Judge<'a> {
    rules: &'a RuleSet,
    limiter: Offline,
    /// One for each rule.
    ledgers: Vec<Ledger>,
    totals: Replay,
}

/// A request whose fate depends on those before it.
pub struct Owed {
    charges: Charges,
    status: Option<u16>,
}

impl<'a> Judge<'a> {
    pub fn new(rules: &'a RuleSet) -> Self {
        let ledgers = rules.rules().iter().map(Ledger::new).collect();
        Self { rules, limiter: Offline::new(), ledgers, totals: Replay::default() }
    }

    /// Settles at once whatever needs no counter.
    pub fn assess(&mut self, facts: &Facts, record: &Record) -> Option<Owed> {
        self.totals.requests += 1;
        if let Format::Own { invalid: true } = record.format {
            self.totals.invalid += 1;
            return None;
        }
        let assessment = self.rules.assess(facts);
        self.count_by_address(&assessment.shadowed, facts);
        match assessment.action {
            Action::Charge(charges) if charges.is_empty() => self.totals.allowed += 1,
            Action::Charge(charges) => {
                for charge in &charges {
                    self.ledgers[charge.rule].meet(charge.client, || shown_key(self.rules, charge, facts));
                }
                return Some(Owed { charges, status: record.status });
            }
            Action::Exempt(rules) => {
                self.totals.allowed += 1;
                self.count_by_address(&rules, facts);
            }
            Action::Block(rules) => {
                self.totals.blocked += 1;
                self.count_by_address(&rules, facts);
            }
            Action::Unidentified { rule, .. } | Action::Ambiguous { rule, .. } => {
                self.totals.invalid += 1;
                self.count_by_address(&[rule], facts);
            }
        }
        None
    }

    /// Times must not go back.
    pub fn decide(&mut self, Owed { charges, status }: Owed, now: Millis) {
        let verdict = self.limiter.decide(charges, now, status);
        match verdict.ruling() {
            Ruling::Pass { .. } => self.totals.allowed += 1,
            Ruling::Limited { .. } | Ruling::Unavailable => self.totals.limited += 1,
        }
        // A path with two readings may charge one rule twice, and is still one request.
        let entries: smallvec::SmallVec<[_; 3]> = verdict.entries().collect();
        for of_one_rule in entries.chunk_by(|(a, _), (b, _)| a.rule == b.rule) {
            let (ledger, mut any_refused) = (&mut self.ledgers[of_one_rule[0].0.rule], false);
            for (charge, outcome) in of_one_rule {
                let refused = outcome.is_some_and(|outcome| outcome.refusal.is_some());
                ledger.count_client(charge.client, refused, Some((now, charge.cost)));
                any_refused |= refused;
            }
            ledger.count_request(any_refused);
        }
    }

    pub fn conclude(self) -> Replay {
        Replay { rules: self.ledgers.into_iter().map(Ledger::into_figures).collect(), ..self.totals }
    }

    /// Where a rule acts without a key, its clients are told apart by address.
    fn count_by_address(&mut self, rules: &[usize], facts: &Facts) {
        for &index in rules {
            let address = facts.ip_key().as_bytes();
            let client = ClientId::of([("address", address)]);
            let refused = !matches!(self.rules.rules()[index].effect, Effect::Exempt);
            let ledger = &mut self.ledgers[index];
            ledger.meet(client, || facts.identity().redaction.show(&Field::Ip, address).into());
            ledger.count_client(client, refused, None);
            ledger.count_request(refused);
        }
    }
}

/// A secret user was redacted when it was logged. Redacted once more, it could not be found in the log.
fn shown_key(rules: &RuleSet, charge: &Charge, facts: &Facts) -> String {
    let key = rules.shown_key(charge, facts).unwrap_or_default();
    match facts.user().filter(|user| user.starts_with(b"sha256:")) {
        Some(user) => key.replace(&fingerprint(&user), &String::from_utf8_lossy(&user)),
        None => key,
    }
}
