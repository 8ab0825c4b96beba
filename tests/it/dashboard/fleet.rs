//! What is done at one gateway, read at another.

use serde_json::json;

use super::{PLANS, as_account, open, url, with_accounts};
use crate::harness::{Browser, Gateway, Setup, Store, eventually};

async fn pair(setup: Setup) -> (Gateway, Gateway) {
    let (near, far) = (setup.clone().config("name: near"), setup.config("name: far"));
    tokio::join!(near.start(), far.start())
}

#[tokio::test]
async fn every_kind_of_cause_is_read_at_the_other_gateway() {
    let rules = "rules:
      - {name: wall, match: {path: /wall}, action: block}
      - {name: suspended, match: {user: suspended}, action: block}
      - {name: dear, match: {path: /dear}, key: user, limit: 10/hour, cost: 6}
      - {name: tiers, match: {path: /tiers}, key: user, limit: 99/hour, overrides: [{when: {header.x-plan: free}, limit: 1/hour}]}
      - {name: per-ip, match: {path: /ip}, limit: 1/hour}
      - {name: everyone, match: {path: /global}, key: global, limit: 1/hour}
      - {name: projects, match: {path: /projects}, key: [user, header.x-plan], limit: 1/hour}
      - {name: strict, match: {path: /strict}, key: user, limit: 1/hour, ban: 1h}
      - {name: closed, match: {path: /closed}, key: user, limit: 0/day}
      - {name: named, match: {path: /named}, key: header.x-team, if_missing: deny, limit: 9/hour}
      - {name: local, match: {path: /local}, key: user, limit: 1/hour, scope: gateway}
      - {name: at-once, match: {path: /held}, key: user, concurrency: 1}";
    let (near, far) = pair(Store::Redis.setup(rules).behind_proxy()).await;
    let _held = far.get("/held").user("held").held().spawn();
    far.upstream().holds(1).await;
    let causes = [
        ("held", "Refused by at-once", "1 of 1"),
        ("wall", "Was refused by wall", "still blocks requests where path is /wall"),
        ("suspended", "Refused by suspended", "All of its requests are blocked"),
        ("dear", "Refused by dear", "That leaves 4, and the refused request cost 6"),
        ("tiers", "Refused by tiers", "header.x-plan is free"),
        ("ip", "Was refused by per-ip", "192.0.2.7 is still used up"),
        ("global", "Refused by everyone", "Everyone together has used 1 of 1"),
        ("projects", "Refused by projects", "projects free has used 1 of 1"),
        ("strict", "Refused by strict", "is banned for"),
        ("closed", "Refused by closed", "is 0"),
        ("named", "Was refused by named", "x-team is missing"),
        ("local", "Was refused by local", "counts that limit by itself"),
    ];
    for (user, ..) in causes {
        let call = far.get(&format!("/{user}")).user(user).header("x-plan", "free").ip("192.0.2.7");
        assert_ne!((call.clone().await, call.await).1.status, 200);
    }
    let browser = open(&near, "").await;
    browser.sees("#refusals", "at far").await;
    browser.finds("document.querySelectorAll('#traffic polyline:is(.passed, .refused)').length === 2").await;
    browser.sees("#rules", "all gateways").await;
    browser.clicks("a", "This gateway").await;
    browser.sees("#refusals", "None lately").await;
    for (user, title, detail) in causes {
        browser.searches(user).await;
        for text in [title, detail, "at far"] {
            browser.sees("#verdict", text).await;
        }
    }

    browser.searches("global").await;
    browser.sees("#verdict", "Refused by everyone").await;
    browser.clicks("[data-rule=everyone] button", "Reset").await;
    browser.sees("dialog", "This one counter is everyone's").await;
    browser.confirms("Reset everyone under everyone").await;
    browser.sees("#verdict", "That limit has room again").await;
    browser.visits(&url(&near, "try")).await;
    browser.types("[name=headers]", "x-user-id: dear").await;
    browser.types("[name=url]", format!("/dear{}", Browser::ENTER)).await;
    browser.sees("#explanation .bad", "429: refused by dear").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_gateway_with_other_rules_or_a_failed_reload_stands_out_even_far_down_a_page() {
    let many = String::from_iter((0..60).map(|number| format!("- {{name: r{number}, limit: 9/hour}}\n")));
    let (near, far) = pair(Store::Redis.setup(&format!("rules:\n{many}"))).await;
    let browser = open(&near, "gateways").await;
    browser.sees("#gateways", "far").await;
    browser.misses("#alerts", "far").await;
    far.edit_rules("rules: []").await;
    far.folder.write("rules/rules.yaml", "rules: [{name: a, limit: often}]");
    for (selector, text) in [("#gateways", "other rules"), ("#gateways", "reload failed"), ("main pre", "often")] {
        browser.sees(selector, text).await;
    }

    browser.clicks("nav a", "Rules").await;
    browser.clicks("#rules a", "r55").await;
    browser.sees("h1", "r55").await;
    browser.goes_back().await;
    browser.finds("scrollY > 500").await;
    browser.sees("#alerts", "Other rules are live at far.").await;
    browser.sees("#alerts", "The last reload failed at far.").await;
    assert_eq!(browser.evaluate("document.querySelector('#alerts').getBoundingClientRect().top").await, 0);

    browser.types("#rule-filter", "r5").await;
    browser.misses("#rules a", "r49").await;
    browser.clicks("nav a", "Rules").await;
    browser.finds("document.querySelector('#rule-filter').value === ''").await;
}

#[tokio::test]
async fn support_doubles_a_limit_for_two_hours_sees_it_in_force_and_ends_it() {
    let (near, far) = pair(with_accounts(Store::Redis, PLANS)).await;
    assert_eq!(as_account(&far, "acme").passes(3).await, 2);
    let browser = open(&near, "client?field=account&value=acme").await;
    browser.narrows_to(320).await;
    browser.types("[data-action=override]", Browser::ENTER).await;
    browser.types("[name=reason]", format!("a launch{}", Browser::ENTER)).await;
    browser.sees("#outcome", "The limit of acme under quota is 2 times the usual for 2").await;
    browser.sees("#limits", "override in force").await;
    browser.sees("#limits", "2 of 4 used, 2 left").await;
    browser.fits_its_screen().await;
    eventually("the other gateway follows", async || as_account(&far, "acme").await.status == 200).await;

    browser.clicks("nav a", "Overrides").await;
    browser.sees("#overrides", "a launch").await;
    browser.clicks("button", "End override").await;
    browser.confirms("Ended the override for acme").await;
    browser.sees("#overrides", "usual limits").await;
    assert_eq!(as_account(&near, "acme").await.number("x-ratelimit-limit"), 2);
    browser.has_no_errors().await;
}

#[tokio::test]
async fn an_upstreams_page_has_who_waits_and_is_shed_at_the_other_gateway() {
    let setup = Store::Redis.setup("rules: []");
    let upstream = crate::harness::Upstream::echo();
    let capacity = json!({"concurrency": 1, "max_wait": "50ms", "priorities": [{"when": {"path": "/batch"}, "priority": "low", "max_wait": "1m"}]});
    let servers = json!([{"name": "main", "url": upstream.url()}]);
    let (near, far) = pair(
        setup.config(&json!({"upstreams": [{"name": "api", "servers": servers, "capacity": capacity}]}).to_string()),
    )
    .await;
    let _held = far.get("/batch").held().spawn();
    upstream.holds(1).await;
    let _waiting = far.get("/batch").spawn();
    assert_eq!(far.get("/").user("ann").await.status, 503);

    let browser = open(&near, "upstreams").await;
    browser.clicks("#upstreams a", "api").await;
    browser.sees("main", "Its capacity is 1 at once").await;
    for (priority, column) in [("low", "In flight"), ("low", "Waiting"), ("normal", "Shed since the start")] {
        browser.sees(&format!("tr[data-key={priority}] [data-label='{column}']"), "1").await;
    }
    browser.sees("#servers", "main").await;
    browser.clicks("#refusals a", "ann").await;
    browser.sees("#verdict", "Was shed by api").await;
    browser.has_no_errors().await;
}

#[tokio::test]
async fn the_page_has_the_rules_of_a_gateway_that_restarted_between_two_polls() {
    let port = crate::harness::Port::reserve();
    let setup = Setup::new("rules: [{name: before, limit: 1/hour}]")
        .config(&format!("admin: {{listen: '127.0.0.1:{}'}}", port.number));
    let gateway = setup.start().await;
    let browser = open(&gateway, "rules").await;
    browser.sees("#rules", "before").await;
    browser.evaluate("(real => window.fetch = (...call) => window.gate.then(() => real(call[0])))(window.fetch)").await;
    browser.evaluate("!!(window.gate = new Promise(resolve => window.release = resolve))").await;
    gateway.stop().await;
    let _restarted = setup.file("rules/rules.yaml", "rules: [{name: after, limit: 1/hour}]").start().await;
    browser.evaluate("window.release()").await;
    browser.sees("#rules", "after").await;
}
