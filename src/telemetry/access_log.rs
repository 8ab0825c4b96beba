//! The access log: one line of JSON for each request.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::sink::{Destination, Sink, SinkOptions};
use super::terminal::write_json_line;
use super::{Decision, Metrics, Throttle};
use crate::policy::ClientId;

const PAUSE: Duration = Duration::from_millis(5);

pub struct AccessLog {
    path: PathBuf,
    sink: Sink,
}

impl AccessLog {
    /// Appends to the file at `path`; `-` is standard output.
    pub fn open(path: &Path, metrics: &Metrics) -> io::Result<Self> {
        let destination = if path == Path::new("-") { Destination::Stdout } else { Destination::File(path.into()) };
        let options = SinkOptions { destination, dropped: metrics.access_log_dropped.clone(), pause: PAUSE, on_error };
        Ok(Self { path: path.into(), sink: Sink::open(options)? })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Never waits for the file.
    pub fn write(&self, entry: &LogEntry<'_>) {
        let mut line = Vec::with_capacity(512);
        if write_json_line(&mut line, entry).is_ok() {
            self.sink.write(&line);
        }
    }

    /// Opens the path again before the next write, so that a rotated file is let go.
    pub fn reopen(&self) {
        self.sink.reopen();
    }

    /// Blocks until all lines are written, for at most `limit`.
    pub fn flush(&self, limit: Duration) {
        self.sink.flush(limit);
    }
}

fn on_error(destination: &Destination, error: &io::Error) {
    static FAILED: Throttle = Throttle::new();
    if let Some(suppressed) = FAILED.admit() {
        let path = if let Destination::File(path) = destination { path } else { Path::new("-") };
        tracing::error!(?path, %error, suppressed, "cannot write the access log");
    }
}

/// One line of the access log. This is a stored format: `replay`, `report` and users' own tools read it.
#[derive(Debug, Serialize)]
pub struct LogEntry<'a> {
    /// When the request arrived.
    #[serde(serialize_with = "rfc_3339")]
    pub time: SystemTime,
    /// This and the other fields that a client chooses are redacted already.
    pub ip: &'a str,
    pub user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<&'a str>,
    /// Marks a call about descriptors, whose `ip`, `method` and `path` are empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<&'a str>,
    pub method: &'a str,
    pub host: Option<&'a str>,
    /// As it was sent, without the query.
    pub path: &'a str,
    /// 499 if the client left before any answer.
    pub status: u16,
    #[serde(serialize_with = "decision")]
    pub decision: Decision,
    pub limited_by: &'a [RuleHit<'a>],
    pub shadowed_by: &'a [RuleHit<'a>],
    pub upstream: Option<&'a str>,
    /// Of a model API, or one that has a name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<&'a str>,
    /// The upstream or a shutdown cut the response short.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub broke_off: bool,
    /// Set if the request reached its upstream's queue.
    #[serde(flatten)]
    pub queued: Option<Queued>,
    #[serde(rename = "duration_ms", serialize_with = "milliseconds")]
    pub duration: Duration,
    /// Those of `log.fields`: null, a text, or a list of them.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub fields: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Queued {
    pub priority: &'static str,
    #[serde(rename = "wait_ms", serialize_with = "milliseconds")]
    pub waited: Duration,
}

/// A rule that refused a request, or would have.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct RuleHit<'a> {
    pub rule: &'a str,
    /// Absent when no counter was involved, as with a block.
    #[serde(serialize_with = "client_id")]
    pub id: Option<ClientId>,
    /// Whether the client is under the rule's ban.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub banned: bool,
    /// The wait that a shadow leaky bucket would have caused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ms: Option<u64>,
}

fn rfc_3339<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&format_args!("{:.3}", Timestamp::try_from(*time).unwrap_or_default()))
}

fn decision<S: Serializer>(decision: &Decision, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(decision.name())
}

fn milliseconds<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(duration.as_micros() as f64 / 1000.0)
}

fn client_id<S: Serializer>(id: &Option<ClientId>, out: S) -> Result<S::Ok, S::Error> {
    match id {
        Some(id) => out.collect_str(id),
        None => out.serialize_none(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::write_json_line;

    #[test]
    fn the_stored_format_is_pinned() {
        let entry = LogEntry {
            time: SystemTime::UNIX_EPOCH + Duration::from_micros(1_700_000_000_050_900),
            ip: "192.0.2.7",
            user: Some("a\n\u{1b}[2J\u{9b}é"),
            account: None,
            domain: None,
            method: "GET",
            host: Some("api.test"),
            path: "/a%20b",
            status: 429,
            decision: Decision::Limited,
            limited_by: &[RuleHit {
                rule: "per-ip",
                id: "000102030405060708090a0b0c0d0e0f".parse().ok(),
                ..RuleHit::default()
            }],
            shadowed_by: &[RuleHit { rule: "bots", ..RuleHit::default() }],
            upstream: None,
            server: None,
            broke_off: false,
            queued: None,
            duration: Duration::from_micros(1_250),
            fields: Map::new(),
        };
        let mut line = Vec::new();
        write_json_line(&mut line, &entry).unwrap();
        assert_eq!(
            String::from_utf8(line).unwrap(),
            concat!(
                r#"{"time":"2023-11-14T22:13:20.050Z","ip":"192.0.2.7","user":"a\n\u001b[2J\u009bé","method":"GET","#,
                r#""host":"api.test","path":"/a%20b","status":429,"decision":"limited","#,
                r#""limited_by":[{"rule":"per-ip","id":"000102030405060708090a0b0c0d0e0f"}],"#,
                r#""shadowed_by":[{"rule":"bots","id":null}],"upstream":null,"duration_ms":1.25}"#,
                "\n"
            )
        );
    }
}
