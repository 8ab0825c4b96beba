//! Gateways count each other while Redis is up, to know their shares when it is not.

use std::time::Duration;

use redis::cmd;
use tokio::time::Instant;

use super::link::{CENSUS, Link};
use crate::counters::Store;

pub(super) const SCRIPT: &str = include_str!("census.lua");
pub(super) const INTERVAL: Duration = Duration::from_secs(1);
/// How long a gateway that was killed still counts.
const ENTRY_SECONDS: u64 = 10;
/// A restart of Redis empties the list, perhaps without this gateway noticing. So a lower count is believed only once
/// it has lasted long enough for all the others to register again.
const REFILL_TIME: Duration = Duration::from_secs(4);

pub(super) struct Census {
    link: Link,
    store: Store,
    key: String,
    /// What the store was last told, or 0.
    believed: u32,
    /// Since when every count has been lower than that.
    lower_since: Option<Instant>,
}

impl Census {
    pub fn new(link: Link, store: Store) -> Self {
        Self { key: link.key(CENSUS), link, store, believed: 0, lower_since: None }
    }

    pub async fn update(&mut self) {
        let register = cmd("EVAL").arg(SCRIPT).arg(1).arg(&self.key).arg(self.link.gateway()).arg(ENTRY_SECONDS).take();
        let Ok(count) = self.link.query::<i64>(&self.key, register).await else {
            self.lower_since = None;
            return;
        };
        let (count, now) = (count.clamp(1, u16::MAX.into()) as u32, Instant::now());
        if count >= self.believed || *self.lower_since.get_or_insert(now) + REFILL_TIME <= now {
            (self.believed, self.lower_since) = (count, None);
            self.store.set_gateways(count);
        }
    }

    pub async fn leave(&self) {
        // Failing that, the entry lapses.
        let _ = self.link.query::<()>(&self.key, cmd("ZREM").arg(&self.key).arg(self.link.gateway()).take()).await;
    }
}
