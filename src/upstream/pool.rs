//! One worker's connections to the servers.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::Failure;
use super::endpoint::Connected;
use super::group::Server;
use super::http1::Link;
use super::http2::Channel;
use crate::config::Protocol;

/// A connection takes no new request after this long. Its successor looks the server's name up again.
const LIFETIME: Duration = Duration::from_secs(30);
/// Idle HTTP/1.1 connections to one server.
const IDLE_LIMIT: usize = 1024;

pub struct Pool {
    /// By the address of the shared `Server`, which the entry's `Weak` keeps from being reused.
    servers: RefCell<HashMap<*const Server, Rc<Connections>>>,
    descriptors: Arc<Semaphore>,
}

impl Pool {
    /// Each connection takes one of the `descriptors`.
    pub fn new(descriptors: Arc<Semaphore>) -> Self {
        Self { servers: RefCell::default(), descriptors }
    }

    /// Lets go of connections that are closed or old, and of servers that a reload has removed.
    pub fn sweep(&self) {
        let now = Instant::now();
        self.servers.borrow_mut().retain(|_, connections| {
            connections.idle.borrow_mut().retain_mut(|link| link.is_current(now) && link.is_open());
            connections.channels.borrow_mut().retain(|channel| channel.is_usable(now));
            connections.server.strong_count() > 0
        });
    }

    /// Frees the descriptors of idle connections. Tells whether there were any.
    pub fn close_idle(&self) -> bool {
        self.servers.borrow().values().map(|connections| connections.idle.take().len()).sum::<usize>() > 0
    }

    pub(super) fn connections_to(&self, server: &Arc<Server>) -> Rc<Connections> {
        let new = || Rc::new(Connections { server: Arc::downgrade(server), ..Connections::default() });
        self.servers.borrow_mut().entry(Arc::as_ptr(server)).or_insert_with(new).clone()
    }

    pub(super) async fn connect(&self, server: &Arc<Server>, protocol: Protocol) -> Result<Connection, Failure> {
        let connections = self.connections_to(server);
        let may_be_shared = match protocol {
            Protocol::Auto => server.endpoint.url.tls && !connections.declined_http2.get(),
            Protocol::Http1 => false,
            Protocol::Http2 => true,
        };
        // Requests that arrive together wait for one HTTP/2 connection, instead of opening one each.
        let turn = if may_be_shared { Some(connections.opening.lock().await) } else { None };
        if may_be_shared && let Some(channel) = connections.channel(Instant::now()) {
            return Ok(Connection::Http2(channel));
        }
        let _turn = turn.filter(|_| !connections.declined_http2.get());

        let tenure = self.tenure()?;
        let connected = server.endpoint.connect(protocol).await.map_err(Failure::Unreachable)?;
        if protocol == Protocol::Auto {
            connections.declined_http2.set(matches!(connected, Connected::Http1(_)));
        }
        let opened = match connected {
            Connected::Http1(transport) => Link::open(transport, tenure, &connections).await.map(Connection::Http1),
            Connected::Http2(transport) => Channel::open(transport, tenure).await.map(|channel| {
                connections.channels.borrow_mut().push(channel.clone());
                Connection::Http2(channel)
            }),
        };
        opened.map_err(|error| Failure::Unreachable(error.into()))
    }

    fn tenure(&self) -> Result<Tenure, Failure> {
        if self.descriptors.available_permits() == 0 {
            self.close_idle();
        }
        let descriptor = self.descriptors.clone().try_acquire_owned().map_err(|_| Failure::OutOfDescriptors)?;
        Ok(Tenure { ends: Instant::now() + LIFETIME, _descriptor: descriptor })
    }
}

pub(super) enum Connection {
    Http1(Box<Link>),
    Http2(Rc<Channel>),
}

/// One worker's connections to one server.
#[derive(Default)]
pub(super) struct Connections {
    server: Weak<Server>,
    #[expect(clippy::vec_box, reason = "a link moves in and out with every request, and is large")]
    idle: RefCell<Vec<Box<Link>>>,
    channels: RefCell<Vec<Rc<Channel>>>,
    opening: Mutex<()>,
    declined_http2: Cell<bool>,
}

impl Connections {
    pub fn reuse(&self, protocol: Protocol, now: Instant) -> Option<Connection> {
        let channel = if protocol == Protocol::Http1 { None } else { self.channel(now) };
        channel
            .map(Connection::Http2)
            .or_else(|| self.link(now).filter(|_| protocol != Protocol::Http2).map(Connection::Http1))
    }

    pub fn keep(&self, link: Box<Link>) {
        let mut idle = self.idle.borrow_mut();
        if idle.len() < IDLE_LIMIT {
            idle.push(link);
        }
    }

    /// The one used last, which the server is least likely to be closing.
    fn link(&self, now: Instant) -> Option<Box<Link>> {
        let mut idle = self.idle.borrow_mut();
        std::iter::from_fn(|| idle.pop()).find(|link| link.is_current(now))
    }

    fn channel(&self, now: Instant) -> Option<Rc<Channel>> {
        self.channels.borrow().iter().find(|channel| channel.is_usable(now) && channel.has_room()).cloned()
    }
}

/// A connection's claim on a file descriptor, and on new requests.
pub(super) struct Tenure {
    ends: Instant,
    _descriptor: OwnedSemaphorePermit,
}

impl Tenure {
    pub fn is_current(&self, now: Instant) -> bool {
        now < self.ends
    }
}
