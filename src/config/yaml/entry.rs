//! Typed reading of the tree.
//!
//! A reader that finds a fault reports it to the file and returns `None`, and its caller goes on with the other
//! fields, so that one run finds every fault. What is read from a file with faults is thrown away.

use std::ops::RangeInclusive;
use std::slice;
use std::time::Duration;

use foldhash::HashMap;

use super::File;
use super::tree::{Node, Value};
use crate::config::diagnostics::{Place, quoted, suggestion};
use crate::config::{ConfigError, notation};

const HIDDEN: &str = "(hidden)";

/// A value, and the field that it belongs to.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub file: &'a File,
    key: &'a Node,
    node: &'a Node,
}

impl<'a> Entry<'a> {
    /// The top of each of the file's documents.
    pub fn documents(file: &'a File) -> impl Iterator<Item = Self> {
        file.documents.iter().map(move |node| Self { name: "the file", file, key: node, node })
    }

    pub fn line(self) -> usize {
        self.node.span.start.line
    }

    /// `FILE:LINE`
    pub fn location(self) -> String {
        format!("{}:{}", self.file.name, self.line())
    }

    /// For a fault that is found after the file has been read.
    pub fn place(self) -> Place {
        Place { file: self.file.name.clone(), line: self.line(), column: self.node.span.start.column + 1 }
    }

    /// Whether it is a map with this field. Reports nothing.
    pub fn has_field(self, name: &str) -> bool {
        self.field(name).is_some()
    }

    /// A look at a field of a map that reports nothing.
    pub fn field(self, name: &str) -> Option<Self> {
        let Value::Map(pairs) = &self.node.value else { return None };
        pairs
            .iter()
            .find_map(|(key, node)| Some(Self { name: key.text().filter(|&it| it == name)?, key, node, ..self }))
    }

    /// The first entry that `fits`, of this one and all below it. Reports nothing.
    pub fn find(self, fits: &impl Fn(Self) -> bool) -> Option<Self> {
        if fits(self) { Some(self) } else { self.children().find_map(|child| child.find(fits)) }
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let (items, pairs): (&[_], &[_]) = match &self.node.value {
            Value::List(items) => (items, &[]),
            Value::Map(pairs) => (&[], pairs),
            Value::Null | Value::Scalar { .. } => (&[], &[]),
        };
        let fields = pairs.iter().filter_map(move |(key, node)| Some(Self { name: key.text()?, key, node, ..self }));
        items.iter().map(move |node| Self { node, ..self }).chain(fields)
    }

    /// Reports a fault in the value.
    pub fn fail<T>(self, problem: impl Into<String>, fix: impl ToString) -> Option<T> {
        let at = if self.is_null() { self.key } else { self.node };
        self.file.report(at.span, ConfigError::new(problem, fix));
        None
    }

    /// Reports that the field should not be there.
    pub fn reject(self, problem: impl Into<String>, fix: impl ToString) {
        self.file.report(self.key.span, ConfigError::new(problem, fix));
    }

    /// Reports a field that nobody knows. Its value may be a secret under a misspelt name.
    pub fn reject_unknown(self, fix: impl ToString) {
        self.conceal();
        match self.name.split_once([':', '=', ' ']).filter(|_| self.is_null()) {
            Some((name, _)) => {
                self.file.conceal(self.key);
                self.reject(
                    format!("no \": \" after {}", quoted(name)),
                    "a field is written name: value, with a space",
                );
            }
            None => self.reject(format!("unknown field {}", quoted(self.name)), fix),
        }
    }

    /// Keeps the value out of every message.
    pub fn conceal(self) {
        self.file.conceal(self.node);
    }

    pub fn is_null(self) -> bool {
        matches!(self.node.value, Value::Null)
    }

