//! Accounts for a request in the metrics and the access log, however it ends.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use http::request::Parts;
use prometheus::IntGauge;
use tokio::time::Instant;

use super::state::LocalSnapshot;
use super::stop::Stop;
use super::{Gateway, Snapshot};
use crate::limiter::{Ruling, Verdict};
use crate::proxy::{Busy, Client};
use crate::request::{Facts, Field};
use crate::rules::{Action, Assessment};
use crate::store::{ClientId, Refusal};
use crate::telemetry::{Decision, Entry, RuleDecision, RuleHit, Series};

/// What nginx logs for a client that left before any answer.
const CLIENT_LEFT: u16 = 499;

pub(super) struct Record {
    gateway: Rc<Gateway>,
    pub client: Rc<Client>,
    _busy: Busy,
    arrived: Instant,
    decision: Decision,
    counted: bool,
    /// Whether it has one of the `max_requests` places.
    admitted: bool,
    line: Option<Box<Line>>,
}

impl Record {
    pub fn begin(gateway: &Rc<Gateway>, client: &Rc<Client>, snapshot: &LocalSnapshot) -> Self {
        Self {
            gateway: gateway.clone(),
            client: client.clone(),
            _busy: Busy::new(client),
            arrived: Instant::now(),
            decision: Decision::Allowed,
            counted: false,
            admitted: false,
            line: snapshot.access_log.is_some().then(|| Box::new(Line::new(snapshot))),
        }
    }

    pub fn identify(&mut self, facts: &Facts, head: &Parts) {
        if let Some(line) = &mut self.line {
            let shown = |field, value: &str| facts.identity().redaction.show(field, value.as_bytes()).into_owned();
            line.ip = shown(&Field::Ip, &facts.ip().to_string());
            line.user = facts.shown_user().map(Into::into);
            line.method = shown(&Field::Method, head.method.as_str());
            line.host = (!facts.host().is_empty()).then(|| shown(&Field::Host, facts.host()));
            line.path = shown(&Field::Path, head.uri.path());
        }
    }

    pub fn admit(&mut self, max_requests: usize) -> Result<(), Stop<'static>> {
        let one_more = |requests| (requests < max_requests).then_some(requests + 1);
        self.admitted = self.gateway.shared.requests.try_update(Relaxed, Relaxed, one_more).is_ok();
        self.admitted.then_some(()).ok_or(Stop::Overloaded)
    }

    pub fn note_assessment(&mut self, assessment: &Assessment, series: &Series) {
        for &rule in &assessment.shadowed {
            self.note(rule, RuleDecision::Shadowed, None, series);
        }
        match &assessment.action {
            Action::Block(rules) => rules.iter().for_each(|&rule| self.note(rule, RuleDecision::Blocked, None, series)),
            Action::Exempt(rules) => {
                self.decision = Decision::Exempt;
                rules.iter().for_each(|&rule| self.note(rule, RuleDecision::Exempt, None, series));
            }
            Action::Charge(_) | Action::Unidentified { .. } | Action::Ambiguous { .. } => {}
        }
    }

    /// A rule counts as having allowed a request only if the request passed, since only then was it charged.
    pub fn note_verdict(&mut self, verdict: &Verdict, series: &Series) {
        let passed = matches!(verdict.ruling(), Ruling::Pass { .. });
        for (charge, outcome) in verdict.entries() {
            let Some(outcome) = outcome else { continue };
            let decision = match (outcome.refusal, charge.meter.terms.shadow) {
                (Some(Refusal::Unavailable), _) => continue,
                (Some(_), true) => RuleDecision::Shadowed,
                (Some(_), false) => RuleDecision::Limited,
                (None, _) if !passed => continue,
                (None, false) if outcome.wait > 0 => RuleDecision::Delayed,
                (None, _) => RuleDecision::Allowed,
            };
            self.note(charge.rule, decision, Some(charge.client), series);
        }
    }

    /// Tells the time, so that the next stage need not read the clock.
    pub fn decided(&self) -> Instant {
        let now = Instant::now();
        self.gateway.shared.metrics.decided_in(now - self.arrived);
        now
    }

    /// The request counts as queued until the result is dropped.
    pub fn queued(&self) -> impl Sized + use<> {
        struct Queued(IntGauge);
        impl Drop for Queued {
            fn drop(&mut self) {
                self.0.dec();
            }
        }
        let gauge = self.gateway.shared.metrics.queued_requests.clone();
        gauge.inc();
        Queued(gauge)
    }

    pub fn forwarded_to(&mut self, upstream: usize) {
        self.count();
        if let Some(line) = &mut self.line {
            line.upstream = Some(upstream);
        }
    }

    pub fn answered(&mut self, status: StatusCode) {
        if let Some(line) = &mut self.line {
            line.status = status.as_u16();
        }
    }

    pub fn stopped(&mut self, stop: &Stop) {
        self.decision = stop.decision().unwrap_or(self.decision);
        self.count();
        if !matches!(stop, Stop::ClientLeft) {
            self.answered(stop.status());
        }
    }

    fn note(&mut self, rule: usize, decision: RuleDecision, client: Option<ClientId>, series: &Series) {
        series.count(rule, decision);
        match (&mut self.line, decision) {
            (Some(line), RuleDecision::Limited | RuleDecision::Blocked) => line.limited_by.push((rule, client)),
            (Some(line), RuleDecision::Shadowed) => line.shadowed_by.push((rule, client)),
            _ => {}
        }
    }

    fn count(&mut self) {
        if !std::mem::replace(&mut self.counted, true) {
            self.gateway.shared.metrics.count(self.decision);
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.count();
        if self.admitted {
            self.gateway.shared.requests.fetch_sub(1, Relaxed);
        }
        if let Some(line) = &self.line {
            line.write(self.decision, self.arrived.elapsed());
        }
    }
}

/// The access log's entry, while it is being gathered.
struct Line {
    snapshot: LocalSnapshot,
    time: SystemTime,
    ip: String,
    user: Option<String>,
    method: String,
    host: Option<String>,
    path: String,
    status: u16,
    limited_by: Vec<(usize, Option<ClientId>)>,
    shadowed_by: Vec<(usize, Option<ClientId>)>,
    upstream: Option<usize>,
}

impl Line {
    fn new(snapshot: &LocalSnapshot) -> Self {
        Self {
            snapshot: snapshot.clone(),
            time: SystemTime::now(),
            ip: String::new(),
            user: None,
            method: String::new(),
            host: None,
            path: String::new(),
            status: CLIENT_LEFT,
            limited_by: Vec::new(),
            shadowed_by: Vec::new(),
            upstream: None,
        }
    }

    fn write(&self, decision: Decision, duration: Duration) {
        let Snapshot { access_log: Some(log), rules, upstreams, .. } = &**self.snapshot else { return };
        let hits = |hits: &[(usize, Option<ClientId>)]| -> Vec<_> {
            hits.iter().map(|&(rule, id)| RuleHit { rule: &rules.rules()[rule].name, id }).collect()
        };
        log.write(&Entry {
            time: self.time,
            ip: &self.ip,
            user: self.user.as_deref(),
            method: &self.method,
            host: self.host.as_deref(),
            path: &self.path,
            status: self.status,
            decision,
            limited_by: &hits(&self.limited_by),
            shadowed_by: &hits(&self.shadowed_by),
            upstream: self.upstream.map(|index| upstreams[index].settings.name.as_str()),
            duration,
        });
    }
}
