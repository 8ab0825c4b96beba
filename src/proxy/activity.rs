//! What a client's connection is doing, and for how long it has been at it.
//!
//! Requests neither read a clock nor set a timer for this. They reset an age, which the worker's sweep advances.

use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::upstream::STALL_LIMIT;

/// For a request's head, a PROXY header or a TLS handshake.
const HEAD_LIMIT: Duration = Duration::from_secs(10);
const IDLE_LIMIT: Duration = Duration::from_secs(75);
/// At shutdown. A connection that was in use this recently may have its next request on the wire.
const LAST_CALL: Duration = Duration::from_millis(300);
/// How long an idle connection gets to close in good order.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Serving,
    Draining,
}

/// Why a connection must end, from the gentlest reason to the harshest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Closure {
    /// Finish what is in flight, and take no more.
    Graceful,
    HeadTimeout,
    Now,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    /// Nothing has come yet.
    #[default]
    Fresh,
    Head,
    Busy,
    Idle,
}

#[derive(Default)]
pub struct Activity {
    phase: Cell<Phase>,
    age: Cell<Duration>,
    requests: Cell<u32>,
    /// HTTP/2, where bytes between requests need not be the start of one.
    multiplexed: Cell<bool>,
    write_blocked_for: Cell<Option<Duration>>,
    closure: Cell<Option<Closure>>,
    task: RefCell<Option<Waker>>,
}

impl Activity {
    pub fn handshake_finished(&self) {
        self.enter(Phase::Fresh);
    }

    pub fn became_multiplexed(&self) {
        self.multiplexed.set(true);
        self.enter(Phase::Idle);
    }

    pub(super) fn received(&self) {
        match self.phase.get() {
            Phase::Fresh => self.phase.set(Phase::Head),
            Phase::Idle if !self.multiplexed.get() => self.enter(Phase::Head),
            _ => {}
        }
    }

    pub(super) fn wrote(&self, blocked: bool) {
        self.write_blocked_for.set(blocked.then(|| self.write_blocked_for.get().unwrap_or_default()));
    }

    pub(super) fn request_began(&self) {
        self.requests.update(|requests| requests + 1);
        self.phase.set(Phase::Busy);
    }

    pub(super) fn request_ended(&self) {
        self.requests.update(|requests| requests - 1);
        if self.requests.get() == 0 {
            self.enter(Phase::Idle);
        }
    }

    /// Closes the connection if it is past a limit, and then lets `elapsed` go by. In that order none ends early.
    pub fn advance(&self, elapsed: Duration, pace: Pace) {
        if let Some(closure) = self.overdue(pace) {
            self.close(closure);
        }
        match self.write_blocked_for.get() {
            Some(blocked) => self.write_blocked_for.set(Some(blocked + elapsed)),
            None => self.age.update(|age| age + elapsed),
        }
    }

    /// How readily it is closed to make room for another: idle ones first, and the oldest. Never while it has work.
    pub fn dispensability(&self) -> Option<impl Ord + use<>> {
        let at_work = self.phase.get() == Phase::Busy || self.is_write_blocked();
        let leaving = self.closure.get() == Some(Closure::Now);
        (!at_work && !leaving).then(|| (self.phase.get() == Phase::Idle, self.age.get()))
    }

    pub fn is_write_blocked(&self) -> bool {
        self.write_blocked_for.get().is_some()
    }

    pub fn close(&self, closure: Closure) {
        if self.closure.get() < Some(closure) {
            self.closure.set(Some(closure));
            if let Some(task) = &*self.task.borrow() {
                task.wake_by_ref();
            }
        }
    }

    /// Only the connection's own task may ask.
    pub fn poll_closure(&self, cx: &Context<'_>) -> Poll<Closure> {
        self.task.borrow_mut().get_or_insert_with(|| cx.waker().clone());
        self.closure.get().map_or(Poll::Pending, Poll::Ready)
    }

    fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.age.set(Duration::ZERO);
    }

    fn overdue(&self, pace: Pace) -> Option<Closure> {
        let (age, draining) = (self.age.get(), pace == Pace::Draining);
        let idle_limit = if draining { LAST_CALL } else { IDLE_LIMIT };
        match (self.write_blocked_for.get(), self.phase.get()) {
            (Some(blocked), _) if blocked >= STALL_LIMIT => Some(Closure::Now),
            (None, Phase::Fresh) if age >= HEAD_LIMIT.min(idle_limit) => Some(Closure::Now),
            (None, Phase::Head) if age >= HEAD_LIMIT => Some(Closure::HeadTimeout),
            // The end of an HTTP/2 response can still be waiting for the client's window.
            (None, Phase::Idle) if age >= idle_limit + FAREWELL * if self.multiplexed.get() { 5 } else { 1 } => {
                Some(Closure::Now)
            }
            (None, Phase::Idle) if age >= idle_limit => Some(Closure::Graceful),
            // HTTP/2 can tell its client to go away without losing a request. HTTP/1.1 says so in a response.
            _ => (draining && self.multiplexed.get()).then_some(Closure::Graceful),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many whole seconds the connection is told to close, and how.
    fn end_of(activity: &Activity, pace: Pace) -> Option<(u32, Closure)> {
        (0..1000).find_map(|seconds| {
            activity.advance(Duration::from_secs(1), pace);
            Some((seconds, activity.closure.get()?))
        })
    }

    fn after(steps: impl FnOnce(&Activity)) -> Activity {
        let activity = Activity::default();
        steps(&activity);
        activity
    }

    fn serve_one(activity: &Activity) {
        activity.received();
        activity.request_began();
        activity.request_ended();
    }

    #[test]
    fn each_phase_has_its_limit() {
        assert_eq!(end_of(&Activity::default(), Pace::Serving), Some((10, Closure::Now)));
        assert_eq!(end_of(&after(Activity::received), Pace::Serving), Some((10, Closure::HeadTimeout)));
        assert_eq!(end_of(&after(serve_one), Pace::Serving), Some((75, Closure::Graceful)));
        assert_eq!(end_of(&after(Activity::request_began), Pace::Serving), None);
        assert_eq!(end_of(&after(|activity| activity.wrote(true)), Pace::Serving), Some((60, Closure::Now)));
    }

    #[test]
    fn a_head_that_trickles_in_gains_no_time() {
        let activity = after(serve_one);
        for _ in 0..9 {
            activity.received();
            activity.advance(Duration::from_secs(1), Pace::Serving);
        }
        activity.received();
        assert_eq!(end_of(&activity, Pace::Serving), Some((1, Closure::HeadTimeout)));
    }

    #[test]
    fn draining_closes_idle_connections_and_spares_busy_ones() {
        assert_eq!(end_of(&after(serve_one), Pace::Draining), Some((1, Closure::Graceful)));
        assert_eq!(end_of(&after(Activity::request_began), Pace::Draining), None);
    }
}
