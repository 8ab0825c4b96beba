//! Google's Gemini API, whose paths end in a model and an action: `/models/gemini-2.5-flash:generateContent`.

use std::sync::LazyLock;

use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::anthropic::classify_on_vertex;
use super::kind::CallKind;
use super::provider::{ApiError, CallClass, Provider};
use super::report::{AnswerFields, Count, Evidence, Part, Report, Take, TakeValue};
use crate::policy::algorithm::seconds;
use crate::policy::pricing::TokenKind::{self, *};
use crate::policy::pricing::{Tokens, WEB_SEARCH};

static GENERATE_CONTENT: CallKind = CallKind { fields: &FIELDS, output: None, writes_text: true, is_completion: false };
static EMBED_CONTENT: CallKind = CallKind { writes_text: false, ..GENERATE_CONTENT };

static FIELDS: LazyLock<AnswerFields> = LazyLock::new(|| {
    let outputs = ["text", "functionCall", "executableCode.code", "inlineData.mimeType"]
        .map(|part| format!("candidates.content.parts.{part}"));
    let values: [(&str, TakeValue); 7] = [
        ("usageMetadata", take_usage),
        ("candidates.finishReason", |report, _| report.is_closed = true),
        ("promptFeedback.blockReason", |report, _| report.has_failed = true),
        ("candidates.groundingMetadata.webSearchQueries", take_query),
        ("candidates.groundingMetadata.imageSearchQueries", take_query),
        ("candidates.groundingMetadata.retrievalQueries", |report, _| report.note_use("retrieval", Evidence::Total(1))),
        ("candidates.groundingMetadata.groundingChunks.maps", |report, _| {
            report.note_use("google_maps", Evidence::Total(1))
        }),
    ];
    let values = values.map(|(path, take)| (path, Take::Value(take)));
    AnswerFields::new(outputs.iter().map(|path| (path.as_str(), Take::Output)).chain(values))
});

#[derive(Debug)]
pub(super) struct Gemini;

impl Provider for Gemini {
    fn classify_post(&self, _parent: &str, last: &str) -> CallClass {
        match last.rsplit_once(':').map_or(last, |(_, action)| action) {
            "generateContent" | "streamGenerateContent" => CallClass::Metered(&GENERATE_CONTENT),
            "embedContent" | "batchEmbedContents" => CallClass::Metered(&EMBED_CONTENT),
            "countTokens" | "computeTokens" => CallClass::Free,
            // Other makers' models answer at the same paths, in other formats.
            _ if last.starts_with("claude") || last.starts_with("count-tokens:") => classify_on_vertex(last),
            _ => CallClass::Unmeterable,
        }
    }

    fn only_describes(&self, path: &str) -> bool {
        path.ends_with("/models") || path.split_once("/models/").is_some_and(|(_, name)| !name.contains(':'))
    }

    fn names_model_in_body(&self, _path: &str) -> bool {
        false
    }

