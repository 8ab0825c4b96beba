//! A route's input: the parameters of its query, or the fields of its JSON body.
//!
//! Serde is not used, because its errors repeat the faulty value, which may be a secret. An unknown name is an error,
//! since ignoring a misspelt one would answer another question than the one asked.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::answer::AdminError;
use crate::config;
use crate::counters::wall_clock;
use crate::policy::ClientId;
use crate::policy::algorithm::{DAY, Millis};

const LONGEST_BODY: usize = 64 * 1024;
pub const LONGEST_PAGE: usize = 1_000;
const LONGEST_REASON: usize = 500;
const LONGEST_DECREE: Millis = 366 * DAY;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Declares a struct that is read from the `Query` or the `Body`. Each field is given a [`Shape`], from which its
/// schema, its reader and its errors follow. Its doc comment describes it in the OpenAPI document.
macro_rules! input {
    (struct $name:ident in $place:ident { $($(#[doc = $doc:literal])* $field:ident: $type:ty = $shape:expr,)+ }) => {
        pub struct $name {
            $($(#[doc = $doc])* $field: $type,)+
        }

        impl $crate::admin::input::Input for $name {
            fn describe() -> Option<($crate::admin::input::Place, serde_json::Value)> {
                let mut object = serde_json::json!({"type": "object", "properties": {}, "additionalProperties": false});
                $($crate::admin::input::Shape::<$type>::describe($shape, stringify!($field), concat!($($doc),*), &mut object);)+
                Some(($crate::admin::input::Place::$place, object))
            }

            fn read(given: &serde_json::Value) -> Result<Self, $crate::admin::answer::AdminError> {
                Ok(Self { $($field: $crate::admin::input::Shape::<$type>::read($shape, stringify!($field), given)?,)+ })
            }
        }
    };
}
pub(super) use input;

#[derive(Clone, Copy)]
pub enum Place {
    Query,
    Body,
}

/// Implemented by [`input!`].
pub trait Input: Sized {
    /// Where it is, and its schema.
    fn describe() -> Option<(Place, Value)>;
    fn read(given: &Value) -> Result<Self, AdminError>;
}

/// A route that takes nothing ignores the query and the body.
impl Input for () {
    fn describe() -> Option<(Place, Value)> {
        None
    }

    fn read(_: &Value) -> Result<Self, AdminError> {
        Ok(())
    }
}

pub async fn read<I: Input>(query: &str, body: Incoming) -> Result<I, AdminError> {
    I::read(&match I::describe() {
        None => Value::Null,
        Some((Place::Query, schema)) => parse_query(query, &schema["properties"])?,
        Some((Place::Body, schema)) => match read_body(body).await? {
            body if body.trim_ascii().is_empty() && schema["required"].is_null() => json!({}),
            body => parse_body(&body, &schema["properties"])?,
        },
    })
}

/// Gives the object that a body with the same meaning would be.
fn parse_query(query: &str, known: &Value) -> Result<Value, AdminError> {
    let mut given = Map::new();
    for (name, text) in form_urlencoded::parse(query.as_bytes()) {
        let unknown = || AdminError::bad_request(format!("Unknown parameter. This route takes {}.", names(known)));
        let kind = &known.get(&*name).ok_or_else(unknown)?["type"];
        let value = text.parse::<u64>().ok().filter(|_| kind == "integer").map_or_else(|| text.into(), Value::from);
        match given.get_mut(&*name) {
            Some(Value::Array(values)) => values.push(value),
            Some(_) => return Err(AdminError::bad_request(format!("{name} may be given only once."))),
            None => drop(given.insert(name.into(), if kind == "array" { json!([value]) } else { value })),
        }
    }
    Ok(given.into())
}

fn parse_body(body: &[u8], known: &Value) -> Result<Value, AdminError> {
    let (text, is_malformed) = encoding_rs::UTF_8.decode_with_bom_removal(body);
    Err(AdminError::bad_request(match serde_json::from_str(&text) {
        _ if is_malformed => "The body is not JSON: it is not UTF-8.".to_owned(),
        Ok(Value::Object(given)) if given.keys().all(|name| known.get(name).is_some()) => return Ok(given.into()),
        Ok(Value::Object(_)) => format!("Unknown field. This route takes {}.", names(known)),
        Ok(_) => format!("The body must be a JSON object with {}.", names(known)),
        Err(error) => format!("The body is not JSON: {error}."),
    }))
}

fn names(known: &Value) -> String {
    known.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect::<Vec<_>>().join(", ")
}

async fn read_body(body: Incoming) -> Result<Bytes, AdminError> {
    match timeout(BODY_TIMEOUT, Limited::new(body, LONGEST_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => {
            Err(AdminError::new(StatusCode::PAYLOAD_TOO_LARGE, "The body may have 64 KiB at most."))
        }
        Ok(Err(_)) => Err(AdminError::bad_request("The body is malformed or incomplete.")),
        Err(_) => Err(AdminError::new(StatusCode::REQUEST_TIMEOUT, "The body did not arrive in time.")),
    }
}

/// What one field or parameter may be. It is required, unless a method says otherwise. A `null` counts as absent.
pub struct Shape<T> {
    schema: Value,
    is_required: bool,
    takes_null: bool,
    reader: Box<ReadValue<T>>,
}

/// Is given the field's name, and its value if it has one.
type ReadValue<T> = dyn Fn(&str, Option<&Value>) -> Result<T, AdminError>;

impl<T: 'static> Shape<T> {
    /// `expected` completes "NAME must be".
    pub fn new(schema: Value, expected: impl Display, parse: impl Fn(&Value) -> Option<T> + 'static) -> Self {
        let expected = expected.to_string();
        let reader = move |name: &str, value: Option<&Value>| match value {
            Some(value) => parse(value).ok_or_else(|| AdminError::bad_request(format!("{name} must be {expected}."))),
            None => Err(AdminError::bad_request(format!("{name} is missing. It must be {expected}."))),
        };
        Self { schema, is_required: true, takes_null: false, reader: Box::new(reader) }
    }

    pub fn optional(self) -> Shape<Option<T>> {
        self.wrapped(|read, name, value| value.map(|value| read(name, Some(value))).transpose())
    }

    /// `None` if it is absent, and `Some(None)` if it is `null`.
    pub fn or_null(mut self) -> Shape<Option<Option<T>>> {
        self.schema["type"] = json!([self.schema["type"], "null"]);
        let shape = self.wrapped(|read, name, value| {
            value.map(|value| (!value.is_null()).then(|| read(name, Some(value))).transpose()).transpose()
        });
        Shape { takes_null: true, ..shape }
    }

    /// The `default` is written as a caller would write it.
    pub fn or(mut self, default: impl Into<Value>) -> Self {
        let default = default.into();
        self.schema["default"] = default.clone();
        self.wrapped(move |read, name, value| read(name, value.or(Some(&default))))
    }

    /// For a field that only some calls use: the handler decides whether its fault, or its absence, matters.
    pub fn if_used(self) -> Shape<Result<T, AdminError>> {
        self.wrapped(|read, name, value| Ok(read(name, value)))
    }

    /// Replaces the usual words for its absence.
    pub fn if_missing(self, say: &'static str) -> Self {
        let shape =
            self.wrapped(move |read, name, value| read(name, Some(value.ok_or_else(|| AdminError::bad_request(say))?)));
        Self { is_required: true, ..shape }
    }

    fn wrapped<U>(
        self,
        wrap: impl Fn(&ReadValue<T>, &str, Option<&Value>) -> Result<U, AdminError> + 'static,
    ) -> Shape<U> {
        let Self { schema, reader, .. } = self;
        Shape {
            schema,
            is_required: false,
            takes_null: false,
            reader: Box::new(move |name, value| wrap(&*reader, name, value)),
        }
    }

    pub fn read(self, field: &str, given: &Value) -> Result<T, AdminError> {
        let name = field.trim_start_matches("r#");
        (self.reader)(name, given.get(name).filter(|value| self.takes_null || !value.is_null()))
    }

    /// Adds the field to the schema of its `object`.
    pub fn describe(mut self, field: &str, doc: &str, object: &mut Value) {
        let name = field.trim_start_matches("r#");
        if !doc.is_empty() {
            self.schema["description"] = doc.trim().into();
        }
        if self.is_required {
            object["required"] =
                object["required"].as_array().into_iter().flatten().cloned().chain([name.into()]).collect();
        }
        object["properties"][name] = self.schema;
    }
}

pub fn text_as<T: 'static>(expected: impl Display, parse: impl Fn(&str) -> Option<T> + 'static) -> Shape<T> {
    Shape::new(json!({"type": "string"}), expected, move |value| parse(value.as_str()?))
}

/// A text that parses as a `T`, which may be a `String`.
pub fn text<T: FromStr + 'static>(expected: &str) -> Shape<T> {
    text_as(expected, |text| text.parse().ok())
}

pub fn trimmed_text(longest: usize) -> Shape<String> {
    text_as(format!("a text of 1 to {longest} bytes"), move |text| {
        Some(text.trim().to_owned()).filter(|text| (1..=longest).contains(&text.len()))
    })
}

pub fn client_id() -> Shape<ClientId> {
    text("32 hexadecimal digits, as in the access log")
}

pub fn texts_as<T: 'static>(expected: &str, parse: fn(&str) -> Option<T>) -> Shape<Vec<T>> {
    Shape::new(json!({"type": "array", "items": {"type": "string"}}), expected, move |list| {
        list.as_array()?.iter().map(|item| parse(item.as_str()?)).collect()
    })
}

pub fn whole_number(least: usize, expected: &str) -> Shape<usize> {
    Shape::new(json!({"type": "integer", "minimum": least}), expected, move |value| {
        value.as_u64()?.try_into().ok().filter(|number| *number >= least)
    })
}

pub fn one_of<T: Clone + 'static, const N: usize>(choices: [(&'static str, T); N]) -> Shape<T> {
    let names = choices.each_ref().map(|(name, _)| *name).to_vec();
    let expected = names.split_last().map(|(last, others)| format!("{} or {last}", others.join(", ")));
    Shape::new(json!({"type": "string", "enum": names}), expected.unwrap_or_default(), move |value| {
        choices.iter().find(|(name, _)| value == name).map(|(_, choice)| choice.clone())
    })
}

