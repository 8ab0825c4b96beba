//! OpenAI's API, which most other servers copy.

use std::sync::LazyLock;

use http::HeaderMap;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::events::{DELTA, EventField};
use super::kind::CallKind;
use super::provider::{ApiError, CallClass, LimitUnit, Provider, insert_standing};
use super::report::{AnswerFields, Count, Evidence, Part, Report, Take};
use crate::policy::Standing;
use crate::policy::algorithm::{Millis, seconds};
use crate::policy::pricing::TokenKind::*;
use crate::policy::pricing::{Step, Tokens, WEB_SEARCH, is_paid_tool, tool_name};

static TEXT: EventField = EventField(LazyLock::new(|| Finder::new("\"text\"")));

static CHAT: CallKind = CallKind { fields: &FIELDS, output: Some(&DELTA), writes_text: true, is_completion: true };
static COMPLETIONS: CallKind = CallKind { output: Some(&TEXT), ..CHAT };
static RESPONSES: CallKind = CallKind { is_completion: false, ..CHAT };
static EMBEDDINGS: CallKind = CallKind { writes_text: false, ..RESPONSES };

/// A stream of the Responses API has these under `response` too.
const OF_A_RESPONSE: [(&str, Take); 7] = [
    ("usage", Take::Value(take_usage)),
    ("model", Take::Value(Report::take_model)),
    ("service_tier", Take::Value(Report::take_tier)),
    ("status", Take::Value(Report::take_status)),
    ("output.type", Take::Value(take_item)),
    ("tool_usage.image_gen", Take::Value(take_drawing)),
    ("tool_usage.web_search.num_requests", Take::Value(take_searches)),
];
/// Of a choice's `message`, or of its `delta`.
const TEXTS: [&str; 7] = [
    "content",
    "content.text",
    "refusal",
    "reasoning",
    "reasoning_content",
    "tool_calls.function.arguments",
    "audio.transcript",
];

static FIELDS: LazyLock<AnswerFields> = LazyLock::new(|| {
    let streamed = OF_A_RESPONSE.map(|(path, take)| (format!("response.{path}"), take));
    let texts = ["message", "delta"].map(|part| TEXTS.map(|text| (format!("choices.{part}.{text}"), Take::Output)));
    let others = [
        ("type", Take::Value(take_event)),
        ("response.error", Take::Value(Report::take_error)),
        ("choices.error", Take::Value(Report::take_error)),
        ("choices.finish_reason", Take::Value(take_finish)),
        // Groq's and MiniMax's.
        ("x_groq.usage", Take::Value(take_usage)),
        ("x_groq.error", Take::Value(Report::take_error)),
        ("base_resp.status_code", Take::Value(Report::take_error)),
    ];
    let outputs = ["choices.text", "delta", "output.content.text", "output.summary.text", "output.arguments"];
    let made = streamed.iter().chain(texts.as_flattened()).map(|(path, take)| (path.as_str(), *take));
    AnswerFields::new(made.chain(OF_A_RESPONSE).chain(others).chain(outputs.map(|path| (path, Take::Output))))
});

#[derive(Debug)]
pub(super) struct OpenAi;

impl Provider for OpenAi {
    fn classify_post(&self, parent: &str, last: &str) -> CallClass {
        match (parent, last) {
            ("chat", "completions") => CallClass::Metered(&CHAT),
            (_, "completions") => CallClass::Metered(&COMPLETIONS),
            (_, "responses") | ("responses", "compact") => CallClass::Metered(&RESPONSES),
            (_, "embeddings") => CallClass::Metered(&EMBEDDINGS),
            ("responses", "input_tokens") => CallClass::Free,
            _ => CallClass::Unmeterable,
        }
    }

