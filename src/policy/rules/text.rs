//! Patterns over text: exact values, and globs in which `*` is any run of characters.
//!
//! An exact value may be given as `sha256:` and its whole digest, which keeps a secret out of the rule file.

use std::fmt::Write;
use std::mem;

use foldhash::HashSet;
use memchr::memmem;
use sha2::{Digest, Sha256};

use crate::policy::request::fingerprint;

/// Stands for a wildcard in a sample of what a pattern fits. Patterns do not hold it, so only a wildcard fits it.
pub(super) const WILD: &str = "\0";

#[derive(Clone, Debug, Default)]
pub struct TextSet {
    exact: HashSet<Box<[u8]>>,
    globs: Vec<Glob>,
    /// Whether any of `exact` has the form of a digest.
    has_digests: bool,
}

/// The text before the first star, between stars, and after the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Glob {
    prefix: Box<[u8]>,
    middle: Vec<Box<[u8]>>,
    suffix: Box<[u8]>,
}

impl TextSet {
    pub fn insert(&mut self, pattern: &[u8]) {
        self.has_digests |= is_digest(pattern);
        let mut starred = Vec::new();
        let mut part = Vec::with_capacity(pattern.len());
        let mut bytes = pattern.iter().peekable();
        while let Some(&byte) = bytes.next() {
            match byte {
                b'*' => starred.push(mem::take(&mut part).into_boxed_slice()),
                b'\\' if bytes.next_if_eq(&&b'*').is_some() => part.push(b'*'),
                _ => part.push(byte),
            }
        }
        match starred.is_empty() {
            true => _ = self.exact.insert(part.into()),
            false => self.globs.extend(Glob::between(starred.into_iter().chain([part.into()]))),
        }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        other.literals().all(|value| self.exact.contains(value) || self.contains(value))
            && other.globs.iter().all(|it| self.contains(&it.sample()))
    }

    pub fn contains(&self, value: &[u8]) -> bool {
        // Or whoever reads a digest would have the secret.
        (self.exact.contains(value) && !is_digest(value))
            || self.globs.iter().any(|glob| glob.fits(value))
            || (self.has_digests && self.exact.contains(digest(value).as_bytes()))
    }

    /// All that the set contains, if it has no globs or digests.
    pub(super) fn exact_values(&self) -> Option<impl Iterator<Item = &[u8]>> {
        (self.globs.is_empty() && !self.has_digests).then(|| self.literals())
    }

    /// The patterns without a star.
    pub fn literals(&self) -> impl Iterator<Item = &[u8]> {
        self.exact.iter().map(AsRef::as_ref)
    }

    pub(super) fn globs(&self) -> &[Glob] {
        &self.globs
    }

    /// Whether it has a glob other than a lone `*`.
    pub fn has_partial_globs(&self) -> bool {
        self.globs.iter().any(|glob| !(glob.prefix.is_empty() && glob.middle.is_empty() && glob.suffix.is_empty()))
    }
}

/// The pattern that fits exactly this value without showing it.
pub fn digest(value: &[u8]) -> String {
    let bytes = Sha256::digest(value);
    bytes.iter().fold("sha256:".to_owned(), |mut text, byte| {
        _ = write!(text, "{byte:02x}");
        text
    })
}

/// The fingerprint of the value that an exact pattern fits. That is how its digest starts.
pub fn fingerprint_of_pattern(pattern: &str) -> String {
    let of_text = fingerprint(pattern.as_bytes());
    let lower = pattern.to_ascii_lowercase();
    if is_digest(lower.as_bytes()) { lower[..of_text.len()].to_owned() } else { of_text }
}

pub fn is_digest(pattern: &[u8]) -> bool {
    pattern
        .strip_prefix(b"sha256:")
        .is_some_and(|hex| hex.len() == 64 && hex.iter().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')))
}

impl Glob {
    /// It has a star between each two of the parts. `None` if that makes none.
    pub fn between(mut parts: impl DoubleEndedIterator<Item = Box<[u8]>>) -> Option<Self> {
        Some(Self { prefix: parts.next()?, suffix: parts.next_back()?, middle: parts.collect() })
    }

    pub fn sample(&self) -> Vec<u8> {
        Vec::from_iter(self.parts()).join(WILD.as_bytes())
    }

    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        [&self.prefix].into_iter().chain(&self.middle).chain([&self.suffix]).map(AsRef::as_ref)
    }

    /// Taking each part at its first place leaves the most room for the rest, so nothing is tried twice.
    pub fn fits(&self, value: &[u8]) -> bool {
        let inner = value.strip_prefix(&*self.prefix).and_then(|rest| rest.strip_suffix(&*self.suffix));
        inner.is_some_and(|inner| {
            self.middle
                .iter()
                .try_fold(inner, |rest, part| rest.get(memmem::find(rest, part)? + part.len()..))
                .is_some()
        })
    }
}
