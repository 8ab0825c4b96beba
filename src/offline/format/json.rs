//! The logs in JSON: those of Penstock, Caddy and Traefik.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::text::{LineContext, Parsed, present, rfc_3339};
use super::{LoggedRequest, SkipReason};
use crate::offline::request::{GatewayAction, Headers};
use crate::policy::algorithm::Millis;

/// The status that is logged when the client left before any answer.
const CLIENT_LEFT: u16 = 499;

#[derive(Deserialize)]
struct OwnLine<'a> {
    time: Option<&'a str>,
    ip: Option<&'a str>,
    method: Option<&'a str>,
    #[serde(borrow)]
    path: Option<JsonText<'a>>,
    #[serde(borrow)]
    host: Option<JsonText<'a>>,
    #[serde(borrow)]
    user: Option<JsonText<'a>>,
    #[serde(borrow)]
    account: Option<JsonText<'a>>,
    domain: Option<IgnoredAny>,
    status: Option<u16>,
    decision: Option<&'a str>,
    /// `null` if the status is Penstock's own, as when another proxy only asked it for a decision.
    #[serde(default = "some_upstream")]
    upstream: Option<IgnoredAny>,
    #[serde(borrow)]
    fields: Option<&'a RawValue>,
}

fn some_upstream() -> Option<IgnoredAny> {
    Some(IgnoredAny)
}

/// Penstock's own access log.
pub fn parse_own(line: &[u8]) -> Parsed<'_> {
    let line: OwnLine = serde_json::from_slice(line).map_err(|_| SkipReason::Json)?;
    let method = line.method.ok_or(SkipReason::Json)?;
    if line.domain.is_some() {
        return Err(SkipReason::Descriptors);
    }
    let path = line.path.and_then(JsonText::filled).ok_or(SkipReason::Request)?;
    let ip = line.ip.and_then(|ip| ip.parse().ok()).ok_or(SkipReason::Address)?;
    let time = line.time.and_then(|time| rfc_3339(time.as_bytes())).ok_or(SkipReason::Time)?;
    let forwarded = line.upstream.is_some() && matches!(line.decision, None | Some("allowed" | "exempt"));
    Ok(LoggedRequest {
        has_query: false,
        fields: line.fields,
        host: line.host.and_then(JsonText::filled),
        user: line.user.and_then(JsonText::filled),
        account: line.account.and_then(JsonText::filled),
        status: line.status.filter(|status| forwarded && *status != CLIENT_LEFT),
        gateway: Some(match (line.decision, line.status) {
            (Some("invalid"), Some(401)) => GatewayAction::Unauthorized,
            (Some("invalid"), _) => GatewayAction::Invalid,
            _ => GatewayAction::Judged,
        }),
        ..LoggedRequest::new(time, ip, method.as_bytes(), path)?
    })
}

#[derive(Deserialize)]
struct CaddyLine<'a> {
    logger: Option<&'a str>,
    /// When the response ended: in seconds since 1970, unless `time_format` is set.
    ts: Value,
    #[serde(default)]
    duration: Value,
    #[serde(borrow)]
    request: CaddyRequest<'a>,
    #[serde(borrow)]
    user_id: Option<JsonText<'a>>,
    status: Option<u16>,
}

#[derive(Deserialize)]
struct CaddyRequest<'a> {
    /// Each of these three replaced the next in a later version.
    client_ip: Option<&'a str>,
    remote_ip: Option<&'a str>,
    remote_addr: Option<&'a str>,
    method: &'a str,
    #[serde(borrow)]
    host: Option<JsonText<'a>>,
    #[serde(borrow)]
    uri: JsonText<'a>,
    #[serde(borrow)]
    headers: Option<&'a RawValue>,
}

