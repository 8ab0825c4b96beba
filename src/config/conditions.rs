//! Reads conditions, which rules and upstreams share.

use http::Method;
use http::header::AUTHORIZATION;
use serde_json::{Value, json};

use super::diagnostics::quoted;
use super::shape::{self, ValueShape};
use super::yaml::Entry;
use super::{ConfigError, notation};
use crate::policy::request::{Field, Redaction, canonical_authorization, canonical_host, is_fingerprint};
use crate::policy::rules::{
    Condition, PathPattern, PathSet, Patterns, Repeats, Test, TextSet, digest, fingerprint_of_pattern, is_digest,
};

pub fn shape() -> ValueShape {
    let patterns = || shape::text().with("type", ["string", "integer", "boolean"]).one_or_more().named("patterns");
    let prefixes: Vec<_> = notation::FIELD_PREFIXES.into_iter().filter(|&prefix| prefix != "param").collect();
    let prefixed = json!({format!(r"^({})\..+$", prefixes.join("|")): Value::from(patterns())});
    let tests = shape::object(notation::WHOLE_FIELDS.map(|(name, about)| patterns().property(name, about, false)));
    shape::json(tests.with("patternProperties", prefixed).named("tests").one_or_more().into()).named("condition")
}

pub fn read(entry: Entry, repeats: Repeats, redaction: &Redaction) -> Option<Condition> {
    let alternatives = entry.one_or_more(|alternative| {
        let fields = alternative.fields("fields with patterns, as in {method: POST, path: /login}")?;
        // An empty `match` says no more than an absent one. Anywhere else it would say the opposite.
        if fields.is_empty() && entry.name != "match" {
            return alternative
                .fail(format!("{} has no fields", entry.name), "remove it, or write {path: /**} for every request");
        }
        let tests: Vec<_> = fields.into_iter().map(|field| test(field, redaction)).collect();
        tests.into_iter().collect()
    })?;
    Some(Condition::new(alternatives, repeats))
}

fn test(entry: Entry, redaction: &Redaction) -> Option<Test> {
    let field = notation::field(entry.name).map_err(|flaw| entry.reject_unknown(flaw.fix)).ok()?;
    if matches!(field, Field::Param(_)) {
        entry.reject("a path parameter can only be a key", "to test the segment, write it into the path pattern");
        return None;
    }
    if redaction.hides(&field) {
        entry.conceal();
    }

    let mut written = Vec::new();
    let mut pattern = |item| {
        written.push(pattern_text(item)?);
        Some(item)
    };
    let patterns = match &field {
        Field::Ip => {
            let networks = entry.one_or_more(|item| pattern(item)?.parse(notation::network))?;
            Patterns::Addresses(networks.into_iter().collect())
        }
        Field::Path => Patterns::Paths(PathSet::new(entry.one_or_more(|item| pattern(item)?.parse(path))?.concat())),
        _ => {
            let mut texts = TextSet::default();
            entry.one_or_more(|item| pattern(item)?.parse(|text| add_text(&mut texts, &field, text)))?;
            Patterns::Texts(texts)
        }
    };
    Some(described(field, patterns, &written, redaction))
}

/// A test of a field whose values are compared as they are.
pub fn text_test(field: Field, written: &[&str], redaction: &Redaction) -> Test {
    let mut texts = TextSet::default();
    written.iter().for_each(|pattern| texts.insert(pattern.as_bytes()));
    described(field, Patterns::Texts(texts), written, redaction)
}

fn described(field: Field, patterns: Patterns, written: &[&str], redaction: &Redaction) -> Test {
    let is_secret = redaction.hides(&field);
    let show = |&text: &&str| if is_secret && text != "*" { fingerprint_of_pattern(text) } else { text.to_owned() };
    let digested = is_secret.then(|| written.iter().map(|text| digested(&field, text)).collect());
    Test { shown: written.iter().map(show).collect(), digested, field, patterns }
}

/// Only an exact value has a digest. A range, a path or a pattern with a star stays as it is.
fn digested(field: &Field, text: &str) -> String {
    match field {
        _ if text.contains('*') || is_digest(text.to_ascii_lowercase().as_bytes()) => text.to_owned(),
        Field::Ip | Field::Path | Field::Host | Field::Method => text.to_owned(),
        Field::Header(name) if name == AUTHORIZATION => digest(&canonical_authorization(text.as_bytes())),
        _ => digest(text.as_bytes()),
    }
}

/// Other YAML tools would rewrite a bare `1.10` as `1.1`, so it is not trusted to be text.
fn pattern_text(item: Entry<'_>) -> Option<&str> {
    let is_fractional = |text: &str| text.contains(['.', 'e', 'E']) && text.parse::<f64>().is_ok();
    if item.unquoted().is_some_and(is_fractional) {
        let problem = format!("YAML reads {} in {} as a number", item.shown(), item.name.escape_debug());
        return item.fail(problem, "put it in quotes");
    }
    item.text()
}

fn path(text: &str) -> Result<Vec<PathPattern>, ConfigError> {
    PathPattern::parse(text).map_err(|fault| ConfigError::new(format!("invalid pattern {}", quoted(text)), fault))
}

/// Brings the pattern into the form in which requests give the field.
fn add_text(texts: &mut TextSet, field: &Field, text: &str) -> Result<(), ConfigError> {
    let invalid = |fix| Err(ConfigError::new(format!("invalid pattern {}", quoted(text)), fix));
    match field {
        Field::Host => {
            let host = canonical_host(text);
            let name = host.strip_prefix("*.").unwrap_or(&host);
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.[]:".contains(&byte);
            if text != "*" && (name.is_empty() || text.contains('/') || !name.bytes().all(is_allowed)) {
                return invalid("write api.example.com or \"*.example.com\", in ASCII, with no scheme or path");
            }
            texts.insert(host.as_bytes());
        }
        Field::Method => {
            let method = text.to_ascii_uppercase();
            if method.contains('|') || method.parse::<Method>().is_err() {
                return invalid("write one method, or a list such as [GET, POST]");
            }
            if method == "GET" {
                texts.insert(b"HEAD");
            }
            texts.insert(method.as_bytes());
        }
        _ if is_fingerprint(text) => return invalid("that is a log's fingerprint; write all 64 digits of the digest"),
        _ if is_digest(text.to_ascii_lowercase().as_bytes()) => texts.insert(text.to_ascii_lowercase().as_bytes()),
        Field::Header(name) if name == AUTHORIZATION => texts.insert(&canonical_authorization(text.as_bytes())),
        _ => texts.insert(text.as_bytes()),
    }
    Ok(())
}
