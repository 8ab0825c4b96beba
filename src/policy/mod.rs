//! What the rules mean: a request's fields, the rules that read them, and the arithmetic of limits and costs.
//!
//! Nothing here does I/O, or imports from the rest of the crate. Only a token's expiry is read from a clock.

pub mod algorithm;
mod charge;
mod client;
pub mod pricing;
pub mod request;
pub mod rules;
mod tier;

pub use self::charge::*;
pub use self::client::{ClientId, InvalidClientId};
pub use self::tier::*;
