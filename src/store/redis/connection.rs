//! One connection to one server, driven by the task that uses it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{future, io};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisError, Value};
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::url::{Address, Login};
use crate::tls;

/// Long enough for the runtime to look at its sockets once more.
const LAST_LOOK: Duration = Duration::from_millis(5);
/// A slow resolver says nothing about Redis.
const LOOKUP_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("no trusted root certificate for Redis; name a CA file in store.ca")]
pub struct NoTrustedRoots;

/// Why a server could not be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("no answer within {0:?}")]
    Silent(Duration),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Redis(#[from] RedisError),
    #[error("{0}")]
    Unexpected(&'static str),
}

pub(super) struct Connector {
    tls: Option<TlsConnector>,
    pub timeout: Duration,
}

impl Connector {
    pub fn new(tls: bool, ca: Option<&[CertificateDer<'static>]>, timeout: Duration) -> Result<Self, NoTrustedRoots> {
        match tls.then(|| tls::roots(ca)) {
            Some(roots) if roots.is_empty() => Err(NoTrustedRoots),
            roots => Ok(Self { tls: roots.map(|roots| tls::trusting(roots).into()), timeout }),
        }
    }

    /// Each round trip gets the whole timeout, so a distant server is not taken for a silent one.
    pub async fn connect(&self, address: &Address, login: &Login) -> Result<Connection, Fault> {
        let (host, port) = match address {
            Address::Unix(path) => {
                return self.log_in(within(self.timeout, UnixStream::connect(path)).await??, login).await;
            }
            Address::Tcp(host, port) => (host.as_str(), *port),
        };
        let mut stream = Err(Fault::Unexpected("the name has no address"));
        for address in within(LOOKUP_LIMIT.max(self.timeout), lookup_host((host, port))).await?? {
            stream = within(self.timeout, TcpStream::connect(address)).await.and_then(|connected| Ok(connected?));
            if stream.is_ok() {
                break;
            }
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return self.log_in(stream, login).await };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.log_in(within(2 * self.timeout, tls.connect(name, stream)).await??, login).await
    }

    async fn log_in(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &Login,
    ) -> Result<Connection, Fault> {
        let mut info = RedisConnectionInfo::default().set_db(login.database.into()).set_skip_set_lib_name();
        if let Some(username) = &login.username {
            info = info.set_username(username);
        }
        if let Some(password) = &login.password {
            info = info.set_password(password);
        }
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (handle, driver) =
            within(self.timeout, MultiplexedConnection::new_with_config(&info, stream, config)).await??;
        Ok(Connection { handle, driver: Some(driver.boxed_local()), timeout: self.timeout })
    }
}

/// Drop it after any [`Fault`]: a late reply would be taken for the next call's.
pub(super) struct Connection {
    handle: MultiplexedConnection,
    /// Moves bytes between `handle` and the socket; gone once the socket is closed.
    driver: Option<LocalBoxFuture<'static, ()>>,
    timeout: Duration,
}

impl Connection {
    /// Whether the server has left it open while it idled. A call on a closed one would have to count as lost.
    pub fn is_open(&mut self) -> bool {
        drive(&mut self.driver, &mut Context::from_waker(std::task::Waker::noop()));
        self.driver.is_some()
    }

    /// One round trip. An error that the server answers with is a value, since it concerns one command.
    pub async fn send(&mut self, pipeline: &mut Pipeline) -> Result<Vec<Value>, Fault> {
        let count = pipeline.ignore_errors().len();
        let mut replies = pin!(self.handle.send_packed_commands(pipeline, 0, count));
        let exchange = future::poll_fn(|cx| {
            if let Poll::Ready(replies) = replies.as_mut().poll(cx) {
                return Poll::Ready(replies);
            }
            drive(&mut self.driver, cx);
            replies.as_mut().poll(cx)
        });
        Ok(within(self.timeout, exchange).await??)
    }
}

fn drive(driver: &mut Option<LocalBoxFuture<'static, ()>>, cx: &mut Context<'_>) {
    if driver.as_mut().is_some_and(|driver| driver.poll_unpin(cx).is_ready()) {
        *driver = None;
    }
}

/// A timeout that measures the other side. It starts once `step` has done what it can, and a gateway that was too busy
/// to look reads what has arrived before it gives up.
async fn within<T>(limit: Duration, step: impl Future<Output = T>) -> Result<T, Fault> {
    let mut step: Pin<&mut _> = pin!(step);
    if let Poll::Ready(done) = future::poll_fn(|cx| Poll::Ready(step.as_mut().poll(cx))).await {
        return Ok(done);
    }
    match timeout(limit, &mut step).await {
        Ok(done) => Ok(done),
        Err(_) => timeout(LAST_LOOK, step).await.map_err(|_| Fault::Silent(limit)),
    }
}

/// A kept connection to each server, for commands that are too few to batch.
#[derive(Default)]
pub(super) struct Connections(RefCell<HashMap<Address, Connection>>);

impl Connections {
    /// `asking` is for a slot that a Cluster is moving to this server.
    pub async fn query(
        &self,
        connector: &Connector,
        (address, login): (&Address, &Login),
        command: Cmd,
        asking: bool,
    ) -> Result<Value, Fault> {
        let kept = {
            let mut all = self.0.borrow_mut();
            all.retain(|_, connection| connection.is_open());
            all.remove(address)
        };
        let mut connection = match kept {
            Some(connection) => connection,
            None => connector.connect(address, login).await?,
        };
        let mut pipeline = Pipeline::new();
        if asking {
            pipeline.cmd("ASKING");
        }
        let reply = connection.send(pipeline.add_command(command)).await?.pop();
        self.0.borrow_mut().insert(address.clone(), connection);
        reply.ok_or(Fault::Unexpected("an empty reply"))
    }
}
