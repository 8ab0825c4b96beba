//! `concurrency: auto`: finds the *knee*, the load past which an upstream gets slower and does no more work.
//!
//! The estimator knows what answers are like when the upstream is *calm*, with no queue of its own. If they take twice as
//! long now, half of the load is only waiting there, so the knee is the load over the slowdown. The limit follows that,
//! and stays a little above it.
//!
//! But an upstream may be slow without being full, and what passed for calm may have had a queue. So each cut is also an
//! experiment: if throughput falls with the load, there was no queue, and that is the new calm. Now and then the limit
//! *dips* below the knee for the same purpose, but only while requests wait anyway.
//!
//! Until the upstream has been seen to slow down under load, the limit gives way to whoever waits.

use serde::{Deserialize, Serialize};

use super::ceiling::Ceiling;
use super::decay::{Seconds, Typical};
use super::window::{Sample, Slowdown, Window};

const FIRST_LIMIT: f64 = 4.;
const HIGHEST_LIMIT: f64 = 1e6;
/// Added to every latency, so that a queue of a millisecond or two in the upstream is not fought.
const HARMLESS: Seconds = 0.002;
/// The slowdown that is aimed at. With none at all, nothing would show that the upstream can take more.
const MARGIN: f64 = 1.22;
/// The part of the knee that a dip goes down to, and the part of the throughput that dips may cost.
const DIP: f64 = 0.87;
const DIPPING: f64 = 0.02;
/// A window ends when its noise is this low, or it has lasted this long.
const PRECISE: f64 = 0.04;
const LONGEST_WINDOW: Seconds = 0.6;
const SHORTEST_WINDOW: Seconds = 0.06;
/// Traffic that fits an upstream still queues up this far by chance.
const CHANCE_BACKLOG: f64 = 25.;

/// What the estimator is told besides answers.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    pub now: Seconds,
    /// In flight at all gateways.
    pub load: f64,
    pub max_wait: Seconds,
    /// How long a new limit takes to reach the other gateways.
    pub lag: Seconds,
}

/// What another gateway needs to go on from here.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Estimate {
    pub limit: u32,
    pub knows_knee: bool,
    pub is_ceiling: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// No knee is known.
    Open { is_slowed: bool },
    /// Each counts the windows in a row: that have shown no queue, and in which nobody had to wait.
    Following { rises: i32, idle: u32 },
    /// The limit is below the knee on purpose, for the `depth`th window.
    Dipping { depth: i32 },
}

const OPEN: Phase = Phase::Open { is_slowed: false };
const FOLLOWING: Phase = Phase::Following { rises: 0, idle: 0 };

/// A window starts once answers tell of the limit that is in force.
#[derive(Clone, Copy, Debug)]
enum Start {
    /// That is sent at the new load, or else after this time.
    AwaitsRequest(Seconds),
    /// To a request that was sent then, or later.
    AwaitsAnswer(Seconds),
    At(Seconds),
}

#[derive(Debug)]
pub struct Estimator {
    limit: f64,
    phase: Phase,
    ceiling: Ceiling,
    calm: Window,
    /// What answers were like before the limit began to fall.
    before: Window,
    next_dip: Seconds,
    promptness: Promptness,

    window: Window,
    start: Start,
    /// From the first answer under a new limit until the slow ones have come too.
    settling: Seconds,
    /// The count of answers at which the window may next end.
    next_look: f64,
    /// Of the times that requests need. A queue hides it, and a short window may have none of the slow ones.
    variability: f64,
    latency: Typical<64>,
    /// How much of that is owed to the load.
    excess: Typical<6>,
    last_answer: Seconds,
    /// How long a slot stays taken after the answer has begun.
    tail: Typical<64>,
    /// By then the upstream must have answered something. `None` if it has since the last request.
    overdue: Option<Seconds>,
}

impl Estimator {
    pub fn new() -> Self {
        Self {
            limit: FIRST_LIMIT,
            phase: OPEN,
            ceiling: Ceiling::default(),
            calm: Window::default(),
            before: Window::default(),
            next_dip: 0.,
            promptness: Promptness::default(),
            window: Window::default(),
            start: Start::At(0.),
            settling: 0.,
            next_look: 0.,
            variability: 0.,
            latency: Typical::default(),
            excess: Typical::default(),
            last_answer: 0.,
            tail: Typical::default(),
            overdue: None,
        }
    }

