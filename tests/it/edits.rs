//! Usage carries over when a limit is edited or a client changes tier.

use crate::counting::{WINDOW_ALGORITHMS, rule_per_algorithm};
use crate::harness::{Store, clear_of_the_hour, on_both_stores};

on_both_stores!(
    a_raised_limit_applies_at_once_to_the_same_usage,
    a_new_window_starts_afresh,
    a_lowered_limit_refuses_for_one_window_at_most,
    a_spent_rule_stays_spent_while_others_change,
    a_client_takes_its_usage_from_tier_to_tier,
    a_tier_and_a_path_cost_share_one_counter,
);

async fn a_raised_limit_applies_at_once_to_the_same_usage(store: Store) {
    let gateway = store.gateway(&rule_per_algorithm("limit: 10/hour")).await;
    clear_of_the_hour().await;
    for algorithm in WINDOW_ALGORITHMS {
        assert_eq!(gateway.passes(&format!("/{algorithm}"), 12).await, 10, "{algorithm}");
    }
    gateway.edit_rules(&rule_per_algorithm("limit: 15/hour")).await;
    for algorithm in WINDOW_ALGORITHMS {
        let reply = gateway.get(&format!("/{algorithm}")).await;
        let standing = (reply.status, reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining"));
        assert_eq!(standing, (200, 15, 4), "{algorithm}");
    }
}

async fn a_new_window_starts_afresh(store: Store) {
    let gateway = store.gateway("rules: [{name: all, limit: 2/hour}]").await;
    assert_eq!(gateway.passes("/", 3).await, 2);
    gateway.edit_rules("rules: [{name: all, limit: 2/second}]").await;
    let reply = gateway.get("/").await;
    assert_eq!((reply.status, reply.number("x-ratelimit-remaining"), reply.number("x-ratelimit-reset")), (200, 1, 1));
}

async fn a_lowered_limit_refuses_for_one_window_at_most(store: Store) {
    let gateway = store.gateway("rules: [{name: all, limit: 1000/minute, cost: 1000}]").await;
    assert_eq!(gateway.get("/").await.status, 200);
    gateway.edit_rules("rules: [{name: all, limit: 10/minute}]").await;
    let reply = gateway.get("/").await;
    assert_eq!((reply.status, reply.number("x-ratelimit-limit")), (429, 10));
    assert!(reply.number("retry-after") <= 60, "{reply:?}");
}

async fn a_spent_rule_stays_spent_while_others_change(store: Store) {
    let (spent, other) = ("{name: spent, limit: 2/hour}", "{name: other, limit: 50/hour}");
    let gateway = store.gateway(&format!("rules: [{spent}, {other}]")).await;
    assert_eq!(gateway.passes("/", 2).await, 2);

    for (file, rules) in [
        ("rules/rules.yaml", format!("rules: [{other}, {spent}]")),
        ("rules/added.yaml", "rules: [{name: added, limit: 9/minute}]".to_owned()),
        ("rules/rules.yaml", format!("rules: [{{name: other, limit: 60/day}}, {spent}]")),
        ("rules/rules.yaml", "rules: [{name: spent, limit: 2 per hour, match: {method: GET}}]".to_owned()),
    ] {
        gateway.edit(file, rules).await;
        assert_eq!(gateway.get("/").await.json()["violated-policies"][0], "spent");
    }
    std::fs::rename(gateway.folder.path("rules/rules.yaml"), gateway.folder.path("rules/moved.yaml")).unwrap();
    gateway.edit("rules/added.yaml", "rules: []").await;
    gateway.metric_reaches("penstock_rules", 1.0).await;
    assert_eq!(gateway.get("/").await.status, 429);
}

const PLANS: &str = "rules:
  - name: plans
    key: user
    limit: 3/hour
    overrides:
      - {when: {header.x-plan: pro}, limit: 20/hour}
      - {when: {header.x-plan: staff}, limit: unlimited}
      - {when: {path: /search}, cost: 3}";

async fn a_client_takes_its_usage_from_tier_to_tier(store: Store) {
    let fleet = store.fleet(PLANS).await;
    let on_plan = |turn, plan| fleet.turn(turn).get("/").user("ada").header("x-plan", plan);
    assert_eq!(on_plan(0, "free").passes(30).await, 3);

    let upgraded = on_plan(0, "pro").await;
    assert_eq!((upgraded.number("x-ratelimit-limit"), upgraded.number("x-ratelimit-remaining")), (20, 16));
    assert_eq!(on_plan(1, "free").await.status, 429);
    assert_eq!(on_plan(1, "staff").passes(25).await, 25);
    assert_eq!(on_plan(1, "pro").passes(25).await, 16);
}

async fn a_tier_and_a_path_cost_share_one_counter(store: Store) {
    let gateway = store.gateway(PLANS).await;
    let pro = |path| gateway.get(path).user("ada").header("x-plan", "pro");
    assert_eq!(pro("/search").passes(10).await, 6);
    assert_eq!(pro("/").passes(10).await, 2);
}
