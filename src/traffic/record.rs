//! What one line of a log says about a request.

use std::borrow::Cow;
use std::net::IpAddr;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::common_format::{self, Clock};
use super::log::MAX_LINE;
use super::own_format;
use crate::algorithm::Millis;

/// Servers log targets that no URI may hold. Rules decode these again before they match.
const UNFIT_FOR_A_URI: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub struct Record<'a> {
    pub time: Millis,
    pub ip: IpAddr,
    pub method: &'a [u8],
    pub target: Cow<'a, [u8]>,
    pub host: Option<Cow<'a, [u8]>>,
    pub user: Option<Cow<'a, [u8]>>,
    /// The upstream's status, if the request got that far.
    pub status: Option<u16>,
    pub format: Format<'a>,
}

/// What only one of the formats tells.
pub enum Format<'a> {
    Own {
        /// The gateway turned the request down before it asked any counter.
        invalid: bool,
    },
    Common {
        /// What follows the status. It is read only for rules that need it.
        rest: &'a [u8],
    },
}

/// Why a line is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Flaw {
    #[error("no client IP address")]
    Address,
    #[error("no valid time")]
    Time,
    #[error("no HTTP request")]
    Request,
    #[error("not a line of Penstock's access log")]
    Json,
    #[error("longer than 1 MiB")]
    Length,
    #[error("lines that end in a carriage return alone")]
    LineEnding,
}

/// Tells the format line by line, so that logs may be mixed.
#[derive(Default)]
pub struct Parser(Clock);

impl Parser {
    pub fn parse<'a>(&mut self, line: &'a [u8]) -> Result<Record<'a>, Flaw> {
        match line.trim_ascii_start() {
            _ if line.len() > MAX_LINE => Err(Flaw::Length),
            line if memchr::memchr(b'\r', line.trim_ascii_end()).is_some() => Err(Flaw::LineEnding),
            line @ [b'{', ..] => own_format::parse(line),
            line => common_format::parse(line, &mut self.0),
        }
    }
}

impl Record<'_> {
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

/// The path of what `Record::path_and_query` returns.
pub fn path_of(target: &str) -> &str {
    &target[..memchr::memchr2(b'?', b'#', target.as_bytes()).unwrap_or(target.len())]
}

pub fn is_method(text: &[u8]) -> bool {
    let in_token = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    !text.is_empty() && text.iter().all(in_token)
}