pub fn reason() -> Shape<String> {
    text_as(format!("a text of up to {LONGEST_REASON} characters"), |reason| {
        (reason.chars().count() <= LONGEST_REASON).then(|| reason.to_owned())
    })
}

pub fn expiry() -> Shape<Millis> {
    let expected =
        "a time to come, as in \"2030-01-31T00:00:00Z\" or \"2030-01-31\", or a length of time, as in \"30d\"";
    text_as(expected, |text| {
        let now = wall_clock();
        let date = text.parse::<Date>().ok().filter(|date| date.to_string() == text);
        let time = text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(date?.into()).ok());
        let expires = match time {
            Some(time) => time.as_millisecond().try_into().ok()?,
            None => now + config::duration(text).ok()?,
        };
        (expires > now).then_some(expires)
    })
}

/// How long a ban or an override lasts.
pub fn length_of_time() -> Shape<Millis> {
    let expected = "a length of time up to 366 days, as in \"1h\", or a number of seconds";
    Shape::new(json!({"type": ["string", "integer"]}), expected, |value| {
        let length =
            value.as_str().map_or_else(|| value.as_u64()?.checked_mul(1000), |text| config::duration(text).ok());
        length.filter(|length| (1..=LONGEST_DECREE).contains(length))
    })
}

pub fn key_values() -> Shape<Vec<String>> {
    let expected = "a text, or a list with one for each field of the rule's key";
    Shape::new(json!({"type": ["string", "array"], "items": {"type": "string"}}), expected, |key| {
        let values = key.as_array().map_or(std::slice::from_ref(key), Vec::as_slice);
        values.iter().map(|value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)).collect()
    })
}

pub fn page_size() -> Shape<usize> {
    let schema = json!({"type": "integer", "minimum": 1, "maximum": LONGEST_PAGE});
    let size = |value: &Value| value.as_u64()?.try_into().ok().filter(|size| (1..=LONGEST_PAGE).contains(size));
    Shape::new(schema, format!("a number from 1 to {LONGEST_PAGE}"), size).or(100)
}
