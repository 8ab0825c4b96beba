//! Hands new connections to the workers, within `max_connections` and the file descriptors, and turns the rest away.

use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use http::StatusCode;
use prometheus::IntCounter;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::listener::next_connection;
use super::service::ServiceKind;
use super::worker::{Accepted, WorkerHandle};
use crate::config::Settings;
use crate::pipeline::{Gateway, Problem};
use crate::telemetry::{Decision, Throttle};

/// Refused connections that are kept open until their clients have had time to read.
const LINGERING_REFUSALS: usize = 32;
/// Looking for an idle connection means looking at all of them, so a search that finds none stands for this long.
const FULL_FOR: Duration = Duration::from_millis(20);
/// Making room closes one connection in this many, so that a full gateway need not search them for every new one.
const EVICTION_SHARE: usize = 256;
/// A connection that has been idle for less may well have a request on the wire, which closing it would lose.
const LEAST_IDLE: Duration = Duration::from_millis(100);

pub(super) struct Acceptor<'a> {
    gateway: &'a Gateway,
    workers: &'a [WorkerHandle],
    /// The most connections that the file descriptor limit allows.
    ceiling: usize,
    refusals: RefusedConnections,
    full_until: Instant,
    refused: IntCounter,
    evicted: IntCounter,
}

impl<'a> Acceptor<'a> {
    pub fn new(gateway: &'a Gateway, workers: &'a [WorkerHandle], ceiling: usize) -> Self {
        let counter = |name, help| gateway.metrics.add(IntCounter::new(name, help));
        Self {
            gateway,
            workers,
            ceiling,
            // Refused connections draw on the file descriptors that are kept for the admin listener and files, which are few if these are.
            refusals: RefusedConnections::new(LINGERING_REFUSALS.min(ceiling / 4)),
            full_until: Instant::now(),
            refused: counter("penstock_connections_refused_total", "New connections that there was no room for."),
            evicted: counter("penstock_connections_evicted_total", "Idle connections that were closed to make room."),
        }
    }

    pub async fn run(mut self, listeners: Vec<(ServiceKind, TcpListener)>, closing: impl Future<Output = ()>) {
        self.accept_until(&listeners, closing).await;
        // To their clients, the connections in the kernel's queues are accepted already.
        let queued: Vec<_> =
            listeners.into_iter().flat_map(|(service, listener)| self.close(service, listener)).collect();
        for connection in queued {
            self.assign(connection).await;
        }
    }

    async fn accept_until(&mut self, listeners: &[(ServiceKind, TcpListener)], closing: impl Future<Output = ()>) {
        let mut closing = pin!(closing);
        let mut arrivals = stream::select_all(listeners.iter().map(|(service, listener)| {
            Box::pin(
                stream::repeat(*service).then(move |service| async move { (service, next_connection(listener).await) }),
            )
        }));
        loop {
            tokio::select! {
                biased;
                () = &mut closing => break,
                Some((service, (stream, peer))) = arrivals.next() => {
                    if let Ok(stream) = stream.into_std() {
                        self.assign(Accepted { stream, peer: peer.ip(), service }).await;
                    }
                }
                _ = self.refusals.serve() => {}
            }
        }
    }

    /// Closes the listener, and gives the connections that were waiting in its queue.
    fn close(&self, service: ServiceKind, listener: TcpListener) -> Vec<Accepted> {
        let Ok(listener) = listener.into_std() else { return Vec::new() };
        let queued = std::iter::from_fn(|| listener.accept().ok()).take(self.ceiling);
        let accepted = |(stream, peer): (_, SocketAddr)| Accepted { stream, peer: peer.ip(), service };
        queued.map(accepted).filter(|connection| connection.stream.set_nonblocking(true).is_ok()).collect()
    }

    async fn assign(&mut self, connection: Accepted) {
        let fd = match self.vacancy() {
            None if Instant::now() >= self.full_until => self.make_room().await,
            found => found,
        };
        match fd.zip(self.workers.iter().min_by_key(|worker| worker.connections())) {
            Some((fd, worker)) => worker.serve(connection, fd),
            None => self.refuse(connection),
        }
    }

    fn open_connections(&self) -> usize {
        self.workers.iter().map(WorkerHandle::connections).sum()
    }

    fn limit(&self) -> usize {
        self.gateway.live.snapshot().settings.max_connections.min(self.ceiling)
    }

    fn vacancy(&self) -> Option<OwnedSemaphorePermit> {
        (self.open_connections() < self.limit()).then(|| self.gateway.fds.clone().try_acquire_owned().ok())?
    }

