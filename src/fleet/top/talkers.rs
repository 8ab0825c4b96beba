//! The process's top talkers: flushing and answering.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;

use super::chart::{Chart, KeyKind, Ranked, Slice};
use super::key::{self, Tag};
use super::recorder::Recorded;
use super::summary::CANDIDATES;
use super::{By, Lookback, Selection, SpendingRow, Summary, TopRecorder};
use crate::counters::{Unavailable, wall_clock};
use crate::fleet::link::Link;
use crate::fleet::refusals::Refusals;
use crate::policy::algorithm::Millis;
use crate::policy::rules::{KeyPart, Rule};

pub(in crate::fleet) const FLUSH_INTERVAL: Duration = Duration::from_secs(2);
/// How many candidates are carried along while slices are added up for an answer.
const RANKED: usize = 2_000;
/// How many published slices each flush looks for, in case Redis has restarted empty.
const SPOT_CHECKS: usize = 3;

pub struct Top {
    link: Link,
    recorded: Arc<Recorded>,
    refusals: Arc<Refusals>,
    history: Mutex<History>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Ranking {
    pub top: Vec<Ranked>,
    /// Redis could not be read, so other gateways' traffic is missing.
    pub partial: bool,
}

pub struct BusyCounter {
    /// Its index.
    pub rule: usize,
    pub id: String,
    pub key: String,
    pub key_parts: Vec<KeyPart>,
}

impl Top {
    pub(in crate::fleet) fn new(link: Link, refusals: Arc<Refusals>) -> Arc<Self> {
        Arc::new(Self { link, refusals, recorded: Arc::default(), history: Mutex::default() })
    }

    pub fn recorder(&self) -> TopRecorder {
        self.recorded.recorder(self.refusals.clone())
    }

    pub(in crate::fleet) async fn flush(&self) {
        let now = wall_clock();
        self.collect(now);
        // What was not published is tried again next time.
        let _ = self.publish(now).await;
    }

    /// The `k` heaviest keys of all gateways; of this one alone if there is no Redis, or while it is down.
    pub async fn ranking(self: &Arc<Self>, by: By, scope: Selection<'_>, span: Lookback, k: usize) -> Ranking {
        let (sum, partial) = self.sum(Chart::new(by, scope, span)).await;
        let tag = key::tag_of(scope).map(Vec::from).unwrap_or_default();
        let top = sum.heaviest(RANKED).into_iter().filter_map(|(key, count)| key::show(by, &tag, key, count));
        Ranking { top: top.take(k).collect(), partial }
    }

    /// The heaviest counters of the last hour.
    pub async fn counters(self: &Arc<Self>, rules: &[Rule]) -> Vec<BusyCounter> {
        let chart =
            Chart { stream: KeyKind { by: By::Key, per_rule: true }, only_limited: false, span: Lookback::Hour };
        let (sum, _) = self.sum(chart).await;
        let indexes: HashMap<_, _> =
            rules.iter().enumerate().map(|(index, it)| (key::tag(&it.name, it.shadow), index)).collect();
        let of_rule = |(key, count): (&[u8], u64)| {
            let tag: &Tag = key.first_chunk()?;
            let (rule, Ranked { key, id, mut parts, .. }) = (*indexes.get(tag)?, key::show(By::Key, tag, key, count)?);
            let own_parts =
                parts.iter_mut().zip(rules[rule].limiting()?.key.fields()).filter(|(part, _)| !part.stands_in);
            own_parts.for_each(|(part, field)| part.field = field.to_string());
            Some(BusyCounter { rule, id: id?, key, key_parts: parts })
        };
        sum.heaviest(RANKED).into_iter().filter_map(of_rule).collect()
    }

    pub fn spending(&self) -> Vec<SpendingRow> {
        self.recorded.spending.rows()
    }

    /// Also tells whether other gateways' traffic is missing.
    async fn sum(self: &Arc<Self>, chart: Chart) -> (Summary, bool) {
        let top = self.clone();
        let adding_up = async move {
            let now = wall_clock();
            top.collect(now);
            let mut sum = top.own_summary(chart, now);
            let partial = top.add_others(&mut sum, chart, now).await.is_err();
            (sum, partial)
        };
        self.link.run(adding_up).await.unwrap_or_else(|| (Summary::default(), true))
    }

