//! Where counters live: this process's memory, or Redis.

mod charge;
mod client;
mod meter;
mod redis;
mod settings;

pub use charge::{Charge, Charges, Outcome, Outcomes, Refusal};
pub use client::{ClientId, InvalidClientId};
pub use meter::{Allowance, Meter, Terms};
pub use redis::{InvalidRedisUrl, RedisUrl};
pub use settings::{OnFailure, StoreSettings};
