//! All that the database knows of one client under one rule, and what a slip does to it. It is a stored format.

use std::cmp::Reverse;

use prost::Message;

use super::ledger::{Ledger, StoredLedger};
use super::slip::{Run, Slip, Split};
use crate::books::{BooksError, FolioKey, StoredFolio};
use crate::counters::credits::Credits;
use crate::counters::operation::MOST_USAGE;
use crate::counters::stamp::{CounterCopy, FolioCopy, PENDING_MARK_LASTS, TabId};
use crate::counters::written_limit::WrittenLimit;
use crate::policy::algorithm::{Algorithm, Counter, DAY, Limit, Millis};
use crate::policy::{Standing, Tier};

const FORMAT: u8 = 1;
/// Besides those that are in use, so many of the tabs that posted last are remembered.
const MOST_OLD_TABS: usize = 32;
/// The times of a slip are only as exact as this.
const SLACK: Millis = 60_000;
/// No change takes longer. So a folio has all that began this long before it was read, and beats a store's copy of that
/// age even if a backup has been put back.
const LONGEST_CHANGE: Millis = 5_000;
const CREDITS: &str = "credits";

#[derive(Default)]
pub struct Folio {
    pub ledger: Ledger,
    stored: Stored,
}

#[derive(Message)]
struct Stored {
    /// Grows with each change, and never lags the clock.
    #[prost(uint64, tag = "1")]
    version: u64,
    #[prost(message, optional, tag = "2")]
    ledger: Option<StoredLedger>,
    #[prost(message, repeated, tag = "3")]
    counters: Vec<FolioCounter>,
    #[prost(message, repeated, tag = "4")]
    posted: Vec<PostedSlip>,
    /// When the last of the tabs that are no longer remembered had posted.
    #[prost(uint64, tag = "5")]
    forgotten: Millis,
    /// What has been taken in from Redis: the kinds of counters, and `credits`.
    #[prost(string, repeated, tag = "6")]
    taken_in: Vec<String>,
    #[prost(bool, tag = "7")]
    is_account: bool,
}

/// The last slip of one tab, and what was made of it.
#[derive(Clone, Copy, Message)]
struct PostedSlip {
    #[prost(fixed64, tag = "1")]
    tab: u64,
    #[prost(uint64, tag = "2")]
    number: u64,
    #[prost(uint64, tag = "3")]
    time: Millis,
    #[prost(uint64, tag = "4")]
    credits: u64,
    #[prost(uint64, tag = "5")]
    overage: u64,
}

#[derive(Message)]
struct FolioCounter {
    #[prost(string, tag = "1")]
    kind: String,
    /// The limit that it was last charged under.
    #[prost(message, optional, tag = "2")]
    limit: Option<WrittenLimit>,
    #[prost(uint64, tag = "3")]
    capacity: u64,
    #[prost(uint64, repeated, tag = "4")]
    numbers: Vec<u64>,
    /// When it was last charged, last reset, and when it stops mattering.
    #[prost(uint64, tag = "5")]
    charged: Millis,
    #[prost(uint64, tag = "6")]
    cleared: Millis,
    #[prost(uint64, tag = "7")]
    ends: Millis,
    /// In a fixed window, the part of the usage that the limit has not paid, and the highest limit that has applied.
    #[prost(uint64, tag = "8")]
    excess: u64,
    #[prost(uint64, tag = "9")]
    highest: u64,
}

/// What Redis had of a client before there was a database.
#[derive(Clone, Default)]
pub struct Earlier {
    pub credits: Credits,
    /// As [`Counter::numbers`] gives them.
    pub counter: Vec<u64>,
}

impl Folio {
    pub fn read(key: &FolioKey, content: Option<&[u8]>) -> Result<Self, BooksError> {
        let Some(content) = content else { return Ok(Self::default()) };
        let stored = content.strip_prefix(&[FORMAT]).and_then(|content| Stored::decode(content).ok());
        let damaged =
            || BooksError(format!("the folio of client {} under the rule {} is damaged", key.client, key.rule));
        let mut stored = stored.ok_or_else(damaged)?;
        Ok(Self { ledger: stored.ledger.take().unwrap_or_default().into(), stored })
    }

