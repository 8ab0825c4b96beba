//! A line of Penstock's own access log.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;

use super::record::{Flaw, Format, Record, is_method};

/// The status that is logged when the client left before any answer.
const CLIENT_LEFT: u16 = 499;

#[derive(Deserialize)]
struct Line<'a> {
    time: Option<&'a str>,
    ip: Option<&'a str>,
    method: Option<&'a str>,
    #[serde(borrow)]
    path: Option<Text<'a>>,
    #[serde(borrow)]
    host: Option<Text<'a>>,
    #[serde(borrow)]
    user: Option<Text<'a>>,
    status: Option<u16>,
    decision: Option<&'a str>,
}

/// Borrows unless there are escapes, which a `Cow` inside an `Option` does not do by itself.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, [u8]>);

pub fn parse(line: &[u8]) -> Result<Record<'_>, Flaw> {
    let line: Line = serde_json::from_slice(line).map_err(|_| Flaw::Json)?;
    let time = line.time.and_then(|time| time.parse::<Timestamp>().ok()?.as_millisecond().try_into().ok());
    let forwarded = matches!(line.decision, None | Some("allowed" | "exempt"));
    Ok(Record {
        ip: line.ip.and_then(|ip| ip.parse().ok()).ok_or(Flaw::Address)?,
        time: time.ok_or(Flaw::Time)?,
        method: line.method.map(str::as_bytes).filter(|method| is_method(method)).ok_or(Flaw::Request)?,
        target: line.path.ok_or(Flaw::Request)?.0,
        host: present(line.host),
        user: present(line.user),
        status: line.status.filter(|status| forwarded && *status != CLIENT_LEFT),
        // A 401 comes from a rule, and other rules may decide otherwise.
        format: Format::Own { invalid: line.decision == Some("invalid") && line.status != Some(401) },
    })
}

fn present(text: Option<Text<'_>>) -> Option<Cow<'_, [u8]>> {
    text.map(|text| text.0).filter(|text| !text.is_empty())
}
