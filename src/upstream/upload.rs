//! A request's body on its way to the upstream, and how far it has come.

use std::cell::{Cell, RefCell};
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use super::UpstreamError;

/// How long a body may make no progress, in either direction.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a streamed body is kept, so that it can be sent again.
const LARGEST_RECORDING: usize = 64 << 10;

/// Empty once a `Rewind` has moved the source to a new upload.
type SharedSource = Rc<RefCell<Option<Source>>>;

/// Most requests have no body, and then this is a null pointer.
#[derive(Default)]
pub struct Upload(Option<SharedSource>);

/// Gives `data`, then whatever the client still sends, then `trailers`.
struct Source {
    data: Bytes,
    client: Option<Incoming>,
    trailers: Option<HeaderMap>,
    progress: Rc<Progress>,
    /// Made when the client first keeps us waiting.
    stall: Option<Pin<Box<Sleep>>>,
    recording: Option<Box<Recording>>,
}

/// The source as it was when the recording began, and what the client has sent since.
struct Recording {
    data: Bytes,
    streamed: Vec<u8>,
    trailers: Option<HeaderMap>,
}

impl Upload {
    pub fn new(body: Incoming) -> Self {
        if body.is_end_stream() { Self(None) } else { Self::of(Bytes::new(), Some(body), None) }
    }

    /// A body that is in memory already. Nothing keeps `data` once it is sent and the response has begun.
    pub fn buffered(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        if data.is_empty() && trailers.is_none() { Self(None) } else { Self::of(data, None, trailers) }
    }

    fn of(data: Bytes, client: Option<Incoming>, trailers: Option<HeaderMap>) -> Self {
        let source = Source { data, client, trailers, progress: Rc::default(), stall: None, recording: None };
        Self(Some(Rc::new(RefCell::new(Some(source)))))
    }

    /// Absent if the request has no body.
    pub fn progress(&self) -> Option<Rc<Progress>> {
        Some(self.0.as_ref()?.borrow().as_ref()?.progress.clone())
    }

    /// Records what is read from now on, for as long as the `Rewind` lives.
    pub(super) fn record(&self) -> Rewind {
        if let Some(shared) = &self.0
            && let Some(source) = &mut *shared.borrow_mut()
        {
            let (data, trailers) = (source.data.clone(), source.trailers.clone());
            source.recording = Some(Box::new(Recording { data, streamed: Vec::new(), trailers }));
        }
        Rewind(self.0.clone())
    }
}

/// Takes a body back from a connection, which may have read some of it.
pub(super) struct Rewind(Option<SharedSource>);

impl Rewind {
    /// The body from its start, unless it failed or more was read than is kept.
    pub fn into_upload(self) -> Option<Upload> {
        let Some(shared) = &self.0 else { return Some(Upload(None)) };
        let mut source = shared.take().filter(|source| source.progress.failure().is_none())?;
        let Recording { data, streamed, trailers } = *source.recording.take()?;
        source.data = if streamed.is_empty() { data } else { [&data[..], &streamed].concat().into() };
        source.trailers = trailers;
        Some(Upload(Some(Rc::new(RefCell::new(Some(source))))))
    }
}

