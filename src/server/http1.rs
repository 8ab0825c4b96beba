//! A client's HTTP/1 connection.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{Request, Response, StatusCode, Version};
use hyper::body::Body;
use hyper::server::conn::http1::{Builder, Parts};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::hang_up::HangUpDetector;
use super::http2;
use super::listener::LARGEST_HEAD;
use super::service::Service;
use crate::doors::connection::{Busy, ClientConnection, CloseReason, Socket, SocketIo, close_after};
use crate::pipeline::{Problem, ServerState, Serving, Worker};
use crate::telemetry::Throttle;
use crate::upstream::Transport;

pub(super) const BUFFER_BYTES: usize = 128 << 10;
/// How long the rest of a refused request is read, in all and between two reads.
const LINGER_TIME: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

pub(super) async fn serve<S: Service>(worker: &Rc<Worker>, client: &Rc<ClientConnection>, transport: Transport) {
    let activity = &client.socket.activity;
    let service = service_fn(|request: Request<_>| {
        let version = request.version();
        activity.awaits_response.set(true);
        S::handle(worker.clone(), client.clone(), request).map(move |mut response| {
            activity.awaits_response.set(false);
            announce_close(&mut response, version, worker.server_state.get() == ServerState::Draining);
            Ok::<_, Infallible>(response)
        })
    });
    let io = TokioIo::new(HangUpDetector::new(transport, client.socket.clone()));
    let mut connection = builder::<S>().serve_connection(io, service);
    let ending = poll_fn(|cx| {
        match activity.poll_closure(cx) {
            Poll::Pending => {}
            Poll::Ready(CloseReason::Graceful) => Pin::new(&mut connection).graceful_shutdown(),
            Poll::Ready(closure) => return Poll::Ready(Err(closure)),
        }
        Pin::new(&mut connection).poll(cx).map(Ok)
    })
    .await;
    let Parts { io, read_buf, .. } = connection.into_parts();
    Box::pin(finish::<S>(worker, client, io.into_inner().into_inner(), read_buf, ending)).await;
}

fn builder<S: Service>() -> Builder {
    let mut builder = Builder::new();
    builder.half_close(true).header_read_timeout(None).max_header_size(LARGEST_HEAD).max_buf_size(BUFFER_BYTES);
    if let Some(headers) = S::MAX_HEADERS {
        builder.max_headers(headers);
    }
    builder
}

/// Says `Connection: close` at shutdown, and where only the close can tell an HTTP/1.0 client that the body has ended.
fn announce_close(response: &mut Response<impl Body>, version: Version, draining: bool) {
    let ends_by_close = version == Version::HTTP_10
        && response.body().size_hint().exact().is_none()
        && !response.headers().contains_key(CONTENT_LENGTH);
    if ends_by_close || (draining && response.status() != StatusCode::SWITCHING_PROTOCOLS) {
        close_after(response.headers_mut(), version);
    }
    // Or hyper would add `keep-alive` for an HTTP/1.0 client that asked for it.
    if version == Version::HTTP_10 && response.headers().get(CONNECTION).is_some_and(|value| value == "close") {
        *response.version_mut() = version;
    }
}

/// A connection that hyper is done with may go on as a tunnel or as HTTP/2, or still need a careful close.
async fn finish<S: Service>(
    worker: &Rc<Worker>,
    client: &Rc<ClientConnection>,
    mut transport: Transport,
    unread: Bytes,
    ending: Result<hyper::Result<()>, CloseReason>,
) {
    let socket = &client.socket;
    match (ending, client.take_tunnel()) {
        (Ok(Ok(())), Some(tunnel)) => _ = unless_closed(socket, CloseReason::Now, tunnel.run(transport, unread)).await,
        (Ok(Ok(())), None) if client.is_sending() => linger(client).await,
        (Ok(Err(error)), _) if error.is_parse_version_h2() && !client.tls => {
            http2::serve::<S>(worker, client, Box::new(SocketIo::new(socket, unread))).await;
        }
        (Ok(Err(error)), _) if error.is_parse() => {
            report_unparsable(worker, client, &error);
            linger(client).await;
        }
        (Err(CloseReason::HeadTimeout), _) if !unread.is_empty() => {
            let status = StatusCode::REQUEST_TIMEOUT;
            Serving::record_unparsable(worker, client.peer, status);
            let answer = Problem::new(status, format_args!("The request's head took over 10 seconds.")).to_http1();
            let _ = transport.write_all(&answer).now_or_never();
        }
        (Err(CloseReason::Now), _) if socket.activity.is_write_blocked() => socket.reset_on_close(),
        _ => {}
    }
}

/// hyper has answered the request itself.
fn report_unparsable(worker: &Rc<Worker>, client: &ClientConnection, error: &hyper::Error) {
    static UNPARSABLE: Throttle = Throttle::new();
    let status =
        if error.is_parse_too_large() { StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE } else { StatusCode::BAD_REQUEST };
    if let Some(suppressed) = UNPARSABLE.admit() {
        tracing::info!(cause = %error, suppressed, "cannot parse a request");
    }
    Serving::record_unparsable(worker, client.peer, status);
}

/// Closing with bytes unread resets a connection, and a client that is still sending would never read its answer.
async fn linger(client: &ClientConnection) {
    let _busy = Busy::new(client);
    let (mut io, mut scrap) = (SocketIo::new(&client.socket, Bytes::new()), vec![0; 16 << 10]);
    let discard = async { while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, io.read(&mut scrap)).await {} };
    unless_closed(&client.socket, CloseReason::Now, timeout(LINGER_TIME, discard)).await;
}

/// Gives `work` up at a closure of this severity or more.
pub(super) async fn unless_closed<T>(
    socket: &Socket,
    severity: CloseReason,
    work: impl Future<Output = T>,
) -> Option<T> {
    let closed = poll_fn(|cx| match socket.activity.poll_closure(cx) {
        Poll::Ready(closure) if closure >= severity => Poll::Ready(()),
        _ => Poll::Pending,
    });
    tokio::select! {
        biased;
        () = closed => None,
        output = work => Some(output),
    }
}
