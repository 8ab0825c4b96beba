//! The last ten minutes of traffic, so that the dashboard opens on what led up to now.
//!
//! A gateway publishes the minute that it is in. A minute that is over is read from Redis only once.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::link::{Link, json};
use crate::counters::Unavailable;
use crate::policy::algorithm::Millis;

pub const STEP: Millis = 2_000;
const STEPS_PER_MINUTE: u64 = 60_000 / STEP;
const STEPS: u64 = 10 * STEPS_PER_MINUTE;
/// By then every gateway has published a step.
const STEPS_TO_SETTLE: u64 = 5;
/// The first so many to have traffic in a minute are kept.
const MOST_LINES: usize = 500;
/// The line of all requests. Each rule has one too.
pub const ALL_TRAFFIC: &str = "";

/// Passed, refused, failed by the gateway, and failed by the upstream.
pub type RequestCounts = [u64; 4];

#[derive(Serialize, JsonSchema)]
pub struct Step {
    /// Its end, in milliseconds since 1970.
    time: Millis,
    /// Passed, refused, failed by the gateway, and failed by the upstream.
    counts: RequestCounts,
}

/// By line and step.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Minute(BTreeMap<String, BTreeMap<u64, RequestCounts>>);

pub struct Traffic {
    link: Link,
    own: Mutex<BTreeMap<u64, Minute>>,
    /// The sums of the other gateways' minutes that are over.
    settled: Mutex<BTreeMap<u64, Arc<Minute>>>,
}

/// What a rule did in shadow is kept apart from what it does in earnest.
pub fn line_of_rule(name: &str, in_shadow: bool) -> String {
    if in_shadow { format!("{name} in shadow") } else { name.to_owned() }
}

impl Traffic {
    pub(super) fn new(link: Link) -> Arc<Self> {
        Arc::new(Self { link, own: Mutex::default(), settled: Mutex::default() })
    }

    /// Takes what has happened in the step that ends at `now`.
    pub async fn record(
        &self,
        lines: impl Iterator<Item = (&str, RequestCounts)>,
        now: Millis,
    ) -> Result<(), Unavailable> {
        let (step, mut has_news) = (now / STEP, false);
        let message = {
            let mut own = self.own.lock();
            own.retain(|minute, _| minutes_until(step).contains(minute));
            let minute = own.entry(step / STEPS_PER_MINUTE).or_default();
            for (line, counts) in lines.filter(|(_, counts)| *counts != RequestCounts::default()) {
                if minute.0.len() < MOST_LINES || minute.0.contains_key(line) {
                    minute.add(line, step, counts);
                    has_news = true;
                }
            }
            (has_news && self.link.has_redis()).then(|| json(minute))
        };
        let Some(message) = message else { return Ok(()) };
        self.link.publish(&topic(step / STEPS_PER_MINUTE), message.as_bytes(), (STEPS + STEPS_PER_MINUTE) * STEP).await
    }

    /// Each step up to `now`, from the first that had traffic.
    pub fn own(&self, line: &str, now: Millis) -> Vec<Step> {
        steps_of(line, self.own.lock().values(), now / STEP)
    }

    /// The same for all gateways, also those that have stopped since.
    pub async fn of_fleet(self: &Arc<Self>, line: String, now: Millis) -> Result<Vec<Step>, Unavailable> {
        let traffic = self.clone();
        let adding_up = async move {
            let mut others = Vec::new();
            traffic.settled.lock().retain(|minute, _| minutes_until(now / STEP).contains(minute));
            for minute in minutes_until(now / STEP) {
                others.push(traffic.of_others(minute, now / STEP).await?);
            }
            Ok(steps_of(&line, traffic.own.lock().values().chain(others.iter().map(Arc::as_ref)), now / STEP))
        };
        self.link.run(adding_up).await.ok_or(Unavailable)?
    }

    async fn of_others(&self, minute: u64, step: u64) -> Result<Arc<Minute>, Unavailable> {
        if let Some(known) = self.settled.lock().get(&minute) {
            return Ok(known.clone());
        }
        let mut sum = Minute::default();
        let add = |message: &[u8]| {
            for (line, steps) in serde_json::from_slice::<Minute>(message).unwrap_or_default().0 {
                steps.into_iter().for_each(|(step, counts)| sum.add(&line, step, counts));
            }
        };
        self.link.gather(&topic(minute), add).await?;
        let sum = Arc::new(sum);
        if (minute + 1) * STEPS_PER_MINUTE + STEPS_TO_SETTLE < step {
            self.settled.lock().insert(minute, sum.clone());
        }
        Ok(sum)
    }
}

impl Minute {
    fn add(&mut self, line: &str, step: u64, counts: RequestCounts) {
        add(self.0.entry(line.to_owned()).or_default().entry(step).or_default(), counts);
    }
}

fn add(sum: &mut RequestCounts, counts: RequestCounts) {
    sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
}

fn steps_of<'a>(line: &str, minutes: impl Iterator<Item = &'a Minute>, last: u64) -> Vec<Step> {
    let mut sums = BTreeMap::<u64, RequestCounts>::new();
    for (&step, &counts) in minutes.filter_map(|minute| minute.0.get(line)).flatten() {
        add(sums.entry(step).or_default(), counts);
    }
    let first = sums.keys().next().map_or(last, |first| first.saturating_sub(1)).max(last.saturating_sub(STEPS));
    (first..=last)
        .map(|step| Step { time: step * STEP, counts: sums.get(&step).copied().unwrap_or_default() })
        .collect()
}

fn minutes_until(step: u64) -> std::ops::RangeInclusive<u64> {
    step.saturating_sub(STEPS) / STEPS_PER_MINUTE..=step / STEPS_PER_MINUTE
}

fn topic(minute: u64) -> String {
    format!("traffic:{minute}")
}
