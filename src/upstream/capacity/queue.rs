//! Who goes next: the highest priority, and within it the client that has lately had the least for its weight.
//!
//! Each client has a *tally* of the cost that it has been served, and the least tally goes first. A priority's *clock*
//! follows the tallies of those who are served. A client that comes back starts at the clock, so idling earns nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::decay::{Recent, Seconds, Typical};
use crate::config::Priority;

/// A client that has no more than a `FEW` waiting may start this many requests behind the clock. Otherwise a small burst
/// of its own would make it wait for whole rounds of the heavy clients.
const HEAD_START: f64 = 8.;
const FEW: u32 = 4;
/// In a crowd the head start is shorter, so that only about this many requests overtake a client that is at the clock.
const MOST_OVERTAKING: f64 = 160.;
/// How long the tally of a client with nothing waiting is kept.
const LATELY: Seconds = 10.;
const MOST_IDLE_CLIENTS: usize = 10_000;
/// In telling how many are ahead, further clients are taken to be like these.
const CLIENTS_WEIGHED: usize = 24;
/// Once a client has lately given up on this many requests, its old ones would likely be served in vain.
const GIVING_UP: f64 = 2.5;

/// Requests that can go to the same servers. One that has to wait holds up only those in its own lane.
pub type Lane = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientKey {
    pub priority: Priority,
    pub id: u64,
}

/// A place in the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub client: ClientKey,
    pub lane: Lane,
    /// Orders one client's requests.
    pub number: u64,
}

pub struct Queue<T> {
    waiting: BTreeMap<Place, T>,
    clients: HashMap<ClientKey, Client>,
    /// For each priority and lane, its clients in the order of their turns.
    lines: BTreeMap<(Priority, Lane), BTreeSet<Turn>>,
    /// By what waits for each, over its weight.
    heaviest: BTreeSet<(Reverse<Priority>, Reverse<Ordered>, u64)>,
    levels: [Level; Priority::ALL.len()],
    swept: Seconds,
    turns: u64,
}

/// A client's tally, how long it has been in line, and its ID.
type Turn = (Ordered, u64, u64);

/// Puts numbers that are not negative in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ordered(u64);

impl Ordered {
    fn of(number: f64) -> Self {
        Self(number.max(0.).to_bits())
    }
}

#[derive(Clone, Copy, Default)]
struct Level {
    /// Starts well above 0, so that there is room behind it.
    clock: f64,
    waiting: usize,
    clients: usize,
    weights: f64,
    cost: Typical<32>,
}

struct Client {
    tally: f64,
    weight: f64,
    turn: u64,
    /// It has had no more than a few waiting since it last had none.
    is_light: bool,
    cost: Typical<8>,
    /// With how many wait in each.
    lanes: SmallVec<[(Lane, u32); 2]>,
    seen: Seconds,
    given_up: Recent,
}

impl Client {
    fn waiting(&self) -> u32 {
        self.lanes.iter().map(|&(_, count)| count).sum()
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            waiting: BTreeMap::new(),
            clients: HashMap::default(),
            lines: BTreeMap::new(),
            heaviest: BTreeSet::new(),
            levels: [Level { clock: 1e6, ..Level::default() }; _],
            swept: 0.,
            turns: 0,
        }
    }
}

impl<T> Queue<T> {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn waiting(&self, priority: Priority) -> usize {
        self.levels[priority as usize].waiting
    }

    /// Of the clients that wait.
    pub fn weights(&self) -> f64 {
        self.levels.iter().map(|level| level.weights).sum()
    }

    pub fn get(&self, place: Place) -> Option<&T> {
        self.waiting.get(&place)
    }

