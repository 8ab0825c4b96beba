//! Choosing a server, keeping connections, checking health, and trying again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use http::Response;

use super::{NO_RULES, Puppet};
use crate::harness::{Gateway, Setup, Socket, Upstream, eventually, full};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";

pub(super) fn balancing(a: &str, b: &str, fields: &str) -> Setup {
    Setup::new(NO_RULES).config(&format!("upstreams: [{{name: api, servers: ['{a}', '{b}'], {fields}}}]"))
}

/// Serves one request, so that the connection is in the gateway's pool.
async fn pooled(upstream: &Puppet, gateway: &Gateway) -> Socket {
    let reply = gateway.get("/").spawn();
    let mut server = upstream.next_request().await;
    server.send(OK).await;
    assert_eq!(reply.await.unwrap().status, 200);
    server
}

#[tokio::test]
async fn the_first_upstream_that_matches_gets_the_request() {
    let (api, site) = (Upstream::echo(), Upstream::echo());
    let upstreams = format!(
        "upstreams: [{{name: api, match: {{path: /api/*}}, servers: ['{}']}}, {{name: site, match: {{host: a.test}}, servers: ['{}']}}]",
        api.url(),
        site.url()
    );
    let gateway = Setup::new(NO_RULES).config(&upstreams).start().await;
    for target in ["/api/a", "/b", "/b/../api/c"] {
        gateway.get(target).header("host", "a.test").await;
    }
    assert_eq!((api.requests(), api.last().target, site.requests()), (2, "/b/../api/c".to_owned(), 1));
    assert_eq!(gateway.get("/b").await.status, 404);
}

#[tokio::test]
async fn connections_are_reused_even_across_a_reload() {
    let gateway = Setup::new(NO_RULES).config("workers: 1").start().await;
    gateway.post("/").body(vec![0; 300_000]).passes(3).await;
    gateway.edit_rules("rules: [{name: new, limit: 99/hour}]").await;
    gateway.passes("/", 3).await;
    assert_eq!(gateway.upstream().connections(), 1);
}

#[tokio::test]
async fn servers_take_turns_and_one_that_fails_is_left_out_until_it_recovers() {
    let (a, b) = (Upstream::echo(), Upstream::echo());
    b.stop().await;
    let gateway = balancing(&a.url(), &b.url(), "").start().await;
    assert_eq!(gateway.post("/").body("never sent, so safe to try elsewhere").passes(10).await, 10);
    assert_eq!(gateway.process.log().matches("server is down").count(), 1);
    b.resume();
    gateway.process.logged("server is back").await;
    gateway.passes("/", 10).await;
    assert_eq!((a.requests(), b.requests()), (15, 5));
}

#[tokio::test]
async fn a_server_that_fails_its_health_check_gets_no_traffic_even_after_a_reload() {
    let status = Arc::new(AtomicU16::new(503));
    let health = status.clone();
    let sick = Upstream::with(move |_| {
        std::future::ready(Response::builder().status(health.load(SeqCst)).body(full("")).unwrap())
    });
    let (well, check) = (Upstream::echo(), "health: {path: /healthz, every: 100ms}");
    let gateway = balancing(&sick.url(), &well.url(), check).start().await;
    gateway.process.logged("server is down").await;
    gateway.edit_rules("rules: [{name: new, limit: 99/hour}]").await;
    assert_eq!(gateway.passes("/", 10).await, 10);
    let servers = format!("[{{url: '{}', weight: 2}}, '{}']", sick.url(), well.url());
    gateway.edit_config(&format!("upstreams: [{{name: api, servers: {servers}, {check}}}]")).await;
    assert_eq!(gateway.passes("/", 10).await, 10);
    assert!(sick.seen().iter().all(|seen| seen.target == "/healthz"));
    assert_eq!(gateway.process.log().matches("server is down").count(), 1);

    status.store(200, SeqCst);
    eventually("it gets traffic again", async || {
        gateway.get("/").await;
        sick.seen().iter().any(|seen| seen.target == "/")
    })
    .await;
}

#[tokio::test]
async fn a_get_that_meets_a_closing_connection_is_sent_again_and_charged_once() {
    let (upstream, gateway) = Puppet::behind_gateway("rules: [{name: hourly, limit: 9/hour}]").await;
    let mut server = pooled(&upstream, &gateway).await;
    let mut client = gateway.socket().await;
    client.send("GET /a?b HTTP/1.1\r\nHost: a\r\nTag: 1\r\nEmpty:\r\nTag: é:\t2\r\n\r\n").await;
    let first_try = server.read_head().await;
    drop(server);
    let mut server = upstream.accept().await;
    assert_eq!(server.read_head().await, first_try);
    server.send(OK).await;
    let reply = client.read_head().await;
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("x-ratelimit-remaining: 7\r\n"), "{reply}");
}

#[tokio::test]
async fn a_request_that_may_have_had_an_effect_is_never_sent_twice() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    let put = gateway.proxy.request("PUT", "/").body("body");
    // A second try would wait for an answer that this upstream never gives.
    for (call, last_words) in [(gateway.post("/"), ""), (put, ""), (gateway.get("/"), "HTTP/1.1 200 OK\r\nPart")] {
        let mut server = pooled(&upstream, &gateway).await;
        let reply = call.spawn();
        server.read_head().await;
        server.send(last_words).await;
        drop(server);
        assert_eq!(reply.await.unwrap().status, 502);
    }
    let on_a_new_connection = gateway.get("/").spawn();
    drop(upstream.next_request().await);
    assert_eq!(on_a_new_connection.await.unwrap().status, 502);
}

#[tokio::test]
async fn a_connection_that_was_closed_while_idle_is_let_go() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    let mut server = pooled(&upstream, &gateway).await;
    tokio::io::AsyncWriteExt::shutdown(&mut server.stream).await.unwrap();
    assert_eq!(server.read_to_end().await, "");
    let reply = gateway.post("/").spawn();
    upstream.next_request().await.send(OK).await;
    assert_eq!(reply.await.unwrap().status, 200);
}
