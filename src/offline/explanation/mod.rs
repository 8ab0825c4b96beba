//! What one request would meet, without counting it.

mod text;

use std::error::Error;
use std::ops::Not;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::Instant;

use crate::accounts::{Directory, Purpose};
use crate::config::Settings;
use crate::counters::limiter::{Limiter, OfflineLimiter, Verdict};
use crate::counters::wall_clock;
use crate::fleet::Overrides;
use crate::models::Habits;
use crate::pipeline::{
    CorsGrant, DoorOptions, Environment, Gateway, KnownBody, Passage, Receipt, Stop, detail, inquire,
};
use crate::policy::algorithm::{Millis, seconds};
use crate::policy::request::{AccountFault, Descriptor, Facts, Field, Rejection};
use crate::policy::rules::{Denial, Finding, RuleSet};
use crate::policy::{Charge, Mode};

#[derive(Serialize, JsonSchema)]
pub struct Explanation<'a> {
    method: String,
    host: String,
    /// Its readings, the resolved one first.
    paths: Vec<String>,
    ip: String,
    user: Option<String>,
    /// Left out where accounts are not set up, as is `account_error`.
    #[serde(skip_serializing_if = "Option::is_none")]
    account: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    account_error: Option<String>,
    /// Set in place of the request's fields, which are then empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    descriptor: Option<String>,
    upstream: Option<&'a str>,
    /// Set if the upstream has a capacity.
    #[serde(skip_serializing_if = "Option::is_none")]
    priority: Option<&'static str>,
    /// `limit`, `pass`, `exempt`, `block`, `unauthorized`, `invalid`, `unavailable`, `no_upstream`,
    /// `usage_endpoint` or `preflight`.
    action: &'static str,
    /// Set if the gateway would answer the request itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    /// Whether an operator has banned the client.
    #[serde(skip_serializing_if = "Not::not")]
    banned: bool,
    /// Whether a limit would refuse the request even if the client had used nothing.
    #[serde(skip_serializing_if = "Not::not")]
    exceeds_limit: bool,
    rules: Vec<Finding<'a>>,
    #[serde(skip)]
    pub token_rejection: Option<Rejection>,
    #[serde(skip)]
    pub outcome: Outcome,
}

/// What the client gets.
#[derive(Serialize, JsonSchema)]
pub struct Outcome {
    /// 200 if the request passes.
    status: u16,
    /// The one that refuses it.
    rule: Option<String>,
    /// What a refused client reads.
    detail: Option<String>,
    /// In seconds, if waiting helps.
    retry_after: Option<u64>,
}

/// The pipeline, with nothing counted.
#[derive(Clone, Copy, Default)]
pub struct DryRun<'a> {
    /// Where accounts are looked up, unless the facts have theirs already.
    pub accounts: Option<&'a Directory>,
    /// Whose bans and overrides apply.
    pub gateway: Option<&'a Gateway>,
    /// Whose counters are asked. Absent: counters that nobody has used.
    pub limiter: Option<&'a Limiter>,
}

impl Environment for DryRun<'_> {
    async fn identify(&self, facts: &mut Facts<'_>, _: Option<Instant>) -> Result<(), Stop> {
        if let Some(accounts) = self.accounts {
            accounts.identify(facts, None, Purpose::Trial).await;
        }
        Ok(())
    }

    fn ban(&self, facts: &Facts) -> Option<Millis> {
        self.gateway?.ban(facts)
    }

    fn overrides(&self) -> Option<&Overrides> {
        Some(&self.gateway?.fleet.overrides)
    }

    fn habits(&self) -> Option<&Habits> {
        self.limiter.and(self.gateway).map(|gateway| &gateway.habits)
    }

    async fn judge(&self, verdict: &mut Verdict, _: Option<Instant>) {
        match self.limiter {
            Some(limiter) => limiter.look(verdict).await,
            None => OfflineLimiter::new().judge(verdict, wall_clock()),
        }
    }

    async fn settle(&self, _: &mut Passage<'_>) {}

    fn record(&self, _: &Receipt) {}
}

impl DryRun<'_> {
    /// Fails if the gateway would turn the body down.
    pub async fn request<'a>(
        &self,
        settings: &'a Settings,
        rules: &'a RuleSet,
        facts: Facts<'a>,
        body: &Bytes,
    ) -> Result<Explanation<'a>, String> {
        let options = DoorOptions { routes: !settings.upstreams.is_empty(), ..DoorOptions::PROXY };
        let explain = |passage: &mut Passage| match (Explanation::of(passage, settings, rules), &passage.stop) {
            (Explanation { action: "invalid", .. }, Some(Stop::Body(fault))) => {
                Err(format!("the gateway would answer {} before any rule. {fault}", fault.status().as_u16()))
            }
            (explanation, _) => Ok(explanation),
        };
        inquire(self, &mut Passage::new(settings, rules, facts, options), KnownBody::Whole(body), explain).await
    }

    pub async fn descriptor<'a>(
        &self,
        settings: &'a Settings,
        rules: &'a RuleSet,
        descriptor: &Descriptor<'_>,
    ) -> Explanation<'a> {
        let options = DoorOptions { routes: false, ..DoorOptions::PROXY };
        let mut passage = Passage::new(settings, rules, Facts::of_descriptor(descriptor, &settings.identity), options);
        let explanation =
            inquire(self, &mut passage, KnownBody::Nothing, |passage| Explanation::of(passage, settings, rules)).await;
        let show = |&(key, value): &(&str, &str)| {
            format!(" {key}={}", passage.facts.show(&Field::Descriptor(key.into()), value))
        };
        let asked = format!("{}:{}", descriptor.domain, descriptor.entries.iter().map(show).collect::<String>());
        Explanation {
            descriptor: Some(asked),
            method: String::new(),
            paths: Vec::new(),
            ip: String::new(),
            account: None,
            ..explanation
        }
    }
}

