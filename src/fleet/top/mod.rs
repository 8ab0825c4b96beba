//! Who is behind the traffic, in bounded memory: top talkers, and what model calls have cost.
//!
//! Workers note keys in small batches and fold those into one tally for each chart. Every few seconds the tallies
//! become summaries, which are added to the current slice of each window and copied to Redis. An answer is the sum
//! of all gateways' slices. Spending stays with the gateway that saw it.

mod chart;
mod key;
mod recorder;
mod sketch;
mod spending;
mod summary;
mod talkers;
mod tally;

pub use self::chart::{By, Lookback, Selection};
pub use self::recorder::TopRecorder;
pub use self::spending::SpendingRow;
pub use self::summary::{CANDIDATES, Summary};
pub(super) use self::talkers::FLUSH_INTERVAL;
pub use self::talkers::{Ranking, Top};
pub use self::tally::KeyTally;