    pub fn is_map(self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub fn is_list(self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    /// A look at the text that reports nothing.
    pub fn scalar(self) -> Option<&'a str> {
        self.node.text()
    }

    /// The text of a scalar without quotes, which YAML may take for a number.
    pub fn unquoted(self) -> Option<&'a str> {
        if let Value::Scalar { text, quoted: false } = &self.node.value { Some(text) } else { None }
    }

    /// The value, as a message may show it.
    pub fn shown(self) -> String {
        match &self.node.value {
            Value::Null => "nothing".to_owned(),
            Value::Scalar { .. } if self.file.conceals(self.node) => HIDDEN.to_owned(),
            Value::Scalar { text, .. } => quoted(text),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a map".to_owned(),
        }
    }

    pub fn expected<T>(self, what: &str) -> Option<T> {
        self.fail(format!("found {} in {}", self.shown(), self.name.escape_debug()), format!("expected {what}"))
    }

    pub fn text(self) -> Option<&'a str> {
        if self.unquoted().is_some_and(|text| text.starts_with(['“', '‘', '„'])) {
            return self.fail(format!("typographic quotes in {}", self.name.escape_debug()), "use straight ones: \"");
        }
        self.node.text().or_else(|| self.expected("one value; put text with brackets or braces in quotes"))
    }

    pub fn parse<T>(self, parse: impl FnOnce(&'a str) -> Result<T, ConfigError>) -> Option<T> {
        let text = self.text()?;
        parse(text).map(Some).unwrap_or_else(|ConfigError { problem, fix }| {
            self.fail(format!("{} in {}", problem.replace(&quoted(text), &self.shown()), self.name.escape_debug()), fix)
        })
    }

    pub fn number<T: TryFrom<u64>>(self, range: RangeInclusive<u64>) -> Option<T> {
        let number = self.node.text().and_then(notation::whole_number).filter(|number| range.contains(number));
        let number = number.and_then(|number| number.try_into().ok());
        number.or_else(|| self.expected(&format!("a whole number from {} to {}", range.start(), range.end())))
    }

    pub fn boolean(self) -> Option<bool> {
        let value = self.node.text().and_then(|text| text.to_ascii_lowercase().parse().ok());
        value.or_else(|| self.expected("true or false"))
    }

    /// A scalar without quotes is a number or a boolean if JSON has such a one.
    pub fn json(self) -> serde_json::Value {
        match &self.node.value {
            Value::Null => serde_json::Value::Null,
            Value::Scalar { text, quoted } => {
                serde_json::from_str(text).ok().filter(|_| !quoted).unwrap_or_else(|| text.to_string().into())
            }
            Value::List(_) => self.children().map(Self::json).collect(),
            Value::Map(_) => self.children().map(|field| (field.name, field.json())).collect(),
        }
    }

    /// At least `least`, and at most 366 days.
    pub fn duration(self, least: Duration) -> Option<Duration> {
        let duration = Duration::from_millis(self.parse(notation::duration)?);
        if duration < least { self.expected(&format!("at least {least:?}")) } else { Some(duration) }
    }

    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Option<T> {
        self.parse(|text| match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
            Some((_, choice)) => Ok(*choice),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(ConfigError::new(format!("unknown value {}", quoted(text)), suggestion(text, &names)))
            }
        })
    }

    /// Reads each item of a list, or a lone value as a list of one.
    pub fn each<T>(self, read: impl FnMut(Self) -> Option<T>) -> Option<Vec<T>> {
        let nodes = if let Value::List(nodes) = &self.node.value { nodes } else { slice::from_ref(self.node) };
        // In two steps, so that a fault does not end the reading.
        let items: Vec<_> = nodes.iter().map(|node| Self { node, ..self }).map(read).collect();
        items.into_iter().collect()
    }

    /// As [`Self::each`], where an empty list would make no sense.
    pub fn one_or_more<T>(self, read: impl FnMut(Self) -> Option<T>) -> Option<Vec<T>> {
        match self.each(read)? {
            items if items.is_empty() => {
                self.fail(format!("{} is an empty list", self.name.escape_debug()), "add an item")
            }
            items => Some(items),
        }
    }

    /// The fields of a map, each once.
    pub fn fields(self, expected: &str) -> Option<Vec<Self>> {
        let Value::Map(pairs) = &self.node.value else { return self.expected(expected) };
        let mut lines = HashMap::default();
        let fields = pairs.iter().filter_map(|(key, node)| {
            let name = key.text().or_else(|| Self { node: key, ..self }.expected("the name of a field"))?;
            let field = Self { name, key, node, ..self };
            let Some(first) = lines.insert(name, key.span.start.line) else { return Some(field) };
            let fix = format!("it is also on line {first}; keep one, or start a new list item with \"-\"");
            field.reject(format!("duplicate key {}", quoted(name)), fix);
            None
        });
        Some(fields.collect())
    }

    /// A map with some of the `known` fields. At the top of a file, `x-` fields are free to hold anchors.
    pub fn record(self, known: &[&str]) -> Option<Fields<'a>> {
        let is_top = std::ptr::eq(self.key, self.node);
        if is_top && self.scalar().is_some() {
            // The wrong file altogether, such as a private key.
            self.conceal();
        }
        if is_top && let Some(kind) = self.field("kind").filter(|_| self.has_field("apiVersion")) {
            return self.fail_as_manifest(kind);
        }
        let mut fields = self.fields(&format!("a map with fields such as \"{}:\"", known.first().unwrap_or(&"")))?;
        fields.retain(|field| !(is_top && field.name.starts_with("x-")));
        let unknown = fields.extract_if(.., |field| !known.contains(&field.name));
        let has_unknown = unknown.inspect(|field| field.reject_unknown(suggestion(field.name, known))).count() > 0;
        Some(Fields { whole: Some(self), fields, has_unknown })
    }

    fn fail_as_manifest<T>(self, kind: Self) -> Option<T> {
        // The files inside it are never read, so nobody knows where their secrets are.
        ["data", "stringData", "items"].iter().filter_map(|name| self.field(name)).for_each(Self::conceal);
        let fix = match kind.scalar() {
            Some("ConfigMap" | "Secret") => "use its \"data\": mount it as a folder, or save each key's text as a file",
            _ => "use the \"data\" of a ConfigMap: mount it as a folder, or save each key's text as a file",
        };
        kind.reject("this is a whole Kubernetes manifest", fix);
        None
    }

    /// As [`Self::record`], for a part of the configuration whose lines may all be commented out.
    pub fn section(self, known: &[&str]) -> Option<Fields<'a>> {
        if !self.is_map() {
            // It may be the value of one of the section's fields, such as a token.
            self.conceal();
        }
        if self.is_null() { None } else { self.record(known) }
    }
}

/// A map whose fields are all known.
#[derive(Default)]
pub struct Fields<'a> {
    /// Absent if the file leaves the map out.
    whole: Option<Entry<'a>>,
    fields: Vec<Entry<'a>>,
    has_unknown: bool,
}

impl<'a> Fields<'a> {
    pub fn get(&self, name: &str) -> Option<Entry<'a>> {
        self.fields.iter().find(|field| field.name == name).copied()
    }

    pub fn require(&self, name: &str, example: &str) -> Option<Entry<'a>> {
        self.get(name).or_else(|| self.lacks(name, &format!("add it, as in \"{name}: {example}\"")))
    }

    /// Stays silent beside an unknown field, which is probably the missing one, misspelt.
    pub fn lacks<T>(&self, what: &str, fix: &str) -> Option<T> {
        if self.has_unknown { None } else { self.whole?.fail(format!("{what} is missing"), fix) }
    }

    /// Rejects those of `names` that are there.
    pub fn forbid(&self, names: &[&str], context: &str, fix: &str) {
        for field in names.iter().filter_map(|name| self.get(name)) {
            field.reject(format!("{} has no use {context}", field.name), fix);
        }
    }
}
