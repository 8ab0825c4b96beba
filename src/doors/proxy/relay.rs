//! Hands a response to hyper, part by part.
//!
//! A request's whole life is one future, but hyper wants a head first and then asks a body for frames. So the life
//! leaves each part in its outlet and pauses, and asking for the next part resumes it. Its own result is the last
//! part, which therefore reaches the client only once the request is settled and recorded.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use hyper::body::{Body, Frame, SizeHint};

use crate::doors::connection::{Busy, ClientConnection, Tunnel};
use crate::pipeline::{Presence, ToTheEnd};
use crate::upstream;

pub(super) enum ResponsePart {
    Whole(Response<Bytes>),
    /// Frames follow.
    Head(Response<SizeHint>),
    /// The request lasts as long as the tunnel.
    Upgrade(Response<Box<Tunnel>>),
    Frame(Frame<Bytes>),
    /// The upstream broke off.
    Broken(upstream::Error),
    Nothing,
}

#[derive(Default)]
pub(super) struct Outlet(Cell<Option<ResponsePart>>);

impl Outlet {
    /// Returns when hyper wants more, or at once if the client has left, since nothing would then resume the request.
    pub fn send(&self, part: ResponsePart, presence: &Presence) -> impl Future<Output = ()> {
        self.0.set(Some(part));
        let mut has_paused = false;
        poll_fn(move |_| {
            if mem::replace(&mut has_paused, true) || presence.has_left() { Poll::Ready(()) } else { Poll::Pending }
        })
    }
}

/// The body that the client reads. Its connection is busy for as long as this lives.
#[derive(Default)]
pub struct ResponseBody {
    life: Option<(ToTheEnd<ResponsePart>, Rc<Outlet>)>,
    whole: Bytes,
    length: SizeHint,
    /// It waits one turn, so that what came before it is written first.
    error: Option<upstream::Error>,
    _busy: Option<Busy>,
}

impl ResponseBody {
    /// Runs a request's life up to the head of its response.
    pub(super) async fn after_head(
        life: ToTheEnd<ResponsePart>,
        outlet: Rc<Outlet>,
        client: Rc<ClientConnection>,
    ) -> Response<Self> {
        let mut body = Self { life: Some((life, outlet)), _busy: Some(Busy::new(&client)), ..Self::default() };
        match poll_fn(|cx| body.poll_part(cx)).await {
            ResponsePart::Whole(response) => {
                response.map(|whole| Self { length: SizeHint::with_exact(whole.len() as u64), whole, ..body })
            }
            ResponsePart::Head(response) => response.map(|length| Self { length, ..body }),
            ResponsePart::Upgrade(response) => response.map(|tunnel| {
                client.switch_to(tunnel.holding(body));
                Self { length: SizeHint::with_exact(0), ..Self::default() }
            }),
            ResponsePart::Frame(_) | ResponsePart::Broken(_) | ResponsePart::Nothing => {
                unreachable!("a response begins with its head")
            }
        }
    }

    fn poll_part(&mut self, cx: &mut Context<'_>) -> Poll<ResponsePart> {
        let Some((life, outlet)) = &mut self.life else { return Poll::Ready(ResponsePart::Nothing) };
        match life.poll_unpin(cx) {
            Poll::Pending => outlet.0.take().map_or(Poll::Pending, Poll::Ready),
            Poll::Ready(last) => {
                self.life = None;
                Poll::Ready(last)
            }
        }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = upstream::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if !self.whole.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.whole)))));
        }
        match ready!(self.poll_part(cx)) {
            ResponsePart::Frame(frame) => Poll::Ready(Some(Ok(frame))),
            ResponsePart::Broken(error) => {
                self.error = Some(error);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            _ => Poll::Ready(self.error.take().map(Err)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.life.is_none() && self.whole.is_empty() && self.error.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length
    }
}
