//! The body that the client reads. A request is in flight for as long as this lives.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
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
}

pub struct ResponseBody {
    content: Content,
    record: Option<Record>,
    _places: Option<Box<Verdict>>,
    /// In HTTP/1.0 a body can end with the connection, so an orderly close would hide a break.
    reset_on_error: bool,
}

impl ResponseBody {
    pub(super) fn new(content: Content, record: Record, places: Option<Box<Verdict>>, version: Version) -> Self {
        Self { content, record: Some(record), _places: places, reset_on_error: version == Version::HTTP_10 }
    }

    pub(super) fn empty() -> Self {
        Self { content: Content::Own(Bytes::new()), record: None, _places: None, reset_on_error: false }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Content::Relayed(download) = &mut self.content {
            let error = match ready!(Pin::new(download).poll_frame(cx)) {
                Some(Err(error)) => error,
                frame => return Poll::Ready(frame),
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
            Content::Failing(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Own(document) => SizeHint::with_exact(document.len() as u64),
            Content::Relayed(download) => download.size_hint(),
            Content::Failing(_) => SizeHint::default(),
        }
    }
}