/// Caddy's JSON access log, which holds every request header.
pub fn parse_caddy<'a>(line: &'a [u8], context: &mut LineContext) -> Parsed<'a> {
    let CaddyLine { logger, ts, duration, request, user_id, status } =
        serde_json::from_slice(line).map_err(|_| SkipReason::Json)?;
    // The error log repeats requests that the access log has too.
    if logger.is_some_and(|logger| !logger.starts_with("http.log.access")) {
        return Err(SkipReason::Json);
    }
    let ip =
        context.client(request.client_ip.or(request.remote_ip).or(request.remote_addr).unwrap_or("").as_bytes())?;
    let ended = seconds(&ts).or_else(|| rfc_3339(ts.as_str()?.as_bytes())).ok_or(SkipReason::Time)?;
    let time = ended.saturating_sub(seconds(&duration).unwrap_or(0));
    if let Some(json) = request.headers.filter(|_| context.headers.are_wanted()) {
        add_caddy_headers(json, context.headers).map_err(|_| SkipReason::Json)?;
    }
    Ok(LoggedRequest {
        host: request.host.and_then(JsonText::filled),
        user: user_id.and_then(JsonText::filled),
        status: status.filter(|status| *status != 0),
        ..LoggedRequest::new(time, ip, request.method.as_bytes(), request.uri.0)?
    })
}

/// A number so large that it must be in another unit is not guessed at.
fn seconds(number: &Value) -> Option<Millis> {
    number.as_f64().filter(|seconds| (0.0..1e11).contains(seconds)).map(|seconds| (seconds * 1000.0).round() as Millis)
}

fn add_caddy_headers(json: &RawValue, headers: &mut Headers) -> serde_json::Result<()> {
    for (name, values) in serde_json::from_str::<BTreeMap<JsonText, Vec<JsonText>>>(json.get())? {
        // Older versions hide a credential by logging no value.
        if values.is_empty() {
            headers.add_redacted(&name.0);
        }
        values.iter().for_each(|value| headers.add(&name.0, &value.0));
    }
    headers.is_complete = true;
    Ok(())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TraefikLine<'a> {
    #[serde(rename = "StartUTC")]
    start_utc: Option<&'a str>,
    start_local: Option<&'a str>,
    /// The value of `X-Forwarded-For`, if Traefik trusted it, and else the peer's address.
    #[serde(borrow)]
    client_host: Option<JsonText<'a>>,
    #[serde(borrow)]
    client_addr: Option<JsonText<'a>>,
    #[serde(borrow)]
    client_username: Option<JsonText<'a>>,
    request_method: &'a str,
    #[serde(borrow)]
    request_host: Option<JsonText<'a>>,
    /// With the query.
    #[serde(borrow)]
    request_path: JsonText<'a>,
    downstream_status: Option<u16>,
}

/// Traefik's JSON access log. Its text log is in the combined format.
pub fn parse_traefik<'a>(json: &'a [u8], context: &mut LineContext) -> Parsed<'a> {
    let line: TraefikLine = serde_json::from_slice(json).map_err(|_| SkipReason::Json)?;
    let ip = context.client(&line.client_host.or(line.client_addr).ok_or(SkipReason::Address)?.0)?;
    let time = line.start_utc.or(line.start_local).and_then(|time| rfc_3339(time.as_bytes()));
    if context.headers.are_wanted() {
        add_traefik_headers(json, context.headers).map_err(|_| SkipReason::Json)?;
    }
    let value = |text: Option<JsonText<'a>>| text.map(|text| text.0).filter(|text| present(text).is_some());
    Ok(LoggedRequest {
        host: value(line.request_host),
        user: value(line.client_username),
        status: line.downstream_status.filter(|status| *status != 0),
        ..LoggedRequest::new(time.ok_or(SkipReason::Time)?, ip, line.request_method.as_bytes(), line.request_path.0)?
    })
}

/// Each header that Traefik is told to keep is a field of its own, such as `request_User-Agent`.
fn add_traefik_headers(line: &[u8], headers: &mut Headers) -> serde_json::Result<()> {
    for (field, value) in serde_json::from_slice::<BTreeMap<JsonText, &RawValue>>(line)? {
        if let Some(name) = field.0.strip_prefix(b"request_") {
            headers.add(name, &serde_json::from_str::<JsonText>(value.get())?.0);
        }
    }
    Ok(())
}

/// A JSON string. It borrows unless there are escapes, which a `Cow` inside an `Option` does not do by itself.
#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct JsonText<'a>(#[serde(borrow)] Cow<'a, [u8]>);

impl<'a> JsonText<'a> {
    fn filled(self) -> Option<Cow<'a, [u8]>> {
        (!self.0.is_empty()).then_some(self.0)
    }
}
