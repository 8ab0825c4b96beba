//! `scope: gateway` counts a rule in each gateway's own memory.

use super::{FALLBACKS, used};
use crate::harness::{RedisServer, Setup, Store, check_rules, count};

const OWN: &str = "{name: own, key: user, scope: gateway, limit: 5/day, algorithm: sliding_window_log}";

#[tokio::test]
async fn each_gateway_has_the_whole_limit_and_needs_no_redis() {
    let fleet = Store::Redis.fleet(&format!("rules: [{OWN}]")).await;
    assert_eq!(fleet[0].get("/").user("ada").passes(7).await, 5);
    assert_eq!((used(&fleet[0], "own", "ada").await, used(&fleet[1], "own", "ada").await), (5.into(), 0.into()));
    assert!(fleet[0].redis().counters("own").is_empty());

    fleet[0].redis().kill();
    assert_eq!(fleet[1].get("/").user("ada").passes(7).await, 5);
    assert_eq!(fleet[1].admin.request("DELETE", "/api/usage?rule=own&key=ada").await.status / 100, 2);
    assert_eq!((fleet[1].get("/").user("ada").passes(7).await, fleet.metric(FALLBACKS).await), (5, 0.));
}

#[tokio::test]
async fn beside_a_shared_rule_a_request_is_charged_under_both_or_neither() {
    let shared = "{name: shared, key: user, limit: 8/hour, algorithm: sliding_window_log}";
    let fleet = Store::Redis.fleet(&format!("rules: [{OWN}, {shared}]")).await;
    assert_eq!(count(&fleet[0].get("/").user("ada").at_once(20).await, 200), 5);
    assert_eq!(fleet[1].get("/").user("ada").passes(6).await, 3);
    assert_eq!((used(&fleet[1], "own", "ada").await, used(&fleet[1], "shared", "ada").await), (3.into(), 8.into()));
}

#[tokio::test]
async fn permits_are_each_gateways_own_and_come_back() {
    let rules = "rules: [{name: own, key: global, scope: gateway, concurrency: 1}]";
    let fleet = Setup::new(rules).redis(RedisServer::start()).fleet(2).await;
    let held = [0, 1].map(|index| fleet[index].get("/").held().spawn());
    fleet[0].upstream().holds(2).await;
    assert_eq!(fleet[0].get("/").await.status, 429);
    fleet[0].upstream().release();
    for request in held {
        request.await.unwrap();
    }
    assert_eq!(fleet[0].passes("/", 3).await, 3);
}

#[tokio::test]
async fn what_needs_the_whole_fleet_is_refused() {
    let checked = check_rules("rules: [{name: own, scope: gateway, limit: 5/day, overage: true}]").await;
    assert!(checked.failure().contains("scope: gateway"));
    let gateway = Store::Redis.gateway(&format!("rules: [{OWN}]")).await;
    let granted =
        gateway.admin.request("POST", "/api/credits").body(r#"{"rule": "own", "key": "ada", "amount": 5}"#).await;
    assert!(granted.status == 400 && granted.text().contains("scope: gateway"));
}
