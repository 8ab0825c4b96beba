//! A line in the common or combined format of nginx and Apache:
//! `ADDRESS IDENT USER [TIME] "REQUEST" STATUS BYTES "REFERER" "USER-AGENT"`, and whatever follows.

use std::borrow::Cow;

use jiff::fmt::strtime;
use memchr::{memchr, memchr_iter, memchr2, memrchr};

use super::record::{Flaw, Format, Record, is_method};
use crate::algorithm::Millis;

pub fn parse<'a>(line: &'a [u8], clock: &mut Clock) -> Result<Record<'a>, Flaw> {
    let (address, rest) = split_at_space(line).ok_or(Flaw::Address)?;
    let ip = str::from_utf8(address).ok().and_then(|text| text.parse().ok()).ok_or(Flaw::Address)?;

    // A client chooses its user name, spaces and brackets included, but servers escape the quotes in it.
    let quote = memchr_iter(b'"', rest).find(|&at| rest[..at].ends_with(b"] "));
    let quote = quote.ok_or_else(|| if rest.contains(&b'[') { Flaw::Request } else { Flaw::Time })?;
    let (head, rest) = (&rest[..quote - 2], &rest[quote..]);
    let bracket = memrchr(b'[', head).ok_or(Flaw::Time)?;
    let time = clock.read(&head[bracket + 1..]).ok_or(Flaw::Time)?;
    let user = split_at_space(&head[..bracket]).map(|(_ident, user)| user.trim_ascii());

    let (request, rest) = quoted(rest).ok_or(Flaw::Request)?;
    let (method, target) = method_and_target(request).ok_or(Flaw::Request)?;
    let rest = rest.trim_ascii_start();
    let (status, rest) = split_at_space(rest).unwrap_or((rest, &[]));
    Ok(Record {
        time,
        ip,
        method,
        target: unescape(target),
        host: None,
        user: user.and_then(present),
        status: http::StatusCode::from_bytes(status).ok().map(|status| status.as_u16()),
        format: Format::Common { rest },
    })
}

/// `Referer` and `User-Agent`, from what follows the status. A field that is cut off is absent.
pub fn combined_headers(rest: &[u8]) -> [Option<Cow<'_, [u8]>>; 2] {
    let referer = split_at_space(rest).and_then(|(_bytes, rest)| quoted(rest));
    let agent = referer.and_then(|(_, rest)| quoted(rest.trim_ascii_start()));
    [referer, agent].map(|field| present(field?.0))
}

fn method_and_target(request: &[u8]) -> Option<(&[u8], &[u8])> {
    let (method, rest) = split_at_space(request).filter(|(method, _)| is_method(method))?;
    match memrchr(b' ', rest) {
        Some(space) if rest[space + 1..].starts_with(b"HTTP/") => Some((method, rest[..space].trim_ascii())),
        _ => rest.starts_with(b"/").then_some((method, rest)),
    }
}

fn split_at_space(text: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr(b' ', text).map(|space| (&text[..space], &text[space + 1..]))
}

/// What is between the quotes, still escaped, and what follows them.
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = text.strip_prefix(b"\"")?;
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some((&text[..at], &text[at + 1..]));
        }
        at += 2;
    }
}

fn present(field: &[u8]) -> Option<Cow<'_, [u8]>> {
    (!matches!(field, b"" | b"-" | b"\"\"")).then(|| unescape(field))
}

/// nginx writes `\xHH`. Apache does too, and C's escapes besides.
fn unescape(mut text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'\\') {
        return text.into();
    }
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let (byte, length) = match *text {
            [] => return plain.into(),
            [b'\\', b'x', high, low, ..] => {
                digit(high).zip(digit(low)).map_or((b'\\', 1), |(high, low)| (high << 4 | low, 4))
            }
            [b'\\', escaped @ (b'"' | b'\\'), ..] => (escaped, 2),
            [b'\\', b'b', ..] => (0x08, 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'v', ..] => (0x0b, 2),
            [byte, ..] => (byte, 1),
        };
        plain.push(byte);
        text = &text[length..];
    }
}

/// Reads times, and remembers the last one: in a busy log, most lines repeat it.
#[derive(Default)]
pub struct Clock {
    text: Vec<u8>,
    time: Option<Millis>,
}

impl Clock {
    fn read(&mut self, text: &[u8]) -> Option<Millis> {
        if self.text != text {
            text.clone_into(&mut self.text);
            let time = strtime::parse("%d/%b/%Y:%H:%M:%S %z", text).and_then(|parsed| parsed.to_timestamp());
            self.time = time.ok().and_then(|time| time.as_millisecond().try_into().ok());
        }
        self.time
    }
}
