//! `sliding_window_counter`: this window's usage, and as much of the last one's as still overlaps.

use super::count::scale;
use super::{Count, Limit, Millis};

#[derive(Clone, Copy, Debug, Default)]
pub struct SlidingCounter {
    start: Millis,
    current: u64,
    previous: u64,
}

impl SlidingCounter {
    pub(super) fn from_record([start, current, previous, _]: [u64; 4]) -> Self {
        Self { start, current, previous }
    }

    pub(super) fn record(&self) -> [u64; 3] {
        [self.start, self.current, self.previous]
    }

    fn at(&self, window: Millis, now: Millis) -> Self {
        match now.saturating_sub(self.start) / window {
            0 => *self,
            1 => Self { start: self.start + window, current: 0, previous: self.current },
            _ => Self { start: now - now % window, current: 0, previous: 0 },
        }
    }
}

impl Count for SlidingCounter {
    fn used(&self, limit: &Limit, now: Millis) -> u64 {
        let window = limit.window.length();
        let Self { start, current, previous } = self.at(window, now);
        current + scale(previous, window - now.saturating_sub(start), 0, window).0
    }

    fn wait(&self, limit: &Limit, now: Millis, level: u64) -> Millis {
        if self.used(limit, now) <= level {
            return 0;
        }
        let window = limit.window.length();
        let Self { start, current, previous } = self.at(window, now);
        // Either the previous window's usage has to fade, or this one's has to, during the next.
        let (fading, allowed, gone_at) = match level.checked_sub(current) {
            Some(allowed) => (previous, allowed, start + window),
            None => (current, level, start + 2 * window),
        };
        gone_at - scale(allowed, window, window - 1, fading).0 - now
    }

    fn add(&mut self, limit: &Limit, now: Millis, cost: u64) {
        *self = self.at(limit.window.length(), now);
        self.current += cost;
    }

    fn take_back(&mut self, limit: &Limit, now: Millis, amount: u64) {
        *self = self.at(limit.window.length(), now);
        self.previous = self.previous.saturating_sub(amount.saturating_sub(self.current));
        self.current = self.current.saturating_sub(amount);
    }

    fn window_end(&self, limit: &Limit, now: Millis) -> Option<Millis> {
        Some(self.at(limit.window.length(), now).start + limit.window.length())
    }

    fn rewind(&mut self, limit: &Limit, now: Millis) -> bool {
        let window = limit.window.length();
        let too_far = self.start >= now + window;
        if too_far {
            *self = Self { start: now - now % window, current: self.current + self.previous, previous: 0 };
        }
        too_far
    }
}
