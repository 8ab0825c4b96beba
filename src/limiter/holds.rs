//! Keeps holds alive while their requests are, and gives them back however those end.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::store::{HoldId, LEASE, Outcomes, Posting, Postings, Session};

/// Two renewals may fail before a lease ends.
const RENEWAL: Duration = Duration::from_millis(LEASE / 3);
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);

/// All that one thread's requests hold.
pub(super) struct Holds {
    session: Rc<Session>,
    /// Each posting's cost is what is charged if its request ends now.
    open: RefCell<HashMap<HoldId, Postings>>,
    /// Has a receiver for each settlement that no request waits for.
    settling: watch::Sender<()>,
}

impl Holds {
    pub fn new(session: Rc<Session>) -> Rc<Self> {
        let holds = Rc::new(Self { session, open: RefCell::default(), settling: watch::Sender::new(()) });
        spawn_local(Self::renew(Rc::downgrade(&holds)));
        holds
    }

    async fn renew(holds: Weak<Self>) {
        loop {
            tokio::time::sleep(RENEWAL).await;
            let Some(holds) = holds.upgrade() else { return };
            let ids: Vec<HoldId> = holds.open.borrow().keys().copied().collect();
            // Each is looked up as its renewal is queued, so none is renewed after it was given back.
            join_all(ids.into_iter().map(async |id| {
                let postings = holds.open.borrow().get(&id).cloned().unwrap_or_default();
                holds.session.renew(id, &postings).await;
            }))
            .await;
        }
    }

    pub async fn drain(&self) {
        let _ = tokio::time::timeout(DRAIN_PATIENCE, self.settling.closed()).await;
    }

    /// Settles in a task of its own, which a client that leaves can't cut short.
    fn settle(&self, id: HoldId, postings: Postings) -> tokio::task::JoinHandle<Outcomes> {
        let (session, settling) = (self.session.clone(), self.settling.subscribe());
        spawn_local(async move {
            let outcomes = session.settle(id, &postings).await;
            drop(settling);
            outcomes
        })
    }
}

/// One request's holds. Dropping it settles them.
pub(super) struct Holding {
    holds: Rc<Holds>,
    id: HoldId,
    /// What is asked for, until the verdict tells what was granted.
    undecided: Option<Postings>,
}

impl Holding {
    /// Comes before the decision, which the request may not live to see.
    pub fn prepare(holds: &Rc<Holds>, postings: &[Posting]) -> Option<Self> {
        let wanted: Postings = postings.iter().filter(|posting| posting.held > 0).cloned().collect();
        (!wanted.is_empty()).then(|| Self { holds: holds.clone(), id: HoldId::random(), undecided: Some(wanted) })
    }

    pub fn id(&self) -> HoldId {
        self.id
    }

    /// Records what the request holds from here on.
    pub fn set(&mut self, postings: Postings) {
        self.undecided = None;
        let mut open = self.holds.open.borrow_mut();
        if postings.is_empty() {
            open.remove(&self.id);
        } else {
            open.insert(self.id, postings);
        }
    }

    /// `postings` must no longer be among those that were `set`.
    pub async fn settle(&self, postings: Postings) -> Outcomes {
        self.holds.settle(self.id, postings).await.unwrap_or_default()
    }

    /// Settles all that is left, and waits for it.
    pub async fn end(self) {
        let open = self.holds.open.borrow_mut().remove(&self.id);
        if let Some(postings) = open {
            self.settle(postings).await;
        }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        let open = self.holds.open.borrow_mut().remove(&self.id);
        let postings = open.or_else(|| self.undecided.take());
        if let Some(postings) = postings
            // A task would run after the response is written, when its client may be back already.
            && self.holds.session.settle_at_once(self.id, &postings).is_none()
            // A runtime that is shutting down drops its tasks and can start no more. The leases then lapse.
            && tokio::runtime::Handle::try_current().is_ok()
        {
            self.holds.settle(self.id, postings);
        }
    }
}
