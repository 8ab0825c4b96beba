//! The one way to the other gateways. Any thread may use it; the work is done on the fleet's.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use redis::{Cmd, FromRedisValue, Value, cmd};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};

use crate::counters::{Store, Unavailable};
use crate::policy::algorithm::Millis;

/// One step, so that no key is ever left without a lifetime.
const PUBLISH: &str = "redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) return redis.call('PEXPIRE', KEYS[1], ARGV[3])";
/// Keeps replies short enough not to hold up Redis, however many gateways there are.
const GATEWAYS_PER_READ: usize = 8;
const MOST_WAITING: usize = 64;
/// The key that lists the gateways that run.
pub(super) const CENSUS: &str = "gateways";

/// Without Redis a gateway is a fleet of one: what it publishes goes nowhere, and there is nothing to gather.
#[derive(Clone)]
pub struct Link {
    /// Names this process among the gateways.
    gateway: Arc<str>,
    /// What every key starts with. None without Redis.
    prefix: Option<Arc<str>>,
    jobs: mpsc::Sender<Job>,
}

/// The end of a [`Link`] that has the connections.
pub(super) struct Courier {
    store: Store,
    jobs: mpsc::Receiver<Job>,
}

enum Job {
    Query { key: String, command: Cmd, reply: oneshot::Sender<Result<Value, Unavailable>> },
    Run(BoxFuture<'static, ()>),
}

impl Link {
    pub(super) fn new(store: &Store) -> (Self, Courier) {
        let (sender, jobs) = mpsc::channel(MOST_WAITING);
        let gateway = format!("{:016x}", fastrand::u64(..)).into();
        let prefix = store.redis_commands().map(|commands| commands.prefix().into());
        (Self { gateway, prefix, jobs: sender }, Courier { store: store.clone(), jobs })
    }

    pub fn gateway(&self) -> &str {
        &self.gateway
    }

    pub fn has_redis(&self) -> bool {
        self.prefix.is_some()
    }

    /// Replaces what this gateway says on `topic`, so a lost or repeated write does no harm. The whole topic lapses
    /// `lifetime` after any gateway last wrote to it.
    pub async fn publish(&self, topic: &str, message: &[u8], lifetime: Millis) -> Result<(), Unavailable> {
        if !self.has_redis() {
            return Ok(());
        }
        let key = self.key(topic);
        let command = cmd("EVAL").arg(PUBLISH).arg(1).arg(&key).arg(self.gateway()).arg(message).arg(lifetime).take();
        self.query(&key, command).await
    }

    /// Hands over what each of the other gateways says on `topic`.
    pub async fn gather(&self, topic: &str, mut take: impl FnMut(&[u8])) -> Result<(), Unavailable> {
        let (key, mut gateways) = (self.key(topic), self.publishers(topic).await?);
        gateways.retain(|gateway| gateway != self.gateway.as_bytes());
        for some in gateways.chunks(GATEWAYS_PER_READ) {
            let messages: Vec<Option<Vec<u8>>> = self.query(&key, cmd("HMGET").arg(&key).arg(some).take()).await?;
            messages.iter().flatten().for_each(|message| take(message));
        }
        Ok(())
    }

    /// Whether Redis has lost what this gateway published on `topic`, as when it restarts empty.
    pub async fn has_lost(&self, topic: &str) -> Result<bool, Unavailable> {
        Ok(self.has_redis() && self.publishers(topic).await?.iter().all(|gateway| gateway != self.gateway.as_bytes()))
    }

    async fn publishers(&self, topic: &str) -> Result<Vec<Vec<u8>>, Unavailable> {
        let key = self.key(topic);
        if self.has_redis() { self.query(&key, cmd("HKEYS").arg(&key).take()).await } else { Ok(Vec::new()) }
    }

    /// Replaces what this gateway has on `board`. Unlike what is published, it is read only while the gateway runs.
    pub(super) async fn post(
        &self,
        board: &str,
        message: &impl Serialize,
        lifetime: Duration,
    ) -> Result<(), Unavailable> {
        if !self.has_redis() {
            return Ok(());
        }
        let key = self.key_on(board, self.gateway());
        self.query(&key, cmd("SETEX").arg(&key).arg(lifetime.as_secs()).arg(json(message)).take()).await
    }

    /// What each of the other running gateways has on `board`, if anything.
    pub(super) async fn posts<T: DeserializeOwned>(&self, board: &str) -> Result<Vec<Option<T>>, Unavailable> {
        if !self.has_redis() {
            return Ok(Vec::new());
        }
        let census = self.key(CENSUS);
        let running: Vec<String> =
            self.query(&census, cmd("ZRANGEBYSCORE").arg(&census).arg("-inf").arg("+inf").take()).await?;
        let others = running.iter().filter(|&gateway| gateway != self.gateway());
        let mut posts = Vec::new();
        for keys in Vec::from_iter(others.map(|gateway| self.key_on(board, gateway))).chunks(GATEWAYS_PER_READ) {
            let messages: Vec<Option<Vec<u8>>> = self.query(&keys[0], cmd("MGET").arg(keys).take()).await?;
            posts.extend(messages.into_iter().map(|message| serde_json::from_slice(&message?).ok()));
        }
        Ok(posts)
    }

    fn key_on(&self, board: &str, gateway: &str) -> String {
        self.key(&format!("{{{board}}}:of:{gateway}"))
    }

    pub(super) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix.as_deref().unwrap_or_default())
    }

    /// For what belongs to all gateways together. Runs `command` at most once, on the server that has `key`.
    pub(super) async fn query<T: FromRedisValue>(&self, key: &str, command: Cmd) -> Result<T, Unavailable> {
        let (reply, replied) = oneshot::channel();
        self.jobs.send(Job::Query { key: key.to_owned(), command, reply }).await.map_err(|_| Unavailable)?;
        T::from_redis_value(replied.await.map_err(|_| Unavailable)??).map_err(|_| Unavailable)
    }

    /// Moves heavy work to the fleet's thread. `None` if that has ended.
    pub(super) async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Option<T> {
        let (mut result, finished) = oneshot::channel();
        let job = async move {
            tokio::select! {
                done = work => drop(result.send(done)),
                () = result.closed() => {}
            }
        };
        self.jobs.send(Job::Run(Box::pin(job))).await.ok()?;
        finished.await.ok()
    }
}

impl Courier {
    /// Sends one command at a time, so that one connection to each server is enough.
    pub async fn serve(mut self) {
        let commands = self.store.redis_commands();
        while let Some(job) = self.jobs.recv().await {
            match (job, &commands) {
                (Job::Query { key, command, reply }, Some(commands)) if !reply.is_closed() => {
                    let _ = reply.send(commands.query(&key, command).await);
                }
                (Job::Query { .. }, _) => {}
                (Job::Run(work), _) => drop(tokio::task::spawn_local(work)),
            }
        }
    }
}

pub(super) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
