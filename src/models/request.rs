//! Reads the body of a model call: what it orders, and how many tokens it may use.

use std::ops::Range;

use bytes::Bytes;
use http::HeaderMap;

use super::extras::Extras;
use super::habits::HabitKey;
use super::input::InputSize;
use super::kind::CallKind;
use super::rewriting::with_usage;
use crate::body::{BodyError, JsonKind, JsonReader, Limits, folded, json_number};
use crate::policy::pricing::{Order, WEB_SEARCH};

const MAX_MODEL_LENGTH: usize = 256;
/// No parameter has a longer name.
const LONGEST_PARAMETER: usize = 32;
/// Vertex AI takes the tier from this header.
const TIER_HEADER: &str = "x-vertex-ai-llm-shared-request-type";

/// What a name in a request's body means.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Parameter {
    Model,
    Stream,
    StreamOptions,
    Background,
    MaxOutput,
    Choices,
    /// An object around the last two, and around a way of routing.
    Nested,
    Tier,
    /// It may name tools and further models.
    Extras,
    /// The same, and one of those models may answer.
    Fallbacks,
    /// It has the provider search the web.
    Search,
    /// It has the provider run tools.
    Tools,
    /// It names input that the provider keeps.
    Stored,
    /// The same, by the ID of an earlier response.
    PreviousResponse,
    /// The same if it is an object, and else it is the input.
    Prompt,
}

/// Read for every provider, since servers that offer several APIs take these names in all of them. Google has two
/// spellings of each.
const PARAMETERS: [(&str, Parameter); 37] = [
    ("model", Parameter::Model),
    ("stream", Parameter::Stream),
    ("stream_options", Parameter::StreamOptions),
    ("background", Parameter::Background),
    ("deferred", Parameter::Background),
    ("max_tokens", Parameter::MaxOutput),
    ("max_completion_tokens", Parameter::MaxOutput),
    ("max_output_tokens", Parameter::MaxOutput),
    ("maxOutputTokens", Parameter::MaxOutput),
    ("n", Parameter::Choices),
    ("best_of", Parameter::Choices),
    ("candidate_count", Parameter::Choices),
    ("candidateCount", Parameter::Choices),
    ("generation_config", Parameter::Nested),
    ("generationConfig", Parameter::Nested),
    ("speed", Parameter::Tier),
    ("service_tier", Parameter::Tier),
    ("serviceTier", Parameter::Tier),
    ("tools", Parameter::Extras),
    ("plugins", Parameter::Extras),
    ("compound_custom", Parameter::Extras),
    ("routing_config", Parameter::Extras),
    ("routingConfig", Parameter::Extras),
    ("fallbacks", Parameter::Fallbacks),
    ("models", Parameter::Fallbacks),
    ("web_search_options", Parameter::Search),
    ("search_parameters", Parameter::Search),
    ("mcp_servers", Parameter::Tools),
    ("previous_response_id", Parameter::PreviousResponse),
    ("conversation", Parameter::Stored),
    ("thread", Parameter::Stored),
    ("container", Parameter::Stored),
    ("cached_content", Parameter::Stored),
    ("cachedContent", Parameter::Stored),
    ("continuation_token", Parameter::Stored),
    ("continuationToken", Parameter::Stored),
    ("prompt", Parameter::Prompt),
];

pub struct ModelRequest {
    pub kind: &'static CallKind,
    /// It has no candidates yet. It is taken once it has them.
    pub order: Order,
    pub is_stream: bool,
    /// The provider answers at once and works afterwards, so the answer has no usage.
    pub is_background: bool,
    /// The body to send instead of the client's, after [`Self::ask_for_usage`].
    pub asking_for_usage: Option<Bytes>,
    /// Set once the rules have told who the client is.
    pub habit_key: Option<HabitKey>,
    pub previous_response: Option<Box<str>>,
    names_stored_context: bool,
    runs_tools: bool,
    input: InputSize,
    content: Bytes,
    /// Where in the content they are.
    stream_options: Option<Range<usize>>,
}

