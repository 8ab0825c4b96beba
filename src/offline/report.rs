//! Exact counts of who sent how much. Threads take blocks of lines from all logs, and their counts are merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::sync::LazyLock;
use std::{mem, panic, thread};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use hashbrown::HashTable;
use http::Method;
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::Serialize;

use super::error::check_memory;
use super::format::Parser;
use super::log::Block;
use super::logged_fields::LoggedFields;
use super::request::{Headers, LoggedRequest, path_of};
use super::{Log, LogError, Skipped};
use crate::policy::algorithm::Millis;
use crate::policy::request::path::Readings;
use crate::policy::request::{AddressKey, Facts, Field, Identity, is_fingerprint};

/// More threads would only wait for each other to read.
const MAX_THREADS: usize = 8;
/// A thread adds its counts to the total when they take this many bytes, so few keys are held twice.
const THREAD_MEMORY: usize = 32 << 20;

/// What requests are counted by.
#[derive(Clone, Copy, Debug)]
pub enum Grouping<'a> {
    /// The client's address, cut to a prefix of so many bits.
    Address {
        ipv4_prefix: u8,
        ipv6_prefix: u8,
    },
    User,
    Account,
    Path,
    /// Any other field of a request.
    Field(&'a Field),
}

pub struct ReportQuery<'a> {
    pub by: Grouping<'a>,
    pub top: usize,
    pub period: Range<Millis>,
    pub identity: &'a Identity,
    /// In bytes.
    pub max_memory: usize,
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

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Talker {
    pub key: String,
    pub count: u64,
}

pub fn report(logs: Vec<Log>, query: &ReportQuery) -> Result<Report, LogError> {
    let logs: &[_] = &logs.into_iter().map(Mutex::new).collect::<Vec<_>>();
    let total = Mutex::new(Subtotal::default());
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let total = &total;
        let counting: Vec<_> =
            (0..threads).map(|first| scope.spawn(move || count(logs, first, query, total))).collect();
        counting.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })?;
    Ok(total.into_inner().into_report(query))
}

/// Threads start on different logs, so that several are decompressed at once, and then help with the others.
fn count(logs: &[Mutex<Log>], first: usize, query: &ReportQuery, total: &Mutex<Subtotal>) -> Result<(), LogError> {
    let fields = match query.by {
        Grouping::User => Some(&Field::User),
        Grouping::Field(field) => Some(field),
        Grouping::Address { .. } | Grouping::Account | Grouping::Path => None,
    };
    let (mut counts, mut parser, mut block) =
        (Subtotal::default(), Parser::new(query.identity, fields), Block::default());
    for (index, log) in logs.iter().enumerate().cycle().skip(first).take(logs.len()) {
        while log.lock().fill(&mut block)? {
            while let Some(line) = block.next_line() {
                match parser.parse(&line) {
                    Ok(request) if query.period.contains(&request.time) => {
                        counts.add(&request, &parser.headers, query);
                    }
                    Ok(_) => counts.outside += 1,
                    Err(reason) => counts.skipped.note(index, line.number, reason),
                }
            }
            if counts.keys.bytes() > THREAD_MEMORY {
                total.lock().absorb(mem::take(&mut counts), query.max_memory)?;
            }
        }
    }
    total.lock().absorb(counts, query.max_memory)
}

#[derive(Default)]
struct Subtotal {
    requests: u64,
    outside: u64,
    skipped: Skipped,
    keys: KeyCounts,
}

impl Subtotal {
    fn add(&mut self, request: &LoggedRequest, headers: &Headers, query: &ReportQuery) {
        self.requests += 1;
        match query.by {
            Grouping::Address { ipv4_prefix, ipv6_prefix } => match request.ip.to_canonical() {
                IpAddr::V4(address) => {
                    self.keys.count_ipv4(Ipv4Net::new(address, ipv4_prefix).map_or(address, |range| range.network()));
                }
                address => self.keys.count(AddressKey::new(address, ipv6_prefix).as_bytes()),
            },
            Grouping::Path if is_redacted(request, &request.target) => self.keys.count(&request.target),
            Grouping::Path => self.keys.count(Readings::of(path_of(&request.path_and_query())).resolved.as_bytes()),
            Grouping::Account => request.account.iter().for_each(|account| self.keys.count(account)),
            Grouping::Field(field) => {
                value_in(field, headers, request, query.identity).inspect(|value| self.keys.count(value.as_bytes()));
            }
            Grouping::User => match value_in(&Field::User, headers, request, query.identity) {
                Some(user) => self.keys.count(user.as_bytes()),
                // Penstock redacted a secret user when it logged it.
                None if request.gateway.is_some() => request.user.iter().for_each(|user| self.keys.count(user)),
                None => request
                    .user
                    .iter()
                    .for_each(|user| self.keys.count(query.identity.redaction.show(&Field::User, user).as_bytes())),
            },
        }
    }

    fn absorb(&mut self, other: Self, max_memory: usize) -> Result<(), LogError> {
        check_memory(self.keys.bytes(), max_memory)?;
        self.requests += other.requests;
        self.outside += other.outside;
        self.skipped.merge(other.skipped);
        self.keys.absorb(other.keys)?;
        check_memory(self.keys.bytes(), max_memory)
    }

    fn into_report(self, query: &ReportQuery) -> Report {
        let redaction = &query.identity.redaction;
        let ipv4_text = |address| match query.by {
            Grouping::Address { ipv4_prefix: prefix @ ..32, .. } => format!("{address}/{prefix}"),
            _ => format!("{address}"),
        };
        let shown = |key: &[u8]| match query.by {
            Grouping::Address { .. } => redaction.show(&Field::Ip, key).into(),
            Grouping::Path if !is_fingerprint(key) => redaction.show(&Field::Path, key).into(),
            Grouping::Path | Grouping::User | Grouping::Account | Grouping::Field(_) => {
                String::from_utf8_lossy(key).into()
            }
        };
        let top = self.keys.top(query.top, ipv4_text).map(|(key, count)| Talker { key: shown(&key), count });
        Report { requests: self.requests, skipped: self.skipped, top: top.collect(), outside: self.outside }
    }
}

