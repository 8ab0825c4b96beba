//! The dashboard, in a real browser and by keyboard alone.

use serde_json::json;

use crate::harness::{Browser, Setup, eventually};

const RULES: &str = "rules: [{name: per-ip, limit: 2/hour}]";

#[tokio::test]
async fn an_operator_signs_in_watches_traffic_and_frees_a_client() {
    let gateway = Setup::new(RULES).env("PENSTOCK_ADMIN_TOKEN", "open-sesame").start().await;
    let browser = Browser::open(&format!("http://{}/", gateway.admin.address)).await;
    browser.sees("#sign-in", "needs its admin token").await;
    browser.types("#token", format!("wrong{}", Browser::ENTER)).await;
    browser.sees("#sign-in", "not accepted").await;
    browser.types("#token", format!("open-sesame{}", Browser::ENTER)).await;
    browser.sees("#health", "1 rule live").await;
    assert!(browser.errors().await.as_array().unwrap().iter().all(|error| error.to_string().contains("401")));

    assert_eq!(gateway.passes("/%3Cimg%20src=x%20onerror=alert(1)%3E", 9).await, 2);
    browser.sees("#rules td:last-child", "7").await;
    let charted = "document.querySelectorAll('#chart polyline.passed, #chart polyline.refused').length";
    eventually("the chart shows the traffic", async || browser.evaluate(charted).await == 2).await;

    browser.sees("#talkers", "127.0.0.1").await;
    browser.types("#talkers button", Browser::ENTER).await;
    browser.sees("#usage", "127.0.0.1: 2 of 2 used").await;
    browser.types("#reset", Browser::ENTER).await;
    browser.sees("#usage", "0 of 2 used").await;
    assert_eq!(gateway.get("/").await.status, 200);

    browser.types("[name=by][value=path]", ' ').await;
    browser.sees("#talkers", "/<img src=x onerror=alert(1)>").await;
    assert_eq!(browser.evaluate("document.querySelectorAll('main img').length").await, 0);

    gateway.folder.write("rules/rules.yaml", RULES.replace("hour", "<b>hour"));
    browser.sees("#health", "Reload failed").await;
    browser.sees("#alerts", "<b>hour").await;
    assert_eq!(browser.errors().await, json!([]));

    drop(gateway);
    browser.sees("#alerts", "does not answer").await;
}
