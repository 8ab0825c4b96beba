//! One worker's way to one server.
//!
//! Only one round trip is in flight. The requests that arrive meanwhile go out together as the next, so load makes
//! batches larger rather than more. There is no timer: a lone request goes at once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use redis::{Pipeline, Value};
use tokio::sync::{Notify, oneshot};
use tokio::task::{AbortHandle, yield_now};

use super::calls::Failure;
use super::connection::{Connection, Fault};
use super::fleet::{Fleet, Node, Slot};
use super::redirect::Redirect;
use super::script::{Call, Clock, Layout, Reply};
use crate::algorithm::Millis;
use crate::store::{HoldId, Operation, Outcomes, Postings, wall_clock};

/// Caps on one round trip, which keep Redis's time for it near 10 ms whatever the backlog.
const MOST_POSTINGS: usize = 1_024;
const MOST_CALLS: usize = 64;
/// After this long, a busy worker takes no further turn for the sake of a larger batch.
const LONGEST_GATHERING: Duration = Duration::from_millis(1);
/// Past this many waiting requests, holds are given back through the backlog, which is bounded and paced.
const LONG_QUEUE: usize = 16_384;
/// A connection that has idled longer is not trusted: a firewall may have forgotten it.
const LONGEST_IDLE: Millis = 60_000;

pub(super) struct Request {
    pub operation: Operation,
    pub hold: HoldId,
    pub postings: Postings,
    pub slot: Slot,
    /// Whether an `ASK` sent it here.
    pub asking: bool,
}

pub(super) enum Answer {
    Done(Outcomes),
    Redirected(Redirect),
    Failed(Failure),
}

struct Waiting {
    request: Request,
    answer: oneshot::Sender<Answer>,
}

impl Waiting {
    fn answer(self, answer: Answer) {
        // Its client may have left.
        let _ = self.answer.send(answer);
    }

    /// Nobody needs a decision for a client that has left, but what it held or owes must still arrive.
    fn is_wanted(&self) -> bool {
        matches!(self.request.operation, Operation::Settle | Operation::Restore) || !self.answer.is_closed()
    }
}

#[derive(Default)]
struct Queue {
    /// Bounded by `max_requests` and [`LONG_QUEUE`], as decisions for clients that left are dropped before it grows.
    waiting: RefCell<VecDeque<Waiting>>,
    arrival: Notify,
}

impl Queue {
    fn len(&self) -> usize {
        self.waiting.borrow().len()
    }
}

pub(super) struct Link {
    pub node: Arc<Node>,
    queue: Rc<Queue>,
    sender: AbortHandle,
}

impl Link {
    pub fn new(fleet: Arc<Fleet>, node: Arc<Node>) -> Self {
        let queue = Rc::new(Queue::default());
        let sender = Sender {
            fleet,
            node: node.clone(),
            queue: queue.clone(),
            connection: None,
            last_use: (0, 0),
            knows_script: false,
            clock_lead: 0,
            under_load: false,
        };
        Self { node, queue, sender: tokio::task::spawn_local(sender.run()).abort_handle() }
    }

    /// Queues at once, so requests reach the server in the order of these calls.
    pub fn send(&self, request: Request) -> oneshot::Receiver<Answer> {
        let (answer, receiver) = oneshot::channel();
        let mut waiting = self.queue.waiting.borrow_mut();
        let only_releases = request.operation == Operation::Settle && request.postings.iter().all(|it| it.cost == 0);
        if only_releases && waiting.len() >= LONG_QUEUE {
            Waiting { request, answer }.answer(Answer::Failed(Failure::Unsent));
            return receiver;
        }
        if waiting.len() == waiting.capacity() {
            waiting.retain(Waiting::is_wanted);
            let kept = waiting.len();
            waiting.reserve(kept);
        }
        waiting.push_back(Waiting { request, answer });
        if waiting.len() == 1 {
            self.queue.arrival.notify_one();
        }
        receiver
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.sender.abort();
    }
}

/// The requests of one run of the script. On a Cluster they must all be for one slot.
type Batch = Vec<Waiting>;

struct Sender {
    fleet: Arc<Fleet>,
    node: Arc<Node>,
    queue: Rc<Queue>,
    connection: Option<Connection>,
    /// The node's count of outages, and the time, when the connection was last used.
    last_use: (u64, Millis),
    knows_script: bool,
    /// How far Redis's clock was last seen ahead of ours.
    clock_lead: i64,
    /// Whether the last round trip was for more than one request.
    under_load: bool,
}

impl Sender {
    async fn run(mut self) {
        loop {
            if self.queue.len() == 0 {
                self.queue.arrival.notified().await;
            } else if !self.node.is_up() {
                self.connection = None;
                for waiting in self.queue.waiting.take() {
                    waiting.answer(Answer::Failed(Failure::Unsent));
                }
            } else if let Err(fault) = self.round_trip().await {
                self.connection = None;
                self.fleet.calls_failed.fetch_add(1, Relaxed);
                self.fleet.mark_down(&self.node, fault);
            }
        }
    }

