//! One worker's calls to the script: finds each request its server, and follows a Cluster's redirects.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::fleet::{Fleet, Node};
use super::link::{Answer, Link, Request};
use super::redirect::Redirect;
use crate::store::{HoldId, Operation, Outcomes, Posting};

/// How long a request follows a moving slot, in timeouts. Redis is answering all the while, and to give up is to count
/// inexactly.
const REDIRECT_PATIENCE: u32 = 8;
const REDIRECT_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Nothing was changed in Redis.
    Unsent,
    /// Redis may have run it, so it is never sent again.
    Lost,
}

pub struct Calls {
    fleet: Arc<Fleet>,
    links: RefCell<Vec<Rc<Link>>>,
}

impl Calls {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, links: RefCell::default() }
    }

    /// The postings must share a slot.
    pub async fn call(&self, operation: Operation, hold: HoldId, postings: &[Posting]) -> Result<Outcomes, Failure> {
        let Some(first) = postings.first() else { return Ok(Outcomes::new()) };
        let slot = self.fleet.slot(first.client);
        let (mut node, mut asking, mut deadline) = (self.fleet.master(slot), false, None);
        loop {
            let link = self.link(node.filter(|node| node.is_up()).ok_or(Failure::Unsent)?);
            let answer = link.send(Request { operation, hold, postings: postings.into(), slot, asking });
            let redirect = match answer.await.map_err(|_| Failure::Lost)? {
                Answer::Done(outcomes) => return Ok(outcomes),
                Answer::Failed(failure) => return Err(failure),
                Answer::Redirected(redirect) => redirect,
            };
            match deadline {
                None => deadline = Some(Instant::now() + self.fleet.connector.timeout * REDIRECT_PATIENCE),
                Some(deadline) if Instant::now() > deadline => {
                    self.fleet.report_stuck(slot);
                    return Err(Failure::Unsent);
                }
                Some(_) => Box::pin(sleep(REDIRECT_PAUSE)).await,
            }
            (node, asking) = match redirect {
                Redirect::Moved(address) => {
                    self.fleet.trouble.notify_one();
                    (Some(self.fleet.node(address)), false)
                }
                Redirect::Ask(address) => (Some(self.fleet.node(address)), true),
                Redirect::TryAgain => (self.fleet.master(slot), false),
            };
        }
    }

    fn link(&self, node: Arc<Node>) -> Rc<Link> {
        let mut links = self.links.borrow_mut();
        if let Some(link) = links.iter().find(|link| Arc::ptr_eq(&link.node, &node)) {
            return link.clone();
        }
        // A new server often replaces an old one, whose link goes as soon as no request waits on it.
        let routes = self.fleet.routes.load();
        links.retain(|link| {
            Rc::strong_count(link) > 1 || routes.iter().any(|route| Arc::ptr_eq(&route.node, &link.node))
        });
        let link = Rc::new(Link::new(self.fleet.clone(), node));
        links.push(link.clone());
        link
    }
}
