//! Busy counters are decided from leases, and counting stays exact.

use futures_util::future::join_all;

use super::{FALLBACKS, used};
use crate::harness::{Gateway, PostgresServer, RedisServer, Setup, clear_of_the_hour, count, crowd, eventually, pause};

const LEASES: &str = "penstock_leases";
const CALLS: &str = "penstock_store_calls_total";

fn rule(limit: &str, more: &str) -> String {
    format!("rules: [{{name: busy, key: user, limit: {limit}, algorithm: fixed_window{more}}}]")
}

fn on_redis(rules: &str) -> Setup {
    Setup::new(rules).redis(RedisServer::start())
}

async fn passes(gateway: &Gateway, requests: usize) -> usize {
    let replies = crowd(requests, |_| gateway.get("/").user("ada")).await;
    assert_eq!(count(&replies, 200) + count(&replies, 429), requests);
    count(&replies, 200)
}

/// The bytes of the one counter's value. Each lease adds 31.
fn stored(redis: &RedisServer) -> usize {
    let keys: Vec<String> = redis.query("KEYS *:busy:fw:*");
    keys.first().map_or(0, |key| redis.query(&format!("STRLEN {key}")))
}

/// Sends requests until the gateway has a lease, and tells how many passed.
async fn get_busy(gateway: &Gateway) -> usize {
    let (before, mut passed) = (stored(gateway.redis()).max(12), 0);
    eventually("the gateway has a lease", async || {
        passed += passes(gateway, 5).await;
        stored(gateway.redis()) > before
    })
    .await;
    passed
}

async fn saturate(gateways: &[Gateway], each: usize) -> usize {
    join_all(gateways.iter().map(|gateway| passes(gateway, each))).await.into_iter().sum()
}

async fn is_exact_when_one_falls_idle(setup: Setup) {
    clear_of_the_hour().await;
    let fleet = setup.fleet(3).await;
    let passed = saturate(&fleet, 400).await;
    eventually("the leases are back", async || fleet.metric(LEASES).await == 0.).await;
    let passed = passed + get_busy(&fleet[0]).await + saturate(&fleet[1..], 600).await;
    assert_eq!((passed, fleet.metric(FALLBACKS).await), (2_000, 0.));
    eventually("what was served is counted", async || used(&fleet[1], "busy", "ada").await == 2_000).await;
}

#[tokio::test]
async fn three_gateways_pass_exactly_a_short_limit_though_one_falls_idle() {
    is_exact_when_one_falls_idle(on_redis(&rule("2000/hour", ""))).await;
}

#[tokio::test]
async fn three_gateways_pass_exactly_a_quota_though_one_falls_idle() {
    is_exact_when_one_falls_idle(on_redis(&rule("2000/month", ""))).await;
}

#[tokio::test]
async fn the_same_holds_with_a_database() {
    let postgres = PostgresServer::start();
    is_exact_when_one_falls_idle(on_redis(&rule("2000/month", "")).database(&postgres.url())).await;
}

