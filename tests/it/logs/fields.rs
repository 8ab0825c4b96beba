//! `log.fields`, from the gateway to `replay` and `report`.

use serde_json::json;

use super::own_log::replay_in;
use crate::harness::{Issuer, Setup, assert_mentions, check_config};
use crate::log_tools::{line, report, tool, top};

#[tokio::test]
async fn a_rule_on_any_logged_field_is_replayed_as_it_was_decided() {
    let fields = ["header.x-tenant", "header.x-api-key", "query.q", "cookie.id", "claim.org", "body.email"];
    for field in fields {
        let rules = format!(
            "rules: [{{name: a, key: {field}, if_missing: skip, limit: 2/hour, overrides: [{{when: {{{field}: big}}, limit: 3/hour}}]}}]"
        );
        let config = format!("log: {{access: access.log, fields: [{field}]}}");
        let gateway = Setup::new(&rules).config(&config).env("PENSTOCK_JWT_SECRET", "s").start().await;
        for value in ["big", "small"].repeat(4) {
            let call = gateway.post(&format!("/?q={value}")).header("x-tenant", value).header("x-api-key", value);
            let call = call.header("cookie", format!("id={value}")).body(json!({"email": value}).to_string());
            call.bearer(&Issuer::with_secret("s").sign(json!({"org": value}))).await;
        }
        gateway.get("/").await;
        let lines = gateway.access_log(9).await;
        let logged = |name: &str| lines.iter().filter(|line| line["fields"] == json!({field: name})).count();
        let is_secret = ["header.x-api-key", "cookie.id"].contains(&field);
        let small = if is_secret { "sha256:81db8ebbbbc6" } else { "small" };
        assert_eq!(logged(small), 4, "{lines:?}");
        assert_eq!(lines.iter().filter(|line| line["fields"] == json!({field: null})).count(), 1);

        let output = replay_in(&gateway.folder).await;
        assert_eq!([&output.json()["allowed"], &output.json()["limited"]], [6, 3], "{field}");
        assert_eq!(output.json()["rules"][0]["top"][0], json!({"key": small, "limited": 2}));
        assert!(!output.stderr.contains("lacks"), "{}", output.stderr);
        let ranking = report(&format!("--by {field}"), &[gateway.folder.read("access.log")]).await;
        assert!(ranking["top"].as_array().unwrap().contains(&json!({"key": small, "count": 4})), "{ranking}");
    }
}

#[tokio::test]
async fn a_repeated_field_is_logged_as_a_list_and_refused_again() {
    let setup =
        Setup::new("rules: [{name: a, key: query.q, limit: 9/hour}, {name: b, match: {query.q: 2}, action: block}]");
    let gateway = setup.config("log: {access: access.log, fields: query.q}").start().await;
    assert_eq!(gateway.get("/?q=%0A%22&q=2").await.status, 403);
    assert_eq!(gateway.access_log(1).await[0]["fields"], json!({"query.q": ["\n\"", "2"]}));
    assert_eq!(replay_in(&gateway.folder).await.json()["blocked"], 1);
}

#[tokio::test]
async fn a_huge_value_is_cut_and_still_told_from_others() {
    let gateway = Setup::new("rules: []").config("log: {access: access.log, fields: body.q}").start().await;
    for end in ["a", "b"] {
        gateway.post("/").body(json!({"q": "x".repeat(1_100_000) + end}).to_string()).await;
    }
    let logged = Vec::from_iter(gateway.access_log(2).await.iter().map(|line| line["fields"]["body.q"].to_string()));
    assert!(logged[0] != logged[1] && (512..600).contains(&logged[0].len()), "{logged:?}");
}

#[tokio::test]
async fn a_report_counts_by_what_another_server_has_logged_or_says_that_it_has_not() {
    let log = [line("192.0.2.1", 0, "/?t=a"), line("192.0.2.1", 1, "/?t=b"), line("192.0.2.2", 1, "/?t=b")].concat();
    assert_eq!(report("--by query.t", &[&log]).await["top"], top(&[("b", 2), ("a", 1)]));
    assert_eq!(report("--by header.User-Agent", &[&log]).await["top"], top(&[("curl", 3)]));
    assert_mentions(&tool("report --by header.x-tenant", "", &[&log]).await.stderr, &["no line has header.x-tenant"]);
}

#[tokio::test]
async fn a_field_that_no_request_can_have_is_refused() {
    for (field, told) in
        [("x-tenant", "unknown"), ("param.id", "path parameter"), ("claim.org", "no tokens are verified")]
    {
        let output = check_config(format!("log:\n  fields: [{field}]")).await;
        assert_mentions(output.failure(), &["penstock.yaml:2", told]);
    }
}
