//! Every route, in one table that both dispatches requests and makes the OpenAPI document.
//!
//! A row's input and reply are those of its handler. `fails` lists only the statuses that the handler gives: those of
//! faulty input and of access follow from the row. The tests call each row with its `example`, from the top down.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::access::Access::{Change, Open, Read};
use super::answer::{AdminError, Done};
use super::route::{AdminCall, AdminRoute, delete, get, patch, post, put};
use super::{
    accounts, bans, client, credits, explain, fleet, history, keys, openapi, overrides, search, status, talkers,
};
use crate::doors::decisions::{CheckInput, CheckReply, SettleInput};

pub fn routes() -> Vec<AdminRoute> {
    vec![
        get("/healthz", Open, "health", "Say that the process runs").to(status::health),
        get("/readyz", Open, "readiness", "Say whether the gateway takes requests").fails(&[503]).to(status::readiness),
        get("/metrics", Open, "metrics", "Give the metrics, in Prometheus's text format").to(status::metrics),
        get("/api/openapi.json", Read, "describeApi", "Give this document").to(document),
        get("/api/rules", Read, "listRules", "List the live rules").note("Parameters are ignored.").to(status::rules),
        get("/api/status", Read, "status", "Give what the dashboard polls for")
            .note("Its parameters and its answer may change in any release.")
            .to(status::status),
        get("/api/gateways", Read, "listGateways", "List the gateways that run, and what each runs")
            .note("Parameters are ignored.")
            .to(fleet::gateways),
        get("/api/upstreams", Read, "listUpstreams", "Tell how each upstream fares at each gateway")
            .note("Parameters are ignored. Its answer may change in any release.")
            .to(fleet::upstreams),
        get("/api/accounts", Read, "listAccounts", "List the accounts that Penstock keeps")
            .fails(&[409, 503])
            .to(accounts::list),
        put("/api/accounts/{id}", Change, "putAccount", "Make an account, or replace its fields and parent")
            .example(json!({"fields": {"plan": "pro"}}))
            .fails(&[409, 503])
            .to(accounts::replace),
        patch("/api/accounts/{id}", Change, "changeAccount", "Change some of an account's fields, or its parent")
            .example(json!({"fields": {"plan": "enterprise"}}))
            .fails(&[404, 409, 503])
            .to(accounts::change),
        get("/api/accounts/{id}", Read, "getAccount", "Give an account").fails(&[404, 409, 503]).to(accounts::read),
        delete("/api/accounts/{id}", Change, "deleteAccount", "Delete an account, and revoke its keys")
            .fails(&[404, 409, 503])
            .to(accounts::delete),
        delete("/api/accounts/{id}/cache", Change, "forgetAccount", "Have every gateway ask the look-up service again")
            .fails(&[503])
            .to(accounts::forget),
        post("/api/accounts/{id}/keys", Change, "issueKey", "Issue a key")
            .example(json!({"name": "production", "expires": "90d"}))
            .fails(&[404, 409, 503])
            .to(keys::issue),
        get("/api/accounts/{id}/keys", Read, "listKeys", "List an account's keys")
            .fails(&[404, 409, 503])
            .to(keys::list),
        post("/api/keys/{id}/rotate", Change, "rotateKey", "Issue a key in place of another")
            .example(json!({"grace": "24h"}))
            .fails(&[404, 409, 503])
            .to(keys::rotate),
        delete("/api/keys/{id}", Change, "revokeKey", "Revoke a key").fails(&[404, 409, 503]).to(keys::revoke),
        get("/api/history", Read, "getHistory", "Give what accounts have used")
            .example(json!({"account": "acme", "every": "day"}))
            .fails(&[409, 503])
            .to(history::read),
        get("/api/usage", Read, "getUsage", "Tell where a client stands under one rule")
            .example(json!({"rule": "monthly", "key": ["acme"]}))
            .fails(&[404, 503])
            .to(client::under_one_rule),
        delete("/api/usage", Change, "resetUsage", "Reset a client under one rule, and lift that rule's ban")
            .example(json!({"rule": "monthly", "key": ["acme"]}))
            .fails(&[404, 503])
            .to(client::reset),
        get("/api/client", Read, "getClient", "Tell where a client stands under every rule that is keyed on it")
            .example(json!({"field": "account", "value": "acme"}))
            .fails(&[404, 503])
            .to(client::under_every_rule),
        // These two take a body so that the secrets in a question stay out of URLs.
        post("/api/search", Read, "searchClients", "Find the clients that a text can stand for")
            .note("It changes nothing, so the read token opens it.")
            .example(json!({"text": "acme"}))
            .fails(&[503])
            .to(search::search),
        post("/api/explain", Read, "explainRequest", "Tell what a request would meet, and count nothing")
            .note("It changes nothing, so the read token opens it.")
            .example(json!({"url": "/orders", "headers": ["x-api-key: acme-key"]}))
            .to(explain::explain),
        post("/api/credits", Change, "addCredits", "Add credits, or take them back")
            .example(json!({"rule": "monthly", "key": "acme", "amount": 1000, "id": "ticket-17"}))
            .fails(&[404, 409, 503])
            .to(credits::add),
        get("/api/credits", Read, "getCredits", "Give a client's credits and debt, and the ledger behind them")
            .example(json!({"rule": "monthly", "key": ["acme"]}))
            .fails(&[404, 503])
            .to(credits::statement),
        put("/api/bans", Change, "ban", "Ban a client on every gateway")
            .example(json!({"field": "account", "value": "acme", "for": "1h", "reason": "chargeback"}))
            .fails(&[409, 503])
            .to(bans::add),
        get("/api/bans", Read, "listBans", "List the bans by hand and those of rules")
            .fails(&[400, 503])
            .to(bans::list),
        delete("/api/bans", Change, "liftBan", "Lift a ban by hand")
            .example(json!({"field": "account", "value": "acme"}))
            .fails(&[404, 503])
            .to(bans::lift),
        put("/api/overrides", Change, "putOverride", "Change one client's limit under one rule, for a while")
            .example(json!({"rule": "monthly", "key": "acme", "times": 2, "for": "2h", "reason": "a migration"}))
            .fails(&[404, 409, 503])
            .to(overrides::add),
        get("/api/overrides", Read, "listOverrides", "List the overrides that are in force")
            .note("Parameters are ignored.")
            .fails(&[503])
            .to(overrides::list),
        delete("/api/overrides", Change, "endOverride", "End an override")
            .example(json!({"rule": "monthly", "key": ["acme"]}))
            .fails(&[404, 503])
            .to(overrides::end),
        get("/api/top", Read, "rankClients", "Rank the heaviest clients")
            .example(json!({"by": "key", "rule": "monthly"}))
            .fails(&[404])
            .to(talkers::rank),
        get("/api/refusals", Read, "listRefusals", "List the latest refusals").fails(&[404]).to(talkers::refusals),
        get("/api/spending", Read, "listSpending", "Give this gateway's model calls since it started")
            .note("Parameters are ignored.")
            .to(talkers::spending),
    ]
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct ApiDocument(#[schemars(with = "BTreeMap<String, Value>")] Value);

async fn document(_: AdminCall<'_>, (): ()) -> Result<ApiDocument, AdminError> {
    let request = json!({"url": "https://api.example.com/orders", "headers": {"x-api-key": "acme-key"}});
    let of_decision_listener = [
        post("/v1/check", Open, "check", "Ask whether an action may go ahead, and count it")
            .note("Send either request, or domain with descriptors. A refusal is a 200 with allowed false.")
            .example(json!({"request": request, "hold": true}))
            .fails(&[503])
            .typed::<CheckInput, CheckReply>(),
        post("/v1/settle", Open, "settle", "Turn a hold into its real cost")
            .note("Settling twice counts once.")
            .example(json!({"hold": "TEXT FROM THE CHECK", "status": 200, "cost": 2}))
            .fails(&[410, 503])
            .typed::<SettleInput, Done>(),
    ];
    Ok(ApiDocument(openapi::document(routes().iter().map(|route| &route.about), &of_decision_listener)))
}
