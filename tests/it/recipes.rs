//! Each recipe of `docs/recipes.md` does what the page says.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::harness::{Call, Folder, Gateway, Issuer, Setup, assert_mentions, run};
use crate::log_tools::at;
use crate::rule_tests::assert_guarded;

const PAGE: &str = include_str!("../../docs/recipes.md");

/// The first YAML example under a heading.
fn recipe(heading: &str) -> Setup {
    let (_, section) = PAGE.split_once(&format!("# {heading}\n")).expect(heading);
    let (rules, _) = section.split_once("```yaml\n").unwrap().1.split_once("```").unwrap();
    Setup::new(rules).without_user().behind_proxy().env("PENSTOCK_JWT_SECRET", "s")
}

fn token(user: &str, plan: &str) -> String {
    Issuer::with_secret("s").sign(json!({"sub": user, "plan": plan}))
}

fn login(gateway: &Gateway, address: &str, email: &str) -> Call {
    gateway.post("/login").ip(address).body(json!({"email": email}).to_string())
}

#[tokio::test]
async fn a_public_api_gives_more_to_signed_in_users_and_charges_more_for_search() {
    let gateway = recipe("A public API").start().await;
    assert_eq!(gateway.passes("/search", 7).await, 6);
    assert_eq!(gateway.get("/").bearer("forged").await.status, 429);
    let signed_in = gateway.get("/search").bearer(&token("ann", "free")).await;
    assert_eq!((signed_in.status, signed_in.number("x-ratelimit-remaining")), (200, 490));
    assert_eq!(gateway.get("/").ip("192.0.2.1").await.number("x-ratelimit-remaining"), 59);
}

#[tokio::test]
async fn plans_share_a_monthly_quota_that_an_upgrade_raises() {
    let gateway = recipe("Free and paid plans").config("headers: [ietf]").start().await;
    let standing = async |plan| gateway.get("/").bearer(&token("ann", plan)).await.header("ratelimit").to_owned();
    assert_eq!(gateway.get("/").await.status, 401);
    assert!(standing("free").await.contains("\"monthly\";r=999;"));
    assert!(standing("pro").await.contains("\"monthly\";r=999998;"));
    assert!(!standing("enterprise").await.contains("monthly"));
}

#[tokio::test]
async fn login_protection_counts_only_failures_and_then_bans() {
    let gateway = recipe("Login protection").start().await;
    for status in [200; 8].into_iter().chain([401; 5]) {
        assert_eq!(login(&gateway, "192.0.2.1", "ann").upstream_status(status).await.status, status);
    }
    let refused = login(&gateway, "192.0.2.1", "ann").await;
    assert_eq!((refused.status, refused.number("retry-after")), (429, 3600));
    assert_eq!(login(&gateway, "192.0.2.1", "bob").await.status, 200);
    assert_eq!(login(&gateway, "192.0.2.2", "ann").await.status, 200);
}

#[tokio::test]
async fn login_protection_lets_an_office_log_in_at_once() {
    let gateway = recipe("Login protection").start().await;
    let logins: Vec<_> = (0..12).map(|n| login(&gateway, "192.0.2.1", &format!("user-{n}")).held().spawn()).collect();
    gateway.upstream().holds(logins.len()).await;
    gateway.upstream().release();
    for login in logins {
        assert_eq!(login.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn a_limit_in_shadow_is_measured_but_refuses_nothing() {
    let gateway = recipe("Trying a limit in shadow").start().await;
    assert_eq!(gateway.passes("/export", 25).await, 25);
    gateway.metric_reaches(r#"penstock_rule_decisions_total{decision="shadowed",rule="exports"}"#, 5.0).await;
}

#[tokio::test]
async fn the_nginx_translation_passes_the_burst_and_one_more() {
    assert_eq!(recipe("From nginx").start().await.passes("/", 10).await, 6);
}

#[tokio::test]
async fn the_envoy_translation_counts_each_tenant_with_one_exception() {
    let gateway = recipe("From Envoy").start().await;
    let limit = async |tenant| gateway.post("/").header("x-tenant", tenant).await.number("x-ratelimit-limit");
    assert_eq!((limit("small").await, limit("big").await), (100, 5000));
    assert!(!gateway.post("/").await.headers.contains_key("x-ratelimit-limit"));
}

#[tokio::test]
async fn every_recipe_carries_tests_that_a_lockout_breaks() {
    for example in PAGE.split("```yaml\n").skip(1) {
        assert_guarded(example.split_once("```").unwrap().0).await;
    }
}

#[tokio::test]
async fn the_job_for_ci_passes_a_harmless_edit_and_no_other() {
    let (job, _) = PAGE.split_once("```sh\n").unwrap().1.split_once("```").unwrap();
    let folder = Setup::new("rules: [{name: a, limit: 100/hour}]").file("yesterday.log", at(&[0; 50])).folder();
    let binaries = Path::new(env!("CARGO_BIN_EXE_penstock")).parent().unwrap().display();
    let (path, temporary) = (format!("{binaries}:{}", env!("PATH")), Folder::new());
    let shell = async |script: &str| {
        let mut shell = Command::new("sh");
        run(shell.args(["-c", script]).env("PATH", &path).env("TMPDIR", temporary.root()).current_dir(folder.root()))
            .await
    };
    let commit = "git init && git add . && git -c user.name=a -c user.email=a@example.com commit -m rules";
    shell(&format!("{commit} && git update-ref refs/remotes/origin/main HEAD")).await.success();
    let job_on = async |rule: &str| {
        folder.write("rules/rules.yaml", format!("rules: [{{name: a, {rule}}}]"));
        shell(job).await
    };
    job_on("limit: 50/hour").await.success();
    assert_mentions(job_on("limit: 49/hour").await.failure(), &["newly refused"]);
    assert_mentions(job_on("limit: 100/hour, key: header.x-tenat").await.failure(), &["can't be judged"]);
    assert_mentions(job_on("action: exempt").await.failure(), &["--strict"]);
}
