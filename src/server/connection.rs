//! One client connection, from its first byte to its close.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{http2, proxy_protocol};
use crate::gateway::Gateway;
use crate::proxy::{Busy, Client, Closure, Problem, Socket, Wire};
use crate::upstream::Transport;

pub(super) const HEAD_LIMIT: usize = 64 << 10;
const BUFFER_LIMIT: usize = 128 << 10;
/// How long the rest of a refused request is read, in all and between two reads.
const LINGER_LIMIT: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

pub(super) async fn serve(gateway: &Rc<Gateway>, socket: Rc<Socket>, peer: IpAddr) {
    // All but HTTP/1.1 itself is boxed, since an idle connection pays for the largest future that it might need.
    let opening = Box::pin(unless_closed(&socket, Closure::HeadTimeout, open(gateway, &socket, peer)));
    match opening.await.flatten() {
        Some((client, transport, true)) => Box::pin(http2::serve(gateway, &client, transport)).await,
        Some((client, transport, false)) => serve_http1(gateway, &client, transport).await,
        None => {}
    }
}

/// Gets past the PROXY header and the TLS handshake. Also tells whether HTTP/2 was agreed on.
async fn open(gateway: &Gateway, socket: &Rc<Socket>, peer: IpAddr) -> Option<(Rc<Client>, Transport, bool)> {
    let snapshot = gateway.snapshot();
    let identity = &snapshot.settings.identity;
    let (peer, read_ahead) = if identity.proxy_protocol && identity.trusts(peer.to_canonical()) {
        proxy_protocol::read(Wire::new(socket, Bytes::new()), peer).await?
    } else {
        (peer, Bytes::new())
    };
    let (client, wire) = (Client::new(socket.clone(), peer, snapshot.tls.is_some()), Wire::new(socket, read_ahead));
    let (transport, http2): (Transport, _) = match &snapshot.tls {
        None => (Box::new(wire), false),
        Some(config) => {
            let handshake = TlsAcceptor::from(config.clone()).accept(wire).await;
            let stream = handshake.inspect_err(|error| tracing::debug!(%peer, %error, "TLS handshake failed")).ok()?;
            let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            (Box::new(stream), http2)
        }
    };
    socket.activity.handshake_finished();
    Some((client, transport, http2))
}

async fn serve_http1(gateway: &Rc<Gateway>, client: &Rc<Client>, transport: Transport) {
    let service = service_fn(|request| gateway.clone().handle(client.clone(), request).map(Ok::<_, Infallible>));
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_header_size(HEAD_LIMIT)
        .max_buf_size(BUFFER_LIMIT)
        .serve_connection(TokioIo::new(transport), service);
    let ending = poll_fn(|cx| {
        match client.socket.activity.poll_closure(cx) {
            Poll::Pending => {}
            Poll::Ready(Closure::Graceful) => Pin::new(&mut connection).graceful_shutdown(),
            Poll::Ready(closure) => return Poll::Ready(Err(closure)),
        }
        Pin::new(&mut connection).poll(cx).map(Ok)
    })
    .await;
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    Box::pin(after_http1(gateway, client, io.into_inner(), read_buf, ending)).await;
}

/// A connection that hyper is done with may go on as a tunnel or as HTTP/2, or still be owed a careful close.
async fn after_http1(
    gateway: &Rc<Gateway>,
    client: &Rc<Client>,
    mut transport: Transport,
    unread: Bytes,
    ending: Result<hyper::Result<()>, Closure>,
) {
    let socket = &client.socket;
    match (ending, client.take_tunnel()) {
        (Ok(Ok(())), Some(tunnel)) => _ = unless_closed(socket, Closure::Now, tunnel.run(transport, unread)).await,
        (Ok(Ok(())), None) if client.is_sending() => linger(client).await,
        (Ok(Err(error)), _) if error.is_parse_version_h2() && !client.tls => {
            http2::serve(gateway, client, Box::new(Wire::new(socket, unread))).await;
        }
        (Ok(Err(error)), _) if error.is_parse() => linger(client).await,
        (Err(Closure::HeadTimeout), _) if !unread.is_empty() => {
            let problem =
                Problem::new(StatusCode::REQUEST_TIMEOUT, format_args!("The request's head took over 10 seconds."));
            let answer = problem.last_words();
            let _ = transport.write_all(&answer).now_or_never();
        }
        (Err(Closure::Now), _) if socket.activity.is_write_blocked() => socket.reset_on_close(),
        _ => {}
    }
}

/// Closing with bytes unread resets a connection, and a client that is still sending would never read its answer.
async fn linger(client: &Client) {
    let _busy = Busy::new(client);
    let (mut wire, mut scrap) = (Wire::new(&client.socket, Bytes::new()), vec![0; 16 << 10]);
    let discard = async { while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, wire.read(&mut scrap)).await {} };
    unless_closed(&client.socket, Closure::Now, timeout(LINGER_LIMIT, discard)).await;
}

/// Gives `work` up at a closure of this severity or more.
async fn unless_closed<T>(socket: &Socket, severity: Closure, work: impl Future<Output = T>) -> Option<T> {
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
