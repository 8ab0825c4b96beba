//! Deals new connections to the workers, within `max_connections`.

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::listener::next_connection;
use super::worker::Worker;
use crate::gateway::Shared;
use crate::proxy::Problem;
use crate::telemetry::Throttle;

/// Connections that are being told that there is no room. Any more are closed without a word.
const REFUSALS: usize = 32;
const REFUSAL_LIMIT: Duration = Duration::from_secs(1);
/// Looking for an idle connection means looking at all of them, so a search that finds none stands for this long.
const FULL_FOR: Duration = Duration::from_millis(20);

pub(super) struct Acceptor<'a> {
    shared: &'a Shared,
    workers: &'a [Worker],
    /// The most connections that the file descriptor limit allows.
    ceiling: usize,
    refusals: Arc<Semaphore>,
    full_until: Instant,
}

impl<'a> Acceptor<'a> {
    pub fn new(shared: &'a Shared, workers: &'a [Worker], ceiling: usize) -> Self {
        // Refusals draw on the descriptors that are kept for the admin listener and files, which are few if these are.
        let refusals = Arc::new(Semaphore::new(REFUSALS.min(ceiling / 4)));
        Self { shared, workers, ceiling, refusals, full_until: Instant::now() }
    }

    pub async fn run(mut self, listener: TcpListener, closing: impl Future<Output = ()>) {
        let mut closing = pin!(closing);
        loop {
            tokio::select! {
                biased;
                () = &mut closing => break,
                (stream, peer) = next_connection(&listener) => self.place(stream, peer).await,
            }
        }
        // To their clients, the connections in the kernel's queue are accepted already.
        let Ok(listener) = listener.into_std() else { return };
        let queued: Vec<_> = std::iter::from_fn(|| listener.accept().ok()).take(self.ceiling).collect();
        drop(listener);
        for (stream, peer) in queued {
            if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream)) {
                self.place(stream, peer).await;
            }
        }
    }

    async fn place(&mut self, stream: TcpStream, peer: SocketAddr) {
        let descriptor = match self.vacancy() {
            None if self.make_room().await => self.vacancy(),
            found => found,
        };
        match descriptor.zip(self.workers.iter().min_by_key(|worker| worker.connections())) {
            Some((descriptor, worker)) => worker.serve(stream, peer, descriptor),
            None => self.refuse(stream),
        }
    }

    fn vacancy(&self) -> Option<OwnedSemaphorePermit> {
        let limit = self.shared.live.snapshot().settings.max_connections.min(self.ceiling);
        let open: usize = self.workers.iter().map(Worker::connections).sum();
        (open < limit).then(|| self.shared.descriptors.clone().try_acquire_owned().ok())?
    }

    async fn make_room(&mut self) -> bool {
        if Instant::now() < self.full_until {
            return false;
        }
        let mut busiest_first: Vec<_> = self.workers.iter().collect();
        busiest_first.sort_by_cached_key(|worker| Reverse(worker.connections()));
        for worker in busiest_first {
            if worker.make_room().await {
                return true;
            }
        }
        self.full_until = Instant::now() + FULL_FOR;
        false
    }

    fn refuse(&self, mut stream: TcpStream) {
        static FULL: Throttle = Throttle::new();
        if let Some(suppressed) = FULL.admit() {
            tracing::warn!(suppressed, "refused a connection: max_connections is reached, and none is idle");
        }
        let plain = self.shared.live.snapshot().tls.is_none();
        let Some(permit) = self.refusals.clone().try_acquire_owned().ok().filter(|_| plain) else { return };
        let problem =
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("The gateway has too many connections."));
        let answer = Problem { retry: Some(1000), ..problem }.last_words();
        spawn_local(timeout(REFUSAL_LIMIT, async move {
            let _permit = permit;
            stream.write_all(&answer).await?;
            stream.shutdown().await?;
            // Closing with the request unread would reset the connection, and could take the answer with it.
            copy(&mut stream, &mut sink()).await
        }));
    }
}
