//! How numbers, lengths of time, sizes, addresses, URLs and field names are written.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use http::uri::Authority;
use http::{HeaderName, Uri};
use ipnet::IpNet;

use super::ConfigError;
use super::diagnostics::{closest, quoted};
use crate::policy::algorithm::{DAY, HOUR, Millis, WEEK};
use crate::policy::request::{Field, InvalidField};

pub const LONGEST_TIME: Millis = 366 * DAY;

/// The names of each unit start with its singular, its plural and its symbol.
pub const TIME_UNITS: [(&[&str], Millis); 6] = [
    (&["millisecond", "milliseconds", "ms", "msec"], 1),
    (&["second", "seconds", "s", "sec", "secs"], 1_000),
    (&["minute", "minutes", "m", "min", "mins"], 60_000),
    (&["hour", "hours", "h", "hr", "hrs"], HOUR),
    (&["day", "days", "d"], DAY),
    (&["week", "weeks", "w", "wk"], WEEK),
];

/// The request's fields that take no name after a dot, each with what a schema says of its patterns.
pub const WHOLE_FIELDS: [(&str, &str); 11] = [
    ("ip", "An address or a CIDR range."),
    ("host", "api.example.com, or \"*.example.com\"."),
    ("method", "GET also covers HEAD."),
    ("path", "/login, \"/users/{id}/keys\" or /api/*."),
    ("user", "Exact text, in which * is any run of characters."),
    ("account", "The account of the request's API key."),
    ("model", "The language model that the request asks for."),
    ("domain", "Makes the rule one for descriptors, not HTTP requests."),
    ("descriptor_keys", "All of a descriptor's keys in order, as in a,b."),
    ("cert.subject", "The subject of the client's certificate."),
    ("cert.san", "An alternative name in the client's certificate."),
];
pub const FIELD_PREFIXES: [&str; 8] = ["header", "query", "cookie", "claim", "param", "account", "body", "descriptor"];

/// Digits, which underscores may group. Too many of them saturate, so that a range check can name the limit.
pub fn whole_number(text: &str) -> Option<u64> {
    let mut digits = text.chars().filter(|&character| character != '_').map(|character| character.to_digit(10));
    let number = digits.try_fold(0u64, |number, digit| Some(number.saturating_mul(10).saturating_add(digit?.into())));
    number.filter(|_| text.starts_with(|first: char| first.is_ascii_digit()))
}

/// `2.5` as 25 over 10.
pub fn fraction(text: &str) -> Option<(u64, u64)> {
    let (whole, decimals) = text.split_once('.').unwrap_or((text, ""));
    Some((whole_number(&format!("{whole}{decimals}"))?, 10u64.checked_pow(decimals.len().try_into().ok()?)?))
}

/// In lower case and without spaces, which mean nothing in a limit or a length of time.
pub fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<String>().to_lowercase()
}

#[derive(Debug, PartialEq, Eq)]
pub enum InvalidTime<'a> {
    Unit(&'a str),
    Form,
}

/// Reads squeezed text such as `10m`, `1h30m`, `1.5s` or `hour`.
pub fn length_of_time(text: &str) -> Result<Millis, InvalidTime<'_>> {
    let mut total: Millis = 0;
    let mut rest = text;
    loop {
        let (count, tail) = rest.split_at(rest.find(char::is_alphabetic).ok_or(InvalidTime::Form)?);
        let (unit, tail) = tail.split_at(tail.find(|it: char| !it.is_alphabetic()).unwrap_or(tail.len()));
        let (_, length) = TIME_UNITS.iter().find(|(names, _)| names.contains(&unit)).ok_or(InvalidTime::Unit(unit))?;
        let (count, scale) = if count.is_empty() { (1, 1) } else { fraction(count).ok_or(InvalidTime::Form)? };
        let scaled = u128::from(count) * u128::from(*length);
        if !scaled.is_multiple_of(scale.into()) {
            return Err(InvalidTime::Form);
        }
        total = total.saturating_add((scaled / u128::from(scale)).try_into().unwrap_or(Millis::MAX));
        rest = tail;
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

pub fn duration(text: &str) -> Result<Millis, ConfigError> {
    let flaw = |fix: String| ConfigError::new(format!("invalid length of time {}", quoted(text)), fix);
    match (length_of_time(&squeezed(text)), whole_number(text)) {
        (Ok(length @ ..=LONGEST_TIME), _) | (_, Some(length @ 0)) => Ok(length),
        (Ok(_), _) => Err(flaw("the longest is 366 days".to_owned())),
        (_, Some(number)) => Err(flaw(format!("add a unit, as in \"{number}s\" or \"{number}ms\""))),
        _ => Err(flaw("write whole milliseconds or more, as in 250ms, 5s, 10m, 1h30m or 7d".to_owned())),
    }
}

/// A number of bytes, such as `32MiB`, `500 kB` or `1024`. As in nginx, `k`, `m` and `g` count in 1,024s.
pub fn size(text: &str) -> Option<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit: u64 = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        _ => return None,
    };
    let bytes = whole_number(number.trim())?.checked_mul(unit)?;
    usize::try_from(bytes).ok().filter(|_| (1..=1 << 40).contains(&bytes))
}

