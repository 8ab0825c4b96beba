//! What one gateway's admin API tells of all of them, and of a request as it would fare now.

use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::harness::{Gateway, Setup, Store, Upstream, eventually, full, on_both_stores};

const ACCOUNTS: &str = "identity: {accounts: {key: header.x-api-key, file: a.csv, unknown: anonymous}}";

async fn named(setup: &Setup, name: &str) -> Gateway {
    setup.clone().config(&format!("name: {name}")).start().await
}

async fn search(gateway: &Gateway, body: Value) -> Value {
    gateway.admin.request("POST", "/api/search").body(body.to_string()).await.json()
}

#[tokio::test]
async fn equal_rules_and_accounts_have_equal_digests_however_their_files_are_laid_out() {
    let rules = "rules: [{name: a, match: {path: /x, method: GET}, limit: 60/minute}, {name: b, limit: 1/hour}]";
    let setup = Store::Redis.setup(rules).config(ACCOUNTS).file("a.csv", "key,account,plan\nk1,ann,pro\nk2,bob,\n");
    let first = named(&setup, "first").await;
    let setup = setup
        .file("rules/rules.yaml", "rules: [{limit: 1/h, name: b}]")
        .file("a.csv", "plan;account;key\n;bob;k2\npro;ann;k1\n");
    let setup = setup.file("rules/more.yaml", "\nrules:\n- {name: a, match: {method: GET, path: /x}, limit: 60/1m}");
    let second = named(&setup, "second").await;
    let list = async || first.admin.get("/api/gateways").await.json()["gateways"].take();
    eventually("both are listed", async || list().await[1]["name"] == "second").await;
    let both = list().await;
    for field in ["rules_digest", "accounts_digest", "version"] {
        assert!(both[0][field].is_string() && both[0][field] == both[1][field], "{both}");
    }
    assert_eq!(second.metric(&format!("penstock_rules_info{{digest={}}}", both[0]["rules_digest"])).await, 1.0);

    second.edit_rules("rules: [{name: b, limit: 2/hour}]").await;
    second.folder.write("a.csv", "key,account,plan\nk1,ann,\nk2,bob,pro\n");
    for field in ["rules_digest", "accounts_digest"] {
        eventually(field, async || list().await[1][field] != both[0][field]).await;
    }
    second.folder.write("rules/rules.yaml", "rules: [{name: b, limit: often}]");
    eventually("the fault shows", async || list().await[1]["last_reload_error"].to_string().contains("often")).await;
    second.stop().await;
    assert_eq!(list().await.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn an_accounts_refusal_outlasts_a_flood_of_strangers_and_its_gateway() {
    let rules = "rules: [{name: closed, limit: 0/hour}]";
    let setup = Store::Redis.setup(rules).behind_proxy().config(ACCOUNTS).file("a.csv", "key,account\nk1,ann\n");
    let (near, far) = (named(&setup, "near").await, named(&setup, "far").await);
    far.get("/orders").header("x-api-key", "k1").await;
    let listed =
        async |scope: &str| near.admin.get(&format!("/api/refusals?scope={scope}")).await.json()["refusals"].take();
    eventually("it is the fleet's", async || listed("fleet").await[0]["gateway"] == "far").await;
    assert_eq!(listed("gateway").await, json!([]));

    let mut stranger = 0_u32;
    eventually("strangers have pushed it off the list", async || {
        stranger += 1;
        let calls = (0..50)
            .map(|host| far.get("/").ip(format!("10.{}.{}.{host}", stranger / 256, stranger % 256)).into_future());
        futures_util::future::join_all(calls).await;
        !listed("fleet").await.to_string().contains("ann")
    })
    .await;
    far.stop().await;
    let refusal = search(&near, json!({"text": "ann"})).await["clients"][0]["refusals"][0].take();
    assert_eq!([&refusal["gateway"], &refusal["rule"], &refusal["request"]], ["far", "closed", "GET /orders"]);
}

on_both_stores!(a_live_explanation_is_the_gateways_own_answer_and_counts_nothing);

async fn a_live_explanation_is_the_gateways_own_answer_and_counts_nothing(store: Store) {
    let rules = "rules:
      - {name: quota, match: {path: /quota}, key: user, limit: 2/month}
      - {name: dear, match: {path: /dear}, limit: 5/hour, cost: 3, ban: 1h}
      - {name: held, match: {path: /held}, limit: 1/hour, count_status: [200], response: {status: 402}}
      - {name: closed, match: {path: /closed}, limit: 0/minute}
      - {name: trial, limit: 1/hour, shadow: true}
      - {name: named, match: {path: /named}, key: header.x-team, if_missing: deny, limit: 9/hour}
      - {name: wall, match: {path: /wall}, action: block}";
    let gateway = store.gateway(rules).await;
    gateway.admin.request("POST", "/api/credits").body(r#"{"rule": "quota", "key": "ann", "amount": 1}"#).await;
    let explain = async |path: &str| {
        let body = json!({"url": path, "headers": ["x-user-id: ann"], "live": true});
        gateway.admin.request("POST", "/api/explain").body(body.to_string()).await.json()
    };
    for (rule, passes) in [("quota", 3), ("dear", 1), ("held", 1), ("closed", 0), ("named", 0), ("wall", 0)] {
        for turn in 0..5 {
            let path = format!("/{rule}");
            let (_, told) = (explain(&path).await, explain(&path).await);
            assert_eq!(told["status"], gateway.get(&path).user("ann").await.status, "{told}");
            assert_eq!(told["rule"], if turn < passes { Value::Null } else { rule.into() }, "{told}");
        }
    }
    gateway.admin.request("PUT", "/api/bans").body(r#"{"field": "user", "value": "ann", "for": "1h"}"#).await;
    assert_eq!(explain("/").await["status"], 403);
}

#[tokio::test]
async fn a_key_of_several_fields_is_only_its_own_accounts() {
    let rules = "rules: [{name: projects, key: [account, header.x-project], limit: 1/hour, ban: 1h}]";
    let gateway =
        Setup::new(rules).config(ACCOUNTS).file("a.csv", "key,account\nk1,Initech\nk2,Initech Labs\n").start().await;
    gateway.get("/").header("x-api-key", "k2").header("x-project", "web").passes(2).await;
    gateway.get("/").header("x-api-key", "k1").header("x-project", "Labs app").await;
    for (account, key, refusals) in [("Initech", "Initech Labs app", 0), ("Initech Labs", "Initech Labs web", 1)] {
        let client = search(&gateway, json!({"text": account})).await["clients"][0].take();
        let [counters, found] = ["counters", "refusals"].map(|list| client[list].as_array().unwrap());
        assert_eq!((counters.len(), &counters[0]["key"], found.len()), (1, &json!(key), refusals), "{client}");
    }
}

#[tokio::test]
async fn a_key_in_place_of_a_name_bans_its_account_and_is_never_shown() {
    let gateway = Setup::new("rules: []").config(ACCOUNTS).file("a.csv", "key,account\nsk-secret,ann\n").start().await;
    for field in ["account", "user"] {
        let body = json!({"field": field, "value": "sk-secret", "for": "1h"});
        let ban = gateway.admin.request("PUT", "/api/bans").body(body.to_string()).await.json();
        assert_eq!([&ban["field"], &ban["value"]], ["account", "ann"]);
        assert_eq!(gateway.get("/").header("x-api-key", "sk-secret").await.status, 403);
        assert_eq!(
            gateway.admin.request("DELETE", &format!("/api/bans?field={field}&value=sk-secret")).await.status,
            204
        );
    }
    assert!(!gateway.process.log().contains("sk-secret"));
}

#[tokio::test]
async fn a_search_sends_a_look_up_service_only_hashes_and_finds_a_user_while_that_is_down() {
    let asked = Arc::new(Mutex::new(String::new()));
    let notes = asked.clone();
    let service = Upstream::with(move |request| {
        let notes = notes.clone();
        async move {
            let question = request.into_body().collect().await.unwrap().to_bytes();
            notes.lock().unwrap().push_str(str::from_utf8(&question).unwrap());
            http::Response::builder().status(404).body(full("")).unwrap()
        }
    });
    let accounts =
        format!("identity: {{accounts: {{key: header.x-api-key, url: '{}', unknown: anonymous}}}}", service.url());
    let rules = "rules: [{name: users, key: user, limit: 9/hour}, {name: teams, key: account.parent, limit: 9/hour}]";
    let gateway = Setup::new(rules).config(&accounts).start().await;
    assert_eq!(search(&gateway, json!({"text": "sk-mistyped"})).await["clients"], json!([]));
    let asked = asked.lock().unwrap().clone();
    assert!(asked.contains("key_sha256") && !asked.contains("mistyped"), "{asked}");

    gateway.get("/").user("ann").await;
    service.stop().await;
    assert_eq!(search(&gateway, json!({"text": "ann"})).await["clients"][0]["field"], "user");
    assert_eq!(search(&gateway, json!({"text": "nobody"})).await["status"], 503);
}
