//! Exact counts of who sent how much. Threads take blocks of lines from all logs, and their counts are merged.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::{panic, thread};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::Serialize;
use smallvec::SmallVec;

use super::log::Block;
use super::record::{Parser, Record, path_of};
use super::{Log, LogError, Skipped};
use crate::algorithm::Millis;
use crate::request::path::Readings;
use crate::request::{AddressKey, Field, Identity};
use crate::top::{By, Talker};

/// Each thread may come to hold every key, so more threads would cost more memory than they save time.
const MAX_THREADS: usize = 8;

pub struct Question<'a> {
    pub by: By,
    pub top: usize,
    pub period: Range<Millis>,
    pub identity: &'a Identity,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// Within the period, whether or not they have a key.
    pub requests: u64,
    pub skipped: Skipped,
    pub top: Vec<Talker>,
    /// Readable lines outside the period.
    #[serde(skip)]
    pub outside: u64,
}

pub fn report(logs: Vec<Log>, question: &Question) -> Result<Report, LogError> {
    let logs: &[_] = &logs.into_iter().map(Mutex::new).collect::<Vec<_>>();
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let total = thread::scope(|scope| {
        let counting: Vec<_> = (0..threads).map(|first| scope.spawn(move || count(logs, first, question))).collect();
        counting.into_iter().try_fold(Counts::default(), |total, thread| {
            Ok(total.merge(thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?))
        })
    })?;
    Ok(total.into_report(question))
}

/// Threads start on different logs, so that several are decompressed at once, and then help with the others.
fn count(logs: &[Mutex<Log>], first: usize, question: &Question) -> Result<Counts, LogError> {
    let (mut counts, mut parser, mut block) = (Counts::default(), Parser::default(), Block::default());
    for (index, log) in logs.iter().enumerate().cycle().skip(first).take(logs.len()) {
        while log.lock().fill(&mut block)? {
            while let Some((number, line)) = block.next_line() {
                match parser.parse(line) {
                    Ok(record) if question.period.contains(&record.time) => counts.add(&record, question),
                    Ok(_) => counts.outside += 1,
                    Err(flaw) => counts.skipped.note(index, number, flaw),
                }
            }
        }
    }
    Ok(counts)
}

#[derive(Default)]
struct Counts {
    requests: u64,
    outside: u64,
    skipped: Skipped,
    /// Short keys fit inline, which saves a cache miss on every line.
    keys: HashMap<SmallVec<[u8; 16]>, u64>,
    /// The commonest keys, kept as numbers until the end.
    ipv4: HashMap<Ipv4Addr, u64>,
}

impl Counts {
    fn add(&mut self, record: &Record, question: &Question) {
        self.requests += 1;
        match (question.by, &record.user) {
            (By::Ip, _) => match record.ip.to_canonical() {
                IpAddr::V4(address) => *self.ipv4.entry(address).or_default() += 1,
                address => self.count(AddressKey::new(address, question.identity.ipv6_prefix).as_bytes()),
            },
            (By::Path, _) => self.count(Readings::of(path_of(&record.path_and_query())).resolved.as_bytes()),
            (By::User, Some(user)) => self.count(user),
            (By::User, None) => {}
        }
    }

    fn count(&mut self, key: &[u8]) {
        match self.keys.get_mut(key) {
            Some(count) => *count += 1,
            None => _ = self.keys.insert(key.into(), 1),
        }
    }

    fn merge(mut self, mut other: Self) -> Self {
        if self.requests < other.requests {
            std::mem::swap(&mut self, &mut other);
        }
        self.requests += other.requests;
        self.outside += other.outside;
        self.skipped.merge(other.skipped);
        other.keys.into_iter().for_each(|(key, count)| *self.keys.entry(key).or_default() += count);
        other.ipv4.into_iter().for_each(|(key, count)| *self.ipv4.entry(key).or_default() += count);
        self
    }

    fn into_report(self, question: &Question) -> Report {
        let as_text = |(address, count): (Ipv4Addr, _)| (AddressKey::new(address.into(), 0).as_bytes().into(), count);
        let keys = self.keys.into_iter().chain(self.ipv4.into_iter().map(as_text));
        let mut ranked: Vec<_> = keys.map(|(key, count)| (Reverse(count), key)).collect();
        if ranked.len() > question.top {
            ranked.select_nth_unstable(question.top);
            ranked.truncate(question.top);
        }
        ranked.sort_unstable();
        let redaction = &question.identity.redaction;
        let shown = |key| match question.by {
            By::Ip => redaction.show(&Field::Ip, key),
            By::Path => redaction.show(&Field::Path, key),
            // A user that is a secret was redacted when it was logged.
            By::User => String::from_utf8_lossy(key),
        };
        let top = ranked.iter().map(|(count, key)| Talker { key: shown(key).into(), count: count.0 }).collect();
        Report { requests: self.requests, skipped: self.skipped, top, outside: self.outside }
    }
}