    pub fn limit(&self) -> u32 {
        (self.limit.round() as u32).min(self.ceiling.height().unwrap_or(u32::MAX)).max(1)
    }

    /// Whether the limit is what the upstream can take, and not just what has been needed.
    pub fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Following { rises: 0, .. }) || self.ceiling.is_proven()
    }

    /// How long a request waits in the upstream's own queue. Some upstreams make all wait equally long, and others slow
    /// each down by one factor. They look alike from here, so this is a compromise.
    pub fn queue_time(&self) -> Seconds {
        0.9 * self.excess.get().unwrap_or(0.).max(0.)
    }

    /// Goes on from a limit that another gateway has found.
    pub fn follow(&mut self, Estimate { limit, knows_knee, is_ceiling }: Estimate) {
        self.limit = f64::from(limit) * if is_ceiling { MARGIN } else { 1. } + f64::from(is_ceiling);
        self.ceiling.follow(is_ceiling.then_some(limit));
        self.phase = match self.phase {
            _ if knows_knee && self.calm.has_answers() => FOLLOWING,
            open @ Phase::Open { .. } => open,
            _ => self.reopen(),
        };
    }

    pub fn estimate(&self) -> Estimate {
        let (limit, knows_knee) = (self.limit(), !matches!(self.phase, Phase::Open { .. }));
        Estimate { limit, knows_knee, is_ceiling: self.ceiling.height() == Some(limit) }
    }

    fn reopen(&mut self) -> Phase {
        self.promptness = Promptness { usual: PROMPT_SHARE, ..Promptness::default() };
        OPEN
    }

    pub fn sent(&mut self, route: u64, Situation { now, load, lag, .. }: Situation) {
        self.ceiling.sent();
        if matches!(self.start, Start::AwaitsRequest(until) if load >= 0.95 * f64::from(self.limit()) || now > until) {
            self.start = Start::AwaitsAnswer(now + lag);
        }
        if let Phase::Open { .. } = self.phase {
            self.promptness.sent += 1.;
            let expected = self.calm.latency_of(route).map_or(f64::INFINITY, |latency| now + 4. * latency + 1.);
            self.overdue = Some(self.overdue.filter(|_| expected.is_finite()).unwrap_or(expected));
        }
    }

    pub fn ended(&mut self, tail: Seconds) {
        self.tail.add(tail);
    }

    /// The upstream has said that it is busy. Tells whether that lowered the limit.
    pub fn refused(&mut self, sample: Sample, situation: Situation) -> bool {
        let is_lowered = self.ceiling.refused(sample, self.round_trip() + situation.lag, situation.now);
        if self.ceiling.height().is_none() {
            self.answered(sample, situation);
        }
        is_lowered
    }

    pub fn answered(&mut self, sample: Sample, situation: Situation) {
        (self.overdue, self.last_answer) = (None, situation.now);
        if !sample.has_failed {
            self.ceiling.served(sample.load);
            self.latency.add(sample.latency);
            if let Phase::Open { is_slowed } = self.phase {
                self.note_promptness(sample, !is_slowed && sample.has_waited, situation);
            }
        }
        if matches!(self.start, Start::AwaitsAnswer(since) if situation.now - sample.latency >= since) {
            self.start = Start::At(situation.now + self.settling);
        }
        if let Start::At(began) = self.start
            && situation.now >= began
        {
            self.window.add(sample);
            if self.is_complete(situation.now - began) {
                self.end_window(situation.now - began, situation);
            }
        }
    }

    /// The limit keeps a request waiting, which has waited this long. Tells how many slots were added on trial.
    pub fn holds_back(&mut self, waited: Seconds, situation: Situation) -> u32 {
        if self.ceiling.height().is_some_and(|height| f64::from(height) < self.limit.round()) {
            return self.ceiling.try_higher(self.round_trip(), situation.lag, situation.now);
        }
        let silence = situation.now - self.last_answer;
        // An upstream that is slow to answer has not shown that it is full, so nobody is shed for it.
        if self.phase == OPEN
            && waited >= situation.max_wait / 2.
            && self.calm.latency().max(silence) >= situation.max_wait / 20.
            && situation.load >= self.limit * 0.7
            && self.overdue.is_none_or(|overdue| situation.now <= overdue)
            && !(self.window.count() >= 3. && self.is_slowed(&self.window, situation))
        {
            self.limit = (self.limit.round() + 1.).min(HIGHEST_LIMIT);
        }
        0
    }

    /// If it `may_grow`, a prompt answer adds a slot, which doubles the limit in a round trip.
    fn note_promptness(&mut self, sample: Sample, may_grow: bool, situation: Situation) {
        self.promptness.answered += 1.;
        let usual = self.calm.latency_of(sample.route).or(self.window.latency_of(sample.route));
        if usual.is_none_or(|usual| sample.latency + self.besides() <= MARGIN * (usual + self.besides())) {
            self.promptness.prompt += 1.;
            if may_grow && self.limit < (2. * sample.load).min(1.5 * situation.load + 1.).min(HIGHEST_LIMIT) {
                self.limit += 1.;
            }
        }
    }

    fn is_complete(&mut self, lasted: Seconds) -> bool {
        let (window, variability) = (&self.window, self.variability.max(self.window.variability()));
        // Answers that came close together would be only the quick ones, or only the slow ones.
        let shortest = SHORTEST_WINDOW.max(window.latency() * (0.3 + variability).min(4.));
        if lasted < shortest || window.count() < self.next_look.max(6. + 20. * variability.min(5.)) {
            return false;
        }
        self.next_look = window.count() * 1.1;
        let longest = if matches!(self.phase, Phase::Open { .. }) { LONGEST_WINDOW / 4. } else { LONGEST_WINDOW };
        lasted >= longest || self.slowdown(window, window).noise <= PRECISE
    }

    fn end_window(&mut self, lasted: Seconds, situation: Situation) {
        let (window, limit) = (std::mem::take(&mut self.window), self.limit);
        self.variability =
            window.variability().max(0.85 * self.variability).max(self.calm.variability().min(self.variability));
        self.settling = window.latency() * (2.5 * self.variability).min(6.);
        if window.has_answers() && self.calm.has_answers() {
            self.excess.add(window.latency() * (1. - (-self.slowdown(&window, &self.calm).log).exp()).max(-1.));
        }
        let turn = Turn { now: situation.now, length: lasted + self.settling + window.latency() + situation.lag };
        self.phase = match self.phase {
            phase if !window.has_answers() => phase,
            Phase::Open { .. } => self.watch(window, situation, turn),
            Phase::Following { idle: 2.., .. } if !window.was_limited() => self.end_overload(window, situation),
            Phase::Following { idle, .. } if !window.was_limited() => Phase::Following { rises: 0, idle: idle + 1 },
            Phase::Following { rises, .. } => self.follow_knee(window, rises, turn),
            Phase::Dipping { depth } => self.end_dip(window, depth, turn),
        };
        self.limit = self.limit.clamp(1., HIGHEST_LIMIT);
        let has_moved =
            (self.limit.round() / limit.round()).ln().abs() > 0.08 && !matches!(self.phase, Phase::Open { .. });
        self.next_look = 0.;
        self.start = match has_moved {
            true => Start::AwaitsRequest(situation.now + self.round_trip() + situation.lag),
            false => Start::At(situation.now),
        };
    }

    fn is_slowed(&self, window: &Window, situation: Situation) -> bool {
        let is_slower = self.calm.has_answers() && self.slowdown(window, &self.calm).exceeds(MARGIN);
        is_slower && self.promptness.has_fallen(&self.calm) && self.is_too_full(window, situation)
    }

    /// A slow upstream takes longer than `max_wait` to clear a backlog that is mere chance. So it gets to queue that,
    /// unless it does less work for it.
    fn is_too_full(&self, window: &Window, situation: Situation) -> bool {
        let (slowdown, load) = (self.slowdown(window, &self.calm), window.load());
        let (knee, throughput) = (load / slowdown.log.exp(), load / (window.latency() + self.besides()));
        let by_chance = (CHANCE_BACKLOG - throughput * situation.max_wait / 2.).max(0.);
        knee * (2. * slowdown.noise).exp() < 0.6 * self.calm.load() || load.max(situation.load) >= knee + by_chance
    }

    fn watch(&mut self, window: Window, situation: Situation, turn: Turn) -> Phase {
        let (slowdown, load) = (self.slowdown(&window, &self.calm), window.load());
        let is_slowed = self.is_slowed(&window, situation);
        if is_slowed && (window.was_limited() || slowdown.exceeds(1.6)) {
            // If the load has not grown enough to explain it, the upstream has changed, and may just need more in flight
            // for the same work.
            let growth = load / self.calm.load();
            self.limit = match growth < 1.2 || slowdown.log - slowdown.noise > 2. * growth.ln() {
                true => self.limit.min(situation.load.max(load) * slowdown.log.exp()),
                false => (load / slowdown.log.exp()).max(self.calm.load()).min(load / MARGIN) * MARGIN,
            };
            (self.before, self.next_dip) = (window, turn.now);
            return FOLLOWING;
        }
        if window.was_limited() && !is_slowed {
            self.limit = self.limit.max(load * MARGIN);
        }
        // What the load has slowed must not come to seem normal.
        if !self.calm.has_answers() || slowdown.log < -2.5 * slowdown.noise {
            self.promptness.begin();
            self.calm = window;
        } else if slowdown.log < 0.05 || load < 1.1 * self.calm.load() || self.promptness.has_held(&self.calm) {
            self.promptness.begin();
            self.calm.merge(&window, 0.9);
        }
        Phase::Open { is_slowed }
    }

    /// If answers are still slow though nobody waits here, a small cut tells whether they wait there.
    fn end_overload(&mut self, window: Window, situation: Situation) -> Phase {
        if !self.slowdown(&window, &self.calm).exceeds(1.6) || !self.is_too_full(&window, situation) {
            return self.reopen();
        }
        (self.limit, self.before) = (window.load() / 1.3, window);
        FOLLOWING
    }

    fn follow_knee(&mut self, window: Window, rises: i32, turn: Turn) -> Phase {
        if !self.before.has_answers() {
            self.before = window.clone();
        }
        let (load, since) = (window.load(), self.slowdown(&window, &self.before));
        let fall = (self.before.load() / load).ln();
        if since.exceeds(1.3 * (-1.5 * fall).exp().max(1.)) {
            // This window may have answers from before the upstream changed, so it is the next one that counts.
            (self.limit, self.before) = (self.limit.max(self.before.load()), Window::default());
            return FOLLOWING;
        }
        if load < 1.5 {
            // A lone request waits for no other.
            self.calm = window.clone();
        }
        let mut slowdown = self.slowdown(&window, &self.calm);
        if fall > 0.2 && fall + since.log > (1.3 * since.noise).max(0.1) && slowdown.log > 0. {
            // The cut has cost throughput, so the upstream is slower than it was, and not fuller.
            self.next_dip = turn.now + 3. * turn.length;
            self.calm = window;
            return self.return_to_knee(load);
        } else if fall < -0.2 && since.exceeds((-0.6 * fall).exp()) && slowdown.log < since.log {
            // The rise has slowed it, so it was calmer before than it ever seemed.
            (self.calm, self.next_dip, slowdown) = (self.before.clone(), turn.now + turn.length, since);
        } else if self.slowdown(&self.calm, &window).exceeds(1.05) {
            (self.calm, self.next_dip, slowdown.log) = (window.clone(), turn.now + turn.length, 0.);
        }

        let (knee, margin) = (load / slowdown.log.exp().max(1.), self.margin(slowdown));
        let has_no_queue = slowdown.log < margin.ln() / 3.;
        let wanted = match has_no_queue {
            true => (knee * (margin * 1.25_f64.powi(rises.min(4))).min(2.2)).max(load + 0.6),
            false => (knee * margin).max(load / if fall > 0.2 { 2.2 } else { 1.3 * margin }),
        };
        let is_near = (wanted / load).ln().abs() < (1.5 * slowdown.noise).max(0.1).max(1. / load);
        if turn.now >= self.next_dip && is_near && load >= 2.5 && rises == 0 {
            self.limit = (knee * DIP * (-slowdown.noise).exp().max(0.8)).floor().max(2.);
            self.before = window;
            return Phase::Dipping { depth: 1 };
        }
        self.limit = if is_near && !has_no_queue { self.limit * (wanted / self.limit).powf(0.4) } else { wanted };
        if fall <= 0. || (fall > 0.2 && (is_near || has_no_queue || fall + since.log < 0.)) {
            self.before = window;
        }
        Phase::Following { rises: if has_no_queue { rises + 1 } else { 0 }, idle: 0 }
    }

    fn end_dip(&mut self, window: Window, depth: i32, turn: Turn) -> Phase {
        let (since, from_calm) = (self.slowdown(&window, &self.before), self.slowdown(&window, &self.calm));
        let fall = (self.before.load() / window.load()).ln();
        let loss = (fall + since.log).clamp(0., fall.max(0.));
        if since.exceeds(1.15) {
            // Less load makes nothing slower, so the upstream has changed meanwhile.
            (self.limit, self.before) = (self.before.load(), Window::default());
            return FOLLOWING;
        }
        let is_faster = -from_calm.log > from_calm.noise.max(0.05);
        let is_unsure = is_faster || from_calm.noise > 0.1;
        if is_unsure && loss < since.noise.max(0.08) && window.load() >= if from_calm.log < -0.2 { 1.5 } else { 2.5 } {
            self.limit = (window.load() / (1.3 * 1.15_f64.powi(depth.min(4) - 1))).floor();
            if fall + since.log < 0. {
                self.before = window.clone();
            }
            self.calm = window;
            return Phase::Dipping { depth: depth + 1 };
        }
        let is_as_known = from_calm.log.abs() < 2. * from_calm.noise;
        self.calm.merge(&window, if is_as_known { 0.6 } else { 0. });
        self.next_dip = turn.now + turn.length * ((1. - (-loss).exp()) / DIPPING).clamp(6., 25.);
        self.return_to_knee(window.load())
    }

    /// After an experiment at a `lower` load.
    fn return_to_knee(&mut self, lower: f64) -> Phase {
        let (slowdown, load) = (self.slowdown(&self.before, &self.calm), self.before.load());
        self.limit = (load / slowdown.log.exp().max(1.)).max(lower) * self.margin(slowdown);
        self.before = Window::default();
        FOLLOWING
    }

    /// In doubt the limit is higher, since too low a one costs throughput.
    fn margin(&self, slowdown: Slowdown) -> f64 {
        (MARGIN * (slowdown.noise - PRECISE).max(0.).exp()).min(1.5)
    }

    fn slowdown(&self, window: &Window, from: &Window) -> Slowdown {
        let Slowdown { log, noise } = window.slowdown_from(from, self.besides());
        // All who are in one queue wait alike, so their agreeing shows nothing. The wait is as noisy as the throughput.
        let of_queue = |window: &Window| {
            let queued = (1. - self.calm.latency() / window.latency().max(HARMLESS)).clamp(0.3, 1.);
            queued.powi(2) * self.variability / window.count().max(1.)
        };
        Slowdown { log, noise: (noise.powi(2) + of_queue(window) + of_queue(from)).sqrt() }
    }

    fn besides(&self) -> Seconds {
        HARMLESS + self.tail.get().unwrap_or(0.)
    }

    fn round_trip(&self) -> Seconds {
        self.latency.get().unwrap_or(0.)
    }
}

