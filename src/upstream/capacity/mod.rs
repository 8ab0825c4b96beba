//! What an upstream can take, and who goes first when that is not enough.
//!
//! A request makes a [`Claim`] at its upstream's [`Gate`], and gets a [`Slot`] on one of the servers or is shed. The gate
//! has the lock, the clock and the metrics, and turns names into a claim's numbers. All that decides is in the `scheduler`
//! and below it, with no I/O:
//!
//! - `queue` says whose turn it is.
//! - `room` says whether the upstream, or a server, has room. Its bounds are `slots`, `pace` and `token_pace`.
//! - `estimator` finds the number of slots under `auto`.
//! - `seat` is a server, with the `quota` that it has been learnt to have.
//! - `division` splits each bound between gateways.

mod ceiling;
mod claim;
mod decay;
mod division;
mod estimator;
mod gate;
mod metrics;
mod pace;
mod queue;
mod quota;
mod room;
mod scheduler;
mod seat;
#[cfg(test)]
mod simulation;
mod slots;
mod token_pace;
mod window;

pub use self::claim::{Affinity, Claim, Outcome, QuotaReading, QuotaUnit, ServerSet, TokenCount};
pub use self::division::{Bid, Grant, Peers, Report};
pub use self::gate::{Entry, Gate, Slot, Waiting};
pub use self::queue::ClientKey;
