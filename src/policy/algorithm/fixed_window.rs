//! `fixed_window`: usage is forgotten all at once when the window ends.

use super::{CalendarUnit, Count, DAY, Limit, Millis, Window};

/// With a day to spare for clock changes.
const LONGEST_MONTH: Millis = 32 * DAY;

#[derive(Debug, Default)]
pub struct FixedWindow {
    used: u64,
    ends: Millis,
}

impl FixedWindow {
    pub(super) fn from_record([used, ends, ..]: [u64; 4]) -> Self {
        Self { used, ends }
    }

    pub(super) fn record(&self) -> [u64; 2] {
        [self.used, self.ends]
    }

    /// When the window that follows this one ends. If this one ended in the middle of a billing month, the billing day
    /// has changed, and the rest of that month is too short to be worth a whole allowance.
    fn next_end(&self, limit: &Limit, now: Millis) -> Millis {
        let current = limit.window.around(now);
        let day_changed = is_billing_month(limit) && self.ends > current.start;
        if day_changed { limit.window.around(current.end).end } else { current.end }
    }
}

fn is_billing_month(limit: &Limit) -> bool {
    matches!(limit.window, Window::Calendar(CalendarUnit::BillingMonth(_), _))
}

impl Count for FixedWindow {
    fn used(&self, _: &Limit, now: Millis) -> u64 {
        if now < self.ends { self.used } else { 0 }
    }

    fn wait(&self, limit: &Limit, now: Millis, level: u64) -> Millis {
        if self.used(limit, now) > level { self.ends - now } else { 0 }
    }

    fn add(&mut self, limit: &Limit, now: Millis, cost: u64) {
        if now >= self.ends {
            *self = Self { used: 0, ends: self.next_end(limit, now) };
        }
        self.used += cost;
    }

    fn take_back(&mut self, _: &Limit, _: Millis, amount: u64) {
        self.used = self.used.saturating_sub(amount);
    }

    fn rewind(&mut self, limit: &Limit, now: Millis) -> bool {
        let longest = if is_billing_month(limit) { LONGEST_MONTH } else { limit.window.length() };
        let too_far = self.ends > now + 2 * longest;
        if too_far {
            self.ends = limit.window.around(now).end;
        }
        too_far
    }

    fn window_end(&self, limit: &Limit, now: Millis) -> Option<Millis> {
        Some(if now < self.ends { self.ends } else { self.next_end(limit, now) })
    }

    /// A billing month is remembered during the next one, for [`Self::next_end`].
    fn lifetime(&self, limit: &Limit, now: Millis) -> Millis {
        self.wait(limit, now, 0) + if is_billing_month(limit) { LONGEST_MONTH } else { 0 }
    }
}
