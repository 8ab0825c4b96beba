//! No secret leaves the gateway: not in a log, a metric, the admin API or Redis.

use crate::harness::{RedisServer, Setup, eventually};

const RULES: &str = "rules:
  - {name: user, key: user, limit: 2/hour, ban: 1h}
  - {name: bearer, key: header.authorization, limit: 2/hour, count_status: [2xx]}
  - {name: cookie, key: cookie.sid, concurrency: 5}
  - {name: query, key: query.api_key, limit: 1/hour, shadow: true}
  - {name: listed, key: header.x-tenant, limit: 2/hour}";

#[tokio::test]
async fn no_secret_is_shown_or_stored() {
    let redis = RedisServer::with("rdbcompression no\nuser gateway on >hush-redis ~* +@all");
    let url = format!("redis://gateway:hush-redis@{}", redis.address());
    let gateway = Setup::new(RULES)
        .redis(redis)
        .redis_url(&url)
        .config("{log: {access: access.log}, identity: {user: header.x-api-key, redact: [header.x-tenant]}}")
        .config("identity: {jwt: {secret: hush-jwt-0123456789abcdef0123456789abcdef}}")
        .env("PENSTOCK_ADMIN_TOKEN", "hush-admin")
        .env("RUST_LOG", "trace")
        .start()
        .await;
    let call = gateway
        .get("/?api_key=hush-query")
        .header("x-api-key", "hush-user")
        .header("authorization", "Bearer hush-bearer")
        .header("cookie", "sid=hush-cookie")
        .header("x-tenant", "hush-tenant");
    let admin = async |target| gateway.admin.get(target).header("authorization", "Bearer hush-admin").await.text();
    assert_eq!(call.clone().passes(4).await, 2);

    let mut shown = vec![call.clone().await.text(), call.clone().header("x-api-key", "hush-other").await.text()];
    eventually("the user is a top talker", async || admin("/api/top?by=user").await.contains("sha256:")).await;
    eventually("top talkers reach Redis", async || !gateway.redis().query::<Vec<String>>("KEYS *top*").is_empty())
        .await;
    gateway.redis().run("SAVE");
    shown
        .push(String::from_utf8_lossy(&std::fs::read(gateway.redis().folder().join("dump.rdb")).unwrap()).into_owned());

    gateway.redis().kill();
    assert_eq!(call.await.status, 429);
    gateway.metric_reaches("penstock_store_up", 0.0).await;
    gateway.folder.write("penstock.yaml", gateway.folder.read("penstock.yaml").replace("20s", "soon"));
    gateway.metric_reaches("penstock_last_reload_successful", 0.0).await;

    for target in
        ["/", "/metrics", "/api/rules", "/api/top?by=user", "/api/top?by=path", "/api/usage?rule=user&key=hush-user"]
    {
        shown.push(admin(target).await);
    }
    assert!(gateway.access_log(7).await[0]["user"].as_str().unwrap().starts_with("sha256:"));
    shown.extend([gateway.folder.read("access.log"), gateway.process.log(), gateway.process.stdout()]);
    for text in shown {
        assert_eq!(text.lines().find(|line| line.contains("hush-")), None);
    }
}

#[tokio::test]
async fn a_report_hides_what_a_log_shows_and_keeps_fingerprints_apart() {
    let folder = Setup::new("rules: []").config("identity: {redact: [user, path, host]}").folder();
    let report = async |log: String, by| {
        folder.write("a.log", log);
        folder.penstock(["report", "a.log", "--config", "penstock.yaml", "--by", by]).await.stdout
    };
    let users =
        report(r#"192.0.2.1 - hidden [17/May/2030:10:00:00 +0000] "GET / HTTP/1.1" 200 1"#.into(), "user").await;
    assert!(users.contains("sha256:") && !users.contains("hidden"), "{users}");

    let shown = ["sha256:aaaaaaaaaaaa", "sha256:bbbbbbbbbbbb"];
    let line = |it| {
        serde_json::json!({"time": "2030-05-17T10:00:00.000Z", "ip": "192.0.2.1", "user": null, "method": "GET", "host": it,
            "path": it, "status": 200, "decision": "allowed", "limited_by": [], "shadowed_by": [], "upstream": "api", "duration_ms": 1})
    };
    for by in ["path", "host"] {
        crate::harness::assert_mentions(&report(shown.map(|it| line(it).to_string()).join("\n"), by).await, &shown);
    }
}
