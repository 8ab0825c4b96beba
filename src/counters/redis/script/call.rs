//! The scripts' text, and their input.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use redis::{Cmd, Script};

use super::Layout;
use crate::counters::credits::GRANT_ID_LASTS;
use crate::counters::stamp::{Detail, FolioCopy, LeaseRequest, Posting, Stamp};
use crate::counters::{CounterUpdate, Grant, HoldId, Operation};
use crate::policy::algorithm::{Algorithm, CalendarUnit, Counter, Limit, Millis, Window};
use crate::policy::{ClientId, RecordId, RecordName, Tier};

/// Later than any clock, and exact as a double.
const END_OF_TIME: Millis = 1 << 48;
/// Where the tiers start: after seven numbers, and Lua counts from 1.
const TIERS_AT: usize = 7 * size_of::<f64>() + 1;

/// Whose time a call runs at.
#[derive(Clone, Copy)]
pub enum ScriptClock {
    /// Redis's own. The estimate serves to work out calendar windows, and the script checks that it was good enough.
    Redis { estimate: Millis },
    #[cfg(test)]
    Given(Millis),
}

impl ScriptClock {
    fn given_and_estimate(self) -> (Millis, Millis) {
        match self {
            Self::Redis { estimate } => (0, estimate),
            #[cfg(test)]
            Self::Given(now) => (now, now),
        }
    }
}

/// The name of one of a client's records. The braces keep all of them in one Cluster slot.
pub fn write_key(out: &mut Vec<u8>, prefix: &str, client: ClientId, name: &RecordName, is_copy: bool) {
    let owner: &[u8] = if is_copy { b"}:books:" } else { b"}:" };
    for part in [prefix.as_bytes(), b"{", &client.hex(), owner, name.text.as_bytes()] {
        out.extend_from_slice(part);
    }
}

/// The name of a record that is not a copy of the books.
pub fn key(prefix: &str, client: ClientId, name: &RecordName) -> String {
    let mut key = Vec::new();
    write_key(&mut key, prefix, client, name, false);
    String::from_utf8_lossy(&key).into_owned()
}

/// Whether the update's counter, and so its holds, go by the names of a copy.
fn counts_on_copy(update: &CounterUpdate) -> bool {
    update.stamp.is_some_and(|stamp| stamp.is_copy) && update.tier.is_lasting()
}

/// One run of the script, being put together.
pub struct ScriptCall<'a> {
    prefix: &'a str,
    /// What the script is told the time is; 0 makes it ask Redis.
    given: Millis,
    estimate: Millis,
    /// The times for which every calendar window in the call is the current one.
    valid: Range<Millis>,
    /// Only decisions with no holds, bans or looks, and one allowance and one stamp for each counter.
    is_plain: bool,
    key_indexes: HashMap<(RecordId, bool), usize>,
    counters: Vec<CounterDemand<'a>>,
    other_keys: Vec<(ClientId, Cow<'a, RecordName>, bool)>,
    tier_offsets: HashMap<*const Tier, u64>,
    tiers: Vec<u8>,
    requests: Vec<u8>,
    layout: Layout,
}

/// What a batch asks of one counter.
struct CounterDemand<'a> {
    first: &'a CounterUpdate,
    /// The index of that key, or 0.
    credits: u64,
    tier_at: u64,
    cost: u64,
}

impl<'a> ScriptCall<'a> {
    /// `updates` is how many are expected.
    pub fn new(prefix: &'a str, clock: ScriptClock, updates: usize) -> Self {
        let (given, estimate) = clock.given_and_estimate();
        Self {
            prefix,
            given,
            estimate,
            valid: 0..END_OF_TIME,
            is_plain: true,
            key_indexes: HashMap::with_capacity_and_hasher(updates, Default::default()),
            counters: Vec::with_capacity(updates),
            other_keys: Vec::new(),
            tier_offsets: HashMap::default(),
            tiers: Vec::new(),
            requests: Vec::with_capacity(updates * 9 * size_of::<f64>()),
            layout: Layout::with_capacity(updates),
        }
    }

