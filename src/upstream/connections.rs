//! The connections that one worker, or one client, has to one server.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::Response;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::attempt::{AttemptError, ResponseDeadline};
use super::endpoint::Connected;
use super::http1::{Http1Connection, IdleHttp1};
use super::http2::{self, Http2Connection};
use super::server::Server;
use super::{Download, FdPermit, RequestHead, Upload, UpstreamError};
use crate::config::{Protocol, ServerUrl};

/// A shared connection takes no new request after this long. Its successor looks the server's name up again.
const LIFETIME: Duration = Duration::from_secs(30);
/// Idle HTTP/1.1 connections.
const MOST_IDLE_SHARED: usize = 1024;
const MOST_IDLE_PRIVATE: usize = 8;

pub(super) enum Connection {
    Http1(Rc<Http1Connection>),
    Http2(Rc<Http2Connection>),
}

impl Connection {
    pub fn is_http2(&self) -> bool {
        matches!(self, Self::Http2(_))
    }

    /// The head must have its `Host`.
    pub async fn send(
        self,
        head: &RequestHead<'_>,
        body: Upload,
        server: &ServerUrl,
        deadline: &ResponseDeadline,
    ) -> Result<Response<Download>, AttemptError> {
        Ok(match self {
            Self::Http1(connection) => {
                connection.send(head, body, deadline).await.map_err(AttemptError::Failed)?.map(Download::over_http1)
            }
            Self::Http2(connection) => {
                let response = Box::pin(connection.send(http2::request(head, body, server), deadline)).await?;
                response.map(|body| Download::over_http2(body, connection))
            }
        })
    }
}

pub(super) struct Connections {
    pub server: Weak<Server>,
    /// They serve one client, and do not age, since a new one would have to be signed in again.
    private: bool,
    idle_http1: Rc<IdleHttp1>,
    http2: RefCell<Vec<Rc<Http2Connection>>>,
    opening: Mutex<()>,
    declined_http2: Cell<bool>,
}

impl Connections {
    pub fn new(server: &Arc<Server>, private: bool) -> Rc<Self> {
        let most = if private { MOST_IDLE_PRIVATE } else { MOST_IDLE_SHARED };
        Rc::new(Self {
            server: Arc::downgrade(server),
            private,
            idle_http1: Rc::new(IdleHttp1 { connections: RefCell::default(), most }),
            http2: RefCell::default(),
            opening: Mutex::default(),
            declined_http2: Cell::new(false),
        })
    }

    pub fn reuse(&self, protocol: Protocol, now: Instant) -> Option<Connection> {
        match protocol {
            Protocol::Http1 => self.http1(now),
            Protocol::Http2 => self.http2(now),
            Protocol::Auto => self.http2(now).or_else(|| self.http1(now)),
        }
    }

    /// Whether a request could share an HTTP/2 connection that is open, or is being opened.
    pub fn can_multiplex(&self) -> bool {
        self.opening.try_lock().is_err() || self.http2(Instant::now()).is_some()
    }

    /// Also tells whether the connection is new. Requests that arrive together wait for one HTTP/2 connection, instead
    /// of opening one each.
    pub async fn connect(
        &self,
        server: &Server,
        protocol: Protocol,
        fd: impl FnOnce() -> Result<FdPermit, UpstreamError>,
    ) -> Result<(Connection, bool), UpstreamError> {
        let may_be_shared = match protocol {
            Protocol::Auto => server.endpoint.url.tls && !self.declined_http2.get(),
            Protocol::Http1 => false,
            Protocol::Http2 => true,
        };
        let turn = if may_be_shared { Some(self.opening.lock().await) } else { None };
        if may_be_shared && let Some(connection) = self.http2(Instant::now()) {
            return Ok((connection, false));
        }
        let _turn = turn.filter(|_| !self.declined_http2.get());

        let fd = Some(fd()?);
        let connected = server.endpoint.connect(protocol).await.map_err(UpstreamError::of_connecting)?;
        if protocol == Protocol::Auto {
            self.declined_http2.set(matches!(connected, Connected::Http1(_)));
        }
        let opened = match connected {
            Connected::Http1(transport) => {
                Ok(Connection::Http1(Http1Connection::new(transport, fd, Rc::downgrade(&self.idle_http1))))
            }
            Connected::Http2(transport) => {
                let previous = self.http2.borrow().last().cloned();
                Http2Connection::open(transport, fd, previous.as_deref()).await.map(|connection| {
                    self.http2.borrow_mut().retain(|old| old.is_open());
                    self.http2.borrow_mut().push(connection.clone());
                    Connection::Http2(connection)
                })
            }
        };
        Ok((opened.map_err(|error| UpstreamError::Unreachable(error.into()))?, true))
    }

    /// Lets go of the connections that are closed or old.
    pub fn sweep(&self, now: Instant) {
        self.idle_http1.connections.borrow_mut().retain(|it| self.is_young(it.opened, now) && it.is_silent());
        self.http2.borrow_mut().retain(|it| self.is_young(it.opened, now) && it.is_open());
    }

    /// Tells whether there was an idle connection to close.
    pub fn close_one_idle(&self) -> bool {
        self.idle_http1.connections.borrow_mut().pop().is_some()
    }

    /// The one used last, which the server is least likely to be closing.
    fn http1(&self, now: Instant) -> Option<Connection> {
        let mut idle = self.idle_http1.connections.borrow_mut();
        std::iter::from_fn(|| idle.pop())
            .find(|it| self.is_young(it.opened, now) && it.is_silent())
            .map(Connection::Http1)
    }

    fn http2(&self, now: Instant) -> Option<Connection> {
        let usable = |it: &&Rc<Http2Connection>| self.is_young(it.opened, now) && it.is_open() && it.has_room();
        self.http2.borrow().iter().find(usable).cloned().map(Connection::Http2)
    }

    fn is_young(&self, opened: Instant, now: Instant) -> bool {
        self.private || now < opened + LIFETIME
    }
}
