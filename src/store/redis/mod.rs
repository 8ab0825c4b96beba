//! Counters in Redis.

mod url;

pub use url::{InvalidRedisUrl, RedisUrl};
