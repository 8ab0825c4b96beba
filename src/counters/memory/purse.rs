//! What the memory store has of one client under one rule besides its counters: the twin of the hash in
//! `redis/script/credits.lua`.

use crate::counters::credits::Credits;
use crate::counters::stamp::{Heard, LATE_MARK_LASTS, MARK_LASTS, Stamp, TabId};
use crate::policy::algorithm::Millis;

#[derive(Default)]
pub(super) struct Purse {
    pub credits: Credits,
    /// Set if this is a copy of the books.
    pub version: Option<u64>,
    pub marks: Vec<Mark>,
    /// Until when it is kept if its client has had no grant.
    pub ends: Millis,
}

/// What has been charged under one slip.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Mark {
    pub tab: TabId,
    pub slip: u64,
    /// Of its last change.
    pub time: Millis,
    pub heard: Heard,
    /// How its late units were paid.
    pub late: Heard,
    pub late_units: u64,
    pub is_closed: bool,
}

impl Mark {
    /// For one from before a reset or a window's end, which must not count again when it is kept fresh.
    pub fn forget_count_if(&mut self, is_outdated: bool) {
        if is_outdated {
            (self.heard.counted, self.late.counted) = (0, 0);
        }
    }
}

impl Purse {
    /// The mark of the stamp's slip, which may be new. `None` if a later slip has taken its place.
    pub fn mark(&self, stamp: &Stamp, now: Millis) -> Option<Mark> {
        match self.place_of(stamp.tab, stamp.slip).map(|place| self.marks[place]) {
            Some(mark) if mark.slip >= stamp.slip => (mark.slip == stamp.slip).then_some(mark),
            _ => Some(Mark { tab: stamp.tab, slip: stamp.slip, time: now, ..Mark::default() }),
        }
    }

    /// Without a database nothing else removes old marks, so a gateway's first does.
    pub fn put_mark(&mut self, mark: Mark, life: Millis, now: Millis) {
        self.ends = self.ends.max(now + life);
        if let Some(place) = self.place_of(mark.tab, mark.slip) {
            self.marks[place] = mark;
            return;
        }
        if self.version.is_none() {
            self.marks.retain(|old| old.time + if old.late_units > 0 { LATE_MARK_LASTS } else { MARK_LASTS } > now);
        }
        self.marks.reserve_exact(1);
        self.marks.push(mark);
    }

    /// Whether the database has all that is in it.
    pub fn is_replaceable(&self) -> bool {
        self.version.is_some() && self.marks.iter().all(|mark| mark.is_closed)
    }

    fn place_of(&self, tab: TabId, slip: u64) -> Option<usize> {
        self.marks.iter().position(|mark| mark.tab == tab && mark.slip % 2 == slip % 2)
    }
}

/// What the first settlement of a hold paid.
#[derive(Clone, Copy)]
pub(super) struct MadeClaim {
    pub token: u64,
    pub credits: u64,
    pub overage: u64,
    pub ends: Millis,
}