impl Drop for Rewind {
    fn drop(&mut self) {
        if let Some(shared) = &self.0
            && let Some(source) = &mut *shared.borrow_mut()
        {
            source.recording = None;
        }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = UpstreamError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, UpstreamError>>> {
        let Some(shared) = &self.0 else { return Poll::Ready(None) };
        let Some(source) = &mut *shared.borrow_mut() else { return Poll::Ready(Some(Err(UpstreamError::Closed))) };
        let frame = ready!(source.poll_next(cx));
        source.progress.stage.set(match &frame {
            Ok(Some(_)) if !source.is_exhausted() => Stage::AwaitingUpstream(Instant::now()),
            Ok(_) => Stage::Complete(Instant::now()),
            Err(UpstreamError::UploadStalled) => Stage::Stalled,
            Err(_) => Stage::Broken,
        });
        Poll::Ready(frame.transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|shared| shared.borrow().as_ref().is_some_and(Source::is_exhausted))
    }

    fn size_hint(&self) -> SizeHint {
        let Some(shared) = &self.0 else { return SizeHint::with_exact(0) };
        shared.borrow().as_ref().and_then(Source::length).map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl Source {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, UpstreamError>> {
        if !self.data.is_empty() {
            return Poll::Ready(Ok(Some(Frame::data(mem::take(&mut self.data)))));
        }
        let Some(client) = &mut self.client else { return Poll::Ready(Ok(self.trailers.take().map(Frame::trailers))) };
        let Poll::Ready(frame) = Pin::new(client).poll_frame(cx) else {
            return self.poll_stall(cx).map(|()| Err(UpstreamError::UploadStalled));
        };
        let frame = frame.transpose().map_err(|_| UpstreamError::UploadBroken)?;
        if frame.as_ref().is_none_or(Frame::is_trailers) {
            self.client = None;
        }
        if let Some(frame) = &frame {
            self.recording = self.recording.take().and_then(|recording| recording.with(frame));
        }
        Poll::Ready(Ok(frame))
    }

    fn poll_stall(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let was_waiting = matches!(self.progress.stage.replace(Stage::AwaitingClient), Stage::AwaitingClient);
        if self.progress.may_rest.get() {
            return Poll::Pending;
        }
        let stall = self.stall.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT)));
        if !was_waiting {
            stall.as_mut().reset(Instant::now() + STALL_TIMEOUT);
        }
        stall.as_mut().poll(cx)
    }

    fn client_is_done(&self) -> bool {
        self.client.as_ref().is_none_or(Body::is_end_stream)
    }

    fn is_exhausted(&self) -> bool {
        self.data.is_empty() && self.client_is_done() && self.trailers.is_none()
    }

    /// Unknown with trailers, since HTTP/1.1 carries them only in a chunked body.
    fn length(&self) -> Option<u64> {
        let to_come = self.client.as_ref().map_or(Some(0), |client| client.size_hint().exact())?;
        self.trailers.is_none().then(|| to_come.saturating_add(self.data.len() as u64))
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.progress.is_under_way() {
            let now = Instant::now();
            self.progress.stage.set(if self.client_is_done() { Stage::Complete(now) } else { Stage::Abandoned(now) });
        }
    }
}

impl Recording {
    /// Gives up past the limit.
    fn with(mut self: Box<Self>, frame: &Frame<Bytes>) -> Option<Box<Self>> {
        match frame.data_ref() {
            Some(data) if self.data.len() + self.streamed.len() + data.len() > LARGEST_RECORDING => return None,
            Some(data) => self.streamed.extend_from_slice(data),
            None => self.trailers = frame.trailers_ref().cloned(),
        }
        Some(self)
    }
}

/// It outlives the upload, which a connection consumes.
#[derive(Default)]
pub struct Progress {
    pub(super) stage: Cell<Stage>,
    pub(super) may_rest: Cell<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Stage {
    /// Nobody has asked for the body yet.
    #[default]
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

    /// Whether the upstream has taken nothing since then, though there is more for it.
    pub(super) fn is_held_up_since(&self, time: Instant) -> bool {
        matches!(self.stage.get(), Stage::AwaitingUpstream(since) | Stage::Complete(since) if since <= time)
    }

    fn is_under_way(&self) -> bool {
        matches!(self.stage.get(), Stage::Unread | Stage::AwaitingClient | Stage::AwaitingUpstream(_))
    }

    pub(super) fn failure(&self) -> Option<UpstreamError> {
        match self.stage.get() {
            Stage::Stalled => Some(UpstreamError::UploadStalled),
            Stage::Broken => Some(UpstreamError::UploadBroken),
            _ => None,
        }
    }
}