    /// `usual_cost` stands for what the client's requests cost until that is known.
    pub fn push(&mut self, place: Place, weight: f64, usual_cost: f64, request: T, now: Seconds) {
        self.sweep(now);
        self.waiting.insert(place, request);
        self.clients.entry(place.client).or_insert_with(|| Client {
            tally: 0.,
            weight,
            turn: 0,
            is_light: true,
            cost: Typical::default(),
            lanes: SmallVec::new(),
            seen: now,
            given_up: Recent::over(LATELY / 2.),
        });
        self.turns += 1;
        let turn = self.turns;
        self.change(place.client, |client, level| {
            let requests = HEAD_START.min(MOST_OVERTAKING / level.clients as f64);
            let head_start = requests * client.cost.get().unwrap_or(usual_cost).min(usual_cost) / weight;
            match client.waiting() {
                0 => {
                    (client.tally, client.turn, client.is_light) =
                        (client.tally.max(level.clock - head_start), turn, true)
                }
                FEW if client.is_light => (client.tally, client.is_light) = (client.tally.max(level.clock), false),
                _ => {}
            }
            (client.weight, client.seen) = (weight, now);
            match client.lanes.iter_mut().find(|(lane, _)| *lane == place.lane) {
                Some((_, count)) => *count += 1,
                None => client.lanes.push((place.lane, 1)),
            }
        });
    }

    /// Whose turn it is, in the lanes that are open.
    pub fn next(&self, is_open: impl Fn(Lane) -> bool, now: Seconds) -> Option<Place> {
        let heads = self.lines.iter().filter(|((_, lane), _)| is_open(*lane));
        let (priority, (.., id), lane) =
            heads.filter_map(|(&(priority, lane), line)| Some((priority, *line.first()?, lane))).min()?;
        let client = ClientKey { priority, id };
        let mut places = self.waiting.range(places_of(client, lane..=lane)).map(|(&place, _)| place);
        if self.clients.get(&client)?.given_up.sum(now) > GIVING_UP { places.next_back() } else { places.next() }
    }

    /// Who loses first: the newest request of the heaviest client of the lowest priority.
    pub fn last(&self) -> Option<Place> {
        let &(Reverse(priority), _, id) = self.heaviest.first()?;
        self.waiting.range(places_of(ClientKey { priority, id }, 0..=Lane::MAX)).next_back().map(|(&place, _)| place)
    }

    /// What the client's next request will likely cost.
    pub fn usual_cost(&self, client: ClientKey) -> Option<f64> {
        self.clients.get(&client)?.cost.get().or(self.levels[client.priority as usize].cost.get())
    }

    /// Takes a request out to be served, and puts `cost` on its client's tally.
    pub fn serve(&mut self, place: Place, cost: f64, now: Seconds) -> Option<T> {
        self.change(place.client, |client, level| {
            level.clock = match client.tally - level.clock {
                // Or a stream of new clients would hold the clock still, and so starve those who have been served.
                ..0. if client.is_light => level.clock + cost / level.weights,
                _ => client.tally,
            };
            (client.tally, client.seen) = (client.tally + cost / client.weight, now);
        });
        self.remove(place)
    }

    /// Puts right what [`Self::serve`] was told, once the real cost is known.
    pub fn correct(&mut self, client: ClientKey, expected: f64, cost: f64, now: Seconds) {
        self.levels[client.priority as usize].cost.add(cost);
        self.change(client, |client, _| {
            (client.tally, client.seen) = (client.tally + (cost - expected) / client.weight, now);
            client.cost.add(cost);
        });
    }

    pub fn remove(&mut self, place: Place) -> Option<T> {
        let request = self.waiting.remove(&place)?;
        self.change(place.client, |client, _| {
            client.lanes.iter_mut().filter(|(lane, _)| *lane == place.lane).for_each(|(_, count)| *count -= 1);
            client.lanes.retain(|(_, count)| *count > 0);
        });
        Some(request)
    }

    pub fn note_given_up(&mut self, client: ClientKey, now: Seconds) {
        self.clients.get_mut(&client).into_iter().for_each(|client| client.given_up.add(1., now));
    }

