//! `strip_prefix`

use super::{NO_RULES, in_front_of};
use crate::harness::{Upstream, assert_mentions, check_config};

#[tokio::test]
async fn any_spelling_of_the_prefix_goes_and_the_rest_stays_as_sent() {
    let upstream = Upstream::echo();
    for protocol in ["http1", "http2"] {
        let fields = format!("strip_prefix: /api/v1/, protocol: {protocol}");
        let gateway = in_front_of(&upstream.url(), NO_RULES, &fields).start().await;
        for (sent, seen) in [
            ("/api/v1/users?a=%2f&b=/api/v1", "/users?a=%2f&b=/api/v1"),
            ("/api/v1", "/"),
            ("/api/v1?", "/?"),
            ("/api/v1/", "/"),
            ("/API/V1/Users/", "/Users/"),
            ("/%61pi/v%31/a%2Fb/%7e;x", "/a%2Fb/%7e;x"),
            ("//api/./v1//a/../b", "//a/../b"),
            ("/x/../api;p=1/v1;q/y", "/y"),
            ("/api%2Fv1%2fy%2Fz", "/y%2Fz"),
            ("/api/v1/../v1/y", "/y"),
            ("/api/v1/api/v1/y", "/api/v1/y"),
            ("/api/v10/y", "/api/v10/y"),
            ("/other/api/v1", "/other/api/v1"),
        ] {
            assert_eq!(gateway.get(sent).await.status, 200, "{sent}");
            assert_eq!(upstream.last().target.trim_start_matches(&format!("http://{}", gateway.proxy.address)), seen);
        }
    }
}

#[tokio::test]
async fn rules_see_the_whole_path_and_no_path_gets_around_them() {
    let upstream = Upstream::echo();
    let rules = "rules: [{name: login, match: {path: /api/login}, limit: 1/hour}]";
    let gateway = in_front_of(&upstream.url(), rules, "match: {path: /api/*}, strip_prefix: /api").start().await;
    assert_eq!(gateway.passes("/api/login", 2).await, 1);
    for target in [
        "/api/../login",
        "/api/%2e%2e/login",
        "/api/x%2F..%2F..%2Flogin",
        "/api/a%2Fb%2Fc/../../login",
        "/./api/a%2Fb%2Fc/../../login",
        "/x%2F..%2Fapi/a%2Fb/../login",
        "/api/a%2Fb%2Fc/../../api/other",
    ] {
        assert!(matches!(gateway.get(target).await.status, 400 | 404), "{target}");
    }
    assert_eq!(upstream.requests(), 1);
}

#[tokio::test]
async fn the_prefix_is_a_plain_path() {
    for prefix in ["api", "/api/*", "/api?x", "/{tenant}"] {
        let config = format!("upstreams: [{{name: a, servers: [http://127.0.0.1:1], strip_prefix: '{prefix}'}}]");
        assert_mentions(check_config(config).await.failure(), &["invalid prefix", "penstock.yaml:1"]);
    }
}
