//! Gets a request to one server, over as many connections as can do no harm.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::header::{HOST, UPGRADE};
use tokio::time::{Instant, sleep, timeout};

use super::attempt::{AttemptError, ResponseDeadline};
use super::private::signs_in_connection;
use super::server::Server;
use super::{Download, FdPermit, Pool, PrivateConnections, RequestHead, Upload, Upstream, UpstreamError, prefix};
use crate::config::{HostHeader, Protocol, UpstreamSettings};
use crate::telemetry::Throttle;

/// How often a request that a server says it has not processed is sent again.
const MOST_RESENDS: u32 = 16;
/// The first time there is no pause, and each further one is this much longer.
const RESEND_PAUSE: Duration = Duration::from_millis(5);

pub struct Outgoing<'a> {
    /// It has been through [`Server::address`].
    pub head: &'a RequestHead<'a>,
    pub body: Upload,
    /// The client's own connections, if it has signed in to a server.
    pub private: &'a PrivateConnections,
    /// From [`Pool::reserve`].
    pub reserved: Option<FdPermit>,
}

pub struct SendError {
    pub failure: UpstreamError,
    /// The body, if none of the request has reached the server.
    pub unsent: Option<Upload>,
}

impl From<UpstreamError> for SendError {
    fn from(failure: UpstreamError) -> Self {
        Self { failure, unsent: None }
    }
}

impl Pool {
    pub async fn send(
        &self,
        upstream: &Upstream,
        server: &Arc<Server>,
        outgoing: Outgoing<'_>,
        now: Instant,
    ) -> Result<Response<Download>, SendError> {
        let (settings, Outgoing { head, mut body, private, mut reserved }) = (&upstream.settings, outgoing);
        let is_private = private.server_in(upstream).is_some() || signs_in_connection(head);
        let protocol = match settings.protocol {
            _ if head.first(&UPGRADE).is_some() => Protocol::Http1,
            // Servers sign in only HTTP/1.1 connections.
            Protocol::Auto if is_private => Protocol::Http1,
            configured => configured,
        };
        let upload = body.progress();
        let mut deadline = ResponseDeadline { started: now, response: settings.timeouts.response, upload };
        let (mut may_reuse, mut resends) = (true, 0);
        let connections = if is_private { private.to(server) } else { self.connections_to(server) };

        loop {
            let pooled = if may_reuse { connections.reuse(protocol, deadline.started) } else { None };
            let (connection, is_new) = match pooled {
                Some(connection) => (connection, false),
                None => {
                    let fd = || reserved.take().map_or_else(|| self.claim_fd(), Ok);
                    let connecting = Box::pin(connections.connect(server, protocol, fd));
                    let connected = Box::pin(timeout(settings.timeouts.connect, connecting)).await;
                    deadline.started = Instant::now();
                    match connected.unwrap_or(Err(UpstreamError::ConnectTimeout)) {
                        Ok(connected) => connected,
                        Err(failure) => {
                            return Err(SendError { failure: reported(failure, server), unsent: Some(body) });
                        }
                    }
                }
            };
            reserved = None;

            let is_repeatable = !is_new && deadline.upload.is_none() && head.method.is_idempotent();
            let rewind = (is_repeatable || connection.is_http2()).then(|| body.record());
            let again = || rewind?.into_upload();
            body = match connection.send(head, body, &server.endpoint.url, &deadline).await {
                Ok(response) => return Ok(response),
                Err(AttemptError::Unsent(body)) if is_new => {
                    return Err(SendError { failure: UpstreamError::Closed, unsent: Some(body) });
                }
                Err(AttemptError::Unsent(body)) => body,
                Err(AttemptError::Unprocessed) => {
                    let body = again().filter(|_| resends < MOST_RESENDS);
                    let body = body.ok_or_else(|| logged(UpstreamError::Unprocessed, server))?;
                    Box::pin(sleep(RESEND_PAUSE * resends)).await;
                    resends += 1;
                    body
                }
                // The server closed an idle connection just as we reused it. Its other ones may be going too.
                Err(AttemptError::Failed(UpstreamError::Closed)) if is_repeatable && may_reuse => {
                    may_reuse = false;
                    again().ok_or(UpstreamError::Closed)?
                }
                Err(AttemptError::Failed(failure)) => return Err(attribute(failure, is_new, &deadline, server).into()),
            };
        }
    }
}

impl Server {
    /// Gives a head the path and the `Host` under which this server expects it.
    pub fn address(&self, head: &mut RequestHead, upstream: &UpstreamSettings) -> Result<(), UpstreamError> {
        if !upstream.strip_prefix.is_empty() {
            prefix::strip(head.target.to_mut(), &upstream.strip_prefix)?;
        }
        if !self.settings.path.is_empty() {
            prefix::prepend(head.target.to_mut(), &self.settings.path, upstream.model_api.is_some())?;
        }
        if upstream.host_header == HostHeader::Server || head.first(&HOST).is_none() {
            head.set(HOST, self.endpoint.host.clone());
        }
        Ok(())
    }
}

/// Works out whose fault a failure was.
fn attribute(
    failure: UpstreamError,
    on_new_connection: bool,
    deadline: &ResponseDeadline,
    server: &Server,
) -> UpstreamError {
    let upload = deadline.upload.as_deref();
    match (upload.and_then(|upload| upload.failure()), failure) {
        (Some(clients_fault), _) => clients_fault,
        // A healthy server may close an idle connection, or one whose upload it does not want.
        (None, UpstreamError::Closed) if !on_new_connection || upload.is_some_and(|upload| !upload.is_complete()) => {
            logged(UpstreamError::Closed, server)
        }
        (None, failure) => reported(failure, server),
    }
}

/// Takes the server out of turn if the failure is its fault.
fn reported(failure: UpstreamError, server: &Server) -> UpstreamError {
    if failure.blames_server() {
        server.mark_down(&failure);
    }
    logged(failure, server)
}

fn logged(failure: UpstreamError, server: &Server) -> UpstreamError {
    static FAILED: Throttle = Throttle::new();
    if let Some(suppressed) = FAILED.admit() {
        tracing::warn!(server = %server.settings.name, cause = %failure, suppressed, "cannot forward a request");
    }
    failure
}