    /// Call it before each change.
    pub fn touch(&mut self, is_account: bool, now: Millis) {
        (self.stored.version, self.stored.is_account) =
            (now.max(self.stored.version + 1), self.stored.is_account || is_account);
    }

    pub fn write(mut self, key: FolioKey, now: Millis) -> StoredFolio {
        let (stored, has_had_grant) = (&mut self.stored, self.ledger.credits.has_had_grant());
        stored.counters.retain(|counter| counter.ends.max(counter.cleared) + DAY > now);
        stored.posted.sort_by_key(|posted| Reverse(posted.time));
        let kept = MOST_OLD_TABS + stored.posted.partition_point(|posted| posted.time + PENDING_MARK_LASTS > now);
        stored.forgotten = stored.posted.get(kept).map_or(stored.forgotten, |newest| newest.time);
        stored.posted.truncate(kept);
        stored.ledger = has_had_grant.then(|| self.ledger.stored());

        let ends = stored.counters.iter().map(|counter| counter.ends).fold(now, Millis::max) + DAY;
        let used = |counter: &FolioCounter| {
            let limit = counter.limit()?;
            Some(counter.open(&limit).usage().used(&limit, now))
        };
        let rank = (!has_had_grant && !stored.is_account).then(|| stored.counters.iter().filter_map(used).sum::<u64>());
        let mut content = Vec::with_capacity(1 + stored.encoded_len());
        content.push(FORMAT);
        stored.encode_raw(&mut content);
        StoredFolio {
            key,
            content,
            ends: (!has_had_grant).then_some(ends),
            rank: rank.map(|used| used.min(i32::MAX as u64) as u32),
        }
    }

    /// Adds a slip, unless it has been. Returns what credits and overage have paid of it that its receipts did not say.
    /// `on_own_clock` turns one of the slip's times into the database's.
    pub fn post(&mut self, tier: &Tier, slip: &Slip, on_own_clock: impl Fn(Millis) -> Millis, now: Millis) -> Split {
        let last_used = slip.runs.iter().map(|run| run.time).fold(slip.time, Millis::max);
        match self.stored.posted.iter().find(|posted| posted.tab == slip.tab) {
            Some(&PostedSlip { number, credits, overage, .. }) if number == slip.number => {
                return Split { credits, overage };
            }
            Some(posted) if posted.number > slip.number => return Split::default(),
            None if on_own_clock(last_used) <= self.stored.forgotten => {
                let units: u64 = slip.runs.iter().map(Run::units).sum();
                tracing::error!(
                    rule = &*tier.rule,
                    units,
                    "a charge is dropped, since it is too old to tell if it was booked"
                );
                return Split::default();
            }
            _ => {}
        }
        let mut total = Split::default();
        for run in &slip.runs {
            let split = self.charge(tier, run, on_own_clock(run.time));
            (total.credits, total.overage) = (total.credits + split.credits, total.overage + split.overage);
        }
        let Split { credits, overage } = total;
        self.stored.posted.retain(|posted| posted.tab != slip.tab);
        self.stored.posted.push(PostedSlip { tab: slip.tab, number: slip.number, time: now, credits, overage });
        total
    }

