//! The names by which rules refer to parts of a request.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use http::HeaderName;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Field {
    Ip,
    Host,
    Method,
    Path,
    User,
    Header(HeaderName),
    Query(Box<str>),
    Cookie(Box<str>),
    Claim(Box<str>),
    /// A `{name}` in the rule's own path pattern.
    Param(Box<str>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum InvalidField {
    Unknown,
    /// Nothing follows the dot, or what follows can't name a header.
    Name,
}

impl Field {
    /// What precedes the dot, and what follows it.
    pub fn parts(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::Ip => ("ip", None),
            Self::Host => ("host", None),
            Self::Method => ("method", None),
            Self::Path => ("path", None),
            Self::User => ("user", None),
            Self::Header(name) => ("header", Some(name.as_str())),
            Self::Query(name) => ("query", Some(name)),
            Self::Cookie(name) => ("cookie", Some(name)),
            Self::Claim(name) => ("claim", Some(name)),
            Self::Param(name) => ("param", Some(name)),
        }
    }
}

impl FromStr for Field {
    type Err = InvalidField;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text.split_once('.').map_or((text, None), |(kind, name)| (kind, Some(name))) {
            ("ip", None) => Self::Ip,
            ("host", None) => Self::Host,
            ("method", None) => Self::Method,
            ("path", None) => Self::Path,
            ("user", None) => Self::User,
            ("header" | "query" | "cookie" | "claim" | "param", None | Some("")) => return Err(InvalidField::Name),
            ("header", Some(name)) => Self::Header(name.parse().map_err(|_| InvalidField::Name)?),
            ("query", Some(name)) => Self::Query(name.into()),
            ("cookie", Some(name)) => Self::Cookie(name.into()),
            ("claim", Some(name)) => Self::Claim(name.into()),
            ("param", Some(name)) => Self::Param(name.into()),
            _ => return Err(InvalidField::Unknown),
        })
    }
}

/// The canonical spelling, which client IDs are hashed over.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parts() {
            (kind, None) => f.write_str(kind),
            (kind, Some(name)) => write!(f, "{kind}.{name}"),
        }
    }
}

/// Lower case, with no port and no final dot.
pub fn canonical_host(authority: &str) -> Cow<'_, str> {
    let end = match authority.as_bytes() {
        [b'[', rest @ ..] => rest.iter().position(|&byte| byte == b']').map(|bracket| bracket + 2),
        bytes => bytes.iter().position(|&byte| byte == b':'),
    };
    let host = authority[..end.unwrap_or(authority.len())].trim_end_matches('.');
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) { host.to_ascii_lowercase().into() } else { host.into() }
}

/// The scheme capitalised as in `Bearer`, then one space. A value without a scheme stays as it is.
pub fn canonical_authorization(value: &[u8]) -> Cow<'_, [u8]> {
    let Some(gap) = value.iter().position(u8::is_ascii_whitespace) else { return value.into() };
    let (scheme, rest) = value.split_at(gap);
    let credentials = rest.trim_ascii_start();
    let capitalised = || {
        let letters = scheme.iter().enumerate();
        letters.map(|(at, letter)| if at == 0 { letter.to_ascii_uppercase() } else { letter.to_ascii_lowercase() })
    };
    if rest.strip_prefix(b" ") == Some(credentials) && capitalised().eq(scheme.iter().copied()) {
        return value.into();
    }
    capitalised().chain([b' ']).chain(credentials.iter().copied()).collect()
}
