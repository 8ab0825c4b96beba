//! Reads one response from the bytes that it is handed, however they are split (RFC 9112).

use std::mem::{self, MaybeUninit};

use bytes::{Buf, Bytes, BytesMut};
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Version};
use httparse::{Header, ParserConfig, Status};
use hyper::body::{Frame, SizeHint};
use hyper::ext::ReasonPhrase;
use memchr::memmem;

/// Of all heads of a response together, of its trailers, and of the line that begins a chunk.
pub const LARGEST_HEAD: usize = 64 << 10;
pub const MOST_HEADERS: usize = 2000;
/// So many are parsed on the stack.
const USUAL_HEADERS: usize = 64;
/// Room for the limit headers.
const ADDED_HEADERS: usize = 3;

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("{0}")]
    Syntax(#[from] httparse::Error),
    #[error("its head, or a line of its body, is over 64 KiB")]
    TooLarge,
    #[error("its Content-Length is not one number")]
    Length,
    #[error("it is HTTP/1.0, and has a Transfer-Encoding")]
    OldCoding,
    #[error("a chunk of its body is malformed")]
    Chunk,
    #[error("the connection closed before its end")]
    Incomplete,
}

#[derive(Default)]
pub struct ResponseReader {
    unread: Bytes,
    /// How much of that is known to lack the end that is looked for.
    searched: usize,
    next: Next,
    keeps_alive: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Next {
    /// `skipped` is the length of the informational heads before it.
    Head {
        may_have_body: bool,
        skipped: usize,
    },
    Bytes(u64),
    BytesUntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
    #[default]
    Nothing,
}

impl ResponseReader {
    pub fn new(method: &Method) -> Self {
        Self { next: Next::Head { may_have_body: method != Method::HEAD, skipped: 0 }, ..Self::default() }
    }

    /// Copies them, so that a connection which waits holds no buffer.
    pub fn receive(&mut self, bytes: &[u8]) {
        append(&mut self.unread, bytes);
    }

    /// The server has closed the connection, and all that it sent has been read.
    pub fn close(&mut self) -> Result<(), Malformed> {
        self.keeps_alive = false;
        if self.next == Next::BytesUntilClose {
            self.next = Next::Nothing;
        }
        if self.has_ended() { Ok(()) } else { Err(Malformed::Incomplete) }
    }

    pub fn has_begun(&self) -> bool {
        !self.unread.is_empty() || !matches!(self.next, Next::Head { skipped: 0, .. })
    }

    pub fn has_ended(&self) -> bool {
        self.next == Next::Nothing
    }

    /// Whether the connection is fit for another response.
    pub fn is_clear(&self) -> bool {
        self.has_ended() && self.keeps_alive && self.unread.is_empty()
    }

    pub fn size_hint(&self) -> SizeHint {
        match self.next {
            Next::Bytes(length) => SizeHint::with_exact(length),
            Next::Nothing => SizeHint::with_exact(0),
            _ => SizeHint::default(),
        }
    }

    /// What came after a 101.
    pub fn into_unread(self) -> Bytes {
        self.unread
    }

    /// The final head, once it is whole.
    pub fn head(&mut self) -> Result<Option<Response<()>>, Malformed> {
        while let Next::Head { may_have_body, skipped } = self.next {
            // Parsing a head again for each few bytes of it would take quadratic time.
            let news = &self.unread[self.searched.saturating_sub(2)..];
            let may_be_whole =
                self.searched == 0 || [&b"\n\r\n"[..], b"\n\n"].iter().any(|end| memmem::find(news, end).is_some());
            let parsed = if may_be_whole && !news.is_empty() { parse_head(&self.unread)? } else { None };
            if skipped + parsed.as_ref().map_or(self.unread.len(), |(_, length)| *length) > LARGEST_HEAD {
                return Err(Malformed::TooLarge);
            }
            let Some((mut head, length)) = parsed else {
                self.searched = self.unread.len();
                break;
            };
            self.skip(length);
            if head.status().is_informational() && head.status() != StatusCode::SWITCHING_PROTOCOLS {
                self.next = Next::Head { may_have_body, skipped: skipped + length };
            } else {
                self.begin_body(&mut head, may_have_body)?;
                return Ok(Some(head));
            }
        }
        Ok(None)
    }

