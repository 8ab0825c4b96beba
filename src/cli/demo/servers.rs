//! The servers behind the demo's gateway.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::server;

const EXPORT_TIME: Duration = Duration::from_millis(400);
const CHAT: &str = "/v1/chat/completions";
/// The tokens a minute that the model provider says it allows.
const QUOTA: u32 = 400_000;

/// Takes a request's head and the length of its body.
type Handler = fn(&Parts, usize) -> (StatusCode, Value);

/// Answers each request with what it saw.
pub async fn start_echo() -> io::Result<SocketAddr> {
    start(echo).await
}

/// Plays a shop, its slow export service and a model provider for the sample customers.
pub async fn start_api() -> io::Result<SocketAddr> {
    start(api).await
}

fn echo(head: &Parts, body_bytes: usize) -> (StatusCode, Value) {
    let text = |value: &HeaderValue| Value::from(String::from_utf8_lossy(value.as_bytes()));
    let headers: Map<_, _> = head.headers.iter().map(|(name, value)| (name.to_string(), text(value))).collect();
    let (method, target) = (head.method.as_str(), head.uri.to_string());
    (StatusCode::OK, json!({"method": method, "target": target, "headers": headers, "body_bytes": body_bytes}))
}

fn api(head: &Parts, _: usize) -> (StatusCode, Value) {
    match head.uri.path() {
        "/login" => (StatusCode::UNAUTHORIZED, json!({"error": "wrong password"})),
        "/reports" => (StatusCode::BAD_GATEWAY, json!({"error": "reports are down"})),
        CHAT => {
            let usage = json!({"prompt_tokens": fastrand::u32(200..2000), "completion_tokens": fastrand::u32(20..400)});
            (StatusCode::OK, json!({"object": "chat.completion", "choices": [], "usage": usage}))
        }
        _ => (StatusCode::OK, json!({})),
    }
}

async fn start(handler: Handler) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr();
    spawn_local(async move {
        loop {
            let (stream, _) = server::next_connection(&listener).await;
            let service = service_fn(move |request| answer(request, handler));
            spawn_local(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    address
}

async fn answer(request: Request<Incoming>, handler: Handler) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, mut body) = request.into_parts();
    let mut body_bytes = 0;
    while let Some(Ok(frame)) = body.frame().await {
        body_bytes += frame.data_ref().map_or(0, Bytes::len);
    }
    if head.headers.get(HOST).is_some_and(|host| host == "exports.example") {
        sleep(EXPORT_TIME).await;
    }
    let (status, content) = handler(&head, body_bytes);
    let mut response = Response::new(Full::from(format!("{content:#}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if head.uri.path() == CHAT {
        let quota = [
            ("x-ratelimit-limit-tokens", QUOTA),
            ("x-ratelimit-remaining-tokens", fastrand::u32(QUOTA / 4..QUOTA / 2)),
        ];
        response.headers_mut().extend(quota.map(|(name, value)| (HeaderName::from_static(name), value.into())));
    }
    Ok(response)
}
