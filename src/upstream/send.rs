//! Gets a request to one of an upstream's servers, trying again only where that can do no harm.

use std::mem;
use std::sync::Arc;

use http::header::{CONNECTION, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Request, Response, Uri, Version};
use hyper::body::Body;
use smallvec::SmallVec;
use tokio::time::{Instant, timeout};

use super::failure::Setback;
use super::group::Server;
use super::patience::Patience;
use super::pool::Connection;
use super::spare::Spare;
use super::{Download, Failure, Pool, Upload, Upstream};
use crate::config::{HostHeader, Protocol, ServerUrl};
use crate::telemetry::Throttle;

impl Pool {
    /// The request's target is in origin form, and its headers are cleaned.
    pub async fn send(
        &self,
        upstream: &Upstream,
        mut request: Request<Upload>,
        now: Instant,
    ) -> Result<Response<Download>, Failure> {
        let settings = &upstream.settings;
        let protocol = if request.headers().contains_key(UPGRADE) { Protocol::Http1 } else { settings.protocol };
        let upload = request.body().progress();
        let mut patience = Patience { started: now, response: settings.timeouts.response, upload };
        let mut tried = SmallVec::<[usize; 2]>::new();
        let mut may_reuse = true;
        let mut last_failure = Failure::Closed;

        while let Some((index, server)) = upstream.choose(&tried) {
            let pooled = if may_reuse { self.connections_to(server).reuse(protocol, patience.started) } else { None };
            let reused = pooled.is_some();
            let connection = match pooled {
                Some(connection) => connection,
                None => {
                    let connecting = timeout(settings.timeouts.connect, Box::pin(self.connect(server, protocol)));
                    let connected = Box::pin(connecting).await.unwrap_or(Err(Failure::ConnectTimeout));
                    patience.started = Instant::now();
                    tried.push(index);
                    match connected {
                        Ok(connection) => connection,
                        Err(failure) => {
                            last_failure = reported(failure, server);
                            continue;
                        }
                    }
                }
            };

            let spare =
                (reused && patience.upload.is_none() && request.method().is_idempotent()).then(|| Spare::of(&request));
            let url = &server.endpoint.url;
            let sent = match connection {
                Connection::Http1(link) => {
                    address_for_http1(&mut request, url, settings.host_header);
                    link.send(request, &patience).await
                }
                Connection::Http2(channel) => {
                    address_for_http2(&mut request, url, settings.host_header);
                    Box::pin(channel.send(request, &patience)).await
                }
            };
            request = match (sent, spare) {
                (Ok(response), _) => return Ok(response),
                (Err(Setback::Unsent(request)), _) => *request,
                // The server closed an idle connection just as we reused it. Its other ones may be going too.
                (Err(Setback::Failed(Failure::Closed)), Some(spare)) => {
                    may_reuse = false;
                    spare.into_request().ok_or(Failure::Closed)?
                }
                (Err(Setback::Failed(failure)), _) => {
                    return Err(match patience.upload.and_then(|upload| upload.failure()) {
                        Some(clients_fault) => clients_fault,
                        None if reused && matches!(failure, Failure::Closed) => logged(failure, server),
                        None => reported(failure, server),
                    });
                }
            };
        }
        Err(last_failure)
    }
}

/// Takes the server out of turn if the failure is its fault.
fn reported(failure: Failure, server: &Arc<Server>) -> Failure {
    if failure.blames_server() {
        server.mark_down(&failure);
    }
    logged(failure, server)
}

fn logged(failure: Failure, server: &Server) -> Failure {
    static FAILED: Throttle = Throttle::new();
    if let Some(suppressed) = FAILED.admit() {
        tracing::warn!(server = %server.endpoint.url, cause = %failure, suppressed, "cannot forward a request");
    }
    failure
}

// A request that came back unsent was addressed before, perhaps for the other protocol.

fn address_for_http1(request: &mut Request<Upload>, server: &ServerUrl, host_header: HostHeader) {
    *request.version_mut() = Version::HTTP_11;
    if host_header == HostHeader::Server || !request.headers().contains_key(HOST) {
        if let Ok(host) = HeaderValue::from_str(authority(request, server, host_header).as_str()) {
            request.headers_mut().insert(HOST, host);
        }
        *request.uri_mut() = path(request).into();
    }
    // Left to itself, hyper would drop a body of unknown length from a GET.
    if request.body().size_hint().exact().is_none() {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if request.headers().contains_key(TE) {
        request.headers_mut().append(CONNECTION, HeaderValue::from_static("te"));
    }
}

fn address_for_http2(request: &mut Request<Upload>, server: &ServerUrl, host_header: HostHeader) {
    *request.version_mut() = Version::HTTP_2;
    let target = Uri::builder()
        .scheme(if server.tls { Scheme::HTTPS } else { Scheme::HTTP })
        .authority(authority(request, server, host_header))
        .path_and_query(path(request));
    *request.uri_mut() = target.build().unwrap_or_else(|_| mem::take(request.uri_mut()));
    request.headers_mut().remove(HOST);
    request.headers_mut().remove(CONNECTION);
}

fn authority(request: &Request<Upload>, server: &ServerUrl, host_header: HostHeader) -> Authority {
    let clients = match (host_header, request.headers().get(HOST)) {
        (HostHeader::Server, _) => None,
        (HostHeader::Client, Some(host)) => Authority::try_from(host.as_bytes()).ok(),
        (HostHeader::Client, None) => request.uri().authority().cloned(),
    };
    clients.unwrap_or_else(|| server.authority.clone())
}

fn path(request: &Request<Upload>) -> PathAndQuery {
    request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"))
}
