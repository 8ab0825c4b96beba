//! Which requests a rule applies to.

use crate::accounts::sha256;
use crate::harness::{Call, Client, Gateway, Store, on_both_stores};

on_both_stores!(
    every_spelling_of_a_path_is_counted_and_forwarded_as_sent,
    a_path_with_two_readings_pays_the_higher_cost_once,
    every_spelling_of_a_host_is_counted,
);

async fn remaining(call: Call) -> u64 {
    call.await.number("x-ratelimit-remaining")
}

async fn is_counted(call: Call) -> bool {
    call.await.headers.contains_key("x-ratelimit-remaining")
}

async fn blocking(condition: &str) -> Gateway {
    Gateway::with_memory(&format!("rules: [{{name: a, match: {condition}, action: block}}]")).await
}

async fn assert_matches(condition: &str, matching: &[&str], others: &[&str]) {
    let gateway = blocking(condition).await;
    for (targets, status) in [(matching, 403), (others, 200)] {
        for target in targets {
            assert_eq!(gateway.get(target).await.status, status, "{condition} on {target}");
        }
    }
}

async fn every_spelling_of_a_path_is_counted_and_forwarded_as_sent(store: Store) {
    let gateway = store.gateway("rules: [{name: a, match: {method: get, path: /a/b}, limit: 20/day}]").await;
    let targets = ["/a/b", "/a/b/", "/A/B", "//a//b", "/a/%62", "/a%2fb", "/x/%2e%2e/a/b", "/a/b;v=1", "/a/b?x=1"];
    for (target, left) in targets.into_iter().zip((0..20).rev()) {
        assert_eq!(remaining(gateway.get(target)).await, left, "{target}");
        assert_eq!(gateway.upstream().last().target, target);
    }
    assert_eq!(remaining(gateway.proxy.request("HEAD", "/a/b")).await, 10);
    for other in [gateway.post("/a/b"), gateway.get("/a/b/c"), gateway.get("/a/%2562"), gateway.get("/a")] {
        assert!(!is_counted(other).await);
    }
}

async fn a_path_with_two_readings_pays_the_higher_cost_once(store: Store) {
    let overrides = "[{when: {path: /search}, cost: 10}, {when: {path: /bulk/*}, limit: 1000/day}]";
    let gateway = store.gateway(&format!("rules: [{{name: a, limit: 100/day, overrides: {overrides}}}]")).await;
    assert_eq!(remaining(gateway.get("/x/../search")).await, 90);
    assert_eq!(remaining(gateway.get("/bulk/../x")).await, 89, "the lower limit");
}

async fn every_spelling_of_a_host_is_counted(store: Store) {
    let gateway = store.gateway("rules: [{name: a, match: {host: [Api.test, '*.api.test']}, limit: 9/day}]").await;
    for (host, left) in [("api.test", 8), ("API.test:8080", 7), ("api.test.", 6), ("a.b.api.test", 5)] {
        assert_eq!(remaining(gateway.get("/").header("host", host)).await, left, "{host}");
    }
    assert!(!is_counted(gateway.get("/").header("host", "notapi.test")).await);

    let gateway = store.gateway("rules: [{name: a, match: {host: 127.0.0.1}, limit: 9/day}]").await;
    assert!(is_counted(Client::http2(gateway.proxy.address).get("/")).await, ":authority");
}

