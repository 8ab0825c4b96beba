//! What a request came to. The log, the metrics, the usage records, the top lists and the webhooks read this.

use tokio::time::Instant;

use super::passage::{Forwarded, Passage, Stop};
use super::running::Running;
use crate::counters::limiter::Verdict;
use crate::policy::pricing::{Bill, Usage};
use crate::policy::request::Facts;
use crate::policy::rules::{Denial, RuleSet};
use crate::policy::{Charge, Refusal, Standing};
use crate::telemetry::{Decision, Queued, RuleDecision, Scheme, SpanContext};
use crate::usage::Label;

/// Made once for each request, when it has ended and its cost is settled, however it ended.
pub struct Receipt<'a, 'f> {
    pub rules: &'a RuleSet,
    pub facts: &'a Facts<'f>,
    pub decision: Decision,
    /// `None` if the request was stopped before it could be decided.
    pub verdict: Option<&'a Verdict>,
    /// `None` if the client left before any answer.
    pub status: Option<u16>,
    /// With the upstream's name and its index in the settings.
    pub forwarded: Option<(&'a str, usize, &'a Forwarded)>,
    pub queued: Option<Queued>,
    /// The upstream that had no room for it.
    pub shed_by: Option<&'a str>,
    /// Set for a model call whose tokens were counted.
    pub usage: Option<&'a Usage>,
    /// What that came to, in millionths of a dollar, if it has a price.
    pub bill: Option<Bill>,
    /// Empty if `running` has them.
    labels: &'a [Label],
    pub(super) running: Option<&'a Running>,
    pub span: Option<&'a SpanContext>,
    pub scheme: Scheme,
    pub arrived: Instant,
    pub decided: Option<Instant>,
    /// When its held costs were settled, if that was before its end.
    pub costs_settled: Option<Instant>,
}

impl<'a, 'f> Receipt<'a, 'f> {
    pub(super) fn of(passage: &'a Passage<'f>) -> Self {
        let verdict = passage.decided.map(|_| &passage.verdict);
        let (running, usage) = (passage.running.as_deref(), passage.ending.usage.as_ref());
        let forwarded =
            || Some((passage.upstream_settings()?.name.as_str(), passage.upstream?, passage.forwarded.as_ref()?));
        Self {
            rules: passage.rules,
            facts: &passage.facts,
            decision: passage.decision(),
            verdict,
            status: (!matches!(passage.stop, Some(Stop::ClientLeft))).then(|| passage.status().as_u16()),
            forwarded: forwarded(),
            queued: passage.queued,
            shed_by: passage
                .upstream_settings()
                .filter(|_| matches!(passage.stop, Some(Stop::Shed { .. })))
                .map(|it| it.name.as_str()),
            usage,
            bill: usage.and_then(|usage| Some(passage.tariff()?.bill(usage))),
            labels: &passage.labels,
            running,
            span: passage.span.as_ref(),
            scheme: passage.scheme,
            arrived: passage.arrived,
            decided: passage.decided,
            costs_settled: passage.costs_settled,
        }
    }

    /// What the usage meters count it under.
    pub fn labels(&self) -> &[Label] {
        self.running.map_or(self.labels, |running| &running.labels)
    }

    /// What each rule made of the request, with the counter's word where one was asked.
    ///
    /// A rule counts as having allowed a request only if the request passed, since only then was it charged.
    pub fn each_rule(&self, mut take: impl FnMut(usize, RuleDecision, Option<(&Charge, &Standing)>)) {
        let Some(verdict) = self.verdict else { return };
        verdict.shadowed.iter().for_each(|&rule| take(rule, RuleDecision::Shadowed, None));
        verdict.exempting.iter().for_each(|&rule| take(rule, RuleDecision::Exempt, None));
        if let Some(denial @ (Denial::Blocked(_) | Denial::Unpriced { .. })) = &verdict.denial {
            denial.rules().iter().for_each(|&rule| take(rule, RuleDecision::Blocked, None));
        }
        for (charge, standing) in verdict.counted() {
            let decision = match (standing.refusal, charge.tier.terms.shadow) {
                (Some(Refusal::Unavailable), _) => continue,
                (Some(_), true) => RuleDecision::Shadowed,
                (Some(_), false) => RuleDecision::Limited,
                (None, _) if !verdict.passes() => continue,
                (None, _) if standing.wait == 0 => RuleDecision::Allowed,
                (None, true) => RuleDecision::Shadowed,
                (None, false) => RuleDecision::Delayed,
            };
            take(charge.rule, decision, Some((charge, standing)));
        }
    }
}
