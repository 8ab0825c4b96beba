//! What all threads know of the servers: which has which keys, and which are up.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::{info, warn};

use super::connection::{Connector, NoTrustedRoots};
use super::url::{Address, Deployment, RedisUrl};
use crate::store::{ClientId, StoreSettings};

const SLOTS: u16 = 16_384;

/// A Cluster hash slot. Other deployments have only slot 0.
pub type Slot = u16;

pub(super) struct Node {
    pub address: Address,
    /// Any thread sets it; only the monitor, after a write has succeeded, clears it.
    down: AtomicBool,
    /// How often it has gone down. A connection from before the last time may be dead without knowing it.
    outages: AtomicU64,
}

impl Node {
    pub fn is_up(&self) -> bool {
        !self.down.load(Relaxed)
    }

    pub fn outages(&self) -> u64 {
        self.outages.load(Relaxed)
    }
}

/// The master of a run of slots, which ends where the next route begins.
pub(super) struct Route {
    pub first: Slot,
    pub node: Arc<Node>,
}

impl Route {
    /// `routes` are in order of slots.
    pub fn find(routes: &[Self], slot: Slot) -> Option<&Self> {
        routes[..routes.partition_point(|route| route.first <= slot)].last()
    }
}

pub struct Fleet {
    pub url: RedisUrl,
    /// What every key starts with, format version included.
    pub prefix: String,
    /// How many gateways were last seen alive.
    pub gateways: AtomicU32,
    pub calls_ok: AtomicU64,
    pub calls_failed: AtomicU64,
    pub(super) connector: Connector,
    /// In order of slots. Empty until a Sentinel or a Cluster has answered.
    pub(super) routes: ArcSwap<Vec<Route>>,
    /// Tells the monitor that something is amiss.
    pub(super) trouble: Notify,
    /// Tells that a server is in use again.
    pub recovery: Notify,
    nodes: Mutex<HashMap<Address, Weak<Node>>>,
    outage: Mutex<Outage>,
}

#[derive(Default)]
struct Outage {
    ongoing: bool,
    stuck_slots: HashSet<Slot>,
    last_error: Option<String>,
}

impl Fleet {
    pub fn new(url: &RedisUrl, settings: &StoreSettings) -> Result<Self, NoTrustedRoots> {
        Ok(Self {
            url: url.clone(),
            prefix: format!("{}:v1:", settings.prefix),
            gateways: settings.gateways.into(),
            calls_ok: 0.into(),
            calls_failed: 0.into(),
            connector: Connector::new(url.tls, settings.ca.as_deref(), settings.timeout)?,
            routes: ArcSwap::default(),
            trouble: Notify::new(),
            recovery: Notify::new(),
            nodes: Mutex::default(),
            outage: Mutex::default(),
        })
    }

    pub fn slot(&self, client: ClientId) -> Slot {
        self.slot_of_tag(|| client.hex())
    }

    /// Redis hashes what is between the first braces, if anything, and otherwise the whole key.
    pub(super) fn slot_of_key(&self, key: &str) -> Slot {
        let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
        self.slot_of_tag(|| tag.filter(|tag| !tag.is_empty()).unwrap_or(key))
    }

    fn slot_of_tag<T: AsRef<[u8]>>(&self, tag: impl FnOnce() -> T) -> Slot {
        match self.url.deployment {
            Deployment::Cluster { .. } => crc16::State::<crc16::XMODEM>::calculate(tag().as_ref()) % SLOTS,
            _ => 0,
        }
    }

    /// The server that has `slot`, if it is up.
    pub(super) fn master(&self, slot: Slot) -> Option<Arc<Node>> {
        let routes = self.routes.load();
        let route = Route::find(&routes, slot)?;
        route.node.is_up().then(|| route.node.clone())
    }

    pub fn can_reach(&self, client: ClientId) -> bool {
        self.master(self.slot(client)).is_some()
    }

    /// The one [`Node`] for an address, for as long as anything uses it.
    pub(super) fn node(&self, address: Address) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        nodes.retain(|_, node| node.strong_count() > 0);
        nodes.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let node = Arc::new(Node { address: address.clone(), down: false.into(), outages: 0.into() });
            nodes.insert(address, Arc::downgrade(&node));
            node
        })
    }

    /// Whether every slot can be counted in.
    pub fn is_up(&self) -> bool {
        let routes = self.routes.load();
        !routes.is_empty() && routes.iter().all(|route| route.node.is_up())
    }

    pub fn is_partly_up(&self) -> bool {
        self.routes.load().iter().any(|route| route.node.is_up())
    }

    pub fn last_error(&self) -> Option<String> {
        self.outage.lock().last_error.clone()
    }

    /// From now on, no request waits for `node`.
    pub(super) fn mark_down(&self, node: &Node, cause: impl std::fmt::Display) {
        if !node.down.swap(true, Relaxed) {
            node.outages.fetch_add(1, Relaxed);
            self.trouble.notify_one();
        }
        self.report(format!("{}: {cause}", node.address));
    }

    pub(super) fn mark_up(&self, node: &Node) {
        if node.down.swap(false, Relaxed) {
            self.recovery.notify_one();
        }
    }

    /// Logs the start of an outage, once.
    pub(super) fn report(&self, cause: String) {
        let mut outage = self.outage.lock();
        if !self.is_up() && !std::mem::replace(&mut outage.ongoing, true) {
            warn!(cause, "Redis is unavailable; on_failure applies until it is back");
        }
        outage.last_error = Some(cause);
    }

    /// Logs a slot whose move does not end, once.
    pub(super) fn report_stuck(&self, slot: Slot) {
        let cause = format!("slot {slot} has been moving for too long; `redis-cli --cluster fix` finishes the move");
        let mut outage = self.outage.lock();
        if outage.stuck_slots.insert(slot) {
            warn!(cause, "on_failure applies to some requests");
        }
        outage.last_error = Some(cause);
    }

    /// Logs the end of an outage, once.
    pub(super) fn report_recovery(&self) {
        if self.is_up() && std::mem::take(&mut self.outage.lock().ongoing) {
            info!("Redis is in use again");
            self.recovery.notify_one();
        }
    }
}
