//! How this gateway is doing: health, metrics, the live rules, and what the dashboard polls for.

use std::borrow::Cow;
use std::collections::BTreeMap;

use http::StatusCode;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Serialize;
use serde_json::Value;

use super::answer::{AdminError, PlainText};
use super::fleet::{GatewayList, Reports, of_others};
use super::route::AdminCall;
use crate::counters::wall_clock;
use crate::fleet::{ALL_TRAFFIC, STEP, Step, line_of_rule};
use crate::pipeline::stranded_credits;
use crate::usage;

pub async fn health(_: AdminCall<'_>, (): ()) -> Result<PlainText, AdminError> {
    Ok(PlainText::new("ok\n"))
}

pub async fn readiness(call: AdminCall<'_>, (): ()) -> Result<PlainText, AdminError> {
    let not_ready = || AdminError::new(StatusCode::SERVICE_UNAVAILABLE, "The gateway is starting or stopping.");
    call.gateway.live.is_ready().then(|| PlainText::new("ready\n")).ok_or_else(not_ready)
}

pub async fn metrics(AdminCall { gateway, snapshot, .. }: AdminCall<'_>, (): ()) -> Result<PlainText, AdminError> {
    let queues = prometheus::Registry::new();
    snapshot
        .upstreams
        .iter()
        .flat_map(|it| &it.gate)
        .try_for_each(|gate| gate.register(&queues))
        .map_err(AdminError::internal)?;
    let body = gateway
        .metrics
        .render(&snapshot.series, &snapshot.rules_digest, queues, &gateway.store.stats())
        .map_err(AdminError::internal)?;
    Ok(PlainText { content_type: "text/plain; version=0.0.4; charset=utf-8", body })
}

#[derive(Serialize, JsonSchema)]
pub struct RuleList {
    rules: Vec<ShownRule>,
    last_reload_error: Option<String>,
}

#[derive(Serialize)]
struct ShownRule(Value);

/// Only what every rule has. The schema of rule files describes the rest.
impl JsonSchema for ShownRule {
    fn schema_name() -> Cow<'static, str> {
        "Rule".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "description": "A rule in the words of a rule file, with defaults filled in and secrets redacted.",
            "required": ["name", "file", "action", "shadow"],
            "properties": {
                "name": {"type": "string"},
                "file": {"type": "string"},
                "line": {"type": "integer"},
                "action": {"type": "string", "enum": ["limit", "exempt", "block"]},
                "shadow": {"type": "boolean"},
                "unit": {"type": "string", "enum": ["usd_micro"]},
            },
            "additionalProperties": true,
        })
    }
}

pub async fn rules(call: AdminCall<'_>, (): ()) -> Result<RuleList, AdminError> {
    let rules = call.snapshot.rules.rules().iter().map(|rule| serde_json::to_value(rule).map(ShownRule));
    Ok(RuleList {
        rules: rules.collect::<Result<_, _>>().map_err(AdminError::internal)?,
        last_reload_error: call.gateway.live.reload_error().as_deref().cloned(),
    })
}

/// Its shape serves the dashboard, and is promised to nobody else.
#[derive(Serialize, JsonSchema)]
pub struct GatewayStatus {
    version: &'static str,
    /// Milliseconds since 1970.
    time: u64,
    may_change: bool,
    ready: bool,
    /// This gateway's, among `fleet`.
    id: String,
    reloads: u64,
    fleet: GatewayList,
    reload_error: Option<String>,
    has_accounts: bool,
    keeps_accounts: bool,
    keeps_history: bool,
    accounts_error: Option<String>,
    lookup_error: Option<String>,
    catalogue_error: Option<String>,
    awaiting_restart: Vec<&'static str>,
    /// A text for each rule whose credits are out of its clients' reach.
    stranded_credits: Vec<String>,
    usage: Option<usage::UsageStatus>,
    store: StoreStatus,
    /// Why the database is down.
    database_error: Option<String>,
    /// The rest is the fleet's, or with `scope=gateway` in the query, this gateway's.
    connections: i64,
    queued: i64,
    /// With `rule=NAME` in the query, it is that rule's.
    timeline: Vec<Step>,
    /// For each rule that has seen a request, how many it has passed and refused since its gateways started.
    totals: BTreeMap<Box<str>, [u64; 2]>,
}

