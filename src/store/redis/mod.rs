//! Counters in Redis: one server, a Sentinel group or a Cluster.
//!
//! The [`Fleet`] is what all threads know of the servers, and the [`Monitor`] keeps it true. Each worker has its own
//! [`Calls`], with a link to each server that batches its requests.

mod calls;
mod census;
mod commands;
mod connection;
mod discovery;
mod fleet;
mod link;
mod monitor;
mod redirect;
pub(super) mod script;
mod url;

pub(super) use calls::{Calls, Failure};
pub use commands::Commands;
pub use connection::NoTrustedRoots;
pub(super) use fleet::Fleet;
pub(super) use monitor::Monitor;
pub use url::{InvalidRedisUrl, RedisUrl};