impl ModelRequest {
    /// `content` is the body without its compression.
    pub fn read(kind: &'static CallKind, headers: &HeaderMap, content: &Bytes) -> Result<Self, BodyError> {
        let mut request = Self {
            kind,
            order: Order::default(),
            is_stream: false,
            is_background: false,
            asking_for_usage: None,
            habit_key: None,
            previous_response: None,
            names_stored_context: false,
            runs_tools: false,
            input: InputSize::default(),
            content: content.clone(),
            stream_options: None,
        };
        let mut reader = JsonReader::new(content);
        request.read_object(&mut reader, true)?;
        reader.end()?;
        for tier in headers.get_all(TIER_HEADER) {
            request.extras().add_tier_of_header(&String::from_utf8_lossy(tier.as_bytes()))?;
        }

        // OpenRouter's ways to add a search, and to leave the choice of the model to it.
        let model = request.order.model.as_deref().unwrap_or_default();
        let is_routed = model.starts_with("openrouter/") || model.contains("@preset/");
        if model.split(':').skip(1).any(|variant| variant == "online") {
            request.extras().add_paid_tool(WEB_SEARCH)?;
        }
        request.order.may_switch_model |= is_routed;
        request.order.estimate.input = request.input.tokens(content.len());
        if !kind.writes_text {
            request.order.estimate.max_output = Some(0);
        }
        Ok(request)
    }

    /// Whether it names a conversation, a cache or a file that the provider has.
    pub fn names_stored_context(&self) -> bool {
        self.names_stored_context || self.input.names_stored
    }

    /// Whether the body says nothing of how long the input is.
    pub fn has_input_elsewhere(&self) -> bool {
        self.names_stored_context() || self.input.is_partly_fetched() || self.runs_tools
    }

    /// Sets `asking_for_usage`, if the answer would not report usage by itself.
    pub fn ask_for_usage(&mut self, limits: Limits) -> Result<(), BodyError> {
        if self.is_stream && self.kind.is_completion {
            self.asking_for_usage = with_usage(&self.content, self.stream_options.clone(), limits)?;
        }
        Ok(())
    }