    /// Closes the connections that have been idle for longest, whichever workers have them.
    async fn make_room(&mut self) -> Option<OwnedSemaphorePermit> {
        // A second try is for when the chosen ones get a request just before they would be closed.
        for _ in 0..2 {
            let open = self.open_connections();
            // A reload may have lowered the limit to below what is open.
            let batch = 1 + open / EVICTION_SHARE + open.saturating_sub(self.limit());
            let mut idle_since = join_all(self.workers.iter().map(|worker| worker.longest_idle(batch))).await.concat();
            idle_since.sort_unstable();
            if let Some(fd) = self.vacancy() {
                return Some(fd);
            }
            let Some(&cutoff) = idle_since.iter().take(batch).next_back() else { break };
            if cutoff.elapsed() < LEAST_IDLE {
                sleep_until(cutoff + LEAST_IDLE).await;
            }
            let evicted = join_all(self.workers.iter().map(|worker| worker.evict(cutoff))).await;
            self.evicted.inc_by(evicted.iter().sum::<usize>() as u64);
            if let Some(fd) = self.vacancy() {
                return Some(fd);
            }
        }
        self.full_until = Instant::now() + FULL_FOR;
        None
    }

    fn refuse(&mut self, connection: Accepted) {
        static FULL: Throttle = Throttle::new();
        if let Some(suppressed) = FULL.admit() {
            tracing::warn!(suppressed, "refused a connection: max_connections is reached, and none is idle");
        }
        self.refused.inc();
        self.gateway.metrics.count(Decision::Unavailable);
        // A TLS handshake is too much work to spend on a refusal.
        if connection.service.tls(&self.gateway.live.snapshot()).is_none() {
            self.refusals.add(connection.stream);
        }
    }
}

/// Stands in for "unlimited".
const PLENTY: u64 = 1 << 24;

pub(super) struct FdBudget {
    /// For clients and upstreams together. The rest is kept for the admin listener, Redis, files and the runtimes.
    pub sockets: usize,
    /// For clients alone, so that some are always left to reach an upstream with.
    pub clients: usize,
}

impl FdBudget {
    /// Raises the soft limit as far as the hard one.
    pub fn claim(settings: &Settings) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        // If this is refused, the budget is made from the limit as it stands.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(PLENTY).min(PLENTY) as usize;
        let sockets = limit - (128 + 16 * settings.workers).min(limit / 2);
        let clients = sockets * 2 / 3;
        if clients < settings.max_connections {
            tracing::info!("max_connections is lowered to {clients}, to fit the limit of {limit} file descriptors");
        }
        Self { sockets, clients }
    }
}

/// A close with the request unread resets the connection, which could take the answer with it. So a refused connection
/// stays open for this long, or until newer ones need its file descriptor.
const LINGER: Duration = Duration::from_secs(1);
const DISCARDED_BYTES: u64 = 256 << 10;

struct RefusedConnections {
    answer: Bytes,
    /// The oldest first.
    lingering: VecDeque<RefusedConnection>,
    capacity: usize,
}

impl RefusedConnections {
    /// Keeps up to `capacity` connections open.
    pub fn new(capacity: usize) -> Self {
        let problem =
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("The gateway has too many connections."));
        let answer = Problem { retry: Some(1000), ..problem }.to_http1().into();
        Self { answer, lingering: VecDeque::new(), capacity }
    }

    pub fn add(&mut self, stream: std::net::TcpStream) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        let (unsent, closes) = (Some(self.answer.clone()), Instant::now() + LINGER);
        self.lingering.push_back(RefusedConnection { stream, unsent, closes });
        if self.lingering.len() > self.capacity {
            self.lingering.pop_front();
        }
    }

    /// Answers each connection when its request begins, and closes it when its time is up.
    pub async fn serve(&mut self) -> ! {
        loop {
            let Some(closes) = self.lingering.front().map(|oldest| oldest.closes) else { pending().await };
            let answering = poll_fn(|cx| {
                self.lingering.iter_mut().for_each(|connection| connection.answer_if_asked(cx));
                Poll::<()>::Pending
            });
            let _time_is_up = timeout_at(closes, answering).await;
            self.lingering.pop_front();
        }
    }
}

struct RefusedConnection {
    stream: TcpStream,
    unsent: Option<Bytes>,
    closes: Instant,
}

impl RefusedConnection {
    /// HTTP libraries take an answer that comes before their request for a broken connection.
    fn answer_if_asked(&mut self, cx: &mut Context<'_>) {
        if self.unsent.is_some() && self.stream.poll_read_ready(cx).is_ready() {
            self.answer();
        }
    }

    /// The answer fits the buffer of any new socket, and the stream does not block.
    fn answer(&mut self) {
        let (Some(answer), socket) = (self.unsent.take(), SockRef::from(&self.stream)) else { return };
        let _client_left = (&*socket).write_all(&answer).and_then(|()| socket.shutdown(Shutdown::Write));
    }
}

impl Drop for RefusedConnection {
    fn drop(&mut self) {
        self.answer();
        // Fails as soon as nothing more has arrived.
        let _ = io::copy(&mut (&*SockRef::from(&self.stream)).take(DISCARDED_BYTES), &mut io::sink());
    }
}
