//! What a provider allows one key for one model, as its limit headers and its 429s tell.
//!
//! The provider's own count is the truth, and it includes what other gateways and other programs use. Between two
//! readings, a gateway takes its part of what was left, and of what has come back since.

use super::claim::{Blocked, QuotaReading, QuotaUnit, TokenCount};
use super::decay::{Recent, Seconds};
use super::room::Ask;
use crate::config::Priority;
use crate::upstream::report::QuotaReport;

const UNITS: usize = QuotaUnit::ALL.len();
/// Headers name no window, and nearly all providers count by the minute.
const USUAL_WINDOW: Seconds = 60.;
/// The parts of a limit that are left for what no gateway has heard of yet, and beyond that by `low`.
const MARGIN: f64 = 0.01;
const LOW_MARGIN: f64 = 0.02;
/// A 429 after fewer calls than this tells nothing about a rate.
const ENOUGH_CALLS: f64 = 10.;
const RECENT: Seconds = 5.;

/// All that had been sent, by unit.
pub type SentMark = [f64; UNITS];

#[derive(Debug)]
pub struct Quota {
    sent: SentMark,
    gauges: [Option<Gauge>; UNITS],
    /// For a provider that sends no headers.
    guess: Option<Guess>,
    /// The calls and the tokens that it has taken.
    accepted: [Recent; 2],
}

/// This gateway's part of one limit.
#[derive(Clone, Copy, Debug)]
struct Gauge {
    limit: f64,
    part: f64,
    level: f64,
    at: Seconds,
    /// When the call was sent that brought the last reading.
    read: Seconds,
    refill: Refill,
    /// When the limit would be whole again, and what was used then. A later reading shows how the provider refills.
    anchor: (Seconds, f64),
}

#[derive(Clone, Copy, Debug)]
enum Refill {
    /// So much each second.
    Steady(f64),
    /// All at once, when a window ends.
    Whole { at: Seconds, window: Seconds },
}

/// A rate of tokens that falls with each 429, and then rises ever faster.
#[derive(Clone, Copy, Debug)]
struct Guess {
    refused_rate: f64,
    refused: Seconds,
    next: Seconds,
}

impl Guess {
    /// `None` once it has risen so far that it no longer says anything.
    fn rate(&self, now: Seconds) -> Option<f64> {
        let since = now - self.refused;
        (since < USUAL_WINDOW).then(|| self.refused_rate * (0.85 + since / 60. + (since / 25.).powi(3)))
    }
}

impl Quota {
    pub fn new() -> Self {
        Self { sent: [0.; _], gauges: [None; _], guess: None, accepted: [Recent::over(RECENT); _] }
    }

    /// A provider may want room for the `most` that a call can use, though it likely takes only the `expected`.
    pub fn check(&mut self, ask: &Ask, expected: TokenCount, most: TokenCount) -> Result<(), Blocked> {
        let mut until = self
            .guess
            .filter(|guess| guess.rate(ask.now).is_some())
            .map_or(0., |guess| guess.next - if ask.priority == Priority::Low { 0. } else { 0.5 });
        for (unit, gauge) in QuotaUnit::ALL.into_iter().zip(&mut self.gauges) {
            let Some(gauge) = gauge else { continue };
            let need = unit.of(expected).max(unit.of(most).min(gauge.capacity() / 4.));
            let reserve = if unit == QuotaUnit::Requests { ask.reserve.requests } else { ask.reserve.tokens };
            until =
                until.max(gauge.has_room_at(need, Some(reserve).filter(|_| ask.priority == Priority::Low), ask.now));
        }
        if until <= ask.now { Ok(()) } else { Err(Blocked::likely_until(until)) }
    }

    pub fn take(&mut self, tokens: TokenCount, now: Seconds) -> SentMark {
        for ((unit, sent), gauge) in QuotaUnit::ALL.into_iter().zip(&mut self.sent).zip(&mut self.gauges) {
            *sent += unit.of(tokens);
            gauge.iter_mut().for_each(|gauge| gauge.level -= unit.of(tokens));
        }
        if let Some(guess) = &mut self.guess {
            guess.next = guess.next.max(now - 0.1) + guess.rate(now).map_or(0., |rate| tokens.total().max(1.) / rate);
        }
        self.sent
    }

    /// The headers of the answer to a call that was `sent` then, with `mark`. `gateways` are using the key.
    pub fn read(&mut self, reading: QuotaReading, sent: Seconds, mark: SentMark, gateways: u32, now: Seconds) {
        let index = reading.unit as usize;
        let known = self.gauges[index];
        let limit = reading.limit.unwrap_or(known.map_or(0., |it| it.limit)).max(reading.remaining);
        if limit <= 0. || known.is_some_and(|known| known.read > sent) {
            return;
        }
        let (used, part) = (limit - reading.remaining, 1. / f64::from(gateways));
        let (refill, anchor) = Refill::of(limit, used, reading.reset, known, now - sent, now);
        let returned = if let Refill::Steady(rate) = refill { rate * (now - sent) } else { 0. };
        let level = (part * (reading.remaining + returned) - (self.sent[index] - mark[index])).min(part * limit);
        self.gauges[index] = Some(Gauge { limit, part, level, at: now, read: sent, refill, anchor });
        self.guess = None;
    }

