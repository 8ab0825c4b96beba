//! `fixed_window`: usage is forgotten all at once when the window ends.

use super::{Limit, Millis, Usage};

#[derive(Debug, Default)]
pub struct FixedWindow {
    used: u64,
    ends: Millis,
}

impl FixedWindow {
    pub(super) fn from_record([used, ends, ..]: [u64; 4]) -> Self {
        Self { used, ends }
    }
}

impl Usage for FixedWindow {
    fn used(&self, _: &Limit, now: Millis) -> u64 {
        if now < self.ends { self.used } else { 0 }
    }

    fn wait(&self, limit: &Limit, now: Millis, level: u64) -> Millis {
        if self.used(limit, now) > level { self.ends - now } else { 0 }
    }

    fn add(&mut self, limit: &Limit, now: Millis, cost: u64) {
        if now >= self.ends {
            *self = Self { used: 0, ends: limit.window.around(now).end };
        }
        self.used += cost;
    }

    fn rewind(&mut self, limit: &Limit, now: Millis) -> bool {
        let too_far = self.ends > now + 2 * limit.window.length();
        if too_far {
            self.ends = limit.window.around(now).end;
        }
        too_far
    }
}
