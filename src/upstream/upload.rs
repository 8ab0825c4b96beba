//! A request's body on its way to the upstream.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::Failure;

/// How long a body may make no progress, in either direction.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);

/// Most requests have no body, and then this is a null pointer.
#[derive(Default)]
pub struct Upload(Option<Box<Flow>>);

struct Flow {
    body: Incoming,
    progress: Rc<Progress>,
    /// Made when the client first keeps us waiting.
    stall: Option<Pin<Box<Sleep>>>,
}

/// How far an upload has come. It outlives the upload, which hyper consumes.
pub struct Progress {
    pub(super) stage: Cell<Stage>,
    may_rest: Cell<bool>,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// Nobody has asked for the body yet.
    Unread,
    AwaitingClient,
    /// The upstream has not asked for more since then.
    AwaitingUpstream(Instant),
    Complete(Instant),
    /// Dropped before its end.
    Abandoned(Instant),
    Stalled,
    Broken,
}

impl Progress {
    /// Whether the client has sent all of it.
    pub fn is_complete(&self) -> bool {
        matches!(self.stage.get(), Stage::Complete(_))
    }

    /// Lifts the stall limit, for a stream of messages that may be silent for as long as it likes.
    pub fn allow_rest(&self) {
        self.may_rest.set(true);
    }

    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.stage.get(), Stage::Unread | Stage::AwaitingClient | Stage::AwaitingUpstream(_))
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        match self.stage.get() {
            Stage::Stalled => Some(Failure::UploadStalled),
            Stage::Broken => Some(Failure::UploadBroken),
            _ => None,
        }
    }
}

impl Upload {
    pub fn new(body: Incoming) -> Self {
        Self((!body.is_end_stream()).then(|| {
            let progress = Rc::new(Progress { stage: Cell::new(Stage::Unread), may_rest: Cell::new(false) });
            Box::new(Flow { body, progress, stall: None })
        }))
    }

    /// Absent if the request has no body.
    pub fn progress(&self) -> Option<Rc<Progress>> {
        self.0.as_ref().map(|flow| flow.progress.clone())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Failure>>> {
        let Some(flow) = &mut self.get_mut().0 else { return Poll::Ready(None) };
        let (stage, item) = match Pin::new(&mut flow.body).poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !flow.body.is_end_stream() => {
                (Stage::AwaitingUpstream(Instant::now()), Some(Ok(frame)))
            }
            Poll::Ready(Some(Ok(last))) => (Stage::Complete(Instant::now()), Some(Ok(last))),
            Poll::Ready(None) => (Stage::Complete(Instant::now()), None),
            Poll::Ready(Some(Err(_))) => (Stage::Broken, Some(Err(Failure::UploadBroken))),
            Poll::Pending => {
                ready!(flow.poll_stall(cx));
                (Stage::Stalled, Some(Err(Failure::UploadStalled)))
            }
        };
        flow.progress.stage.set(stage);
        Poll::Ready(item)
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|flow| flow.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or_else(|| SizeHint::with_exact(0), |flow| flow.body.size_hint())
    }
}

impl Flow {
    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let was_waiting = matches!(self.progress.stage.replace(Stage::AwaitingClient), Stage::AwaitingClient);
        if self.progress.may_rest.get() {
            return Poll::Pending;
        }
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_LIMIT)));
        if !was_waiting {
            stall.as_mut().reset(Instant::now() + STALL_LIMIT);
        }
        stall.as_mut().poll(cx)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        if self.progress.is_under_way() {
            let now = Instant::now();
            self.progress.stage.set(if self.body.is_end_stream() {
                Stage::Complete(now)
            } else {
                Stage::Abandoned(now)
            });
        }
    }
}
