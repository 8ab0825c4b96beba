//! One connection to a server, and the exchanges that take turns on it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Response, StatusCode};
use hyper::body::{Body, Frame, SizeHint};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::task::coop::unconstrained;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::reader::{Malformed, ResponseReader};
use super::writer::RequestWriter;
use crate::upstream::attempt::ResponseDeadline;
use crate::upstream::{Error, FdPermit, Progress, RequestHead, STALL_TIMEOUT, Transport, Upload, UpstreamError};

const LARGEST_READ: usize = 64 << 10;

thread_local! {
    static READ_BUFFER: RefCell<Box<[u8]>> = RefCell::new(vec![0; LARGEST_READ].into());
}

/// The response's body has one `Rc` of it, and so has the task that ends an upload which that response overtook.
pub struct Http1Connection {
    pub opened: Instant,
    wire: RefCell<Wire>,
    fd: Option<FdPermit>,
    pool: Weak<IdleHttp1>,
}

struct Wire {
    transport: Transport,
    writer: RequestWriter,
    reader: ResponseReader,
    /// Serves every request in turn: moving a timer to a later time costs far less than making one.
    timer: Pin<Box<Sleep>>,
}

/// Where connections return to once their exchange is over.
pub struct IdleHttp1 {
    pub connections: RefCell<Vec<Rc<Http1Connection>>>,
    pub most: usize,
}

impl Http1Connection {
    pub fn new(transport: Transport, fd: Option<FdPermit>, pool: Weak<IdleHttp1>) -> Rc<Self> {
        let (writer, reader, timer) =
            (RequestWriter::default(), ResponseReader::default(), Box::pin(sleep(STALL_TIMEOUT)));
        Rc::new(Self {
            opened: Instant::now(),
            wire: RefCell::new(Wire { transport, writer, reader, timer }),
            fd,
            pool,
        })
    }

    pub async fn send(
        self: Rc<Self>,
        head: &RequestHead<'_>,
        body: Upload,
        deadline: &ResponseDeadline,
    ) -> Result<Response<Http1Body>, UpstreamError> {
        self.wire.borrow_mut().begin(head, body, deadline);
        let response = poll_fn(|cx| self.wire.borrow_mut().poll_head(cx, deadline)).await?;
        let goes_on = self.wire.borrow().writer.is_writing() && response.status() != StatusCode::SWITCHING_PROTOCOLS;
        let upload = goes_on.then(|| spawn_local(self.clone().finish_upload(deadline.upload.clone())));
        Ok(response.map(|()| Http1Body { connection: Some(self), upload }))
    }

    /// False if the server has closed this idle connection, or has sent anything on it.
    pub fn is_silent(&self) -> bool {
        // A request to yield would look like silence.
        unconstrained(poll_fn(|cx| self.wire.borrow_mut().poll_receive(cx))).now_or_never().is_none()
    }

    /// The response began before the upload ended. From here each must flow whether or not the other does.
    async fn finish_upload(self: Rc<Self>, progress: Option<Rc<Progress>>) -> Result<(), UpstreamError> {
        loop {
            let began = Instant::now();
            match timeout(STALL_TIMEOUT, poll_fn(|cx| self.wire.borrow_mut().poll_write(cx))).await {
                Ok(written) => return written.map(|()| self.release()),
                Err(_) if progress.as_ref().is_some_and(|progress| !progress.is_held_up_since(began)) => {}
                Err(_) => {
                    self.wire.borrow_mut().writer.give_up();
                    return Err(UpstreamError::ResponseTimeout);
                }
            }
        }
    }

    /// The last to let go returns it to the pool, if the exchange has ended cleanly. Otherwise it closes.
    fn release(self: Rc<Self>) {
        let is_clean = |wire: &Wire| wire.writer.is_sent() && wire.reader.is_clear();
        if let Some(pool) =
            self.pool.upgrade().filter(|_| Rc::strong_count(&self) == 1 && is_clean(&self.wire.borrow()))
        {
            let mut idle = pool.connections.borrow_mut();
            if idle.len() < pool.most {
                idle.push(self);
            }
        }
    }
}

impl Wire {
    fn begin(&mut self, head: &RequestHead, body: Upload, deadline: &ResponseDeadline) {
        self.writer.begin(head, body);
        self.reader = ResponseReader::new(head.method);
        // One that goes off too early is set again then.
        if self.timer.deadline() > deadline.first_check() {
            self.timer.as_mut().reset(deadline.first_check());
        }
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), UpstreamError>> {
        self.writer.poll_write(cx, &mut self.transport)
    }

    /// Writes the request meanwhile.
    fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        deadline: &ResponseDeadline,
    ) -> Poll<Result<Response<()>, UpstreamError>> {
        let _ = self.poll_write(cx)?;
        let bad = |fault: Malformed| UpstreamError::BadResponse(fault.into());
        while let Poll::Ready(received) = self.poll_receive(cx) {
            match received {
                Ok(true) => {}
                _ if self.reader.has_begun() => return Poll::Ready(Err(bad(Malformed::Incomplete))),
                closed => return Poll::Ready(Err(UpstreamError::of_closing(closed.err().as_ref()))),
            }
            if let Some(head) = self.reader.head().map_err(bad)? {
                return Poll::Ready(Ok(head));
            }
        }
        deadline.poll_passed(self.timer.as_mut(), cx).map(|()| Err(UpstreamError::ResponseTimeout))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        loop {
            let frame = self.reader.frame()?;
            if frame.is_some() || self.reader.has_ended() {
                return Poll::Ready(Ok(frame));
            } else if !ready!(self.poll_receive(cx))? {
                self.reader.close()?;
            }
        }
    }

    /// False once the server has closed.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        READ_BUFFER.with_borrow_mut(|buffer| {
            let mut buffer = ReadBuf::new(buffer);
            ready!(Pin::new(&mut self.transport).poll_read(cx, &mut buffer))?;
            self.reader.receive(buffer.filled());
            Poll::Ready(Ok(!buffer.filled().is_empty()))
        })
    }
}

/// Dropping it returns the connection to the pool, or closes it if the body was cut short.
pub struct Http1Body {
    connection: Option<Rc<Http1Connection>>,
    upload: Option<JoinHandle<Result<(), UpstreamError>>>,
}

impl Http1Body {
    /// After a 101: the connection, what was read past the head, and its claim on a file descriptor.
    pub fn into_upgraded(mut self) -> Option<(Transport, Bytes, Option<FdPermit>)> {
        let Http1Connection { wire, fd, .. } = Rc::into_inner(self.connection.take()?)?;
        let Wire { transport, reader, .. } = wire.into_inner();
        Some((transport, reader.into_unread(), fd))
    }
}

impl Body for Http1Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Self { connection: Some(connection), upload } = &mut *self else { return Poll::Ready(None) };
        let frame = connection.wire.borrow_mut().poll_frame(cx);
        // The server may wait for ever for the rest of an upload that has failed.
        if let (Poll::Pending, Some(task)) = (&frame, upload.as_mut()) {
            let uploaded = ready!(task.poll_unpin(cx));
            *upload = None;
            uploaded??;
        }
        frame.map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        self.connection.as_ref().is_none_or(|connection| connection.wire.borrow().reader.has_ended())
    }

    fn size_hint(&self) -> SizeHint {
        self.connection.as_ref().map(|connection| connection.wire.borrow().reader.size_hint()).unwrap_or_default()
    }
}

impl Drop for Http1Body {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        if let Some(upload) = self.upload.take().filter(|_| !connection.wire.borrow().reader.is_clear()) {
            upload.abort();
        }
        connection.release();
    }
}
