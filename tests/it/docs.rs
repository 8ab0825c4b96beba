//! The examples in the README and the manual work.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{
    Authority, Folder, Gateway, Output, RedisServer, Setup, Upstream, check_rules, eventually, penstock, run,
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn page(name: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(name)).unwrap()
}

/// The pages at the top of the repository, those of the manual, and the example's.
fn pages() -> impl Iterator<Item = PathBuf> {
    let files = ["", "docs", "examples/shortener"]
        .into_iter()
        .flat_map(|folder| fs::read_dir(Path::new(ROOT).join(folder)).unwrap());
    files.map(|entry| entry.unwrap().path()).filter(|path| path.extension().is_some_and(|it| it == "md"))
}

fn examples<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let opening = format!("```{language}\n");
    page.split(&opening).skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

/// A configuration, beside the files that examples name.
fn deployment(config: &str) -> Folder {
    let authority = Authority::new();
    let identity = authority.issue();
    let folder = Folder::with("config/penstock.yaml", config);
    folder.write("config/chain.pem", identity.cert);
    folder.write("config/key.pem", identity.key);
    for roots in
        config.split(|it: char| !it.is_alphanumeric() && !"-.".contains(it)).filter(|it| it.ends_with("ca.pem"))
    {
        folder.write(&format!("config/{roots}"), authority.pem());
    }
    folder.write("config/accounts.csv", "key,account,plan,monthly_limit,billing_day\nk,acme,pro,,1\n");
    for rules in ["rules/a.yaml", "config/rules/a.yaml"] {
        folder.write(rules, "rules: []");
    }
    folder
}

/// Sets each variable that the example names with `env:`.
async fn check_deployment(config: &str) -> Output {
    let names = config.split("env: ").skip(1).filter_map(|rest| rest.split([',', '}', '\n', ' ']).next());
    let (folder, mut check) = (deployment(config), penstock(["check", "--config", "config/penstock.yaml"]));
    run(check.current_dir(folder.root()).envs(names.map(|name| (name, "value")))).await
}