    /// RFC 9112, section 6.3.
    fn begin_body(&mut self, head: &mut Response<()>, may_have_body: bool) -> Result<(), Malformed> {
        let (status, is_old, headers) = (head.status(), head.version() == Version::HTTP_10, head.headers_mut());
        let says = |wanted: &[u8]| items(headers, CONNECTION).any(|item| item.eq_ignore_ascii_case(wanted));
        self.keeps_alive = !says(b"close") && (!is_old || says(b"keep-alive")) && !status.is_informational();
        let is_chunked = items(headers, TRANSFER_ENCODING).last().map(|last| last.eq_ignore_ascii_case(b"chunked"));
        // With both, the server may not agree with us on where the body ends.
        self.keeps_alive &= is_chunked.is_none() || headers.remove(CONTENT_LENGTH).is_none();

        self.next = match is_chunked {
            _ if !may_have_body || matches!(status.as_u16(), 101 | 204 | 304) => Next::Nothing,
            Some(_) if is_old => return Err(Malformed::OldCoding),
            Some(true) => Next::ChunkSize,
            Some(false) => Next::BytesUntilClose,
            None => {
                let mut lengths = items(headers, CONTENT_LENGTH).map(|digits| number(digits, 10));
                match lengths.next().map(|first| first.filter(|_| lengths.all(|other| other == first))) {
                    None => Next::BytesUntilClose,
                    Some(None) => return Err(Malformed::Length),
                    Some(Some(0)) => Next::Nothing,
                    Some(Some(length)) => Next::Bytes(length),
                }
            }
        };
        Ok(())
    }

    /// All of the body's data that has arrived, or else its trailers. A fault comes after the data before it.
    pub fn frame(&mut self) -> Result<Option<Frame<Bytes>>, Malformed> {
        let mut data = Bytes::new();
        loop {
            match self.step(&mut data) {
                Ok(true) => {}
                _ if !data.is_empty() => return Ok(Some(Frame::data(data))),
                Ok(false) if self.next == Next::Trailers => return Ok(self.trailers()?.map(Frame::trailers)),
                Ok(false) => return Ok(None),
                Err(fault) => return Err(fault),
            }
        }
    }

    /// Tells whether it got any further. One that fails changes nothing.
    fn step(&mut self, data: &mut Bytes) -> Result<bool, Malformed> {
        self.next = match self.next {
            _ if self.unread.is_empty() => return Ok(false),
            Next::Bytes(length) => self.take(length, data).map_or(Next::Nothing, Next::Bytes),
            Next::BytesUntilClose => self.take(u64::MAX, data).map_or(self.next, |_| self.next),
            Next::Chunk(length) => self.take(length, data).map_or(Next::ChunkEnd, Next::Chunk),
            Next::ChunkSize => {
                let Some(length) = self.through(b"\n")? else { return Ok(false) };
                let size = chunk_size(&self.unread[..length]).ok_or(Malformed::Chunk)?;
                self.skip(length);
                if size == 0 { Next::Trailers } else { Next::Chunk(size) }
            }
            Next::ChunkEnd | Next::Trailers if self.unread.starts_with(b"\r\n") => {
                self.skip(2);
                if self.next == Next::ChunkEnd { Next::ChunkSize } else { Next::Nothing }
            }
            Next::ChunkEnd if self.unread != "\r" => return Err(Malformed::Chunk),
            Next::ChunkEnd | Next::Trailers | Next::Head { .. } | Next::Nothing => return Ok(false),
        };
        Ok(true)
    }

    fn trailers(&mut self) -> Result<Option<HeaderMap>, Malformed> {
        let Some(length) = self.through(b"\r\n\r\n")? else { return Ok(None) };
        let section = &self.unread[..length];
        let lines = memchr::memchr_iter(b'\n', section).count();
        // Unlike in a head, a bare line feed is refused: readers that disagree on it disagree on the body's end.
        if lines != memmem::find_iter(section, b"\r\n").count() {
            return Err(Malformed::Chunk);
        }
        let mut room = vec![httparse::EMPTY_HEADER; lines.min(MOST_HEADERS)];
        let Status::Complete((_, lines)) = httparse::parse_headers(section, &mut room)? else {
            return Err(Malformed::Chunk);
        };
        let trailers = header_map(&self.unread, lines, 0)?;
        self.skip(length);
        self.next = Next::Nothing;
        Ok(Some(trailers))
    }

