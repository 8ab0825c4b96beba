//! Decides when each request goes, and to which server. It has no clock and no I/O.

use std::mem;

use smallvec::SmallVec;

use super::claim::{Affinity, Blocked, Claim, Outcome, QuotaReading, TokenCount, mixed};
use super::decay::{Recent, Seconds, Typical};
use super::division::{Bid, Grant, Pause, Peers, Report};
use super::queue::{Lane, Place, Queue};
use super::quota::SentMark;
use super::room::{Ask, Demand, Reserve, Room};
use super::seat::{Seat, ServerPlan};
use super::window::Sample;
use crate::config::{Bounds, Priority};
use crate::upstream::turn::in_turn;

/// While requests wait, it looks this often at what changes without telling it, such as a server's health.
const GLANCE: Seconds = 0.05;
/// A backup is used once the other servers won't have room for this long.
const WAIT_FOR_PRIMARY: Seconds = 1.;
const MOST_PAUSES_REPORTED: usize = 64;

#[derive(Clone, Debug)]
pub struct Plan {
    pub bounds: Bounds,
    pub max_wait: Seconds,
    pub servers: Vec<ServerPlan>,
    /// Fairness goes by tokens, and servers that fail are rested.
    pub is_model_api: bool,
    pub has_low: bool,
}

/// A request that has been let through.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub claim: Claim,
    /// Its position when the request was sent, and its ID.
    pub server: (usize, u64),
    pub waited: Seconds,
    sent: Seconds,
    /// At the upstream and at the server.
    loads: [f64; 2],
    has_waited: bool,
    tokens: TokenCount,
    /// What its client's tally has for it, if anything.
    tallied: Option<f64>,
    mark: SentMark,
    outcome: Option<Outcome>,
    /// When its answer began, and whether `auto` has been told.
    answered: Option<(Seconds, bool)>,
}

impl Pass {
    /// What [`Scheduler::hear`] and [`Scheduler::answer_began`] do, for an answer that changes nothing until it ends.
    pub fn note_answer(&mut self, outcome: Outcome, now: Seconds) {
        (self.outcome, self.answered) = (Some(outcome), Some((now, false)));
    }
}

/// A request that will not be served. It has how long until one might be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shed(pub Seconds);

/// What became of requests that waited, each under the `T` that it came with.
pub type Decided<T> = SmallVec<[(T, Result<Pass, Shed>); 2]>;

struct Waiter<T> {
    claim: Claim,
    arrived: Seconds,
    token: T,
}

pub struct Scheduler<T> {
    max_wait: Seconds,
    is_model_api: bool,
    has_low: bool,
    /// Whether other gateways have parts of it.
    is_shared: bool,
    room: Room,
    seats: Vec<Seat>,
    queue: Queue<Waiter<T>>,
    usual: Usual,
    /// The requests, the slots' time and the tokens of the priorities above `low`.
    higher: [Recent; 3],
    /// Requests are numbered, and servers take turns by that.
    arrivals: u64,
    sent: u64,
    last_sent: Seconds,
    /// Slots that may be one too many. They go to those who would lose first anyway.
    trials: u32,
    due: Option<Seconds>,
    active_gateways: u32,
}

/// What requests are like.
#[derive(Default)]
struct Usual {
    time: Typical<32>,
    log_time: Typical<32>,
    tokens: Typical<32>,
    /// Of calls that have ended: what they might have put out, and what they did.
    output: [Typical<32>; 2],
}

impl Usual {
    /// A few very long requests must not make the queue seem longer than it is.
    fn time(&self) -> Option<Seconds> {
        Some(self.time.well_known()?.min(2. * self.log_time.get()?.exp()))
    }

    fn expected(&self, most: TokenCount) -> TokenCount {
        let used = self.output[0].get().zip(self.output[1].get()).map_or(1., |(most, used)| used / most.max(1.));
        TokenCount { output: most.output * used.min(1.), ..most }
    }
}

impl<T> Scheduler<T> {
    pub fn new(plan: Plan, is_shared: bool, now: Seconds) -> Self {
        let mut scheduler = Self {
            max_wait: 0.,
            is_model_api: false,
            has_low: false,
            is_shared,
            room: Room::new("all"),
            seats: Vec::new(),
            queue: Queue::default(),
            usual: Usual::default(),
            higher: [Recent::over(10.); _],
            arrivals: 0,
            sent: 0,
            last_sent: f64::NEG_INFINITY,
            trials: 0,
            due: None,
            active_gateways: 1,
        };
        scheduler.change_to(plan, now);
        scheduler
    }

