//! What a request is counted under.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::config::MeterSettings;
use crate::policy::request::{Account, Conflict, Facts, Field, Reading, abridged};
use crate::telemetry::write_json_line;

/// How the label of a meter by server ends, until a server has answered.
const NO_SERVER: &str = r#""server":null}"#;

/// A meter's name, and then the request's `by` values as a JSON object: `api{"account":"acme"}`.
///
/// That of the history has no meter's name. It refers to no settings, so it stays true across a reload and at another gateway.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label(SmallVec<[u8; 64]>);

impl Label {
    /// `None` if the meter does not count this request.
    pub fn of(meter: &MeterSettings, facts: &Facts) -> Option<Self> {
        // As with rules, a descriptor is matched only by a condition that names its domain.
        if facts.descriptor().is_some() && !meter.matching.fields().any(|field| *field == Field::Domain) {
            return None;
        }
        let reading = facts.readings().find(|&reading| meter.matching.holds(reading))?;
        let mut label = Self(SmallVec::from_slice(meter.name.as_bytes()));
        label.push("{");
        for (position, field) in meter.by.iter().enumerate() {
            label.push(if position == 0 { "\"" } else { ",\"" });
            label.push_name(field);
            match value(field, meter, reading) {
                Some(value) => {
                    label.push("\":\"");
                    label.push_value(&facts.identity().redaction.show(field, &value));
                    label.push("\"");
                }
                None => label.push("\":null"),
            }
        }
        if meter.by_server {
            label.push(if meter.by.is_empty() { "" } else { "," });
            label.push(NO_SERVER);
        } else {
            label.push("}");
        }
        Some(label)
    }

    /// What the history counts a request under. `None` if it has no account.
    pub fn of_account(facts: &Facts) -> Option<Self> {
        let (account, redaction) = (facts.account()?, &facts.identity().redaction);
        let mut label = Self(SmallVec::from_slice(b"{\"account\":\""));
        label.push_value(&redaction.show(&Field::Account, account.id().as_bytes()));
        label.push("\"}");
        if let Some(parent) = account.column(Account::PARENT) {
            label.add("parent", &redaction.show(&Field::AccountColumn(Account::PARENT.into()), parent.as_bytes()));
        }
        if let Some(model) = facts.body.as_ref().and_then(|body| body.model()) {
            label.add("model", &redaction.show(&Field::Model, model.as_bytes()));
        }
        Some(label)
    }

    pub fn is_of_history(&self) -> bool {
        self.0.starts_with(b"{")
    }

    /// With the server's name, if it is the history's or that of a meter by server.
    pub fn served_by(&self, server: Option<&str>) -> Cow<'_, Self> {
        let mut label = Cow::Borrowed(self);
        match (server, self.0.strip_suffix(NO_SERVER.as_bytes())) {
            (Some(server), _) if self.is_of_history() => label.to_mut().add("server", server),
            (Some(server), Some(start @ [.., b'{' | b','])) => {
                let label = label.to_mut();
                label.0.truncate(start.len());
                label.push("\"server\":\"");
                label.push_value(server);
                label.push("\"}");
            }
            _ => {}
        }
        label
    }

    /// Gives it one more value. It must have one already.
    fn add(&mut self, name: &str, value: &str) {
        self.0.pop();
        [",\"", name, "\":\""].into_iter().for_each(|text| self.push(text));
        self.push_value(value);
        self.push("\"}");
    }

    /// A request's labels as one text, for whoever records a cost of it later. Each is a line.
    pub fn note(labels: &[Self]) -> Arc<str> {
        match labels {
            [label] => label.text().into(),
            labels => labels.iter().map(Self::text).collect::<Vec<_>>().join("\n").into(),
        }
    }

    /// Reads what [`Self::text`] gave. The text may have come from outside, and will be written into records.
    pub fn parse(text: &str) -> Option<Self> {
        let (meter, by) = text.split_at(text.find('{')?);
        serde_json::from_str::<BTreeMap<String, Option<String>>>(by).ok()?;
        (is_plain(meter) && !by.contains(char::is_control)).then(|| Self(text.as_bytes().into()))
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.0)
    }

    /// The meter's name and the JSON object.
    pub(super) fn parts(&self) -> (&[u8], &[u8]) {
        self.0.split_at(memchr::memchr(b'{', &self.0).unwrap_or(0))
    }

    /// A copy without spare room. A label that was built piece by piece may have twice its length.
    pub(super) fn compact(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }

    pub(super) fn heap_bytes(&self) -> usize {
        if self.0.spilled() { self.0.capacity() } else { 0 }
    }

    fn push_name(&mut self, field: &Field) {
        let (kind, name) = field.parts();
        self.push(kind);
        if let Some(name) = name {
            self.push(".");
            self.push(&escaped(name));
        }
    }

    fn push_value(&mut self, value: &str) {
        self.push(&escaped(&abridged(value)));
    }

    fn push(&mut self, text: &str) {
        self.0.extend_from_slice(text.as_bytes());
    }
}

fn value<'f>(field: &Field, meter: &MeterSettings, reading: Reading<'f, '_>) -> Option<Cow<'f, [u8]>> {
    let facts = reading.facts;
    match field {
        Field::Param(name) => meter.matching.capture(reading, name).map(|segment| segment.as_bytes().into()),
        // Sending a field twice must not take a request off the bill.
        _ => {
            facts.key_value(field).unwrap_or_else(|Conflict| facts.values(field).into_iter().find(|it| !it.is_empty()))
        }
    }
}

/// The text as it stands between the quotes of a JSON string.
pub fn escaped(text: &str) -> Cow<'_, str> {
    if is_plain(text) {
        return text.into();
    }
    let mut line = Vec::new();
    match (write_json_line(&mut line, &text), line.as_slice()) {
        (Ok(()), [b'"', inner @ .., b'"', b'\n']) => String::from_utf8_lossy(inner).into_owned().into(),
        _ => Cow::default(),
    }
}

/// Whether the text can stand in a JSON string as it is.
fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\')
}
