//! `set_headers`: headers that the gateway sets or removes on a request.

use std::collections::HashSet;
use std::env;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::named_files::NamedFiles;
use crate::config::declaration::{Declaration, declare};
use crate::config::diagnostics::quoted;
use crate::config::shape::{self, ValueShape};
use crate::config::yaml::Entry;
use crate::config::{ConfigError, notation};
use crate::policy::request::{Facts, Field, read_alike};

const NOT_A_VALUE: &str = "a header's value is one line, without control characters";

/// Each name comes once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SetHeaders(pub Vec<(HeaderName, HeaderSource)>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeaderSource {
    /// Marked as sensitive, so that `Debug` does not show it.
    Fixed(HeaderValue),
    Field {
        field: Field,
        prefix: Box<str>,
    },
    Removed,
}

/// What `set_headers` comes to for one request. A header without a value is removed.
#[derive(Clone, Debug, Default)]
pub struct HeaderEdits(pub Vec<(HeaderName, Option<HeaderValue>)>);

/// Whether a header says how a message is delimited or its connection is used.
pub fn frames_message(name: &HeaderName) -> bool {
    let framing = ["connection", "content-length", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"];
    framing.contains(&name.as_str())
}

impl SetHeaders {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The request fields that it reads.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.0.iter().filter_map(|(_, source)| match source {
            HeaderSource::Field { field, .. } => Some(field),
            HeaderSource::Fixed(_) | HeaderSource::Removed => None,
        })
    }

    /// The headers whose values do not depend on a request.
    pub fn fixed(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        self.0.iter().filter_map(|(name, source)| match source {
            HeaderSource::Fixed(value) => Some((name.clone(), value.clone())),
            HeaderSource::Field { .. } | HeaderSource::Removed => None,
        })
    }

    pub fn resolve(&self, facts: &Facts) -> HeaderEdits {
        HeaderEdits(self.0.iter().map(|(name, source)| (name.clone(), source.value(facts))).collect())
    }
}

impl HeaderSource {
    /// A field that is missing, ambiguous or unfit for a header gives no value.
    fn value(&self, facts: &Facts) -> Option<HeaderValue> {
        let (field, prefix) = match self {
            Self::Fixed(value) => return Some(value.clone()),
            Self::Removed => return None,
            Self::Field { field, prefix } => (field, prefix.as_bytes()),
        };
        let text = match field {
            // The whole address, not the range under which it is counted.
            Field::Ip => facts.ip().to_string().into_bytes().into(),
            _ => facts.key_value(field).ok()??,
        };
        HeaderValue::try_from([prefix, &text].concat()).ok()
    }
}

impl HeaderEdits {
    pub fn apply(self, headers: &mut HeaderMap) {
        let forged: Vec<_> = headers.keys().filter(|sent| self.covers(sent)).cloned().collect();
        for name in forged {
            headers.remove(name);
        }
        headers.extend(self.0.into_iter().filter_map(|(name, value)| Some((name, value?))));
    }

    /// Whether a client's header of this name must go.
    pub fn covers(&self, sent: &HeaderName) -> bool {
        self.0.iter().any(|(name, _)| read_alike(name, sent))
    }
}

declare! {
    struct HeaderSourceFields {
        /// The request field that gives the value.
        from = field();
        /// The environment variable that holds the value.
        env = text();
        /// The file that holds the value.
        file = text();
        /// Text to put before the value.
        prefix = text();
    }

    struct SecretSourceFields {
        /// The environment variable that holds it.
        env = text();
        /// The file that holds it.
        file = text();
    }
}

pub fn shape() -> ValueShape {
    let written_out = shape::text().with("type", ["string", "number", "boolean", "null"]);
    shape::map_of(shape::either(written_out, HeaderSourceFields::as_record())).or_null().named("set_headers")
}

pub fn read(entry: Entry, files: &mut NamedFiles) -> Option<SetHeaders> {
    if entry.is_null() {
        return Some(SetHeaders::default());
    }
    let mut seen = HashSet::new();
    let read_header = |header: Entry| {
        let name = notation::header_name(header.name).map_err(|flaw| header.reject_unknown(flaw.fix)).ok()?;
        let fix = match name.as_str() {
            "host" => "an upstream's host_header chooses it",
            _ if frames_message(&name) => "it frames the message, so only the gateway writes it",
            _ if !seen.insert(name.clone()) => "it is named twice, in different letter case",
            _ => return Some((name, source(header, files)?)),
        };
        header.reject(format!("the header {name} can't be set"), fix);
        None
    };
    let fields = entry.fields("header names with values, as in {x-source: gateway}")?;
    let headers: Vec<_> = fields.into_iter().map(read_header).collect();
    headers.into_iter().collect::<Option<_>>().map(SetHeaders)
}