impl<'a> Explanation<'a> {
    fn of(passage: &Passage, settings: &'a Settings, rules: &'a RuleSet) -> Self {
        let facts = &passage.facts;
        let preflight = CorsGrant::to(passage).and_then(|grant| grant.preflight_answer()).filter(|_| !passage.passes());
        let is_forwarded = !passage.asks_for_usage() && !matches!(passage.stop, Some(Stop::UnknownModel));
        let upstream = passage.upstream.filter(|_| is_forwarded).map(|index| &settings.upstreams[index]);
        let status = preflight
            .as_ref()
            .map(|it| it.status())
            .or(passage.stop.as_ref().map(|_| passage.status()))
            .map(|it| it.as_u16());
        let refuser = passage.verdict.refuser().map(|(charge, _)| charge.rule).or_else(|| {
            let unreadable =
                passage.verdict.counted().find(|(it, standing)| standing.refusal.is_some() && !it.tier.terms.shadow);
            passage.verdict.denial.as_ref()?.rules().first().copied().or(unreadable.map(|(charge, _)| charge.rule))
        });
        let is_refused = status.is_some_and(|status| status >= 400);
        Self {
            outcome: Outcome {
                status: status.unwrap_or(200),
                rule: refuser
                    .and_then(|index| rules.rules().get(index))
                    .filter(|_| is_refused)
                    .map(|rule| rule.name.to_string()),
                detail: is_refused.then(|| detail(passage).to_string()),
                retry_after: passage.retry().filter(|_| is_refused).map(seconds),
            },
            method: facts.method().to_string(),
            host: facts.show(&Field::Host, facts.host()),
            paths: facts.readings().map(|reading| facts.show(&Field::Path, reading.path)).collect(),
            ip: facts.show(&Field::Ip, &facts.ip().to_string()),
            user: facts.shown_user().map(String::from),
            account: settings.accounts.as_ref().map(|_| facts.shown_account()),
            account_error: facts.account.as_ref().err().map(AccountFault::to_string),
            descriptor: None,
            upstream: upstream.map(|it| it.name.as_str()),
            priority: upstream.filter(|it| it.has_capacity).map(|it| it.capacity.class_of(facts).0.name()),
            action: if preflight.is_some() { "preflight" } else { action(passage) },
            status,
            banned: matches!(passage.verdict.denial, Some(Denial::Banned { .. })),
            exceeds_limit: matches!(passage.verdict.denial, Some(Denial::Limited)),
            rules: rules.explain(facts),
            token_rejection: facts.token_rejection(),
        }
    }
}

fn action(Passage { stop, verdict, .. }: &Passage) -> &'static str {
    let is_limit = |charge: &Charge| !charge.tier.terms.shadow && charge.mode != Mode::Unlimited;
    match (stop, &verdict.denial) {
        (_, Some(Denial::Limited | Denial::StoreDown)) => "limit",
        (_, Some(denial)) => match denial.status().as_u16() {
            401 => "unauthorized",
            403 | 426 => "block",
            503 => "unavailable",
            _ => "invalid",
        },
        (Some(Stop::Answered(_)), None) => "usage_endpoint",
        (Some(Stop::NoUpstream | Stop::UnknownModel), None) => "no_upstream",
        (Some(_), None) => "invalid",
        (None, None) if !verdict.exempting.is_empty() => "exempt",
        (None, None) if verdict.entries().any(|(charge, _)| is_limit(charge)) => "limit",
        (None, None) => "pass",
    }
}

/// Reads headers as curl's `-H` takes them. The fault quotes none, as they may hold secrets.
pub fn headers_of(lines: &[String]) -> Result<HeaderMap, Box<dyn Error>> {
    let mut headers = HeaderMap::new();
    for line in lines {
        let header = line.split_once(':').and_then(|(name, value)| {
            Some((name.trim().parse::<HeaderName>().ok()?, HeaderValue::from_bytes(value.trim().as_bytes()).ok()?))
        });
        let (name, value) = header.ok_or("a header is written -H 'name: value'")?;
        headers.try_append(name, value)?;
    }
    Ok(headers)
}
