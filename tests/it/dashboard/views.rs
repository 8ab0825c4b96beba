//! The overview, rules, trying a request, and the demo.

use super::{PLANS, open, url, with_accounts};
use crate::harness::{Browser, Folder, Gateway, Store, penstock};

#[tokio::test]
async fn the_overview_shows_missing_keys_and_upstream_errors_as_this_gateways() {
    let gateway = Gateway::with_memory("rules: [{name: named, key: user, if_missing: deny, limit: 9/hour}]").await;
    let browser = open(&gateway, "").await;
    browser.sees("#top .scope", "this gateway").await;
    assert_eq!(gateway.get("/").await.status, 401);
    assert_eq!(gateway.get("/").user("ann").upstream_status(502).await.status, 502);
    browser.sees("#refusals", "user is missing").await;
    browser.sees("#rules td[data-label=Refused]", "1").await;
    browser.finds("document.querySelectorAll('#traffic polyline:is(.passed, .refused, .errors)').length === 3").await;
    browser.misses("main", "all gateways").await;

    browser.clicks("#top .choices a", "Users").await;
    browser.sees("#top li", "ann").await;
    browser.clicks("#top .choices a", "Refused").await;
    browser.sees("#top", "No such requests").await;
    assert_eq!(browser.evaluate("location.hash").await, "#/?by=user&only=limited");
    browser.goes_back().await;
    browser.sees("#top li", "ann").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_rules_page_has_its_line_its_traffic_and_whom_it_refuses_or_would() {
    let gateway = Gateway::with_memory(
        "rules:
          - {name: live, match: {path: /live}, key: [user, path], limit: 1/hour}
          - {name: trial, match: {path: /trial}, key: user, limit: 1/hour, shadow: true}",
    )
    .await;
    let browser = open(&gateway, "").await;
    gateway.get("/live").user("ann").passes(3).await;
    gateway.get("/trial").user("bob").passes(3).await;
    gateway.get("/trial").user("eve").await;

    browser.clicks("nav a", "Rules").await;
    browser.types("#rule-filter", "tri").await;
    browser.misses("#rules a", "live").await;
    browser.clicks("#rules a", "trial").await;
    browser.sees("#source", "rules.yaml:3").await;
    browser.sees("#definition", "path is /trial").await;
    browser.sees("#refusals", "would have refused").await;
    browser.sees("#top li", "bob").await;
    browser.misses("#top li", "eve").await;
    browser.finds("document.querySelectorAll('#traffic polyline').length === 2").await;
    browser.clicks("#top .choices a", "All").await;
    browser.sees("#top li", "eve").await;
    browser.clicks("#top a", "bob").await;
    browser.sees("#verdict", "Not being refused").await;

    browser.visits(&url(&gateway, "rule?name=live")).await;
    browser.clicks("#top a", "ann /live").await;
    browser.sees("#verdict", "Refused by live").await;
    browser.clicks("#refusals a", "ann").await;
    browser.sees("#limits", "1 of 1 used").await;
    browser.visits(&url(&gateway, "rule?name=gone")).await;
    browser.sees("h1", "no such rule").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn what_a_rule_did_in_shadow_is_kept_apart_and_its_delays_are_no_refusals() {
    let rules = "rules: [{name: paced, key: user, limit: 1/minute, algorithm: leaky_bucket, queue: 2, shadow: true}]";
    let gateway = Gateway::with_memory(rules).await;
    assert_eq!(gateway.get("/").user("ann").passes(4).await, 4);
    let browser = open(&gateway, "").await;
    browser.sees("#rules td[data-label=Requests]", "4").await;
    assert_eq!(browser.text_of("#rules td[data-label=Refused]").await, "1");
    browser.sees("#refusals", "None lately").await;

    gateway.edit_rules(&rules.replace("shadow: true", "shadow: false")).await;
    browser.visits(&url(&gateway, "rule?name=paced&show=refused")).await;
    browser.sees("#traffic", "0 of 0").await;
    browser.sees("#top", "No such requests").await;
    browser.sees("#refusals", "None lately").await;
}

#[tokio::test]
async fn trying_a_request_gives_what_explain_prints_and_counts_nothing() {
    let gateway = with_accounts(Store::Memory, PLANS).start().await;
    let browser = open(&gateway, "try").await;
    let (target, header) = ("http://api.test/orders", "x-api-key: sk-globex-secret");
    browser.types("[name=headers]", header).await;
    browser.types("[name=url]", format!("{target}{}", Browser::ENTER)).await;
    browser.sees("#findings", "50/hour, at a cost of 1, for globex").await;
    let printed = gateway.folder.penstock(["explain", "--config", "penstock.yaml", "-H", header, target]).await;
    assert_eq!(browser.evaluate("document.querySelector('#findings pre').textContent").await, printed.success());
    assert_eq!(browser.evaluate("location.hash").await, "#/try");

    browser.clicks("#findings a", "globex").await;
    browser.sees("#limits", "0 of 50 used").await;
    assert_eq!((gateway.upstream().requests(), gateway.metric("penstock_requests_total").await), (0, 0.0));
    browser.goes_back().await;
    browser.types("[name=ip]", format!("nowhere{}", Browser::ENTER)).await;
    browser.sees("#explanation", "The address must be an IP address").await;
}

#[tokio::test]
async fn the_demo_fills_every_view_with_no_files_of_the_users() {
    let mut command = penstock(["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
    let temporary = Folder::new();
    let demo = Gateway::spawn(command.env("TMPDIR", temporary.root()), Folder::new()).await;
    let browser = open(&demo, "").await;
    for (view, selector, text) in [
        ("", "#top", "hooli"),
        ("spending?by=model", "#spending", "chat-large"),
        ("spending?by=parent", "#spending", "resellers"),
        ("accounts", "#accounts", "resellers"),
        ("overrides", "#overrides", "globex"),
        ("gateways", "#gateways", "this one"),
        ("upstream?name=models", "#servers", "of 400,000 tokens left"),
        ("upstream?name=exports", "#refusals", "initech"),
        ("client?field=account&value=hooli", "#daily", "$"),
        ("client?field=account&value=wonka", "#limits", "credits"),
        ("client?field=account&value=acme", "#verdict", "Refused by plan-quota"),
        ("bans", "#by-hand", "umbrella"),
        ("bans", "#by-rules", "203.0.113.66"),
        ("rule?name=plan-search", "#top", "initech"),
    ] {
        browser.visits(&url(&demo, view)).await;
        browser.sees(selector, text).await;
        for width in [320, 768, 1280] {
            browser.narrows_to(width).await;
            browser.fits_its_screen().await;
            browser
                .finds("[...document.querySelectorAll('.table')].every(it => it.scrollWidth <= it.clientWidth)")
                .await;
        }
    }
    browser.has_no_errors().await;
}
