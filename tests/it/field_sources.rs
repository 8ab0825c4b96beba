//! A request field that nothing gives a source: gateways refuse to read it, and tools warn.

use serde_json::json;

use crate::harness::{
    Authority, Folder, Gateway, Issuer, Output, Setup, Upstream, assert_mentions, eventually, penstock,
};
use crate::log_tools::{tool, top};

const PER_USER: &str = "rules: [{name: per-user, key: user, limit: 5/hour}]";
const UPSTREAM: &str = "upstreams: [{name: api, servers: ['http://127.0.0.1:1']}]";
const ANY_PORTS: [&str; 4] = ["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"];

/// Each field, what its error says to set, and a configuration that sets it.
const FIELDS: [(&str, &str, &str); 7] = [
    ("user", "--user header.x-user-id", "identity: {user: header.x-id}"),
    ("claim.plan", "identity.jwt", "identity: {jwt: {secret: s}}"),
    ("account", "identity.accounts", "identity: {accounts: {key: header.x-api-key, file: accounts.csv}}"),
    ("account.plan", "identity.accounts", "identity: {accounts: {key: header.x-api-key, file: accounts.csv}}"),
    ("cert.subject", "tls.client_ca", "tls: {cert: cert.pem, key: key.pem, client_ca: ca.pem}"),
    ("cert.san", "tls.client_ca", "decisions: {listen: '127.0.0.1:0'}"),
    ("model", "api: openai", "upstreams: [{name: api, servers: ['http://127.0.0.1:1'], api: openai}]"),
];

/// No source is named, but the files for each are there.
fn bare(rules: &str) -> Setup {
    let authority = Authority::new();
    let server = authority.issue();
    let setup = Setup::new(rules).without_user().file("accounts.csv", "key,account,plan\nk,acme,5\n");
    setup.file("cert.pem", server.cert).file("key.pem", server.key).file("ca.pem", authority.pem())
}

async fn check(folder: &Folder) -> Output {
    folder.penstock(["check", "--config", "penstock.yaml"]).await
}

/// What `serve` says as it refuses to start, which `check` must say too.
async fn refusal(folder: &Folder) -> String {
    let served = folder.penstock(["serve", "--config", "penstock.yaml"].into_iter().chain(ANY_PORTS)).await;
    assert_eq!(check(folder).await.failure(), served.failure());
    served.stderr
}

#[tokio::test]
async fn a_rule_is_refused_at_the_line_that_reads_the_field_until_it_has_a_source() {
    let parts = [
        "key: FIELD",
        "key: [ip, FIELD]",
        "match: [{path: /a}, {FIELD: a}]",
        "unless: {FIELD: a}",
        "overrides: [{when: {FIELD: a}, limit: 9/month}]",
        "overage: {FIELD: a}",
        "limit_from: FIELD",
        "resets_on: FIELD",
    ];
    for (field, fix, source) in FIELDS {
        let is_trusted = field.ends_with(".plan");
        for part in parts[..if is_trusted { 8 } else { 6 }].iter().map(|part| part.replace("FIELD", field)) {
            let setup = bare(&format!("rules:\n  - name: user\n    limit: 5/month\n    {part}\n"));
            let error = refusal(&setup.folder()).await;
            assert_mentions(&error, &[&format!("rule user reads {field},"), "rules.yaml:4:", fix]);
            assert_eq!(error.matches("error: ").count(), 1, "{error}");
            if part.starts_with("key") {
                check(&setup.config(source).folder()).await.success();
            }
        }
    }
}

#[tokio::test]
async fn rules_that_block_exempt_or_only_watch_need_sources_too() {
    for effect in ["action: block", "action: exempt", "limit: 1/s, shadow: true"] {
        let setup = bare(&format!("rules: [{{name: a, match: {{user: ann}}, {effect}}}]"));
        assert_mentions(&refusal(&setup.folder()).await, &["rule a reads user"]);
    }
}

#[tokio::test]
async fn a_cost_in_tokens_needs_a_model_api() {
    let setup = bare("rules:\n  - name: budget\n    limit: 9999/day\n    cost: {tokens: {input: 1, output: 1}}\n");
    assert_mentions(&refusal(&setup.folder()).await, &["rule budget counts tokens", "rules.yaml:4:", "api: openai"]);
    check(&setup.clone().with_decisions().folder()).await.success();
    let folder = setup.config(FIELDS[6].2).folder();
    check(&folder).await.success();
    let replaced = folder.penstock(["check", "--config", "penstock.yaml", "--upstream", "http://127.0.0.1:1"]).await;
    assert_mentions(replaced.failure(), &["--upstream would drop the set_headers, capacity or api"]);
}

