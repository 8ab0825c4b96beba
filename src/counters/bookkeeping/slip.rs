//! What one gateway has charged one counter in about a second. In the outbox it is a stored format.

use prost::Message;

use crate::counters::stamp::{Heard, MARK_LASTS, Posting};
use crate::policy::Tier;
use crate::policy::algorithm::Millis;

const MINUTE: Millis = 60_000;
/// Every time zone's midnight is on one of these.
const QUARTER_HOUR: Millis = 15 * MINUTE;
/// A slip grows while it can't be posted. Past this many runs, amounts join one of another minute.
const MOST_RUNS: usize = 1_500;
/// How far back an amount looks for a run with its own note.
const NEARBY_RUNS: usize = 32;
/// Keeps a slip's sum within what Redis stores.
const MOST_LATE: u64 = 1 << 46;

#[derive(Clone, Message)]
pub struct Slip {
    #[prost(fixed64, tag = "1")]
    pub tab: u64,
    #[prost(uint64, tag = "2")]
    pub number: u64,
    /// When its mark may last have changed. A call that charges nothing leaves the mark to age.
    #[prost(uint64, tag = "3")]
    pub time: Millis,
    /// The store's mark may differ from [`Self::heard`]: a reply was lost, or a refund did not arrive.
    #[prost(bool, tag = "4")]
    pub has_doubt: bool,
    #[prost(sint64, tag = "5")]
    counted: i64,
    #[prost(sint64, tag = "6")]
    credits: i64,
    #[prost(uint64, tag = "7")]
    overage: u64,
    #[prost(uint64, tag = "8")]
    expires: Millis,
    /// Oldest first. With Redis alone, only late units have runs.
    #[prost(message, repeated, tag = "9")]
    pub runs: Vec<Run>,
    /// The IDs of leases that their gateway could not return before it stopped.
    #[prost(fixed64, repeated, tag = "10")]
    pub leases: Vec<u64>,
}

/// Amounts that were charged at about the same time, and on the same terms.
#[derive(Clone, Message)]
pub struct Run {
    /// Of the last, by the gateway's clock.
    #[prost(uint64, tag = "1")]
    pub time: Millis,
    #[prost(uint64, tag = "2")]
    pub capacity: u64,
    #[prost(bool, tag = "3")]
    pub has_overage: bool,
    /// What the usage records count them under.
    #[prost(string, tag = "4")]
    pub note: String,
    /// What the store counted within the limit, less refunds.
    #[prost(sint64, tag = "5")]
    pub by_limit: i64,
    /// What it counted beyond the limit, of costs that were not final.
    #[prost(uint64, tag = "6")]
    pub excess: u64,
    /// What it took of the credits, less refunds, and when the refunded ones expire.
    #[prost(sint64, tag = "7")]
    pub credits: i64,
    #[prost(uint64, tag = "8")]
    pub expires: Millis,
    /// Units for which it found no room in the limit. The database decides what pays for them.
    #[prost(uint64, tag = "9")]
    pub undivided: u64,
    /// Units that were served without the store, and how many of those the share's limit did not cover.
    #[prost(uint64, tag = "10")]
    pub late: u64,
    #[prost(uint64, tag = "11")]
    pub late_beyond: u64,
}

/// The parts of some units that credits and overage have paid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Split {
    pub credits: u64,
    pub overage: u64,
}

impl Run {
    pub fn units(&self) -> u64 {
        (self.by_limit + self.credits).max(0) as u64 + self.excess + self.undivided + self.late
    }

    fn absorb(&mut self, other: &Self) {
        (self.time, self.expires) = (self.time.max(other.time), self.expires.max(other.expires));
        self.by_limit = self.by_limit.saturating_add(other.by_limit);
        self.credits = self.credits.saturating_add(other.credits);
        self.excess = self.excess.saturating_add(other.excess);
        self.undivided = self.undivided.saturating_add(other.undivided);
        self.late = self.late.saturating_add(other.late);
        self.late_beyond = self.late_beyond.saturating_add(other.late_beyond);
    }
}

