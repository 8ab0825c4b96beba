//! `POST /v1/check` and `POST /v1/settle`.

use serde_json::{Value, json};

use super::{service, shipped};
use crate::harness::{Gateway, Store, eventually, on_both_stores};

const RULES: &str = "rules:
  - {name: api, match: {host: api.test, path: /v1/*}, key: header.x-api-key, limit: 10/day}
  - {name: by-address, match: {path: /open}, key: ip, limit: 1/day}
  - {name: login, match: {path: /login}, limit: 2/day, count_status: [401]}
  - {name: export, match: {path: /export}, concurrency: 1}
  - {name: priced, match: {path: /priced}, limit: 10/day, cost: {response_header: x-cost, default: 4}}
  - {name: mail, match: {domain: mail}, key: descriptor.to, limit: 5/day, message: Enough mail for today.}";

on_both_stores!(
    cost_replaces_the_rules_own,
    a_hold_is_settled_once_at_any_gateway,
    a_hold_takes_a_permit_and_counts_by_status,
    a_hold_whose_caller_dies_lapses,
    a_stated_cost_is_held_and_corrected_under_a_plain_rule,
    a_settled_cost_leaves_a_rule_that_counts_requests_alone,
);

async fn check(gateway: &Gateway, body: Value) -> Value {
    let reply = gateway.ask_json("/v1/check", &body).await;
    assert_eq!((reply.status, reply.header("content-type")), (200, "application/json"), "{reply:?}");
    reply.json()
}

async fn hold(gateway: &Gateway, path: &str) -> Value {
    check(gateway, json!({"request": {"url": format!("http://api.test{path}")}, "hold": true})).await
}

async fn settle(gateway: &Gateway, body: Value) -> u16 {
    gateway.ask_json("/v1/settle", &body).await.status
}

async fn cost_replaces_the_rules_own(store: Store) {
    let gateway = store.setup(RULES).with_decisions().start().await;
    let request = json!({"method": "POST", "url": "https://api.test/v1/x?a=1", "headers": {"X-Api-Key": "k"}});
    for (cost, allowed, remaining) in
        [(json!(null), true, 9), (0.into(), true, 9), (11.into(), false, 9), (9.into(), true, 0), (1.into(), false, 0)]
    {
        let answer = check(&gateway, json!({"request": request, "cost": cost})).await;
        let status = if allowed { 200 } else { 429 };
        assert_eq!(
            json!([answer["allowed"], answer["status"], answer["remaining"]]),
            json!([allowed, status, remaining])
        );
        assert_eq!(
            json!([answer["rule"], answer["limit"], answer["headers"]["x-ratelimit-limit"]]),
            json!(["api", 10, "10"])
        );
        assert_eq!(answer["retry_after"] != 0, cost == 1, "waiting helps only a cost that can fit");
        assert!(answer["reset"].as_u64().unwrap() > 8_000_000 && answer.get("hold").is_none());
    }
    let own_proxy = gateway.get("/v1/x").header("host", "api.test").header("x-api-key", "k");
    assert_eq!(own_proxy.await.status, 429);
}

#[tokio::test]
async fn descriptors_meet_only_rules_that_name_their_domain() {
    let gateway = service(RULES).await;
    let mail = |to: Value| json!({"domain": "mail", "descriptors": {"to": to, "kind": "news"}, "cost": 3});
    assert_eq!(check(&gateway, mail(7.into())).await["remaining"], 2);
    let refusal = check(&gateway, mail("7".into())).await;
    assert_eq!(
        json!([refusal["allowed"], refusal["rule"], refusal["message"]]),
        json!([false, "mail", "Enough mail for today."])
    );
    let seconds = refusal["retry_after"].as_u64().unwrap().div_ceil(1000);
    assert!(seconds > 1000 && refusal["headers"]["retry-after"] == json!(seconds.to_string()), "{refusal}");

    let unknown = check(&gateway, json!({"domain": "post", "descriptors": {"to": "7"}})).await;
    assert_eq!(json!([unknown["allowed"], unknown["rule"], unknown["limit"]]), json!([true, null, null]));
    assert_eq!(gateway.metric("penstock_unknown_domain_total").await, 1.0);
}

#[tokio::test]
async fn descriptors_keep_the_order_in_which_they_are_written() {
    let nested = "{key: a, rate_limit: {unit: day, requests_per_unit: 0}}";
    let gateway = service(&format!("{{domain: d, descriptors: [{{key: z, descriptors: [{nested}]}}]}}")).await;
    assert_eq!(check(&gateway, json!({"domain": "d", "descriptors": {"z": "1", "a": "1"}})).await["allowed"], false);
    assert_eq!(check(&gateway, json!({"domain": "d", "descriptors": {"a": "1", "z": "1"}})).await["allowed"], true);
}

#[tokio::test]
async fn ip_names_the_client() {
    let gateway = service(RULES).await;
    for (ip, allowed) in [("192.0.2.1", true), ("192.0.2.2", true), ("::ffff:192.0.2.1", false)] {
        let request = json!({"url": "http://api.test/open", "ip": ip, "headers": {"x-forwarded-for": ["192.0.2.9"]}});
        assert_eq!(check(&gateway, json!({"request": request})).await["allowed"], allowed);
    }
}

async fn a_hold_is_settled_once_at_any_gateway(store: Store) {
    let fleet = store.setup(RULES).with_decisions().fleet(if store == Store::Redis { 2 } else { 1 }).await;
    let remaining = async || {
        check(fleet.turn(0), json!({"request": {"url": "http://api.test/priced"}, "cost": 0})).await["remaining"]
            .clone()
    };
    let held = hold(fleet.turn(0), "/priced").await;
    assert_eq!(held["remaining"], 6);
    for (turn, cost) in [(1, 1), (1, 5), (0, 5)] {
        assert_eq!(settle(fleet.turn(turn), json!({"hold": held["hold"], "status": 200, "cost": cost})).await, 204);
        assert_eq!(remaining().await, 9);
    }
    assert_eq!(settle(fleet.turn(1), json!({"hold": hold(fleet.turn(0), "/priced").await["hold"]})).await, 204);
    assert_eq!(remaining().await, 5, "without a cost, the estimate stands");
}

async fn a_hold_takes_a_permit_and_counts_by_status(store: Store) {
    let gateway = store.setup(RULES).with_decisions().start().await;
    let first = hold(&gateway, "/export").await;
    let second = hold(&gateway, "/export").await;
    assert!(second["allowed"] == false && second["rule"] == "export" && second.get("hold").is_none(), "{second}");
    assert_eq!(settle(&gateway, json!({"hold": first["hold"]})).await, 204);
    assert_eq!(hold(&gateway, "/export").await["allowed"], true);

    for status in [200, 200, 200, 401, 401] {
        assert_eq!(
            settle(&gateway, json!({"hold": hold(&gateway, "/login").await["hold"], "status": status})).await,
            204
        );
    }
    assert_eq!(hold(&gateway, "/login").await["allowed"], false);
    assert_eq!(settle(&gateway, json!({"hold": hold(&gateway, "/no-rule").await["hold"]})).await, 204);
}

async fn a_stated_cost_is_held_and_corrected_under_a_plain_rule(store: Store) {
    let fleet = store.setup(RULES).with_decisions().fleet(if store == Store::Redis { 2 } else { 1 }).await;
    let mail = async |turn, mut body: Value| {
        (body["domain"], body["descriptors"]) = (json!("mail"), json!({"to": "a"}));
        check(fleet.turn(turn), body).await
    };
    let held = mail(0, json!({"cost": 4, "hold": true})).await;
    assert_eq!(mail(1, json!({})).await["remaining"], 0, "a check without a hold sees the hold");
    assert_eq!(mail(1, json!({})).await["allowed"], false);
    assert_eq!(settle(fleet.turn(1), json!({"hold": held["hold"], "cost": 1})).await, 204);
    assert_eq!(mail(0, json!({"cost": 0})).await["remaining"], 3);

    let held = mail(0, json!({"cost": 3, "hold": true, "hold_for": "300ms"})).await;
    assert_eq!(held["remaining"], 0);
    eventually("the hold lapses", async || mail(1, json!({"cost": 0})).await["remaining"] == 3).await;
    assert_eq!(settle(fleet.turn(0), json!({"hold": held["hold"], "cost": 2})).await, 204);
    assert_eq!(mail(1, json!({"cost": 0})).await["remaining"], 1, "a hold that has lapsed is still charged");
}

async fn a_settled_cost_leaves_a_rule_that_counts_requests_alone(store: Store) {
    let gateway = store.setup(RULES).with_decisions().start().await;
    let held = hold(&gateway, "/v1/a").await;
    assert_eq!(settle(&gateway, json!({"hold": held["hold"], "cost": 7})).await, 204);
    assert_eq!(hold(&gateway, "/v1/a").await["remaining"], 8);
}

async fn a_hold_whose_caller_dies_lapses(store: Store) {
    let gateway = store.setup(RULES).with_decisions().start().await;
    let held = check(&gateway, json!({"request": {"url": "http://a/export"}, "hold": true, "hold_for": "300ms"})).await;
    eventually("the permit is free", async || hold(&gateway, "/export").await["allowed"] == true).await;
    assert_eq!(settle(&gateway, json!({"hold": held["hold"]})).await, 204);
    assert_eq!(hold(&gateway, "/export").await["allowed"], false, "it frees no other's permit");
}

#[tokio::test]
async fn bad_input_is_named_and_counts_nothing() {
    let gateway = service(RULES).await;
    let ticket = hold(&gateway, "/export").await["hold"].as_str().unwrap().to_owned();
    let mail = |more: &str| format!(r#"{{"domain": "mail", "descriptors": {{"to": "a"}}{more}}}"#);
    let request = |fields: &str| format!(r#"{{"request": {{{fields}}}}}"#);
    for (path, body, cause) in [
        ("/v1/check", "{\"domain\": ".to_owned(), "EOF"),
        ("/v1/check", "{}".to_owned(), "either request, or domain"),
        ("/v1/check", mail(r#", "request": {"url": "http://a/"}"#), "either request, or domain"),
        ("/v1/check", mail("").replace("mail", ""), "domain"),
        ("/v1/check", r#"{"domain": "mail", "descriptors": {}}"#.to_owned(), "descriptor"),
        ("/v1/check", r#"{"domain": "mail", "descriptors": {"to": null}}"#.to_owned(), "text or a number"),
        ("/v1/check", mail(r#", "cost": -1"#), "cost"),
        ("/v1/check", mail(r#", "cost": 1.5"#), "cost"),
        ("/v1/check", mail(r#", "cost": 1e30"#), "cost"),
        ("/v1/check", mail(r#", "cots": 1"#), "unknown field `cots`"),
        ("/v1/check", mail(r#", "hold": true, "hold_for": "2h""#), "1h"),
        ("/v1/check", mail(r#", "hold": true, "hold_for": 30"#), "add a unit"),
        ("/v1/check", mail(r#", "hold_for": "1m""#), "no use without"),
        ("/v1/check", request(r#""url": "api.test/open""#), "URL"),
        ("/v1/check", request(r#""url": "http://a/", "ip": "nowhere""#), "IP address"),
        ("/v1/check", request(r#""url": "http://a/", "headers": {"a b": "c"}"#), "header"),
        ("/v1/settle", json!({"hold": &ticket[1..]}).to_string(), "damaged"),
        ("/v1/settle", json!({"hold": ticket, "cost": -2}).to_string(), "cost"),
        ("/v1/settle", json!({"hold": ticket, "status": 99}).to_string(), "status"),
    ] {
        let reply = gateway.decisions.request("POST", path).body(body.clone()).await;
        assert!(reply.status == 400 && reply.text().contains(cause), "{body}: {reply:?}");
    }
    assert_eq!(gateway.decisions.request("POST", "/v1/check").body(vec![b' '; (1 << 20) + 1]).await.status, 413);
    assert_eq!(gateway.decisions.get("/v1/check").await.status, 405);
    assert_eq!(gateway.metric("penstock_requests_total").await, 1.0);
    assert_eq!(hold(&gateway, "/export").await["allowed"], false);
}

#[tokio::test]
async fn the_manuals_example_gives_what_it_shows() {
    let manual = shipped("docs/decisions.md");
    let (_, manual) = manual.split_once("## Check and settle").unwrap();
    let between = |start: &str, end: &str| manual.split_once(start).unwrap().1.split_once(end).unwrap().0;
    let gateway = service(between("```yaml\n", "```")).await;
    let answer = check(&gateway, between("/v1/check -d '", "'").parse().unwrap()).await;
    assert_eq!(answer, between("```json\n", "```").parse::<Value>().unwrap());
}
