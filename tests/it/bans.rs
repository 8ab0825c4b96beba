//! A client that a rule refuses stays refused for the length of its `ban`.

use crate::harness::{Store, eventually, on_both_stores, pause};

on_both_stores!(
    a_ban_holds_on_every_gateway_and_in_every_tier_until_it_is_removed,
    requests_during_a_ban_do_not_extend_it,
    a_refusal_that_is_due_to_holds_starts_no_ban,
);

async fn a_ban_holds_on_every_gateway_and_in_every_tier_until_it_is_removed(store: Store) {
    let rules = "rules:
      - name: strict
        key: user
        limit: 1/second
        overrides: [{when: {header.x-plan: pro}, limit: 1000/minute}]";
    let fleet = store.fleet(&format!("{rules}\n        ban: 1h")).await;
    let (first, other) = (&fleet[0], fleet.turn(1));
    eventually("a ban starts", async || first.get("/").user("eve").await.status == 429).await;
    pause(1100).await;

    for plan in ["free", "pro"] {
        let reply = other.get("/").user("eve").header("x-plan", plan).await;
        assert_eq!(reply.status, 429);
        assert!((3500..3600).contains(&reply.number("retry-after")), "{reply:?}");
    }
    assert_eq!(other.get("/").user("ada").await.status, 200);

    other.edit_rules(rules).await;
    assert_eq!(other.get("/").user("eve").await.status, 200);
}

async fn requests_during_a_ban_do_not_extend_it(store: Store) {
    let gateway = store.gateway("rules: [{name: strict, limit: 1/500ms, ban: 2s}]").await;
    let mut sent = std::time::Instant::now();
    eventually("a ban starts", async || {
        sent = std::time::Instant::now();
        gateway.get("/").await.status == 429
    })
    .await;
    eventually("the ban ends under steady requests", async || gateway.get("/").await.status == 200).await;
    assert!(sent.elapsed().as_millis() >= 1990);
}

async fn a_refusal_that_is_due_to_holds_starts_no_ban(store: Store) {
    let gateway = store.gateway("rules: [{name: logins, limit: 1/hour, count_status: [401], ban: 1h}]").await;
    let first = gateway.get("/").held().spawn();
    gateway.upstream().holds(1).await;
    assert_eq!(gateway.get("/").await.number("retry-after"), 1);

    gateway.upstream().release();
    assert_eq!(first.await.unwrap().status, 200);
    assert_eq!(gateway.get("/").await.status, 200);
}
