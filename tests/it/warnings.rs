//! What `check` accepts, but warns of.

use crate::harness::{Folder, assert_mentions, check_config};

async fn warnings(rules: &str, flags: &[&str]) -> String {
    let arguments = ["check", "--rules", "r.yaml"].iter().chain(flags).copied();
    let output = Folder::with("r.yaml", rules).penstock(arguments).await;
    output.success();
    output.stderr
}

#[tokio::test]
async fn a_price_behind_a_wider_pattern_is_named() {
    let table = |first, second| {
        let prices = format!("{{'{first}': {{input: 1, output: 1}}, '{second}': {{input: 2, output: 2}}}}");
        format!("rules: [{{name: budget, limit: 99999/day, cost: {{tokens_by_model: {prices}}}}}]")
    };
    for (wide, narrow) in [("gpt-4o*", "gpt-4o-mini*"), ("*", "o1"), ("*mini*", "o*-mini")] {
        assert_mentions(&warnings(&table(wide, narrow), &[]).await, &[&format!("{narrow:?} never applies")]);
        assert_eq!(warnings(&table(narrow, wide), &[]).await, "");
    }
}

#[tokio::test]
async fn rules_that_need_the_response_are_named_if_other_proxies_can_meet_them() {
    let rules = "rules: [{name: exports, concurrency: 1}, {name: jobs, match: {domain: jobs}, concurrency: 1}]";
    let warned = warnings(rules, &["--decisions", "127.0.0.1:0"]).await;
    assert!(warned.contains("rule exports works differently") && !warned.contains("rule jobs"), "{warned}");
}

#[tokio::test]
async fn one_hidden_price_among_thousands_is_named() {
    let shapes = [|n| format!("model-{n}-*"), |n| format!("*-v{n}"), |n| format!("*/team{n}/*")];
    let patterns = (0..9_000).map(|number: usize| shapes[number % 3](number)).chain(["x/team8999/y".to_owned()]);
    let prices: Vec<_> = patterns.map(|pattern| format!("'{pattern}': {{input: 1, output: 1}}")).collect();
    let rules =
        format!("rules: [{{name: a, limit: 99999/day, cost: {{tokens_by_model: {{{}}}}}}}]", prices.join(",\n  "));
    let warned = warnings(&rules, &[]).await;
    assert_mentions(&warned, &[r#""x/team8999/y" never applies, since "*/team8999/*""#]);
    assert_eq!(warned.lines().count(), 1, "{warned}");
}

#[tokio::test]
async fn a_cost_above_another_overrides_capacity_is_named_among_thousands() {
    let rules = |tier_field: &str| {
        let pair = |n| {
            format!("  - {{when: {{header.a: c{n}}}, cost: 9}}\n  - {{when: {{{tier_field}: t{n}}}, limit: 2/s}}\n")
        };
        let pairs: String = (0..4_000).map(pair).collect();
        format!("rules:\n- name: a\n  limit: 10/s\n  overrides:\n{pairs}  - {{when: {{header.a: t3999}}, cost: 3}}")
    };
    let warned = warnings(&rules("header.a"), &[]).await;
    assert_mentions(&warned, &["capacity of 2 from override 7999 and its cost of 3 from override 8000"]);
    assert_eq!(warned.lines().count(), 1, "{warned}");
    assert_eq!(warnings(&rules("header.b"), &[]).await.lines().count(), 101);
}

#[tokio::test]
async fn a_rule_that_sweeps_up_every_request_is_named_and_fails_a_strict_check() {
    for slip in ["action: block", "action: exempt", "limit: 0/minute"] {
        let folder = Folder::with("r.yaml", format!("rules:\n  - {{name: slip, {slip}}}"));
        let strict = folder.penstock(["check", "--strict", "--rules", "r.yaml"]).await;
        assert_mentions(strict.failure(), &["r.yaml:2: rule slip has no match", "1 warning, and --strict allows none"]);
        for meant in ["match: {path: /*}", "unless: {ip: 10.0.0.0/8}", "shadow: true"] {
            assert_eq!(warnings(&format!("rules: [{{name: a, {slip}, {meant}}}]"), &["--strict"]).await, "");
        }
    }
}

#[tokio::test]
async fn an_upstream_behind_wider_ones_is_named() {
    let is_named = async |earlier: &[&str], last: &str| {
        let upstream = |(number, fields)| format!("{{name: u{number}, servers: ['http://127.0.0.1:1'], {fields}}}");
        let upstreams: Vec<_> = earlier.iter().chain([&last]).enumerate().map(upstream).collect();
        let output = check_config(format!("upstreams: [{}]", upstreams.join(", "))).await;
        output.success();
        output.stderr.contains(&format!("upstream u{} can never be reached", earlier.len()))
    };
    for (wide, narrow) in [
        ("", "match: {host: a.test}"),
        ("match: {host: '*.a.test'}", "match: {host: [x.a.test, '*.y.a.test'], method: POST}"),
        ("match: {path: /api/*}", "match: {path: ['/api/{id}', /api/v1/*, /api]}"),
        ("match: {path: '/**/*.php'}", "match: {path: '/a/**/b*.php'}"),
        ("match: {path: /a/*}", "match: {path: '/a/{b}'}"),
        ("match: {ip: 10.0.0.0/8}", "match: {ip: 10.1.0.0/16}"),
        ("api: openai, match: {model: '*'}", "api: openai, match: {model: gpt-*}"),
    ] {
        assert!(is_named(&[wide], narrow).await, "{wide}");
        assert!(!is_named(&[narrow], wide).await, "{wide}");
    }
    assert!(is_named(&["match: {host: a}", "match: {host: b}"], "match: [{host: a}, {host: b}]").await);
    assert!(!is_named(&["api: openai, match: {model: '*'}"], "api: anthropic, match: {model: claude-*}").await);
}
