//! Lets a request run to its end, though hyper drops it as soon as its client leaves.
//!
//! So no step has to clean up after being cut short, and the only thing that a leaving client changes is that
//! nothing waits on its behalf. Every wait but those for the stores must therefore heed the [`Presence`], unless it
//! keeps a place that the upstream is still using.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::watch;
use tokio::task::spawn_local;

/// Whether a request's client is still there.
#[derive(Clone, Default)]
pub struct Presence(Rc<PresenceState>);

#[derive(Default)]
struct PresenceState {
    has_left: Cell<bool>,
    grace: RefCell<Option<LocalBoxFuture<'static, ()>>>,
}

impl Presence {
    pub fn has_left(&self) -> bool {
        self.0.has_left.get()
    }

    /// Once the client has left, work goes on until `grace` is done. That is not polled before.
    pub fn outlast_client_by(&self, grace: impl Future<Output = ()> + 'static) {
        self.0.grace.replace(Some(Box::pin(grace)));
    }

    /// Gives `work` up once the client has left. It needs no waker, since the request is polled at that moment.
    pub fn unless_left<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| {
            if self.has_left() && self.is_grace_over(cx) { Poll::Ready(None) } else { work.as_mut().poll(cx).map(Some) }
        })
    }

    /// The same, with no grace.
    pub fn while_there<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |cx| if self.has_left() { Poll::Ready(None) } else { work.as_mut().poll(cx).map(Some) })
    }

    fn is_grace_over(&self, cx: &mut Context<'_>) -> bool {
        let mut grace = self.0.grace.borrow_mut();
        grace.take_if(|grace| grace.poll_unpin(cx).is_ready());
        grace.is_none()
    }
}

/// One thread's requests that have outlived their clients. Each has a receiver.
#[derive(Clone, Default)]
pub struct Stragglers(Rc<watch::Sender<()>>);

impl Stragglers {
    /// Makes a future that runs to its end.
    pub fn see_through<T, F: Future<Output = T> + 'static>(&self, life: impl FnOnce(Presence) -> F) -> ToTheEnd<T> {
        let presence = Presence::default();
        ToTheEnd { life: Some(Box::pin(life(presence.clone()))), presence, stragglers: self.clone() }
    }

    pub async fn have_ended(&self) {
        self.0.closed().await;
    }
}

/// A request's whole life. Dropping it means that the client has left.
pub struct ToTheEnd<T: 'static> {
    life: Option<LocalBoxFuture<'static, T>>,
    presence: Presence,
    stragglers: Stragglers,
}

impl<T> Future for ToTheEnd<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let output = self.life.as_mut().map_or(Poll::Pending, |life| life.poll_unpin(cx));
        if output.is_ready() {
            self.life = None;
        }
        output
    }
}

impl<T> Drop for ToTheEnd<T> {
    fn drop(&mut self) {
        let Some(mut life) = self.life.take() else { return };
        // A runtime that has shut down can run nothing more. What the request holds then lapses.
        if std::thread::panicking() || tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        self.presence.0.has_left.set(true);
        // A task would run only after this turn, by when the client may be back and find its permit taken.
        if life.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending() {
            let straggling = self.stragglers.0.subscribe();
            spawn_local(life.map(|_| drop(straggling)));
        }
    }
}