    pub fn add(&mut self, operation: Operation, hold: HoldId, updates: &'a [CounterUpdate]) {
        self.requests.push(operation as u8);
        self.requests.extend((updates.len() as u32).to_le_bytes());
        for update @ CounterUpdate { tier, client, .. } in updates {
            let tier_at = self.tier(tier);
            let counter = self.counter(update, tier_at);
            let mut declare = |is_wanted: bool, name: &'a RecordName, is_copy| {
                if is_wanted { self.other_key(*client, Cow::Borrowed(name), is_copy) } else { 0 }
            };
            let holds = declare(update.has_holds(), &tier.holds, counts_on_copy(update));
            let ban = declare(tier.terms.ban.is_some(), &tier.ban, false);
            let credits = declare(update.stamp.is_some(), &tier.credits, update.stamp.is_some_and(|it| it.is_copy));
            let claim =
                update.claim().map_or(0, |_| self.other_key(*client, Cow::Owned(tier.claim(hold.of(update))), false));
            self.is_plain &= operation == Operation::Decide
                && holds + ban + update.uncut == 0
                && !update.is_look()
                && update.stamp.map_or(!tier.is_lasting(), |stamp| stamp.slip > 0);
            if let Some(demand) = self.counters.get_mut((counter as usize).wrapping_sub(1)) {
                demand.credits = credits;
            }

            let indexes = [tier_at, counter, holds, ban, credits, claim].map(|index| (index as u32).to_le_bytes());
            self.requests.extend_from_slice(indexes.as_flattened());
            put(&mut self.requests, [update.cost, update.held, update.uncut, hold.of(update)]);
            self.requests.extend((update.hold_lifetime() as u32).to_le_bytes());
            self.requests.extend([update.mode as u8, update.overage.into()]);
            update.stamp.into_iter().for_each(|stamp| put_stamp(&mut self.requests, stamp));
            match update.detail.as_deref() {
                Some(&Detail::Claim { token, life }) => put(&mut self.requests, [token, life]),
                Some(Detail::Posting(posting)) => put_text(&mut self.requests, &describe_posting(posting)),
                Some(&Detail::Lease(LeaseRequest { id, is_new, spent, keep, least, want })) => {
                    let numbers = [id, is_new.into(), spent, keep, least, want];
                    put_text(&mut self.requests, numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
                }
                Some(Detail::Copy(copy)) => {
                    let described = self.describe_copy(update, copy);
                    put_text(&mut self.requests, &described);
                }
                None if operation == Operation::Refund => put(&mut self.requests, update.returned_credits.into()),
                None => {}
            }
        }
    }

    fn describe_copy(&mut self, CounterUpdate { tier, client, .. }: &'a CounterUpdate, copy: &FolioCopy) -> Vec<u8> {
        let mut out = Vec::with_capacity(128);
        for (is_sought, name) in copy.seeks_earlier.into_iter().zip([&tier.credits, &tier.counter]) {
            let index = if is_sought { self.other_key(*client, Cow::Borrowed(name), false) } else { 0 };
            out.extend((index as u32).to_le_bytes());
        }
        let or_negative = |number: Option<u64>| number.map_or(-1, |number| number as i64);
        put_signed(&mut out, [Some(copy.version), copy.credits.debt].map(or_negative));
        put(&mut out, copy.counter.as_ref().map_or([0; 3], |counter| [counter.least, counter.most, counter.since]));
        put_text(&mut out, &packed(copy.credits.by_expiry.iter().flat_map(|(&expires, &amount)| [expires, amount])));
        let counter = copy.counter.as_ref().zip(tier.allowance.limit());
        put_text(
            &mut out,
            &counter.map_or_else(Vec::new, |(counter, limit)| stored(limit.algorithm, &counter.numbers)),
        );
        for &(tab, slip) in &copy.posted {
            out.extend(tab.0.to_be_bytes());
            put(&mut out, [slip]);
        }
        out
    }