    /// Pays from the limit, then from credits, and then as overage or debt.
    pub fn charge(&mut self, tier: &Tier, run: &Run, time: Millis) -> Split {
        match run.credits {
            ..0 => self.ledger.give_back(run.credits.unsigned_abs(), run.expires, time),
            credits => _ = self.ledger.spend(credits as u64, time, true),
        }
        let ledger = &mut self.ledger;
        let mut pay = |beyond: u64| {
            let credits = ledger.spend(beyond, time, !run.has_overage);
            (Split { credits, overage: if run.has_overage { beyond - credits } else { 0 } }, beyond - credits)
        };
        let counter = tier.lasting_limit().map(|limit| (limit, counter_mut(&mut self.stored.counters, tier)));
        match counter.filter(|(limit, counter)| time >= counter.since(limit, counter.charged)) {
            Some((limit, counter)) => counter.charge(limit, run, time, pay),
            // The window is over, so what the store or the share made of its limit stands.
            None => pay(run.late_beyond.saturating_add(run.undivided)).0,
        }
    }

    pub fn clear(&mut self, tier: &Tier, now: Millis) {
        if tier.lasting_limit().is_some() {
            *counter_mut(&mut self.stored.counters, tier) = FolioCounter { cleared: now, ..FolioCounter::new(tier) };
            self.takes_in(tier.kind());
        }
    }

    /// Adds what it has not taken in before.
    pub fn take_in(&mut self, tier: &Tier, earlier: &Earlier, now: Millis) {
        if self.takes_in(CREDITS) && earlier.credits.has_had_grant() {
            self.ledger.open_with(&earlier.credits, now);
        }
        if let Some(limit) = tier.lasting_limit().filter(|_| self.takes_in(tier.kind())) {
            let counter = counter_mut(&mut self.stored.counters, tier);
            let (mut sum, since) = (
                Counter::from_numbers(limit.algorithm, &earlier.counter),
                counter.open(limit).usage().used(limit, now),
            );
            if since > 0 {
                sum.usage().add(limit, now, since);
            }
            counter.close(limit, sum, now);
        }
    }

    /// Whether it has had a grant, and none of that came from Redis.
    pub fn began_here(&self) -> bool {
        self.ledger.credits.has_had_grant() && !self.has_taken_in(CREDITS)
    }

    pub fn copy(&self, tier: &Tier, now: Millis) -> FolioCopy {
        let counter = tier.lasting_limit().map(|limit| {
            let stored = self.counter(tier);
            let mut counter = stored.map_or_else(|| Counter::new(limit.algorithm), |stored| stored.open(limit));
            let later = if limit.algorithm.is_log() { now + leeway(limit) } else { now };
            let [least, most] = [later, now].map(|time| counter.usage().used(limit, time));
            let since = stored.map_or_else(|| limit.counts_since(now), |stored| stored.since(limit, now));
            CounterCopy { numbers: counter.numbers(), least, most, since }
        });
        let recent = self.stored.posted.iter().filter(|posted| posted.time + PENDING_MARK_LASTS + SLACK > now);
        FolioCopy {
            version: self.stored.version.max(now.saturating_sub(LONGEST_CHANGE)),
            credits: self.ledger.credits.clone(),
            posted: recent.map(|posted| (TabId(posted.tab), posted.number)).collect(),
            seeks_earlier: [!self.has_taken_in(CREDITS), counter.is_some() && !self.has_taken_in(tier.kind())],
            counter,
        }
    }

    /// Only the usage, its reset and the credits.
    pub fn standing(&self, tier: &Tier, now: Millis) -> Standing {
        let (used, reset) = tier.lasting_limit().zip(self.counter(tier)).map_or((0, 0), |(limit, stored)| {
            let mut counter = stored.open(limit);
            (counter.usage().used(limit, now), counter.usage().wait(limit, now, 0))
        });
        Standing {
            used,
            reset,
            credits: self.ledger.credits.total(now),
            debt: self.ledger.credits.debt,
            ..Standing::default()
        }
    }

    /// Those of the counters that still matter.
    pub fn limits(&self, now: Millis) -> Vec<Limit> {
        self.stored.counters.iter().filter(|counter| counter.ends > now).filter_map(FolioCounter::limit).collect()
    }

    fn counter(&self, tier: &Tier) -> Option<&FolioCounter> {
        self.stored.counters.iter().find(|counter| counter.kind == tier.kind())
    }

