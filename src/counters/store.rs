//! The counters that all threads share, and their upkeep.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::bookkeeping::{Bookkeeping, Clerk, Keepers, LateUsage};
use super::clock::WallClock;
use super::memory::MemoryStore;
use super::outage::RedisStore;
use super::redis::{Commands, Dialer, Monitor, Network, NoTrustedRoots, ScriptClient, Servers};
use super::settings::StoreSettings;
use crate::books::{BooksError, GrantedRule};
use crate::policy::algorithm::Millis;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The most that start-up waits for Redis.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Store {
    pub(super) memory: Arc<MemoryStore>,
    pub(super) clock: WallClock,
    pub(super) redis: Option<Arc<RedisStore>>,
    pub(super) books: Arc<Bookkeeping>,
}

/// The store's health and running totals, for metrics and the dashboard.
#[derive(Clone, Debug, Default)]
pub struct StoreStats {
    pub up: bool,
    /// Without credentials.
    pub redis: Option<String>,
    pub last_error: Option<String>,
    pub gateways: u32,
    pub calls_ok: u64,
    pub calls_failed: u64,
    /// Requests that were decided, wholly or partly, without Redis.
    pub fallbacks: u64,
    /// Counters on which this gateway has a lease, or wants one.
    pub leases: u64,
    pub local_keys: u64,
    pub local_evictions: u64,
    pub is_database_down: bool,
    /// Counters with charges that are overdue for the books.
    pub unbooked: u64,
}

impl Store {
    /// Touches no network.
    pub fn open(settings: &StoreSettings, keepers: Keepers) -> Result<Self, NoTrustedRoots> {
        let network = settings.redis.as_ref().map(|url| Network::new(url, settings)).transpose()?;
        Ok(Self::with(settings, network.map(|network| Box::new(network) as _), WallClock::system(), keepers))
    }

    pub(crate) fn with(
        settings: &StoreSettings,
        dialer: Option<Box<dyn Dialer>>,
        clock: WallClock,
        keepers: Keepers,
    ) -> Self {
        let memory = Arc::new(MemoryStore::new(settings.max_keys));
        let redis = settings.redis.as_ref().zip(dialer).map(|(url, dialer)| {
            RedisStore::new(Servers::new(url, settings, dialer, clock.clone()), memory.clone(), settings)
        });
        let redis = redis.map(Arc::new);
        let books = Bookkeeping::new(memory.clone(), redis.clone(), clock.clone(), keepers, settings.max_keys);
        Self { memory, clock, redis, books: books.into() }
    }

    /// Starts the store's upkeep on this thread, and waits a little for first contact with Redis.
    pub async fn start(&self) -> Result<(), BooksError> {
        let (memory, clock) = (self.memory.clone(), self.clock.clone());
        tokio::task::spawn_local(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                memory.sweep(clock.now());
            }
        });
        if let Some(redis) = self.redis.clone() {
            tokio::task::spawn_local(redis.clone().keep_leases(Clerk::new(self.books.clone())));
            Self::watch(redis).await;
        }
        if self.books.is_kept() {
            let clerk = Clerk::new(self.books.clone());
            clerk.open_books().await?;
            tokio::task::spawn_local(async move { clerk.keep_books().await });
        }
        Ok(())
    }

    /// Books or saves all that was charged, and else says what is lost. Call it once no more requests are served.
    pub async fn stop(&self) -> Result<(), String> {
        let clerk = Clerk::new(self.books.clone());
        if let Some(redis) = &self.redis {
            redis.return_leases(&clerk).await;
        }
        clerk.close_books().await
    }

    /// Names whom to tell of amounts that no receipt had. Call it once, before the start.
    pub fn report_late_usage_to(&self, read: impl Fn(LateUsage) + Send + Sync + 'static) {
        let _ = self.books.late_usage.set(Box::new(read));
    }

    async fn watch(redis: Arc<RedisStore>) {
        let (contacted, first_contact) = tokio::sync::oneshot::channel::<()>();
        tokio::task::spawn_local(async move {
            let (mut monitor, client) = (Monitor::new(redis.servers.clone()), ScriptClient::new(redis.servers.clone()));
            monitor.round().await;
            drop(contacted);
            futures_util::future::join(monitor.watch(), redis.keep_writing_back(&client)).await;
        });
        let _ = tokio::time::timeout(LONGEST_WAIT, first_contact).await;
    }

    /// Among how many each limit is divided while Redis is down.
    pub fn set_gateways(&self, count: u32) {
        if let Some(redis) = &self.redis {
            redis.gateways.store(count.max(1), Relaxed);
        }
    }

    /// None on the memory store. Each has connections of its own, so keep it.
    pub fn redis_commands(&self) -> Option<Commands> {
        self.redis.as_ref().map(|redis| Commands::new(redis.servers.clone()))
    }

    /// Those of the whole fleet, within a second.
    pub fn granted_rules(&self) -> Vec<GrantedRule> {
        self.books.granted.all()
    }

    pub fn now(&self) -> Millis {
        self.clock.now()
    }

    pub fn stats(&self) -> StoreStats {
        let local = StoreStats {
            up: true,
            gateways: 1,
            local_keys: self.memory.keys(),
            local_evictions: self.memory.evictions(),
            is_database_down: self.books.is_database_down(),
            unbooked: self.books.unbooked(),
            ..StoreStats::default()
        };
        let Some(RedisStore { servers, fallbacks, gateways, leases, .. }) = self.redis.as_deref() else { return local };
        StoreStats {
            up: servers.is_up(),
            redis: Some(servers.url.to_string()),
            last_error: servers.log.last_error(),
            gateways: gateways.load(Relaxed),
            calls_ok: servers.calls_ok.load(Relaxed),
            calls_failed: servers.calls_failed.load(Relaxed),
            fallbacks: fallbacks.load(Relaxed),
            leases: leases.len() as u64,
            ..local
        }
    }
}

#[cfg(test)]
impl Store {
    pub(crate) fn memory(&self) -> &MemoryStore {
        &self.memory
    }

    pub(crate) fn fallbacks(&self) -> u64 {
        self.redis.as_ref().map_or(0, |redis| redis.fallbacks.load(Relaxed))
    }
}
