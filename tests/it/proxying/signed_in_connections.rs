//! Upstreams that sign in a connection and not a request, as NTLM and Negotiate do.

use std::convert::Infallible;
use std::sync::Mutex;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;

use super::upstreams::balancing;
use super::{NO_RULES, Puppet, in_front_of};
use crate::harness::{Body, Client, Upstream, full};

enum Session {
    Anonymous,
    Challenged,
    User(String),
}

/// `SCHEME hello` gets a challenge, and then `SCHEME NAME` signs the connection in. It answers with its user's name.
fn answer(session: &mut Session, request: &Request<Incoming>) -> Response<Body> {
    let token = request.headers().get_all("authorization").iter().next_back();
    match (token.and_then(|it| it.to_str().unwrap().split_once(' ')), &*session) {
        (Some((_, "hello")), _) => *session = Session::Challenged,
        (Some((_, name)), Session::Challenged) => *session = Session::User(name.to_owned()),
        _ => {}
    }
    match session {
        Session::User(name) => Response::new(full(name.clone())),
        _ => Response::builder().status(401).body(full("")).unwrap(),
    }
}

async fn server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let session = Mutex::new(Session::Anonymous);
            let service = service_fn(move |request| {
                std::future::ready(Ok::<_, Infallible>(answer(&mut session.lock().unwrap(), &request)))
            });
            tokio::spawn(
                auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).into_owned(),
            );
        }
    });
    url
}

#[tokio::test]
async fn a_signed_in_connection_serves_its_client_alone() {
    for protocol in ["auto", "http2"] {
        let setup = balancing(&server().await, &server().await, &format!("protocol: {protocol}"));
        let gateway = setup.config("workers: 1").start().await;
        for (connect, scheme) in [
            (Client::new as fn(_) -> _, "NTLM"),
            (Client::new, "negotiate"),
            (Client::new, "Nego2"),
            (Client::http2, "Negotiate"),
        ] {
            let [alice, bob, stranger] = [(); 3].map(|()| connect(gateway.proxy.address));
            let present = |client: &Client, token| client.get("/").header("authorization", format!("{scheme} {token}"));
            let strangers_are_refused = async || {
                for _ in 0..4 {
                    assert_eq!(stranger.get("/").await.status, 401, "{scheme} over {protocol}");
                }
            };
            assert_eq!([present(&alice, "hello").await.status, present(&bob, "hello").await.status], [401, 401]);
            strangers_are_refused().await;
            assert_eq!([present(&alice, "alice").await.text(), present(&bob, "bob").await.text()], ["alice", "bob"]);
            strangers_are_refused().await;
            for _ in 0..3 {
                assert_eq!(alice.get("/").await.text(), "alice");
            }
            assert_eq!(bob.get("/").await.text(), "bob");
        }
    }
}

#[tokio::test]
async fn credentials_behind_another_authorization_line_count_too() {
    let gateway = in_front_of(&server().await, NO_RULES, "").config("workers: 1").start().await;
    for token in ["NTLM hello", "NTLM alice"] {
        gateway.get("/").header("authorization", "Bearer x").header("authorization", token).await;
    }
    assert_eq!(gateway.get("/").await.text(), "alice");
    assert_eq!(Client::new(gateway.proxy.address).get("/").await.status, 401);
}

#[tokio::test]
async fn a_signed_in_connection_closes_with_its_client() {
    let (upstream, gateway) = Puppet::behind_gateway(NO_RULES).await;
    let mut client = gateway.socket().await;
    client.send("GET / HTTP/1.1\r\nHost: a\r\nAuthorization: NTLM x\r\n\r\n").await;
    let mut server = upstream.next_request().await;
    server.send("HTTP/1.1 204 No Content\r\n\r\n").await;
    client.read_head().await;
    drop(client);
    assert_eq!(server.read_to_end().await, "");
}

#[tokio::test]
async fn a_client_whose_server_has_died_can_sign_in_at_another() {
    for capacity in ["", "capacity: 5"] {
        let servers = [Upstream::echo(), Upstream::echo()];
        let gateway = balancing(&servers[0].url(), &servers[1].url(), capacity).start().await;
        let hello = || gateway.get("/").header("authorization", "NTLM hello");
        assert_eq!(hello().passes(3).await, 3);
        servers.iter().find(|server| server.requests() == 3).unwrap().stop().await;
        assert_eq!(hello().passes(5).await, 5, "{capacity}");
    }
}
