//! A model call whose tokens are counted, from when it is forwarded until its usage is known.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::time::{Instant, timeout};

use super::request_body::RequestBody;
use crate::body;
use crate::models::{AnswerEnd, AnswerReader, Expected, HabitKey};
use crate::pipeline::{Passage, Serving, Stop, Worker};
use crate::policy::pricing::{DEFAULT_ASSUMED_OUTPUT, Estimate, TokenKind, Usage};

/// How long a call goes on after its client has left, in case its usage follows.
const READ_ON: Duration = Duration::from_secs(2);
/// The same, if only the provider knows how long the input is.
const READ_TO_THE_END: Duration = Duration::from_secs(30 * 60);

/// A call that waits for its answer.
pub(super) struct ModelCall {
    expected: Expected,
    timing: Timing,
    is_stream: bool,
}

/// Tells what a call has written unseen by the time that it took, and learns that from those that finish.
struct Timing {
    worker: Rc<Worker>,
    habit_key: Option<HabitKey>,
    estimate: Estimate,
    sent: Instant,
    /// When the model was seen to write no more.
    stopped: Option<Instant>,
}

impl ModelCall {
    /// From here on, the call costs at least its input, and outlasts a client that leaves.
    pub fn begin(serving: &Serving, passage: &mut Passage, body: &mut RequestBody) -> Option<Box<Self>> {
        let (request, order) = (passage.model_request.take()?, passage.facts.body.as_ref()?.order.clone()?);
        let (worker, patience) =
            (serving.worker.clone(), if request.has_input_elsewhere() { READ_TO_THE_END } else { READ_ON });
        serving.presence.outlast_client_by(async move {
            let mut closing_time = worker.gateway.closing_time.subscribe();
            _ = Box::pin(timeout(patience, closing_time.wait_for(Option::is_some))).await;
        });

        let (habit_key, estimate, sent) = (request.habit_key, order.estimate, Instant::now());
        let habit = habit_key.map(|key| serving.worker.gateway.habits.of(key, sent)).unwrap_or_default();
        let hides_usage = request.asking_for_usage.is_some();
        request.asking_for_usage.into_iter().for_each(|content| body.rewrite(content));
        let input = habit.input(estimate);
        passage.ending.usage = Some(input.into());
        passage.forwarded.get_or_insert_default().model = Some(order.model.clone().unwrap_or_default());
        let assumed_output = assumed_output(passage, estimate);
        Some(Box::new(Self {
            expected: Expected { kind: request.kind, order, candidate: 0, input, assumed_output, hides_usage },
            timing: Timing { worker: serving.worker.clone(), habit_key, estimate, sent, stopped: None },
            is_stream: request.is_stream,
        }))
    }

    /// Changes the request's headers so that its answer can be metered.
    pub fn edit(&self, headers: &mut HeaderMap) {
        if self.is_stream {
            // Decompressing takes more memory than all else that an open stream needs.
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        } else {
            body::accept_readable_encodings(headers);
        }
    }

    /// No answer will come.
    pub fn give_up(&self, stop: &Stop, passage: &mut Passage) {
        if let (Stop::ClientLeft, Some(usage)) = (stop, &mut passage.ending.usage) {
            self.timing.add_unseen_output(usage);
        }
    }

    /// The answer is that of the candidate which the passage's usage names.
    pub fn answered(self, status: StatusCode, headers: &mut HeaderMap, passage: &mut Passage) -> ModelAnswer {
        let candidate = passage.ending.usage.as_ref().map_or(0, |usage| usage.candidate);
        let reader = AnswerReader::new(Expected { candidate, ..self.expected }, status, headers);
        let answer = ModelAnswer { reader, timing: self.timing };
        passage.ending.usage = Some(answer.reader.so_far());
        answer
    }
}

/// For the records of an answer without usage, so that they agree with a budget, or else with the first token rule.
fn assumed_output(passage: &Passage, estimate: Estimate) -> u64 {
    let priced = passage.verdict.entries().filter_map(|(charge, _)| Some((charge.unit(), charge.token_pricing()?)));
    let output = priced.min_by_key(|(unit, _)| unit.is_plain()).map(|(_, pricing)| pricing.estimate.all_output());
    output.map_or(DEFAULT_ASSUMED_OUTPUT, |output| output / estimate.choices.unwrap_or(1))
}

/// A call whose answer is being read.
pub(super) struct ModelAnswer {
    pub reader: AnswerReader,
    timing: Timing,
}

impl ModelAnswer {
    /// Reads the next piece of the answer, and returns what the client gets for it.
    pub fn push(&mut self, data: Bytes) -> Bytes {
        let shown = self.reader.push(data);
        if self.timing.stopped.is_none() && self.reader.has_stopped() {
            self.timing.stopped = Some(Instant::now());
        }
        shown
    }

    /// No more of the answer will be read.
    pub fn conclude(&mut self, end: AnswerEnd, passage: &mut Passage) {
        let mut usage = self.reader.conclude(end);
        let has_succeeded = self.reader.has_succeeded(end);
        if has_succeeded && !usage.is_estimate && !usage.tokens.is_empty() {
            self.timing.learn(&usage);
        } else if end == AnswerEnd::ClientLeft && !self.reader.counts_output() && !usage.tokens.is_empty() {
            self.timing.add_unseen_output(&mut usage);
        }
        passage.ending.usage = Some(usage);
        passage.forwarded.get_or_insert_default().model_answered = has_succeeded;
    }
}

impl Timing {
    fn took(&self) -> Duration {
        self.stopped.unwrap_or_else(Instant::now) - self.sent
    }

    fn learn(&self, usage: &Usage) {
        let habits = &self.worker.gateway.habits;
        self.habit_key.into_iter().for_each(|key| habits.learn(key, &usage.tokens, self.took(), Instant::now()));
    }

    fn add_unseen_output(&self, usage: &mut Usage) {
        let habit = self.habit_key.map(|key| self.worker.gateway.habits.of(key, Instant::now())).unwrap_or_default();
        let unseen = habit.output_in(self.took(), self.estimate).saturating_sub(usage.tokens.all_output());
        usage.tokens[TokenKind::Output] += unseen;
    }
}
