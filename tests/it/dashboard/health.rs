//! Signing in, and what the page says when something is wrong.

use super::{PLANS, open, url, with_accounts};
use crate::harness::{Browser, Setup, Signal, Store, Upstream};

#[tokio::test]
async fn a_wrong_token_and_one_with_a_control_character_are_asked_for_again() {
    let setup = Setup::new("rules: [{name: quota, limit: 2/hour}]");
    let gateway = setup.env("PENSTOCK_ADMIN_TOKEN", "open-sesame").start().await;
    let browser = open(&gateway, "rules").await;
    browser.sees("#sign-in", "needs its admin token").await;
    browser.types("#token", format!("wrong{}", Browser::ENTER)).await;
    browser.sees("#sign-in", "not accepted").await;
    browser.evaluate(r"document.querySelector('#token').value = 'open\0sesame'").await;
    browser.types("#token", Browser::ENTER).await;
    browser.sees("#sign-in", "control character").await;
    browser.types("#token", format!("open-sesame{}", Browser::ENTER)).await;
    browser.sees("#health", "1 rule live").await;
    browser.sees("#rules", "quota").await;
    assert!(browser.errors().await.as_array().unwrap().iter().all(|error| error.to_string().contains("401")));
}

#[tokio::test]
async fn faults_are_at_the_top_of_every_view_with_their_causes() {
    let gateway = with_accounts(Store::Redis, PLANS).config("store: {on_failure: deny}").start().await;
    let browser = open(&gateway, "").await;
    browser.sees("#top", "all gateways").await;
    gateway.edit_config("workers: 3").await;
    browser.sees("#alerts", "the change to workers").await;

    gateway.folder.write("rules/rules.yaml", PLANS.replace("2/hour", "2/<b>hour"));
    gateway.folder.write("accounts.csv", "key,account\nsame,acme\nsame,globex\n");
    gateway.redis().kill();
    browser.sees("#top", "this gateway only").await;
    for (view, text) in [
        ("client?field=account&value=acme", "Its counters can't be read"),
        ("bans", "Redis is unavailable"),
        ("rule?name=quota", "What it says"),
        ("try", "Try a request"),
    ] {
        browser.visits(&url(&gateway, view)).await;
        browser.sees("main", text).await;
        for cause in ["<b>hour", "accounts.csv", "Under every limit, this gateway answers 503."] {
            browser.sees("#alerts", cause).await;
        }
    }
    browser.searches("nobody").await;
    browser.sees("#search-results", "Redis is unavailable").await;

    gateway.folder.write("rules/rules.yaml", PLANS);
    browser.misses("#alerts", "<b>hour").await;
}

#[cfg(feature = "kafka")]
#[tokio::test]
async fn a_broker_that_is_behind_is_at_the_top() {
    let absent = crate::harness::Port::reserve();
    let kafka = format!("{{brokers: ['127.0.0.1:{}'], options: {{message.timeout.ms: '500'}}}}", absent.number);
    let usage = format!("usage: {{folder: usage, flush: 1s, meters: [{{name: all}}], kafka: {kafka}}}");
    let gateway = Setup::new("rules: []").config(&usage).start().await;
    gateway.get("/").await;
    let browser = open(&gateway, "bans").await;
    browser.sees("#alerts", "Kafka is behind").await;
    browser.finds("document.querySelector('#alerts pre').innerText.length > 0").await;
}

#[tokio::test]
async fn a_page_that_has_lost_its_gateway_hides_its_numbers_until_it_is_back() {
    let gateway = Setup::new("rules: []").start().await;
    let browser = open(&gateway, "").await;
    browser.sees("#traffic", "Allowed").await;
    gateway.process.signal(Signal::STOP);
    browser.sees("#alerts", "does not answer").await;
    assert_eq!(browser.evaluate("document.querySelector('main').checkVisibility()").await, false);
    gateway.process.signal(Signal::CONT);
    browser.sees("#traffic", "Allowed").await;
    browser.misses("#alerts", "does not answer").await;

    drop(gateway);
    browser.sees("#health", "Not live").await;
    browser.misses("#traffic", "").await;
}

#[tokio::test]
async fn a_look_up_service_that_fails_is_at_the_top() {
    // An echo is no account.
    let service = Upstream::echo();
    let accounts = format!("identity: {{accounts: {{key: header.x-api-key, url: '{}'}}}}", service.url());
    let gateway = Setup::new(PLANS).config(&accounts).start().await;
    assert_eq!(gateway.get("/").header("x-api-key", "k").await.status, 503);
    let browser = open(&gateway, "").await;
    browser.sees("#alerts", "The look-up service has failed").await;
    browser.sees("#alerts", "not an account").await;
}

#[tokio::test]
async fn credits_whose_rule_was_dropped_before_the_start_are_a_fault() {
    let setup = Setup::new("rules: [{name: quota, key: user, limit: 0/month}]");
    let gateway = setup.start().await;
    let grant = r#"{"rule": "quota", "key": "ada", "amount": 5}"#;
    assert_eq!(gateway.admin.request("POST", "/api/credits").body(grant).await.status, 200);
    let folder = gateway.stop().await;
    folder.write("rules/rules.yaml", "rules: []");
    let gateway = setup.start_in(folder).await;
    open(&gateway, "").await.sees("#alerts", "retired: [quota]").await;
}
