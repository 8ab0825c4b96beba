//! What one line of a log says about a request.

use std::borrow::Cow;
use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use serde_json::value::RawValue;

use super::error::SkipReason;
use crate::policy::algorithm::Millis;

/// Servers log targets that no URI may hold. Rules decode these again before they match.
const UNFIT_FOR_A_URI: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub struct LoggedRequest<'a> {
    /// When it arrived, as near as the log tells.
    pub time: Millis,
    /// The log's clock has no fractions of a second.
    pub whole_seconds: bool,
    pub ip: IpAddr,
    pub method: &'a [u8],
    pub target: Cow<'a, [u8]>,
    /// Whether the format logs the query, if there is one.
    pub has_query: bool,
    pub host: Option<Cow<'a, [u8]>>,
    pub user: Option<Cow<'a, [u8]>>,
    pub account: Option<Cow<'a, [u8]>>,
    /// The upstream's status, if the request got that far.
    pub status: Option<u16>,
    /// Present in Penstock's own log, whose secrets are fingerprints.
    pub gateway: Option<GatewayAction>,
    /// What `log.fields` has added to it.
    pub fields: Option<&'a RawValue>,
}

/// What Penstock did with the request at the time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GatewayAction {
    Judged,
    /// Answered 401, for lack of a key that a rule or the accounts ask for.
    Unauthorized,
    /// Turned it down as faulty, as it would under any rules.
    Invalid,
}

impl<'a> LoggedRequest<'a> {
    /// A request of which only what every format logs is known.
    pub fn new(time: Millis, ip: IpAddr, method: &'a [u8], target: Cow<'a, [u8]>) -> Result<Self, SkipReason> {
        let in_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
        if matches!(method, b"" | b"-") || !method.iter().all(in_token) {
            return Err(SkipReason::Request);
        }
        Ok(Self {
            time,
            whole_seconds: false,
            ip,
            method,
            target,
            has_query: true,
            host: None,
            user: None,
            account: None,
            status: None,
            gateway: None,
            fields: None,
        })
    }

    /// The host, if the target or the log names one.
    pub fn host(&self) -> Option<&[u8]> {
        self.split_target().0.or(self.host.as_deref())
    }

    /// The target from its path on, as a URI may hold it. `*` and the target of a `CONNECT` read as `/`.
    pub fn path_and_query(&self) -> Cow<'_, str> {
        match self.split_target().1 {
            target @ [b'/', ..] => percent_encode(target, UNFIT_FOR_A_URI).into(),
            _ => "/".into(),
        }
    }

    fn split_target(&self) -> (Option<&[u8]>, &[u8]) {
        let target = &*self.target;
        let Some(rest) = target.strip_prefix(b"http://").or_else(|| target.strip_prefix(b"https://")) else {
            return (None, target);
        };
        let (authority, path) = rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
        (Some(authority), path)
    }
}

/// The path of what `LoggedRequest::path_and_query` returns.
pub fn path_of(target: &str) -> &str {
    &target[..memchr::memchr2(b'?', b'#', target.as_bytes()).unwrap_or(target.len())]
}

/// What Caddy and Traefik log in place of a secret.
const REDACTED: &[u8] = b"REDACTED";

/// The request headers of the line that was read last.
///
/// Keeps only the wanted headers. Usually there are none, and reading them would be most of the work.
#[derive(Default)]
pub struct Headers {
    wanted: Vec<HeaderName>,
    pub values: HeaderMap,
    /// Headers that the request had, but whose values the log hides.
    pub redacted: Vec<HeaderName>,
    /// The format logs every header, so the request had none but these.
    pub is_complete: bool,
}

impl Headers {
    pub fn keeping(wanted: Vec<HeaderName>) -> Self {
        Self { wanted, ..Self::default() }
    }

    pub fn are_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    pub fn clear(&mut self) {
        if self.are_wanted() {
            self.values.clear();
            self.redacted.clear();
            self.is_complete = false;
        }
    }

    pub fn add(&mut self, name: impl AsRef<[u8]>, value: &[u8]) {
        let is_named = |wanted: &&HeaderName| wanted.as_str().as_bytes().eq_ignore_ascii_case(name.as_ref());
        let Some(name) = self.wanted.iter().find(is_named) else { return };
        if value == REDACTED {
            self.redacted.push(name.clone());
        } else if let Ok(value) = HeaderValue::from_bytes(value) {
            // It fails only for a line with tens of thousands of headers.
            _ = self.values.try_append(name, value);
        }
    }

    /// For a header that the log names without its value.
    pub fn add_redacted(&mut self, name: &[u8]) {
        self.add(name, REDACTED);
    }
}
