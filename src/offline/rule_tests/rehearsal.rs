//! The environment of one test.

use std::cell::Cell;
use std::sync::Arc;

use futures_util::FutureExt;
use http::request::Parts;
use jiff::Timestamp;
use tokio::time::Instant;

use super::tally::Tally;
use crate::config::{ConfigError, PriceSettings, RuleTest, Settings, Step, TestRequest};
use crate::counters::limiter::{Ending, OfflineLimiter, ResponseStatus, Verdict};
use crate::doors::proxy::hygiene;
use crate::pipeline::{DoorOptions, Environment, KnownBody, Passage, Receipt, inquire};
use crate::policy::algorithm::Millis;
use crate::policy::pricing::{Price, PriceList, Unit};
use crate::policy::request::Facts;
use crate::policy::rules::{Rule, RuleSet};

/// 2029-01-01T00:00:00Z, when a day, a week and a month all begin.
const START: Millis = 1_861_920_000_000;
/// In dollars for a million tokens, where no file gives a price. Were it 0, no test could tell that a budget is gone.
const STAND_IN_PRICE: &str = "10";
pub const MOST_YEARS: u64 = 100;

pub struct Rehearsal<'a> {
    settings: &'a Settings,
    rules: &'a RuleSet,
    limiter: OfflineLimiter,
    now: Cell<Millis>,
    /// The rule of `--limit`, which files know nothing of.
    left_out: Option<usize>,
}

impl<'a> Rehearsal<'a> {
    pub fn new(test: &RuleTest, settings: &'a Settings, rules: &'a RuleSet) -> Self {
        let is_named = |name: &str| test.steps.iter().flat_map(|step| &step.expected.limited_by).any(|it| it == name);
        let is_left_out = |rule: &Rule| rule.is_from_flag() && rules.rules().len() > 1 && !is_named(&rule.name);
        let left_out = rules.rules().iter().position(is_left_out);
        Self { settings, rules, limiter: OfflineLimiter::new(), now: Cell::new(START), left_out }
    }

    pub fn play(&self, step: &Step, is_wanted: &dyn Fn() -> bool) -> Result<(), ConfigError> {
        let (settings, rules, start) = (self.settings, self.rules, self.now.get());
        let mut tally = Tally::new(&step.expected, step.schedule.count, rules);
        if let Some(request) = &step.request {
            let mut head = request.head.clone();
            hygiene::clean_request(&mut head, request.ip, &settings.identity)
                .map_err(|flaw| ConfigError::new(flaw.as_prediction(), flaw))?;
            for time in step.schedule.times().take_while(|_| is_wanted()) {
                self.now.set(start + time);
                let mut passage = Passage::new(settings, rules, facts_of(request, &head, settings), DoorOptions::PROXY);
                // Rules can be tested with a configuration that has no upstream for the request.
                passage.options.routes = passage.has_upstream();
                let answer = |passage: &mut Passage| {
                    tally.note(passage);
                    passage.ending = Ending::of(ResponseStatus::Answered(request.status));
                };
                inquire(self, &mut passage, KnownBody::Whole(&request.body), answer).now_or_never();
            }
        }
        self.now.set(start + step.schedule.duration);
        tally.conclude()
    }
}

pub fn facts_of<'a>(request: &'a TestRequest, head: &'a Parts, settings: &'a Settings) -> Facts<'a> {
    // Rules that are tested without their configuration take the user from where a gateway with tokens would.
    let subject = request.claims.as_ref().and_then(|claims| claims.subject());
    let user = request.user.as_deref().or(subject.filter(|_| settings.identity.user.is_none()));
    let mut facts = Facts::new(&head.method, &head.uri, &head.headers, request.ip, &settings.identity);
    facts.account = Ok(request.account.clone());
    facts.with_user(user).with_claims(request.claims.clone())
}

impl Environment for Rehearsal<'_> {
    fn prices(&self, settings: Option<&PriceSettings>) -> Option<PriceList> {
        let time = Timestamp::from_millisecond(self.now.get() as i64).ok()?;
        let list = settings.map_or_else(|| PriceList::of_table(Arc::default(), Unit::UsdMicro), |it| it.list(time));
        let stand_in = Price::flat(STAND_IN_PRICE).filter(|_| settings.is_none_or(PriceSettings::is_fetched));
        Some(PriceList { stand_in: stand_in.map(Arc::new), ..list })
    }

    async fn judge(&self, verdict: &mut Verdict, _: Option<Instant>) {
        self.left_out.inspect(|&rule| verdict.leave_out(rule));
        self.limiter.judge(verdict, self.now.get());
    }

    async fn settle(&self, passage: &mut Passage<'_>) {
        self.limiter.settle(&mut passage.verdict, &passage.ending, self.now.get());
    }

    fn record(&self, _: &Receipt) {}
}