    pub fn note_accepted(&mut self, tokens: TokenCount, now: Seconds) {
        self.accepted[0].add(1., now);
        self.accepted[1].add(tokens.total().max(1.), now);
    }

    /// A 429 that came without limit headers, to a call that was `sent` then.
    pub fn note_refusal(&mut self, sent: Seconds, now: Seconds) {
        if self.accepted[0].sum(now) >= ENOUGH_CALLS && self.guess.is_none_or(|guess| guess.refused < sent) {
            let accepted = self.accepted[1].per_second(now);
            let refused_rate =
                self.guess.and_then(|guess| guess.rate(now)).map_or(accepted, |rate| rate.min(1.2 * accepted));
            self.guess = Some(Guess { refused_rate, refused: now, next: now });
        }
    }

    pub fn report(&self, now: Seconds) -> Vec<QuotaReport> {
        let report = |(unit, gauge): (QuotaUnit, Option<Gauge>)| {
            let mut gauge = gauge?;
            gauge.has_room_at(0., None, now);
            Some(QuotaReport {
                unit: unit.name().into(),
                limit: gauge.limit as u64,
                remaining: (gauge.level / gauge.part) as u64,
            })
        };
        QuotaUnit::ALL.into_iter().zip(self.gauges).filter_map(report).collect()
    }

    /// How much longer than another it is worth keeping.
    pub fn worth(&self) -> Seconds {
        if self.gauges.iter().any(Option::is_some) { USUAL_WINDOW } else { 0. }
    }

    /// The most calls of this size that the provider takes in the next `span`, from all gateways.
    pub fn calls_within(&self, span: Seconds, tokens: TokenCount) -> f64 {
        let calls = |(unit, gauge): (QuotaUnit, &Option<Gauge>)| match (*gauge)? {
            Gauge { refill: Refill::Steady(rate), level, part, .. } => {
                Some((level.max(0.) / part + rate * span) / unit.of(tokens))
            }
            Gauge { refill: Refill::Whole { .. }, .. } => None,
        };
        QuotaUnit::ALL.into_iter().zip(&self.gauges).filter_map(calls).fold(f64::INFINITY, f64::min)
    }
}

impl Gauge {
    fn capacity(&self) -> f64 {
        self.part * self.limit
    }

    /// When it will have room for `need`. A request that leaves a `reserve` is of low priority.
    fn has_room_at(&mut self, need: f64, reserve: Option<f64>, now: Seconds) -> Seconds {
        let capacity = self.capacity();
        let left_free = capacity * MARGIN + reserve.map_or(0., |it| capacity * LOW_MARGIN + it.min(capacity / 4.));
        // A call that is larger than this gateway's part goes when that is nearly whole.
        let wanted = (need + left_free).min(0.95 * capacity);
        let passed = now - std::mem::replace(&mut self.at, now);
        match &mut self.refill {
            Refill::Steady(rate) => {
                self.level = (self.level + self.part * *rate * passed).min(capacity);
                now + (wanted - self.level) / (self.part * *rate)
            }
            Refill::Whole { at, window } => {
                if now >= *at {
                    (self.level, *at) = (capacity, *at + *window * ((now - *at) / *window).floor() + *window);
                }
                match reserve {
                    _ if self.level < wanted => *at,
                    // Spread over the window, or the others would find nothing left.
                    Some(_) => *at - *window * (self.level - wanted) / capacity / 0.9,
                    None => now,
                }
            }
        }
    }
}

impl Refill {
    /// A bucket is whole again later with each call that takes from it. A window ends when it ends.
    fn of(
        limit: f64,
        used: f64,
        reset: Option<Seconds>,
        known: Option<Gauge>,
        took: Seconds,
        now: Seconds,
    ) -> (Self, (Seconds, f64)) {
        let usual = Self::Steady(limit / USUAL_WINDOW);
        let Some(reset) = reset.filter(|&reset| reset > 0. && used > 0.) else {
            return known.map_or((usual, (now, used)), |known| (known.refill, known.anchor));
        };
        // Some round the time up to a second, which says little when it is short.
        let rate = if reset < 2. { (used / reset).max(limit / USUAL_WINDOW) } else { used / reset };
        let (whole_at, doubt) = (now + reset, 1. + took);
        let (is_window, anchor) = match known {
            None => (reset > 2. && limit / rate > 2. * USUAL_WINDOW && reset <= USUAL_WINDOW + 1., (whole_at, used)),
            Some(Gauge { refill, anchor: anchor @ (was_whole_at, was_used), .. }) => {
                let was_window = matches!(refill, Self::Whole { .. });
                if now >= was_whole_at - doubt || used < was_used {
                    (was_window, (whole_at, used))
                } else if whole_at > was_whole_at + 2. * doubt {
                    (false, (whole_at, used))
                } else {
                    (was_window || (used - was_used) / rate > 5. * doubt, anchor)
                }
            }
        };
        let window = match known.map(|known| known.refill) {
            Some(Self::Whole { window, .. }) => window.max(reset),
            _ => reset,
        };
        (if is_window { Self::Whole { at: whole_at, window } } else { Self::Steady(rate) }, anchor)
    }
}
