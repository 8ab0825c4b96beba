//! Finding a client, and reading its page.

use super::{PLANS, as_account, open, url, with_accounts};
use crate::harness::{Browser, Gateway, Setup, Store};

#[tokio::test]
async fn a_client_refused_by_its_second_rule_is_freed_by_keyboard_alone() {
    let gateway = Gateway::with_memory("rules: [{name: first, limit: 100/hour}, {name: second, limit: 2/hour}]").await;
    let browser = open(&gateway, "").await;
    assert_eq!(gateway.passes("/orders", 5).await, 2);
    browser.types("#top li a", Browser::ENTER).await;
    browser.sees("#verdict", "Refused by second").await;
    browser.sees(".counter:first-child[data-rule=second]", "2 of 2 used").await;
    browser.sees(".counter:last-child[data-rule=first]", "of 100 used").await;
    for text in ["second", "The limit is used up.", "3 times", "GET /orders"] {
        browser.sees("#refusals", text).await;
    }

    // From the top of the view, past the ban, the rule's link, the limit and the credits.
    browser.presses(format!("{}{}", Browser::TAB.to_string().repeat(5), Browser::ENTER)).await;
    browser.sees("dialog", "Reset this counter?").await;
    browser.presses(format!("{}{}", Browser::TAB, Browser::ENTER)).await;
    browser.sees("#outcome", "Reset 127.0.0.1 under second.").await;
    browser.sees("#verdict", "That limit has room again").await;
    assert_eq!(gateway.get("/").await.status, 200);
    assert!(gateway.process.logged("reset through the admin API").await.contains("second"));

    browser.goes_back().await;
    browser.sees("h1", "Overview").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_key_opens_its_account_and_reaches_no_address_history_storage_or_log() {
    let gateway = with_accounts(Store::Memory, PLANS).start().await;
    let browser = open(&gateway, "").await;
    assert_eq!(as_account(&gateway, "globex").passes(3).await, 3);
    browser.sees("h1", "Overview").await;
    browser.presses(format!("/sk-globex-secret{}", Browser::ENTER)).await;
    browser.sees("h1", "globex").await;
    browser.sees("#limits", "of 50 used").await;
    browser.sees("#limits", "if account.plan is pro").await;
    browser.sees("#verdict", "Not being refused").await;
    assert_eq!(browser.evaluate("location.hash").await, "#/client?field=account&value=globex");

    browser.searches("sk-globex-secrte").await;
    browser.sees("#search-results", "No client matches").await;
    let traces = "JSON.stringify([navigation.entries().map(it => it.url), performance.getEntries().map(it => it.name),
        sessionStorage, localStorage, document.title, document.documentElement.outerHTML])";
    assert!(!browser.evaluate(traces).await.to_string().contains("sk-globex"));
    assert!(!gateway.process.log().contains("sk-globex"));

    browser.reloads().await;
    browser.sees("#limits", "of 50 used").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_tier_that_only_a_request_tells_is_listed_with_its_condition() {
    let rules =
        "rules: [{name: tiers, key: user, limit: 1/hour, overrides: [{when: {header.x-plan: pro}, limit: 3/hour}]}]";
    let gateway = Gateway::with_memory(rules).await;
    let browser = open(&gateway, "client?field=user&value=ann").await;
    let ann = gateway.get("/").user("ann").header("x-plan", "pro");
    assert_eq!(ann.clone().passes(2).await, 2);
    browser.sees(".tier", "2 of 3 used").await;
    browser.sees(".tier", "3/hour if header.x-plan is pro").await;
    browser.sees(".tier", "1/hour by default").await;
    browser.sees("#verdict", "Not being refused").await;

    assert_eq!(ann.passes(2).await, 1);
    browser.sees(".tier:nth-child(2)", "last refused in this tier").await;
    browser.sees("#verdict", "3 of 3").await;
}