    fn has_taken_in(&self, what: &str) -> bool {
        self.stored.taken_in.iter().any(|taken| taken == what)
    }

    /// True only the first time.
    fn takes_in(&mut self, what: &str) -> bool {
        let is_first = !self.has_taken_in(what);
        self.stored.taken_in.extend(is_first.then(|| what.to_owned()));
        is_first
    }
}

fn counter_mut<'a>(counters: &'a mut Vec<FolioCounter>, tier: &Tier) -> &'a mut FolioCounter {
    match counters.iter().position(|counter| counter.kind == tier.kind()) {
        Some(index) => &mut counters[index],
        None => counters.push_mut(FolioCounter::new(tier)),
    }
}

/// By how long usage that drains may stay longer in a folio than in the store.
fn leeway(limit: &Limit) -> Millis {
    match limit.algorithm {
        Algorithm::FixedWindow => 0,
        algorithm if algorithm.is_log() => SLACK + limit.coarse_step(),
        _ => SLACK,
    }
}

impl FolioCounter {
    fn new(tier: &Tier) -> Self {
        Self { kind: tier.kind().to_owned(), ..Self::default() }
    }

    fn limit(&self) -> Option<Limit> {
        self.limit.clone()?.read(self.capacity)
    }

    fn since(&self, limit: &Limit, now: Millis) -> Millis {
        self.cleared.max(limit.counts_since(now))
    }

    fn open(&self, limit: &Limit) -> Counter {
        Counter::from_numbers(limit.algorithm, &self.numbers)
    }

    fn close(&mut self, limit: &Limit, mut counter: Counter, time: Millis) {
        counter.coarsen(limit);
        (self.limit, self.capacity, self.charged) =
            (Some(WrittenLimit::new(limit)), limit.capacity, self.charged.max(time));
        (self.numbers, self.ends) = (counter.numbers(), time + counter.usage().lifetime(limit, time));
    }

    /// `pay` takes the units that the limit has no room for, and returns their split and what credits have left unpaid.
    fn charge(&mut self, limit: &Limit, run: &Run, time: Millis, pay: impl FnOnce(u64) -> (Split, u64)) -> Split {
        let mut counter = self.open(limit);
        let usage = counter.usage();
        let mut used = usage.used(limit, time);
        if used == 0 || limit.algorithm != Algorithm::FixedWindow {
            (self.excess, self.highest) = (0, 0);
        }
        if let refunded @ 1.. = used.min(run.by_limit.min(0).unsigned_abs()) {
            usage.take_back(limit, time, refunded);
            used -= refunded;
        }
        if run.capacity > self.highest {
            // As in the store, all that was used counts against a raised limit.
            (self.excess, self.highest) = (0, run.capacity);
        }

        // Slips come in any order, so the store is believed unless the limit has paid more than it has. That happens
        // when the store had forgotten something, or had not yet heard of late units.
        let paid_by_limit = usage.used(limit, time + leeway(limit)).saturating_sub(self.excess);
        let heard = run.by_limit.max(0) as u64;
        let heard_fits = heard.min(self.highest.saturating_sub(paid_by_limit));
        used += heard_fits + run.excess;
        let late = run.late.saturating_add(run.undivided);
        let late_fits = late.min(run.capacity.saturating_sub(used.saturating_sub(self.excess + run.excess)));
        let (split, unpaid) = pay((heard - heard_fits).saturating_add(late - late_fits));

        let most = match run.has_overage {
            true if limit.algorithm == Algorithm::FixedWindow => MOST_USAGE,
            true => 0,
            false => limit.debt_cap(),
        };
        let stays = unpaid.min(most.saturating_sub(used + late_fits));
        self.excess += run.excess + stays;
        if let added @ 1.. = heard_fits + run.excess + late_fits + stays {
            usage.add(limit, time, added);
        }
        self.close(limit, counter, time);
        split
    }
}