#[tokio::test]
async fn the_configuration_is_held_to_the_same() {
    let upstream = |part: &str| format!("upstreams:\n  - {{name: api, servers: ['http://127.0.0.1:1'], {part}}}");
    let beside = |section: &str| format!("{UPSTREAM}\n{section}");
    let decisions = "\ndecisions: {listen: '127.0.0.1:0'}";
    let meter = |part: &str| beside(&format!("usage: {{folder: usage, meters: [{{name: m, {part}}}]}}"));
    let accounts = |part: &str| format!("accounts: {{file: accounts.csv, {part}}}");
    let public = |field: &str| accounts(&format!("key: header.k, public: {{{field}: a}}"));
    let identity = |part: &str| beside(&format!("identity: {{{part}}}"));
    for (config, problem) in [
        (upstream("match: {user: ann}"), "upstream api reads user"),
        (upstream("match: {account.plan: pro}"), "upstream api reads account.plan"),
        (upstream("match: {cert.san: a}") + decisions, "upstream api reads cert.san"),
        (upstream("match: {domain: a}") + decisions, "upstream api reads domain"),
        (upstream("api: openai, unmetered: {claim.role: admin}"), "upstream api reads claim.role"),
        (upstream("set_headers: {x-user: {from: user}}"), "upstream api reads user"),
        (upstream("set_headers: {x-model: {from: model}}") + decisions, "upstream api reads model"),
        (beside("decisions: {set_headers: {x-account: {from: account}}}"), "decisions.set_headers reads account"),
        (meter("by: [ip, user]"), "meter m reads user"),
        (meter("by: [model]"), "meter m reads model"),
        (meter("match: {account: '*'}"), "meter m reads account"),
        (meter("match: {domain: mail}"), "meter m reads domain"),
        (identity("user: account"), "identity.user reads account"),
        (identity("user: cert.subject"), "identity.user reads cert.subject"),
        (identity("user: descriptor.user"), "identity.user reads descriptor.user"),
        (identity(&accounts("key: user")), "key names the user"),
        (identity(&accounts("key: cert.san")), "identity.accounts reads cert.san"),
        (identity(&public("user")), "identity.accounts reads user"),
        (identity(&public("claim.sub")), "identity.accounts reads claim.sub"),
        (identity(&format!("user: account, {}", public("user"))), "public can't test user"),
    ] {
        let folder = bare("rules: []").folder();
        folder.write("penstock.yaml", config);
        assert_mentions(&refusal(&folder).await, &[problem, "penstock.yaml:2:"]);
    }
}

#[tokio::test]
async fn a_user_from_descriptors_is_no_source_for_a_rule_on_requests() {
    let setup = bare(PER_USER).with_decisions().config("identity: {user: descriptor.user}");
    assert_mentions(&refusal(&setup.folder()).await, &["rule per-user reads user"]);
}

#[tokio::test]
async fn the_readmes_rules_need_no_source() {
    let (_, rest) = include_str!("../../README.md").split_once("```yaml\n").unwrap();
    assert_eq!(bare(rest.split_once("```").unwrap().0).start().await.get("/").await.status, 200);
}

#[tokio::test]
async fn a_faulty_source_is_not_also_called_missing() {
    let setup = bare("rules: [{name: a, key: account, limit: 1/s}]").config("identity: {accounts: {file: a.csv}}");
    assert_eq!(refusal(&setup.folder()).await.matches("error: ").count(), 1);
}

#[tokio::test]
async fn the_flag_names_the_user_without_a_file() {
    let (upstream, folder) = (Upstream::echo(), Folder::with("r.yaml", PER_USER));
    let url = upstream.url();
    let flags = ["--rules", "r.yaml", "--upstream", &url].into_iter().chain(ANY_PORTS);
    for command in ["serve", "check"] {
        let run = async |more: &[&str]| {
            folder.penstock([command].into_iter().chain(flags.clone()).chain(more.iter().copied())).await
        };
        assert_mentions(
            run(&[]).await.failure(),
            &["r.yaml:1:", "--user header.x-user-id", "identity.user", "identity.jwt"],
        );
        assert_mentions(run(&["--user", "claim.sub"]).await.failure(), &["--user reads claim.sub", "identity.jwt"]);
        for unusable in ["user", "body.email", "x-user-id"] {
            assert_eq!(run(&["--user", unusable]).await.code, Some(2), "{unusable}");
        }
    }
    let gateway = Gateway::spawn(penstock(["serve", "--user", "header.x-user-id"]).args(flags), folder).await;
    assert_eq!([gateway.get("/").user("ann").passes(6).await, gateway.get("/").user("bob").passes(6).await], [5, 5]);
}

#[tokio::test]
async fn the_flag_beats_the_file_and_its_secret_is_hidden() {
    let setup = Setup::new(PER_USER).config("log: {access: access.log}");
    for setup in [setup.clone().args(["--user", "header.x-api-key"]), setup.env("PENSTOCK_USER", "header.x-api-key")] {
        let gateway = setup.start().await;
        for (user, passes) in [("ann", 5), ("bob", 0)] {
            assert_eq!(gateway.get("/").user(user).header("x-api-key", "hunter2").passes(5).await, passes);
        }
        gateway.access_log(10).await;
        assert!(!gateway.folder.read("access.log").contains("hunter2"));
    }
}