/// Whether Penstock has logged a fingerprint in the value's place.
fn is_redacted(request: &LoggedRequest, value: &[u8]) -> bool {
    request.gateway.is_some() && is_fingerprint(value)
}

/// The field as it may be shown, if the log has where it comes from.
fn value_in(field: &Field, headers: &Headers, request: &LoggedRequest, identity: &Identity) -> Option<String> {
    let source = identity.source_of(field);
    // Penstock redacted these when it logged them.
    if let Some((_, values)) = LoggedFields::read(request.fields).iter().find(|(logged, _)| *logged == source) {
        return Some(values.join(", ")).filter(|value| !value.is_empty());
    }
    let (method, uri) = match source {
        Field::Host if let Some(host) = request.host.as_deref().filter(|host| is_redacted(request, host)) => {
            return Some(String::from_utf8_lossy(host).into());
        }
        Field::Query(_) | Field::Method => {
            (Method::from_bytes(request.method).ok()?, request.path_and_query().parse().ok()?)
        }
        _ if headers.values.is_empty() => return None,
        _ => Default::default(),
    };
    let facts = Facts::from_client(&method, &uri, &headers.values, request.ip, identity);
    Some(identity.redaction.show(field, &facts.key_value(field).ok()??).into())
}

/// A table needs its old and its new room while it grows. Many small ones never need much at once.
const SHARDS: usize = 64;

/// One for all counts, so that a key is in the same shard of each.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);

/// A count for each key, in little memory.
struct KeyCounts {
    shards: [Shard; SHARDS],
    /// The commonest keys, kept as numbers until the end.
    ipv4: HashMap<Ipv4Addr, u64>,
}

#[derive(Default)]
struct Shard {
    /// The keys, one after another.
    text: Vec<u8>,
    slots: HashTable<Slot>,
}

struct Slot {
    start: usize,
    end: usize,
    count: u64,
}

impl Default for KeyCounts {
    fn default() -> Self {
        Self { shards: std::array::from_fn(|_| Shard::default()), ipv4: HashMap::default() }
    }
}

impl KeyCounts {
    fn count(&mut self, key: &[u8]) {
        let hash = HASHER.hash_one(key);
        // The tables use the lowest bits and the highest.
        self.shards[(hash >> 32) as usize % SHARDS].add(hash, key, 1);
    }

    fn count_ipv4(&mut self, address: Ipv4Addr) {
        *self.ipv4.entry(address).or_default() += 1;
    }

    fn bytes(&self) -> usize {
        let shards = self.shards.iter().map(|shard| shard.text.len() + shard.slots.allocation_size());
        shards.sum::<usize>() + self.ipv4.capacity() * size_of::<(Ipv4Addr, u64)>()
    }

    /// Asks for the room first, since the system may have less than our own limit allows.
    fn absorb(&mut self, other: Self) -> Result<(), LogError> {
        self.ipv4.try_reserve(other.ipv4.len()).map_err(|_| LogError::OutOfMemory)?;
        other.ipv4.into_iter().for_each(|(address, count)| *self.ipv4.entry(address).or_default() += count);
        for (shard, other) in self.shards.iter_mut().zip(other.shards) {
            shard.make_room_for(&other).ok_or(LogError::OutOfMemory)?;
            other.counts().for_each(|(key, count)| shard.add(HASHER.hash_one(key), key, count));
        }
        Ok(())
    }

    /// The `length` highest counts. Equal ones are in the order of their keys.
    fn top(self, length: usize, ipv4_text: impl Fn(Ipv4Addr) -> String) -> impl Iterator<Item = (Vec<u8>, u64)> {
        let mut best = BinaryHeap::<(Reverse<u64>, Vec<u8>)>::new();
        let mut offer = |count, key: &dyn Fn() -> Vec<u8>| {
            if best.len() < length {
                best.push((Reverse(count), key()));
            } else if let Some(mut last) = best.peek_mut().filter(|last| count >= last.0.0) {
                let entry = (Reverse(count), key());
                if entry < *last {
                    *last = entry;
                }
            }
        };
        self.shards.iter().flat_map(Shard::counts).for_each(|(key, count)| offer(count, &|| key.into()));
        self.ipv4.iter().for_each(|(address, count)| offer(*count, &|| ipv4_text(*address).into()));
        best.into_sorted_vec().into_iter().map(|(Reverse(count), key)| (key, count))
    }
}

impl Shard {
    fn add(&mut self, hash: u64, key: &[u8], count: u64) {
        let Self { text, slots } = self;
        match slots.find_mut(hash, |slot| slot.key(text) == key) {
            Some(slot) => slot.count += count,
            None => {
                let start = text.len();
                text.extend_from_slice(key);
                slots.insert_unique(hash, Slot { start, end: text.len(), count }, |slot| {
                    HASHER.hash_one(slot.key(text))
                });
            }
        }
    }

    fn make_room_for(&mut self, other: &Self) -> Option<()> {
        self.text.try_reserve(other.text.len()).ok()?;
        self.slots.try_reserve(other.slots.len(), |slot| HASHER.hash_one(slot.key(&self.text))).ok()
    }

    fn counts(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.slots.iter().map(|slot| (slot.key(&self.text), slot.count))
    }
}

impl Slot {
    fn key<'t>(&self, text: &'t [u8]) -> &'t [u8] {
        &text[self.start..self.end]
    }
}