pub fn listen_address(text: &str) -> Result<SocketAddr, ConfigError> {
    text.parse().map_err(|_| {
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let fix = match (host, port.parse::<u16>()) {
            ("", Ok(port)) => format!("did you mean \"0.0.0.0:{port}\"?"),
            ("localhost", Ok(port)) => format!("did you mean \"127.0.0.1:{port}\"?"),
            _ => "write an IP address and a port, as in 0.0.0.0:8080 or \"[::]:8080\"".to_owned(),
        };
        ConfigError::new(format!("invalid address {}", quoted(text)), fix)
    })
}

pub fn network(text: &str) -> Result<IpNet, ConfigError> {
    // The standard library reads the address, as it refuses leading zeros, which some take for octal.
    let network = match text.split_once('/') {
        Some((address, prefix)) => {
            address.parse().ok().zip(prefix.parse().ok()).and_then(|(address, prefix)| IpNet::new(address, prefix).ok())
        }
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    };
    let fix = "write an address or a CIDR range, as in 192.0.2.7, 10.0.0.0/8 or 2001:db8::/32";
    network.ok_or_else(|| ConfigError::new(format!("invalid address {}", quoted(text)), fix))
}

pub fn header_name(text: &str) -> Result<HeaderName, ConfigError> {
    let fix = "a header's name has letters, digits and dashes, as in x-api-key";
    text.parse().map_err(|_| ConfigError::new(format!("invalid header name {}", quoted(text)), fix))
}

pub fn gateway_name(text: &str) -> Result<String, ConfigError> {
    let fits = (1..=100).contains(&text.trim().chars().count()) && !text.contains(char::is_control);
    let unfit = || ConfigError::new(format!("invalid name {}", quoted(text)), "write one line of up to 100 characters");
    fits.then(|| text.trim().to_owned()).ok_or_else(unfit)
}

/// The name of a rule or an upstream, which goes into Redis keys, headers and metric labels as it is.
pub fn name(text: &str) -> Result<&str, ConfigError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if (1..=64).contains(&text.len()) && text.bytes().all(is_allowed) {
        return Ok(text);
    }
    Err(ConfigError::new(
        format!("invalid name {}", quoted(text)),
        "use 1 to 64 of A-Z, a-z, 0-9, \"_\", \".\" and \"-\"",
    ))
}

pub fn field(text: &str) -> Result<Field, ConfigError> {
    let whole_fields = WHOLE_FIELDS.map(|(name, _)| name);
    text.parse().map_err(|error| {
        let (kind, name) = text.split_once('.').unwrap_or((text, "NAME"));
        let fix = match (error, closest(text, whole_fields), closest(kind, FIELD_PREFIXES)) {
            (InvalidField::Name, ..) => format!("a name follows the dot, without spaces, as in \"{kind}.plan\""),
            _ if text.contains('-') && !text.contains('.') => {
                format!("did you mean {}?", quoted(&format!("header.{text}")))
            }
            (_, Some(whole), _) => format!("did you mean {whole:?}?"),
            (_, _, Some(prefix)) => format!("did you mean {}?", quoted(&format!("{prefix}.{name}"))),
            _ => format!("expected {}, or {}.NAME", whole_fields.join(", "), FIELD_PREFIXES.join(".NAME, ")),
        };
        ConfigError::new(format!("unknown field {}", quoted(text)), fix)
    })
}

/// An `http` or `https` URL. Never quotes it, as it may hold a password.
pub fn web_url(text: &str) -> Result<(Uri, ServerUrl), ConfigError> {
    let flaw = |fix| ConfigError::new("invalid URL", fix);
    let malformed = || flaw("write http://HOST[:PORT] or https://HOST[:PORT]");
    let url: Uri = text.parse().map_err(|_| malformed())?;
    let (tls, authority) = match (url.scheme_str(), url.authority()) {
        (Some(scheme @ ("http" | "https")), Some(authority)) => (scheme == "https", authority.clone()),
        _ => return Err(malformed()),
    };
    if authority.as_str().contains('@') {
        return Err(flaw("a user and password can't be part of it"));
    }
    let usual_port = if tls { 443 } else { 80 };
    let port = if authority.host() == authority.as_str() { Some(usual_port) } else { authority.port_u16() };
    let host = authority.host().trim_matches(['[', ']']).to_owned();
    match port {
        Some(port @ 1..) if !host.is_empty() => Ok((url, ServerUrl { tls, authority, host, port })),
        _ => Err(malformed()),
    }
}

/// `http://host:port` or `https://host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServerUrl {
    pub tls: bool,
    /// As written: what `host_header: server` sends.
    pub authority: Authority,
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority)
    }
}

impl FromStr for ServerUrl {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match web_url(text)? {
            (url, server) if url.path() == "/" && url.query().is_none() => Ok(server),
            _ => Err(ConfigError::new(
                "a URL with a path",
                "requests keep their own path; give only http://HOST[:PORT], or write the server as {url: URL}",
            )),
        }
    }
}
