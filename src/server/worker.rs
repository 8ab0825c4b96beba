//! A thread that serves connections, and the main thread's handle on it.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{io, thread};

use foldhash::HashMap;
use prometheus::IntGauge;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep};

use super::{connection, runtime};
use crate::gateway::{Gateway, Shared};
use crate::proxy::{Closure, Pace, Socket};

const SWEEP_EVERY: Duration = Duration::from_millis(250);
const SWEEP_WHILE_DRAINING: Duration = Duration::from_millis(20);
/// Making room closes one connection in this many, so that a full gateway need not search them for every new one.
const EVICTION_SHARE: usize = 256;

enum Order {
    Serve(std::net::TcpStream, SocketAddr, Seat),
    MakeRoom(oneshot::Sender<bool>),
}

pub(super) struct Worker {
    /// Bounded by `max_connections`. Closing it tells the worker to drain.
    orders: mpsc::UnboundedSender<Order>,
    connections: Arc<AtomicUsize>,
    gauge: IntGauge,
    finished: oneshot::Receiver<()>,
}

impl Worker {
    pub async fn start(index: usize, shared: Arc<Shared>) -> io::Result<Self> {
        let (orders, inbox) = mpsc::unbounded_channel();
        let ((started, start), (finish, finished)) = (oneshot::channel(), oneshot::channel());
        let gauge = shared.metrics.connections.clone();
        thread::Builder::new().name(format!("worker-{index}")).spawn(move || match runtime() {
            Ok(runtime) => runtime.block_on(async {
                let _ = started.send(Ok(()));
                Floor::new(shared).work(inbox).await;
                let _ = finish.send(());
            }),
            Err(error) => _ = started.send(Err(error)),
        })?;
        start.await.map_err(io::Error::other)??;
        Ok(Self { orders, connections: Arc::default(), gauge, finished })
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::Relaxed)
    }

    pub fn serve(&self, stream: TcpStream, peer: SocketAddr, descriptor: OwnedSemaphorePermit) {
        self.connections.fetch_add(1, Ordering::Relaxed);
        self.gauge.inc();
        let seat = Seat { connections: self.connections.clone(), gauge: self.gauge.clone(), _descriptor: descriptor };
        if let Ok(stream) = stream.into_std() {
            let _ = self.orders.send(Order::Serve(stream, peer, seat));
        }
    }

    /// Closes idle connections. Tells whether there were any.
    pub async fn make_room(&self) -> bool {
        let (reply, made_room) = oneshot::channel();
        self.orders.send(Order::MakeRoom(reply)).is_ok() && made_room.await.unwrap_or(false)
    }

    /// Ends when its connections have, and at the latest just after closing time.
    pub async fn drain(self) {
        drop(self.orders);
        let _ = self.finished.await;
    }
}

/// A connection's place in the counts.
struct Seat {
    connections: Arc<AtomicUsize>,
    gauge: IntGauge,
    _descriptor: OwnedSemaphorePermit,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.connections.fetch_sub(1, Ordering::Relaxed);
        self.gauge.dec();
    }
}

/// The worker as its own thread sees it.
struct Floor {
    gateway: Rc<Gateway>,
    /// By order of arrival.
    sockets: RefCell<HashMap<u64, Rc<Socket>>>,
}

/// Takes a connection off the floor when its task ends.
struct Presence {
    floor: Rc<Floor>,
    number: u64,
    _seat: Seat,
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.floor.sockets.borrow_mut().remove(&self.number);
    }
}

impl Floor {
    fn new(shared: Arc<Shared>) -> Rc<Self> {
        Rc::new(Self { gateway: Gateway::new(shared), sockets: RefCell::default() })
    }

    async fn work(self: Rc<Self>, mut orders: mpsc::UnboundedReceiver<Order>) {
        let floor = self.clone();
        let sweeper = spawn_local(async move {
            loop {
                floor.sweep_after(SWEEP_EVERY).await;
            }
        });
        for number in 0.. {
            match orders.recv().await {
                Some(Order::Serve(stream, peer, seat)) => self.seat(stream, peer, number, seat),
                Some(Order::MakeRoom(reply)) => _ = reply.send(self.make_room().await),
                None => break,
            }
        }
        sweeper.abort();
        self.drain().await;
    }

    fn seat(self: &Rc<Self>, stream: std::net::TcpStream, peer: SocketAddr, number: u64, seat: Seat) {
        let Ok(socket) = TcpStream::from_std(stream).map(Socket::new) else { return };
        self.sockets.borrow_mut().insert(number, socket.clone());
        let presence = Presence { floor: self.clone(), number, _seat: seat };
        spawn_local(async move {
            connection::serve(&presence.floor.gateway, socket, peer.ip()).await;
            drop(presence);
        });
    }

    /// The one timer behind the limits of all connections.
    async fn sweep_after(&self, pause: Duration) {
        sleep(pause).await;
        let pace = self.gateway.pace.get();
        self.sockets.borrow().values().for_each(|socket| socket.activity.advance(pause, pace));
        self.gateway.pool.sweep();
        // A worker without traffic would otherwise keep an old snapshot in memory.
        self.gateway.snapshot();
    }

    async fn make_room(&self) -> bool {
        if self.gateway.shared.descriptors.available_permits() == 0 && self.gateway.pool.close_idle() {
            return true;
        }
        // A connection whose request has arrived must get to read it, or it would pass for idle.
        yield_now().await;
        let evicted = self.evict();
        // They close before the acceptor counts again.
        while evicted.iter().any(|number| self.sockets.borrow().contains_key(number)) {
            yield_now().await;
        }
        !evicted.is_empty()
    }

    fn evict(&self) -> Vec<u64> {
        let sockets = self.sockets.borrow();
        let rank = |(&number, socket): (_, &Rc<Socket>)| Some((Reverse(socket.activity.dispensability()?), number));
        let mut candidates: Vec<_> = sockets.iter().filter(|(_, socket)| !socket.is_stuck()).filter_map(rank).collect();
        candidates.sort_unstable();
        let evicted = candidates.into_iter().take(1 + sockets.len() / EVICTION_SHARE).map(|(_, number)| number);
        evicted.inspect(|number| sockets[number].activity.close(Closure::Now)).collect()
    }

    async fn drain(&self) {
        self.gateway.pace.set(Pace::Draining);
        let closing_time = self.gateway.shared.closing_time.borrow().unwrap_or_else(Instant::now);
        while !self.sockets.borrow().is_empty() && Instant::now() < closing_time {
            self.sweep_after(SWEEP_WHILE_DRAINING).await;
        }
        let connections = self.sockets.borrow().len();
        if connections > 0 {
            tracing::warn!(connections, "shutdown_timeout has passed, so connections are cut");
            self.sockets.borrow().values().for_each(|socket| socket.activity.close(Closure::Now));
            // Time for their requests to be logged, and to let go of what they hold.
            sleep(SWEEP_WHILE_DRAINING).await;
        }
        self.gateway.limiter.drain().await;
    }
}