    fn extras(&mut self) -> Extras<'_> {
        Extras { order: &mut self.order, runs_tools: &mut self.runs_tools }
    }

    fn read_object(&mut self, reader: &mut JsonReader, is_outermost: bool) -> Result<(), BodyError> {
        let mut seen = [None; PARAMETERS.len()];
        reader.object(|reader, found| {
            let folded = folded(found, LONGEST_PARAMETER).unwrap_or_default();
            let known = PARAMETERS.iter().enumerate().find(|&(_, &(name, parameter))| {
                (is_outermost || matches!(parameter, Parameter::MaxOutput | Parameter::Choices | Parameter::Extras))
                    && folded.eq_ignore_ascii_case(name.as_bytes())
            });
            let Some((index, &(name, parameter))) = known else {
                return reader.strings(found, &mut |name, text| self.input.note(name, text));
            };

            if name.as_bytes() != found {
                // Some servers would take it, and others would ignore it.
                return Err(BodyError::BadValue { name, expected: "spelt in this letter case" });
            }
            reader.kind();
            let start = reader.position();
            self.read_parameter(reader, name, parameter)?;
            match seen[index].replace(reader.since(start)) {
                Some(earlier) if earlier != reader.since(start) => Err(BodyError::Repeated(name.into())),
                _ => Ok(()),
            }
        })
    }

    fn read_parameter(
        &mut self,
        reader: &mut JsonReader,
        name: &'static str,
        which: Parameter,
    ) -> Result<(), BodyError> {
        let (start, kind, estimate) = (reader.position(), reader.kind(), &mut self.order.estimate);
        match which {
            Parameter::Model => self.order.model = model(reader)?,
            Parameter::Stream => self.is_stream = flag(reader, name)?,
            Parameter::Background => self.is_background |= flag(reader, name)?,
            Parameter::MaxOutput => estimate.max_output = estimate.max_output.max(count(reader)?),
            Parameter::Choices => estimate.choices = estimate.choices.max(count(reader)?),
            Parameter::Nested if kind == JsonKind::Object => self.read_object(reader, false)?,
            _ => {
                reader.strings(name.as_bytes(), &mut |name, text| self.input.note(name, text))?;
                self.read_again(reader.since(start), start, which)?;
            }
        }
        Ok(())
    }

    /// For a `value` that counts as input like any other, and says something more. `start` is where it is.
    fn read_again(&mut self, value: &[u8], start: usize, which: Parameter) -> Result<(), BodyError> {
        let mut reader = JsonReader::new(value);
        match (which, reader.kind()) {
            // Only one of the two would be changed to ask for usage.
            (Parameter::StreamOptions, _) if self.stream_options.replace(start..start + value.len()).is_some() => {
                return Err(BodyError::BadValue { name: "stream_options", expected: "given once" });
            }
            (Parameter::Tier, JsonKind::Word) if value != b"null" => {
                return Err(BodyError::BadValue { name: "a tier", expected: "given by its name" });
            }
            (_, JsonKind::Word) => {}
            (Parameter::Tier, JsonKind::String) => {
                self.extras().add_tier(&String::from_utf8_lossy(&reader.string()?))?;
                // A speed beats a tier of capacity.
                self.order.tiers.sort_by_key(|tier| **tier != *"fast");
            }
            // Anthropic's `"default"` leaves the models to the provider.
            (Parameter::Fallbacks, JsonKind::String) => self.order.may_switch_model = true,
            (Parameter::Fallbacks | Parameter::Extras, JsonKind::Array | JsonKind::Object) => {
                self.order.may_switch_model |= which == Parameter::Fallbacks;
                self.extras().read(&mut reader)?;
            }
            (Parameter::Search, _) => self.extras().add_paid_tool(WEB_SEARCH)?,
            (Parameter::Tools, _) => self.runs_tools = true,
            (Parameter::PreviousResponse, JsonKind::String) if value.len() <= MAX_MODEL_LENGTH => {
                self.previous_response = Some(String::from_utf8_lossy(&reader.string()?).into());
                self.names_stored_context = true;
            }
            (Parameter::Stored | Parameter::PreviousResponse, _) | (Parameter::Prompt, JsonKind::Object) => {
                self.names_stored_context = true
            }
            _ => {}
        }
        Ok(())
    }
}

fn model(reader: &mut JsonReader) -> Result<Option<Box<str>>, BodyError> {
    let invalid = BodyError::BadValue { name: "model", expected: "a string of at most 256 bytes" };
    match reader.kind() {
        JsonKind::String => {
            let name = reader.string()?;
            let name = str::from_utf8(&name).ok().filter(|name| name.len() <= MAX_MODEL_LENGTH);
            name.map(|name| Some(name.into())).ok_or(invalid)
        }
        JsonKind::Word if reader.word()? == b"null" => Ok(None),
        _ => Err(invalid),
    }
}

/// Some servers take `1` or `"true"` for true, and others for a mistake.
fn flag(reader: &mut JsonReader, name: &'static str) -> Result<bool, BodyError> {
    match reader.word() {
        Ok(b"true") => Ok(true),
        Ok(b"false" | b"null") => Ok(false),
        _ => Err(BodyError::BadValue { name, expected: "true or false" }),
    }
}

/// `None` unless it is at least 1. Some servers take -1 for "no limit".
fn count(reader: &mut JsonReader) -> Result<Option<u64>, BodyError> {
    let number = match reader.kind() {
        JsonKind::Word => json_number(reader.word()?),
        JsonKind::String => json_number(&reader.string()?),
        JsonKind::Object | JsonKind::Array => reader.skip().map(|()| None)?,
    };
    Ok(number.filter(|&number| number >= 1.).map(|number| number.ceil() as u64))
}
