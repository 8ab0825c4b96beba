//! Penstock, a gateway that limits request rates. `docs/architecture.md` is the map of this code.
//!
//! This library exists for the `penstock` binary, its tests and its benchmarks. It promises no Rust API.

mod accounts;
mod admin;
mod body;
mod books;
mod cli;
mod config;
mod counters;
mod doors;
mod fleet;
mod models;
mod net;
mod offline;
mod pipeline;
mod policy;
mod server;
mod telemetry;
mod upstream;
mod usage;

#[cfg(test)]
#[allow(dead_code, reason = "the black-box tests use the rest")]
#[path = "../tests/it/harness"]
mod test_servers {
    pub mod postgres_server;
    pub mod redis_server;
}

pub use cli::run;

/// What the property tests and the benchmarks reach into. All else is private, so that the compiler finds dead code.
#[doc(hidden)]
pub mod internals {
    pub use crate::accounts::{Directory, Purpose};
    pub use crate::body::{BodyError, JsonReader, Limits, receive};
    pub use crate::books::Books;
    pub use crate::config::{Api, Diagnostics, Loaded, Rate, Sources, load};
    pub use crate::counters::limiter::{Ending, Limiter, OfflineLimiter, ResponseStatus, Verdict};
    pub use crate::counters::{
        CounterUpdate, HOLD_LIFETIME, HoldId, Keepers, MemoryStore, Operation, Scope, Store, StoreSettings,
    };
    pub use crate::fleet::{CANDIDATES, Fleet, KeyTally, Summary};
    pub use crate::models::{AnswerEnd, AnswerReader, CallClass, Expected, provider};
    pub use crate::policy::Charges;
    pub use crate::policy::pricing::Tokens;
    pub use crate::policy::request::path::Readings;
    pub use crate::policy::request::{AddressSet, Facts, Identity};
    pub use crate::policy::rules::{Assessment, Denial, PathPattern, RuleSet, TextSet};
    pub use crate::server::{run as serve, runtime};
    pub use crate::telemetry::{Decision, Metrics, RuleDecision, Series};
}