    /// Moves all that was recorded into the current slices.
    fn collect(&self, now: Millis) {
        for lane in &self.recorded.lanes {
            let mut notes = lane.0.lock();
            notes.samplers = Default::default();
            for (batch, tallies) in notes.batches.iter_mut().zip(&self.recorded.tallies) {
                batch.fold_into(&mut tallies.lock());
            }
        }
        let mut history = self.history.lock();
        history.expire(now);
        for (stream, tallies) in KeyKind::all().zip(&self.recorded.tallies) {
            let mut tallies = tallies.lock();
            let fresh = [(false, tallies.all.take()), (true, tallies.limited.take())];
            drop(tallies);
            for (only_limited, summary) in fresh {
                let Some(summary) = summary else { continue };
                for span in Lookback::ALL {
                    history.add(Chart { stream, only_limited, span }, &summary, now);
                }
            }
        }
    }

    async fn publish(&self, now: Millis) -> Result<(), Unavailable> {
        let published = self.history.lock().published();
        for slice in (0..SPOT_CHECKS).filter_map(|_| fastrand::choice(&published)) {
            if self.link.has_lost(&slice.topic()).await? {
                self.history.lock().mark_all_unpublished();
                break;
            }
        }
        let unpublished = self.history.lock().unpublished();
        for (slice, bytes) in unpublished {
            let lifetime = slice.chart.span.expiry(slice.number).saturating_sub(now);
            self.link.publish(&slice.topic(), &bytes, lifetime).await?;
            self.history.lock().mark_published(slice, &bytes);
        }
        Ok(())
    }

    fn own_summary(&self, chart: Chart, now: Millis) -> Summary {
        let history = self.history.lock();
        let mut sum = Summary::default();
        chart.slices(now).filter_map(|slice| history.summary(slice)).for_each(|part| sum.merge(&part, RANKED));
        sum
    }

    async fn add_others(&self, sum: &mut Summary, chart: Chart, now: Millis) -> Result<(), Unavailable> {
        for slice in chart.slices(now) {
            let add = |bytes: &[u8]| Summary::decode(bytes).iter().for_each(|part| sum.merge(part, RANKED));
            self.link.gather(&slice.topic(), add).await?;
        }
        Ok(())
    }
}

/// This gateway's own slices of all charts: at most 420, each encoded.
#[derive(Default)]
struct History(BTreeMap<Slice, Stored>);

struct Stored {
    bytes: Arc<[u8]>,
    /// Whether Redis has these very bytes.
    published: bool,
}

impl History {
    fn add(&mut self, chart: Chart, fresh: &Summary, now: Millis) {
        let slice = Slice { chart, number: *chart.span.slices(now).end() };
        let mut sum = self.summary(slice).unwrap_or_default();
        sum.merge(fresh, CANDIDATES);
        self.0.insert(slice, Stored { bytes: sum.encode().into(), published: false });
    }

    fn summary(&self, slice: Slice) -> Option<Summary> {
        Summary::decode(&self.0.get(&slice)?.bytes)
    }

    /// Forgets the past, and the future too if the clock stepped back.
    fn expire(&mut self, now: Millis) {
        self.0.retain(|slice, _| slice.chart.span.slices(now).contains(&slice.number));
    }

    fn unpublished(&self) -> Vec<(Slice, Arc<[u8]>)> {
        let unpublished = self.0.iter().filter(|(_, stored)| !stored.published);
        unpublished.map(|(slice, stored)| (*slice, stored.bytes.clone())).collect()
    }

    fn published(&self) -> Vec<Slice> {
        self.0.iter().filter(|(_, stored)| stored.published).map(|(slice, _)| *slice).collect()
    }

    fn mark_all_unpublished(&mut self) {
        self.0.values_mut().for_each(|stored| stored.published = false);
    }

    /// Has no effect if the slice has grown since `bytes` were read.
    fn mark_published(&mut self, slice: Slice, bytes: &Arc<[u8]>) {
        if let Some(stored) = self.0.get_mut(&slice) {
            stored.published |= Arc::ptr_eq(&stored.bytes, bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::{By, KeyTally, Lookback, Selection};

    #[test]
    fn traffic_stays_for_the_whole_span_and_at_most_one_slice_longer() {
        let mut tally = KeyTally::default();
        tally.add(b"ann", 1);
        let (fresh, then) = (tally.take().unwrap(), 1_800_000_001_000);
        for (span, length) in
            [(Lookback::Minute, 60_000), (Lookback::FiveMinutes, 300_000), (Lookback::Hour, 3_600_000)]
        {
            let (chart, mut history) = (Chart::new(By::User, Selection::All, span), History::default());
            history.add(chart, &fresh, then);
            history.expire(then + length);
            assert_eq!(chart.slices(then + length).filter_map(|slice| history.summary(slice)).count(), 1);
            history.expire(then + length + span.slice_length());
            assert!(history.0.is_empty());
        }
    }
}
