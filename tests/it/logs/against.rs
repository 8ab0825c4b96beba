//! `replay --against`

use serde_json::json;

use crate::harness::{Folder, Output, assert_mentions};
use crate::log_tools::{at, line, tool};

/// Of 1,000 requests, the edit refuses three that passed, and lets two pass that were blocked.
async fn compare(flags: &str) -> Output {
    let folder =
        Folder::with("old.yaml", "rules: [{name: a, limit: 9/day}, {name: b, match: {path: /b}, action: block}]");
    folder.write("new.yaml", "rules: [{name: tighter, limit: 7/day}]");
    let busy = [("192.0.2.1", "/", 12), ("192.0.2.2", "/", 8), ("192.0.2.3", "/b", 2)];
    let quiet = (0..978).map(|number| line(&format!("10.0.{}.{}", number / 256, number % 256), 0, "/"));
    let lines = busy.into_iter().map(|(ip, target, count)| line(ip, 0, target).repeat(count)).chain(quiet);
    folder.write("access.log", lines.collect::<String>());
    folder.penstock("replay --rules new.yaml access.log".split(' ').chain(flags.split(' '))).await
}

#[tokio::test]
async fn the_clients_that_an_edit_treats_differently_are_listed() {
    let client = |key, rule, requests| json!({"key": key, "rule": rule, "requests": requests});
    let replay = compare("--against old.yaml --json").await.json();
    let refused = [client("192.0.2.1", "tighter", 2), client("192.0.2.2", "tighter", 1)];
    assert_eq!(replay["newly_refused"], json!({"requests": 3, "clients": refused}));
    assert_eq!(replay["newly_allowed"], json!({"requests": 2, "clients": [client("192.0.2.3", "b", 2)]}));
    assert_eq!(replay["limited"], 6);
    let table = compare("--against old.yaml").await;
    assert_mentions(
        table.success(),
        &["Newly refused: 3 (0.300%)", "2  192.0.2.1  (rule tighter)", "Newly let through: 2"],
    );
}

#[tokio::test]
async fn it_fails_only_past_the_share_that_is_given() {
    compare("--against old.yaml --max-newly-refused 0.3%").await.success();
    compare("--against new.yaml --max-newly-refused 0").await.success();
    let past = compare("--against old.yaml --max-newly-refused 0.299%").await;
    assert_mentions(past.failure(), &["3 (0.300%) of the requests are newly refused", "0.299%"]);
    assert_mentions(&past.stdout, &["192.0.2.1"]);
    for faulty in [
        "--against old.yaml --max-newly-refused 0.1",
        "--against old.yaml --max-newly-refused 101%",
        "--max-newly-refused 1%",
    ] {
        assert_eq!(compare(faulty).await.code, Some(2), "{faulty}");
    }
    assert_mentions(compare("--against gone.yaml").await.failure(), &["gone.yaml"]);
}

#[tokio::test]
async fn strict_fails_only_for_a_changed_rule_that_the_log_falls_short_of() {
    let rules =
        |limit| format!("rules: [{{name: a, key: header.x-a, limit: {limit}/day}}, {{name: b, concurrency: 1}}]");
    let folder = Folder::with("old.yaml", rules(5));
    folder.write("access.log", at(&[0]));
    let replay = async |limit| {
        folder.write("new.yaml", format!("\n{}", rules(limit)));
        folder.penstock("replay --strict --rules new.yaml --against old.yaml access.log".split(' ')).await
    };
    replay(5).await.success();
    assert!(replay(4).await.failure().ends_with("--strict allows none: a\n"));
}

#[tokio::test]
async fn a_budget_is_left_out_with_a_warning_and_the_other_rules_are_replayed() {
    let output =
        tool("replay --json", "{name: budget, limit: $1/day}, {name: calls, limit: 2/day}", &[at(&[0; 3])]).await;
    assert_eq!(["allowed", "limited", "blocked"].map(|it| output.json()[it].clone()), [2, 1, 0]);
    assert_mentions(&output.stderr, &["rule budget needs what the log lacks: the tokens of each call"]);
}
