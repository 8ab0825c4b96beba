//! The most requests that an upstream takes before it says that it is busy.
//!
//! Such an upstream refuses at once, so one slot too many would fail the whole queue in no time. The ceiling therefore
//! comes down on a few refusals, and is only ever raised for a trial.
//!
//! Upstreams also refuse for reasons that have nothing to do with load. A busy one gives itself away: it refuses nearly
//! everything while requests are pressed on it, and otherwise always at the same load.

use super::decay::{Seconds, Typical};
use super::window::Sample;

/// What a refusal still counts for after each further request, and the sum that six in a row come to.
const FADING: f64 = 0.7;
const A_RUN: f64 = 2.9;
/// So many in a row at one load are enough too.
const AT_ONE_LOAD: u32 = 4;
/// A ceiling that keeps coming down is a mistake. Refusals are then ignored for a while, which grows each time.
const MOST_DROPS: f64 = 3.2;
const FIRST_DOUBT: Seconds = 10.;
const LONGEST_DOUBT: Seconds = 300.;
/// The longest time between two trials, each of which fails a request.
const LONGEST_CALM: Seconds = 2.;
/// So many failed trials show that a ceiling is real.
const PROOF: u32 = 3;

#[derive(Debug, Default)]
pub struct Ceiling {
    height: Option<u32>,
    /// The height before the trial that is under way, and by how much that raised it.
    trial: Option<(u32, u32)>,
    /// Since refusals last set the height.
    failed_trials: u32,
    next_trial: Seconds,
    calm: Seconds,

    run: f64,
    /// The load of the last refusal, and how many in a row have had about that.
    streak: (u32, u32),
    /// The load of the requests that were served.
    served_at: Typical<16>,

    /// All refusals within one round trip are one drop. Older ones count for less.
    drops: f64,
    dropped: Seconds,
    doubt: Seconds,
    doubted_until: Seconds,
}

impl Ceiling {
    pub fn height(&self) -> Option<u32> {
        self.height
    }

    /// Whether enough trials above it have failed. One that mere chance has set is gone before anybody is shed for it.
    pub fn is_proven(&self) -> bool {
        self.height.is_some() && self.failed_trials >= PROOF
    }

    /// Takes the height that another gateway has found. A rise is that one's trial.
    pub fn follow(&mut self, height: Option<u32>) {
        if height != self.height {
            let has_failed = self.trial.is_some_and(|(proven, _)| height == Some(proven));
            self.failed_trials = height.map_or(0, |_| self.failed_trials.saturating_add(has_failed.into()));
            self.trial = self.height.zip(height).filter(|(old, new)| new > old).map(|(old, new)| (old, new - old));
            self.height = height;
        }
    }

    pub fn sent(&mut self) {
        self.run *= FADING;
    }

    pub fn served(&mut self, load: f64) {
        self.served_at.add(load);
    }

    /// Tells whether the ceiling came down.
    pub fn refused(&mut self, sample: Sample, round_trip: Seconds, now: Seconds) -> bool {
        let load = sample.load.round() as u32;
        let is_at_top = !sample.has_waited && self.served_at.get().is_some_and(|usual| sample.load >= usual + 1.);
        self.streak = (load, if is_at_top && load.abs_diff(self.streak.0) <= 1 { self.streak.1 + 1 } else { 1 });
        self.run += 1.;
        // Where there is a ceiling, a second refusal is reason enough.
        let is_busy = self.run >= if self.height.is_some() { 1.1 } else { A_RUN } || self.streak.1 >= AT_ONE_LOAD;
        if now < self.doubted_until || self.height.is_some_and(|height| load > height) {
            return false;
        } else if let Some((proven, _)) = self.trial.filter(|&(proven, _)| load > proven) {
            (self.height, self.calm, self.run) = (Some(proven), (2. * self.calm).min(LONGEST_CALM), 0.);
            self.failed_trials = self.failed_trials.saturating_add(1);
        } else if !is_busy || self.is_mistaken(load, round_trip + 0.1, now) {
            return false;
        } else {
            (self.height, self.calm, self.failed_trials) = (Some(load - 1), LONGEST_CALM / 8., 0);
        }
        (self.trial, self.next_trial) = (None, now + self.calm.max(round_trip));
        true
    }

    /// Counts a drop, and gives the ceiling up if that is one too many.
    fn is_mistaken(&mut self, load: u32, episode: Seconds, now: Seconds) -> bool {
        if now > self.dropped + episode {
            (self.drops, self.dropped) = (self.drops * ((self.dropped - now) / (20. * episode)).exp() + 1., now);
        }
        if self.drops > MOST_DROPS {
            let is_again = now < self.doubted_until + self.doubt + 20. * episode;
            self.doubt = if is_again { (3. * self.doubt).clamp(FIRST_DOUBT, LONGEST_DOUBT) } else { FIRST_DOUBT };
            self.doubted_until = now + self.doubt;
        } else if load <= 1 {
            // A lone request can't be one too many. The upstream may be restarting.
            self.doubted_until = now + 2. * episode;
        } else {
            return false;
        }
        (self.height, self.trial) = (None, None);
        true
    }

    /// For when requests wait because of the ceiling. Tells how many slots it has added.
    pub fn try_higher(&mut self, round_trip: Seconds, lag: Seconds, now: Seconds) -> u32 {
        let Some(height) = self.height.filter(|_| now >= self.next_trial) else { return 0 };
        let step = self.trial.map_or(1, |(_, step)| step.saturating_mul(2).min(height.div_ceil(2)));
        (self.height, self.trial) = (Some(height.saturating_add(step)), Some((height, step)));
        self.next_trial = now + (round_trip / 2.).clamp(0.02, 0.25) + 2. * lag;
        step
    }
}
