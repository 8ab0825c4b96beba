//! Where messages begin and end, and what becomes of those that say so oddly.

use http::{Request, Response};
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;

use super::{GET, NO_RULES, Puppet, ask, assert_status, in_front_of};
use crate::harness::{Client, Gateway, Reply, Setup, Socket, Upstream, assert_mentions, full};

/// What a client gets when the upstream sends these bytes and closes.
async fn relayed(upstream: &Puppet, client: &Client, response: &str) -> Reply {
    let reply = client.get("/").spawn();
    upstream.next_request().await.send(response.replacen("\r\n", "\r\nConnection: close\r\n", 1)).await;
    reply.await.unwrap()
}

#[tokio::test]
async fn a_response_with_another_transfer_coding_gets_502() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    for (codings, status) in [
        ("Chunked", 200),
        ("gzip, chunked", 502),
        ("gzip\r\nTransfer-Encoding: chunked", 502),
        ("chunked, chunked", 502),
        ("chunked, gzip", 502),
        ("unheard-of", 502),
    ] {
        let response = format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: {codings}\r\n\r\n2\r\nhi\r\n0\r\n\r\n");
        for client in [&gateway.proxy, &Client::http2(gateway.proxy.address)] {
            assert_eq!(relayed(&upstream, client, &response).await.status, status, "{codings}");
        }
    }
}

#[tokio::test]
async fn a_repeated_length_in_a_response_becomes_one_value() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    for client in [&gateway.proxy, &Client::http2(gateway.proxy.address)] {
        for lengths in ["5, 5", "5\r\nContent-Length: 5", "5,5\r\nContent-Length: 5"] {
            let reply =
                relayed(&upstream, client, &format!("HTTP/1.1 200 OK\r\nContent-Length: {lengths}\r\n\r\nhello")).await;
            assert_eq!((reply.header("content-length"), reply.text().as_str()), ("5", "hello"));
        }
        assert_eq!(
            relayed(&upstream, client, "HTTP/1.1 200 OK\r\nContent-Length: 5, 6\r\n\r\nhello").await.status,
            502
        );
    }
}

#[tokio::test]
async fn a_repeated_length_in_a_request_never_reaches_the_upstream() {
    let gateway = Gateway::with_memory(NO_RULES).await;
    let lengths = || gateway.upstream().last().headers.get_all("content-length").iter().cloned().collect::<Vec<_>>();
    let post = |lengths| format!("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {lengths}\r\n\r\nhello");
    assert_status(&ask(&gateway, &post("5\r\nContent-Length: 5")).await, 200);
    assert_eq!(lengths(), ["5"]);
    let call = Client::http2(gateway.proxy.address).request("POST", "/").body("hello");
    assert_eq!(call.header("content-length", 5).header("content-length", 5).await.text(), "hello");
    assert_eq!(lengths(), ["5"]);
    assert_status(&ask(&gateway, &post("5, 5")).await, 400);
}

#[tokio::test]
async fn a_response_may_have_many_headers_within_64_kib() {
    let upstream = Upstream::with(async |request: Request<Incoming>| {
        let headers = 0..request.uri().path()[1..].parse().unwrap();
        let response = headers.fold(Response::builder(), |it, number: usize| it.header("set-cookie", number));
        response.body(full("")).unwrap()
    });
    for protocol in ["http1", "http2"] {
        let gateway = in_front_of(&upstream.url(), NO_RULES, &format!("protocol: {protocol}")).start().await;
        for headers in [150, 1500] {
            let head = ask(&gateway, &GET.replacen('/', &format!("/{headers}"), 1)).await;
            assert_eq!(head.matches("set-cookie").count(), headers, "{protocol}");
        }
    }

    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    for (size, status) in [(63 << 10, 204), (64 << 10, 502)] {
        let response = format!("HTTP/1.1 204 No Content\r\nX-Large: {}\r\n\r\n", "x".repeat(size));
        assert_eq!(relayed(&upstream, &gateway.proxy, &response).await.status, status);
    }
}

#[tokio::test]
async fn an_http_1_0_client_is_told_when_the_close_ends_the_body() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    for rest in ["Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", "\r\nhi"] {
        let mut client = gateway.socket().await;
        client.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").await;
        upstream.next_request().await.send(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{rest}")).await;
        let answer = client.read_to_end().await;
        assert!(answer.contains("connection: close\r\n") && !answer.contains("keep-alive"), "{answer}");
        assert!(answer.ends_with("\r\n\r\nhi"), "{answer}");
    }
}

