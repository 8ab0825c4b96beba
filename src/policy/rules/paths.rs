//! Path patterns, and a trie that finds all that fit a path in one walk.

use std::{iter, mem};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::text::{Glob, WILD};
use crate::policy::request::path;

/// Bounds the depth of the trie, and so of the walk's recursion.
const MAX_SEGMENTS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern {
    /// The segments before, between and after each `**`. A final `/*` counts as one.
    runs: Vec<Vec<Segment>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    /// Decoded, in lower case. So are the parts of a glob.
    Literal(String),
    Glob(Glob),
    Param(Box<str>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPathPattern {
    #[error("a path starts with a slash, as in /login or /api/*")]
    Relative,
    #[error("paths are matched without their query; test it with query.NAME")]
    Query,
    #[error("** is a whole segment, as in \"/**/*.php\"; within a segment write *, and for a star itself %2A")]
    Stars,
    #[error("a parameter is a whole segment, as in /users/{{id}}/keys")]
    Param,
    #[error("a parameter is written {{{0}}}; a segment that really starts with a colon, %3A{0}")]
    Colon(String),
    #[error("{{{0}}} comes twice; give each parameter its own name")]
    RepeatedParam(String),
    #[error("a pattern has at most {MAX_SEGMENTS} segments")]
    TooLong,
}

impl PathPattern {
    /// One pattern for each reading of `text`, as a request's path has.
    pub fn parse(text: &str) -> Result<Vec<Self>, InvalidPathPattern> {
        if !text.starts_with('/') {
            return Err(InvalidPathPattern::Relative);
        }
        if text.contains(['?', '#']) {
            return Err(InvalidPathPattern::Query);
        }
        let mut readings = vec![path::literal_segments(text), path::resolved_segments(text)];
        readings.dedup();
        readings.into_iter().map(Self::from_segments).collect()
    }

    fn from_segments(mut written: Vec<&str>) -> Result<Self, InvalidPathPattern> {
        let covers_below = written.pop_if(|last| *last == "*").is_some();
        if written.len() > MAX_SEGMENTS {
            return Err(InvalidPathPattern::TooLong);
        }
        let (mut runs, mut run) = (Vec::<Vec<_>>::new(), Vec::new());
        for text in written.into_iter().chain(covers_below.then_some("**")) {
            if text == "**" {
                runs.push(mem::take(&mut run));
                continue;
            }
            let segment = Segment::parse(text)?;
            if let Segment::Param(name) = &segment
                && runs.iter().flatten().chain(&run).any(|earlier| *earlier == segment)
            {
                return Err(InvalidPathPattern::RepeatedParam(name.to_string()));
            }
            run.push(segment);
        }
        runs.push(run);
        Ok(Self { runs })
    }

    /// Where in `path` each run begins, if all fit. Taking each at its first place leaves the most room for the rest.
    fn places<'p>(&self, path: &'p str) -> Option<SmallVec<[&'p str; 2]>> {
        let (mut places, mut rest) = (SmallVec::new(), path.trim_end_matches('/'));
        for (index, run) in self.runs.iter().enumerate() {
            let (is_first, is_last) = (index == 0, index + 1 == self.runs.len());
            let mut starts = iter::successors(Some(rest), |rest| Some(first_segment(rest).filter(|_| !is_first)?.1));
            let (place, after) = starts.find_map(|place| {
                let after = run.iter().try_fold(place, |rest, segment| {
                    first_segment(rest).filter(|(text, _)| segment.fits(text)).map(|(_, rest)| rest)
                });
                Some((place, after.filter(|after| after.is_empty() || !is_last)?))
            })?;
            places.push(place);
            rest = after;
        }
        Some(places)
    }

    /// The index of the run that has `{param}`, and its index in that.
    fn position_of(&self, param: &str) -> Option<(usize, usize)> {
        let is_it = |segment: &Segment| matches!(segment, Segment::Param(name) if **name == *param);
        self.runs.iter().enumerate().find_map(|(index, run)| Some((index, run.iter().position(is_it)?)))
    }

    /// A path that it fits, with so many segments for each `**`. Only a wildcard fits what stands for a wildcard here.
    fn sample(&self, gap: usize) -> String {
        let sample = |segment: &Segment| match segment {
            Segment::Literal(text) => format!("/{text}"),
            Segment::Glob(glob) => format!("/{}", String::from_utf8_lossy(&glob.sample())),
            Segment::Param(_) => format!("/{WILD}"),
        };
        let runs: Vec<String> = self.runs.iter().map(|run| run.iter().map(sample).collect()).collect();
        runs.join(&format!("/{WILD}").repeat(gap))
    }
}

/// The first segment of a reading, and the rest from its slash on.
fn first_segment(path: &str) -> Option<(&str, &str)> {
    let rest = path.strip_prefix('/').filter(|rest| !rest.is_empty())?;
    Some(rest.split_at(rest.bytes().position(|byte| byte == b'/').unwrap_or(rest.len())))
}

fn in_lower_case<T>(segment: &str, read: impl FnOnce(&[u8]) -> T) -> T {
    if !segment.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return read(segment.as_bytes());
    }
    read(&segment.bytes().map(|byte| byte.to_ascii_lowercase()).collect::<SmallVec<[u8; 64]>>())
}

