//! Writes one request. Its framing follows from its body alone, so no header can make the server look for another end.

use std::io::IoSlice;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HOST, MAX_FORWARDS,
    SET_COOKIE, TE, TRAILER, TRANSFER_ENCODING,
};
use http::{HeaderMap, HeaderName};
use hyper::body::Body;
use tokio::io::AsyncWrite;

use crate::upstream::{RequestHead, Transport, Upload, UpstreamError};

/// A buffer that one large head has grown past this is not kept.
const LARGEST_KEPT: usize = 4 << 10;

/// Sends `before`, `data` and `after`, and then fills them from the body.
#[derive(Default)]
pub struct RequestWriter {
    before: Vec<u8>,
    data: Bytes,
    after: &'static [u8],
    body: Option<(Upload, Framing)>,
    stage: Stage,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    Writing,
    #[default]
    Sent,
    CutShort,
}

enum Framing {
    /// So many bytes are still to come.
    Length(u64),
    /// With the trailers that the head has announced.
    Chunked(Vec<HeaderName>),
}

impl RequestWriter {
    pub fn begin(&mut self, head: &RequestHead, body: Upload) {
        let out = &mut self.before;
        for part in [head.method.as_str(), " ", head.path_and_query(), " HTTP/1.1\r\n"] {
            out.extend_from_slice(part.as_bytes());
        }
        let mut states_length = false;
        for (name, value) in head.lines() {
            match *name {
                CONTENT_LENGTH => states_length = true,
                TRANSFER_ENCODING => {}
                _ => put_line(out, name.as_str(), value.as_bytes()),
            }
            if name == TE {
                put_line(out, "connection", b"te");
            }
        }
        let framing = match body.size_hint().exact() {
            Some(0) if !states_length => Framing::Length(0),
            Some(length) => {
                put_line(out, "content-length", itoa::Buffer::new().format(length).as_bytes());
                Framing::Length(length)
            }
            None => {
                put_line(out, "transfer-encoding", b"chunked");
                Framing::Chunked(announced_trailers(head))
            }
        };
        out.extend_from_slice(b"\r\n");
        self.body = (!body.is_end_stream()).then_some((body, framing));
        self.stage = Stage::Writing;
    }

    pub fn is_writing(&self) -> bool {
        self.stage == Stage::Writing
    }

    pub fn is_sent(&self) -> bool {
        self.stage == Stage::Sent
    }

    /// Fails only for the body's own faults. If the server closes, writing just ends: it may have answered first.
    pub fn poll_write(&mut self, cx: &mut Context<'_>, transport: &mut Transport) -> Poll<Result<(), UpstreamError>> {
        while self.is_writing() {
            let has_room = self.data.is_empty() && self.after.is_empty();
            let awaits_body = has_room && self.poll_fill(cx).map_err(|fault| self.give_up_for(fault))?.is_pending();
            let pieces = [&self.before[..], &self.data, self.after].map(IoSlice::new);
            if pieces.iter().any(|piece| !piece.is_empty()) {
                match ready!(Pin::new(&mut *transport).poll_write_vectored(cx, &pieces)) {
                    Ok(written @ 1..) => self.advance(written),
                    Ok(0) | Err(_) => self.give_up(),
                }
            } else if ready!(Pin::new(&mut *transport).poll_flush(cx)).is_err() {
                self.give_up();
            } else if awaits_body {
                return Poll::Pending;
            } else if self.body.is_none() {
                self.before.shrink_to(LARGEST_KEPT);
                (self.data, self.stage) = (Bytes::new(), Stage::Sent);
            }
        }
        Poll::Ready(Ok(()))
    }

    pub fn give_up(&mut self) {
        *self = Self { stage: Stage::CutShort, ..Self::default() };
    }

    fn give_up_for(&mut self, fault: UpstreamError) -> UpstreamError {
        self.give_up();
        fault
    }

    /// Takes the body's next frame, if it has any left.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), UpstreamError>> {
        let Some((body, framing)) = &mut self.body else { return Poll::Ready(Ok(())) };
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
        let (data, trailers, is_last) = match frame.map(|frame| frame.into_data()) {
            Some(Ok(data)) => (data, None, body.is_end_stream()),
            other => (Bytes::new(), other.and_then(|frame| frame.err()?.into_trailers().ok()), true),
        };
        match framing {
            Framing::Length(left) => {
                let rest = left.checked_sub(data.len() as u64).filter(|&rest| rest == 0 || !is_last);
                *left = rest.ok_or(UpstreamError::UploadBroken)?;
            }
            Framing::Chunked(_) if !data.is_empty() => {
                self.before.extend_from_slice(format!("{:X}\r\n", data.len()).as_bytes());
                self.after = if is_last { b"\r\n0\r\n\r\n" } else { b"\r\n" };
            }
            Framing::Chunked(announced) if is_last => {
                put_last_chunk(&mut self.before, &trailers.unwrap_or_default(), announced)
            }
            Framing::Chunked(_) => {}
        }
        self.data = data;
        if is_last {
            self.body = None;
        }
        Poll::Ready(Ok(()))
    }

    fn advance(&mut self, written: usize) {
        let of_before = self.before.drain(..written.min(self.before.len())).len();
        (&mut self.data).chain(&mut self.after).advance(written - of_before);
    }
}

fn put_line(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    out.reserve(name.len() + value.len() + 4);
    out.extend_from_slice(name.as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

fn put_last_chunk(out: &mut Vec<u8>, trailers: &HeaderMap, announced: &[HeaderName]) {
    out.extend_from_slice(b"0\r\n");
    for (name, value) in trailers.iter().filter(|(name, _)| announced.contains(name)) {
        put_line(out, name.as_str(), value.as_bytes());
    }
    out.extend_from_slice(b"\r\n");
}

/// Without those that a server must know before the body (RFC 9110, section 6.5.1).
fn announced_trailers(head: &RequestHead) -> Vec<HeaderName> {
    let of_head = [
        AUTHORIZATION,
        CACHE_CONTROL,
        CONTENT_ENCODING,
        CONTENT_LENGTH,
        CONTENT_RANGE,
        CONTENT_TYPE,
        HOST,
        MAX_FORWARDS,
        SET_COOKIE,
        TE,
        TRAILER,
        TRANSFER_ENCODING,
    ];
    let names = head.values(&TRAILER).flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    let names = names.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok());
    names.filter(|name| !of_head.contains(name)).collect()
}