    fn catalogue_id(&self) -> &'static str {
        "openai"
    }

    fn fast_is_priority(&self) -> bool {
        true
    }

    fn add_limit_headers(&self, unit: LimitUnit, standing: &Standing, headers: &mut HeaderMap) {
        let names = match unit {
            LimitUnit::Requests => {
                ["x-ratelimit-limit-requests", "x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"]
            }
            LimitUnit::Tokens => {
                ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"]
            }
        };
        insert_standing(names, standing, Some(go_duration(standing.reset)), headers);
    }

    fn error_document(&self, error: &ApiError) -> Value {
        let (kind, code) = match error.status.as_u16() {
            429 if error.retry.is_some() && error.short_wait().is_none() => {
                ("insufficient_quota", Some("insufficient_quota"))
            }
            429 => (if error.by_tokens { "tokens" } else { "requests" }, Some("rate_limit_exceeded")),
            401 => ("invalid_request_error", Some("invalid_api_key")),
            404 => ("invalid_request_error", Some("model_not_found")),
            500.. => ("server_error", None),
            _ => ("invalid_request_error", None),
        };
        json!({"error": {"message": error.message, "type": kind, "param": null, "code": code}})
    }
}

/// `20ms`, `7s` or `6m0s`.
fn go_duration(time: Millis) -> String {
    let seconds = seconds(time);
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        _ if (1..1000).contains(&time) => format!("{time}ms"),
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// Chat completions and responses have different names for the same numbers, and other servers have more.
#[derive(Default, Deserialize)]
#[serde(default)]
struct WireUsage<'a> {
    prompt_tokens: Count,
    input_tokens: Count,
    completion_tokens: Count,
    output_tokens: Count,
    total_tokens: Count,
    prompt_tokens_details: Part<Breakdown>,
    input_tokens_details: Part<Breakdown>,
    completion_tokens_details: Part<Breakdown>,
    output_tokens_details: Part<Breakdown>,
    /// DeepSeek's.
    prompt_cache_hit_tokens: Count,
    /// Moonshot's and Together's, and that of the tool that draws.
    cached_tokens: Count,
    cached_tokens_details: Part<Breakdown>,
    /// Mistral's.
    num_cached_tokens: Count,
    #[serde(borrow)]
    service_tier: Part<&'a str>,
    /// Those of servers in front of Claude.
    cache_read_input_tokens: Count,
    cache_creation_input_tokens: Count,
    /// OpenRouter's.
    server_tool_use: Part<Breakdown>,
    server_tool_use_details: Part<Breakdown>,
    /// Perplexity's, which are beside the output.
    citation_tokens: Count,
    reasoning_tokens: Count,
    num_search_queries: Count,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Breakdown {
    cached_tokens: Count,
    cached_image_tokens: Count,
    cache_write_tokens: Count,
    cache_creation_input_tokens: Count,
    cache_write_tokens_details: Part<Lifetimes>,
    text_tokens: Count,
    audio_tokens: Count,
    image_tokens: Count,
    video_tokens: Count,
    reasoning_tokens: Count,
    web_search_requests: Count,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Lifetimes {
    ttl_12h_tokens: Count,
}

impl WireUsage<'_> {
    fn input(&self, detail: fn(&Breakdown) -> Count) -> Count {
        Count::highest([&self.prompt_tokens_details, &self.input_tokens_details].map(|it| detail(&it.0)))
    }

    fn output(&self, detail: fn(&Breakdown) -> Count) -> Count {
        Count::highest([&self.completion_tokens_details, &self.output_tokens_details].map(|it| detail(&it.0)))
    }

    /// Caches and media are inside the input, and reasoning is inside the output. Some servers that copy the API have
    /// reasoning only in the total.
    fn tokens(&self) -> Tokens {
        let (total, output) = (self.total_tokens.get(), Count::highest([self.completion_tokens, self.output_tokens]));
        let input =
            Count::highest([self.prompt_tokens, self.input_tokens]).0.unwrap_or(total.saturating_sub(output.get()));
        let mut tokens = Tokens::default();
        if self.citation_tokens.0.or(self.num_search_queries.0).is_some() {
            (tokens[Citation], tokens[Reasoning]) = (self.citation_tokens.get(), self.reasoning_tokens.get());
        }
        tokens[Output] = output.get().max(total.saturating_sub(input).saturating_sub(tokens.all_output()));

        let elsewhere =
            [self.prompt_cache_hit_tokens, self.cached_tokens, self.num_cached_tokens, self.cache_read_input_tokens];
        tokens[Cached] = Count::highest([self.input(|it| it.cached_tokens), Count::highest(elsewhere)]).get();
        let written = self.input(|it| Count::highest([it.cache_write_tokens, it.cache_creation_input_tokens]));
        tokens[CacheWrite] = Count::highest([written, self.cache_creation_input_tokens]).get();
        tokens[Input] = input.saturating_sub(tokens.all_input());
        tokens.narrow(
            CacheWrite,
            CacheWriteLong,
            self.input(|it| it.cache_write_tokens_details.0.ttl_12h_tokens).get(),
        );

        // Mostly nothing tells which media the cache had, so it had only those that the rest has no room for.
        let cached_images = self.cached_tokens_details.0.cached_image_tokens.get();
        tokens.narrow(Cached, CachedImage, cached_images);
        for (fresh, cached, count) in [
            (AudioInput, CachedAudio, self.input(|it| it.audio_tokens).get()),
            (ImageInput, CachedImage, self.input(|it| it.image_tokens).get().saturating_sub(cached_images)),
            (VideoInput, CachedVideo, self.input(|it| it.video_tokens).get()),
        ] {
            let rest = tokens.narrow(Input, fresh, count);
            tokens.narrow(Cached, cached, rest);
        }
        tokens.narrow(Output, AudioOutput, self.output(|it| it.audio_tokens).get());
        tokens.narrow(Output, ImageOutput, self.output(|it| it.image_tokens).get());
        tokens.narrow(Output, Reasoning, self.output(|it| it.reasoning_tokens).get());
        tokens
    }
}

fn take_usage(report: &mut Report, value: &[u8]) {
    let Ok(usage) = serde_json::from_slice::<WireUsage>(value) else { return };
    let input = Count::highest([usage.prompt_tokens, usage.input_tokens, usage.total_tokens]);
    let output = Count::highest([usage.completion_tokens, usage.output_tokens]);
    if input.0.or(output.0).is_some() {
        report.states_input |= input.0.is_some();
        report.set_tokens(usage.tokens(), output.0.or(usage.total_tokens.0.map(|_| 0)));
    }
    report.take_tier(usage.service_tier.0.as_bytes());
    let searches = [&usage.server_tool_use, &usage.server_tool_use_details].map(|it| it.0.web_search_requests);
    report.note_use(WEB_SEARCH, Evidence::Total(Count::highest(searches).get().max(usage.num_search_queries.get())));
}

/// The tool runs a model of its own, whose output is an image but for what it calls text.
fn take_drawing(report: &mut Report, value: &[u8]) {
    let Ok(usage) = serde_json::from_slice::<WireUsage>(value) else { return };
    let mut tokens = usage.tokens();
    tokens.narrow(Output, ImageOutput, tokens[Output].saturating_sub(usage.output(|it| it.text_tokens).get()));
    if !tokens.is_empty() {
        report.set_further(vec![(Step { model: report.order.image_model.clone(), tokens }, false)]);
    }
}

fn take_searches(report: &mut Report, count: &[u8]) {
    report.note_use(WEB_SEARCH, Evidence::Total(Count::read(count).get()));
}

fn take_item(report: &mut Report, kind: &[u8]) {
    note_call(report, kind, Evidence::Item);
}

fn take_event(report: &mut Report, kind: &[u8]) {
    match kind.strip_prefix(b"response.").unwrap_or(kind) {
        b"completed" | b"incomplete" | b"done" => report.is_closed = true,
        step => match step.strip_suffix(b".completed") {
            Some(item) => note_call(report, item, Evidence::Event),
            None => report.take_status(step),
        },
    }
}

/// `item` is such as `web_search_call`.
fn note_call(report: &mut Report, item: &[u8], evidence: Evidence) {
    let tool = item.strip_suffix(b"_call").and_then(|name| str::from_utf8(name).ok()).map(tool_name);
    tool.filter(|tool| is_paid_tool(tool)).into_iter().for_each(|tool| report.note_use(&tool, evidence));
}

/// The failures are those of OpenRouter and Mistral, of vLLM, and of DeepSeek.
fn take_finish(report: &mut Report, reason: &[u8]) {
    report.has_stopped |= !reason.is_empty();
    report.has_failed |= matches!(reason, b"error" | b"abort" | b"aborted" | b"insufficient_system_resource");
}
