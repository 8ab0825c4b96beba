//! What is wrong with the files, told the way a compiler would.

use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

/// More are counted but not shown: nobody reads further, and a log line has to end.
const MAX_SHOWN: usize = 100;
const MAX_QUOTED: usize = 80;

/// A fault and its cure.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}; {fix}")]
pub struct ConfigError {
    pub problem: String,
    pub fix: String,
}

impl ConfigError {
    pub fn new(problem: impl Into<String>, fix: impl ToString) -> Self {
        Self { problem: problem.into(), fix: fix.to_string() }
    }
}

/// Users' text, made fit for a message.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// The choice that `found` is probably a misspelling of.
pub(super) fn closest<'a>(found: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let found = found.chars().take(MAX_QUOTED).collect::<String>().to_lowercase();
    let scored = choices.into_iter().map(|choice| (strsim::osa_distance(&found, choice), choice));
    let near = scored.filter(|(distance, choice)| *distance <= choice.len().max(found.len()) / 3);
    near.min_by_key(|(distance, _)| *distance).map(|(_, choice)| choice)
}

/// Suggests the closest choice, or else lists them all.
pub(super) fn suggestion(found: &str, choices: &[&str]) -> String {
    match closest(found, choices.iter().copied()) {
        Some(choice) => format!("did you mean {choice:?}?"),
        None => format!("expected one of: {}", choices.join(", ")),
    }
}

#[derive(Debug)]
pub(super) struct Diagnostic {
    pub flaw: ConfigError,
    pub location: Option<Location>,
}

#[derive(Debug)]
pub(super) struct Location {
    pub file: String,
    pub line: usize,
    pub column: usize,
    /// The line without its secrets, and the bytes of it that are at fault.
    pub excerpt: Option<(String, Range<usize>)>,
}

/// Where something was written.
#[derive(Clone, Debug)]
pub struct Place {
    pub(super) file: Arc<str>,
    pub(super) line: usize,
    pub(super) column: usize,
}

#[derive(Debug, Default)]
pub(super) struct Faults {
    shown: Vec<Diagnostic>,
    pub total: usize,
}

impl Faults {
    pub fn add(&mut self, diagnostic: impl FnOnce() -> Diagnostic) {
        self.total += 1;
        if self.shown.len() < MAX_SHOWN {
            self.shown.push(diagnostic());
        }
    }

    pub fn add_at(&mut self, Place { file, line, column }: &Place, flaw: ConfigError) {
        let location = Location { file: file.to_string(), line: *line, column: *column, excerpt: None };
        self.add(|| Diagnostic { flaw, location: Some(location) });
    }

    pub fn add_unplaced(&mut self, flaw: ConfigError) {
        self.add(|| Diagnostic { flaw, location: None });
    }

    pub fn render(&self, renderer: &Renderer) -> String {
        let Self { shown, total } = self;
        let mut parts: Vec<_> = shown.iter().map(|diagnostic| renderer.render(&[diagnostic.group()])).collect();
        if *total > shown.len() {
            parts.push(format!("and {} more errors", total - shown.len()));
        }
        parts.join("\n\n")
    }
}

impl Diagnostic {
    fn group(&self) -> Group<'_> {
        let title = Level::ERROR.primary_title(&self.flaw.problem);
        let help = Level::HELP.message(&self.flaw.fix);
        match &self.location {
            Some(Location { file, line, excerpt: Some((text, fault)), .. }) => {
                let mark = AnnotationKind::Primary.span(fault.clone()).label(&self.flaw.fix);
                title.element(Snippet::source(text).path(file).line_start(*line).annotation(mark))
            }
            Some(Location { file, line, column, excerpt: None }) => {
                title.element(Origin::path(file).line(*line).char_column(*column)).element(help)
            }
            None => title.element(help),
        }
    }
}