    /// What waits and what is in flight carry over, and what is known of each server that keeps its name.
    pub fn change_to(&mut self, plan: Plan, now: Seconds) {
        (self.max_wait, self.is_model_api, self.has_low) = (plan.max_wait, plan.is_model_api, plan.has_low);
        self.room.change_to(plan.bounds, self.is_shared, now);
        let mut old = mem::take(&mut self.seats);
        for server in plan.servers {
            let kept = old.iter().position(|seat| seat.id == server.id).map(|index| old.swap_remove(index));
            let mut seat = kept.unwrap_or_else(|| Seat::new(server.clone()));
            seat.change_to(server, self.is_shared, now);
            self.seats.push(seat);
        }
    }

    /// Lets a request through if nobody waits and there is room.
    pub fn pass_at_once(&mut self, claim: &Claim, now: Seconds) -> Option<Pass> {
        if self.has_low && claim.client.priority != Priority::Low {
            self.higher[0].add(1., now);
        }
        let ask = self.ask(claim, 0., now);
        let server = self.queue.is_empty().then(|| self.find_room(claim, &ask).ok())??;
        Some(self.send(*claim, &ask, server, false, None))
    }

    /// Queues a request that [`Self::pass_at_once`] did not take. It may be among those that are `decided` at once.
    pub fn enqueue(
        &mut self,
        claim: Claim,
        token: T,
        most_waiting: usize,
        now: Seconds,
        decided: &mut Decided<T>,
    ) -> Place {
        self.arrivals += 1;
        // One that is sent again goes before its client's others.
        let number = if claim.is_again { self.arrivals } else { self.arrivals | 1 << 63 };
        let (place, usual_cost) = (Place { client: claim.client, lane: claim.lane(), number }, self.usual_cost());
        self.queue.push(place, claim.weight, usual_cost, Waiter { claim, arrived: now, token }, now);
        self.dispatch(now, decided);
        if self.queue.get(place).is_none() {
            return place;
        }
        let excess = self.excess_wait(&claim, self.queue.ahead_of(place, usual_cost));
        let loser =
            if excess > 0. { Some(place) } else { self.queue.last().filter(|_| self.queue.len() > most_waiting) };
        decided
            .extend(loser.and_then(|loser| self.queue.remove(loser)).map(|it| (it.token, Err(Shed(excess.max(0.))))));
        place
    }

    /// Takes a request out of the queue, if it is still there.
    pub fn leave(&mut self, place: Place, has_given_up: bool, now: Seconds) -> Option<T> {
        let waiter = self.queue.remove(place)?;
        if has_given_up {
            self.queue.note_given_up(place.client, now);
        }
        Some(waiter.token)
    }

    /// Lets through whoever can go. Call it after anything that makes room, and when it is [`Self::due`].
    pub fn dispatch(&mut self, now: Seconds, decided: &mut Decided<T>) {
        let (mut closed, mut due) = (0_u64, now + GLANCE);
        let is_open = |closed: u64, lane: Lane| closed & 1 << lane == 0;
        while let Some(next) = self.queue.next(|lane| is_open(closed, lane), now) {
            let Some(&Waiter { claim, arrived, .. }) = self.queue.get(next) else { break };
            let ask = self.ask(&claim, now - arrived, now);
            match self.find_room(&claim, &ask) {
                Ok(server) => decided.extend(self.serve(next, server, ask)),
                Err((Blocked { until, is_certain: true }, _)) if until > arrived + claim.max_wait => {
                    decided.extend(self.queue.remove(next).map(|waiter| (waiter.token, Err(Shed(until - now)))));
                }
                Err((blocked, blocks_all)) => {
                    closed |= if blocks_all { u64::MAX } else { 1 << next.lane };
                    due = due.min(blocked.until);
                }
            }
        }
        self.trials = if self.queue.is_empty() { 0 } else { self.trials };
        self.due = (!self.queue.is_empty()).then_some(due);
    }

    pub fn due(&self) -> Option<Seconds> {
        self.due
    }

