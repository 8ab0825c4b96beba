//! Log lines for the operator, on standard error.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::config::LogFormat;

/// Call once, before anything is logged.
pub fn init_diagnostics(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let lines = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        // Reporting a closed standard error on standard error would panic.
        .log_internal_errors(false);
    match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => lines.json().flatten_event(true).init(),
    }
}

/// Keeps a line that clients can cause from flooding the log. Each such line has a `static` one of its own.
pub struct Throttle(Mutex<Silence>);

struct Silence {
    since: Option<Instant>,
    suppressed: u64,
}

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(10);

    pub const fn new() -> Self {
        Self(Mutex::new(Silence { since: None, suppressed: 0 }))
    }

    /// If the line may be written now, how often it was suppressed since it last was.
    pub fn admit(&self) -> Option<u64> {
        self.admit_at(Instant::now())
    }

    fn admit_at(&self, now: Instant) -> Option<u64> {
        let mut silence = self.0.lock();
        if silence.since.is_some_and(|since| now.duration_since(since) < Self::INTERVAL) {
            silence.suppressed += 1;
            return None;
        }
        silence.since = Some(now);
        Some(std::mem::take(&mut silence.suppressed))
    }
}

impl Default for Throttle {
    fn default() -> Self {
        Self::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_throttled_line_passes_once_per_interval_and_tells_how_many_did_not() {
        let (throttle, start) = (Throttle::new(), Instant::now());
        let admitted = [0, 1, 9, 10, 11].map(|seconds| throttle.admit_at(start + Duration::from_secs(seconds)));
        assert_eq!(admitted, [Some(0), None, None, Some(2), None]);
    }
}
