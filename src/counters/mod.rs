//! Where counters live: this process's memory, or Redis with memory to fall back on.
//!
//! A [`Store`] is shared by all threads. Each thread that counts opens a [`Session`] on it, through its `limiter`. The
//! session takes each [`Operation`] to `memory`, or in an `attempt` to `redis`. `refusals` and `leases` spare Redis the
//! busiest counters. What Redis can't take is decided in `outage`. `bookkeeping` sees to it that quotas and credits are paid exactly once all the same.

mod attempt;
mod backlog;
mod bookkeeping;
mod clock;
mod credits;
mod leases;
pub mod limiter;
mod memory;
mod operation;
mod outage;
mod record_map;
mod redis;
mod refusals;
mod session;
mod settings;
mod stamp;
mod store;
#[cfg(test)]
mod tests;
mod written_limit;

pub use self::bookkeeping::{ChangeError, Keepers, LateUsage, Statement};
pub use self::clock::wall_clock;
pub use self::credits::{Balance, Grant, Granted, MOST_CREDITS, MOST_EXPIRIES};
pub use self::memory::{MemoryStore, Scope};
pub use self::operation::*;
pub use self::redis::{NotKept, RedisUrl, Unavailable};
#[cfg(test)]
pub use self::session::Session;
pub use self::settings::StoreSettings;
pub use self::store::{Store, StoreStats};
#[cfg(test)]
pub(crate) use self::{bookkeeping::Folio, clock::WallClock, redis::wire};
