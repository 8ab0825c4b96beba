//! The Lua script, and how a batch of requests is put to it.
//!
//! Input and reply are each one flat MessagePack array of integers, which Redis reads and writes in C:
//!
//! ```text
//! input    clock, earliest, latest, number of meters, meter..., request...
//! meter    algorithm, window, rate, capacity, slots, calendar end, queues, ban, has holds, shadow
//! request  operation, hold ID, number of postings, posting...
//! posting  meter, counter key, cost, [holds key, held], [ban key]
//! reply    now, then for each posting: refusal, used, reset, wait
//! ```
//!
//! Meters and keys are named by their place, from 1, so each is sent, read and written once however many requests
//! share it.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use redis::{Cmd, Script};

use crate::algorithm::{Algorithm, Millis, Window};
use crate::store::meter::{RecordId, RecordName};
use crate::store::{ClientId, HoldId, Meter, Operation, Outcome, Outcomes, Posting, Refusal};

/// Each of these files becomes a local function, so that a call pays to set up only the parts that it uses.
const MODULES: [(&str, &str); 5] = [
    ("load_bucket", include_str!("../../../algorithm/bucket.lua")),
    ("load_fixed_window", include_str!("../../../algorithm/fixed_window.lua")),
    ("load_sliding_counter", include_str!("../../../algorithm/sliding_counter.lua")),
    ("load_sliding_log", include_str!("../../../algorithm/sliding_log.lua")),
    ("load_holds", include_str!("holds.lua")),
];

/// Each of these files returns one function.
const FUNCTIONS: [(&str, &str); 2] = [
    ("scale", include_str!("../../../algorithm/scale.lua")),
    ("ring_expiry", include_str!("../../../algorithm/sliding_ring.lua")),
];

static SOURCE: LazyLock<String> = LazyLock::new(|| {
    let functions = FUNCTIONS.map(|(name, body)| format!("local {name} = (function()\n{body}end)()\n"));
    let modules = MODULES.map(|(name, body)| format!("local function {name}()\n{body}end\n"));
    [include_str!("prelude.lua"), &functions.concat(), &modules.concat(), include_str!("operations.lua")].concat()
});

static DIGEST: LazyLock<String> = LazyLock::new(|| Script::new(&SOURCE).get_hash().to_owned());