#[tokio::test]
async fn an_exemption_needs_both_readings_and_every_value() {
    let gateway = Gateway::with_memory(
        "rules:
          - {name: all, limit: 100/day}
          - {name: free, match: [{path: /health/*}, {query.mode: preview}], unless: {query.deep: 1}, action: exempt}",
    )
    .await;
    for exempt in ["/health", "/health/a/../b", "/?mode=preview", "/?mode=preview&mode=preview"] {
        assert!(!is_counted(gateway.get(exempt)).await, "{exempt}");
    }
    let tricks = ["/health/../api", "/api/../health", "/health/..;/api", "/health%2F..%2Fapi", "/healthy"];
    for counted in tricks.into_iter().chain(["/?mode=preview&mode=full", "/health?deep=0&deep=1"]) {
        assert!(is_counted(gateway.get(counted)).await, "{counted}");
    }
}

#[tokio::test]
async fn a_repeated_value_neither_escapes_a_limit_nor_wins_a_tier() {
    let gateway = Gateway::with_memory(
        "rules:
          - name: a
            match: {query.kind: export}
            unless: {query.size: small}
            limit: 10/day
            overrides: [{when: {query.plan: pro}, limit: 99/day}]",
    )
    .await;
    assert!(!is_counted(gateway.get("/?kind=export&size=small")).await);
    assert!(is_counted(gateway.get("/?kind=view&kind=export&size=small&size=huge")).await);
    assert_eq!(gateway.get("/?kind=export&plan=pro").await.number("x-ratelimit-limit"), 99);
    assert_eq!(gateway.get("/?kind=export&plan=pro&plan=free").await.number("x-ratelimit-limit"), 10);
}

#[tokio::test]
async fn a_block_from_either_reading_beats_an_exemption() {
    let rules = "rules: [{name: all, action: exempt}, {name: admin, match: {path: /admin/*}, action: block}]";
    let gateway = Gateway::with_memory(rules).await;
    for target in ["/admin", "/x/../admin/a", "/admin/../x"] {
        assert_eq!(gateway.get(target).await.status, 403, "{target}");
    }
    assert_eq!(gateway.upstream().requests(), 0);
}

#[tokio::test]
async fn path_patterns_go_by_whole_segments() {
    assert_matches("{path: /api/*}", &["/api", "/api/", "/api/a/b"], &["/apiary", "/", "/x/api"]).await;
    assert_matches("{path: '/u/{id}/keys'}", &["/u/1/keys", "/u/a%2Fb/keys"], &["/u/keys", "/u/1/2/keys"]).await;
    assert_matches("{path: /search*}", &["/search", "/Search.json"], &["/search/a", "/research"]).await;
    assert_matches("{path: '/**/*.php'}", &["/a.php", "/a/b/C.PHP", "/a/b%2Ephp;x"], &["/", "/a.php/b", "/php"]).await;
    assert_matches("{path: /a/*/c}", &["/a/b/c"], &["/a/c", "/a/b/b/c"]).await;
    assert_matches("{path: /**/.git/**}", &["/.git", "/a/b/.git/c/d"], &["/a.git", "/"]).await;
    assert_matches("{path: /a/**/b/**/b}", &["/a/b/b", "/a/x/b/y/b/b"], &["/a/b", "/a/b/b/x"]).await;
    assert_matches("{path: /%2A*}", &["/*", "/*a"], &["/a"]).await;
    assert_matches("{path: [/, /caf%C3%A9/, /%2A]}", &["/", "//", "/CAF%c3%a9", "/*"], &["/cafe", "/a"]).await;
}

#[tokio::test]
async fn text_patterns_are_exact_but_for_stars() {
    assert_matches("{query.a: 'x*y*z'}", &["/?a=xyz", "/?a=x1y2y3z"], &["/?a=xzy", "/?a=Xyz", "/?b=xyz"]).await;
    assert_matches("{query.a: '*'}", &["/?a=1", "/?a=", "/?a"], &["/", "/?aa=1"]).await;
    assert_matches(r"{query.a: ['\*', 7, true, x y]}", &["/?a=*", "/?a=7", "/?a=true", "/?a=x+y"], &["/?a=x"]).await;
    assert_matches("[{query.a: 1, query.b: 2}, {path: /c}]", &["/?b=2&a=1", "/c"], &["/?a=1", "/?b=2"]).await;
}

#[tokio::test]
async fn a_parameter_is_found_behind_any_number_of_segments() {
    let rules = "rules: [{name: id, match: {path: '/**/u/{id}/**/*.png'}, key: param.id, limit: 9/day}]";
    let gateway = Gateway::with_memory(rules).await;
    for (target, left) in [("/u/ann/a.png", 8), ("/x/y/u/ann/z/b.png", 7), ("/x/u/bob/u/ann/b.png", 8)] {
        assert_eq!(gateway.get(target).await.number("x-ratelimit-remaining"), left, "{target}");
    }
}

#[tokio::test]
async fn a_path_or_its_parameter_can_be_the_key() {
    let gateway = Gateway::with_memory(
        "rules:
          - {name: id, match: {path: ['/users/{id}/*', '/v2/u/{id}']}, key: param.id, limit: 9/day}
          - {name: page, match: {path: /pages/*}, key: path, limit: 9/day}",
    )
    .await;
    for (target, left) in [
        ("/users/ann", 8),
        ("/USERS/%61nn/keys", 7),
        ("/v2/u/ann", 6),
        ("/users/Ann", 8),
        ("/users/bob/../ann", 5),
        ("/users/bob", 7),
        ("/pages/a", 8),
        ("/pages//a/;v=2?x", 7),
        ("/pages/A", 8),
    ] {
        assert_eq!(remaining(gateway.get(target)).await, left, "{target}");
    }
}

#[tokio::test]
async fn the_largest_rule_sets_load_and_match() {
    let mut rules = "rules:\n".to_owned();
    for n in 0..9_998 {
        let path = [format!("/p{n}"), format!("'/p{n}/{{id}}'"), format!("/p{n}/*")];
        rules += &format!("- {{name: r{n}, match: {{path: {}}}, limit: {}/day}}\n", path[n % 3], n + 1);
    }
    let ranges: Vec<_> =
        (0..100_000u32).map(|n| format!("{}/31", std::net::Ipv4Addr::from(0x0a00_0000 + 4 * n))).collect();
    let users: Vec<_> = (0..20_000).map(|n| format!("u{n}")).collect();
    rules += &format!("- {{name: ranges, match: {{ip: [{}]}}, action: block}}\n", ranges.join(", "));
    rules += &format!("- {{name: users, match: {{user: [{}]}}, action: block}}\n", users.join(", "));
    let gateway = Store::Memory.setup(&rules).behind_proxy().start().await;

    for (target, limit) in [("/p9000", 9001), ("/p9001/x", 9002), ("/p9002/x/y", 9003)] {
        assert_eq!(gateway.get(target).await.number("x-ratelimit-limit"), limit);
    }
    for (address, user, status) in [("10.3.0.5", "a", 403), ("10.3.0.6", "a", 200), ("10.3.0.6", "u19999", 403)] {
        assert_eq!(gateway.get("/").ip(address).user(user).await.status, status);
    }
}

#[tokio::test]
async fn no_mix_of_dots_and_separators_hides_a_path_from_a_rule() {
    let gateway = Gateway::with_memory("rules: [{name: closed, match: {path: /admin/*}, action: block}]").await;
    for path in [
        "/public/a%2Fb/../../admin",
        "/x/../admin//../y",
        "/public/..\\admin",
        "/public/..%5Cadmin",
        "/admin\\users",
        "/x/../admin/..;/y",
    ] {
        assert_eq!(gateway.get(path).await.status, 403, "{path}");
    }
    for path in ["/public/a%2Fb/../admin", "/public\\admin", "/public/a..b//admin"] {
        assert_eq!(gateway.get(path).await.status, 200, "{path}");
    }
}

#[tokio::test]
async fn a_secrets_digest_is_not_the_secret() {
    let digest = format!("sha256:{}", sha256("open-sesame"));
    let exempt = format!("{{name: partner, match: {{header.x-api-key: '{}'}}, action: exempt}}", digest.to_uppercase());
    let gateway = Gateway::with_memory(&format!("rules: [{exempt}, {{name: all, limit: 9/hour}}]")).await;
    let with_key = |key: &str| is_counted(gateway.get("/").header("x-api-key", key));
    assert_eq!([with_key("open-sesame").await, with_key(&digest).await], [false, true]);
}

#[tokio::test]
async fn a_counter_is_charged_once_whichever_readings_lead_to_it() {
    let rules = "rules: [{name: each, match: {path: '/users/{id}/*'}, key: param.id, limit: 9/month}]";
    let gateway = Gateway::with_memory(rules).await;
    gateway.get("/users/a/../b/x%2Fy").await;
    assert_eq!([remaining(gateway.get("/users/a/x")).await, remaining(gateway.get("/users/b/x")).await], [7, 7]);
}