    /// Moves up to `length` bytes to `data`, and tells how many are still to come, if any.
    fn take(&mut self, length: u64, data: &mut Bytes) -> Option<u64> {
        let count = length.min(self.unread.len() as u64);
        if data.is_empty() {
            *data = self.unread.split_to(count as usize);
        } else {
            append(data, &self.unread[..count as usize]);
            self.skip(count as usize);
        }
        Some(length - count).filter(|&rest| rest > 0)
    }

    /// The length up to and with the first `end`, if that has arrived.
    fn through(&mut self, end: &[u8]) -> Result<Option<usize>, Malformed> {
        let from = self.searched.saturating_sub(end.len());
        let length = memmem::find(&self.unread[from..], end).map(|at| from + at + end.len());
        self.searched = length.unwrap_or(self.unread.len());
        if self.searched > LARGEST_HEAD { Err(Malformed::TooLarge) } else { Ok(length) }
    }

    fn skip(&mut self, length: usize) {
        self.searched = 0;
        // Even an empty slice keeps its memory.
        if length == self.unread.len() { self.unread = Bytes::new() } else { self.unread.advance(length) }
    }
}

fn append(to: &mut Bytes, more: &[u8]) {
    *to = if to.is_empty() {
        Bytes::copy_from_slice(more)
    } else {
        let mut all = mem::take(to).try_into_mut().unwrap_or_else(|shared| BytesMut::from(&shared[..]));
        all.extend_from_slice(more);
        all.freeze()
    };
}

/// With its length. `None` if it is not whole yet.
fn parse_head(input: &Bytes) -> Result<Option<(Response<()>, usize)>, Malformed> {
    match parse_head_in(input, &mut [const { MaybeUninit::uninit() }; USUAL_HEADERS]) {
        Err(Malformed::Syntax(httparse::Error::TooManyHeaders)) => {
            parse_head_in(input, &mut Box::new_uninit_slice(MOST_HEADERS))
        }
        parsed => parsed,
    }
}

fn parse_head_in<'a>(
    input: &'a Bytes,
    room: &mut [MaybeUninit<Header<'a>>],
) -> Result<Option<(Response<()>, usize)>, Malformed> {
    let mut parsed = httparse::Response::new(&mut []);
    let Status::Complete(length) =
        ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, input, room)?
    else {
        return Ok(None);
    };
    let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(httparse::Error::Status)?;
    let mut head = Response::new(());
    *head.status_mut() = status;
    *head.version_mut() = if parsed.version == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 };
    *head.headers_mut() = header_map(input, parsed.headers, ADDED_HEADERS)?;
    if let Some(reason) = parsed.reason.filter(|&reason| Some(reason) != status.canonical_reason()) {
        head.extensions_mut().insert(ReasonPhrase::try_from(reason.as_bytes()).map_err(|_| httparse::Error::Status)?);
    }
    Ok(Some((head, length)))
}

/// The `lines` are slices of `input`.
fn header_map(input: &Bytes, lines: &[Header], spare: usize) -> Result<HeaderMap, httparse::Error> {
    let mut headers = HeaderMap::with_capacity(lines.len() + spare);
    for Header { name, value } in lines {
        let name = HeaderName::from_bytes(name.as_bytes()).map_err(|_| httparse::Error::HeaderName)?;
        let value = HeaderValue::from_maybe_shared(input.slice_ref(value)).map_err(|_| httparse::Error::HeaderValue)?;
        headers.append(name, value);
    }
    Ok(headers)
}

/// The items of a header that is a list. A line that is not ASCII counts as one empty item.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines =
        headers.get_all(name).into_iter().map(|line| if line.as_bytes().is_ascii() { line.as_bytes() } else { &[] });
    lines.flat_map(|line| line.split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

/// Digits alone, with no sign.
fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let add =
        |sum: u64, &digit: &u8| sum.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into());
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// Reads a size, perhaps blanks, perhaps extensions, and the line's end.
fn chunk_size(line: &[u8]) -> Option<u64> {
    let line = line.strip_suffix(b"\r\n").filter(|line| !line.contains(&b'\r'))?;
    let size = line.split(|&byte| byte == b';').next()?;
    let blanks = size.iter().rev().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    number(&size[..size.len() - blanks], 16)
}
