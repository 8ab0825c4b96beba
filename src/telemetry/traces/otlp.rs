//! The part of OpenTelemetry's trace protocol that Penstock speaks.

use std::time::UNIX_EPOCH;

use prost::Message;

use super::context::SpanContext;
use super::scheme::Scheme;
use crate::telemetry::{LogEntry, RuleHit};

const KIND_SERVER: i32 = 2;
const STATUS_ERROR: i32 = 2;
/// Flags which say that it is known whether the parent is remote, and that it is.
const KNOWS_IF_REMOTE: u32 = 0x100;
const IS_REMOTE: u32 = 0x200;
/// Keeps a queue of spans small whatever clients send.
const LONGEST_TEXT: usize = 512;

#[derive(Message)]
struct ExportRequest {
    #[prost(message, repeated, tag = "1")]
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, optional, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeSpans {
    /// Each is an encoded `Span`, so that the spans themselves can be kept for another attempt.
    #[prost(bytes = "vec", repeated, tag = "2")]
    spans: Vec<Vec<u8>>,
}

#[derive(Message)]
pub struct Span {
    #[prost(bytes = "vec", tag = "1")]
    trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    span_id: Vec<u8>,
    #[prost(string, tag = "3")]
    trace_state: String,
    #[prost(bytes = "vec", tag = "4")]
    parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(int32, tag = "6")]
    kind: i32,
    #[prost(fixed64, tag = "7")]
    start_time_unix_nano: u64,
    #[prost(fixed64, tag = "8")]
    end_time_unix_nano: u64,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<KeyValue>,
    #[prost(message, optional, tag = "15")]
    status: Option<SpanStatus>,
    #[prost(fixed32, tag = "16")]
    flags: u32,
}

#[derive(Message)]
struct SpanStatus {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, optional, tag = "2")]
    value: Option<AnyValue>,
}

/// One of its fields is set.
#[derive(Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(int64, optional, tag = "3")]
    number: Option<i64>,
}

impl KeyValue {
    fn text(key: &str, text: &str) -> Self {
        let text = text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned();
        Self { key: key.to_owned(), value: Some(AnyValue { text: Some(text), number: None }) }
    }

    fn number(key: &str, number: i64) -> Self {
        Self { key: key.to_owned(), value: Some(AnyValue { text: None, number: Some(number) }) }
    }
}

/// What a span is made from.
pub struct Traced<'a> {
    pub context: &'a SpanContext,
    pub entry: &'a LogEntry<'a>,
    /// The rules that let the request pass.
    pub counted_by: &'a [RuleHit<'a>],
    pub scheme: Scheme,
    /// `None` if the client left before any answer.
    pub status: Option<u16>,
}

impl Span {
    /// Follows OpenTelemetry's conventions for an HTTP server's span, by which a 4xx is no error.
    pub fn new(Traced { context, entry, counted_by, scheme, status }: Traced) -> Self {
        let error = match status {
            None => Some("client_left".to_owned()),
            Some(status @ 500..) => Some(status.to_string()),
            Some(_) => entry.broke_off.then(|| "broken_response".to_owned()),
        };
        let names = |hits: &[RuleHit]| hits.iter().map(|hit| hit.rule).collect::<Vec<_>>().join(",");
        let deciding = names(if entry.limited_by.is_empty() { counted_by } else { entry.limited_by });
        let texts = [
            ("http.request.method", entry.method),
            ("url.scheme", scheme.name()),
            ("url.path", entry.path),
            ("error.type", error.as_deref().unwrap_or_default()),
            ("server.address", entry.host.unwrap_or_default()),
            ("client.address", entry.ip),
            ("penstock.decision", entry.decision.name()),
            ("penstock.rule", &deciding),
            ("penstock.shadowed_by", &names(entry.shadowed_by)),
            ("penstock.account", entry.account.unwrap_or_default()),
            ("penstock.domain", entry.domain.unwrap_or_default()),
            ("penstock.upstream", entry.upstream.unwrap_or_default()),
        ];
        let texts = texts.into_iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| KeyValue::text(key, text));
        let start = entry.time.duration_since(UNIX_EPOCH).unwrap_or_default();
        // A name is one of a few, and a client can make up any method.
        let is_usual = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"].contains(&entry.method);
        Self {
            trace_id: context.trace.to_be_bytes().into(),
            span_id: context.span.to_be_bytes().into(),
            trace_state: context.state.to_string(),
            parent_span_id: context.parent.map(|parent| parent.to_be_bytes().into()).unwrap_or_default(),
            name: if is_usual { entry.method } else { "HTTP" }.to_owned(),
            kind: KIND_SERVER,
            start_time_unix_nano: start.as_nanos() as u64,
            end_time_unix_nano: (start + entry.duration).as_nanos() as u64,
            attributes: texts
                .chain(status.map(|it| KeyValue::number("http.response.status_code", it.into())))
                .collect(),
            status: error.is_some().then_some(SpanStatus { code: STATUS_ERROR }),
            flags: u32::from(context.flags) | KNOWS_IF_REMOTE | context.parent.map_or(0, |_| IS_REMOTE),
        }
    }
}

/// The body of a request to `/v1/traces`.
pub fn encode<'a>(service: &str, spans: impl Iterator<Item = &'a Span>) -> Vec<u8> {
    let attributes =
        vec![KeyValue::text("service.name", service), KeyValue::text("service.version", env!("CARGO_PKG_VERSION"))];
    let spans = spans.map(Span::encode_to_vec).collect();
    let spans = ResourceSpans { resource: Some(Resource { attributes }), scope_spans: vec![ScopeSpans { spans }] };
    ExportRequest { resource_spans: vec![spans] }.encode_to_vec()
}

#[derive(Message)]
struct ExportResponse {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = "1")]
    pub rejected_spans: i64,
    /// With no rejected spans, it is a warning.
    #[prost(string, tag = "2")]
    pub error_message: String,
}

/// Reads the body of a successful response. One that can't be read rejects nothing.
pub fn partial_success(body: &[u8]) -> PartialSuccess {
    ExportResponse::decode(body).ok().and_then(|response| response.partial_success).unwrap_or_default()
}