impl Segment {
    fn parse(text: &str) -> Result<Self, InvalidPathPattern> {
        let is_name = |name: &&str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if let Some(name) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(is_name) {
            Ok(Self::Param(name.into()))
        } else if let Some(name) = text.strip_prefix(':').filter(is_name) {
            Err(InvalidPathPattern::Colon(name.to_owned()))
        } else if text.contains("**") {
            Err(InvalidPathPattern::Stars)
        } else if text.contains(['{', '}']) {
            Err(InvalidPathPattern::Param)
        } else {
            let decoded = |part| {
                let mut literal = String::new();
                path::decode_into(&mut literal, part);
                literal.to_ascii_lowercase()
            };
            let glob = Glob::between(text.split('*').map(|part| decoded(part).into_bytes().into()));
            Ok(glob.map_or_else(|| Self::Literal(decoded(text)), Self::Glob))
        }
    }

    fn fits(&self, segment: &str) -> bool {
        match self {
            Self::Literal(text) => text.eq_ignore_ascii_case(segment),
            Self::Glob(glob) => in_lower_case(segment, |segment| glob.fits(segment)),
            Self::Param(_) => true,
        }
    }
}

/// Maps patterns to numbers of the caller's choosing.
#[derive(Clone, Debug, Default)]
pub(super) struct PathTrie {
    literals: HashMap<Box<[u8]>, PathTrie>,
    param: Option<Box<PathTrie>>,
    ending_here: Vec<usize>,
    covering_below: Vec<usize>,
    /// The rest of each other pattern whose first wildcard is here. These are tried one by one.
    tails: Vec<(PathPattern, usize)>,
}

impl PathTrie {
    pub fn insert(&mut self, pattern: &PathPattern, number: usize) {
        let (mut tail, mut node) = (pattern.clone(), self);
        let plain = tail.runs[0].iter().take_while(|segment| !matches!(segment, Segment::Glob(_))).count();
        for segment in tail.runs[0].drain(..plain) {
            node = match segment {
                Segment::Literal(text) => node.literals.entry(text.into_bytes().into()).or_default(),
                _ => node.param.get_or_insert_default(),
            };
        }
        match tail.runs.len() {
            _ if tail.runs.iter().any(|run| !run.is_empty()) => node.tails.push((tail, number)),
            1 => node.ending_here.push(number),
            _ => node.covering_below.push(number),
        }
    }

    /// Reports the numbers of the patterns that fit `path`, which is one of a request's readings.
    pub fn find(&self, path: &str, found: &mut impl FnMut(&[usize])) {
        found(&self.covering_below);
        self.tails.iter().filter(|(tail, _)| tail.places(path).is_some()).for_each(|&(_, number)| found(&[number]));
        let Some((segment, rest)) = first_segment(path) else { return found(&self.ending_here) };
        let literal = (!self.literals.is_empty()).then(|| in_lower_case(segment, |it| self.literals.get(it)));
        for next in [literal.flatten(), self.param.as_deref()].into_iter().flatten() {
            next.find(rest, found);
        }
    }
}

/// The patterns of one `path` test.
#[derive(Clone, Debug)]
pub struct PathSet {
    pub(super) patterns: Vec<PathPattern>,
    trie: PathTrie,
}

impl PathSet {
    pub fn new(patterns: Vec<PathPattern>) -> Self {
        let mut trie = PathTrie::default();
        for (number, pattern) in patterns.iter().enumerate() {
            trie.insert(pattern, number);
        }
        Self { patterns, trie }
    }

    pub(super) fn first_fit(&self, path: &str) -> Option<&PathPattern> {
        let mut first = usize::MAX;
        self.trie.find(path, &mut |numbers| first = numbers.first().map_or(first, |&number| first.min(number)));
        self.patterns.get(first)
    }

    /// The segment of `path` that stands where the first fitting pattern has `{param}`.
    pub(super) fn capture<'p>(&self, path: &'p str, param: &str) -> Option<&'p str> {
        let pattern = self.first_fit(path)?;
        let (run, index) = pattern.position_of(param)?;
        if run == 0 { path } else { pattern.places(path)?[run] }.split('/').nth(index + 1)
    }

    /// Whether each of the other's patterns has one here that fits both its shortest paths and its longest.
    pub(super) fn covers(&self, other: &Self) -> bool {
        other.patterns.iter().all(|theirs| {
            let mut is_covered = false;
            let fits_longest = |&ours: &usize| self.patterns[ours].places(&theirs.sample(MAX_SEGMENTS + 1)).is_some();
            self.trie.find(&theirs.sample(0), &mut |found| is_covered |= found.iter().any(fits_longest));
            is_covered
        })
    }

    pub(super) fn always_captures(&self, param: &str) -> bool {
        self.patterns.iter().all(|pattern| pattern.position_of(param).is_some())
    }
}