#[derive(Serialize, JsonSchema)]
struct StoreStatus {
    up: bool,
    redis: Option<String>,
    error: Option<String>,
    gateways: u32,
    on_failure: &'static str,
}

pub async fn status(call: AdminCall<'_>, (): ()) -> Result<GatewayStatus, AdminError> {
    let AdminCall { gateway, snapshot, may_change, .. } = call;
    let parameter =
        |wanted| form_urlencoded::parse(call.query.as_bytes()).find(|(name, _)| name == wanted).map(|it| it.1);
    let is_local = parameter("scope").is_some_and(|scope| scope == "gateway");
    let (reports, timeline) = tokio::join!(Reports::gather(call), timeline(call, parameter("rule"), is_local));
    let id = gateway.fleet.link.gateway().to_owned();
    let in_scope = || reports.all.iter().filter(|report| !is_local || report.about.id == id);
    let totals = snapshot.rules.rules().iter().filter_map(|rule| {
        let line = line_of_rule(&rule.name, rule.shadow);
        let each = in_scope().filter_map(|report| report.rules.get(&line).copied());
        Some((rule.name.clone(), each.reduce(|sum, more| [0, 1].map(|kind| sum[kind].saturating_add(more[kind])))?))
    });
    let (store, directory) = (gateway.store.stats(), snapshot.accounts.as_ref());
    Ok(GatewayStatus {
        version: env!("CARGO_PKG_VERSION"),
        time: wall_clock(),
        may_change,
        ready: gateway.live.is_ready(),
        reloads: gateway.metrics.reloads(),
        reload_error: gateway.live.reload_error().as_deref().cloned(),
        has_accounts: snapshot.accounts.is_some(),
        keeps_accounts: snapshot.settings.keeps_accounts(),
        keeps_history: gateway.metering.history().is_some(),
        accounts_error: directory.and_then(|it| it.reload_error()).as_deref().cloned(),
        lookup_error: directory.and_then(|it| it.lookup_error()),
        catalogue_error: snapshot.settings.catalogue().and_then(|slot| slot.fault.load_full()).as_deref().cloned(),
        awaiting_restart: snapshot.awaiting_restart.clone(),
        stranded_credits: stranded_credits(snapshot, &gateway.store.granted_rules()),
        usage: gateway.metering.status(),
        store: StoreStatus {
            up: store.up,
            redis: store.redis,
            error: store.last_error,
            gateways: store.gateways,
            on_failure: snapshot.settings.store.on_failure.name(),
        },
        database_error: gateway.books.status().filter(|it| !it.up).map(|it| it.last_error.unwrap_or(it.url)),
        connections: in_scope().map(|report| report.connections).fold(0, i64::saturating_add),
        queued: in_scope().map(|report| report.queued).fold(0, i64::saturating_add),
        totals: totals.collect(),
        timeline,
        fleet: reports.into(),
        id,
    })
}

async fn timeline(call: AdminCall<'_>, rule: Option<Cow<'_, str>>, is_local: bool) -> Vec<Step> {
    let in_shadow = |name: &str| call.snapshot.rules.find(name).is_some_and(|(_, rule)| rule.shadow);
    let line = rule.map_or(ALL_TRAFFIC.to_owned(), |name| line_of_rule(&name, in_shadow(&name)));
    // The others need a moment to publish a step.
    let (traffic, until) = (&call.gateway.fleet.traffic, wall_clock() - STEP / 4);
    let of_fleet = if is_local { None } else { of_others(traffic.of_fleet(line.clone(), until)).await };
    of_fleet.unwrap_or_else(|| traffic.own(&line, until))
}
