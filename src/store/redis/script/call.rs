//! Writes the script's input.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use redis::Cmd;

use super::Layout;
use super::source::{DIGEST, SOURCE};
use crate::algorithm::{Algorithm, Counter, Millis, Window};
use crate::store::meter::{RecordId, RecordName};
use crate::store::{ClientId, HoldId, Meter, Operation, Posting};

/// Later than any clock, and exact as a double.
const END_OF_TIME: Millis = 1 << 48;
/// Where the meters start: after seven numbers, and Lua counts from 1.
const METERS_AT: usize = 7 * size_of::<f64>() + 1;

/// Whose time a call runs at.
#[derive(Clone, Copy)]
pub enum Clock {
    /// Redis's own. The estimate serves to work out calendar windows, and the script checks that it was good enough.
    Redis { estimate: Millis },
    #[cfg(test)]
    Given(Millis),
}

/// The name of one of a client's records. The braces keep all of them in one Cluster slot.
pub fn write_key(out: &mut Vec<u8>, prefix: &str, client: ClientId, name: &RecordName) {
    for part in [prefix.as_bytes(), b"{", &client.hex(), b"}:", name.text.as_bytes()] {
        out.extend_from_slice(part);
    }
}

/// One run of the script, being put together.
pub struct Call<'a> {
    prefix: &'a str,
    /// What the script is told the time is; 0 makes it ask Redis.
    given: Millis,
    estimate: Millis,
    /// The times for which every calendar window in the call is the current one.
    valid: Range<Millis>,
    /// Only decisions, with no holds or bans, and one allowance for each counter.
    is_plain: bool,
    key_places: HashMap<RecordId, usize>,
    counters: Vec<Demand<'a>>,
    other_keys: Vec<(ClientId, &'a RecordName)>,
    meter_places: HashMap<*const Meter, u64>,
    meters: Vec<u8>,
    requests: Vec<u8>,
    layout: Layout,
}

/// What a batch asks of one counter.
struct Demand<'a> {
    first: &'a Posting,
    meter_place: u64,
    cost: u64,
}

impl<'a> Call<'a> {
    /// `postings` is how many are expected.
    pub fn new(prefix: &'a str, clock: Clock, postings: usize) -> Self {
        let (given, estimate) = match clock {
            Clock::Redis { estimate } => (0, estimate),
            #[cfg(test)]
            Clock::Given(now) => (now, now),
        };
        Self {
            prefix,
            given,
            estimate,
            valid: 0..END_OF_TIME,
            is_plain: true,
            key_places: HashMap::with_capacity_and_hasher(postings, Default::default()),
            counters: Vec::with_capacity(postings),
            other_keys: Vec::new(),
            meter_places: HashMap::default(),
            meters: Vec::new(),
            requests: Vec::with_capacity(postings * 9 * size_of::<f64>()),
            layout: Layout::with_capacity(postings),
        }
    }

    pub fn add(&mut self, operation: Operation, hold: HoldId, postings: &'a [Posting]) {
        put(&mut self.requests, [operation as u64, hold.0, postings.len() as u64]);
        for posting @ Posting { meter, client, cost, held } in postings {
            let place = self.meter(meter);
            let counter = self.counter(posting, place);
            let holds = if meter.has_holds() { self.other_key(*client, &meter.holds) } else { 0 };
            let ban = if meter.terms.ban.is_some() { self.other_key(*client, &meter.ban) } else { 0 };
            self.is_plain &= operation == Operation::Decide && holds == 0 && ban == 0;
            put(&mut self.requests, [place, counter, holds, ban, *cost, *held]);
        }
    }

    /// `with_source` is for a server that may not know the script yet.
    pub fn command(self, with_source: bool) -> (Cmd, Layout) {
        let (input, keys) = (self.input(), self.counters.len() + self.other_keys.len());
        let mut command = Cmd::with_capacity(keys + 4, keys * 80 + input.len() + 64);
        let (name, script) = if with_source { ("EVAL", &*SOURCE) } else { ("EVALSHA", &*DIGEST) };
        command.arg(name).arg(script).arg(keys);
        let counters = self.counters.iter().map(|Demand { first, .. }| (first.client, &first.meter.counter));
        let mut key = Vec::with_capacity(128);
        for (client, name) in counters.chain(self.other_keys) {
            key.clear();
            write_key(&mut key, self.prefix, client, name);
            command.arg(&key[..]);
        }
        command.arg(input);
        (command, self.layout)
    }

    fn input(&self) -> Vec<u8> {
        let counters_at = METERS_AT + self.meters.len();
        let requests_at = counters_at + self.counters.len() * 2 * size_of::<f64>();
        let mut input = Vec::with_capacity(requests_at + self.requests.len());
        put(&mut input, [self.given, self.valid.start, self.valid.end]);
        put(&mut input, [self.counters.len(), counters_at, requests_at, self.is_plain.into()].map(|it| it as u64));
        input.extend_from_slice(&self.meters);
        self.counters.iter().for_each(|demand| put(&mut input, [demand.meter_place, demand.cost]));
        input.extend_from_slice(&self.requests);
        input
    }

    /// 0 under `concurrency`, which has no counter.
    fn counter(&mut self, posting: &'a Posting, meter_place: u64) -> u64 {
        let Some(limit) = posting.meter.allowance.limit() else { return 0 };
        let index = *self.key_places.entry(posting.counter()).or_insert_with(|| {
            self.counters.push(Demand { first: posting, meter_place, cost: 0 });
            self.layout.algorithms.push(limit.algorithm);
            self.counters.len() - 1
        });
        let demand = &mut self.counters[index];
        demand.cost = demand.cost.saturating_add(posting.cost);
        self.is_plain &= demand.first.meter.allowance == posting.meter.allowance;
        self.layout.counters.push(index);
        index as u64 + 1
    }

    fn other_key(&mut self, client: ClientId, name: &'a RecordName) -> u64 {
        let place = self.key_places.entry(name.of(client)).or_insert_with(|| {
            self.other_keys.push((client, name));
            self.other_keys.len()
        });
        *place as u64
    }

    fn meter(&mut self, meter: &'a Arc<Meter>) -> u64 {
        let next = (METERS_AT + self.meters.len()) as u64;
        let place = *self.meter_places.entry(Arc::as_ptr(meter)).or_insert(next);
        if place == next {
            self.describe(meter);
        }
        place
    }

    fn describe(&mut self, meter: &Meter) {
        let allowance = meter.allowance.limit().map_or([0, 0, 0, 0, meter.allowance.capacity(), 0], |limit| {
            let (kind, mut detail) = match limit.algorithm {
                Algorithm::TokenBucket | Algorithm::LeakyBucket => (1, 0),
                Algorithm::FixedWindow => (2, 0),
                Algorithm::SlidingWindowCounter => (3, 0),
                Algorithm::SlidingWindowLog => (4, 0),
                Algorithm::SlidingWindowRing { slots } => (4, slots.into()),
            };
            if let Window::Calendar(..) = limit.window {
                let current = limit.window.around(self.estimate);
                self.valid = self.valid.start.max(current.start)..self.valid.end.min(current.end);
                detail = current.end;
            }
            let record_size = Counter::record_size(limit.algorithm) as u64;
            [kind, limit.window.length(), limit.rate, detail, limit.capacity, record_size]
        });
        put(&mut self.meters, allowance);
        put(&mut self.meters, [meter.terms.ban.unwrap_or(0), meter.terms.shadow.into()]);
    }
}

fn put<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    out.extend_from_slice(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
}
