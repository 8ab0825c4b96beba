//! An HTTP/2 connection to a server, shared by a worker's requests.

use std::cell::Cell;
use std::error::Error as _;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;

use h2::Reason;
use http::header::{CONNECTION, HOST};
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri, Version};
use hyper::body::Incoming;
use hyper::client::conn::TrySendError;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::attempt::{AttemptError, ResponseDeadline};
use super::{FdPermit, RequestHead, Transport, Upload, UpstreamError};
use crate::config::ServerUrl;

/// Past this many requests at once, or the server's own limit, another connection is opened.
const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 512 << 10;
/// HTTP/2 counts 32 bytes more for each header, so this holds any head that HTTP/1.1 may send.
const LARGEST_HEAD: u32 = 128 << 10;

/// Each request in flight holds one `Rc` of it, and the pool another.
pub(super) struct Http2Connection {
    sender: SendRequest<Upload>,
    streams_allowed: Rc<Cell<usize>>,
    going_away: Cell<bool>,
    pub opened: Instant,
    _fd: Option<FdPermit>,
}

impl Http2Connection {
    /// Until the server states its limit on streams, that of the `previous` connection is assumed.
    pub async fn open(transport: Transport, fd: Option<FdPermit>, previous: Option<&Self>) -> hyper::Result<Rc<Self>> {
        let streams = previous.map_or(STREAMS as usize, |previous| previous.streams_allowed.get().max(1));
        let (sender, mut connection) = Builder::new(LocalExecutor)
            .initial_max_send_streams(streams)
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream, or a few clients that don't read would stall all others.
            .initial_connection_window_size(STREAMS * STREAM_WINDOW)
            .max_header_list_size(LARGEST_HEAD)
            .handshake(TokioIo::new(transport))
            .await?;
        let streams_allowed = Rc::new(Cell::new(streams));
        let allowed = streams_allowed.clone();
        spawn_local(poll_fn(move |cx| {
            allowed.set(connection.current_max_send_streams().min(STREAMS as usize));
            Pin::new(&mut connection).poll(cx)
        }));
        let (going_away, opened) = (Cell::new(false), Instant::now());
        Ok(Rc::new(Self { sender, streams_allowed, going_away, opened, _fd: fd }))
    }

    /// Whether it still takes requests.
    pub fn is_open(&self) -> bool {
        !self.going_away.get() && !self.sender.is_closed()
    }

    pub fn has_room(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) <= self.streams_allowed.get()
    }

    pub async fn send(
        &self,
        request: Request<Upload>,
        deadline: &ResponseDeadline,
    ) -> Result<Response<Incoming>, AttemptError> {
        let mut response = pin!(self.sender.clone().try_send_request(request));
        let mut timer = pin!(sleep_until(deadline.first_check()));
        poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(|error| self.attempt_error(error))),
            Poll::Pending => deadline
                .poll_passed(timer.as_mut(), cx)
                .map(|()| Err(AttemptError::Failed(UpstreamError::ResponseTimeout))),
        })
        .await
    }

    /// RFC 9113, section 8.7, says which requests a server is sure not to have processed.
    fn attempt_error(&self, mut error: TrySendError<Request<Upload>>) -> AttemptError {
        if let Some(request) = error.take_message() {
            return AttemptError::Unsent(request.into_body());
        }
        let error = error.into_error();
        match error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()) {
            // h2 gives this error only to the streams above the last ID in the server's GOAWAY.
            Some(cause) if cause.is_go_away() && cause.is_remote() => {
                self.going_away.set(true);
                AttemptError::Unprocessed
            }
            Some(cause) if cause.is_remote() && cause.reason() == Some(Reason::REFUSED_STREAM) => {
                AttemptError::Unprocessed
            }
            // The connection ended while the request was waiting for a free stream.
            None if error.is_canceled() => AttemptError::Unprocessed,
            // Any other reset concerns one stream, and means that the server looked at the request.
            Some(cause) if !cause.is_io() && !cause.is_go_away() => {
                AttemptError::Failed(UpstreamError::BadResponse(error.into()))
            }
            cause => {
                let of_socket = cause.map_or_else(|| error.source()?.downcast_ref(), h2::Error::get_io);
                AttemptError::Failed(UpstreamError::of_closing(of_socket))
            }
        }
    }
}

/// As hyper takes it, with the host in the target.
pub(super) fn request(head: &RequestHead, body: Upload, server: &ServerUrl) -> Request<Upload> {
    let authority = head.first(&HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let mut target = head.target.as_ref().clone().into_parts();
    target.scheme = Some(if server.tls { Scheme::HTTPS } else { Scheme::HTTP });
    target.authority = Some(authority.unwrap_or_else(|| server.authority.clone()));

    let mut request = Request::new(body);
    (*request.method_mut(), *request.version_mut()) = (head.method.clone(), Version::HTTP_2);
    *request.uri_mut() = Uri::from_parts(target).unwrap_or_default();
    let lines = head.lines().filter(|(name, _)| !matches!(**name, HOST | CONNECTION));
    request.headers_mut().extend(lines.map(|(name, value)| (name.clone(), value.clone())));
    request
}

#[derive(Clone, Copy)]
struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}
