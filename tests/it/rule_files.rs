//! Rule files as people save them load the same, and reading them has bounds.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use crate::harness::{Folder, assert_mentions, check_rules};

const PLAIN: &str = "\
rules:
  - name: login
    match: {method: POST, path: /login}
    limit: 5/10m
    message: Zu viele Versuche, später wieder
  - name: search
    match:
      ip: [192.0.2.0/24, 2001:db8::/32]
    limit: 5/10m
";

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

async fn understood(fields: &str) -> Value {
    check_rules(format!("rules: [{{name: a, {fields}}}]")).await.json()["rules"][0].take()
}

async fn names_in(folder: &Folder) -> Vec<String> {
    let checked = folder.penstock(["check", "--json", "--rules", "rules"]).await.json();
    checked["rules"].as_array().unwrap().iter().map(|rule| rule["name"].as_str().unwrap().to_owned()).collect()
}

fn rule_named(name: &str) -> String {
    format!("rules: [{{name: {name}, limit: 1/s}}]")
}

#[tokio::test]
async fn the_same_rules_load_the_same_however_they_are_saved() {
    let expected = check_rules(PLAIN).await.json();
    let merged = "
x-limit: &limit {limit: 5/10m, name: overridden}
rules:
- <<: [*limit, {limit: 9/s}]
  name: search
  match:
    ip: [
      192.0.2.0/24,
      '2001:db8::/32',
    ]
- {name: login, <<: *limit, match: [{method: [POST], path: \"/login\"}], message: 'Zu viele Versuche, später wieder'}
";
    let as_json = serde_yaml::from_str::<Value>(PLAIN).unwrap();
    for saved in [
        PLAIN.replace('\n', "\r\n").into_bytes(),
        PLAIN.replace('\n', "\r").into_bytes(),
        PLAIN.replace('\n', "  # a comment\n\n").into_bytes(),
        PLAIN.trim_end().into(),
        format!("\u{feff}{PLAIN}").into_bytes(),
        utf16(&PLAIN.replace('\n', "\r\n"), u16::to_le_bytes),
        utf16(PLAIN, u16::to_be_bytes),
        format!("---\n{}---\n", PLAIN.replace("  - name: search", "---\nrules:\n  - name: search")).into_bytes(),
        merged.into(),
        format!("{as_json}").into_bytes(),
        format!("{as_json:#}").replace("  ", "\t").into_bytes(),
    ] {
        assert_eq!(check_rules(&saved).await.json(), expected, "{}", String::from_utf8_lossy(&saved));
    }
}

#[tokio::test]
async fn a_limit_may_be_spelled_in_many_ways() {
    for (spellings, limit) in [
        (&["100/minute", "100/min", "100/m", "100 / Minute", "100 PER MINUTE", "100/60s", "100/1M"][..], "100/minute"),
        (&["10/5s", "10 per 5 seconds", "10/5000ms"], "10/5 seconds"),
        (&["10_000/day", "10000/24h"], "10000/day"),
        (&["7/1h30m", "7/1.5h"], "7/90 minutes"),
        (&["5/week"], "5/week"),
        (&["5/Month", "5 per 1 month"], "5/month"),
        (&["1000000000000/366d"], "1000000000000/366 days"),
        (&["1/10ms"], "1/10 milliseconds"),
    ] {
        for spelling in spellings {
            assert_eq!(understood(&format!("limit: {spelling}")).await["limit"], limit, "{spelling}");
        }
    }
}

#[tokio::test]
async fn check_prints_a_rule_with_its_defaults() {
    let expected = json!({
        "name": "a", "file": "rules.yaml", "action": "limit", "key": ["ip"], "if_missing": "ip", "limit": "9/second",
        "algorithm": "token_bucket", "burst": 9, "cost": 1, "shadow": false,
    });
    assert_eq!(understood("limit: 9/s").await, expected);
    assert_eq!(understood("limit: 9/month").await["algorithm"], "fixed_window");
    assert_eq!(understood("limit: 9/day, timezone: europe/berlin").await["timezone"], "Europe/Berlin");
    assert_eq!(understood("limit: 9/day, algorithm: fixed_window").await["timezone"], "UTC");
    assert_eq!(understood("limit: 9/day, algorithm: sliding_window_ring").await["slots"], 60);
    assert_eq!(understood("limit: 9/s, count_status: [401, 5XX]").await["count_status"], json!([401, "5xx"]));
}

#[tokio::test]
async fn an_override_takes_burst_from_its_own_limit_and_queue_from_the_rule() {
    let tiers = "overrides: [{when: {user: a}, limit: 50/s}]";
    assert_eq!(understood(&format!("limit: 9/s, burst: 2, {tiers}")).await["overrides"][0]["burst"], 50);
    let leaky = format!("limit: 9/s, algorithm: leaky_bucket, queue: 4, {tiers}");
    assert_eq!(understood(&leaky).await["overrides"][0]["queue"], 4);
}

#[tokio::test]
async fn a_folder_is_read_with_its_subfolders_and_links_but_not_its_hidden_files() {
    let folder = Folder::with("rules/a.yaml", rule_named("a"));
    folder.write("rules/team/b.yml", rule_named("b"));
    folder.write("rules/none.yaml", "rules: []");
    symlink(folder.write("elsewhere/c.txt", rule_named("c")), folder.path("rules/c.yaml")).unwrap();
    symlink(folder.path("rules"), folder.path("rules/team/loop")).unwrap();
    for ignored in [".a.yaml.swp", ".hidden.yaml", "a.yaml~", "..data/a.yaml", "README.md"] {
        folder.write(&format!("rules/{ignored}"), "{ not yaml");
    }
    assert_eq!(names_in(&folder).await, ["a", "b", "c"]);
}

#[tokio::test]
async fn what_looks_like_a_half_finished_write_is_an_error() {
    for empty in ["", "\n", "# rules\n", "---\n"] {
        assert_mentions(check_rules(empty).await.failure(), &["rules.yaml:1", "empty", "rules: []"]);
    }
    assert_mentions(check_rules("rules:\n").await.failure(), &["found nothing in rules", "rules: []"]);
    assert_eq!(check_rules("rules: []").await.json(), json!({"rules": []}));

    let folder = Folder::new();
    fs::create_dir(folder.path("rules")).unwrap();
    assert_mentions(folder.penstock(["check", "--rules", "rules"]).await.failure(), &["has no *.yaml"]);
    symlink("gone", folder.path("rules/a.yaml")).unwrap();
    assert_mentions(folder.penstock(["check", "--rules", "rules"]).await.failure(), &["can't read rules/a.yaml"]);
}

#[tokio::test]
async fn a_file_in_another_encoding_is_told_the_line_and_the_cure() {
    assert_mentions(
        check_rules(b"rules: []\n# sp\xe4ter\n").await.failure(),
        &["rules.yaml:2", "save the file as UTF-8"],
    );
    assert_mentions(check_rules(&utf16(PLAIN, u16::to_le_bytes)[2..]).await.failure(), &["save the file as UTF-8"]);
}

#[tokio::test]
async fn input_past_a_limit_is_refused_by_name() {
    let laughs: String = (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let nested_aliases: String = (1..200).map(|n| format!("x-{n}: &a{n} [*a{}]\n", n - 1)).collect();
    let rules: String = (0..10_001).map(|n| format!("- {{name: r{n}, action: block}}\n")).collect();
    for (contents, cause) in [
        (format!("rules: []\n#{}", " ".repeat(8 << 20)), "larger than 8 MiB"),
        (format!("rules: {}", "[".repeat(50_000)), "128 levels"),
        (format!("rules:\n{}a", "- ".repeat(50_000)), "128 levels"),
        (format!("x-0: &a0 a\n{nested_aliases}"), "128 levels"),
        (format!("x-0: &a0 a\n{laughs}rules: *a39"), "aliases multiply"),
        ("rules: &self [*self]".to_owned(), "its own anchor"),
        (format!("rules:\n{rules}"), "more than 10000 rules"),
    ] {
        assert_mentions(check_rules(contents).await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn a_file_of_nothing_but_faults_gets_a_report_that_ends() {
    let output = check_rules(format!("rules:\n{}", "- {nmae: a}\n".repeat(5_000))).await;
    assert_eq!(output.failure().matches("error: ").count(), 100);
    assert_mentions(output.failure(), &["and 4900 more errors"]);
}
