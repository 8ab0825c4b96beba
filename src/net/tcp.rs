//! A TCP stream whose small writes wait for the end of the worker's turn.
//!
//! A system call leaves the processor's caches cold. A worker that first handles every connection that is ready, and
//! then makes all their writes in a row, runs both halves warm, and wakes its peers less often. Nothing waits for a
//! timer: the writes go out as soon as the tasks that were already due have run.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, spawn_local};

/// Larger writes go out at once: copying them would cost more than it saves.
const HELD_BACK_BYTES: usize = 2 << 10;
const SILENCE_BEFORE_PROBES: Duration = Duration::from_secs(60);

thread_local! {
    /// The streams that have written in this turn.
    static DUE: RefCell<Vec<Rc<RefCell<BufferedSocket>>>> = const { RefCell::new(Vec::new()) };
}

pub struct Tcp(Rc<RefCell<BufferedSocket>>);

struct BufferedSocket {
    stream: TcpStream,
    held_back: Vec<u8>,
    state: State,
}

enum State {
    Empty,
    /// Listed in [`DUE`].
    Due,
    /// The peer's window is full. A task sends the rest, and further writes wait for it.
    Blocked {
        sender: AbortHandle,
        writer: Option<Waker>,
    },
    Broken(ErrorKind),
}

impl Tcp {
    pub fn new(stream: TcpStream) -> Self {
        Self(Rc::new(RefCell::new(BufferedSocket { stream, held_back: Vec::new(), state: State::Empty })))
    }

    pub fn with_socket<T>(&self, inspect: impl FnOnce(&TcpStream) -> T) -> T {
        inspect(&self.0.borrow().stream)
    }

    /// Whether closing it now would lose bytes that count as written.
    pub fn is_blocked(&self) -> bool {
        matches!(self.0.borrow().state, State::Blocked { .. })
    }

    /// Sends what is held back, and is ready once it is gone.
    fn poll_empty(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if matches!(self.0.borrow().state, State::Due) {
            send(&self.0);
        }
        match &mut self.0.borrow_mut().state {
            State::Blocked { writer, .. } => {
                *writer = Some(cx.waker().clone());
                Poll::Pending
            }
            State::Broken(kind) => Poll::Ready(Err((*kind).into())),
            State::Empty | State::Due => Poll::Ready(Ok(())),
        }
    }

    /// Keeps the pieces for the end of the turn, if they are small enough, and gives their length.
    fn hold_back(&self, pieces: &[IoSlice<'_>]) -> Option<usize> {
        let (mut socket, length) = (self.0.borrow_mut(), pieces.iter().map(|piece| piece.len()).sum());
        match socket.state {
            _ if socket.held_back.len() + length > HELD_BACK_BYTES => return None,
            State::Blocked { .. } | State::Broken(_) => return None,
            State::Due => {}
            State::Empty => DUE.with_borrow_mut(|due| {
                if due.is_empty() {
                    spawn_local(async { DUE.with_borrow_mut(|due| due.drain(..).for_each(|socket| send(&socket))) });
                }
                due.push(self.0.clone());
            }),
        }
        socket.state = State::Due;
        pieces.iter().for_each(|piece| socket.held_back.extend_from_slice(piece));
        Some(length)
    }
}

fn send(shared: &Rc<RefCell<BufferedSocket>>) {
    let mut socket = shared.borrow_mut();
    if matches!(socket.state, State::Due) && socket.try_send().is_pending() {
        let sender = spawn_local(send_when_writable(Rc::downgrade(shared))).abort_handle();
        socket.state = State::Blocked { sender, writer: None };
    }
}

/// The stream's owner bounds this wait: it has limits for stalled writes and for idling.
async fn send_when_writable(socket: Weak<RefCell<BufferedSocket>>) {
    poll_fn(|cx| {
        let Some(socket) = socket.upgrade() else { return Poll::Ready(()) };
        let mut socket = socket.borrow_mut();
        while socket.try_send().is_pending() && ready!(socket.stream.poll_write_ready(cx)).is_ok() {}
        Poll::Ready(())
    })
    .await;
}

impl BufferedSocket {
    fn try_send(&mut self) -> Poll<()> {
        let state = loop {
            match self.stream.try_write(&self.held_back) {
                Ok(sent) if sent == self.held_back.len() => break State::Empty,
                Ok(sent) => _ = self.held_back.drain(..sent),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Poll::Pending,
                Err(error) => break State::Broken(error.kind()),
            }
        };
        self.held_back.clear();
        if let State::Blocked { writer: Some(writer), .. } = std::mem::replace(&mut self.state, state) {
            writer.wake();
        }
        Poll::Ready(())
    }
}

impl Drop for BufferedSocket {
    fn drop(&mut self) {
        if let State::Blocked { sender, .. } = &self.state {
            sender.abort();
        }
    }
}

impl AsyncRead for Tcp {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(length) = self.hold_back(bufs) {
            return Poll::Ready(Ok(length));
        }
        ready!(self.poll_empty(cx))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// Does not send what is held back: hyper flushes after every write, which would leave nothing to gather. Those bytes
    /// go out at the end of the turn in any case.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_empty(cx))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_shutdown(cx)
    }
}

/// Nothing else ends a silent stream or tunnel whose peer has vanished.
pub fn keep_alive(socket: &impl AsFd) -> io::Result<()> {
    SockRef::from(socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(SILENCE_BEFORE_PROBES))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::task::{LocalSet, yield_now};

    use super::*;

    async fn pair() -> (Tcp, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (Tcp::new(near), listener.accept().await.unwrap().0)
    }

    async fn all_of(mut stream: TcpStream) -> Vec<u8> {
        let mut received = Vec::new();
        stream.read_to_end(&mut received).await.unwrap();
        received
    }

    #[tokio::test]
    async fn the_last_write_before_a_drop_arrives() {
        let test = async {
            let (mut near, far) = pair().await;
            near.write_all(b"goodbye").await.unwrap();
            drop(near);
            assert_eq!(all_of(far).await, b"goodbye");
        };
        LocalSet::new().run_until(test).await;
    }

    #[tokio::test]
    async fn writes_of_all_sizes_keep_their_order_through_a_full_window() {
        let test = async {
            let ((mut near, far), mut rng, mut sent) = (pair().await, fastrand::Rng::with_seed(1), Vec::new());
            let mut write = async |near: &mut Tcp, most| {
                let piece = vec![rng.u8(..); rng.usize(1..=most)];
                near.write_all(&piece).await.unwrap();
                sent.extend(piece);
                yield_now().await;
            };
            while !near.is_blocked() {
                write(&mut near, HELD_BACK_BYTES).await;
            }
            let reader = spawn_local(all_of(far));
            for _ in 0..2_000 {
                write(&mut near, 2 * HELD_BACK_BYTES).await;
            }
            near.shutdown().await.unwrap();
            assert!(reader.await.unwrap() == sent);
        };
        LocalSet::new().run_until(test).await;
    }
}