#[tokio::test]
async fn an_answer_that_comes_before_the_upload_ends_is_relayed() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    for round in 0..30 {
        let connect = if round % 2 == 0 { Client::new } else { Client::http2 };
        let reply = connect(gateway.proxy.address).request("POST", "/").body(vec![0; 5_000_000]).spawn();
        let mut server = upstream.next_request().await;
        server.stream.set_nodelay(true).unwrap();
        server.send("HTTP/1.1 413 Content Too Large\r\nContent-Length: 3\r\n\r\nbig").await;
        drop(server);
        let reply = reply.await.unwrap();
        assert_eq!((reply.status, reply.text().as_str()), (413, "big"));
    }
    assert!(!gateway.process.log().contains("is down"));
}

#[tokio::test]
async fn an_answer_that_leaves_the_body_unread_says_that_the_connection_closes() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    let mut client = gateway.socket().await;
    client.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5000000\r\n\r\nstart").await;
    let mut server = upstream.next_request().await;
    server.send("HTTP/1.1 413 Content Too Large\r\nContent-Length: 0\r\n\r\n").await;
    assert_mentions(&client.read_head().await.to_lowercase(), &[" 413 ", "connection: close"]);

    let gateway = Setup::new(NO_RULES).with_decisions().start().await;
    let mut caller = Socket::connect(gateway.decisions.address).await;
    caller.send("POST /v1/check HTTP/1.1\r\nHost: a\r\nContent-Length: 500000000\r\n\r\nstart").await;
    assert_mentions(&caller.read_head().await.to_lowercase(), &[" 413 ", "connection: close"]);
}

#[tokio::test]
async fn a_server_that_hangs_up_on_an_upload_stays_in_turn() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    let mut client = gateway.socket().await;
    client.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5000000\r\n\r\nstart").await;
    upstream.next_request().await.stream.shutdown().await.unwrap();
    assert_status(&client.read_head().await, 502);
    gateway.process.logged("cannot forward").await;
    assert!(!gateway.process.log().contains("is down"));
}

#[tokio::test]
async fn a_request_that_cannot_be_parsed_is_counted_and_logged() {
    let gateway = Setup::new(NO_RULES).config("log: {access: access.log}").start().await;
    let many_headers = format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(101));
    let requests = [
        ("GET /?f={\"a\":1} HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nno colon\r\n\r\n", 400),
        ("\x16\x03\x01 a TLS handshake", 400),
        (&many_headers, 431),
    ];
    for (number, (request, status)) in requests.into_iter().enumerate() {
        assert_status(&ask(&gateway, request).await, status);
        let line = &gateway.access_log(number + 1).await[number];
        assert!(line["status"] == status && line["decision"] == "invalid" && line["ip"] == "127.0.0.1", "{line}");
    }
    assert_eq!(gateway.metric(r#"penstock_requests_total{decision="invalid"}"#).await, 4.0);
    assert!(gateway.process.logged("cannot parse a request").await.contains("URI"));
}

#[tokio::test]
async fn a_malformed_http2_request_costs_only_its_stream_and_a_broken_connection_is_counted_and_logged() {
    let gateway = Setup::new(NO_RULES).config("log: {access: access.log}").start().await;
    let mut client = gateway.socket().await;
    client.send("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
    for (stream, path) in [(1, r#"/?f={"a":1}"#), (3, "/fine")] {
        // :method GET, :scheme http, :authority a, and :path.
        let fields = [&[0x82, 0x86, 0x01, 1, b'a', 0x04, path.len() as u8], path.as_bytes()].concat();
        client.send([&[0, 0, fields.len() as u8, 1, 5, 0, 0, 0, stream], &fields[..]].concat()).await;
    }
    gateway.access_log(1).await;
    // Data for stream 0, which is the connection itself.
    client.send([0; 9]).await;
    let lines = gateway.access_log(2).await;
    assert!(lines[0]["status"] == 200 && lines[1]["status"] == 400 && lines[1]["decision"] == "invalid", "{lines:?}");
    assert_eq!(gateway.metric(r#"penstock_requests_total{decision="invalid"}"#).await, 1.0);
}
