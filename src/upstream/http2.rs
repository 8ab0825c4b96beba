//! An HTTP/2 connection to a server, shared by a worker's requests.

use std::cell::Cell;
use std::error::Error as _;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;

use http::{Request, Response};
use hyper::client::conn::TrySendError;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until};

use super::failure::Setback;
use super::patience::Patience;
use super::pool::Tenure;
use super::{Download, Failure, Transport, Upload};

/// Past this many requests at once, or the server's own limit, another connection is opened.
const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 512 << 10;
const HEAD_LIMIT: u32 = 128 << 10;

/// Each request in flight holds one `Rc` of it, and the pool another.
pub(super) struct Channel {
    sender: SendRequest<Upload>,
    streams_allowed: Rc<Cell<usize>>,
    tenure: Tenure,
}

impl Channel {
    pub async fn open(transport: Transport, tenure: Tenure) -> hyper::Result<Rc<Self>> {
        let (sender, mut connection) = Builder::new(LocalExecutor)
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream, or a few clients that don't read would stall all others.
            .initial_connection_window_size(STREAMS * STREAM_WINDOW)
            .max_header_list_size(HEAD_LIMIT)
            .handshake(TokioIo::new(transport))
            .await?;
        let streams_allowed = Rc::new(Cell::new(STREAMS as usize));
        let allowed = streams_allowed.clone();
        spawn_local(poll_fn(move |cx| {
            allowed.set(connection.current_max_send_streams().min(STREAMS as usize));
            Pin::new(&mut connection).poll(cx)
        }));
        Ok(Rc::new(Self { sender, streams_allowed, tenure }))
    }

    pub fn is_usable(&self, now: Instant) -> bool {
        self.tenure.is_current(now) && !self.sender.is_closed()
    }

    pub fn has_room(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) <= self.streams_allowed.get()
    }

    pub async fn send(
        self: Rc<Self>,
        request: Request<Upload>,
        patience: &Patience,
    ) -> Result<Response<Download>, Setback> {
        let mut response = pin!(self.sender.clone().try_send_request(request));
        let mut timer = pin!(sleep_until(patience.first_check()));
        let response = poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(setback)),
            Poll::Pending => {
                patience.poll_exhausted(timer.as_mut(), cx).map(|()| Err(Setback::Failed(Failure::ResponseTimeout)))
            }
        })
        .await?;
        Ok(response.map(|body| Download::over_channel(body, self)))
    }
}

fn setback(mut error: TrySendError<Request<Upload>>) -> Setback {
    if let Some(request) = error.take_message() {
        return Setback::Unsent(Box::new(request));
    }
    let error = error.into_error();
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    // A reset concerns one stream, and means that the server looked at the request.
    let closed = cause.is_none_or(|cause| cause.is_io() || cause.is_go_away());
    Setback::Failed(if closed { Failure::Closed } else { Failure::BadResponse(error.into()) })
}

#[derive(Clone, Copy)]
pub(super) struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}
