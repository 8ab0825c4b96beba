//! The reasons for which the gateway answers a request itself, and what it says about each.

use std::fmt;

use http::StatusCode;
use smallvec::SmallVec;

use crate::algorithm::Millis;
use crate::limiter::Verdict;
use crate::proxy::hygiene::Flaw;
use crate::proxy::{Problem, seconds};
use crate::request::Field;
use crate::rules::{Rule, RuleIndexes};
use crate::store::{Allowance, Charge, Refusal};
use crate::telemetry::Decision;
use crate::upstream::Failure;

/// For a 503. Nothing tells how long the trouble will last, and another gateway may well have room now.
const SOON: Millis = 1000;

pub(super) enum Stop<'a> {
    Flawed(Flaw),
    Overloaded,
    NoUpstream,
    Blocked(RuleIndexes),
    Unidentified { rule: usize, field: &'a Field },
    Ambiguous(&'a Field),
    Limited { retry: Millis },
    StoreDown,
    ShuttingDown,
    ClientLeft,
    Upstream(Failure),
}

impl Stop<'_> {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Flawed(flaw) => flaw.status(),
            Self::Ambiguous(_) | Self::ClientLeft => StatusCode::BAD_REQUEST,
            Self::NoUpstream => StatusCode::NOT_FOUND,
            Self::Blocked(_) => StatusCode::FORBIDDEN,
            Self::Unidentified { .. } => StatusCode::UNAUTHORIZED,
            Self::Limited { .. } => StatusCode::TOO_MANY_REQUESTS,
            Self::Overloaded | Self::StoreDown | Self::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
            Self::Upstream(failure) => failure.status(),
        }
    }

    /// None if the request had passed.
    pub fn decision(&self) -> Option<Decision> {
        match self {
            Self::Flawed(_) | Self::NoUpstream | Self::Unidentified { .. } | Self::Ambiguous(_) => {
                Some(Decision::Invalid)
            }
            Self::Blocked(_) => Some(Decision::Blocked),
            Self::Limited { .. } => Some(Decision::Limited),
            Self::Overloaded | Self::StoreDown | Self::ShuttingDown => Some(Decision::Unavailable),
            Self::ClientLeft | Self::Upstream(_) => None,
        }
    }

    /// Hands the problem to `render`, since its text is never put together in a string.
    pub fn explain<T>(&self, rules: &[Rule], verdict: Option<&Verdict>, render: impl FnOnce(Problem) -> T) -> T {
        let refuser = verdict.and_then(Verdict::refuser);
        let violated: RuleIndexes = match self {
            Self::Blocked(blocking) => blocking.clone(),
            Self::Unidentified { rule, .. } => [*rule].into_iter().collect(),
            Self::Limited { .. } => verdict.into_iter().flat_map(refusers).collect(),
            _ => RuleIndexes::new(),
        };
        let message_of = |index: &usize| rules.get(*index)?.message.as_deref();
        let message = match refuser {
            Some((charge, _)) => message_of(&charge.rule),
            // A message is written for those whom the rule refuses, and would hide what this request lacks.
            None if matches!(self, Self::Unidentified { .. }) => None,
            None => violated.iter().find_map(message_of),
        };
        let detail = fmt::from_fn(|f| match (message, refuser) {
            (Some(message), _) => f.write_str(message),
            (None, Some((charge, outcome))) => describe_refusal(f, charge, outcome.refusal, outcome.wait),
            (None, None) => self.describe(f),
        });
        let policies: SmallVec<[&str; 2]> =
            violated.iter().filter_map(|&index| Some(&*rules.get(index)?.name)).collect();
        let retry = match self {
            Self::Limited { retry } => Some(*retry),
            _ => (self.status() == StatusCode::SERVICE_UNAVAILABLE).then_some(SOON),
        };
        render(Problem { status: self.status(), detail: format_args!("{detail}"), policies: &policies, retry })
    }

    fn describe(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unidentified { field, .. } => {
                return write!(f, "The request must say who sent it: {field} is missing.");
            }
            Self::Ambiguous(field) => return write!(f, "The request gives {field} twice, with different values."),
            Self::Flawed(flaw) => return write!(f, "{flaw}"),
            Self::NoUpstream => "No service is set up for this request.",
            Self::Blocked(_) | Self::Limited { .. } => "This request is not allowed.",
            Self::Overloaded | Self::Upstream(Failure::OutOfDescriptors) => {
                "The gateway has too many requests in flight."
            }
            Self::StoreDown => "The request's limit can't be checked right now.",
            Self::ShuttingDown => "The gateway is shutting down before this request's turn.",
            Self::ClientLeft => "The connection was closed before this request's turn.",
            Self::Upstream(Failure::Unreachable(_)) => "The service can't be reached.",
            Self::Upstream(Failure::Closed | Failure::BadResponse(_)) => "The service gave no valid response.",
            Self::Upstream(Failure::ConnectTimeout | Failure::ResponseTimeout) => {
                "The service did not respond in time."
            }
            Self::Upstream(Failure::UploadStalled) => "The request's body made no progress for 60 seconds.",
            Self::Upstream(Failure::UploadBroken) => "The request's body is malformed or incomplete.",
        })
    }
}

/// The live rules that refused, each once.
fn refusers(verdict: &Verdict) -> RuleIndexes {
    let refused = |refusal| !matches!(refusal, None | Some(Refusal::Unavailable));
    let entries = verdict
        .entries()
        .filter(|(charge, outcome)| !charge.meter.terms.shadow && refused(outcome.and_then(|outcome| outcome.refusal)));
    let mut rules: RuleIndexes = entries.map(|(charge, _)| charge.rule).collect();
    rules.dedup();
    rules
}

fn describe_refusal(f: &mut fmt::Formatter<'_>, charge: &Charge, why: Option<Refusal>, retry: Millis) -> fmt::Result {
    let plural = |count: u64| if count == 1 { "" } else { "s" };
    let unit = if charge.cost == 1 && charge.cost_header.is_none() { "request" } else { "unit" };
    match &charge.meter.allowance {
        Allowance::Rate(limit) => {
            write!(f, "The limit of {} {unit}{} per {}", limit.rate, plural(limit.rate), limit.window)
        }
        Allowance::Concurrency(places) => write!(f, "The limit of {places} {unit}{} at a time", plural(*places)),
    }?;
    match (why, charge.cost) {
        (Some(Refusal::Banned), _) => f.write_str(" was exceeded, which led to a ban"),
        (_, 1) => f.write_str(" is used up"),
        (_, cost) => write!(f, " has no room for this request, which costs {cost}"),
    }?;
    let wait = seconds(retry).max(1);
    write!(f, ". Try again in {wait} second{}.", plural(wait))
}
