//! The heaviest hitters, from sketches.

#[path = "../../benches/top/zipf.rs"]
mod zipf;

use serde_json::{Value, json};

use crate::harness::{Gateway, Setup, Store, eventually, on_both_stores};

const RULES: &str = "rules: [{name: per-user, key: user, limit: 4/hour}]";

async fn ranks(gateway: &Gateway, query: &str, expected: &[(&str, u64)]) {
    let expected: Value = expected.iter().map(|(key, count)| json!({"key": key, "count": count})).collect();
    let ranked = async || gateway.admin.get(&format!("/api/top?{query}")).await.json()["top"] == expected;
    eventually(&format!("{query} gives {expected}"), ranked).await;
}

on_both_stores!(any_gateway_ranks_the_traffic_of_all);

async fn any_gateway_ranks_the_traffic_of_all(store: Store) {
    let setup = store.setup(RULES).behind_proxy();
    let fleet = setup.fleet(if store == Store::Redis { 2 } else { 1 }).await;
    fleet.at_once(10, |gateway| gateway.get("/a?page=1").user("ann").ip("192.0.2.1")).await;
    fleet.at_once(3, |gateway| gateway.get("//b/").user("bob").ip("2001:db8::1")).await;
    for gateway in fleet.iter() {
        for window in ["1m", "5m", "1h"] {
            ranks(gateway, &format!("by=user&window={window}"), &[("ann", 10), ("bob", 3)]).await;
        }
        ranks(gateway, "by=ip", &[("192.0.2.1", 10), ("2001:db8::/64", 3)]).await;
        ranks(gateway, "by=path", &[("/a", 10), ("/b", 3)]).await;
        ranks(gateway, "by=path&k=1", &[("/a", 10)]).await;
        ranks(gateway, "by=user&only=limited", &[("ann", 6)]).await;
    }
}

#[tokio::test]
async fn in_an_outage_a_gateway_ranks_its_own_traffic_and_shares_it_afterwards() {
    let fleet = Store::Redis.fleet(RULES).await;
    fleet[0].redis().kill();
    fleet[0].get("/").user("ann").passes(2).await;
    ranks(&fleet[0], "by=user", &[("ann", 2)]).await;
    assert_eq!(fleet[0].admin.get("/api/top").await.json()["partial"], true);

    fleet[0].redis().restart();
    ranks(&fleet[1], "by=user&window=5m", &[("ann", 2)]).await;
}

#[tokio::test]
async fn what_goes_to_redis_is_redacted_cut_short_and_expires() {
    let setup: Setup = Store::Redis.setup(RULES).config("identity: {user: header.x-api-key}");
    let fleet = setup.fleet(2).await;
    fleet[0].get(&"/long".repeat(2000)).header("x-api-key", "abc").await;
    ranks(&fleet[1], "by=user&window=1h", &[("sha256:ba7816bf8f01", 1)]).await;
    ranks(&fleet[1], "by=path&window=1h", &[(&format!("{}…", "/long".repeat(24)), 1)]).await;

    let redis = fleet[0].redis();
    let keys: Vec<String> = redis.query("KEYS penstock:v1:top:*");
    assert_eq!(keys.len(), 9, "{keys:?}");
    for key in keys {
        assert!(!key.contains("long") && !key.contains("sha256"), "{key}");
        assert!((1..=4200).contains(&redis.query::<i64>(&format!("TTL {key}"))), "{key}");
        assert!(redis.query::<Vec<Vec<u8>>>(&format!("HVALS {key}")).concat().len() < 200, "{key}");
    }
}

#[test]
fn sketches_find_the_true_top_of_zipf_traffic_and_never_count_too_low() {
    let accuracy = zipf::Traffic { requests: 300_000, keys: 100_000, exponent: 1.0, per_flush: 10_000 }.accuracy();
    assert!(accuracy.found >= 190, "{accuracy:?}");
    assert!(accuracy.errors[0] >= 0.0 && accuracy.errors[zipf::K - 1] < 0.1, "{accuracy:?}");
}