    /// About how many requests of its lane go before the client's newest, if no more come.
    pub fn ahead_of(&self, Place { client: key, lane, .. }: Place, usual_cost: f64) -> f64 {
        let in_lane = |client: &Client| client.lanes.iter().find(|it| it.0 == lane).map_or(0., |it| it.1.into());
        let step = |client: &Client| client.cost.get().unwrap_or(usual_cost).max(f64::MIN_POSITIVE) / client.weight;
        let Some(own) = self.clients.get(&key) else { return 0. };
        let served_at = own.tally + (in_lane(own) - 1.) * step(own);
        let mut ahead = in_lane(own) - 1.;
        for (&(priority, _), line) in
            self.lines.iter().filter(|((it, its_lane), _)| *it <= key.priority && *its_lane == lane)
        {
            let until = if priority < key.priority { f64::INFINITY } else { served_at };
            let is_ahead = |(tally, ..): &Turn| *tally <= Ordered::of(until);
            let others = line.iter().take(CLIENTS_WEIGHED).take_while(|turn| is_ahead(turn));
            let others = others.map(|&(.., id)| ClientKey { priority, id }).filter(|&other| other != key);
            let before = |other: &Client| in_lane(other).min(((until - other.tally) / step(other)).floor() + 1.);
            let weighed: f64 = others.filter_map(|other| self.clients.get(&other)).map(before).sum();
            let is_whole_line = line.last().is_some_and(is_ahead);
            ahead += weighed * if is_whole_line { (line.len() as f64 / CLIENTS_WEIGHED as f64).max(1.) } else { 1. };
        }
        ahead
    }

    /// Keeps the lines and the sums in step with a change to a client.
    fn change(&mut self, key: ClientKey, edit: impl FnOnce(&mut Client, &mut Level)) {
        let Self { clients, lines, heaviest, levels, .. } = self;
        let (Some(client), level) = (clients.get_mut(&key), &mut levels[key.priority as usize]) else { return };
        let turn = |client: &Client| (Ordered::of(client.tally), client.turn, key.id);
        let heft = |client: &Client| {
            (Reverse(key.priority), Reverse(Ordered::of(f64::from(client.waiting()) / client.weight)), key.id)
        };
        let (old_turn, old_heft, old_lanes) = (turn(client), heft(client), client.lanes.clone());
        let (old_waiting, old_weight) = (client.waiting() as usize, client.weight);
        edit(client, level);

        if old_waiting > 0 {
            heaviest.remove(&old_heft);
            (level.waiting, level.clients) = (level.waiting - old_waiting, level.clients - 1);
            level.weights = if level.clients == 0 { 0. } else { level.weights - old_weight };
        }
        if let waiting @ 1.. = client.waiting() as usize {
            heaviest.insert(heft(client));
            (level.waiting, level.clients) = (level.waiting + waiting, level.clients + 1);
            level.weights += client.weight;
        }
        for (lane, _) in old_lanes {
            lines.get_mut(&(key.priority, lane)).map(|line| line.remove(&old_turn));
        }
        for &(lane, _) in &client.lanes {
            lines.entry((key.priority, lane)).or_default().insert(turn(client));
        }
    }

    fn sweep(&mut self, now: Seconds) {
        let idle = self.clients.len() - self.heaviest.len();
        if idle > MOST_IDLE_CLIENTS || now > self.swept + LATELY {
            // Those behind the clock would start at it anyway.
            let is_kept = |key: &ClientKey, client: &Client| {
                let owes = client.tally > self.levels[key.priority as usize].clock && idle <= MOST_IDLE_CLIENTS;
                !client.lanes.is_empty() || (owes && now < client.seen + LATELY)
            };
            self.clients.retain(|key, client| is_kept(key, client));
            self.swept = now;
        }
    }
}

fn places_of(client: ClientKey, lanes: RangeInclusive<Lane>) -> RangeInclusive<Place> {
    Place { client, lane: *lanes.start(), number: 0 }..=Place { client, lane: *lanes.end(), number: u64::MAX }
}
