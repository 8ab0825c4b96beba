//! A client's TCP connection, which reports what crosses it to its `Activity`.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;

use super::Activity;
use crate::upstream::Tcp;

pub struct Socket {
    stream: RefCell<Tcp>,
    pub activity: Activity,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Rc<Self> {
        Rc::new(Self { stream: RefCell::new(Tcp::new(stream)), activity: Activity::default() })
    }

    /// Sees a hang-up even behind bytes that nobody has read, where hyper does not.
    pub fn has_hung_up(&self) -> bool {
        let readiness =
            self.stream.borrow().with_socket(|socket| unconstrained(socket.ready(Interest::READABLE)).now_or_never());
        readiness.is_some_and(|ready| ready.ok().is_none_or(Ready::is_read_closed))
    }

    /// Makes the close look like the failure that it is, and frees what the kernel has buffered.
    pub fn reset_on_close(&self) {
        // This fails only on a connection that is gone already.
        let _ = self.stream.borrow().with_socket(TcpStream::set_zero_linger);
    }

    /// Whether the end of a response still waits for the client to read.
    pub fn is_stuck(&self) -> bool {
        self.stream.borrow().is_stuck()
    }
}

/// The socket as a stream of bytes.
pub struct Wire {
    socket: Rc<Socket>,
    put_back: Bytes,
}

impl Wire {
    /// Reads start with `put_back`: bytes that were taken from the socket to learn what it speaks.
    pub fn new(socket: &Rc<Socket>, put_back: Bytes) -> Self {
        Self { socket: socket.clone(), put_back }
    }

    fn write<T>(&self, write: impl FnOnce(Pin<&mut Tcp>) -> Poll<T>) -> Poll<T> {
        let written = write(Pin::new(&mut self.socket.stream.borrow_mut()));
        self.socket.activity.wrote(written.is_pending());
        written
    }
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.put_back.is_empty() {
            ready!(Pin::new(&mut *self.socket.stream.borrow_mut()).poll_read(cx, buf))?;
        } else {
            let length = self.put_back.len().min(buf.remaining());
            buf.put_slice(&self.put_back.split_to(length));
        }
        self.socket.activity.received();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.write(|stream| stream.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.write(|stream| stream.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(|stream| stream.poll_shutdown(cx))
    }
}
