//! The body that the client reads. A request is in flight for as long as this lives.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use http::Version;
use hyper::body::{Body, Frame, SizeHint};

use super::record::Record;
use crate::limiter::Verdict;
use crate::upstream::Download;

pub(super) enum Content {
    Own(Bytes),
    Relayed(Download),
    /// The upstream broke off. The error waits one turn, so that what came before it is written first.
    Failing(hyper::Error),
    /// The upstream is done. Its last frame waits until the request's places are free.
    Ending(LocalBoxFuture<'static, Option<Frame<Bytes>>>),
}

pub struct ResponseBody {
    content: Content,
    record: Option<Record>,
    places: Option<Box<Verdict>>,
    /// In HTTP/1.0 a body can end with the connection, so an orderly close would hide a break.
    reset_on_error: bool,
}

impl ResponseBody {
    pub(super) fn new(content: Content, record: Record, places: Option<Box<Verdict>>, version: Version) -> Self {
        Self { content, record: Some(record), places, reset_on_error: version == Version::HTTP_10 }
    }

    pub(super) fn empty() -> Self {
        Self { content: Content::Own(Bytes::new()), record: None, places: None, reset_on_error: false }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Content::Ending(last) = &mut self.content {
            let frame = ready!(last.poll_unpin(cx));
            self.content = Content::Own(Bytes::new());
            return Poll::Ready(frame.map(Ok));
        }
        if let Content::Relayed(download) = &mut self.content {
            let error = match ready!(Pin::new(&mut *download).poll_frame(cx)).transpose() {
                Err(error) => error,
                Ok(frame) => {
                    let is_last = download.is_end_stream() || frame.as_ref().is_none_or(Frame::is_trailers);
                    let places = self.places.take_if(|_| is_last);
                    let Some(release) = places.and_then(|mut places| places.release_places()) else {
                        return Poll::Ready(frame.map(Ok));
                    };
                    self.content = Content::Ending(release.map(|()| frame).boxed_local());
                    return self.poll_frame(cx);
                }
            };
            if let Some(record) = self.record.as_ref().filter(|_| self.reset_on_error) {
                record.client.socket.reset_on_close();
            }
            self.content = Content::Failing(error);
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(match mem::replace(&mut self.content, Content::Own(Bytes::new())) {
            Content::Own(document) if !document.is_empty() => Some(Ok(Frame::data(document))),
            Content::Failing(error) => Some(Err(error)),
            _ => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Own(document) => document.is_empty(),
            Content::Relayed(download) => download.is_end_stream(),
            Content::Failing(_) | Content::Ending(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(document) => SizeHint::with_exact(document.len() as u64),
            Content::Relayed(download) => download.size_hint(),
            Content::Failing(_) | Content::Ending(_) => SizeHint::default(),
        }
    }
}
