//! What rules know of a request's body.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Conflict, Values};
use crate::policy::pricing::{Order, Tariff, Unpriced};

/// How an object appears to a condition: it is present, and equals no text that a client would send.
const OBJECT: &[u8] = b"{}";

#[derive(Debug, Default)]
pub struct BodyFacts {
    pub fields: BodyFields,
    pub model: Option<Box<str>>,
    pub call: TokenUse,
    /// Set if a model call's tokens are counted.
    pub order: Option<Arc<Order>>,
    /// The order at the configuration's `prices`, if there are any.
    pub tariff: Option<Result<Arc<Tariff>, Unpriced>>,
    /// A caller of the decision service has said what the request costs.
    pub has_stated_cost: bool,
}

/// Sorted by name. Only those that some rule reads are here.
pub type BodyFields = Vec<BodyField>;

#[derive(Debug)]
pub struct BodyField {
    /// What follows `body.`.
    name: Box<str>,
    values: BodyValues,
    /// The only text as it is counted, if the field is an email address.
    email: Option<Box<[u8]>>,
}

impl BodyField {
    pub fn new(name: &str, values: BodyValues) -> Self {
        let email = match &values.texts[..] {
            [text] => counted_email(name, text).map(Into::into),
            _ => None,
        };
        Self { name: name.into(), values, email }
    }
}

/// A login takes an email address in any letter case, and often with spaces around it, so those share a counter.
/// `None` if the field of this name is no address.
pub fn counted_email(name: &str, text: &[u8]) -> Option<Vec<u8>> {
    let is_email = name.as_bytes().windows("email".len()).any(|part| part.eq_ignore_ascii_case(b"email"));
    is_email.then(|| String::from_utf8_lossy(text).trim().to_lowercase().into_bytes())
}

#[derive(Clone, Debug, Default)]
pub struct BodyValues {
    /// Each comes once.
    pub texts: Vec<Box<[u8]>>,
    pub has_object: bool,
}

/// What a request is to a rule that counts tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TokenUse {
    /// The door does not know where the request goes.
    #[default]
    Unknown,
    /// It is not for a model API, the provider charges nothing for it, or it is listed as `unmetered`.
    Free,
    Unmeterable,
    /// It could be metered over plain HTTP.
    WebSocket,
    Metered,
}

impl BodyFacts {
    /// The values of `body.NAME`.
    pub fn values(&self, name: &str) -> Values<'_> {
        let Some(BodyField { values: BodyValues { texts, has_object }, .. }) = self.find(name) else {
            return Values::new();
        };
        texts.iter().map(AsRef::as_ref).chain(has_object.then_some(OBJECT)).map(Cow::from).collect()
    }

    /// The one value under which `body.NAME` is counted.
    pub fn key_value(&self, name: &str) -> Result<Option<Cow<'_, [u8]>>, Conflict> {
        let Some(BodyField { values, email, .. }) = self.find(name) else { return Ok(None) };
        match (&values.texts[..], values.has_object) {
            ([], false) => Ok(None),
            ([text], false) => Ok(Some(email.as_deref().unwrap_or(text).into())),
            _ => Err(Conflict),
        }
    }

    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// The bytes that the fields' values take.
    pub fn size(&self) -> usize {
        self.fields.iter().flat_map(|field| field.values.texts.iter().chain(&field.email)).map(|text| text.len()).sum()
    }

    fn find(&self, name: &str) -> Option<&BodyField> {
        self.fields.binary_search_by(|field| (*field.name).cmp(name)).ok().map(|index| &self.fields[index])
    }
}