    /// `with_source` is for a server that may not know the script yet.
    pub fn command(self, with_source: bool) -> (Cmd, Layout) {
        let (input, keys) = (self.input(), self.counters.len() + self.other_keys.len());
        let mut command = Cmd::with_capacity(keys + 4, keys * 80 + input.len() + 64);
        let (name, script) = if with_source { ("EVAL", &*SOURCE) } else { ("EVALSHA", &*DIGEST) };
        command.arg(name).arg(script).arg(keys);
        let counter = |&CounterDemand { first, .. }: &CounterDemand<'a>| {
            (first.client, Cow::Borrowed(&first.tier.counter), counts_on_copy(first))
        };
        let counters = self.counters.iter().map(counter);
        let mut key = Vec::with_capacity(128);
        for (client, name, is_copy) in counters.chain(self.other_keys) {
            key.clear();
            write_key(&mut key, self.prefix, client, &name, is_copy);
            command.arg(&key[..]);
        }
        command.arg(input);
        (command, self.layout)
    }

    fn input(&self) -> Vec<u8> {
        let counters_at = TIERS_AT + self.tiers.len();
        let mut stamps = Vec::new();
        for (number, CounterDemand { first, credits, cost, .. }) in (1..).zip(&self.counters).filter(|_| self.is_plain)
        {
            if let Some(stamp) = first.stamp {
                stamps.extend([number, *credits as u32].map(u32::to_le_bytes).as_flattened());
                put(&mut stamps, [if first.tier.is_lasting() { *cost } else { 0 }]);
                put_stamp(&mut stamps, stamp);
            }
        }
        let requests_at = counters_at + self.counters.len() * 2 * size_of::<f64>() + stamps.len();
        let mut input = Vec::with_capacity(requests_at + self.requests.len());
        put(&mut input, [self.given, self.valid.start, self.valid.end]);
        put(&mut input, [self.counters.len(), counters_at, requests_at, self.is_plain.into()].map(|it| it as u64));
        input.extend_from_slice(&self.tiers);
        self.counters.iter().for_each(|demand| put(&mut input, [demand.tier_at, demand.cost]));
        input.extend_from_slice(&stamps);
        input.extend_from_slice(&self.requests);
        input
    }

    /// 0 under `concurrency`, which has no counter.
    fn counter(&mut self, update: &'a CounterUpdate, tier_at: u64) -> u64 {
        let Some(limit) = update.tier.allowance.limit() else { return 0 };
        let index = *self.key_indexes.entry((update.counter(), counts_on_copy(update))).or_insert_with(|| {
            self.counters.push(CounterDemand { first: update, tier_at, cost: 0, credits: 0 });
            self.layout.algorithms.push((limit.algorithm, update.stamp.is_some()));
            self.counters.len() - 1
        });
        let demand = &mut self.counters[index];
        demand.cost = demand.cost.saturating_add(update.cost);
        self.is_plain &= demand.first.tier.allowance == update.tier.allowance && demand.first.stamp == update.stamp;
        self.layout.counters.push(index);
        index as u64 + 1
    }

    fn other_key(&mut self, client: ClientId, name: Cow<'a, RecordName>, is_copy: bool) -> u64 {
        let index = self.key_indexes.entry((name.of(client), is_copy)).or_insert_with(|| {
            self.other_keys.push((client, name, is_copy));
            self.other_keys.len()
        });
        *index as u64
    }

    fn tier(&mut self, tier: &'a Arc<Tier>) -> u64 {
        let next = (TIERS_AT + self.tiers.len()) as u64;
        let offset = *self.tier_offsets.entry(Arc::as_ptr(tier)).or_insert(next);
        if offset == next {
            self.describe(tier);
        }
        offset
    }

    fn describe(&mut self, tier: &Tier) {
        let (limit, capacity) = (tier.allowance.limit(), tier.allowance.capacity());
        let (algorithm, parameters) = limit.map_or((0, [0; 3]), |limit| self.algorithm(limit));
        let record_size = limit.map_or(0, |limit| Counter::record_size(limit.algorithm));
        put(&mut self.tiers, [algorithm, capacity, record_size as u64]);
        put(&mut self.tiers, parameters);

        self.tiers.extend([tier.kind().len() as u8, tier.is_lasting().into()]);
        put(&mut self.tiers, [limit.map_or(0, Limit::debt_cap), tier.terms.ban.unwrap_or(0)]);
        self.tiers.extend([tier.terms.shadow, tier.counts_overage(), tier.has_holds()].map(u8::from));
    }

    /// The number under which `batch.lua` knows the algorithm, and the parameters that its function takes.
    fn algorithm(&mut self, limit: &Limit) -> (u64, [u64; 3]) {
        let (window, length) = (&limit.window, limit.window.length());
        match (limit.algorithm, window) {
            (Algorithm::TokenBucket | Algorithm::LeakyBucket, _) => (1, [length, limit.rate, 0]),
            (Algorithm::FixedWindow, Window::Span(_)) => (2, [length, 0, 0]),
            (Algorithm::FixedWindow, Window::Calendar(CalendarUnit::BillingMonth(_), _)) => {
                let month = self.current(window);
                (5, [month.start, month.end, window.around(month.end).end])
            }
            (Algorithm::FixedWindow, Window::Calendar(..)) => (2, [length, self.current(window).end, 0]),
            (Algorithm::SlidingWindowCounter, _) => (3, [length, 0, 0]),
            (Algorithm::SlidingWindowLog, _) => (4, [length, 0, 0]),
            (Algorithm::SlidingWindowRing { slots }, _) => (4, [length, slots.into(), 0]),
        }
    }

    /// The calendar window of the estimated time. The call is then valid only inside it.
    fn current(&mut self, window: &Window) -> Range<Millis> {
        let current = window.around(self.estimate);
        self.valid = self.valid.start.max(current.start)..self.valid.end.min(current.end);
        current
    }
}

