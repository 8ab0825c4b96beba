//! Tests that are written wrongly, or that ask for too much.

use super::{FILE, file, test};
use crate::harness::assert_mentions;

const RULE: &str = "{name: a, limit: 5/hour}";

#[tokio::test]
async fn a_faulty_step_is_named_with_its_line() {
    for (step, told) in [
        ("{request: /, expect: alowed}", "did you mean \"allowed\""),
        ("{request: /, expect: {}}", "what is expected is missing"),
        ("{request: /, send: 0}", "a whole number from 1"),
        ("{request: /, send: 5/second}", "for is missing"),
        ("{request: /, send: 5/month, for: 1d}", "a fixed length"),
        ("{request: /, wait: 1s}", "a step of its own"),
        ("{expect: allowed}", "request is missing"),
        ("{request: {path: /}}", "unknown field \"path\""),
        ("{request: {url: '/a b'}}", "invalid URL"),
        ("{request: {ip: 192.0.2.0/24}}", "invalid address"),
        ("{request: {headers: {'a b': c}}}", "header"),
        ("{request: {account: {plan: pro}}}", "the account has no id"),
        ("{request: {claims: pro}}", "expected a map"),
        ("{request: {method: CONNECT}, expect: blocked}", "405 before any rule"),
    ] {
        assert_mentions(test(file(RULE, &[step]), &[]).await.failure(), &["r.yaml:5", told]);
    }
    assert_mentions(&test(file(RULE, &["{request: /}"]), &[]).await.stderr, &["expects nothing"]);
}

#[tokio::test]
async fn a_failure_shows_no_secret() {
    let rule = "{name: a, match: {header.x-api-key: hunter2}, action: block}";
    let output = test(file(rule, &["{request: {headers: {x-api-key: hunter3}}, expect: {limited_by: a}}"]), &[]).await;
    assert!(output.failure().contains("does not apply") && !output.stderr.contains("hunter"), "{}", output.stderr);
}

#[tokio::test]
async fn a_test_that_would_take_too_long_is_refused_at_the_step_that_goes_too_far() {
    let many_rules = Vec::from_iter((0..500).map(|n| format!("{{name: r{n}, limit: 9/s}}"))).join(",");
    let large = format!("{{request: {{body: {}}}, send: 50000}}", "x".repeat(100_000));
    for (rules, step) in [
        (RULE, "{request: /, send: 1000000000000}"),
        (RULE, "{request: /, send: 1000000000000/10ms, for: 366d}"),
        (RULE, "{request: /, send: 999000}"),
        (RULE, &large),
        (&many_rules, "{request: /, send: 50000}"),
    ] {
        let output = test(file(rules, &["{request: /, send: 2000, expect: limited}", step]), &[]).await;
        assert_mentions(output.failure(), &["r.yaml:6", "test \"t\" would take too long", "room for"]);
    }
    assert_mentions(test(file(RULE, &["{wait: 366d}"; 200]), &[]).await.failure(), &["r.yaml:105", "100 years"]);
}

#[tokio::test]
async fn a_file_may_be_saved_and_spelt_in_other_ways() {
    let other = FILE.replace("expect: allowed", "expect: Allowed").replace("send: 50/second", "send: 50 per Second");
    let saved = format!("\u{feff}{}", other.replace("POST", "post").replace('\n', "\r\n\r\n"));
    assert_eq!(test(saved, &[]).await.success(), "ok: 2 tests passed\n");
}
