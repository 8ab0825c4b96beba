//! The example that `docs/selling-an-api.md` goes through.

use serde_json::json;

use super::Billing;
use crate::harness::{Fleet, Folder, Store, Upstream, count, crowd, on_both_stores};

on_both_stores!(a_customer_runs_out_of_quota_and_is_given_credits);

const CONFIG: &str = include_str!("../../../config/examples/selling/penstock.yaml");
const RULES: &str = include_str!("../../../rules/examples/selling.yaml.example");
const ACCOUNTS: &str = include_str!("../../../config/examples/selling/accounts.csv");

/// The example with the test's own servers, and without the limit per second, which would make it slow.
async fn shop(store: Store, webhook: &Billing, books: &Folder) -> Fleet {
    let upstream = Upstream::echo();
    let rules = RULES.replace("http://127.0.0.1:3001", &webhook.server.url()).replace("0/second", "00000/second");
    let setup = store.setup(&rules).upstream(&upstream).file("accounts.csv", ACCOUNTS);
    let setup = setup.config(&CONFIG.replace("http://127.0.0.1:3000", &upstream.url())).config("rules: rules");
    let database = format!("sqlite:{}", books.path("books.db").display());
    let fleet = setup.database(&database).fleet(if store == Store::Redis { 2 } else { 1 }).await;
    let import = ["accounts", "import", "accounts.csv", "--config", "penstock.yaml", "--database", &database];
    fleet[0].folder.penstock(import).await.success();
    fleet
}

#[test]
fn the_manual_shows_the_example_as_it_is() {
    let manual = include_str!("../../../docs/selling-an-api.md");
    for file in [CONFIG, RULES] {
        let (_, shown) = file.split_once("\nupstreams:").or(file.split_once("\nrules:")).unwrap();
        assert!(manual.contains(shown), "{shown}");
    }
    assert!(manual.contains(ACCOUNTS));
}

#[tokio::test]
async fn the_example_passes_check_where_it_lies() {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/config/examples/selling/penstock.yaml");
    let output = Folder::new().penstock(["check", "--config", config]).await;
    assert_eq!((output.success(), &*output.stderr), ("ok: 3 rules, 3 tests, 1 upstream\n", ""));
}

async fn a_customer_runs_out_of_quota_and_is_given_credits(store: Store) {
    let (webhook, books) = (Billing::webhook(), Folder::new());
    let fleet = shop(store, &webhook, &books).await;
    assert_eq!((fleet[0].get("/").await.status, fleet[0].get("/signup").await.status), (401, 200));
    assert_eq!(fleet[0].as_key("demo-globex-1").await.status, 200);
    let headers = fleet[0].upstream().last().headers;
    assert!(
        headers["x-account"] == "globex" && headers["x-plan"] == "enterprise" && !headers.contains_key("x-api-key")
    );

    let rush = async || {
        let replies = crowd(1_050, |number| fleet.turn(number).as_key("demo-ann-1")).await;
        (count(&replies, 200), count(&replies, 402))
    };
    assert_eq!(rush().await, (1_000, 50));
    let mut thresholds: Vec<_> = webhook.receives(2).await.iter().map(|it| it["threshold"].as_u64().unwrap()).collect();
    thresholds.sort_unstable();
    assert_eq!(thresholds, [80, 100]);

    let grant = json!({"rule": "monthly", "key": "ann", "amount": 1_000, "id": "ticket-4711"}).to_string();
    for turn in 0..2 {
        let call = fleet.turn(turn).admin.request("POST", "/api/credits").header("content-type", "application/json");
        assert_eq!(call.body(grant.clone()).await.status, 200);
    }
    let own = fleet[0].get("/v1/limits").header("x-api-key", "demo-ann-1").await.json()["limits"][0].clone();
    assert_eq!([&own["used"], &own["remaining"], &own["credits"]], [1_000, 1_000, 1_000]);
    assert_eq!(rush().await, (1_000, 50));
    assert_eq!(webhook.received().len(), 2);
}