#[tokio::test]
async fn a_reload_that_loses_a_source_keeps_the_old_rules() {
    let gateway = Setup::new(PER_USER).start().await;
    let limits = async |user| gateway.get("/").user(user).passes(6).await;
    gateway.folder.write("rules/rules.yaml", "rules: [{name: monthly, key: account, limit: 99/month}]");
    gateway.process.logged("rule monthly reads account").await;
    assert_eq!(limits("ann").await, 5);

    gateway.edit_rules(PER_USER).await;
    let config = gateway.folder.read("penstock.yaml");
    gateway.folder.write("penstock.yaml", config.replace("user: header.x-user-id", ""));
    gateway.process.logged("rule per-user reads user").await;
    assert_eq!([limits("ann").await, limits("bob").await, limits("eve").await], [0, 5, 5]);
}

#[tokio::test]
async fn without_a_source_the_header_names_nobody() {
    let setup = bare("rules: [{name: per-ip, limit: 2/hour}]").config("log: {access: access.log}");
    let gateway = setup.start().await;
    for (field, fix) in [("user", "identity.user"), ("account", "identity.accounts")] {
        let ban = json!({"field": field, "value": "ann", "for": "1h"}).to_string();
        let reply =
            gateway.admin.request("PUT", "/api/bans").header("content-type", "application/json").body(ban).await;
        assert_eq!(reply.status, 400);
        assert_mentions(&reply.text(), &[fix]);
    }
    assert_eq!(gateway.get("/").user("ann").passes(3).await, 2);
    assert!(gateway.access_log(3).await.iter().all(|line| line["user"].is_null()));
    let ranked = async |by| gateway.admin.get(&format!("/api/top?by={by}")).await.json()["top"].clone();
    eventually("the requests are ranked", async || ranked("ip").await != json!([])).await;
    assert_eq!(ranked("user").await, json!([]));
    assert!(!gateway.admin.get("/api/refusals").await.text().contains("ann"));
}

#[tokio::test]
async fn check_and_explain_warn_of_rules_on_their_own() {
    let rules =
        "rules:\n  - {name: a, key: user, limit: 1/s}\n  - {name: b, key: [user, account, claim.sub], limit: 1/s}";
    let folder = Folder::with("r.yaml", rules);
    let explain = ["explain", "--json", "--rules", "r.yaml", "-H", "x-user-id: ann", "/"];
    let explained = folder.penstock(explain).await;
    assert_eq!(explained.json()["user"], json!(null));
    for output in [explained, folder.penstock(["check", "--rules", "r.yaml"]).await] {
        output.success();
        assert_mentions(
            &output.stderr,
            &["warning: r.yaml:2: rule a reads user", "b reads account", "b reads claim.sub"],
        );
        assert_eq!(output.stderr.lines().count(), 3, "{output:?}");
    }
    let named = folder.penstock(explain.into_iter().chain(["--user", "header.x-user-id"])).await;
    assert_eq!(named.json()["user"], "ann");
    assert!(!named.stderr.contains("reads user"), "{named:?}");
}

#[tokio::test]
async fn replay_and_report_warn_and_go_by_the_logs_own_users() {
    let line = |user: &str, header: &str| {
        let headers = json!({"X-User-Id": [header]});
        let request = json!({"remote_ip": "192.0.2.1", "method": "GET", "host": "a", "uri": "/", "headers": headers});
        json!({"ts": 1_905_242_405.5, "request": request, "user_id": user, "status": 200}).to_string() + "\n"
    };
    let log = [line("ann", "x") + &line("ann", "y") + &line("bob", "z")];
    let rule = "{name: a, key: user, limit: 1/hour}";

    let replayed = tool("replay --json", rule, &log).await;
    assert_eq!(replayed.json()["rules"][0]["top"], json!([{"key": "ann", "limited": 1}]));
    assert_mentions(&replayed.stderr, &["warning", "rule a reads user"]);
    let reported = tool("report --json --by user", "", &log).await;
    assert_eq!(reported.json()["top"], top(&[("ann", 2), ("bob", 1)]));
    assert_mentions(&reported.stderr, &["warning", "--user"]);

    let replayed = tool("replay --json --user header.x-user-id", rule, &log).await;
    assert_eq!((&replayed.json()["allowed"], &*replayed.stderr), (&json!(3), ""));
    let reported = tool("report --json --by user --user header.x-user-id", "", &log).await;
    assert_eq!((&reported.json()["top"], &*reported.stderr), (&top(&[("x", 1), ("y", 1), ("z", 1)]), ""));
}

#[tokio::test]
async fn the_demo_names_the_header_unless_tokens_name_the_user() {
    let demo = || penstock(["demo", "--rules", "r.yaml"].into_iter().chain(ANY_PORTS));
    let by_header = Gateway::spawn(&mut demo(), Folder::with("r.yaml", PER_USER)).await;
    let by_token = Gateway::spawn(demo().env("PENSTOCK_JWT_SECRET", "s"), Folder::with("r.yaml", PER_USER)).await;
    let token = Issuer::with_secret("s").sign(json!({"sub": "ann"}));
    for (user, under_one_token) in [("ann", 5), ("bob", 0)] {
        assert_eq!(by_header.get("/").user(user).passes(6).await, 5);
        assert_eq!(by_token.get("/").user(user).bearer(&token).passes(6).await, under_one_token);
    }
}
