//! `limit`: requests evenly spaced, so that no window has more than the rate allows.
//!
//! Gateways can't each keep a part of the rate, since their requests would sometimes coincide. They book *turns* on one
//! timeline in Redis, a tenth of a second ahead. Their parts only say how many each may book.

use std::collections::VecDeque;

use super::claim::Blocked;
use super::decay::Seconds;
use super::division::{Bid, Grant, Peers, Stake};
use crate::config::Throughput;

const BOOKING: Seconds = 0.1;

pub struct Pace {
    interval: Seconds,
    /// How late a turn may be taken, since no timer is exact.
    slack: Seconds,
    turns: Turns,
}

enum Turns {
    /// This gateway has every `one_in`th.
    Own { next: Seconds, one_in: u32 },
    /// Each booking has its next turn and how many are left. `credit` is how many more it may book.
    Booked { bookings: VecDeque<(Seconds, u32)>, credit: f64, credited: Seconds },
}

impl Pace {
    pub fn new(rate: Throughput, is_shared: bool) -> Self {
        let turns = if is_shared { Turns::unbooked() } else { Turns::Own { next: 0., one_in: 1 } };
        let mut pace = Self { interval: 0., slack: 0., turns };
        pace.change_to(rate);
        pace
    }

    /// The window is stretched by the slack, and by as much again for a request that is delayed on its way.
    pub fn change_to(&mut self, Throughput { count, window }: Throughput) {
        let earlier = self.interval;
        self.slack = (window.as_secs_f64() / 100.).min(0.05);
        self.interval = (window.as_secs_f64() + 2. * self.slack) / count as f64;
        if let Turns::Own { next, one_in } = &mut self.turns {
            *next -= (earlier - self.interval).max(0.) * f64::from(*one_in);
        }
    }

    pub fn per_second(&self) -> f64 {
        self.interval.recip()
    }

    pub fn check(&mut self, now: Seconds) -> Result<(), Blocked> {
        let next = match &mut self.turns {
            Turns::Own { next, one_in: 1 } if *next > now => return Err(Blocked::surely_until(*next)),
            Turns::Own { next, .. } => *next,
            Turns::Booked { bookings, .. } => loop {
                let (next, left) = bookings.front_mut().ok_or(Blocked::FULL)?;
                let missed = ((now - self.slack - *next) / self.interval).ceil().clamp(0., (*left).into());
                (*next, *left) = (*next + missed * self.interval, *left - missed as u32);
                if *left > 0 {
                    break *next;
                }
                bookings.pop_front();
            },
        };
        if next <= now { Ok(()) } else { Err(Blocked::likely_until(next)) }
    }

    /// Call it after [`Self::check`].
    pub fn take(&mut self, now: Seconds) {
        match &mut self.turns {
            Turns::Own { next, one_in } => *next = next.max(now - self.slack) + self.interval * f64::from(*one_in),
            Turns::Booked { bookings, .. } => {
                bookings
                    .front_mut()
                    .into_iter()
                    .for_each(|(next, left)| (*next, *left) = (*next + self.interval, *left - 1));
            }
        }
    }

    pub fn bid(&mut self, name: &str, stake: Stake, waiting: usize, peers: &Peers, now: Seconds) -> Bid {
        let (part, _) = (peers.part(name, self.per_second(), stake), self.check(now));
        let mut bid = Bid { name: name.to_owned(), interval: self.interval, ..Bid::default() };
        if let Turns::Booked { bookings, credit, credited } = &mut self.turns {
            // A little more than its part, so that it is the timeline that runs out.
            *credit = (*credit + 1.1 * part * (now - *credited)).min(2. + part * BOOKING);
            *credited = now;
            let booked: u32 = bookings.iter().map(|&(_, left)| left).sum();
            let last = bookings.back().map_or(now, |&(next, left)| next + f64::from(left - 1) * self.interval);
            if last < now + BOOKING {
                bid.turns = (waiting as f64 - f64::from(booked)).min(*credit).min((part * BOOKING).ceil()) as u32;
            }
        }
        bid
    }

    pub fn take_grant(&mut self, grant: Grant, now: Seconds) {
        match &mut self.turns {
            Turns::Own { .. } => self.turns = Turns::unbooked(),
            Turns::Booked { bookings, credit, .. } if grant.turns > 0 => {
                bookings.push_back((now + grant.delay, grant.turns));
                *credit -= f64::from(grant.turns);
            }
            Turns::Booked { .. } => {}
        }
    }

    pub fn fall_back(&mut self, gateways: u32, now: Seconds) {
        let next = if let Turns::Own { next, .. } = self.turns { next } else { now + self.interval };
        self.turns = Turns::Own { next, one_in: gateways };
    }
}

impl Turns {
    fn unbooked() -> Self {
        Self::Booked { bookings: VecDeque::new(), credit: 2., credited: 0. }
    }
}
