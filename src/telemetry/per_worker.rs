//! Counts that every request adds to. Each worker has its own, on cache lines of their own, and a scrape adds them up.

use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::thread::available_parallelism;
use std::time::Duration;

/// One for each thread that can run at once, within a bound, so that 10,000 rules stay small.
static LANES: LazyLock<usize> = LazyLock::new(|| available_parallelism().map_or(1, NonZero::get).min(32));
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static LANE: usize = THREADS.fetch_add(1, Relaxed) % *LANES;
}

/// They take no memory until one is added to.
#[derive(Default)]
pub struct Counts<const N: usize>(OnceLock<Box<[Lane<N>]>>);

#[repr(align(64))]
struct Lane<const N: usize>([AtomicU64; N]);

impl<const N: usize> Counts<N> {
    pub fn add(&self, index: usize, amount: u64) {
        let lanes = self.0.get_or_init(|| (0..*LANES).map(|_| Lane([const { AtomicU64::new(0) }; N])).collect());
        lanes[LANE.with(|&lane| lane)].0[index].fetch_add(amount, Relaxed);
    }

    pub fn total(&self, index: usize) -> u64 {
        self.0.get().into_iter().flatten().map(|lane| lane.0[index].load(Relaxed)).sum()
    }
}

const MOST_BOUNDS: usize = 14;
/// After the buckets, of which the last has no bound.
const SUM: usize = MOST_BOUNDS + 1;

/// A histogram of durations.
pub struct Durations {
    /// In microseconds, as the sum is.
    bounds: &'static [u64],
    counts: Counts<{ SUM + 1 }>,
}

impl Durations {
    pub fn new<const N: usize>(bounds: &'static [u64; N]) -> Self {
        const { assert!(N <= MOST_BOUNDS) };
        Self { bounds, counts: Counts::default() }
    }

    pub fn observe(&self, time: Duration) {
        let micros = (time.as_nanos() as u64).div_ceil(1_000);
        self.counts.add(self.bounds.partition_point(|&bound| bound < micros), 1);
        self.counts.add(SUM, micros);
    }

    /// Each bound in seconds, with how many took no longer. The last bound is `None`.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        (0..=self.bounds.len()).scan(0, |count, index| {
            *count += self.counts.total(index);
            Some((self.bounds.get(index).map(|&bound| bound as f64 / 1e6), *count))
        })
    }

    pub fn seconds(&self) -> f64 {
        self.counts.total(SUM) as f64 / 1e6
    }
}
