//! The lines that could not be read.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Serialize;

use super::record::Flaw;

const NAMED: usize = 5;

/// Serializes as the count.
#[derive(Debug, Default, Serialize)]
#[serde(transparent)]
pub struct Skipped {
    pub count: u64,
    /// By log and line number.
    #[serde(skip)]
    first: BTreeSet<(usize, u64, Flaw)>,
}

impl Skipped {
    pub(super) fn note(&mut self, log: usize, line: u64, flaw: Flaw) {
        self.count += 1;
        self.name((log, line, flaw));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.count += other.count;
        other.first.into_iter().for_each(|place| self.name(place));
    }

    fn name(&mut self, place: (usize, u64, Flaw)) {
        self.first.insert(place);
        if self.first.len() > NAMED {
            self.first.pop_last();
        }
    }

    /// The first few as `FILE:LINE: why`. Their text is left out, since it may hold a secret.
    pub fn first(&self, logs: &[PathBuf]) -> impl Iterator<Item = String> {
        self.first.iter().filter_map(|(log, line, flaw)| Some(format!("{}:{line}: {flaw}", logs.get(*log)?.display())))
    }
}
