//! How an upstream fares at one gateway, for the dashboard.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{Bounds, Concurrency, Throughput};

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Upstream")]
pub struct UpstreamReport {
    pub name: String,
    /// What is set, for all gateways together.
    pub capacity: Vec<String>,
    /// Null if no request ever waits for it.
    pub queue: Option<QueueReport>,
    pub servers: Vec<ServerReport>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Queue")]
pub struct QueueReport {
    /// How many requests this gateway may have in flight.
    pub limit: Option<u32>,
    pub priorities: BTreeMap<String, PriorityReport>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Priority")]
pub struct PriorityReport {
    pub in_flight: u32,
    pub waiting: usize,
    /// Since the gateway started.
    pub shed: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Server")]
pub struct ServerReport {
    pub name: String,
    pub is_backup: bool,
    pub capacity: Vec<String>,
    /// What connecting and health checks say.
    pub up: bool,
    /// Null without a queue.
    pub load: Option<ServerLoad>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ServerLoad {
    pub in_flight: u32,
    /// It has failed, and is used only if no other will do.
    pub is_resting: bool,
    /// Those with a known quota or a fault, the latest used first.
    pub models: Vec<ModelReport>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Model")]
pub struct ModelReport {
    pub name: Option<String>,
    pub is_resting: bool,
    /// The seconds for which the server has asked to be left alone.
    pub paused_for: u64,
    pub quotas: Vec<QuotaReport>,
}

/// The provider's own count, for all who use the key.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Quota")]
pub struct QuotaReport {
    pub unit: String,
    pub limit: u64,
    /// An estimate.
    pub remaining: u64,
}

pub(super) fn describe(Bounds { concurrency, limit, tokens }: Bounds) -> Vec<String> {
    let window = |window: Duration| humantime::format_duration(window);
    let rate = |unit, rate: Throughput| format!("{} {unit} in {}", rate.count, window(rate.window));
    let slots = concurrency.map(|slots| match slots {
        Concurrency::Auto => "auto".to_owned(),
        Concurrency::Fixed(slots) => format!("{slots} at once"),
    });
    [slots, limit.map(|it| rate("requests", it)), tokens.map(|it| rate("tokens", it))].into_iter().flatten().collect()
}
