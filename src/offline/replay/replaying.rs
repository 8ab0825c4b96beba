//! Takes logged requests through the pipeline on the log's clock, and adds up their receipts.

use std::cell::{Cell, RefCell};

use futures_util::FutureExt;
use serde::Serialize;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::figures::{RuleFigures, RuleTally};
use crate::counters::limiter::{OfflineLimiter, Verdict};
use crate::pipeline::{Environment, KnownBody, Passage, Receipt, inquire};
use crate::policy::algorithm::Millis;
use crate::policy::request::{Facts, Field, fingerprint, is_fingerprint};
use crate::policy::rules::{Denial, RuleSet};
use crate::policy::{Charge, ClientId, Mode};
use crate::telemetry::Decision;

/// How many requests came to what.
#[derive(Debug, Default, Serialize)]
pub struct RequestTotals {
    /// Exempt requests too.
    pub allowed: u64,
    pub limited: u64,
    pub blocked: u64,
    /// Turned down as faulty, or for lack of a key.
    pub invalid: u64,
}

pub struct Replaying {
    limiter: OfflineLimiter,
    now: Cell<Millis>,
    totals: RefCell<RequestTotals>,
    /// One for each rule.
    tallies: RefCell<Vec<RuleTally>>,
}

impl Replaying {
    pub fn new(rules: &RuleSet) -> Self {
        let tallies = RefCell::new(rules.rules().iter().map(RuleTally::new).collect());
        Self { limiter: OfflineLimiter::new(), now: Cell::new(0), totals: RefCell::default(), tallies }
    }

    /// Times must not go back.
    pub fn replay(&self, passage: &mut Passage, now: Millis) {
        self.now.set(now);
        inquire(self, passage, KnownBody::Nothing, |_| ()).now_or_never().expect("nothing here waits");
    }

    /// An estimate of the memory in use.
    pub fn bytes(&self) -> usize {
        self.tallies.borrow().iter().map(RuleTally::bytes).sum()
    }

    pub fn conclude(self) -> (RequestTotals, Vec<RuleFigures>) {
        (self.totals.into_inner(), self.tallies.into_inner().into_iter().map(RuleTally::into_figures).collect())
    }
}

impl Environment for Replaying {
    async fn judge(&self, verdict: &mut Verdict, _: Option<Instant>) {
        self.limiter.judge(verdict, self.now.get());
    }

    async fn settle(&self, passage: &mut Passage<'_>) {
        self.limiter.settle(&mut passage.verdict, &passage.ending, self.now.get());
    }

    fn record(&self, &Receipt { rules, facts, decision, verdict, .. }: &Receipt) {
        let (mut totals, mut tallies) = (self.totals.borrow_mut(), self.tallies.borrow_mut());
        *match decision {
            Decision::Allowed | Decision::Exempt => &mut totals.allowed,
            Decision::Limited | Decision::Unavailable => &mut totals.limited,
            Decision::Blocked => &mut totals.blocked,
            Decision::Invalid => &mut totals.invalid,
        } += 1;
        let Some(verdict) = verdict else { return };

        // Where a rule acts without a key, its clients are told apart by address.
        let denying = verdict.denial.iter().flat_map(Denial::rules);
        for &index in verdict.shadowed.iter().chain(&verdict.exempting).chain(denying) {
            let client = ClientId::of([("address", facts.ip_key().as_bytes())]);
            let refused = !rules.rules()[index].is_exemption();
            tallies[index].meet(client, || facts.show(&Field::Ip, facts.ip_key().as_str()));
            tallies[index].count_client(client, refused, None);
            tallies[index].count_request(refused);
        }

        // A path with two readings may charge one rule twice, and is still one request.
        let entries: SmallVec<[_; 3]> =
            verdict.entries().filter(|(charge, _)| charge.mode != Mode::Unlimited).collect();
        for of_one_rule in entries.chunk_by(|(a, _), (b, _)| a.rule == b.rule) {
            let (tally, mut any_refused) = (&mut tallies[of_one_rule[0].0.rule], false);
            for (charge, standing) in of_one_rule {
                let refused = standing.is_some_and(|standing| standing.refusal.is_some());
                tally.meet(charge.client, || shown_key(rules, charge, facts));
                tally.count_client(charge.client, refused, Some((self.now.get(), charge.cost)));
                any_refused |= refused;
            }
            tally.count_request(any_refused);
        }
    }
}

/// A secret was redacted when it was logged. Redacted once more, it could not be found in the log.
pub fn shown_key(rules: &RuleSet, charge: &Charge, facts: &Facts) -> String {
    let (key, user) = (rules.shown_key(charge, facts).unwrap_or_default(), facts.user());
    let logged = facts.logged().iter().flat_map(|(_, values)| values).map(|value| value.as_bytes());
    let redacted = logged.chain(user.as_deref()).filter(|value| is_fingerprint(value));
    redacted.fold(key, |key, value| key.replace(&fingerprint(value), &String::from_utf8_lossy(value)))
}
