//! The APIs of language models: what a call may use, and what it did use.
//!
//! Each provider is one file, behind the trait [`Provider`], and only this file tells them apart. A provider says
//! from the path how a call is billed. The body is read into a [`ModelRequest`], which tells what the call orders. An
//! [`AnswerReader`] then finds the real usage in the answer as it passes, and [`Habits`] stand in for what an answer
//! never gets to say. Nothing here does any I/O, or knows of rules.

mod answer;
mod anthropic;
mod errors;
mod events;
mod extras;
mod gemini;
mod habits;
mod input;
mod kind;
mod metrics;
mod openai;
mod provider;
mod report;
mod request;
mod rewriting;
mod stored;
mod stream;
mod tampering;

pub use self::answer::{AnswerEnd, AnswerReader, Expected, is_event_stream};
pub use self::errors::{Trouble, trouble_in};
pub use self::habits::{HabitKey, Habits};
pub use self::kind::CallKind;
pub use self::metrics::ModelMetrics;
pub use self::provider::{ApiError, CallClass, LimitUnit, Provider};
pub use self::request::ModelRequest;
pub use self::rewriting::with_model;
pub use self::stored::{is_about_stored_context, response_id};
pub use self::tampering::{describes_account, is_tampering_parameter, remove_tampering_headers};
use crate::config::Api;
use crate::policy::request::Facts;

pub fn provider(api: Api) -> &'static dyn Provider {
    match api {
        Api::OpenAi => &openai::OpenAi,
        Api::Anthropic => &anthropic::Anthropic,
        Api::Gemini => &gemini::Gemini,
    }
}

/// The API whose SDK has sent a request, where its headers or its path give that away.
pub fn api_spoken_by(facts: &Facts) -> Option<Api> {
    if facts.headers().contains_key("anthropic-version") {
        Some(Api::Anthropic)
    } else {
        (facts.headers().contains_key("x-goog-api-key") || facts.path().contains("/v1beta/")).then_some(Api::Gemini)
    }
}
