//! The tests that rule files carry.

mod agreement;
mod faults;

use crate::harness::{Folder, Gateway, Output, Setup, assert_mentions};

const FILE: &str = "\
rules:
  - {name: per-ip, match: {path: /api/*}, limit: 60/minute}
  - {name: plan, key: account, if_missing: skip, limit: 1/second, overrides: [{when: {account.plan: pro}, limit: 50/second}]}
tests:
  - name: a flood is refused, and the client recovers
    steps:
      - {request: {url: /api/x, ip: 192.0.2.7}, send: 100, expect: {allowed: 60, limited_by: per-ip}}
      - {wait: 1m}
      - {request: {url: /api/x, ip: 192.0.2.7}, expect: allowed}
  - name: a paying customer is not held up
    steps:
      - {request: {url: /checkout, method: POST, account: {id: acme, plan: pro}}, send: 50/second, for: 1m, expect: allowed}
";

async fn test(file: impl AsRef<[u8]>, flags: &[&str]) -> Output {
    let arguments = ["test", "--rules", "r.yaml"].iter().chain(flags).copied();
    Folder::with("r.yaml", file).penstock(arguments).await
}

/// A file with one test.
fn file(rules: &str, steps: &[&str]) -> String {
    format!("rules: [{rules}]\ntests:\n- name: t\n  steps:\n  - {}", steps.join("\n  - "))
}

async fn assert_passes(rules: &str, steps: &[&str]) {
    assert_eq!(test(file(rules, steps), &[]).await.success(), "ok: 1 test passed\n");
}

#[tokio::test]
async fn each_edit_that_breaks_a_test_is_told_with_the_line_and_the_rule_to_blame() {
    assert_eq!(test(FILE, &[]).await.success(), "ok: 2 tests passed\n");
    let added = |rule| ("tests:", format!("  - {{name: slip, {rule}}}\ntests:"));
    for ((old, new), told) in [
        (("60/minute", "0/minute".into()), ["r.yaml:7", "got 100 limited", "limited by rule per-ip (r.yaml:2)"]),
        (("60/minute", "600/minute".into()), ["r.yaml:7", "got 100 allowed", "per-ip (r.yaml:2) had 539 left"]),
        (("60/minute", "60/day".into()), ["r.yaml:9", "expected 1 allowed", "the request was limited by rule per-ip"]),
        (("/api/*", "/apy/*".into()), ["r.yaml:7", "request 61 was allowed", "does not apply: match: path is /api/x"]),
        (("60/minute", "60/minute, shadow: true".into()), ["r.yaml:7", "a flood is refused", "is in shadow"]),
        (("plan: pro}, limit", "plan: paid}, limit".into()), ["r.yaml:12", "request 2 was", "rule plan (r.yaml:3)"]),
        (("name: per-ip", "name: per-id".into()), ["r.yaml:7", "no such rule", "did you mean \"per-id\""]),
        (added("action: block"), ["r.yaml:8", "r.yaml:13", "blocked by rule slip (r.yaml:4)"]),
        (added("action: exempt"), ["r.yaml:8", "got 100 allowed", "exempted by rule slip (r.yaml:4)"]),
        (added("key: query.k, if_missing: deny, limit: 9/s"), ["401", "rule slip", "query.k is missing"]),
    ] {
        assert_mentions(test(FILE.replacen(old, &new, 1), &[]).await.failure(), &told);
    }
}

#[tokio::test]
async fn a_failing_test_stops_check_a_start_and_a_reload_but_not_explain() {
    let good = file("{name: a, limit: 3/hour}", &["{request: /, expect: allowed}"]);
    let bad = good.replace("3/hour", "0/hour");
    let (folder, told) = (Setup::new(&bad).folder(), ["test \"t\" failed", "rules.yaml:5", "limited by rule a"]);
    for command in ["check", "serve", "test"] {
        assert_mentions(folder.penstock([command, "--config", "penstock.yaml"]).await.failure(), &told);
    }
    folder.penstock(["explain", "--config", "penstock.yaml", "/"]).await.success();

    let gateway = Gateway::with_memory(&good).await;
    gateway.folder.write("rules/rules.yaml", bad);
    gateway.metric_reaches(r#"penstock_reloads_total{result="error"}"#, 1.0).await;
    assert_mentions(&gateway.process.log(), &told);
    assert_mentions(&gateway.admin.get("/api/rules").await.text(), &["limited by rule a"]);
    assert_eq!(gateway.passes("/", 4).await, 3, "the old rules run, and no test has used their counters");
    gateway.edit_rules(&good.replace("3/hour", "4/hour")).await;
    assert_eq!(gateway.passes("/", 2).await, 1);
    gateway.edit_rules("rules: []").await;
    gateway.process.logged("fewer tests than they had").await;
}

#[tokio::test]
async fn a_request_has_every_field_that_it_is_given() {
    let request = "{url: 'https://A.test/x?q=1', method: post, ip: '2001:db8::1', headers: {X-A: [b, c], cookie: s=t}, \
                   body: {to: {n: 5}, z: '007'}, claims: {sub: ann, roles: [x, y]}, \
                   account: {id: bot, Plan: pro, parent: {id: team, tier: gold}}}";
    let all = "{host: a.test, path: /x, query.q: 1, method: POST, ip: '2001:db8::/32', header.x-a: c, cookie.s: t, \
               body.to.n: 5, body.z: '007', user: ann, claim.roles: y, account: bot, account.plan: pro, \
               account.parent: team, account.parent.tier: gold}";
    let steps = [&format!("{{request: {request}, expect: blocked}}"), "{request: {user: ann}, expect: allowed}"];
    assert_passes(&format!("{{name: a, match: {all}, action: block}}"), &steps).await;
}

#[tokio::test]
async fn the_clock_starts_with_a_month_and_moves_only_as_the_steps_say() {
    let quota = ["{request: /, send: 9, expect: {allowed: 2}}", "{wait: 30d23h}", "{request: /, expect: limited}"];
    assert_passes("{name: a, limit: 2/month}", &[&quota[..], &["{wait: 1h}", quota[0]]].concat()).await;
    let paced = [
        "{request: /, send: 2/second, for: 10s, expect: {allowed: 10, limited: 10}}",
        "{request: /, send: 5, for: 5s, expect: allowed}",
    ];
    assert_passes("{name: a, limit: 1/second}", &paced).await;
    assert_passes("{name: a, limit: 1/minute}", &["{request: /, send: 1/minute, for: 90s, expect: {allowed: 2}}"])
        .await;
    let banned = [
        "{request: {status: 200}, send: 9, expect: allowed}",
        "{request: {status: 401}, send: 9, expect: {allowed: 2, limited_by: a}}",
        "{wait: 59m}",
        "{request: /, expect: limited}",
        "{wait: 1m}",
        "{request: /, expect: allowed}",
    ];
    assert_passes("{name: a, limit: 2/minute, count_status: 401, ban: 1h}", &banned).await;
}

#[tokio::test]
async fn tests_need_no_key_no_upstream_and_no_server() {
    let step = "{request: {headers: {x-api-key: unknown}}, send: 3, expect: {allowed: 2}}";
    let setup = Setup::new("rules: [{name: a, limit: 2/hour}]")
        .file("rules/tests.yaml", format!("tests: [{{name: t, steps: [{step}]}}]"))
        .config("identity: {accounts: {key: header.x-api-key, url: 'http://127.0.0.1:1'}}")
        .config("upstreams: [{name: api, match: {host: a.test}, servers: ['http://127.0.0.1:1']}]")
        .redis_url("redis://127.0.0.1:1");
    assert_eq!(setup.folder().penstock(["test", "--config", "penstock.yaml"]).await.success(), "ok: 1 test passed\n");
}

#[tokio::test]
async fn the_rule_of_the_flag_applies_only_to_tests_that_can_mean_it() {
    let (rule, flag) = ("{name: a, limit: 5/hour}", ["--limit", "2/hour"]);
    test(file(rule, &["{request: /, send: 9, expect: {allowed: 5}}"]), &flag).await.success();
    test(file(rule, &["{request: /, send: 9, expect: {allowed: 2, limited_by: default}}"]), &flag).await.success();
    test(file("", &["{request: /, send: 9, expect: {allowed: 2}}"]), &flag).await.success();
}

#[tokio::test]
async fn a_model_call_costs_its_worst_case_at_a_price_that_needs_no_network() {
    let step = |model, allowed| {
        let body = format!("{{model: {model}, max_tokens: 100000, messages: []}}");
        format!(
            "{{request: {{url: /v1/chat/completions, method: POST, body: {body}}}, send: 9, expect: {{allowed: {allowed}}}}}"
        )
    };
    let budget = |steps: &[&str]| file("{name: budget, limit: $3.50/month}", steps);
    let other = "{request: /, send: 9, expect: allowed}";
    test(budget(&[&step("listed", 3), other]), &[]).await.success();
    let setup = Setup::new(&budget(&[&step("own", 9), &step("listed", 2)]))
        .config("upstreams: [{name: api, api: openai, servers: ['http://127.0.0.1:1']}]")
        .config("prices: {catalogue: 'http://127.0.0.1:1/', models: {own: {input: 1, output: 1}}}");
    setup.folder().penstock(["test", "--config", "penstock.yaml"]).await.success();
}

#[tokio::test]
async fn the_shipped_rules_carry_tests_that_a_lockout_breaks() {
    for shipped in [
        include_str!("../../../rules/default.yaml"),
        include_str!("../../../rules/examples/selling.yaml.example"),
        include_str!("../../../rules/examples/model-api.yaml.example"),
        include_str!("../../../examples/shortener/gateway/rules/shortener.yaml"),
    ] {
        assert_guarded(shipped).await;
    }
}

pub async fn assert_guarded(rules: &str) {
    test(rules, &[]).await.success();
    let locked_out = format!("{rules}\n---\nrules: [{{name: slip, limit: 0/minute}}]");
    assert_mentions(test(locked_out, &[]).await.failure(), &["failed", "rule slip (r.yaml:"]);
}

#[tokio::test]
async fn an_edit_whose_tests_still_run_gives_way_to_the_next() {
    let gateway = Gateway::with_memory("rules: []").await;
    let slow = file("{name: slow, action: block}", &["{request: /, send: 990000, expect: blocked}"]);
    gateway.folder.write("rules/rules.yaml", slow);
    gateway.process.logged("rule slow has no match").await;
    gateway.edit_rules("rules: [{name: next, limit: 1/hour}]").await;
    assert_eq!(gateway.passes("/", 2).await, 1);
    assert_eq!(gateway.metric("penstock_reloads_total").await, 1.0);
}
