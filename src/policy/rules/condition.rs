//! What `match`, `unless` and `when` say.

use super::{PathSet, TextSet};
use crate::policy::request::{AddressSet, Facts, Field, Reading};

/// Alternatives, one of which must hold. Each is a list of tests, all of which must.
#[derive(Clone, Debug)]
pub struct Condition {
    pub(super) alternatives: Vec<Vec<Test>>,
    pub(super) repeats: Repeats,
}

/// How many values of a repeated header, query value or cookie must fit.
///
/// A client must gain nothing by adding a value: conditions that restrict ask for any, those that relieve for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeats {
    Any,
    All,
}

#[derive(Clone, Debug)]
pub struct Test {
    pub field: Field,
    pub patterns: Patterns,
    /// The patterns as written, with secrets redacted.
    pub shown: Vec<String>,
    /// For a secret field, the patterns as `check --yaml` prints them: each exact value as its whole digest.
    pub digested: Option<Vec<String>>,
}

#[derive(Clone, Debug)]
pub enum Patterns {
    Addresses(AddressSet),
    Paths(PathSet),
    Texts(TextSet),
}

impl Condition {
    pub fn new(alternatives: Vec<Vec<Test>>, repeats: Repeats) -> Self {
        Self { alternatives, repeats }
    }

    /// Holds for every request.
    pub fn always() -> Self {
        Self::new(vec![Vec::new()], Repeats::Any)
    }

    /// Whether it holds under the resolved reading of the path, which is the one that chooses upstreams.
    pub fn matches(&self, facts: &Facts) -> bool {
        self.is_always() || self.holds(facts.resolved())
    }

    pub fn is_always(&self) -> bool {
        self.alternatives.iter().any(Vec::is_empty)
    }

    pub fn holds(&self, reading: Reading) -> bool {
        self.holding(reading).is_some()
    }

    /// Whether it holds if each of its tests of the body comes out as `assumed`.
    pub fn holds_if_body(&self, reading: Reading, assumed: bool) -> bool {
        let holds = |test: &Test| if test.field.is_in_body() { assumed } else { test.holds(reading, self.repeats) };
        self.alternatives.iter().any(|tests| tests.iter().all(holds))
    }

    /// The first alternative that holds.
    pub fn holding(&self, reading: Reading) -> Option<&[Test]> {
        let mut alternatives = self.alternatives.iter().map(Vec::as_slice);
        alternatives.find(|tests| tests.iter().all(|test| test.holds(reading, self.repeats)))
    }

    /// The first test that fails in each alternative.
    pub fn failures(&self, reading: Reading) -> impl Iterator<Item = &Test> {
        self.alternatives.iter().filter_map(move |tests| tests.iter().find(|test| !test.holds(reading, self.repeats)))
    }

    pub fn tests(&self) -> impl Iterator<Item = &Test> {
        self.alternatives.iter().flatten()
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.tests().map(|test| &test.field)
    }

    /// Whether no request can fit both, because they want different exact values of a field that has only one.
    pub fn excludes(&self, other: &Self) -> bool {
        let clash = |ours: &[Test], theirs: &[Test]| ours.iter().any(|a| theirs.iter().any(|b| a.excludes(b)));
        self.alternatives.iter().all(|ours| other.alternatives.iter().all(|theirs| clash(ours, theirs)))
    }

    /// Whether every request that it holds for surely fits one of the `others`.
    pub fn implies_any(&self, others: &[&Self]) -> bool {
        let implies = |ours: &[Test], theirs: &[Test]| theirs.iter().all(|wide| ours.iter().any(|it| wide.covers(it)));
        let theirs = || others.iter().flat_map(|other| &other.alternatives);
        self.alternatives.iter().all(|ours| theirs().any(|theirs| implies(ours, theirs)))
    }

    /// Whether each alternative has a test of this field.
    pub fn always_tests(&self, field: &Field) -> bool {
        self.alternatives.iter().all(|tests| tests.iter().any(|test| test.field == *field))
    }

    /// Whether every request that it holds for has a value for `{param}`.
    pub fn always_captures(&self, param: &str) -> bool {
        self.alternatives.iter().all(|tests| paths_of(tests).is_some_and(|paths| paths.always_captures(param)))
    }

    pub fn capture<'f>(&self, reading: Reading<'f, '_>, param: &str) -> Option<&'f str> {
        paths_of(self.holding(reading)?)?.capture(reading.path, param)
    }
}

pub(super) fn paths_of(tests: &[Test]) -> Option<&PathSet> {
    tests.iter().find_map(|test| if let Patterns::Paths(paths) = &test.patterns { Some(paths) } else { None })
}

impl Test {
    /// The exact values that it wants, if its field has only one value.
    pub(super) fn sole_values(&self) -> Option<(&Field, impl Iterator<Item = &[u8]>)> {
        match (&self.field, &self.patterns) {
            (Field::Claim(_) | Field::User | Field::CertSan, _) => None,
            (field, Patterns::Texts(texts)) => Some((field, texts.exact_values()?)),
            _ => None,
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match (&self.patterns, &other.patterns) {
            (Patterns::Addresses(ours), Patterns::Addresses(theirs)) => ours.covers(theirs),
            (Patterns::Paths(ours), Patterns::Paths(theirs)) => ours.covers(theirs),
            (Patterns::Texts(ours), Patterns::Texts(theirs)) => self.field == other.field && ours.covers(theirs),
            _ => false,
        }
    }

    /// How many of its patterns are tried one by one, at most.
    pub fn wildcards(&self) -> usize {
        match &self.patterns {
            Patterns::Addresses(_) => 0,
            Patterns::Paths(_) => self.shown.iter().filter(|it| it.trim_end_matches("/*").contains('*')).count(),
            Patterns::Texts(texts) => texts.globs().len(),
        }
    }

    fn excludes(&self, other: &Self) -> bool {
        let Patterns::Texts(theirs) = &other.patterns else { return false };
        self.sole_values()
            .is_some_and(|(field, mut values)| *field == other.field && !values.any(|value| theirs.contains(value)))
    }

    pub(super) fn holds(&self, Reading { facts, path }: Reading, repeats: Repeats) -> bool {
        match &self.patterns {
            Patterns::Addresses(addresses) => addresses.contains(facts.ip()),
            Patterns::Paths(paths) => paths.first_fit(path).is_some(),
            Patterns::Texts(texts) => {
                let values = facts.values(&self.field);
                // An issuer wrote these lists, not the client.
                let is_issued = matches!(facts.identity().source_of(&self.field), Field::Claim(_) | Field::CertSan);
                if repeats == Repeats::Any || is_issued {
                    values.iter().any(|value| texts.contains(value))
                } else {
                    !values.is_empty() && values.iter().all(|value| texts.contains(value))
                }
            }
        }
    }
}
