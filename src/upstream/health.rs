//! Finds out when a server fails, and when it has recovered, without risking a client's request on it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use http::header::{CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Limited};
use prost::Message;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::attempt::{AttemptError, ResponseDeadline};
use super::connections::Connection;
use super::endpoint::{Connected, Endpoint};
use super::group::Upstream;
use super::http1::Http1Connection;
use super::http2::Http2Connection;
use super::server::Server;
use super::{Download, Error, RequestHead, STALL_TIMEOUT, Upload, UpstreamError, prefix};
use crate::config::{Probe, Protocol, UpstreamSettings};
use crate::net::OWN_NAME;

/// How often a server that has no `health` is tried while it is down.
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

impl Upstream {
    /// Has this thread check on each server that is not yet looked after, for as long as that server is in use.
    pub fn monitor(&self) {
        for server in self.servers.iter().filter(|server| !server.monitored.swap(true, Relaxed)) {
            spawn_local(monitor(Arc::downgrade(server), self.settings.clone()));
        }
    }
}

async fn monitor(server: Weak<Server>, settings: UpstreamSettings) {
    let every = settings.health.as_ref().map_or(RECONNECT_EVERY, |health| health.every);
    let time_limit = every.clamp(Duration::from_secs(1), Duration::from_secs(10));
    while let Some(server) = server.upgrade() {
        if settings.health.is_some() || !server.is_up() {
            match timeout(time_limit, check(&server, &settings)).await {
                Ok(Ok(())) => server.mark_up(),
                Ok(Err(cause)) => server.mark_down(&cause),
                Err(_) => server.mark_down(&"its health check got no answer in time"),
            }
        }
        drop(server);
        sleep(every).await;
    }
}

async fn check(server: &Server, settings: &UpstreamSettings) -> Result<(), Error> {
    let Some(probe) = settings.health.as_ref().map(|health| &health.probe) else {
        return server.endpoint.connect(settings.protocol).await.map(drop);
    };
    let mut request = match probe {
        Probe::Grpc(service) => grpc_request(service)?,
        Probe::Path(path) => Request::get(path.as_str()).body(Bytes::new())?,
    };
    prefix::prepend(request.uri_mut(), &server.settings.path, settings.model_api.is_some())?;
    // A provider answers nothing without its key.
    request.headers_mut().extend(settings.model_api.iter().flat_map(|_| settings.set_headers.fixed()));
    request.headers_mut().extend(HeaderMap::from_iter(server.settings.set_headers.fixed()));
    if let Probe::Grpc(_) = probe {
        return read_grpc_reply(server.endpoint.request_once(Protocol::Http2, request).await?).await;
    }
    let status = server.endpoint.request_once(settings.protocol, request).await?.status();
    if status.is_success() || status.is_redirection() {
        Ok(())
    } else {
        Err(format!("its health check was answered with {status}").into())
    }
}

const SERVING: i32 = 1;
/// Before each message: a byte that says whether it is compressed, and four for its length.
const PREFIX: usize = 5;
const LARGEST_REPLY: usize = 4 << 10;

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// A call of `grpc.health.v1.Health/Check`. An empty `service` asks about the server as a whole.
fn grpc_request(service: &str) -> Result<Request<Bytes>, Error> {
    let message = HealthCheckRequest { service: service.to_owned() };
    let mut body = vec![0];
    body.put_u32(message.encoded_len().try_into()?);
    message.encode(&mut body)?;
    let request = Request::post("/grpc.health.v1.Health/Check").header(CONTENT_TYPE, "application/grpc");
    Ok(request.header(TE, "trailers").body(Bytes::from(body))?)
}

async fn read_grpc_reply(reply: Response<Download>) -> Result<(), Error> {
    let (head, body) = reply.into_parts();
    let body = Limited::new(body, LARGEST_REPLY).collect().await?;
    // A call that fails at once has its status among the headers.
    match body.trailers().unwrap_or(&head.headers).get("grpc-status") {
        Some(status) if status == "0" => {}
        Some(status) => return Err(format!("its health check failed with the gRPC status {status:?}").into()),
        None => return Err(format!("its health check was answered with {}, and not in gRPC", head.status).into()),
    }
    match HealthCheckResponse::decode(body.to_bytes().get(PREFIX..).unwrap_or_default())?.status {
        SERVING => Ok(()),
        _ => Err("its health check says that it is not serving".into()),
    }
}

impl Endpoint {
    /// Sends a request on a connection of its own.
    async fn request_once(&self, protocol: Protocol, request: Request<Bytes>) -> Result<Response<Download>, Error> {
        let connection = match self.connect(protocol).await? {
            Connected::Http1(transport) => Connection::Http1(Http1Connection::new(transport, None, Default::default())),
            Connected::Http2(transport) => Connection::Http2(Http2Connection::open(transport, None, None).await?),
        };
        let (mut parts, body) = request.into_parts();
        parts.headers.entry(USER_AGENT).or_insert(OWN_NAME);
        parts.headers.insert(HOST, self.host.clone());
        let head = RequestHead::new(&parts.method, &parts.uri, &parts.headers);
        // The check's own limit comes sooner.
        let deadline = ResponseDeadline { started: Instant::now(), response: STALL_TIMEOUT, upload: None };
        connection.send(&head, Upload::buffered(body, None), &self.url, &deadline).await.map_err(|error| match error {
            AttemptError::Failed(failure) => failure.into(),
            AttemptError::Unsent(_) | AttemptError::Unprocessed => UpstreamError::Closed.into(),
        })
    }
}
