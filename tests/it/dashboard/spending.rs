//! What finance reads.

use http::Response;
use serde_json::json;

use super::open;
use crate::harness::{Setup, Upstream, full};

#[tokio::test]
async fn a_month_is_sorted_by_money_after_a_restart_and_is_downloaded_in_dollars() {
    let provider = Upstream::with(async |_| {
        let usage = json!({"usage": {"prompt_tokens": 1_000, "completion_tokens": 0}});
        Response::builder().header("content-type", "application/json").body(full(usage.to_string())).unwrap()
    });
    let config = json!({
        "identity": {"accounts": {"key": "header.x-api-key", "file": "a.csv"}},
        "prices": {"models": {"cheap": {"input": 100, "output": 0}, "dear": {"input": 10_000, "output": 0}}},
        "upstreams": [{"name": "models", "api": "openai", "servers": [{"name": "east", "url": provider.url()}]}],
    });
    let rows = String::from_iter((0..110).map(|number| format!("k{number},small-{number},many\n")));
    let accounts = format!("key,account,parent\n{rows}big,=big,\n,many,\n");
    let gateway = Setup::new("rules: []").config(&config.to_string()).file("a.csv", accounts).start().await;
    let chat = |key: &str, model: &str| {
        let body = json!({"model": model, "messages": []}).to_string();
        gateway
            .post("/v1/chat/completions")
            .header("x-api-key", key)
            .header("content-type", "application/json")
            .body(body)
    };
    for number in 0..110 {
        assert_eq!(chat(&format!("k{number}"), "cheap").passes(3).await, 3);
    }
    chat("big", "dear").await;
    let gateway = gateway.restart().await;

    let browser = open(&gateway, "spending").await;
    browser.sees("#totals", "$43.00").await;
    browser.sees("#spending tbody tr:first-child", "=big").await;
    browser.sees("#spending", "Page 1 of 3").await;
    browser
        .evaluate("(real => URL.createObjectURL = file => (window.file = file, real(file)))(URL.createObjectURL)")
        .await;
    browser.clicks("button", "Download CSV").await;
    let csv = browser.evaluate("window.file.text()").await;
    let lines: Vec<_> = csv.as_str().unwrap().lines().collect();
    assert_eq!(
        lines[..2],
        ["\"Account\",\"Cost in USD\",\"Requests\",\"Input tokens\",\"Output tokens\"", "\"\u{200b}=big\",10,1,1000,0"]
    );
    assert!(lines.len() == 112 && lines[111].ends_with(",0.3,3,3000,0"));

    browser.types("#spending-filter", "small-10").await;
    browser.sees("tr[data-key=total]", "$3.30").await;
    browser.fills("#spending-filter", "").await;
    for (tab, first, cost) in [("Team", "many", "$33.00"), ("Model", "cheap", "$33.00"), ("Server", "east", "$43.00")] {
        browser.clicks(".choices a", tab).await;
        browser.sees("#spending tbody tr:first-child", first).await;
        browser.sees("#spending tbody tr:first-child", cost).await;
    }
    let last_month = browser.evaluate("document.querySelector('#month').options[2].value").await;
    browser.fills("#month", last_month.as_str().unwrap()).await;
    browser.sees("#spending", "Nothing was used").await;
    browser.has_no_errors().await;
}
