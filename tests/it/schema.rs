//! The schemas list exactly the fields and values that `check` takes, and the manual names each of them.

use std::collections::BTreeSet;
use std::fs;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{Output, check_config, check_rules, penstock, run};

/// Resembles no name, so that `check` lists all that it would take in its place.
const UNKNOWN: &str = "zzzz";

/// A place in a file with a closed set of fields or values.
struct Choice {
    /// Field names from the top of the file. `None` is an item of a list.
    path: Vec<Option<String>>,
    listed: BTreeSet<String>,
    is_field: bool,
}

impl Choice {
    /// The smallest document that has `UNKNOWN` in this place.
    fn probe(&self) -> Value {
        let innermost = if self.is_field { json!({UNKNOWN: 1}) } else { json!(UNKNOWN) };
        self.path.iter().rev().fold(innermost, |inner, step| match step {
            Some(name) => json!({name: inner}),
            None => json!([inner]),
        })
    }
}

fn find_choices(root: &Value, schema: &Value, path: &[Option<String>], found: &mut Vec<Choice>) {
    let below = |step: Option<&str>| [path, &[step.map(str::to_owned)]].concat();
    match schema["$ref"].as_str() {
        // The fields of a condition are those of a request, and have an error of their own.
        Some("#/$defs/condition") | None => {}
        Some(target) => find_choices(root, root.pointer(&target[1..]).expect(target), path, found),
    }
    for alternative in ["anyOf", "oneOf"].iter().filter_map(|word| schema[word].as_array()).flatten() {
        find_choices(root, alternative, path, found);
    }
    if schema["items"].is_object() {
        find_choices(root, &schema["items"], &below(None), found);
    }
    if schema["additionalProperties"].is_object() {
        find_choices(root, &schema["additionalProperties"], &below(Some("any")), found);
    }
    let fields = schema["properties"].as_object();
    fields.into_iter().flatten().for_each(|(name, field)| find_choices(root, field, &below(Some(name)), found));

    let (listed, is_field): (BTreeSet<_>, _) = match (fields, schema["enum"].as_array()) {
        (Some(fields), _) => (fields.keys().cloned().collect(), true),
        (_, Some(values)) => (values.iter().filter_map(|value| value.as_str().map(str::to_owned)).collect(), false),
        _ => return,
    };
    // Alternative shapes of one place share its reader.
    match found.iter_mut().find(|known| known.path == path && known.is_field == is_field) {
        Some(known) => known.listed.extend(listed),
        None => found.push(Choice { path: path.to_vec(), listed, is_field }),
    }
}

async fn choices_of(file: &str) -> Vec<Choice> {
    let (schema, mut found) = (run(&mut penstock(["schema", file])).await.json(), Vec::new());
    find_choices(&schema, &schema, &[], &mut found);
    assert!(found.len() > 8, "{} places", found.len());
    found
}

fn offered(output: &Output) -> Option<BTreeSet<String>> {
    let error = output.stderr.split("error: ").find(|error| error.contains("expected one of: "))?;
    Some(error.split_once("expected one of: ")?.1.lines().next()?.split(", ").map(str::to_owned).collect())
}

async fn assert_agreement(choices: &[Choice], check: impl AsyncFn(Value) -> Output) {
    let mut differences = Vec::new();
    for some in choices.chunks(8) {
        for (choice, output) in some.iter().zip(join_all(some.iter().map(|choice| check(choice.probe()))).await) {
            if offered(&output).as_ref() != Some(&choice.listed) {
                differences.push(format!(
                    "{}: the schema has {:?}, but\n{}",
                    choice.probe(),
                    choice.listed,
                    output.stderr
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn the_rules_schema_agrees_with_check() {
    let check = async |mut file: Value| {
        if let Some(rule) = file.pointer_mut("/rules/0").and_then(Value::as_object_mut) {
            rule.extend([("name".into(), json!("a")), ("limit".into(), json!("1/day"))]);
        }
        for tier in ["/rules/0/overrides", "/rules/0/overrides/0"] {
            file.pointer_mut(tier)
                .and_then(Value::as_object_mut)
                .map(|it| it.insert("when".into(), json!({"user": "u"})));
        }
        check_rules(file.to_string()).await
    };
    assert_agreement(&choices_of("rules").await, check).await;
}

#[tokio::test]
async fn the_configuration_schema_agrees_with_check() {
    let check = async |mut file: Value| {
        // Headers are read only for a look-up service.
        if let Some(accounts) = file.pointer_mut("/identity/accounts").filter(|it| it["headers"].is_object()) {
            accounts["url"] = json!("http://127.0.0.1:1/");
        }
        check_config(file.to_string()).await
    };
    assert_agreement(&choices_of("config").await, check).await;
}

#[tokio::test]
async fn the_manual_names_every_field_and_value() {
    let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")).unwrap();
    let manual: String = pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()).collect();
    let code = manual.split('`').skip(1).step_by(2);
    let named: BTreeSet<_> =
        code.flat_map(|code| code.split(|it: char| !it.is_alphanumeric() && !"_-".contains(it))).collect();
    let choices = [choices_of("config").await, choices_of("rules").await];
    let listed = choices.iter().flatten().flat_map(|choice| &choice.listed);
    let missing: BTreeSet<_> = listed.filter(|name| !named.contains(name.as_str())).collect();
    assert!(missing.is_empty(), "the manual lacks {missing:?}");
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

#[tokio::test]
async fn check_describes_every_field_of_a_rule() {
    let file = "
rules:
- name: contract
  renamed_from: deal
  match: {path: /a}
  unless: {method: GET}
  message: Wait.
  ipv4_prefix: 24
  ipv6_prefix: 48
  limit: 9/month
  overrides: {when: {user: u}, cost: 2}
  count_status: 2xx
  ban: 1m
  on_failure: deny
  limit_from: account.limit
  overage: true
  notify: {at: 80%, url: 'http://127.0.0.1:1/'}
  resets_on: 5
  response: {status: 402}
- {name: descriptor, match: {domain: d}, limit: 1/s, label: l, replaces: other, quota_mode: true}
- {name: leaky, limit: 5/s, algorithm: leaky_bucket, queue: 5, nodelay: 2}
- {name: ring, limit: 5/m, algorithm: sliding_window_ring}
- {name: epoch, limit: 5/week, align: epoch}
- {name: in-flight, concurrency: 5, scope: gateway}
";
    let described = check_rules(file).await.json();
    let rules = described["rules"].as_array().unwrap();
    let schema = run(&mut penstock(["schema", "rules"])).await.json();
    let fields = schema["$defs"]["rule"]["properties"].as_object().unwrap().keys();
    let missing: Vec<_> = fields.filter(|field| rules.iter().all(|rule| rule.get(field).is_none())).collect();
    assert!(missing.is_empty(), "no rule above uses {missing:?}, or its description leaves that out");
}
