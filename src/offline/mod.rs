//! The tools that need no running gateway.
//!
//! A [`Log`] yields blocks of lines, and `format` reads each line into a request, whichever server wrote it. `report`
//! counts those requests exactly, and `replay` judges them under rules. `explanation` does so for one made-up request,
//! and `rule_tests` for those that rule files describe.

mod error;
pub mod explanation;
mod format;
mod log;
mod logged_fields;
mod replay;
mod report;
mod request;
mod rule_tests;

pub use error::{LogError, Skipped};
pub use log::Log;
pub use replay::{Changed, Comparison, Replay, RequestTotals, RuleFigures, Scenario, replay};
pub use report::{Grouping, Report, ReportQuery, report};
pub use rule_tests::{run_tests, run_tests_while};
