//! What a token with a good signature says.

use std::borrow::Cow;
use std::ops::Range;

use serde_json::{Map, Value};

use super::Rejection;
use crate::request::facts::Values;

#[derive(Debug)]
pub struct Claims {
    all: Map<String, Value>,
    /// From `nbf` up to `exp`, in seconds since 1970.
    lifetime: Range<f64>,
}

impl Claims {
    /// `None` if `nbf` or `exp` is there but is no number.
    pub(super) fn new(all: Map<String, Value>) -> Option<Self> {
        let time = |name, absent| all.get(name).map_or(Some(absent), Value::as_f64);
        let lifetime = time("nbf", f64::NEG_INFINITY)?..time("exp", f64::INFINITY)?;
        Some(Self { all, lifetime })
    }

    pub(super) fn hold_at(&self, seconds: f64) -> Result<(), Rejection> {
        let rejection = if seconds < self.lifetime.start { Rejection::Early } else { Rejection::Expired };
        self.lifetime.contains(&seconds).then_some(()).ok_or(rejection)
    }

    /// The claim's value, or each of them if it is a list.
    pub fn values(&self, name: &str) -> Values<'_> {
        match find(&self.all, name) {
            Some(Value::Array(list)) => list.iter().filter_map(text).collect(),
            single => single.and_then(text).into_iter().collect(),
        }
    }

    /// A list counts as one value, its JSON text.
    pub fn key_value(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        find(&self.all, name).filter(|value| value.as_array().is_none_or(|list| !list.is_empty())).and_then(text)
    }
}

/// A dot reaches into an object, but may also be part of a name such as `https://example.com/plan`.
fn find<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let nested = |(dot, _)| find(object.get(&name[..dot])?.as_object()?, &name[dot + 1..]);
    object.get(name).or_else(|| name.match_indices('.').find_map(nested))
}

fn text(value: &Value) -> Option<Cow<'_, [u8]>> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.as_bytes().into()),
        other => Some(other.to_string().into_bytes().into()),
    }
}
