//! The gateway's own answers, and the limit headers on all of them.

use serde_json::json;

use super::{NO_RULES, ONE_AN_HOUR, ask, assert_status, in_front_of};
use crate::harness::{Client, Gateway, Reply, Setup, Upstream};

#[track_caller]
fn assert_problem(reply: &Reply, status: u16) {
    assert_eq!((reply.status, &reply.json()["status"]), (status, &json!(status)));
    assert_eq!(reply.header("content-type"), "application/problem+json");
    assert_eq!(reply.header("cache-control"), "no-store");
    assert!(!reply.text().contains("127.0.0.1"), "{reply:?}");
}

#[tokio::test]
async fn a_refusal_says_which_limit_is_used_up_and_for_how_long() {
    let gateway = Gateway::with_memory(ONE_AN_HOUR).await;
    let passed = gateway.get("/").await;
    assert_eq!(["limit", "remaining", "reset"].map(|name| passed.number(&format!("x-ratelimit-{name}"))), [1, 0, 3600]);
    assert!(!passed.headers.contains_key("retry-after"));

    let refused = gateway.get("/").await;
    let retry = refused.number("retry-after");
    assert!((3500..=3600).contains(&retry));
    assert_eq!(refused.number("x-ratelimit-retry-after"), retry);
    assert_problem(&refused, 429);
    let document = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": format!("The limit of 1 request per hour is used up. Try again in {retry} seconds."),
        "violated-policies": ["hourly"],
        "retry_after": retry,
    });
    assert_eq!(refused.json(), document);
}

#[tokio::test]
async fn a_refusal_names_every_rule_and_speaks_for_the_one_with_the_longest_retry() {
    let rules = r#"rules: [{name: a, limit: 1/hour}, {name: b, limit: 1/week, message: "Say \"please\"\n"}, {name: c, limit: 9/hour}]"#;
    let gateway = Gateway::with_memory(rules).await;
    gateway.get("/").await;
    let refused = gateway.get("/").await;
    assert_eq!(refused.json()["violated-policies"], json!(["a", "b"]));
    assert_eq!(refused.json()["detail"].as_str().unwrap().trim(), "Say \"please\"");
    assert!(refused.number("retry-after") > 3600);
}

#[tokio::test]
async fn the_ietf_headers_have_one_item_for_each_limit() {
    let rules = "rules: [{name: a, limit: 1/hour}, {name: b, limit: 5/1500ms}, {name: c, concurrency: 9}]";
    let gateway = Setup::new(rules).config("headers: [ietf]").start().await;
    let passed = gateway.get("/").upstream_header("ratelimit", "theirs").await;
    assert_eq!(passed.header("ratelimit-policy"), r#""a";q=1;w=3600, "b";q=5"#);
    assert_eq!(passed.header("ratelimit"), r#""a";r=0;t=3600, "b";r=4;t=1"#);

    let refused = gateway.get("/").await;
    assert!(refused.header("ratelimit").starts_with(&format!(r#""a";r=0;t={}, "#, refused.number("retry-after"))));
    assert!(!refused.headers.keys().any(|name| name.as_str().starts_with("x-ratelimit")));
}

#[tokio::test]
async fn retry_after_is_sent_even_with_no_limit_headers() {
    let gateway = Setup::new(ONE_AN_HOUR).config("headers: []").start().await;
    gateway.get("/").await;
    let refused = gateway.get("/").await;
    assert!(refused.number("retry-after") > 0);
    assert!(!refused.headers.keys().any(|name| name.as_str().contains("ratelimit")));
}

#[tokio::test]
async fn every_answer_of_the_gateways_own_is_a_problem_document() {
    let rules = "rules: [{name: closed, match: {path: /closed}, action: block},
                         {name: members, match: {path: /members}, key: user, if_missing: deny, limit: 9/hour}]";
    let upstream = Upstream::echo();
    let gateway = in_front_of(&upstream.url(), rules, "match: {method: GET}").start().await;
    assert_problem(&gateway.get("/closed").await, 403);
    assert_problem(&gateway.get("/members").user("a").user("b").await, 400);
    assert_problem(&gateway.post("/").await, 404);
    let anonymous = gateway.get("/members").await;
    assert_problem(&anonymous, 401);
    assert_eq!(anonymous.header("www-authenticate"), "Bearer");
    assert_eq!(upstream.requests(), 0);
}

#[tokio::test]
async fn upstream_errors_carry_the_limit_headers_and_no_address() {
    let upstream = Upstream::echo();
    let rules = "rules: [{name: hourly, limit: 9/hour}]";
    let gateway = in_front_of(&upstream.url(), rules, "timeouts: {response: 100ms}").start().await;
    let slow = gateway.get("/").held().await;
    assert_problem(&slow, 504);
    assert_eq!(slow.number("x-ratelimit-remaining"), 8);
    upstream.stop().await;
    let down = gateway.get("/").await;
    assert_problem(&down, 502);
    assert_eq!(down.number("x-ratelimit-remaining"), 7);
}

#[tokio::test]
async fn a_refused_head_request_gets_no_body() {
    let gateway = Gateway::with_memory("rules: [{name: closed, action: block}]").await;
    for client in [gateway.proxy.clone(), Client::http2(gateway.proxy.address)] {
        let (head, get) = (client.request("HEAD", "/").await, client.get("/").await);
        assert_eq!((head.status, head.body.len()), (403, 0));
        assert_eq!(head.number("content-length"), get.body.len() as u64);
    }
}

#[tokio::test]
async fn a_head_past_the_limits_gets_431() {
    let gateway = Gateway::with_memory(NO_RULES).await;
    let with = |headers: String| format!("GET / HTTP/1.1\r\nHost: api.test\r\n{headers}\r\n");
    assert_status(&ask(&gateway, &with(format!("Big: {}\r\n", "x".repeat(60 << 10)))).await, 200);
    assert_status(&ask(&gateway, &with(format!("Big: {}\r\n", "x".repeat(64 << 10)))).await, 431);
    assert_status(&ask(&gateway, &with("Many: x\r\n".repeat(100))).await, 431);
    let many = (0..101).fold(Client::http2(gateway.proxy.address).get("/"), |call, _| call.header("many", "x"));
    assert_problem(&many.await, 431);
}

#[tokio::test]
async fn a_rules_message_does_not_hide_which_key_is_missing() {
    let rules = "rules: [{name: a, key: header.x-team, if_missing: deny, limit: 1/hour, message: Slow down}]";
    let refused = Gateway::with_memory(rules).await.get("/").await;
    assert_problem(&refused, 401);
    assert_eq!(refused.json()["detail"], "The request must say who sent it: header.x-team is missing.");
}

#[tokio::test]
async fn a_refusal_of_a_costly_request_speaks_of_units() {
    let gateway = Gateway::with_memory("rules: [{name: a, limit: 10/hour, cost: 6}]").await;
    gateway.get("/").await;
    let refused = gateway.get("/").await.text();
    assert!(refused.contains("10 units per hour has no room for this request, which costs 6. Try"), "{refused}");
}
