//! On seeded random rules, a test's verdicts are those of a running gateway.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{Gateway, Store, assert_mentions, clear_of_the_hour, on_both_stores};

on_both_stores!(a_test_and_a_gateway_agree);

const SEEDS: u64 = 12;
const REQUESTS: usize = 60;

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn condition(rng: &mut Rng) -> &'static str {
    let conditions = "path: /api/* | path: '/**/*.php' | path: /s* | method: POST | header.x-team: red | query.q: '*' \
                      | ip: 192.0.2.0/31 | user: ann | body.kind: bulk | host: b.test, method: GET";
    pick(rng, &Vec::from_iter(conditions.split('|')))
}

/// Every limit is hourly, so that the moments which the gateway takes change nothing.
fn rule(rng: &mut Rng, name: String) -> String {
    let mut fields = vec![format!("name: {name}")];
    let action = pick(rng, &["block", "exempt", "limit", "limit", "limit", "limit", "limit"]);
    fields.extend((action != "limit" || rng.bool()).then(|| format!("match: {{{}}}", condition(rng))));
    fields.extend((rng.u8(..4) == 0).then(|| format!("unless: {{{}}}", condition(rng))));
    fields.push(format!("action: {action}, shadow: {}", rng.u8(..8) == 0));
    if action == "limit" {
        let algorithms = ["token_bucket", "fixed_window", "sliding_window_log", "sliding_window_counter"];
        let key =
            pick(rng, &["ip", "global", "user", "header.x-team, if_missing: skip", "[ip, query.q], if_missing: deny"]);
        let extra = pick(rng, &["cost: 1", "cost: 2", "count_status: [401, 5xx]", "ban: 1h"]);
        fields.push(format!(
            "limit: {}/hour, algorithm: {}, key: {key}, {extra}",
            rng.u8(3..12),
            pick(rng, &algorithms)
        ));
        let special = pick(rng, &["limit: 20/hour", "limit: unlimited", "cost: 3"]);
        fields.extend(rng.bool().then(|| format!("overrides: [{{when: {{{}}}, {special}}}]", condition(rng))));
    }
    format!("{{{}}}", fields.join(", "))
}

/// Sends a random request, and gives the step that expects what became of it.
async fn step(rng: &mut Rng, gateway: &Gateway) -> Value {
    let url =
        pick(rng, &["/", "/api/x?q=1", "/API/a.php?q=1&q=2", "/search?q=2", "/x/../api/y", "/s/%2e%2e/b.php?q=1"]);
    let (method, status) = (pick(rng, &["GET", "POST"]), [200, 200, 401, 500][rng.usize(..4)]);
    let mut headers = BTreeMap::from([
        ("host", pick(rng, &["a.test", "B.test:80"])),
        ("x-forwarded-for", pick(rng, &["192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"])),
        ("content-type", "application/json"),
        ("connection", pick(rng, &["keep-alive", "keep-alive", "x-team"])),
    ]);
    headers.extend(rng.bool().then(|| ("x-team", pick(rng, &["red", "blue"]))));
    headers.extend(rng.bool().then(|| ("x-user-id", pick(rng, &["ann", "bob"]))));
    let body = pick(rng, &["{}", r#"{"kind": "bulk"}"#]);

    let call = gateway.proxy.request(method, url).upstream_status(status).body(body);
    let reply = headers.iter().fold(call, |call, (name, value)| call.header(name, value)).await;
    let is_refused = reply.headers.get("content-type").is_some_and(|it| it == "application/problem+json");
    let expect = match reply.status {
        _ if !is_refused => json!("allowed"),
        429 => json!({"limited": 1, "limited_by": reply.json()["violated-policies"]}),
        _ => json!("blocked"),
    };
    json!({"request": {"url": url, "method": method, "headers": headers, "body": body, "status": status}, "expect": expect})
}

async fn a_test_and_a_gateway_agree(store: Store) {
    let (gateway, mut fates) = (store.setup("rules: []").behind_proxy().start().await, BTreeMap::<_, usize>::new());
    let first_seed = SEEDS * u64::from(store == Store::Redis);
    for seed in first_seed..first_seed + SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let rules = Vec::from_iter((0..rng.usize(2..6)).map(|number| rule(rng, format!("r{seed}-{number}"))));
        let rules = format!("rules: [{}]\n", rules.join(", "));
        gateway.edit_rules(&rules).await;
        clear_of_the_hour().await;
        let mut steps = Vec::new();
        for _ in 0..REQUESTS {
            steps.push(step(rng, &gateway).await);
        }
        steps
            .iter()
            .for_each(|it| *fates.entry(it["expect"].as_str().unwrap_or("limited").to_owned()).or_default() += 1);

        let test = async |steps: &[Value]| {
            let lines: String = steps.iter().map(|step| format!("  - {step}\n")).collect();
            gateway.folder.write("tested.yaml", format!("{rules}tests:\n- name: seed {seed}\n  steps:\n{lines}"));
            gateway.folder.penstock(["test", "--config", "penstock.yaml", "--rules", "tested.yaml"]).await
        };
        test(&steps).await.success();
        let wrong = rng.usize(..REQUESTS);
        steps[wrong]["expect"] = if steps[wrong]["expect"] == "allowed" { "limited" } else { "allowed" }.into();
        assert_mentions(test(&steps).await.failure(), &[&format!("tested.yaml:{}:", wrong + 5)]);
    }
    assert!(fates.len() == 3 && fates.values().all(|&count| count > 50), "{fates:?}");
}
