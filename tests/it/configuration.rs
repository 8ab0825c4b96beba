//! The configuration file, flags and the environment.

use crate::harness::{
    Authority, Folder, Gateway, RedisServer, Setup, Upstream, assert_mentions, check_config, penstock, run,
};

#[tokio::test]
async fn the_shipped_configuration_and_rules_are_valid() {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/config/penstock.yaml");
    let output = Folder::new().penstock(["check", "--config", config]).await;
    assert_eq!((output.success(), output.stderr.as_str()), ("ok: 4 rules, 4 tests, 1 upstream\n", ""));
}

#[tokio::test]
async fn a_fault_is_told_with_its_line_and_its_fix() {
    for (config, cure) in [
        ("lsten: 0.0.0.0:80", r#"did you mean "listen"?"#),
        ("listen: 8080", r#"did you mean "0.0.0.0:8080"?"#),
        ("admin: {listen: 'localhost:9'}", r#"did you mean "127.0.0.1:9"?"#),
        ("workers: 0", "from 1 to 1024"),
        ("shutdown_timeout: 25", r#""25s""#),
        ("rules: [{name: a}]", "the path of a rule file or folder"),
        ("upstreams: [{name: a}]", "servers is missing"),
        ("upstreams: [{name: a, servers: ['a.test:3000']}]", "http://HOST[:PORT]"),
        ("upstreams: [{name: a, servers: ['http://a.test:99999']}]", "http://HOST[:PORT]"),
        ("upstreams: [{name: a, servers: ['http://a.test/v1']}]", "requests keep their own path"),
        ("upstreams: [{name: a, servers: 'http://a.test'}, {name: a, servers: 'http://b.test'}]", "duplicate upstream"),
        ("upstreams: [{name: a, servers: 'http://a.test', ca: gone.pem}]", "can't read gone.pem"),
        ("upstreams: [{name: a, servers: 'http://a.test', ca: penstock.yaml}]", "BEGIN CERTIFICATE"),
        ("store: {redis: 'a.test:6379'}", "starts with redis://"),
        ("store: {prefix: '{a}'}", "without spaces or braces"),
        ("store: {timeout: 0s}", "at least 1ms"),
        ("store: {on_failure: open}", "local, allow, deny"),
        ("identity: {trusted_proxies: [10.0.0]}", "CIDR"),
        ("identity: {proxy_protocol: true}", "trusted_proxies"),
        ("identity: {user: claim.sub}", "identity.jwt"),
        ("identity: {user: x-user}", r#"did you mean "header.x-user"?"#),
        ("admin: {token: '${TOKEN}'}", "set PENSTOCK_ADMIN_TOKEN"),
        ("identity: {jwt: {secret: '${KEY}'}}", "set PENSTOCK_JWT_SECRET"),
        ("identity: {user: body.email}", "before the body is read"),
        ("identity: {user: user}", "where the user comes from"),
        ("identity: {jwt: {issuer: a}}", "add jwks, public_key or secret"),
        ("identity: {jwt: {secret: a, jwks: 'https://a.test'}}", "keep one"),
        ("identity: {jwt: {jwks: 'https://a.test', issuer: a}}", "audience: any"),
        ("identity: {jwt: {jwks: 'https://a.test', audiance: a}}", r#"did you mean "audience"?"#),
        ("identity: {jwt: {jwks: 'https://a.test', audience: ''}}", "the audience's name"),
        ("identity: {jwt: {jwks: 'https://a.test', audience: []}}", "empty list"),
        ("identity: {jwt: {jwks: 'https://a.test', audience: [api, any]}}", "can't be combined"),
        ("identity: {jwt: {jwks: penstock.yaml}}", "a key set is a JSON object"),
        ("identity: {jwt: {public_key: penstock.yaml}}", "BEGIN PUBLIC KEY"),
        ("headers: [itef]", r#"did you mean "ietf"?"#),
        ("cors: {origins: ['*'], credentials: true}", "one by one"),
        ("cors: {origins: [app.test]}", "a scheme and a host"),
    ] {
        let output = check_config(format!("# The second line is at fault.\n{config}\n")).await;
        assert_mentions(output.failure(), &["penstock.yaml:2:", cure]);
        assert_eq!(output.failure().matches("error: ").count(), 1, "{}", output.stderr);
    }
}

#[tokio::test]
async fn sections_may_be_empty_but_the_file_may_not() {
    check_config("store:\n  # redis: redis://a.test\nlog:\nidentity:\n  jwt:\nheaders: []\n").await.success();
    assert_mentions(check_config("# nothing\n").await.failure(), &["the file is empty"]);
    assert_mentions(
        check_config("workers: 1\n---\nworkers: 2\n").await.failure(),
        &["penstock.yaml:3", "second document"],
    );
}

#[tokio::test]
async fn a_key_must_belong_to_its_certificate() {
    let authority = Authority::new();
    let (ours, other) = (authority.issue(), authority.issue());
    let folder = Folder::with("etc/penstock.yaml", "tls: {cert: chain.pem, key: key.pem}");
    folder.write("etc/chain.pem", &ours.cert);
    folder.write("etc/key.pem", &other.key);
    let check = async || folder.penstock(["check", "--config", "etc/penstock.yaml"]).await;
    assert_mentions(check().await.failure(), &["does not belong to the certificate"]);
    folder.write("etc/key.pem", &ours.key);
    check().await.success();
}

#[tokio::test]
async fn no_error_shows_a_secret() {
    for config in [
        "admin: {listen: junk, token: hunter2}",
        "admin: {tokn: hunter2}",
        "admin: {token: [hunter2]}",
        "admin: hunter2",
        "PASSWORD=hunter2",
        "admin:\n  token: a\n  token: hunter2",
        "admin:\n  token:hunter2",
        "admin:\n  tokn: *hunter2",
        "admin:\n\ttoken: hunter2",
        "x-a: &a {token: hunter2, listen: junk}\nadmin: *a",
        "store: {redis: 'redis://:hunter2@a.test:port'}",
        "store: {redis: ':hunter2@a.test'}",
        "store: {redis: 'redis+sentinel://a.test?sentinel_password=hunter2'}",
        "store: redis://:hunter2@a.test",
        "listen: redis://:hunter2@a.test",
        "upstreams: [{name: a, servers: ['http://me:hunter2@a.test']}]",
        "identity: {jwt: {secret: hunter2, jwks: gone.json}}",
        "identity: {jwt: {secret: \"hunter2}}",
        "tls: {cert: a.pem, key: '-----BEGIN PRIVATE KEY----- hunter2'}",
    ] {
        let output = check_config(config).await;
        assert!(!output.failure().contains("hunter2"), "{}", output.stderr);
    }
}

#[tokio::test]
async fn wrong_usage_exits_with_2_and_shows_no_password() {
    for (arguments, cure) in [
        (&[][..], "Usage"),
        (&["check"], "--config"),
        (&["serve"], "--upstream"),
        (&["explain", "/"], "--rules"),
        (&["check", "--limit", "10r/s"], r#"did you mean "10/s"?"#),
        (&["check", "--limit", "1/s", "--workers", "0"], "--workers"),
        (&["check", "--limit", "1/s", "--redis", "redis://:hunter2@a.test:port"], "HOST:PORT"),
        (&["check", "--limit", "1/s", "--upstream", "http://me:hunter2@a.test"], "password"),
        (&["schema", "other"], "config, rules"),
    ] {
        let output = run(&mut penstock(arguments.iter().copied())).await;
        assert_eq!(output.code, Some(2), "{output:?}");
        assert_mentions(&output.stderr, &[cure]);
        assert!(!output.stderr.contains("hunter2"), "{}", output.stderr);
    }
    let help = run(penstock(["check", "--help"]).env("PENSTOCK_REDIS", "redis://:hunter2@a.test")).await;
    assert!(help.success().contains("PENSTOCK_REDIS") && !help.stdout.contains("hunter2"));
}

#[tokio::test]
async fn a_flag_beats_the_environment_which_beats_the_file() {
    let (from_environment, from_flag) = (Upstream::echo(), Upstream::echo());
    let setup = Setup::new("rules: []").env("PENSTOCK_UPSTREAM", &from_environment.url());
    let with_flag = setup.clone().args(["--upstream", &from_flag.url()]);
    for (setup, requests) in [(setup, (1, 0)), (with_flag, (1, 1))] {
        assert_eq!(setup.start().await.get("/").await.status, 200);
        assert_eq!((from_environment.requests(), from_flag.requests()), requests);
    }
}

#[tokio::test]
async fn the_upstream_flag_does_not_drop_what_guards_an_upstream() {
    for guard in ["set_headers: {x-client: {from: ip}}", "api: openai"] {
        let setup =
            Setup::new("rules: []").config(&format!("upstreams: [{{name: a, servers: 'http://a.test', {guard}}}]"));
        let output =
            setup.folder().penstock(["check", "--config", "penstock.yaml", "--upstream", "http://b.test"]).await;
        assert_mentions(output.failure(), &["would drop the set_headers, capacity or api", "servers"]);
    }
}

#[tokio::test]
async fn flags_alone_are_a_whole_deployment_and_no_file_is_read_unnamed() {
    let upstream = Upstream::echo();
    let folder = Folder::with("penstock.yaml", "{ not yaml");
    folder.write("rules/a.yaml", "rules: [{name: a, action: block}]");
    let mut command = penstock(["serve", "--upstream", &upstream.url(), "--limit", "3/hour"]);
    let gateway = Gateway::spawn(command.args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]), folder).await;
    assert_eq!(gateway.passes("/", 5).await, 3);
    assert_eq!(gateway.get("/").await.json()["violated-policies"][0], "default");
}

#[tokio::test]
async fn the_limit_flag_adds_to_the_files_but_cannot_share_a_name() {
    let folder = Folder::with("a.yaml", "rules: [{name: a, limit: 1/s}]");
    folder.write("b.yaml", "rules: [{name: default, limit: 1/s}]");
    assert_eq!(folder.penstock(["check", "--limit", "1/s", "--rules", "a.yaml"]).await.success(), "ok: 2 rules\n");
    assert_mentions(
        folder.penstock(["check", "--limit", "1/s", "--rules", "b.yaml"]).await.failure(),
        &["--limit has it"],
    );
}

#[tokio::test]
async fn claims_that_nothing_verifies_are_refused() {
    let folder = Setup::new("rules: [{name: plans, key: claim.sub, limit: 1/s}]").folder();
    let output = folder.penstock(["check", "--config", "penstock.yaml"]).await;
    assert_mentions(output.failure(), &["error", "plans", "identity.jwt"]);
}

#[tokio::test]
async fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert_mentions(run(&mut penstock(["completions", shell])).await.success(), &["explain", "access-log"]);
    }
}

#[tokio::test]
async fn an_empty_variable_counts_as_unset() {
    let names = "CONFIG RULES USER UPSTREAM REDIS LISTEN ADMIN WORKERS LOG_FORMAT ACCESS_LOG ADMIN_TOKEN JWT_SECRET";
    let empty = names.split(' ').map(|name| (format!("PENSTOCK_{name}"), ""));
    assert_eq!(run(penstock(["check"]).envs(empty).env("PENSTOCK_LIMIT", "1/s")).await.success(), "ok: 1 rule\n");
}

#[tokio::test]
async fn the_newline_after_an_admin_token_is_no_part_of_it() {
    let gateway = Setup::new("rules: []").env("PENSTOCK_ADMIN_TOKEN", "hunter2\n").start().await;
    assert_eq!(gateway.admin.get("/api/rules").await.status, 401);
    assert_eq!(gateway.admin.get("/api/rules").bearer("hunter2").await.status, 200);
}

#[tokio::test]
async fn check_warns_of_a_configuration_without_an_upstream() {
    let output = check_config("workers: 1").await;
    assert_eq!(output.success(), "ok: 0 rules\n");
    assert_mentions(&output.stderr, &["no upstream"]);
}

#[tokio::test]
async fn an_address_in_use_is_told_with_the_flag_that_changes_it() {
    let upstream = Upstream::echo();
    let (url, taken) = (upstream.url(), upstream.address().to_string());
    for (flag, other) in [("--listen", "--admin"), ("--admin", "--listen")] {
        let output = run(&mut penstock(["serve", "--upstream", &url, flag, &taken, other, "127.0.0.1:0"])).await;
        assert_mentions(output.failure(), &["cannot listen on", &taken, flag]);
    }
}

#[tokio::test]
async fn the_start_up_log_names_the_store_and_counts_the_rules() {
    let rules = "rules: [{name: a, limit: 1/s}]";
    assert_mentions(&Gateway::with_memory(rules).await.process.logged("starting").await, &["store=memory rules=1"]);
    let redis = RedisServer::absent();
    let gateway = Setup::new(rules).redis_url(&format!("redis://:hunter2@{}", redis.address())).start().await;
    let line = gateway.process.logged("starting").await;
    assert!(line.contains(&redis.address()) && !line.contains("hunter2"), "{line}");
}
