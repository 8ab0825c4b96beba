//! gRPC, as it looks on the wire.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming};

use super::{NO_RULES, connect, fed_body, feed, in_front_of, mirror, next_data, over_http2};
use crate::harness::{Body, Gateway, Upstream, full};

async fn call(gateway: &Gateway, method: &str, messages: Body) -> Response<Incoming> {
    let request = Request::post(format!("http://api.test{method}")).header("content-type", "application/grpc");
    over_http2(connect(gateway.proxy.address).await, request.header("te", "trailers").body(messages).unwrap()).await
}

#[tokio::test]
async fn messages_stream_both_ways_and_trailers_arrive() {
    let upstream = mirror();
    let gateway = in_front_of(&upstream.url(), NO_RULES, "protocol: http2").start().await;
    for messages in [&["unary"][..], &["one", "two", "three"]] {
        let (sender, body) = fed_body();
        let mut replies = call(&gateway, "/Echo/Chat", body).await.into_body();
        for message in messages {
            feed(&sender, message).await;
            assert_eq!(next_data(&mut replies).await, *message);
        }
        let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        sender.send(Ok(Frame::trailers(status.clone()))).await.unwrap();
        assert_eq!(replies.collect().await.unwrap().trailers(), Some(&status));
    }
    assert_eq!(upstream.last().headers["te"], "trailers");
}

#[tokio::test]
async fn an_error_with_no_body_stays_a_single_frame() {
    let upstream = Upstream::with(async |_| Response::builder().header("grpc-status", 5).body(full("")).unwrap());
    let gateway = in_front_of(&upstream.url(), NO_RULES, "protocol: http2").start().await;
    let response = call(&gateway, "/Echo/Say", full("")).await;
    assert!(response.headers()["grpc-status"] == "5" && response.body().is_end_stream());
}

#[tokio::test]
async fn the_gateways_own_answers_are_grpc_statuses() {
    let rules = "rules: [{name: once, match: {path: /api/once}, limit: 1/hour, message: 100% voilà},
                         {name: closed, match: {path: /api/closed}, action: block},
                         {name: members, match: {path: /api/members}, key: query.id, if_missing: deny, limit: 9/hour}]";
    let upstream = Upstream::with(|_| std::future::pending());
    let fields = "protocol: http2, match: {path: /api/*}, timeouts: {response: 100ms}";
    let gateway = in_front_of(&upstream.url(), rules, fields).start().await;
    let expect = async |method, status: &str| {
        let response = call(&gateway, method, full("message")).await;
        assert!(response.status() == 200 && response.body().is_end_stream(), "{response:?}");
        assert_eq!(
            [&response.headers()["content-type"], &response.headers()["grpc-status"]],
            ["application/grpc", status]
        );
        response.into_parts().0.headers
    };
    expect("/api/once", "4").await;
    let refusal = expect("/api/once", "8").await;
    assert!(refusal["grpc-retry-pushback-ms"].to_str().unwrap().parse::<u64>().unwrap() > 3_500_000);
    assert_eq!(refusal["grpc-message"], "100%25 voil%C3%A0");
    expect("/api/closed", "7").await;
    expect("/api/members", "16").await;
    expect("/api/members?id=1&id=2", "3").await;
    expect("/elsewhere", "12").await;
    upstream.stop().await;
    expect("/api/down", "14").await;
}

#[tokio::test]
async fn a_server_is_checked_with_grpcs_own_health_protocol() {
    const SERVING: u8 = 1;
    const NOT_SERVING: u8 = 2;
    let state = Arc::new(AtomicU8::new(NOT_SERVING));
    let reported = state.clone();
    let upstream = Upstream::with(move |request: Request<Incoming>| {
        let state = reported.load(SeqCst);
        async move {
            let is_check = request.uri().path() == "/grpc.health.v1.Health/Check" && request.method() == "POST";
            if !is_check || request.into_body().collect().await.unwrap().to_bytes() != "\0\0\0\0\x06\x0a\x04shop" {
                return Response::builder().header("grpc-status", 5).body(full("")).unwrap();
            }
            let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
            Response::new(full(vec![0, 0, 0, 0, 2, 8, state]).with_trailers(async { Some(Ok(ok)) }).boxed_unsync())
        }
    });
    let checking = |service| {
        in_front_of(&upstream.url(), NO_RULES, &format!("protocol: http2, health: {{grpc: '{service}', every: 20ms}}"))
    };
    let gateway = checking("shop").start().await;
    gateway.process.logged("not serving").await;
    state.store(SERVING, SeqCst);
    gateway.process.logged("is back").await;
    checking("").start().await.process.logged("gRPC status").await;

    let own = Upstream::echo();
    let server = format!("{{url: '{}/v2', set_headers: {{authorization: own}}}}", own.url());
    let config = format!("upstreams: [{{name: api, protocol: http2, health: {{grpc: ''}}, servers: [{server}]}}]");
    checking("").config(&config).start().await.process.logged("not in gRPC").await;
    assert!(
        own.last().target.ends_with("/v2/grpc.health.v1.Health/Check") && own.last().headers["authorization"] == "own"
    );
}