fn source(header: Entry, files: &mut NamedFiles) -> Option<HeaderSource> {
    if header.is_null() {
        return Some(HeaderSource::Removed);
    }
    if !header.is_map() {
        return written_out(header);
    }
    let record = HeaderSourceFields::record(header)?;
    let prefix = record.prefix().entry().map_or(Some(""), prefix)?;
    let origin = origin(&record)?;
    match origin.name {
        "from" => Some(HeaderSource::Field { field: origin.parse(copied_field)?, prefix: prefix.into() }),
        _ => kept_elsewhere(origin, prefix, files),
    }
}

/// A secret that is written out, or is in a variable or a file.
pub fn secret_shape() -> ValueShape {
    shape::either(shape::text(), SecretSourceFields::as_record())
}

/// The value of the header that carries a secret.
pub fn read_secret(entry: Entry, prefix: &str, files: &mut NamedFiles) -> Option<HeaderSource> {
    if !entry.is_map() {
        written_out(entry)?;
        let key = entry.text()?;
        if key.starts_with('$') || (is_variable(key) && key.contains("_KEY")) {
            return entry.fail("this looks like the name of a variable", "write {env: NAME}");
        }
        return fixed(prefix, key).map(Some).unwrap_or_else(|fix| entry.fail("can't use the key", fix));
    }
    let record = SecretSourceFields::record(entry)?;
    match (record.env().entry(), record.file().entry()) {
        (Some(origin), None) | (None, Some(origin)) => kept_elsewhere(origin, prefix, files),
        _ => entry.expected("one of env and file"),
    }
}

/// `origin` is `env` or `file`.
fn kept_elsewhere(origin: Entry, prefix: &str, files: &mut NamedFiles) -> Option<HeaderSource> {
    match origin.name {
        "env" => {
            let name = origin.text()?;
            let value = env::var(name).map_err(|_| "set it for this process").and_then(|value| fixed(prefix, &value));
            // A secret may have been written in place of the name.
            if !is_variable(name) {
                origin.conceal();
            }
            let shown = if is_variable(name) { quoted(name) } else { origin.shown() };
            value.map(Some).unwrap_or_else(|fix| origin.fail(format!("can't use the variable {shown}"), fix))
        }
        // Or in place of the path.
        _ if origin.text().is_some_and(|it| it.len() >= 20 && !it.contains(['/', '.']))
            && !files.path(origin)?.exists() =>
        {
            origin.conceal();
            origin.fail("there is no such file", "give the path of a file that holds the value")
        }
        _ => files.read(origin, |value| fixed(prefix, value)),
    }
}

fn is_variable(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}

fn written_out(header: Entry) -> Option<HeaderSource> {
    header.conceal();
    let text = header.text()?;
    if text.contains("${") {
        return header.fail("nothing in this file is expanded", "write {env: NAME}, with a prefix if need be");
    }
    sensitive(text).or_else(|| header.fail(format!("invalid value for {}", header.name), NOT_A_VALUE))
}

fn prefix(entry: Entry<'_>) -> Option<&str> {
    let text = entry.text()?;
    sensitive(text).map(|_| text).or_else(|| entry.fail("invalid prefix", NOT_A_VALUE))
}

/// The one of `from`, `env` and `file` that is there.
fn origin<'a>(record: &HeaderSourceFields<'a>) -> Option<Entry<'a>> {
    let mut given = [record.from(), record.env(), record.file()].into_iter().filter_map(|declared| declared.entry());
    let first = given.next();
    for extra in given {
        extra.reject(format!("{} is a second source of the value", extra.name), "keep one of from, env and file");
    }
    first.or_else(|| record.lacks("a source of the value", "add from, env or file"))
}

fn copied_field(text: &str) -> Result<Field, ConfigError> {
    match notation::field(text)? {
        Field::Param(_) => {
            Err(ConfigError::new(format!("unusable field {}", quoted(text)), "only rules have parameters"))
        }
        field => Ok(field),
    }
}

/// Files and variables often end with a line break that is not part of the secret.
fn fixed(prefix: &str, value: &str) -> Result<HeaderSource, &'static str> {
    match value.trim() {
        "" => Err("it is empty"),
        value if prefix.ends_with(' ') && value.starts_with(prefix) => sensitive(value).ok_or(NOT_A_VALUE),
        value => sensitive(&format!("{prefix}{value}")).ok_or(NOT_A_VALUE),
    }
}

fn sensitive(text: &str) -> Option<HeaderSource> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(HeaderSource::Fixed(value))
}