#[tokio::test]
async fn a_request_waits_for_the_lease_of_an_idle_gateway_and_is_not_refused() {
    clear_of_the_hour().await;
    let fleet = on_redis(&rule("100000/hour", "")).with_decisions().fleet(2).await;
    let rest = 100_000 - get_busy(&fleet[0]).await;
    let check = format!(r#"{{"request": {{"url": "http://a/", "headers": {{"x-user-id": "ada"}}}}, "cost": {rest}}}"#);
    let answer = fleet[1].decisions.request("POST", "/v1/check").body(check).await.json();
    assert_eq!(answer["allowed"], true, "{answer}");
    assert_eq!(saturate(&fleet, 10).await, 0);
}

#[tokio::test]
async fn a_stop_and_a_reload_lose_nothing_of_a_lease() {
    clear_of_the_hour().await;
    let mut fleet = Vec::from_iter(on_redis(&rule("2000/hour", "")).fleet(3).await);
    let leaving = fleet.remove(0);
    let mut passed = get_busy(&leaving).await;
    leaving.stop().await;
    assert_eq!(used(&fleet[0], "busy", "ada").await, passed);

    passed += get_busy(&fleet[0]).await;
    let edited = rule("2000/hour", ", message: Enough.");
    passed += tokio::join!(fleet[0].edit_rules(&edited), saturate(&fleet, 1_200)).1;
    assert_eq!(passed, 2_000);
}

#[tokio::test]
async fn a_killed_gateways_lease_counts_as_used() {
    clear_of_the_hour().await;
    let mut fleet = Vec::from_iter(on_redis(&rule("2000/hour", "")).fleet(2).await);
    let passed = get_busy(&fleet[0]).await;
    fleet.remove(0).kill();
    let passed = passed + saturate(&fleet, 2_100).await;
    assert!((1_980..=2_000).contains(&passed), "{passed}");
    assert_eq!(used(&fleet[0], "busy", "ada").await, 2_000);
}

#[tokio::test]
async fn a_hot_key_costs_redis_few_calls_and_the_headers_still_count_down() {
    clear_of_the_hour().await;
    let gateway = on_redis(&rule("1000000/hour", "")).start().await;
    let mut passed = get_busy(&gateway).await + passes(&gateway, 500).await;
    let calls = gateway.metric(CALLS).await;
    passed += gateway.get("/").user("ada").passes(1_000).await;
    assert!(gateway.metric(CALLS).await - calls < 250.);
    let remaining = gateway.get("/").user("ada").await.number("x-ratelimit-remaining") as usize;
    assert!((1_000_000 - passed - 1).abs_diff(remaining) <= 10_000, "{remaining} remain after {passed}");
    eventually("all is counted", async || used(&gateway, "busy", "ada").await == passed + 1).await;
}

#[tokio::test]
async fn a_lowered_limit_and_a_reset_at_another_gateway_end_a_lease() {
    clear_of_the_hour().await;
    let fleet = on_redis(&rule("1000000/hour", "")).fleet(2).await;
    get_busy(&fleet[0]).await;
    fleet[1].admin.request("DELETE", "/api/usage?rule=busy&key=ada").await;
    pause(1_000).await;
    assert_eq!(fleet[0].get("/").user("ada").await.number("x-ratelimit-remaining"), 999_999);

    get_busy(&fleet[0]).await;
    fleet[0].edit_rules(&rule("5/hour", "")).await;
    assert_eq!(passes(&fleet[0], 5).await, 0);
}

#[tokio::test]
async fn a_request_that_another_rule_refuses_spends_nothing_of_a_lease() {
    clear_of_the_hour().await;
    let rules = "rules:
      - {name: busy, key: user, limit: 100000/hour, algorithm: fixed_window}
      - {name: rare, match: {path: /rare}, key: query.n, limit: 1/hour}";
    let gateway = on_redis(rules).start().await;
    let passed = get_busy(&gateway).await;
    let replies = crowd(200, |n| gateway.get(&format!("/rare?n={}", n / 2)).user("ada")).await;
    assert_eq!(count(&replies, 200), 100);
    gateway.metric_reaches(LEASES, 0.).await;
    assert_eq!(used(&gateway, "busy", "ada").await, passed + 100);
}

#[tokio::test]
async fn a_quota_is_refunded_what_a_lease_gave_to_requests_that_the_gateway_failed() {
    let gateway = on_redis(&rule("100000/month", "")).start().await;
    let passed = get_busy(&gateway).await;
    gateway.upstream().stop().await;
    assert_eq!(count(&crowd(50, |_| gateway.get("/").user("ada")).await, 502), 50);
    gateway.metric_reaches(LEASES, 0.).await;
    assert_eq!(used(&gateway, "busy", "ada").await, passed);
}
