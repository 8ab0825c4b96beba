//! Past traffic: reading access logs, counting them exactly, and replaying them under rules.

mod common_format;
mod log;
mod own_format;
mod record;
mod replay;
mod report;
mod skipped;

pub use log::{Log, LogError};
pub use replay::{Replay, RuleFigures, replay};
pub use report::{Question, Report, report};
pub use skipped::Skipped;
