//! Writes a request to the access log, and adds its span to its trace.

use std::borrow::Cow;
use std::time::SystemTime;

use serde_json::Value;

use crate::pipeline::descriptors::CALLERS_LIMIT;
use crate::pipeline::receipt::Receipt;
use crate::policy::Refusal;
use crate::policy::request::{Facts, Field, abridged};
use crate::telemetry::{AccessLog, Exporter, LogEntry, RuleDecision, RuleHit, Traced};

/// What nginx logs for a client that left before any answer.
const CLIENT_LEFT: u16 = 499;
/// Of one field. A client must not be able to make its line too long to be written.
const MOST_VALUES: usize = 100;

pub fn log(receipt: &Receipt, access_log: Option<&AccessLog>, fields: &[Field], spans: &Exporter) {
    if access_log.is_none() && receipt.span.is_none() {
        return;
    }
    let (mut limited_by, mut shadowed_by, mut counted_by) = (Vec::new(), Vec::new(), Vec::new());
    receipt.each_rule(|rule, decision, counted| {
        let hits = match decision {
            RuleDecision::Limited | RuleDecision::Blocked => &mut limited_by,
            RuleDecision::Shadowed => &mut shadowed_by,
            _ if receipt.span.is_some() => &mut counted_by,
            _ => return,
        };
        let standing = counted.map(|(_, standing)| standing);
        hits.push(RuleHit {
            rule: receipt.rules.rules().get(rule).map_or(CALLERS_LIMIT, |rule| &rule.name),
            id: counted.map(|(charge, _)| charge.client),
            banned: standing.is_some_and(|it| it.refusal == Some(Refusal::Banned)),
            delay_ms: standing.filter(|it| it.wait > 0 && it.refusal.is_none()).map(|it| it.wait),
        });
    });

    let (facts, duration) = (receipt.facts, receipt.arrived.elapsed());
    let show = |field, value| facts.identity().redaction.show(field, str::as_bytes(value));
    let of_head = |field, value| facts.has_head().then(|| show(field, value));
    let ip = if facts.has_address() { facts.ip().to_string() } else { String::new() };
    let (user, account) = (facts.shown_user(), facts.account().map(|account| show(&Field::Account, account.id())));
    let domain = facts.descriptor().map(|descriptor| show(&Field::Domain, descriptor.domain));
    let host = of_head(&Field::Host, facts.host()).filter(|_| !facts.host().is_empty());
    let entry = LogEntry {
        time: SystemTime::now() - duration,
        ip: &if ip.is_empty() { Cow::default() } else { show(&Field::Ip, &ip) },
        user: user.as_deref().filter(|_| facts.has_head()),
        account: account.as_deref(),
        domain: domain.as_deref(),
        method: &of_head(&Field::Method, facts.method().as_str()).unwrap_or_default(),
        host: host.as_deref(),
        path: &of_head(&Field::Path, facts.uri().path()).unwrap_or_default(),
        status: receipt.status.unwrap_or(CLIENT_LEFT),
        decision: receipt.decision,
        limited_by: &limited_by,
        shadowed_by: &shadowed_by,
        upstream: receipt.forwarded.map(|(name, ..)| name),
        server: receipt.forwarded.and_then(|(.., forwarded)| forwarded.server.as_deref()),
        broke_off: receipt.forwarded.is_some_and(|(.., forwarded)| forwarded.broke_off),
        queued: receipt.queued,
        duration,
        fields: fields.iter().map(|field| (field.to_string(), logged_value(field, facts))).collect(),
    };
    if let Some(log) = access_log {
        log.write(&entry);
    }
    if let Some(context) = receipt.span {
        spans.add(Traced {
            context,
            entry: &entry,
            counted_by: &counted_by,
            scheme: receipt.scheme,
            status: receipt.status,
        });
    }
}

/// A lone value is logged as it is counted, so that a replay finds the same client.
fn logged_value(field: &Field, facts: &Facts) -> Value {
    let show = |value: &[u8]| Value::from(abridged(&facts.identity().redaction.show(field, value)));
    match &facts.values(field)[..] {
        [] => Value::Null,
        [value] if matches!(field, Field::Body(_)) => {
            show(facts.key_value(field).ok().flatten().as_ref().unwrap_or(value))
        }
        [value] => show(value),
        values => values.iter().take(MOST_VALUES).map(|value| show(value)).collect(),
    }
}
