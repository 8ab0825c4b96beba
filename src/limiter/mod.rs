//! Turns a request's charges into a verdict, and sees to what is owed once the response is known.

mod holds;
mod offline;
mod verdict;

use std::rc::Rc;

use self::holds::{Holding, Holds};
pub use self::offline::Offline;
pub use self::verdict::{Ending, Ruling, Verdict};
use crate::store::{Charge, Charges, HoldId, Outcome, Outcomes, Posting, Postings, Session, Store, Unavailable};

/// One thread's limiter. Make it inside that thread's runtime.
#[derive(Clone)]
pub struct Limiter {
    session: Rc<Session>,
    holds: Rc<Holds>,
}

impl Limiter {
    pub fn new(store: &Store) -> Self {
        let session = Rc::new(Session::new(store));
        Self { holds: Holds::new(session.clone()), session }
    }

    /// All or nothing. If the future is dropped, whatever it came to hold is given back.
    pub async fn decide(&self, charges: Charges) -> Verdict {
        if charges.is_empty() {
            return Verdict::new(charges, Outcomes::new());
        }
        let postings: Postings = charges.iter().map(Posting::from).collect();
        let holding = Holding::prepare(&self.holds, &postings);
        let outcomes = self.session.decide(holding.as_ref().map_or(HoldId::default(), Holding::id), &postings).await;
        let mut verdict = Verdict::new(charges, outcomes);
        if let Some(holding) = holding {
            verdict.keep(holding);
        }
        verdict
    }

    /// Where a client stands, without charging it.
    pub async fn usage(&self, charge: Charge) -> Result<Outcome, Unavailable> {
        self.session.peek(&Posting::from(&charge)).await
    }

    /// Forgets a client's usage and ban. Takes a charge for each tier.
    pub async fn clear(&self, charges: Charges) -> Result<(), Unavailable> {
        for charge in &charges {
            self.session.clear(&Posting::from(charge)).await?;
        }
        Ok(())
    }

    /// Waits a little for the holds of requests that have just ended to be given back.
    pub async fn drain(&self) {
        self.holds.drain().await;
    }
}
