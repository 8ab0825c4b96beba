//! Gateways count each other while Redis is up, to know their shares when it is not.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redis::{Value, cmd};

use super::{Commands, Fleet};

/// How long a gateway that was killed still counts.
const PRESENCE_SECONDS: u64 = 10;
/// After an outage the list may be empty. It is believed to have shrunk only once all had time to sign it again.
const ROLL_CALL: Duration = Duration::from_secs(5);

pub(super) struct Census {
    fleet: Arc<Fleet>,
    commands: Commands,
    key: String,
    name: u64,
    /// From when a lower count is believed; unknown during an outage.
    complete_at: Option<Instant>,
    ever_counted: bool,
}

impl Census {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        let (commands, key) = (Commands::new(fleet.clone()), format!("{}gateways", fleet.prefix));
        Self { fleet, commands, key, name: fastrand::u64(..), complete_at: None, ever_counted: false }
    }

    pub async fn take(&mut self) {
        let mut sign = cmd("EVAL");
        sign.arg(include_str!("census.lua")).arg(1).arg(&self.key).arg(self.name).arg(PRESENCE_SECONDS);
        let Ok(Value::Int(count)) = self.commands.query(&self.key, sign).await else {
            self.complete_at = None;
            return;
        };
        let (count, now) = (count.clamp(1, u16::MAX.into()) as u32, Instant::now());
        let complete = *self.complete_at.get_or_insert(now + ROLL_CALL) <= now;
        if !std::mem::replace(&mut self.ever_counted, true) || complete {
            self.fleet.gateways.store(count, Relaxed);
        } else {
            self.fleet.gateways.fetch_max(count, Relaxed);
        }
    }

    pub async fn leave(&self) {
        // Failing that, the entry lapses.
        let _ = self.commands.query(&self.key, cmd("ZREM").arg(&self.key).arg(self.name).take()).await;
    }
}