#[tokio::test]
async fn fingerprints_ids_and_anonymous_callers_get_their_standing_or_a_reason() {
    let setup = Setup::new("rules: [{name: keyed, key: user, limit: 9/hour, algorithm: sliding_window_log}]");
    let gateway = setup.config("{identity: {user: header.x-api-key}, log: {access: access.log}}").start().await;
    let browser = open(&gateway, "").await;
    gateway.get("/").header("x-api-key", "abc").passes(3).await;
    gateway.get("/").header("x-api-key", "other-key").passes(5).await;
    gateway.passes("/", 10).await;
    let log = gateway.access_log(18).await;

    browser.searches("sha256:ba7816bf8f01").await;
    browser.sees("#limits", "3 of 9 used").await;
    browser.searches(log.iter().find_map(|line| line["limited_by"][0]["id"].as_str()).unwrap()).await;
    browser.sees("#limits", "9 of 9 used").await;
    browser.searches("other-key").await;
    browser.sees("#limits", "5 of 9 used").await;
    browser.sees("h1", "sha256:").await;
    browser.searches("127.0.0.1").await;
    browser.sees("#verdict", "Refused by keyed").await;

    browser.searches("").await;
    browser.sees("#search-results", "sends no key is found by its address").await;
    browser.searches("sha256:000000000000").await;
    browser.sees("#search-results", "can't be turned back").await;
    browser.visits(&url(&gateway, "client?field=user&value=sha256:000000000000")).await;
    browser.sees("#verdict", "can't be looked up").await;
    browser.misses("#limits", "").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_name_that_is_both_a_user_and_an_account_offers_both() {
    let gateway = with_accounts(Store::Memory, "rules: [{name: users, key: user, limit: 9/hour}]").start().await;
    let browser = open(&gateway, "").await;
    gateway.get("/").user("acme").await;
    browser.searches("acme").await;
    browser.sees("#search-results a", "Account").await;
    browser.clicks("#search-results a", "User").await;
    browser.sees("#limits", "1 of 9 used").await;
}

#[tokio::test]
async fn the_page_follows_traffic_and_reloads_and_the_later_look_up_wins() {
    let rules = "rules: [{name: users, key: user, limit: 9/hour, algorithm: sliding_window_log}]";
    let gateway = Gateway::with_memory(rules).await;
    let browser = open(&gateway, "client?field=user&value=ann").await;
    browser.sees("#limits", "0 of 9 used").await;
    gateway.get("/").user("ann").passes(2).await;
    gateway.get("/").user("bob").await;
    browser.sees("#limits", "2 of 9 used").await;
    gateway.edit_rules(&rules.replace('9', "7")).await;
    browser.sees("#limits", "2 of 7 used").await;

    // Both a refresh of the page and a search are left waiting.
    browser.delays_calls_about("ann").await;
    browser.finds("window.isHeld").await;
    browser.searches("ann").await;
    browser.searches("bob").await;
    browser.sees("h1", "bob").await;
    browser.evaluate("window.release()").await;
    browser.finds("window.isDelivered").await;
    assert_eq!(browser.evaluate("document.querySelector('main h1').innerText").await, "bob");
    assert_eq!(browser.evaluate("location.hash").await, "#/client?field=user&value=bob");
}

#[tokio::test]
async fn a_client_past_its_limit_is_told_apart_by_overage_credits_or_neither() {
    let rules = "rules:
      - {name: burst, key: account, limit: 99/hour}
      - {name: quota, key: account, limit: 2/day, algorithm: fixed_window, overage: {account.plan: pro}}";
    let gateway = with_accounts(Store::Memory, rules).start().await;
    assert_eq!(as_account(&gateway, "globex").passes(5).await + as_account(&gateway, "acme").passes(2).await, 7);
    let browser = open(&gateway, "client?field=account&value=globex").await;
    browser.sees("#verdict", "Passing as overage").await;
    browser.sees("#limits", "3 as overage").await;

    browser.searches("acme").await;
    browser.sees("#verdict", "Refused by quota").await;
    let grant = async |key: &str| {
        let body = format!(r#"{{"rule": "quota", "key": "{key}", "amount": 4}}"#);
        gateway.admin.request("POST", "/api/credits").body(body).await.text()
    };
    assert!(grant("acne").await.contains("No account has that name") && !grant("acme").await.contains("No account"));
    browser.sees("#verdict", "has 4 credits left").await;
    assert_eq!(browser.evaluate("document.querySelector('.counter').dataset.rule").await, "quota");
}
