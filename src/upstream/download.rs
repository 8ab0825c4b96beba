//! A response's body on its way from the upstream, with the connection that it arrives on.

use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::Transport;
use super::http1::Link;
use super::http2::Channel;

/// Dropping it returns the connection to the pool, or closes it if the body was cut short.
pub struct Download {
    body: Incoming,
    carrier: Carrier,
}

enum Carrier {
    /// Reading the body is what drives this connection.
    Link(Box<Link>),
    Channel {
        _stream: Rc<Channel>,
    },
    Detached,
}

impl Download {
    pub(super) fn over_link(body: Incoming, link: Box<Link>) -> Self {
        Self { body, carrier: Carrier::Link(link) }
    }

    pub(super) fn over_channel(body: Incoming, channel: Rc<Channel>) -> Self {
        Self { body, carrier: Carrier::Channel { _stream: channel } }
    }

    pub(super) fn detached(body: Incoming) -> Self {
        Self { body, carrier: Carrier::Detached }
    }

    /// After a 101: the connection, what has been read from it, and a guard to keep for as long as it is open.
    pub fn into_upgraded(mut self) -> Option<(Transport, Bytes, impl Sized + 'static)> {
        match mem::replace(&mut self.carrier, Carrier::Detached) {
            Carrier::Link(link) => link.into_upgraded(),
            Carrier::Channel { .. } | Carrier::Detached => None,
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, carrier } = self.get_mut();
        match carrier {
            Carrier::Link(link) => link.poll_for(cx, |cx| Pin::new(&mut *body).poll_frame(cx)),
            Carrier::Channel { .. } | Carrier::Detached => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Carrier::Link(link) = mem::replace(&mut self.carrier, Carrier::Detached) {
            link.release();
        }
    }
}
