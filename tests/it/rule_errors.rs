//! A fault in a rule file is told with its place, its value and its fix, and never with a secret.

use crate::harness::{Folder, assert_mentions, check_rules};

#[tokio::test]
async fn an_error_shows_the_line_the_value_and_the_fix() {
    let output = check_rules("rules:\n  - name: api\n  # «é»\n    limit: 100/minuet\n").await;
    let expected = r#"error: unknown unit "minuet" in limit
 --> rules.yaml:4:12
  |
4 |     limit: 100/minuet
  |            ^^^^^^^^^^ did you mean "100/minute"?
"#;
    assert_eq!(output.failure(), expected);
}

#[tokio::test]
async fn one_run_reports_every_fault_of_every_file() {
    let folder = Folder::with("rules/a.yaml", "rules:\n- {name: a, limt: 1/s}\n- {name: b, limit: x/s, key: usr}");
    folder.write("rules/b.yaml", "rules:\n\n- {name: a, limit: 1/s}");
    folder.write("rules/c.yaml", "rules: [");
    folder.write("penstock.yaml", "rules: rules\nworkers: many");
    let output = folder.penstock(["check", "--config", "penstock.yaml"]).await;
    let places = ["penstock.yaml:2:10", "a.yaml:2:13", "a.yaml:3:20", "a.yaml:3:30", "b.yaml:3:10", "c.yaml:"];
    assert_mentions(output.failure(), &places);
    assert_mentions(output.failure(), &["duplicate rule name \"a\"", "rules/a.yaml:2 has it too"]);
    assert_eq!(output.failure().matches("error: ").count(), places.len());
}

/// Each rule has one fault, so it must get one error.
async fn assert_cures(cases: &[(&str, &str)]) {
    for (fields, cure) in cases {
        let output = check_rules(format!("rules:\n  - {{name: a, {fields}}}\n")).await;
        assert_mentions(output.failure(), &["rules.yaml:2:", cure]);
        assert_eq!(output.failure().matches("error: ").count(), 1, "{}", output.stderr);
    }
}

