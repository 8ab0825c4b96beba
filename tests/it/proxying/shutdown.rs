//! Stopping without dropping anything.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::join_all;
use futures_util::stream;
use http::Response;
use http_body_util::{BodyExt, StreamBody};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::upstreams::balancing;
use super::{GET, NO_RULES, assert_status};
use crate::harness::{Client, Gateway, Setup, Signal, Socket, Upstream, eventually, full};

async fn stops_accepting(gateway: &Gateway) {
    eventually("the listener is closed", async || TcpStream::connect(gateway.proxy.address).await.is_err()).await;
}

#[tokio::test]
async fn requests_in_flight_finish_and_idle_connections_delay_nothing() {
    let mut gateway = Setup::new(NO_RULES).config("shutdown_timeout: 5m").start().await;
    let (_silent, idle_http2) = (gateway.socket().await, Client::http2(gateway.proxy.address));
    idle_http2.get("/").await;
    let held = [gateway.get("/"), Client::http2(gateway.proxy.address).get("/")].map(|call| call.held().spawn());
    gateway.upstream().holds(2).await;
    gateway.process.signal(Signal::TERM);
    stops_accepting(&gateway).await;
    gateway.upstream().release();
    for reply in held {
        assert_eq!(reply.await.unwrap().status, 200);
    }
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn sigterm_fails_readiness_but_accepts_during_the_delay_which_sigint_ends() {
    let mut gateway = Setup::new(NO_RULES).config("shutdown_delay: 5m").start().await;
    assert_eq!(gateway.admin.get("/readyz").await.status, 200);
    gateway.process.signal(Signal::TERM);
    eventually("readiness fails", async || gateway.admin.get("/readyz").await.status == 503).await;
    assert_eq!(gateway.get("/").await.status, 200);
    gateway.process.signal(Signal::INT);
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn a_request_that_outlasts_the_timeout_is_cut() {
    let mut gateway = Setup::new(NO_RULES).config("shutdown_timeout: 200ms").start().await;
    let held = tokio::spawn(gateway.get("/").held().try_send());
    gateway.upstream().holds(1).await;
    gateway.process.signal(Signal::TERM);
    assert!(gateway.process.exit().await.success());
    assert!(held.await.unwrap().is_err());
}

#[tokio::test]
async fn a_stream_that_is_cut_is_logged_as_broken_off() {
    let endless = Upstream::with(async |_| Response::new(StreamBody::new(stream::pending()).boxed_unsync()));
    let config = "{shutdown_timeout: 200ms, log: {access: access.log}}";
    let mut gateway = Setup::new(NO_RULES).upstream(&endless).config(config).start().await;
    let _open = gateway.get("/").open().await.unwrap();
    gateway.process.signal(Signal::TERM);
    assert!(gateway.process.exit().await.success());
    let line = &gateway.access_log(1).await[0];
    assert!(line["status"] == 200 && line["broke_off"] == true, "{line}");
}

#[tokio::test]
async fn queued_requests_leave_if_their_turn_is_in_time_and_else_get_503_at_once() {
    let rules = "rules: [{name: soon, match: {path: /soon}, limit: 1/3s, algorithm: leaky_bucket, queue: 1},
                         {name: late, match: {path: /late}, limit: 1/4m, algorithm: leaky_bucket, queue: 1}]";
    let mut gateway = Setup::new(rules).config("shutdown_timeout: 2m").start().await;
    gateway.get("/late").await;
    gateway.get("/soon").await;
    let [soon, late] = ["/soon", "/late"].map(|target| gateway.get(target).spawn());
    gateway.metric_reaches("penstock_queued_requests", 2.0).await;
    gateway.process.signal(Signal::TERM);
    let late = late.await.unwrap();
    assert_eq!((late.status, late.number("retry-after")), (503, 1));
    assert_eq!(soon.await.unwrap().status, 200);
    assert!(gateway.process.exit().await.success());
}

/// Once told to stop, it closes its listener, and then each connection between two requests.
async fn serve_until(listener: TcpListener, mut stop: watch::Receiver<bool>) {
    let (closing, closed) = watch::channel(());
    loop {
        let stream = tokio::select! {
            biased;
            accepted = listener.accept() => accepted.unwrap().0,
            _ = stop.changed() => break,
        };
        let mut closed = closed.clone();
        tokio::spawn(async move {
            let service = service_fn(async |_| Ok::<_, String>(Response::new(full(""))));
            let mut connection = pin!(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            tokio::select! {
                _ = &mut connection => return,
                _ = closed.changed() => connection.as_mut().graceful_shutdown(),
            }
            connection.await.ok();
        });
    }
    drop((listener, closing));
}

#[tokio::test]
async fn no_request_fails_through_twenty_reloads_a_server_that_stops_and_sigterm() {
    let (listener, (stop, stopped)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::channel(false));
    let leaving = format!("http://{}", listener.local_addr().unwrap());
    let mut gateway = balancing(&leaving, &Upstream::echo().url(), "").start().await;
    let server = tokio::spawn(serve_until(listener, stopped));
    let answered = Cell::new(0);

    let keep_asking = async |mut socket: Socket| loop {
        socket.send(GET).await;
        let head = socket.read_head().await;
        assert_status(&head, 200);
        answered.update(|answered| answered + 1);
        if head.contains("connection: close") {
            break;
        }
    };
    let upheaval = async {
        for edit in 0..20 {
            gateway.edit_rules(&format!("rules: [{{name: rule-{edit}, limit: 1000000/s}}]")).await;
        }
        stop.send_replace(true);
        server.await.unwrap();
        gateway.process.logged("server is down").await;
        let before = answered.get();
        eventually("traffic goes on", async || answered.get() > before + 100).await;
        gateway.process.signal(Signal::TERM);
    };
    let clients = join_all((0..8).map(|_| gateway.socket())).await;
    tokio::join!(join_all(clients.into_iter().map(&keep_asking)), upheaval);
    assert!(gateway.process.exit().await.success());
}