#[tokio::test]
async fn every_yaml_example_passes_check() {
    let mut checked = 0;
    for name in pages() {
        for example in examples(&page(&name), "yaml") {
            let parsed: serde_yaml::Value = serde_yaml::from_str(example).expect(example);
            let output = if parsed["rules"].is_sequence() || parsed["domain"].is_string() {
                check_rules(example).await
            } else {
                check_deployment(example).await
            };
            assert_eq!(output.code, Some(0), "{}:\n{}", name.display(), output.stderr);
            checked += 1;
        }
    }
    assert!(checked > 10, "{checked} examples");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|it| it.is_alphanumeric() || "-_".contains(*it)).collect()
    };
    let mut broken = Vec::new();
    for name in pages() {
        let text = page(&name);
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, section) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { name.clone() } else { name.with_file_name(file) };
            let has_section = || page(&file).lines().any(|line| line.starts_with('#') && anchor(line) == section);
            if !file.exists() || !(section.is_empty() || has_section()) {
                broken.push(format!("{}: {target}", name.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[tokio::test]
async fn test_and_explain_print_what_the_manual_shows() {
    let manual = page("docs/changing-rules.md");
    let folder = Folder::with("rules/default.yaml", page("rules/default.yaml"));
    folder.write("rules.yaml", examples(&manual, "yaml")[0].replace("60/minute", "6/minute"));
    for example in examples(&manual, "console") {
        let (command, shown) = example.split_once('\n').unwrap();
        let output = folder.penstock(command.split(' ').skip(2)).await;
        assert_eq!(output.stdout + &output.stderr, shown);
    }
}

#[test]
fn the_manual_stays_short() {
    let manual = pages().filter(|name| name.starts_with(Path::new(ROOT).join("docs")));
    let bytes: usize = manual.map(|name| page(name).len()).sum();
    assert!(bytes <= 225_000, "{bytes} bytes");
}

#[tokio::test]
async fn the_readmes_other_uses_work_as_pasted() {
    let readme = page("README.md");
    let folder = Folder::new();
    let commands = examples(&readme, "sh").into_iter().flat_map(str::lines).filter(|it| it.starts_with("penstock "));
    for line in commands.skip(1) {
        // The gateway would reach for the addresses in these lines, so it is only checked that it would start.
        let line = line.replace("serve ", "check --limit 9/s ").replace("--limit 100/minute", "");
        let line = line.replace("config/", &format!("{ROOT}/config/"));
        let keys =
            ["OPENAI_API_KEY", "OPENAI_SECOND_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"].map(|name| (name, "k"));
        let output = run(penstock(line.split_whitespace().skip(1)).envs(keys).current_dir(folder.root())).await;
        assert!(!output.success().is_empty() && !output.stderr.contains("warning"), "{line}: {}", output.stderr);
    }
}

#[tokio::test]
async fn the_readmes_one_line_deployment_limits_in_redis() {
    let (upstream, redis) = (Upstream::echo(), RedisServer::start());
    let readme = page("README.md");
    let line = readme.lines().find_map(|line| line.strip_prefix("penstock serve")).unwrap();
    let line = line.replace("http://127.0.0.1:3000", &upstream.url()).replace("redis://127.0.0.1", &redis.url());
    let gateway = Gateway::spawn(
        penstock(["serve"]).args(line.split_whitespace()).args(["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]),
        Folder::new(),
    )
    .await;
    let reply = gateway.get("/").await;
    assert_eq!((reply.status, reply.number("x-ratelimit-limit"), upstream.requests()), (200, 100, 1));
    eventually("a counter is in Redis", async || {
        gateway.get("/").await;
        redis.counters("default").len() == 1
    })
    .await;
}

#[test]
fn the_manual_lists_every_metric() {
    fn sources(path: PathBuf) -> String {
        match fs::read_dir(&path) {
            // The names of the database's tables start like those of metrics.
            _ if path.ends_with("books/tables") || path.ends_with("books/tests") => String::new(),
            Ok(entries) => entries.map(|entry| sources(entry.unwrap().path())).collect(),
            Err(_) if path.extension().is_some_and(|it| it == "rs") => page(path),
            Err(_) => String::new(),
        }
    }
    let names = |text: &str, quote: char| -> BTreeSet<String> {
        let opening = format!("{quote}penstock_");
        let rests = text.split(&opening).skip(1).filter_map(|rest| rest.split(quote).next());
        rests.filter(|it| it.chars().all(|it| it.is_ascii_lowercase() || it == '_')).map(String::from).collect()
    };
    assert_eq!(names(&sources(Path::new(ROOT).join("src")), '"'), names(&page("docs/monitoring.md"), '`'));
}

#[tokio::test]
async fn the_calls_to_the_demo_are_answered() {
    let flags = ["demo", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"];
    let demo = Gateway::spawn(&mut penstock(flags), Folder::new()).await;
    let admin = demo.admin.address.to_string();
    for name in ["docs/admin.md", "docs/monitoring.md"] {
        for line in examples(&page(name), "sh")[0].lines() {
            let call = line.replace("localhost:9280", &admin).replace("127.0.0.1:9280", &admin);
            assert!(call.contains(&admin), "{line}");
            let output = run(Command::new("sh").args(["-c", &format!("{call} --fail-with-body --noproxy '*'")])).await;
            assert!(!output.success().is_empty(), "{line}");
        }
    }
}

#[tokio::test]
async fn the_command_that_works_out_an_id_gives_the_gateways() {
    let output = run(Command::new("sh").args(["-c", examples(&page("docs/stored-format.md"), "sh")[1]])).await;
    let gateway = Setup::new("rules: [{name: none, limit: 0/hour}]").behind_proxy().start().await;
    gateway.get("/").ip("192.0.2.1").await;
    assert_eq!(gateway.admin.get("/api/refusals").await.json()["refusals"][0]["id"], output.success().trim());
}
