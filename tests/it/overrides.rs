//! Changing one client's limit for a while.

use serde_json::{Value, json};

use crate::database::Database;
use crate::harness::{Gateway, RedisServer, Reply, Setup, Store, assert_mentions, eventually, on_both_stores};

const RULES: &str = "rules:
  - {name: hourly, match: {path: /}, key: user, limit: 2/hour, algorithm: sliding_window_log}
  - {name: monthly, match: {path: /month}, key: user, limit: 2/month}
  - {name: at-once, match: {path: /slow}, key: user, concurrency: 1}";

async fn put(gateway: &Gateway, body: Value) -> Reply {
    gateway.admin.request("PUT", "/api/overrides").body(body.to_string()).await
}

async fn listed(gateway: &Gateway) -> Value {
    gateway.admin.get("/api/overrides").await.json()["overrides"].take()
}

async fn comes_to_have(gateway: &Gateway, rule: &str, limit: u64) {
    let usage = async || gateway.admin.get(&format!("/api/usage?rule={rule}&key=ann")).await.json();
    eventually("the limit has changed", async || usage().await["limit"] == limit).await;
}

on_both_stores!(an_override_keeps_what_was_used_reaches_every_gateway_and_ends);

async fn an_override_keeps_what_was_used_reaches_every_gateway_and_ends(store: Store) {
    let fleet = store.fleet(RULES).await;
    let (first, other) = (fleet.turn(0), fleet.turn(1));
    for (rule, path) in [("hourly", "/"), ("monthly", "/month")] {
        let calls = |user| other.get(path).user(user).passes(9);
        assert_eq!(calls("ann").await, 2);
        let made = put(first, json!({"rule": rule, "key": "ann", "times": 2.5, "for": "2h", "reason": "a launch"}))
            .await
            .json();
        assert_eq!(
            [&made["key"], &made["times"], &made["ends_in"], &made["in_force"]],
            [&json!("ann"), &json!(2.5), &json!(7200), &json!(true)]
        );
        comes_to_have(other, rule, 5).await;
        assert_eq!([calls("ann").await, calls("bob").await], [3, 2]);

        assert_eq!(put(first, json!({"rule": rule, "key": ["ann"], "limit": 6, "for": 60})).await.status, 200);
        comes_to_have(other, rule, 6).await;
        assert_eq!(calls("ann").await, 1);
        assert_eq!(listed(other).await[0]["limit"], "6");

        let end = || other.admin.request("DELETE", &format!("/api/overrides?rule={rule}&key=ann"));
        assert_eq!([end().await.status, end().await.status], [204, 404]);
        comes_to_have(first, rule, 2).await;
        assert_eq!(listed(first).await, json!([]));
    }
    assert_mentions(&first.process.logged("a limit was overridden").await, &["ann", "a launch", "2.5"]);
}

