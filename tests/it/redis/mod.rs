//! Limits that hold whatever Redis does, and however it is deployed.

mod advice;
mod aftermath;
mod cluster;
mod connecting;
mod faults;
mod keeping_grants;
mod kept_connections;
mod leases;
mod outages;
mod partial;
mod relay;
mod replies;
mod scope;
pub mod sentinel;
mod sharding;
pub mod shards;
mod shares;
mod talkers;

use redis::{FromRedisValue, InfoDict};

use crate::harness::{Fleet, Gateway, RedisServer, count, eventually};

const STORE_UP: &str = "penstock_store_up";
const FALLBACKS: &str = "penstock_store_fallbacks_total";
const GATEWAYS: &str = "penstock:v1:gateways";

/// A window too short to be written back after an outage, and too long to end during a test.
const TEN_PER_USER: &str = "rules: [{name: per-user, key: user, limit: 10/30m, algorithm: sliding_window_log}]";

pub async fn store_is_up(gateways: &[Gateway], up: bool) {
    for gateway in gateways {
        gateway.metric_reaches(STORE_UP, f64::from(up)).await;
    }
}

async fn set_writable(gateway: &Gateway, writable: bool) {
    gateway.redis().run(&format!("CONFIG SET maxmemory {}", u8::from(!writable)));
    store_is_up(std::slice::from_ref(gateway), writable).await;
}

/// What Redis has, since the admin API never answers from memory.
async fn used(gateway: &Gateway, rule: &str, user: &str) -> serde_json::Value {
    gateway.admin.get(&format!("/api/usage?rule={rule}&key={user}")).await.json()["used"].take()
}

/// A new user gets ten requests in all, and Redis alone decides so.
async fn counts_exactly(fleet: &Fleet, user: &str) {
    let fallbacks = fleet.metric(FALLBACKS).await;
    let replies = fleet.at_once(30, |gateway| gateway.get("/").user(user).ip("192.0.2.200")).await;
    assert_eq!((count(&replies, 200), count(&replies, 429)), (10, 20));
    assert_eq!(fleet.metric(FALLBACKS).await, fallbacks);
}

/// Waits until each gateway has signed the list in Redis after all the others, and so knows how many there are.
pub async fn know_each_other(fleet: &Fleet, redis: &RedisServer) {
    let signatures = || {
        let list: Vec<(String, u64)> = redis.query(&format!("ZRANGE {GATEWAYS} 0 -1 WITHSCORES"));
        list.into_iter().map(|(_, until)| until)
    };
    eventually("all gateways have signed", async || signatures().len() == fleet.len()).await;
    let last = signatures().max();
    eventually("all have signed again", async || signatures().min() > last).await;
}

/// A field of the reply to a command such as `INFO`.
pub fn info<T: FromRedisValue>(server: &RedisServer, command: &str, field: &str) -> Option<T> {
    server.query::<InfoDict>(command).get(field)
}

/// Waits until `replica` has all that `master` has now.
async fn replicated(master: &RedisServer, replica: &RedisServer) {
    let offset: Option<u64> = info(master, "INFO replication", "master_repl_offset");
    eventually("the replica catches up", async || {
        info(replica, "INFO replication", "master_link_status") == Some("up".to_owned())
            && info(replica, "INFO replication", "slave_repl_offset") >= offset
    })
    .await;
}
