//! The hops that a forwarding header lists.
//!
//! Everything is read from the right. The left of a line is the client's to write, and must not change how the
//! entries that proxies appended are understood.

use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// The nearest hop first, up to an entry that is no address.
pub fn hops<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = IpAddr> + 'a {
    let has_parameters = name == FORWARDED;
    let lines = headers.get_all(name).into_iter().rev();
    let entries = lines.flat_map(|line| rsplit_unquoted(line.as_bytes(), b','));
    entries.map_while(move |entry| address(if has_parameters { for_parameter(entry)? } else { entry }))
}

fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    rsplit_unquoted(element, b';').find_map(|pair| {
        let (name, value) = pair.trim_ascii().split_at_checked("for=".len())?;
        let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
        name.eq_ignore_ascii_case(b"for=").then_some(unquoted.unwrap_or(value))
    })
}

fn rsplit_unquoted(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    iter::from_fn(move || {
        let text = rest.take()?;
        let mut quoted = false;
        for (at, &byte) in text.iter().enumerate().rev() {
            if byte == b'"' {
                // Backwards, a quote inside a string is escaped if a backslash precedes it, and else opens it.
                quoted = !quoted || text[..at].ends_with(b"\\");
            } else if byte == separator && !quoted {
                rest = Some(&text[..at]);
                return Some(&text[at + 1..]);
            }
        }
        Some(text)
    })
}

fn address(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry.trim_ascii()).ok()?;
    let address = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?.0.parse::<Ipv6Addr>().ok()?.into(),
        None => text.parse().ok().or_else(|| text.split_once(':')?.0.parse::<Ipv4Addr>().ok().map(IpAddr::from))?,
    };
    Some(IpAddr::to_canonical(&address))
}