#[tokio::test]
async fn one_changes_concurrency_lifts_a_limit_and_ends_by_itself() {
    let gateway = Gateway::with_memory(RULES).await;
    put(&gateway, json!({"rule": "at-once", "key": "ann", "limit": 2, "for": "1h"})).await;
    let held = [(); 2].map(|()| gateway.get("/slow").user("ann").held().spawn());
    gateway.upstream().holds(2).await;
    assert_eq!(gateway.get("/slow").user("ann").await.status, 429);
    drop(held);

    put(&gateway, json!({"rule": "hourly", "key": "ann", "limit": "unlimited", "for": "1h"})).await;
    assert_eq!(gateway.get("/").user("ann").passes(20).await, 20);
    put(&gateway, json!({"rule": "hourly", "key": "ann", "limit": "0/hour", "for": "1s"})).await;
    eventually("it has ended", async || gateway.get("/").user("ann").await.status == 200).await;
    assert_eq!(listed(&gateway).await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn one_that_would_change_nothing_is_refused_with_the_cause() {
    let rules = "rules:
      - {name: plans, key: account, limit: 2/hour, overrides: [{when: {account.plan: gold}, limit: unlimited}]}
      - {name: at-once, concurrency: 1}";
    let setup = Setup::new(rules).config("identity: {accounts: {key: header.x-api-key, file: a.csv}}");
    let gateway = setup.file("a.csv", "key,account,plan\nsk-secret,ann,free\nsk-other,bob,gold\n").start().await;
    for (mut body, status, cause) in [
        (json!({"key": "ann"}), 400, "either limit or times"),
        (json!({"key": "ann", "times": 2, "limit": 5}), 400, "either limit or times"),
        (json!({"key": "ann", "times": 0}), 400, "above 0"),
        (json!({"key": "ann", "limit": "$5"}), 400, "not in dollars"),
        (json!({"key": "sk-secret", "times": 2}), 400, "not its API key"),
        (json!({"key": "anne", "times": 2}), 404, "no such account"),
        (json!({"key": "bob", "times": 2}), 409, "no limit"),
        (json!({"rule": "at-once", "key": "192.0.2.1", "limit": "5/second"}), 400, "not a rate"),
    ] {
        body["rule"] = body.get("rule").cloned().unwrap_or("plans".into());
        body["for"] = "1h".into();
        let reply = put(&gateway, body).await;
        assert!(reply.status == status && reply.text().contains(cause), "{reply:?}");
    }
    assert!(listed(&gateway).await == json!([]) && !gateway.process.log().contains("sk-secret"));
}

#[tokio::test]
async fn one_outlasts_a_kill_and_a_renaming_and_can_be_ended_when_its_rule_is_gone() {
    let gateway = Gateway::with_memory(RULES).await;
    let id = put(&gateway, json!({"rule": "hourly", "key": "ann", "times": 3, "for": "1h"})).await.json()["id"].take();
    let gateway = gateway.kill_and_restart().await;
    gateway.edit_rules(&RULES.replace("name: hourly", "name: renamed, renamed_from: hourly")).await;
    assert_eq!(gateway.get("/").user("ann").passes(9).await, 6);

    gateway.edit_rules("rules: []").await;
    assert_eq!(listed(&gateway).await[0]["in_force"], false);
    let end = format!("/api/overrides?rule=hourly&id={}", id.as_str().unwrap());
    assert_eq!(gateway.admin.request("DELETE", &end).await.status, 204);
}

#[tokio::test]
async fn a_redis_that_has_forgotten_one_is_put_right_from_the_database() {
    let database = Database::postgres();
    let setup = Setup::new(RULES).redis(RedisServer::start()).database(&database.url());
    let gateway = setup.start().await;
    put(&gateway, json!({"rule": "hourly", "key": "ann", "limit": "7/hour", "for": "1h"})).await;
    gateway.redis().query::<()>("FLUSHALL");
    assert_eq!(setup.start().await.get("/").user("ann").passes(9).await, 7);
    eventually("Redis has it", async || gateway.redis().query::<u64>("ZCARD penstock:v1:{overrides}:by-hand") == 1)
        .await;
}

/// The binary wrote the fixture.
#[tokio::test]
async fn version_3_of_the_books_and_an_override_in_redis_open_whole() {
    let data = crate::harness::Folder::new();
    data.write("books.db", include_bytes!("../data/books/books-3.db"));
    let database = rusqlite::Connection::open(data.path("books.db")).unwrap();
    // An override lasts a year at most.
    database.execute("UPDATE penstock_overrides SET ends = 4102444800000", []).unwrap();
    drop(database);
    let gateway = Setup::new(RULES).data(&data).start().await;
    assert_eq!(gateway.get("/").user("ann").passes(9).await, 6);

    let (id, redis) = (listed(&gateway).await[0]["id"].take(), RedisServer::start());
    let stored = json!({"rule": "hourly", "id": id, "key": "ann", "limit": "4/hour", "reason": null, "ends": 4_102_444_800_000_u64});
    let (shelf, target) = ("penstock:v1:{overrides}", format!("hourly:{}", id.as_str().unwrap()));
    redis.query::<()>(&format!("MSET {shelf}:override:{target} {stored} {shelf}:version 1"));
    redis.query::<()>(&format!("ZADD {shelf}:by-hand 4102444800000 {target}"));
    assert_eq!(Setup::new(RULES).redis(redis).start().await.get("/").user("ann").passes(9).await, 4);
}

#[tokio::test]
async fn a_client_without_a_limit_can_be_reset() {
    let gateway = Gateway::with_memory(RULES).await;
    let (calls, usage) = (|| gateway.get("/").user("ann").passes(3), "/api/usage?rule=hourly&key=ann");
    assert_eq!(calls().await, 2);
    put(&gateway, json!({"rule": "hourly", "key": "ann", "limit": "unlimited", "for": "1h"})).await;
    assert_eq!(
        [gateway.admin.get(usage).await.status, gateway.admin.request("DELETE", usage).await.status],
        [409, 204]
    );
    assert_eq!(gateway.admin.request("DELETE", "/api/overrides?rule=hourly&key=ann").await.status, 204);
    assert_eq!(calls().await, 2);
}
