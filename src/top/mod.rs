//! Top talkers: the heaviest addresses, users and paths of all gateways, in fixed memory.
//!
//! Workers note keys in small batches and fold those into one tally for each chart. Every few seconds the tallies
//! become summaries, which are added to the current slice of each window and copied to Redis. An answer is the sum
//! of all gateways' slices.

mod batch;
mod chart;
mod encoding;
mod exchange;
mod history;
mod key;
mod sketch;
mod summary;
mod talkers;
mod tally;

pub use chart::{By, Chart, Span};
pub use summary::{CANDIDATES, Summary};
pub use talkers::{Ranking, Recorder, Talker, Top};
pub use tally::Tally;
