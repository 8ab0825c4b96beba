//! What passes a door reaches the usage records.

use serde_json::{Value, json};

use crate::harness::{RedisServer, Setup, Signal, Store, eventually};

#[tokio::test]
async fn records_hold_what_was_checked_and_settled_at_any_gateway() {
    let rules = "rules: [{name: priced, key: user, limit: 100/day, cost: {response_header: x-cost, default: 4}}]";
    let config = "usage: {folder: usage, meters: [{name: api, by: [user]}]}";
    let setup = Store::Redis.setup(rules).with_decisions().config(config);
    let (mut first, mut second) = tokio::join!(setup.start(), setup.start());

    assert_eq!(first.ask_forward_auth("GET", "/").user("ann").await.status, 200);
    let check = json!({"request": {"url": "http://a/", "headers": {"x-user-id": "ann"}}, "hold": true});
    let hold = first.ask_json("/v1/check", &check).await.json()["hold"].clone();
    for gateway in [&second, &first] {
        assert_eq!(gateway.ask_json("/v1/settle", &json!({"hold": hold, "status": 502, "cost": 30})).await.status, 204);
    }
    for gateway in [&mut first, &mut second] {
        gateway.process.signal(Signal::TERM);
        gateway.process.exit().await;
    }

    let other = second.folder.path("usage");
    let rows: Value = first.folder.penstock(["usage", "usage", other.to_str().unwrap(), "--json"]).await.json();
    assert_eq!(json!([rows[0]["requests"], rows[0]["errors"], rows[0]["units"]]), json!([2, 1, {"priced": 34}]));
}

#[tokio::test]
async fn a_settlement_is_recorded_in_dollars_and_as_an_error_even_if_it_had_to_wait() {
    let config =
        "{usage: {folder: usage, meters: [{name: api, by: [user]}]}, prices: {models: {a: {input: 1, output: 1}}}}";
    let setup = Setup::new("rules: [{name: budget, key: user, limit: $50/366d, algorithm: fixed_window}]");
    let gateway = setup.redis(RedisServer::lasting()).with_decisions().config(config).start().await;
    let check = json!({"request": {"url": "http://a/", "headers": {"x-user-id": "ann"}}, "cost": 9, "hold": true});
    let hold = gateway.ask_json("/v1/check", &check).await.json()["hold"].clone();
    gateway.redis().kill();
    assert_eq!(
        gateway.ask_json("/v1/settle", &json!({"hold": hold, "status": 502, "cost": 250_000})).await.status,
        503
    );
    assert_eq!(gateway.metric(r#"penstock_decision_calls_total{result="unavailable"}"#).await, 1.);
    gateway.redis().restart();
    let table = async || gateway.folder.penstock(["usage", "usage"]).await.stdout;
    eventually("it is recorded", async || table().await.contains("$0.25")).await;
    assert_eq!(gateway.folder.penstock(["usage", "usage", "--json"]).await.json()[0]["errors"], 1);
}