    fn serve(&mut self, next: Place, server: usize, ask: Ask) -> Option<(T, Result<Pass, Shed>)> {
        let choice = |place| self.queue.get(place).map(|waiter| waiter.claim.choice());
        let on_trial = self.queue.last().filter(|&last| self.trials > 0 && choice(last) == choice(next));
        self.trials = self.trials.saturating_sub(1);
        let place = on_trial.unwrap_or(next);
        let &Waiter { claim, arrived, .. } = self.queue.get(place)?;
        let cost = match self.is_model_api {
            true => self.usual.expected(claim.tokens).total().max(1.),
            false => self.queue.usual_cost(place.client).unwrap_or_else(|| self.usual_cost()),
        };
        let waiter = self.queue.serve(place, cost, ask.now)?;
        let ask = Ask { priority: claim.client.priority, waited: ask.now - arrived, ..ask };
        Some((waiter.token, Ok(self.send(claim, &ask, server, ask.waited > 0., Some(cost)))))
    }

    /// The flag of the error is set if no other request could go either.
    fn find_room(&mut self, claim: &Claim, ask: &Ask) -> Result<usize, (Blocked, bool)> {
        self.room.check(ask, &mut self.trials).map_err(|blocked| (blocked, true))?;
        let expected = self.usual.expected(claim.tokens);
        let mut check = |seats: &mut [Seat], index: usize| {
            seats[index].check(ask, claim.model, expected, claim.tokens, &mut self.trials)
        };
        if let Some(only) = only_server(&self.seats, claim) {
            return check(&mut self.seats, only).map(|()| only).map_err(|blocked| (blocked, false));
        }

        let untried = || (0..self.seats.len()).filter(|&index| !claim.avoids.has(index));
        let mut candidates: SmallVec<[usize; 8]> =
            untried().filter(|&it| self.seats[it].is_well(claim.model, ask.now)).collect();
        // One that has failed is better than none.
        if candidates.is_empty() {
            candidates = untried().collect();
        }
        let mut blocked = Blocked::surely_until(f64::INFINITY);
        for wants_backup in [false, true] {
            let mut with_room = candidates.clone();
            with_room.retain(|&mut index| {
                self.seats[index].plan.is_backup == wants_backup
                    && check(&mut self.seats, index).inspect_err(|&other| blocked = blocked.or(other)).is_ok()
            });
            let seats = with_room.iter().map(|&index| (index, &self.seats[index]));
            let chosen = match claim.affinity {
                Affinity::Prefers(key) => nearest(seats, key),
                _ => in_turn(seats.map(|(index, seat)| (index, seat.plan.weight)), self.sent),
            };
            match chosen {
                Some(index) => return Ok(index),
                None if !blocked.is_certain && blocked.until < ask.now + WAIT_FOR_PRIMARY.min(claim.max_wait / 2.) => {
                    break;
                }
                None => {}
            }
        }
        Err((blocked, false))
    }

    fn send(&mut self, claim: Claim, ask: &Ask, server: usize, has_waited: bool, tallied: Option<f64>) -> Pass {
        let (tokens, learns) = (self.usual.expected(claim.tokens), self.learns(server));
        let is_cautious = self.is_model_api && self.room.limit().is_none();
        let seat = &mut self.seats[server];
        let loads = [&mut self.room, &mut seat.room].map(|room| room.take(ask, claim.route, tokens.total()));
        let mark = if learns { seat.note_sent(claim.model, tokens, is_cautious, ask.now) } else { SentMark::default() };
        (self.sent, self.last_sent) = (self.sent + 1, ask.now);
        let (server, waited, sent) = ((server, seat.id), ask.waited, ask.now);
        Pass { claim, server, waited, sent, loads, has_waited, tokens, tallied, mark, outcome: None, answered: None }
    }

    /// Whether the server's 429 is about the gateway, and not about one of its clients.
    fn learns(&self, server: usize) -> bool {
        self.is_model_api || self.room.has_rate() || self.seats.get(server).is_some_and(|seat| seat.room.has_rate())
    }

    /// The head of the answer has come, or will not come.
    pub fn hear(&mut self, pass: &mut Pass, outcome: Outcome, readings: &[QuotaReading], now: Seconds) {
        pass.outcome = Some(outcome);
        if !matches!(outcome, Outcome::Served | Outcome::Rejected) {
            self.answer_began(pass, now);
        }
        let Some(server) = self.position_of(pass).filter(|&server| self.learns(server)) else { return };
        let quota = self.seats[server].hear(pass.claim.model, outcome, pass.sent, self.is_model_api, now);
        readings.iter().for_each(|&reading| quota.read(reading, pass.sent, pass.mark, self.active_gateways, now));
        match outcome {
            Outcome::Served => quota.note_accepted(pass.tokens, now),
            Outcome::Limited(_) if readings.is_empty() && self.is_model_api => quota.note_refusal(pass.sent, now),
            _ => {}
        }
    }

