//! One try on one connection, in either protocol: how long it may take, and how it can go wrong.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use super::STALL_TIMEOUT;
use super::failure::UpstreamError;
use super::upload::{Progress, Stage, Upload};

pub struct ResponseDeadline {
    pub started: Instant,
    /// From the request's end to the response's head.
    pub response: Duration,
    pub upload: Option<Rc<Progress>>,
}

impl ResponseDeadline {
    /// When the timer must first go off.
    pub fn first_check(&self) -> Instant {
        self.started + if self.upload.is_some() { self.response.min(STALL_TIMEOUT) } else { self.response }
    }

    /// An upload moves the deadline without touching the timer, so a timer that goes off too early is set again.
    pub fn poll_passed(&self, mut timer: Pin<&mut Sleep>, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(timer.as_mut().poll(cx));
            let now = Instant::now();
            let next_check = now + self.response.min(STALL_TIMEOUT);
            match self.deadline() {
                Some(deadline) if deadline <= now => return Poll::Ready(()),
                Some(deadline) => timer.as_mut().reset(deadline.min(next_check)),
                None => timer.as_mut().reset(next_check),
            }
        }
    }

    /// None while it is the client that we are waiting for.
    fn deadline(&self) -> Option<Instant> {
        let Some(upload) = &self.upload else { return Some(self.started + self.response) };
        match upload.stage.get() {
            Stage::AwaitingClient => None,
            Stage::AwaitingUpstream(since) => Some(since + STALL_TIMEOUT),
            Stage::Complete(at) | Stage::Abandoned(at) => Some(at + self.response),
            Stage::Unread | Stage::Stalled | Stage::Broken => Some(self.started + self.response),
        }
    }
}

/// How one try on one connection went wrong.
pub(super) enum AttemptError {
    /// An HTTP/2 connection was gone before any of the request was written.
    Unsent(Upload),
    /// An HTTP/2 server has said that it did not process the request.
    Unprocessed,
    Failed(UpstreamError),
}