    fn model_in_path<'a>(&self, path: &'a str) -> Option<&'a str> {
        let (_, rest) = path.rsplit_once("/models/").or_else(|| path.rsplit_once("/tunedModels/"))?;
        // Only an action tells where a name with a slash ends.
        let (model, action) = rest.rsplit_once(':').unwrap_or((rest, rest));
        (!action.contains('/')).then_some(model)
    }

    fn catalogue_id(&self) -> &'static str {
        "google"
    }

    fn error_document(&self, error: &ApiError) -> Value {
        let status = match error.status.as_u16() {
            401 => "UNAUTHENTICATED",
            403 => "PERMISSION_DENIED",
            404 => "NOT_FOUND",
            408 | 504 => "DEADLINE_EXCEEDED",
            429 => "RESOURCE_EXHAUSTED",
            500.. => "UNAVAILABLE",
            _ => "INVALID_ARGUMENT",
        };
        let mut document = json!({"code": error.status.as_u16(), "message": error.message, "status": status});
        if let Some(wait) = error.retry {
            let delay = format!("{}s", seconds(wait).max(1));
            document["details"] = json!([{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]);
        }
        json!({"error": document})
    }

    /// The SDK goes by the status alone in deciding whether to try again.
    fn too_large_status(&self) -> Option<StatusCode> {
        Some(StatusCode::BAD_REQUEST)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireUsage<'a> {
    prompt_token_count: Count,
    cached_content_token_count: Count,
    tool_use_prompt_token_count: Count,
    candidates_token_count: Count,
    thoughts_token_count: Count,
    #[serde(alias = "promptTokenDetails")]
    prompt_tokens_details: Part<Vec<OfMedium>>,
    cache_tokens_details: Part<Vec<OfMedium>>,
    tool_use_prompt_tokens_details: Part<Vec<OfMedium>>,
    candidates_tokens_details: Part<Vec<OfMedium>>,
    #[serde(borrow)]
    service_tier: Part<&'a str>,
    #[serde(borrow)]
    traffic_type: Part<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OfMedium {
    modality: Medium,
    token_count: Count,
}

/// Its kinds of input, of cached input and of output. `None` for text.
#[derive(Clone, Copy, Default)]
struct Medium(Option<[TokenKind; 3]>);

/// A caller can have the names written as numbers.
impl<'de> Deserialize<'de> for Medium {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match <&RawValue>::deserialize(deserializer)?.get().trim_matches('"') {
            "IMAGE" | "2" | "DOCUMENT" | "5" => Some([ImageInput, CachedImage, ImageOutput]),
            "VIDEO" | "3" => Some([VideoInput, CachedVideo, VideoOutput]),
            "AUDIO" | "4" => Some([AudioInput, CachedAudio, AudioOutput]),
            _ => None,
        }))
    }
}

fn media(list: &Part<Vec<OfMedium>>) -> impl Iterator<Item = ([TokenKind; 3], u64)> {
    list.0.iter().filter_map(|it| Some((it.modality.0?, it.token_count.get())))
}

impl WireUsage<'_> {
    /// The cache is inside the input. Results of tools are beside it, and thoughts are beside the output.
    fn tokens(&self) -> Tokens {
        let cached = self.cached_content_token_count.get();
        let input =
            self.prompt_token_count.get().saturating_sub(cached).saturating_add(self.tool_use_prompt_token_count.get());
        let mut tokens = Tokens::new(input, self.candidates_token_count.get());
        (tokens[Cached], tokens[Reasoning]) = (cached, self.thoughts_token_count.get());
        // What the prompt has of a medium includes what the cache had of it.
        let mut in_cache = Tokens::default();
        for ([_, cached, _], count) in media(&self.cache_tokens_details) {
            tokens.narrow(Cached, cached, count);
            in_cache[cached] = tokens[cached];
        }
        for ([fresh, cached, _], count) in
            media(&self.prompt_tokens_details).chain(media(&self.tool_use_prompt_tokens_details))
        {
            let uncached = in_cache.narrow(cached, Cached, count);
            let rest = tokens.narrow(Input, fresh, uncached);
            tokens.narrow(Cached, cached, rest);
        }
        media(&self.candidates_tokens_details)
            .for_each(|([.., output], count)| _ = tokens.narrow(Output, output, count));
        tokens
    }
}

fn take_usage(report: &mut Report, value: &[u8]) {
    let Ok(usage) = serde_json::from_slice::<WireUsage>(value) else { return };
    if usage.prompt_token_count.0.or(usage.candidates_token_count.0).is_some() {
        report.states_input |= usage.prompt_token_count.0.is_some();
        report.set_tokens(usage.tokens(), usage.candidates_token_count.0);
    }
    [usage.service_tier, usage.traffic_type].into_iter().for_each(|tier| report.take_tier(tier.0.as_bytes()));
}

/// Models before Gemini 3 are billed for a call that searches, and later ones for each query.
fn take_query(report: &mut Report, query: &[u8]) {
    let is_early = |model: &str| model.starts_with("gemini-1") || model.starts_with("gemini-2");
    let model = report.order.candidates.get(report.candidate).and_then(|it| it.model.as_deref());
    let most = if model.is_some_and(is_early) { 1 } else { u64::MAX };
    let queries = report.count_query(query).min(most);
    report.note_use(WEB_SEARCH, Evidence::Total(queries));
}