#[tokio::test]
async fn a_limit_that_cannot_be_is_told_how_to_say_it() {
    assert_cures(&[
        ("limit: 0/s, burst: 5", "with a limit of 0"),
        ("limit: 0.5/s", r#"did you mean "1/2s"?"#),
        ("limit: 2.5/min", r#"did you mean "5/2m"?"#),
        ("limit: 10r/s", r#"did you mean "10/s"?"#),
        ("limit: '1,000/hour'", r#"did you mean "1000/hour"?"#),
        ("limit: 10k/day", r#"did you mean "10000/day"?"#),
        ("limit: 100 requests per minute", r#"did you mean "100/minute"?"#),
        ("limit: 100", "N/WINDOW"),
        ("limit: -1/s", "N/WINDOW"),
        ("limit: 1/9ms", "10 ms to 366 days"),
        ("limit: 1/367d", "10 ms to 366 days"),
        ("limit: 1/3 months", "90d"),
        ("limit: 99999999999999999999999/s", "the most is 1000000000000"),
        ("limit: [1/s, 9/m]", "found a list in limit"),
        ("limit: unlimited", "action: exempt"),
        ("key: ip", "limit is missing"),
    ])
    .await;
}

#[tokio::test]
async fn fields_that_do_not_go_together_are_errors() {
    assert_cures(&[
        ("limit: 1/s, concurrency: 2", "a rule of its own"),
        ("limit: 1/s, queue: 2", "algorithm: leaky_bucket"),
        ("limit: 1/s, slots: 2", "algorithm: sliding_window_ring"),
        ("limit: 1/s, algorithm: fixed_window, burst: 2", "algorithm: token_bucket"),
        ("limit: 1/day, algorithm: token_bucket, timezone: UTC", "algorithm: fixed_window"),
        ("limit: 1/hour, timezone: UTC", "only a day, a week or a month"),
        ("limit: 1/month, algorithm: token_bucket", "1/30d"),
        ("limit: 1/s, algorithm: leaky_bucket", "queue is missing"),
        ("limit: 1/s, algorithm: leaky_bucket, queue: 301", "queue: 300"),
        ("limit: 1/s, algorithm: leaky_bucket, queue: 9, overrides: [{when: {user: a}, limit: 1/m}]", "queue: 5"),
        ("limit: 1/s, algorithm: leaky_bucket, queue: 1, count_status: 401", "no use with leaky_bucket"),
        ("concurrency: 1, cost: {response_header: x-cost, default: 1}", "no use with concurrency"),
        ("concurrency: 1, ban: 1h", "no use with concurrency"),
        ("limit: 100001/h, algorithm: sliding_window_log", "sliding_window_ring"),
        ("limit: 5/s, cost: 6", "above the capacity of 5"),
        ("limit: 5/s, overrides: [{when: {user: a}, cost: 6}]", "above the capacity of 5"),
        ("limit: 9/s, overrides: [{when: {user: a}, limit: 2/s, cost: 3}]", "above the capacity of 2"),
        ("limit: 9/s, cost: 3, overrides: [{when: {user: a}, limit: 2/s}]", "above the capacity of 2"),
        ("limit: 9/s, overrides: [{when: {user: a}}]", "limit, concurrency or cost is missing"),
        ("limit: 9/s, overrides: [{when: {user: a}, cost: 2, burst: 3}]", "its own limit"),
        ("limit: 9/s, overrides: [{limit: 2/s}]", "when is missing"),
        ("limit: 9/s, cost: {response_header: x-cost}", "default is missing"),
        ("action: block, limit: 1/s", "no use with \"action: block\""),
        ("limit: 1/s, key: param.id, match: {path: ['/a/{id}', /b]}", "needs a {id} segment"),
        ("limit: 1/s, key: [global, ip]", "global can't be combined"),
    ])
    .await;
}

#[tokio::test]
async fn a_slip_is_told_what_was_probably_meant() {
    assert_cures(&[
        ("limti: 1/s", r#"did you mean "limit"?"#),
        ("limit:1/s", "with a space"),
        ("limit: 1/s, limit: 2/s", r#"duplicate key "limit""#),
        ("limit: 1/s, algorithm: token-bucket", r#"did you mean "token_bucket"?"#),
        ("limit: 1/day, timezone: Europe/Berln", r#"did you mean "Europe/Berlin"?"#),
        ("limit: 1/s, key: headers.x-team", r#"did you mean "header.x-team"?"#),
        ("limit: 1/s, key: globl", r#"did you mean "global"?"#),
        ("limit: 1/s, ban: 60", r#"add a unit, as in "60s""#),
        ("limit: 1/s, shadow: yes", "true or false"),
        ("limit: 1/s, count_status: 99", "[401, 5xx]"),
        ("limit: 1/s, match: ", "found nothing in match"),
        ("limit: 1/s, match: {paths: /a}", r#"did you mean "path"?"#),
        ("limit: 1/s, match: {path: []}", "empty list"),
        ("limit: 1/s, match: {path: api}", "starts with a slash"),
        ("limit: 1/s, match: {path: /api**}", "** is a whole segment"),
        ("limit: 1/s, match: {path: '/users/:id'}", "is written {id}"),
        ("limit: 1/s, match: {path: '/a?b=c'}", "query.NAME"),
        ("limit: 1/s, match: {host: 'https://a.test'}", "no scheme or path"),
        ("limit: 1/s, match: {method: GET|POST}", "[GET, POST]"),
        ("limit: 1/s, match: {ip: 10.0.0.0/33}", "CIDR"),
        ("limit: 1/s, match: {header.version: 1.10}", "put it in quotes"),
        ("limit: 1/s, match: {user: “*”}", "typographic quotes"),
    ])
    .await;
}

#[tokio::test]
async fn yaml_that_needs_quotes_or_spaces_is_told_so() {
    for (line, cure) in [
        ("    match: {host: *.example.com}", "in quotes"),
        ("    match:\n      host: *.example.com", "in quotes"),
        ("    match: {user: *}", "in quotes"),
        ("    match: {path: /users/{id}}", "in quotes"),
        ("    match: {path: [/a, /users/{id}/keys]}", "in quotes"),
        ("    match: {user: !admin}", "in quotes"),
        ("    match: {user: \"a\\*\"}", "single quotes"),
        ("    message: Sorry: too many", "needs quotes"),
        ("    key:\u{a0}ip", "plain space"),
        ("```", "Markdown"),
        ("\tkey: ip", "indent with spaces"),
        ("    match:\n\t\tpath: /a", "indent with spaces"),
    ] {
        let text = format!("rules:\n  - name: a\n    limit: 1/s\n{line}\n");
        assert_mentions(check_rules(&text).await.failure(), &[&format!("rules.yaml:{}:", text.lines().count()), cure]);
    }
}

#[tokio::test]
async fn neither_an_error_nor_the_listing_shows_a_secret() {
    for rest in [
        "    action: exempt\n    match: {header.x-api-key: hunter2}",
        "    action: exempt\n    match: {header.x-api-key: hunter2, ip: junk}",
        "    action: exempt\n    match: {ip: junk, cookie.sid: [hunter2]}",
        "    action: exempt\n    match: {heder.x-api-kye: hunter2}",
        "    action: exempt\n    match: {header.x-api-key: hunter2",
        "    action: exempt\n    match: {header.x-api-key:hunter2}",
        "    action: exempt\n    match:\n      header.authorization:\n      - a\n      - *hunter2",
        "    action: exempt\n    match:\n      query.token: [hunter2, 1.5]",
        "    action: exemtp # was hunter2",
    ] {
        let output = check_rules(format!("rules:\n  - name: a\n{rest}")).await;
        assert!(!format!("{output:?}").contains("hunter2"), "{}{}", output.stdout, output.stderr);
    }
}

#[tokio::test]
async fn control_characters_in_a_file_do_not_reach_the_terminal() {
    let output = check_rules("rules: [{name: \"\\e[2J\", \"\\e[1m\": 1, match: {\"query.\\e\": []}}]").await;
    assert!(!output.failure().contains('\x1b'), "{:?}", output.stderr);
}

#[tokio::test]
async fn a_condition_that_would_silently_mean_something_else_is_refused() {
    for (fields, cause) in
        [("unless: {}", "unless has no fields"), ("match: {user: 'sha256:0123456789ab'}", "all 64 digits")]
    {
        assert_mentions(check_rules(format!("rules: [{{name: a, limit: 1/s, {fields}}}]")).await.failure(), &[cause]);
    }
}

#[tokio::test]
async fn an_error_beside_a_webhook_hides_its_url() {
    let rules = "rules: [{name: a, limit: 1/day, notify: {at: [many], url: 'https://hooks.example/hidden'}}]";
    let checked = check_rules(rules).await;
    assert!(checked.failure().contains("many") && !checked.failure().contains("hidden"), "{}", checked.failure());
}
