//! Reads the usage from a provider's answer, while the answer passes on to the client.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};

use super::kind::CallKind;
use super::report::{Report, ReportReader};
use super::stream::EventStream;
use crate::body::Decoder;
use crate::policy::pricing::{Order, TokenKind, Tokens, Usage};

/// What must be remembered of a call in order to read its answer.
#[derive(Clone, Debug)]
pub struct Expected {
    pub kind: &'static CallKind,
    pub order: Arc<Order>,
    /// Which of the order's candidates answers.
    pub candidate: usize,
    /// The input, as the client's earlier calls suggest that the provider will count it.
    pub input: Tokens,
    /// For a call that sets no maximum.
    pub assumed_output: u64,
    /// The gateway asked for usage in the client's stead, so the event that reports it is kept from the client.
    pub hides_usage: bool,
}

/// Why no more of an answer will come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerEnd {
    Complete,
    ClientLeft,
    UpstreamFailed,
}

pub struct AnswerReader {
    kind: &'static CallKind,
    input: Tokens,
    assumed_output: u64,
    reader: ReportReader,
    /// Absent if the answer is plain JSON.
    events: Option<EventStream>,
    /// The first and the last byte of plain JSON, but for white space.
    edges: Option<(u8, u8)>,
    decoder: Option<Decoder>,
    is_readable: bool,
}

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    const TYPE: &[u8] = b"text/event-stream";
    let start = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().get(..TYPE.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(TYPE))
}

impl AnswerReader {
    /// Removes the headers that hiding an event would make wrong.
    pub fn new(expected: Expected, status: StatusCode, headers: &mut HeaderMap) -> Self {
        let Expected { kind, order, candidate, input, assumed_output, hides_usage } = expected;
        let decoder = Decoder::of(headers);
        let is_readable = decoder.is_ok();
        let hides_usage = hides_usage && is_readable && status.is_success();
        let events = is_event_stream(headers).then(|| EventStream::new(kind, hides_usage));
        if hides_usage && events.is_some() {
            headers.remove(CONTENT_LENGTH);
            headers.remove(CONTENT_ENCODING);
        }
        let mut reader = ReportReader::new(kind.fields, Report::new(order));
        reader.report.candidate = candidate;
        reader.report.has_failed = !status.is_success();
        Self { kind, input, assumed_output, reader, events, edges: None, decoder: decoder.ok().flatten(), is_readable }
    }

    /// Whether the client gets other bytes than the provider sent.
    pub fn changes_answer(&self) -> bool {
        self.events.as_ref().is_some_and(EventStream::hides_usage)
    }

    /// Reads the next piece of the answer, and returns what the client gets for it.
    pub fn push(&mut self, mut data: Bytes) -> Bytes {
        if !self.is_readable {
            return if self.changes_answer() { Bytes::new() } else { data };
        }
        let mut shown = self.changes_answer().then(|| Shown { source: &data, unchanged: 0, copy: Vec::new() });
        let mut read = |piece: &[u8]| match &mut self.events {
            Some(events) => events.push(piece, &mut self.reader, &mut |part| {
                if let Some(shown) = &mut shown {
                    shown.add(part);
                }
            }),
            None => {
                if let Some((&first, &last)) = piece.trim_ascii().first().zip(piece.trim_ascii().last()) {
                    self.edges = Some((self.edges.map_or(first, |(first, _)| first), last));
                }
                self.reader.push(piece);
            }
        };
        match &mut self.decoder {
            Some(decoder) => {
                let decoded = decoder.push(&data, |piece| {
                    read(piece);
                    Ok(())
                });
                self.is_readable = decoded.is_ok();
            }
            None => read(&data),
        }
        let Some(Shown { unchanged, copy, .. }) = shown else { return data };
        data.truncate(unchanged);
        if copy.is_empty() { data } else { [&data, &copy[..]].concat().into() }
    }

    /// At the answer's end: the last bytes for the client.
    pub fn flush(&mut self) -> Bytes {
        let mut rest = Vec::new();
        if let Some(events) = &mut self.events {
            events.flush(&mut self.reader, &mut |part| rest.extend_from_slice(part));
        }
        if self.changes_answer() { rest.into() } else { Bytes::new() }
    }

    /// Whether the model is known to write no more.
    pub fn has_stopped(&self) -> bool {
        let Report { has_stopped, is_closed, has_failed, .. } = self.reader.report;
        has_stopped || is_closed || has_failed
    }

    /// Whether the provider counts the output as it goes, so that none of it is hidden. A first token tells nothing.
    pub fn counts_output(&self) -> bool {
        self.reader.report.counted_output > Some(1)
    }

    /// Whether an answer that has ended in this way is whole, and no error.
    pub fn has_succeeded(&self, end: AnswerEnd) -> bool {
        let is_whole = match (&self.events, self.edges) {
            _ if !self.is_readable => true,
            (Some(_), _) => self.reader.report.is_closed,
            (None, Some((first, last))) => !self.reader.is_in_document() && (first != b'[' || last == b']'),
            (None, None) => false,
        };
        end == AnswerEnd::Complete && is_whole && !self.reader.report.has_failed
    }

    /// What the call would have used if its client left now.
    pub fn so_far(&self) -> Usage {
        self.usage(AnswerEnd::ClientLeft)
    }

    /// What the call has used, now that no more of its answer will come.
    pub fn conclude(&mut self, end: AnswerEnd) -> Usage {
        if self.kind.is_completion && (self.reader.report.has_output || self.has_succeeded(end)) {
            self.reader.report.assume_tools_ran();
        }
        self.usage(end)
    }

    fn usage(&self, end: AnswerEnd) -> Usage {
        let (report, has_succeeded) = (&self.reader.report, self.has_succeeded(end));
        let mut usage = report.usage();
        if !report.has_tokens() {
            // Zeros beside some output are no report.
            if has_succeeded && (report.has_output || !report.has_usage) {
                return Usage { tokens: report.order.estimate.tokens(self.assumed_output), is_estimate: true, ..usage };
            } else if !report.has_output && (report.has_failed || end != AnswerEnd::ClientLeft) {
                return usage;
            }
        }
        let knows_input = report.has_input() || (has_succeeded && report.states_input);
        if !knows_input {
            usage.tokens = usage.tokens + self.input;
        }
        if !(has_succeeded && report.counted_output.is_some()) {
            let output = &mut usage.tokens[TokenKind::Output];
            *output = output.saturating_add(report.output_beyond_count());
        }
        usage
    }
}

/// The parts of a chunk that the client gets. Nothing is copied as long as they are the chunk's own start.
struct Shown<'a> {
    source: &'a [u8],
    unchanged: usize,
    /// What follows the unchanged bytes.
    copy: Vec<u8>,
}

impl Shown<'_> {
    fn add(&mut self, part: &[u8]) {
        let next = self.source.get(self.unchanged..self.unchanged + part.len());
        if self.copy.is_empty() && next.is_some_and(|next| std::ptr::eq(next, part)) {
            self.unchanged += part.len();
        } else {
            self.copy.extend_from_slice(part);
        }
    }
}