/// The end of a window, and how long it takes to try a limit.
#[derive(Clone, Copy)]
struct Turn {
    now: Seconds,
    length: Seconds,
}

/// Of any sensible spread of latencies, at least this part is under the mean with its margin.
const PROMPT_SHARE: f64 = 0.65;

/// How many answers come promptly for each request that is sent. A queue in the upstream lowers that. Slow answers that
/// are only now coming in raise the mean latency as well, but leave this alone.
#[derive(Debug, Default)]
struct Promptness {
    usual: f64,
    /// Since the upstream was last calm.
    sent: f64,
    prompt: f64,
    answered: f64,
}

impl Promptness {
    fn begin(&mut self) {
        let usual = PROMPT_SHARE * (self.answered / self.sent.max(1.)).min(1.);
        *self = Self { usual: if self.usual > 0. { 0.7 * self.usual + 0.3 * usual } else { usual }, ..Self::default() };
    }

    fn has_fallen(&self, calm: &Window) -> bool {
        let expected = self.usual * self.sent;
        self.prompt < (0.7 - luck(calm)) * expected - expected.sqrt()
    }

    fn has_held(&self, calm: &Window) -> bool {
        let expected = self.usual * self.sent;
        self.prompt > (1.1 - luck(calm)) * expected + expected.sqrt()
    }
}

/// By what part a few uneven answers may have set too high a standard. The first to come are only the quickest.
fn luck(calm: &Window) -> f64 {
    (2. * calm.variability() / calm.count()).sqrt().min(0.35)
}
