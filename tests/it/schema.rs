//! The schemas list exactly the fields and values that `check` takes.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::{Output, check_config, check_rules, penstock, run};

/// What `check` offers in place of a name that resembles none.
fn offered(output: &Output) -> BTreeSet<&str> {
    let (_, list) = output.failure().split_once("expected one of: ").expect(&output.stderr);
    list.lines().next().unwrap().split(", ").collect()
}

fn listed<'a>(schema: &'a Value, pointer: &str) -> BTreeSet<&'a str> {
    let part = schema.pointer(pointer).expect(pointer);
    match (&part["properties"], &part["enum"]) {
        (Value::Object(fields), _) => fields.keys().map(String::as_str).collect(),
        (_, values) => values.as_array().expect(pointer).iter().map(|value| value.as_str().unwrap()).collect(),
    }
}

#[tokio::test]
async fn the_rules_schema_agrees_with_check() {
    let schema = run(&mut penstock(["schema", "rules"])).await.json();
    for (pointer, fields) in [
        ("/$defs/rule", "limit: 1/s, zzzz: 1"),
        ("/$defs/override", "limit: 1/s, overrides: [{zzzz: 1}]"),
        ("/$defs/cost/anyOf/1", "limit: 1/s, cost: {zzzz: 1}"),
        ("/$defs/on_failure", "limit: 1/s, on_failure: zzzz"),
        ("/$defs/rule/properties/action", "action: zzzz"),
        ("/$defs/rule/properties/algorithm", "limit: 1/s, algorithm: zzzz"),
        ("/$defs/rule/properties/if_missing", "limit: 1/s, if_missing: zzzz"),
    ] {
        assert_eq!(listed(&schema, pointer), offered(&check_rules(format!("rules: [{{name: a, {fields}}}]")).await));
    }
}

#[tokio::test]
async fn the_configuration_schema_agrees_with_check() {
    let schema = run(&mut penstock(["schema", "config"])).await.json();
    let section = |name| (format!("/properties/{name}"), format!("{name}: {{zzzz: 1}}"));
    let in_upstream =
        |name, value| (format!("/$defs/upstream/properties/{name}"), format!("upstreams: [{{{name}: {value}}}]"));
    let others = [
        (String::new(), "zzzz: 1".to_owned()),
        ("/properties/identity/properties/jwt".to_owned(), "identity: {jwt: {zzzz: 1}}".to_owned()),
        ("/$defs/upstream".to_owned(), "upstreams: [{zzzz: 1}]".to_owned()),
        in_upstream("health", "{zzzz: 1}"),
        in_upstream("timeouts", "{zzzz: 1}"),
        in_upstream("protocol", "zzzz"),
        in_upstream("host_header", "zzzz"),
    ];
    for (pointer, config) in ["tls", "admin", "store", "identity", "cors", "log"].map(section).into_iter().chain(others)
    {
        assert_eq!(listed(&schema, &pointer), offered(&check_config(config).await));
    }
}

#[tokio::test]
async fn every_reference_in_a_schema_leads_somewhere() {
    for file in ["config", "rules"] {
        let schema = run(&mut penstock(["schema", file])).await.json();
        let text = schema.to_string();
        let targets: Vec<_> = text.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()).collect();
        assert!(!targets.is_empty() && targets.iter().all(|target| schema.pointer(target).is_some()), "{targets:?}");
    }
}