/// The command that applies a grant. The first key, which is returned too, is that of the credits.
pub fn grant(prefix: &str, clock: ScriptClock, tier: &Tier, client: ClientId, grant: &Grant) -> (String, Cmd) {
    let key = |name: &RecordName| key(prefix, client, name);
    let (credits, id) = (key(&tier.credits), grant.id.as_ref().map(|id| key(&tier.grant(id))));
    let mut command = redis::cmd("EVAL");
    command.arg(&*GRANT_SOURCE).arg(1 + id.iter().len()).arg(&credits).arg(id);
    command.arg(clock.given_and_estimate().0).arg(grant.amount).arg(grant.expiry()).arg(GRANT_ID_LASTS);
    (credits, command)
}

fn put_stamp(out: &mut Vec<u8>, Stamp { tab, slip, life, is_copy, needs_copy }: Stamp) {
    out.extend(tab.0.to_be_bytes().into_iter().chain([slip as u8 % 2]));
    put(out, [slip, life]);
    out.extend([is_copy, needs_copy].map(u8::from));
}

fn describe_posting(posting: &Posting) -> Vec<u8> {
    let mut out = [posting.heard.is_some(), posting.still_counts, posting.closes].map(u8::from).to_vec();
    let heard = posting.heard.unwrap_or_default();
    put(&mut out, [posting.late, posting.stale, posting.stale_beyond]);
    put_signed(&mut out, [heard.counted, heard.credits]);
    put(&mut out, [heard.overage, heard.expires]);
    out
}

/// A counter as Redis stores it. A list can't be empty, so a log without entries gets one that has expired.
fn stored(algorithm: Algorithm, numbers: &[u64]) -> Vec<u8> {
    if !algorithm.is_log() {
        return packed(numbers.iter().copied());
    }
    let amounts = if numbers.is_empty() { &[[0, 0]] } else { numbers.as_chunks().0 };
    let entry = |total: &mut u64, &[expires, amount]: &[u64; 2]| {
        *total += amount;
        Some([expires, *total - amount, *total])
    };
    packed(amounts.iter().scan(0, entry).flatten())
}

fn packed(numbers: impl Iterator<Item = u64>) -> Vec<u8> {
    numbers.flat_map(|number| number.to_be_bytes().into_iter().skip(2)).collect()
}

fn put_text(out: &mut Vec<u8>, text: &[u8]) {
    out.extend((text.len() as u32).to_le_bytes());
    out.extend_from_slice(text);
}

fn put_signed<const N: usize>(out: &mut Vec<u8>, numbers: [i64; N]) {
    out.extend_from_slice(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
}

fn put<const N: usize>(out: &mut Vec<u8>, numbers: [u64; N]) {
    out.extend_from_slice(numbers.map(|number| (number as f64).to_le_bytes()).as_flattened());
}

/// Redis has no `require`, so each file is put in the place that requires it. A file comes before those it requires.
const FILES: [(&str, &str); 15] = [
    ("requests", include_str!("requests.lua")),
    ("update", include_str!("update.lua")),
    ("mend", include_str!("mend.lua")),
    ("state", include_str!("state.lua")),
    ("holds", include_str!("holds.lua")),
    ("leases", include_str!("leases.lua")),
    ("stamps", include_str!("stamps.lua")),
    ("credits", include_str!("credits.lua")),
    ("bucket", include_str!("../../../policy/algorithm/bucket.lua")),
    ("fixed_window", include_str!("../../../policy/algorithm/fixed_window.lua")),
    ("billing_month", include_str!("../../../policy/algorithm/billing_month.lua")),
    ("sliding_counter", include_str!("../../../policy/algorithm/sliding_counter.lua")),
    ("sliding_log", include_str!("../../../policy/algorithm/sliding_log.lua")),
    ("sliding_ring", include_str!("../../../policy/algorithm/sliding_ring.lua")),
    ("scale", include_str!("../../../policy/algorithm/scale.lua")),
];

static SOURCE: LazyLock<String> = LazyLock::new(|| assemble(include_str!("batch.lua")));
static DIGEST: LazyLock<String> = LazyLock::new(|| Script::new(&SOURCE).get_hash().to_owned());
static GRANT_SOURCE: LazyLock<String> = LazyLock::new(|| assemble(include_str!("grant.lua")));

fn assemble(main: &str) -> String {
    FILES.iter().fold(main.to_owned(), |source, (name, file)| {
        source.replace(&format!("require('{name}')"), &format!("(function()\n{file}end)()"))
    })
}