    /// Tells `auto` how long the answer took to begin. For a model's stream that is its first token.
    pub fn answer_began(&mut self, pass: &mut Pass, now: Seconds) {
        let (Some(outcome), (began, false)) = (pass.outcome, pass.answered.unwrap_or((now, false))) else { return };
        pass.answered = Some((began, true));
        let sample = |load| Sample {
            route: pass.claim.route ^ u64::from(outcome == Outcome::Rejected),
            load,
            latency: began - pass.sent,
            has_failed: !matches!(outcome, Outcome::Served | Outcome::Rejected),
            has_waited: pass.has_waited,
        };
        self.room.learn(sample(pass.loads[0]), outcome, self.max_wait, now);
        if let Some(server) = self.position_of(pass) {
            self.seats[server].room.learn(sample(pass.loads[1]), outcome, self.max_wait, now);
        }
    }

    /// Frees the slot. `used` is `None` if the answer has not said.
    pub fn finish(&mut self, mut pass: Pass, used: Option<TokenCount>, now: Seconds) {
        let (priority, time, is_served) =
            (pass.claim.client.priority, now - pass.sent, pass.outcome == Some(Outcome::Served));
        if let Some(used) = used.filter(|_| pass.answered.is_none()) {
            // An answer that comes whole takes as long as it is.
            pass.claim.route = mixed((2. * used.output.max(1.).log2()) as u64);
        }
        self.answer_began(&mut pass, now);
        let tokens =
            used.unwrap_or(if is_served || pass.outcome.is_none() { pass.tokens } else { TokenCount::default() });
        let (more_tokens, tail) =
            (tokens.total() - pass.tokens.total(), pass.answered.filter(|_| is_served).map(|it| now - it.0));
        self.room.release(priority, more_tokens, tail);
        let mut queue_time = self.room.queue_time();
        if let Some(seat) = self.position_of(&pass).map(|server| &mut self.seats[server]) {
            queue_time = queue_time.max(seat.room.queue_time());
            seat.room.release(priority, more_tokens, tail);
            if pass.outcome.is_none() {
                seat.note_abandoned(pass.claim.model, pass.sent, now);
            }
        }

        if let Some(tallied) = pass.tallied {
            // Or quick requests would pay mostly for waiting there.
            let cost = if self.is_model_api { tokens.total().max(1.) } else { (time - queue_time).max(time / 4.) };
            self.queue.correct(pass.claim.client, tallied, cost, now);
        }
        if is_served {
            self.usual.time.add(time);
            self.usual.log_time.add(time.max(1e-6).ln());
            if self.is_model_api && tokens.total() > 0. {
                self.usual.tokens.add(tokens.total());
                self.usual.output[0].add(pass.claim.tokens.output);
                self.usual.output[1].add(tokens.output);
            }
        }
        if self.has_low && priority != Priority::Low {
            self.higher[1].add(time, now);
            self.higher[2].add(tokens.total(), now);
        }
    }

    fn position_of(&self, pass: &Pass) -> Option<usize> {
        let (position, id) = pass.server;
        let is_unmoved = self.seats.get(position).is_some_and(|seat| seat.id == id);
        if is_unmoved { Some(position) } else { self.seats.iter().position(|seat| seat.id == id) }
    }

    fn ask(&self, claim: &Claim, waited: Seconds, now: Seconds) -> Ask {
        Ask { now, priority: claim.client.priority, waited, max_wait: self.max_wait, reserve: self.reserve(now) }
    }

    /// Chance takes the higher priorities' need above its mean by about the root of that.
    fn reserve(&self, now: Seconds) -> Reserve {
        let [requests, time, tokens] = &self.higher;
        let lately = requests.sum(now);
        if lately < 1.2 {
            return Reserve::default();
        }
        let at_hand = requests.per_second(now) + 3. * requests.per_second(now).sqrt() + 1.;
        let slots = ((time.per_second(now) + time.per_second(now).sqrt() + 0.2).round() as u32).max(1);
        Reserve {
            slots,
            requests: at_hand,
            tokens: at_hand * (tokens.sum(now) / lately).max(self.usual.tokens.get().unwrap_or(0.)),
        }
    }

    fn usual_cost(&self) -> f64 {
        if self.is_model_api { self.usual.tokens.get().unwrap_or(1_000.) } else { self.usual.time.get().unwrap_or(0.1) }
    }