/// Later than any clock, and exact as a double.
const END_OF_TIME: Millis = 1 << 48;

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
    key_places: HashMap<RecordId, u64>,
    key_text: Vec<u8>,
    key_ends: Vec<usize>,
    /// Whoever adds a request keeps it until the call is sent, so addresses tell meters apart.
    meter_places: HashMap<usize, u64>,
    meters: Numbers,
    requests: Numbers,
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
            key_places: HashMap::with_capacity_and_hasher(postings, Default::default()),
            key_text: Vec::with_capacity(postings * 80),
            key_ends: Vec::with_capacity(postings),
            meter_places: HashMap::default(),
            meters: Numbers::with_capacity(32),
            requests: Numbers::with_capacity(postings * 8),
        }
    }

    pub fn add(&mut self, operation: Operation, hold: HoldId, postings: &[Posting]) {
        self.requests.extend([operation as u64, hold.0, postings.len() as u64]);
        for Posting { meter, client, cost, held } in postings {
            let counter = if meter.allowance.limit().is_some() { self.key(*client, &meter.counter) } else { 0 };
            let place = self.meter(meter);
            self.requests.extend([place, counter, *cost]);
            if meter.has_holds() {
                let holds = self.key(*client, &meter.holds);
                self.requests.extend([holds, *held]);
            }
            if meter.terms.ban.is_some() {
                let ban = self.key(*client, &meter.ban);
                self.requests.extend([ban]);
            }
        }
    }

    /// `with_source` is for a server that may not know the script yet.
    pub fn command(self, with_source: bool) -> Cmd {
        let mut head = Numbers::with_capacity(32 + self.meters.bytes.len() + self.requests.bytes.len());
        let _never_fails = rmp::encode::write_array_len(&mut head.bytes, 4 + self.meters.count + self.requests.count);
        head.extend([self.given, self.valid.start, self.valid.end, self.meter_places.len() as u64]);
        let mut input = head.bytes;
        input.extend_from_slice(&self.meters.bytes);
        input.extend_from_slice(&self.requests.bytes);

        let mut command = Cmd::with_capacity(self.key_ends.len() + 4, self.key_text.len() + input.len() + 64);
        let (name, script) = if with_source { ("EVAL", &*SOURCE) } else { ("EVALSHA", &*DIGEST) };
        command.arg(name).arg(script).arg(self.key_ends.len());
        let mut start = 0;
        for end in self.key_ends {
            command.arg(&self.key_text[start..end]);
            start = end;
        }
        command.arg(input);
        command
    }

    fn key(&mut self, client: ClientId, name: &RecordName) -> u64 {
        *self.key_places.entry(name.of(client)).or_insert_with(|| {
            write_key(&mut self.key_text, self.prefix, client, name);
            self.key_ends.push(self.key_text.len());
            self.key_ends.len() as u64
        })
    }

    fn meter(&mut self, meter: &Arc<Meter>) -> u64 {
        let next = self.meter_places.len() as u64 + 1;
        let place = *self.meter_places.entry(Arc::as_ptr(meter).addr()).or_insert(next);
        if place == next {
            self.describe(meter);
        }
        place
    }

    fn describe(&mut self, meter: &Meter) {
        let allowance = meter.allowance.limit().map_or([0, 0, 0, meter.allowance.capacity(), 0, 0, 0], |limit| {
            let (algorithm, slots) = match limit.algorithm {
                Algorithm::TokenBucket | Algorithm::LeakyBucket => (1, 0),
                Algorithm::FixedWindow => (2, 0),
                Algorithm::SlidingWindowCounter => (3, 0),
                Algorithm::SlidingWindowLog => (4, 0),
                Algorithm::SlidingWindowRing { slots } => (4, slots.into()),
            };
            let mut calendar_end = 0;
            if let Window::Calendar(..) = limit.window {
                let current = limit.window.around(self.estimate);
                self.valid = self.valid.start.max(current.start)..self.valid.end.min(current.end);
                calendar_end = current.end;
            }
            let queues = limit.algorithm == Algorithm::LeakyBucket;
            [algorithm, limit.window.length(), limit.rate, limit.capacity, slots, calendar_end, queues.into()]
        });
        self.meters.extend(allowance);
        self.meters.extend([meter.terms.ban.unwrap_or(0), meter.has_holds().into(), meter.terms.shadow.into()]);
    }
}

/// Part of a MessagePack array of integers.
struct Numbers {
    bytes: Vec<u8>,
    count: u32,
}

impl Numbers {
    fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    fn extend<const N: usize>(&mut self, numbers: [u64; N]) {
        for number in numbers {
            let _never_fails = rmp::encode::write_uint(&mut self.bytes, number);
        }
        self.count += N as u32;
    }
}

/// The script's answer to a [`Call`]. Every reading gives `None` on anything but what the script writes.
pub struct Reply<'a> {
    pub now: Millis,
    rest: &'a [u8],
}

impl<'a> Reply<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        rmp::decode::read_array_len(&mut bytes).ok()?;
        let mut reply = Self { now: 0, rest: bytes };
        reply.now = reply.number()?;
        Some(reply)
    }

    /// False if the estimate of the clock was in another calendar window: the call has to be made anew.
    pub fn has_run(&self) -> bool {
        !self.rest.is_empty()
    }

    /// The outcomes of the next request.
    pub fn outcomes(&mut self, postings: &[Posting]) -> Option<Outcomes> {
        let mut outcomes = Outcomes::new();
        for posting in postings {
            let refusals = [None, Some(Refusal::Spent), Some(Refusal::Held), Some(Refusal::Banned)];
            let refusal = *refusals.get(self.number()? as usize)?;
            let (used, reset, wait) = (self.number()?, self.number()?, self.number()?);
            outcomes.push(Some(Outcome { refusal, capacity: posting.meter.allowance.capacity(), used, reset, wait }));
        }
        Some(outcomes)
    }

    fn number(&mut self) -> Option<u64> {
        rmp::decode::read_int(&mut self.rest).ok().filter(|&number| number < 1 << 53)
    }
}
