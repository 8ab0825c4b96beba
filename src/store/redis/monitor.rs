//! Watches the servers from the main thread, so that no request has to try one that is down.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Cmd, InfoDict, Value, cmd, from_redis_value};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::census::Census;
use super::connection::{Connections, Fault};
use super::discovery::Discovery;
use super::fleet::{Fleet, Node, Route};
use super::redirect::Redirect;
use super::url::Deployment;

/// Between rounds: the longest while all is well, and doubling up from the shortest while it is not.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause is short again only after this long without trouble, so a flapping server is not hammered.
const CALM: Duration = Duration::from_secs(10);

/// A write from a script, as counting needs. A replica, a full server and a wrong ACL all answer a `PING`.
const PROBE: &str = "return redis.call('SETEX', KEYS[1], 2, 1)";

pub struct Monitor {
    fleet: Arc<Fleet>,
    discovery: Discovery,
    census: Census,
    connections: Connections,
    warned_of_eviction: Cell<bool>,
    next_policy_check: Instant,
}

impl Monitor {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self {
            discovery: Discovery::new(&fleet.url.deployment),
            census: Census::new(fleet.clone()),
            connections: Connections::default(),
            warned_of_eviction: Cell::new(false),
            next_policy_check: Instant::now(),
            fleet,
        }
    }

    /// Follows a first [`Self::round`], and never ends.
    pub async fn watch(&mut self) {
        let (mut backoff, mut last_trouble) = (SHORTEST_PAUSE, Instant::now());
        loop {
            if self.fleet.is_up() {
                sleep(SHORTEST_PAUSE).await;
                let _calm = timeout(LONGEST_PAUSE - SHORTEST_PAUSE, self.fleet.trouble.notified()).await;
            }
            if !self.fleet.is_up() {
                if std::mem::replace(&mut last_trouble, Instant::now()).elapsed() > CALM {
                    backoff = SHORTEST_PAUSE;
                }
                // The jitter keeps many gateways from returning in step.
                sleep(backoff.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
                backoff = LONGEST_PAUSE.min(backoff * 2);
            }
            self.round().await;
        }
    }

    /// Finds the masters, tries a write on each, and counts the gateways.
    pub async fn round(&mut self) {
        self.discovery.refresh(&self.fleet).await;
        let routes = self.fleet.routes.load_full();
        let mut masters: Vec<&Arc<Node>> = routes.iter().map(|route| &route.node).collect();
        masters.sort_by_key(|node| Arc::as_ptr(node));
        masters.dedup_by_key(|node| Arc::as_ptr(node));

        join_all(masters.iter().map(async |node| match self.probe(node, &routes).await {
            Ok(()) => self.fleet.mark_up(node),
            Err(fault) => self.fleet.mark_down(node, fault),
        }))
        .await;
        self.fleet.report_recovery();
        self.census.take().await;

        if self.fleet.is_up() && !self.warned_of_eviction.get() && Instant::now() >= self.next_policy_check {
            self.next_policy_check = Instant::now() + CALM;
            join_all(masters.iter().map(|node| self.check_eviction_policy(node))).await;
        }
    }

    pub async fn leave(&self) {
        self.census.leave().await;
    }

    async fn probe(&self, node: &Arc<Node>, routes: &[Route]) -> Result<(), Fault> {
        let is_on_node = |key: &String| {
            Route::find(routes, self.fleet.slot_of_key(key)).is_some_and(|route| Arc::ptr_eq(&route.node, node))
        };
        // The first 109,758 numbers hash to every slot between them.
        let key = (0..109_758).map(|tag| format!("{}probe:{{{tag}}}", self.fleet.prefix)).find(is_on_node);
        let (mut probe, clustered) = (cmd("EVAL"), matches!(self.fleet.url.deployment, Deployment::Cluster { .. }));
        if clustered {
            probe.arg(PROBE).arg(1).arg(key);
        } else {
            // A key of another slot makes a Cluster that was taken for a single server give itself away.
            probe.arg(PROBE).arg(2).arg(key).arg(format!("{}probe", self.fleet.prefix));
        }
        let reply = self.query(node, probe).await?;
        if !clustered && matches!(&reply, Value::ServerError(error) if ["CROSSSLOT", "MOVED"].contains(&error.code())) {
            return Err(Fault::Unexpected("this server is part of a Cluster; name it with redis+cluster://"));
        }
        // A server that redirects is at work; the next round has the new routes.
        if Redirect::parse(&reply, &node.address).is_none() {
            reply.extract_error()?;
        }
        Ok(())
    }

    /// Says nothing if the ACL withholds `INFO`.
    async fn check_eviction_policy(&self, node: &Node) {
        let memory = self.query(node, cmd("INFO").arg("memory").take()).await.ok();
        let memory = memory.and_then(|reply| from_redis_value::<InfoDict>(reply).ok());
        if let Some(policy) = memory.and_then(|memory| memory.get::<String>("maxmemory_policy"))
            && policy != "noeviction"
            && !self.warned_of_eviction.replace(true)
        {
            warn!(
                server = %node.address,
                policy,
                "Redis's eviction policy can drop counters when memory runs short; set maxmemory-policy to noeviction"
            );
        }
    }

    async fn query(&self, node: &Node, command: Cmd) -> Result<Value, Fault> {
        self.connections.query(&self.fleet.connector, (&node.address, &self.fleet.url.login), command, false).await
    }
}
