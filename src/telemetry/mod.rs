//! What the gateway tells its operators.
//!
//! [`Metrics`] last as long as the process, and [`Series`] come and go with rules and upstreams. Each request becomes
//! one [`LogEntry`], which goes to the [`AccessLog`] and, if it is sampled, into a trace. Diagnostics are the gateway's
//! own lines on standard error. What can't be written is dropped, and counted. Only a diagnostic holds its thread up,
//! and that for a moment at most.

mod access_log;
mod decision;
mod diagnostics;
mod metrics;
mod per_worker;
mod series;
mod sink;
mod terminal;
mod traces;

pub use self::access_log::{AccessLog, LogEntry, Queued, RuleHit};
pub use self::decision::{Decision, RuleDecision};
pub use self::diagnostics::{Throttle, flush_diagnostics, init_diagnostics, write_stderr};
pub use self::metrics::Metrics;
pub use self::series::{Series, fixed};
pub use self::terminal::{printable, write_json_line};
pub use self::traces::{Exporter, Scheme, SpanContext, Traced};