impl Slip {
    pub fn new(tab: u64, number: u64, time: Millis) -> Self {
        Self { tab, number, time, ..Self::default() }
    }

    pub fn heard(&self) -> Heard {
        Heard { counted: self.counted, credits: self.credits, overage: self.overage, expires: self.expires }
    }

    pub fn doubt(&mut self, time: Millis) {
        (self.has_doubt, self.time) = (true, self.time.max(time));
    }

    pub fn hear(&mut self, heard: Heard, time: Millis) {
        if !heard.is_nothing() {
            self.time = self.time.max(time);
        }
        let Heard { counted, credits, overage, expires } = self.heard() + heard;
        (self.counted, self.credits, self.overage, self.expires) = (counted, credits, overage, expires);
    }

    pub fn late(&self) -> u64 {
        self.runs.iter().fold(0, |sum, run| run.late.saturating_add(sum)).min(MOST_LATE)
    }

    pub fn needs_posting(&self) -> bool {
        self.has_doubt || !self.runs.is_empty() || !self.leases.is_empty()
    }

    /// `run` has no note of its own yet. One that `starts_anew` follows a reset, and must not join what came before.
    pub fn add(&mut self, run: Run, note: &str, starts_anew: bool) {
        let period = if note.is_empty() { QUARTER_HOUR } else { MINUTE };
        let needs_note = run.late + run.undivided > 0;
        let is_alike = |other: &&mut Run| {
            (other.capacity, other.has_overage) == (run.capacity, run.has_overage)
                && (!needs_note || other.note == note)
        };
        let is_full = self.runs.len() >= MOST_RUNS;
        let nearby = if is_full { MOST_RUNS } else { NEARBY_RUNS * usize::from(!starts_anew) };
        let recent = self.runs.iter_mut().rev().take(nearby);
        match recent.take_while(|other| is_full || other.time / period == run.time / period).find(is_alike) {
            Some(other) => other.absorb(&run),
            None if is_full => self.runs[MOST_RUNS - 1].absorb(&run),
            None => {
                self.runs.reserve_exact(usize::from(self.runs.is_empty()));
                self.runs.push(Run { note: note.to_owned(), ..run });
            }
        }
    }

    pub fn posting(&self, tier: &Tier, closes: bool, now: Millis) -> Posting {
        let since = tier.lasting_limit().map_or(Millis::MAX, |limit| limit.counts_since(now));
        let sum = |part: fn(&Run) -> u64| {
            self.runs
                .iter()
                .filter(|run| run.time < since)
                .fold(0, |sum, run| part(run).saturating_add(sum))
                .min(MOST_LATE)
        };
        Posting {
            // A mark that is gone after so long tells nothing of what Redis has forgotten.
            heard: (closes && now < self.time + MARK_LASTS).then(|| self.heard()),
            still_counts: self.time >= since,
            closes,
            late: self.late(),
            stale: sum(|run| run.late),
            stale_beyond: sum(|run| run.late_beyond),
        }
    }

    /// Spreads what posting has made of the slip over its runs: first over the units that were expected to be beyond
    /// the limit, and then over the latest.
    pub fn spread(&self, mut split: Split) -> impl Iterator<Item = (&Run, Split)> {
        let (mut parts, mut rest) = (vec![0; self.runs.len()], split.credits + split.overage);
        let bounds: [fn(&Run) -> u64; 3] = [
            |run| run.undivided + run.late_beyond,
            |run| run.undivided + run.late,
            |run| run.undivided + run.late + run.by_limit.max(0) as u64,
        ];
        for bound in bounds {
            for (part, run) in parts.iter_mut().zip(&self.runs).rev() {
                let more = bound(run).saturating_sub(*part).min(rest);
                (*part, rest) = (*part + more, rest - more);
            }
        }
        self.runs.iter().zip(parts).filter(|&(_, part)| part > 0).map(move |(run, part)| {
            let credits = part.min(split.credits);
            split.credits -= credits;
            (run, Split { credits, overage: part - credits })
        })
    }
}