    /// By how much a request with so many ahead of it would miss its `max_wait`, even if it had the upstream to itself.
    fn excess_wait(&self, claim: &Claim, ahead: f64) -> Seconds {
        let (time, tokens) = (self.usual.time(), self.usual.tokens.well_known());
        let span = claim.max_wait.max(1e-3);
        let of_seat = |seat: &Seat| {
            let usual = tokens.map(|usual| TokenCount { input: usual / 4., output: usual * 3. / 4. });
            let usual = usual.map(|it| TokenCount {
                input: it.input.min(claim.tokens.input),
                output: it.output.min(claim.tokens.output),
            });
            let by_quota = seat
                .quota(claim.model)
                .zip(usual)
                .map_or(f64::INFINITY, |(it, usual)| it.calls_within(span, usual) / span);
            seat.room.throughput(time, tokens).min(by_quota)
        };
        ahead / self.room.throughput(time, tokens).min(self.seats.iter().map(of_seat).sum()) - claim.max_wait
    }

    pub fn waiting(&self, priority: Priority) -> usize {
        self.queue.waiting(priority)
    }

    pub fn in_flight(&self) -> u32 {
        self.room.in_flight()
    }

    pub fn in_flight_of(&self, priority: Priority) -> u32 {
        self.room.in_flight_of(priority)
    }

    pub fn seat_of(&self, server: u64) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.id == server)
    }

    /// How many this gateway may have in flight. `None` if there is no such bound.
    pub fn limit(&self) -> Option<u32> {
        let of_servers = self.seats.iter().try_fold(0_u32, |sum, seat| Some(sum.saturating_add(seat.room.limit()?)));
        self.room.limit().into_iter().chain(of_servers).min()
    }

    /// Gives up at once what the `peers` need.
    pub fn bid(&mut self, peers: &Peers, now: Seconds) -> (Report, Vec<Bid>) {
        let demand = Demand {
            waiting: Priority::ALL.map(|priority| self.queue.waiting(priority)),
            weight: self.queue.weights(),
            reserve: self.reserve(now),
            usual_tokens: self.usual.tokens.get().unwrap_or(1_000.),
        };
        let (has_waiting, mut bids) = (!self.queue.is_empty(), Vec::new());
        let mut report = Report {
            pauses: self.seats.iter().flat_map(|seat| seat.own_pauses(now)).take(MOST_PAUSES_REPORTED).collect(),
            has_waiting,
            is_active: has_waiting || now < self.last_sent + 5.,
            ..Report::default()
        };
        self.rooms().for_each(|room| room.bid(&demand, peers, now, &mut report, &mut bids));
        (report, bids)
    }

    pub fn take_grants(&mut self, grants: &[(Bid, Grant)], peers: &Peers, now: Seconds) {
        for (bid, grant) in grants {
            self.rooms().for_each(|room| room.take_grant(bid, *grant, now));
        }
        for (report, age) in &peers.reports {
            for &pause in &report.pauses {
                let pause = Pause { lasts: pause.lasts - age, ..pause };
                self.seats.iter_mut().for_each(|seat| seat.observe(pause, now));
            }
        }
        self.active_gateways = 1 + peers.reports.iter().filter(|(report, _)| report.is_active).count() as u32;
    }

    /// Goes on with an even share, for as long as the others can't be reached.
    pub fn fall_back(&mut self, gateways: u32, now: Seconds) {
        self.rooms().for_each(|room| room.fall_back(gateways.max(1), now));
    }

    fn rooms(&mut self) -> impl Iterator<Item = &mut Room> {
        self.seats.iter_mut().map(|seat| &mut seat.room).chain([&mut self.room])
    }
}

/// The server that a request must go to, if it has no choice.
fn only_server(seats: &[Seat], claim: &Claim) -> Option<usize> {
    match claim.affinity {
        _ if seats.len() == 1 => Some(0),
        Affinity::At(id) => seats.iter().position(|seat| seat.id == id),
        Affinity::Stays(key) => nearest(seats.iter().enumerate().filter(|(_, seat)| !seat.plan.is_backup), key),
        Affinity::None | Affinity::Prefers(_) => None,
    }
}

fn nearest<'a>(seats: impl Iterator<Item = (usize, &'a Seat)>, key: u64) -> Option<usize> {
    seats.map(|(index, seat)| (index, seat.distance(key))).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index)
}
