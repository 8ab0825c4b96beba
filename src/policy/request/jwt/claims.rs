//! What a token with a good signature says.

use std::borrow::Cow;
use std::iter;
use std::ops::Range;
use std::time::Duration;

use serde_json::{Map, Value};

use super::Rejection;
use crate::policy::request::field::Values;

/// Claims that hold several words in one string (RFC 8693, section 4.2). `scp` is Microsoft's name for `scope`.
const WORD_LISTS: [&str; 2] = ["scope", "scp"];

#[derive(Debug)]
pub struct Claims {
    all: Map<String, Value>,
    /// From `nbf` up to `exp`, in seconds since 1970.
    lifetime: Range<f64>,
}

impl Claims {
    /// `None` if `nbf` or `exp` is there but is no number. Both are moved outwards by `leeway`.
    pub(super) fn new(all: Map<String, Value>, leeway: Duration) -> Option<Self> {
        let time = |name, absent| all.get(name).map_or(Some(absent), Value::as_f64);
        let leeway = leeway.as_secs_f64();
        let lifetime = time("nbf", f64::NEG_INFINITY)? - leeway..time("exp", f64::INFINITY)? + leeway;
        Some(Self { all, lifetime })
    }

    /// Claims that no token has had to vouch for.
    pub fn given(all: Map<String, Value>) -> Self {
        Self { all, lifetime: f64::NEG_INFINITY..f64::INFINITY }
    }

    pub(super) fn hold_at(&self, seconds: f64) -> Result<(), Rejection> {
        let rejection = if seconds < self.lifetime.start { Rejection::Early } else { Rejection::Expired };
        self.lifetime.contains(&seconds).then_some(()).ok_or(rejection)
    }

    /// Amazon Cognito's access tokens have no `aud`, and name their application in `client_id`.
    pub(super) fn is_for_any(&self, audiences: &[String]) -> bool {
        let accepted = |named: &Value| audiences.iter().any(|audience| named == audience);
        match self.all.get("aud").or_else(|| self.all.get("client_id")) {
            Some(Value::Array(list)) => list.iter().any(accepted),
            single => single.is_some_and(accepted),
        }
    }

    pub fn subject(&self) -> Option<&str> {
        self.all.get("sub")?.as_str()
    }

    /// The claim's value, or each of them if it is a list. A scope gives its whole text, and each of its words.
    pub fn values(&self, name: &str) -> Values<'_> {
        match find(&self.all, name) {
            Some(Value::Array(list)) => list.iter().filter_map(text).collect(),
            Some(Value::String(scope)) if WORD_LISTS.contains(&name) && scope.contains(' ') => {
                iter::once(&**scope).chain(scope.split_ascii_whitespace()).map(|it| it.as_bytes().into()).collect()
            }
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