    /// Lets the worker read on for as long as each of its turns brings more requests. It never waits for one.
    async fn gather(&self) {
        let (began, mut gathered) = (Instant::now(), 0);
        while self.queue.len() > gathered && began.elapsed() < LONGEST_GATHERING {
            gathered = self.queue.len();
            yield_now().await;
        }
    }

    async fn round_trip(&mut self) -> Result<(), Fault> {
        if self.under_load {
            self.gather().await;
        }
        self.under_load = self.queue.len() > 1;
        let (outages, now) = (self.node.outages(), wall_clock());
        let (outages_before, used_at) = mem::replace(&mut self.last_use, (outages, now));
        let trusted = self.connection.take().filter(|_| outages == outages_before && now < used_at + LONGEST_IDLE);
        let mut connection = match trusted.and_then(|mut kept| kept.is_open().then_some(kept)) {
            Some(connection) => connection,
            None => {
                self.knows_script = false;
                Box::pin(self.fleet.connector.connect(&self.node.address, &self.fleet.url.login)).await?
            }
        };
        let batches = self.take_batches();
        // On a fault the batches are dropped, which tells their requests that the reply is lost.
        let (mut pipeline, layouts) = self.pipeline(&batches);
        let replies = if batches.is_empty() { Vec::new() } else { connection.send(&mut pipeline).await? };
        self.connection = Some(connection);
        self.knows_script |= !batches.is_empty();

        let (mut replies, mut again, mut result) = (replies.into_iter(), Vec::new(), Ok(()));
        for (batch, layout) in batches.into_iter().zip(layouts) {
            let reply = replies.nth(usize::from(batch[0].request.asking)).unwrap_or_default();
            result = result.and(self.hand_out(reply, layout, batch, &mut again));
        }
        let mut waiting = self.queue.waiting.borrow_mut();
        again.into_iter().rev().for_each(|request| waiting.push_front(request));
        result
    }

    fn take_batches(&self) -> Vec<Batch> {
        let mut queue = self.queue.waiting.borrow_mut();
        let (mut batches, mut postings): (Vec<Batch>, _) = (Vec::new(), 0);
        while postings < MOST_POSTINGS
            && batches.len() < MOST_CALLS
            && let Some(waiting) = queue.pop_front()
        {
            if !waiting.is_wanted() {
                continue;
            }
            postings += waiting.request.postings.len();
            let destination = |waiting: &Waiting| (waiting.request.slot, waiting.request.asking);
            match batches.iter_mut().find(|batch| destination(&batch[0]) == destination(&waiting)) {
                Some(batch) => batch.push(waiting),
                None => {
                    let mut batch =
                        Vec::with_capacity(if batches.is_empty() { MOST_POSTINGS.min(queue.len() + 1) } else { 1 });
                    batch.push(waiting);
                    batches.push(batch);
                }
            }
        }
        batches
    }

    fn pipeline(&self, batches: &[Batch]) -> (Pipeline, Vec<Layout>) {
        let clock = Clock::Redis { estimate: wall_clock().saturating_add_signed(self.clock_lead) };
        let (mut pipeline, mut layouts) = (Pipeline::with_capacity(batches.len()), Vec::with_capacity(batches.len()));
        for batch in batches {
            let mut call = Call::new(&self.fleet.prefix, clock, batch.len());
            for Waiting { request, .. } in batch {
                call.add(request.operation, request.hold, &request.postings);
            }
            if batch[0].request.asking {
                pipeline.cmd("ASKING");
            }
            let (command, layout) = call.command(!self.knows_script);
            pipeline.add_command(command);
            layouts.push(layout);
        }
        (pipeline, layouts)
    }

    /// Answers a batch's requests, or moves them to `again` if the script did not run and will next time.
    fn hand_out(&mut self, reply: Value, layout: Layout, batch: Batch, again: &mut Vec<Waiting>) -> Result<(), Fault> {
        const GARBLED: Fault = Fault::Unexpected("a reply that is not the script's");
        if let Some(redirect) = Redirect::parse(&reply, &self.node.address) {
            batch.into_iter().for_each(|waiting| waiting.answer(Answer::Redirected(redirect.clone())));
            return Ok(());
        }
        match reply {
            Value::BulkString(bytes) => {
                let mut reply = Reply::parse(&bytes, layout).ok_or(GARBLED)?;
                self.clock_lead = reply.now as i64 - wall_clock() as i64;
                if !reply.has_run {
                    again.extend(batch);
                    return Ok(());
                }
                self.fleet.calls_ok.fetch_add(1, Relaxed);
                for waiting in batch {
                    let outcomes =
                        reply.outcomes(waiting.request.operation, &waiting.request.postings).ok_or(GARBLED)?;
                    waiting.answer(Answer::Done(outcomes));
                }
                Ok(())
            }
            Value::ServerError(error) if error.code() == "NOSCRIPT" => {
                self.knows_script = false;
                again.extend(batch);
                Ok(())
            }
            Value::ServerError(error) => {
                batch.into_iter().for_each(|waiting| waiting.answer(Answer::Failed(Failure::Unsent)));
                Err(Fault::Redis(error.into()))
            }
            _ => Err(GARBLED),
        }
    }
}
