//! A response's body on its way from the upstream, with the connection that it arrives on.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::http1::Http1Body;
use super::http2::Http2Connection;
use super::{Error, Transport};

pub struct Download {
    via: Via,
    ahead: Option<Box<ReadAhead>>,
}

/// What has been read, and not yet been passed on.
#[derive(Default)]
struct ReadAhead {
    data: Bytes,
    trailers: Option<Frame<Bytes>>,
    has_ended: bool,
}

enum Via {
    Http1(Http1Body),
    Http2 { body: Incoming, _stream: Rc<Http2Connection> },
}

impl Download {
    pub(super) fn over_http1(body: Http1Body) -> Self {
        Self { via: Via::Http1(body), ahead: None }
    }

    pub(super) fn over_http2(body: Incoming, connection: Rc<Http2Connection>) -> Self {
        Self { via: Via::Http2 { body, _stream: connection }, ahead: None }
    }

    /// Reads on until it has enough, or the whole body. That is still passed on afterwards.
    pub async fn read_ahead(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> Result<(), Error> {
        while self.ahead.as_ref().is_none_or(|ahead| !ahead.has_ended && !is_enough(&ahead.data)) {
            let frame = poll_fn(|cx| self.poll_upstream(cx)).await.transpose()?;
            let ahead = self.ahead.get_or_insert_default();
            match frame.map(Frame::into_data).transpose() {
                Ok(Some(data)) if ahead.data.is_empty() => ahead.data = data,
                Ok(Some(data)) => {
                    let mut all = BytesMut::from(mem::take(&mut ahead.data));
                    all.extend_from_slice(&data);
                    ahead.data = all.freeze();
                }
                Ok(None) => ahead.has_ended = true,
                Err(trailers) => (ahead.trailers, ahead.has_ended) = (Some(trailers), true),
            }
        }
        Ok(())
    }

    pub fn read_so_far(&self) -> Bytes {
        self.ahead.as_ref().map(|ahead| ahead.data.clone()).unwrap_or_default()
    }

    fn poll_upstream(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        match &mut self.via {
            Via::Http1(body) => Pin::new(body).poll_frame(cx),
            Via::Http2 { body, .. } => Pin::new(body).poll_frame(cx).map_err(Into::into),
        }
    }

    /// After a 101: the connection, what has been read from it, and a guard to keep for as long as it is open.
    pub fn into_upgraded(self) -> Option<(Transport, Bytes, impl Sized + 'static)> {
        if let Via::Http1(body) = self.via { body.into_upgraded() } else { None }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let download = self.get_mut();
        match download.ahead.as_deref_mut() {
            Some(ahead) if !ahead.data.is_empty() => Poll::Ready(Some(Ok(Frame::data(mem::take(&mut ahead.data))))),
            Some(ahead) if ahead.has_ended => Poll::Ready(ahead.trailers.take().map(Ok)),
            _ => download.poll_upstream(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match (self.ahead.as_deref(), &self.via) {
            (Some(ahead), _) if !ahead.data.is_empty() || ahead.trailers.is_some() => false,
            (Some(ahead), _) if ahead.has_ended => true,
            (_, Via::Http1(body)) => body.is_end_stream(),
            (_, Via::Http2 { body, .. }) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match &self.via {
            Via::Http1(body) => body.size_hint(),
            Via::Http2 { body, .. } => body.size_hint(),
        };
        match (self.ahead.as_deref(), rest.exact()) {
            // Only a chunked body can carry trailers.
            (Some(ahead), Some(_)) if ahead.trailers.is_some() => SizeHint::default(),
            (Some(ahead), Some(rest)) => SizeHint::with_exact(rest.saturating_add(ahead.data.len() as u64)),
            _ => rest,
        }
    }
}
