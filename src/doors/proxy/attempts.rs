//! Gets a request to one of its upstream's servers, and to another if that can help and can do no harm.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, Response, StatusCode};
use hyper::body::Body;
use memchr::memmem;
use tokio::time::{Instant, timeout};

use super::costs::body_paths;
use super::model_call::ModelCall;
use super::outcomes::{self, Relation};
use super::request_body::RequestBody;
use super::{hygiene, model_heads, provider_keys};
use crate::body::{self, BodyError};
use crate::counters::limiter::ResponseStatus;
use crate::doors::connection::ClientConnection;
use crate::models::{self, is_event_stream};
use crate::pipeline::{Passage, Serving, Stop};
use crate::telemetry::Throttle;
use crate::upstream::{
    Affinity, Claim, Download, FdPermit, Outcome, Outgoing, Progress, RequestHead, SendError, Server, ServerSet,
    Upload, Upstream, UpstreamError, replace_path,
};

/// How much of an answer is read before it is decided whether the client gets it.
const READ_AHEAD: usize = 256 << 10;
/// The same, for what a stream sends before its first event.
const LONGEST_PRELUDE: usize = 16 << 10;
const ERROR_TIMEOUT: Duration = Duration::from_secs(2);
/// After a 429 that names no time. Each further wait is twice as long.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(4);

type Answer = Result<Response<Download>, UpstreamError>;

pub(super) struct Attempts<'a> {
    pub serving: &'a Serving,
    pub client: &'a ClientConnection,
    pub upstream: &'a Upstream,
    pub call: Option<&'a ModelCall>,
    pub body: &'a mut RequestBody,
    /// Of the body as the client sends it.
    pub progress: Option<&'a Progress>,
    /// For a connection to the upstream.
    pub reserved: Option<FdPermit>,
}

/// What a request has been through.
#[derive(Default)]
struct History {
    failed: ServerSet,
    /// Those, and the ones that have said 429 since the last backoff.
    avoided: ServerSet,
    backoff: Duration,
    /// Those that have ever said 429.
    limited: ServerSet,
}

/// One attempt that has ended.
struct Attempt {
    answer: Answer,
    /// None of the request has reached the server.
    is_unsent: bool,
    began: Instant,
    ended: Instant,
}

impl Attempts<'_> {
    /// Gives the head of the answer that the client is to get. The flag is set if that is a 429 about the gateway.
    pub async fn run(mut self, passage: &mut Passage<'_>) -> Result<(Response<Download>, bool), Stop> {
        if !self.upstream.settings.resends() {
            self.body.let_go();
        }
        let outcome = match passage.slot {
            Some(_) => self.through_queue(passage).await,
            None => self.in_turn(passage).await.map(|answer| (answer, None)),
        };
        self.body.let_go();
        let (answer, outcome) = outcome?;
        Ok((answer.map_err(Stop::Upstream)?, matches!(outcome, Some(Outcome::Limited(_)))))
    }

    /// Without a queue, a request moves on only if it has not been sent.
    async fn in_turn(&mut self, passage: &mut Passage<'_>) -> Result<Answer, Stop> {
        let (mut tried, mut answer) = (ServerSet::default(), Err(UpstreamError::Closed));
        let signed_in_to = self.client.private_connections.preferred_in(self.upstream);
        while let Some((position, server)) = self.upstream.choose(tried, signed_in_to) {
            let attempt = self.send(server, tried == ServerSet::default(), passage).await?;
            (tried, answer) = (tried.with(position), attempt.answer);
            if !attempt.is_unsent {
                break;
            }
        }
        Ok(answer)
    }

    async fn through_queue(&mut self, passage: &mut Passage<'_>) -> Result<(Answer, Option<Outcome>), Stop> {
        let mut history = None;
        loop {
            let Some(server) = passage.slot.as_ref().map(|slot| slot.server.clone()) else {
                return Ok((Err(UpstreamError::Closed), None));
            };
            if !self.upstream.may_send_to(&server) {
                (passage.ending.response, passage.ending.usage) = (ResponseStatus::GatewayError, None);
                return Err(Stop::Shed { retry: 0 });
            }
            let mut attempt = self.send(&server, history.is_none(), passage).await?;
            let outcome = match self.upstream.settings.resends() {
                true => Box::pin(self.examine(&server, &mut attempt, passage)).await?,
                false => glance_at(&attempt, passage),
            };
            let is_settled = matches!(outcome, None | Some(Outcome::Served | Outcome::Rejected));
            if is_settled
                || !Box::pin(self.move_on(&attempt, outcome, history.get_or_insert_default(), passage)).await?
            {
                return Ok((attempt.answer, outcome));
            }
        }
    }

    /// Gives the slot back, and waits for another if that may help. False if the last answer stands.
    async fn move_on(
        &mut self,
        attempt: &Attempt,
        outcome: Option<Outcome>,
        history: &mut History,
        passage: &mut Passage<'_>,
    ) -> Result<bool, Stop> {
        let (settings, Some((gate, slot))) =
            (&self.upstream.settings, self.upstream.gate.as_ref().zip(passage.slot.as_ref()))
        else {
            return Ok(false);
        };
        let (mut claim, position, mut pause) = (*slot.claim(), slot.position(), Duration::ZERO);
        if attempt.is_unsent && settings.model_api.is_none() {
            // A client can sign in again at another server.
            claim.affinity = Affinity::None;
        }
        let has_one_choice = matches!(claim.affinity, Affinity::Stays(_) | Affinity::At(_));
        let has_none_left = |avoided: ServerSet| has_one_choice || avoided.has_all(settings.servers.len());
        claim.max_wait -= slot.waited();
        match outcome {
            Some(Outcome::Limited(wait)) => {
                claim.max_wait -= (attempt.ended - attempt.began).as_secs_f64();
                if claim.max_wait < 0. && history.limited.has(position) {
                    return Ok(false);
                }
                history.limited = history.limited.with(position);
                history.avoided = if wait.is_none() { history.avoided.with(position) } else { history.avoided };
                if wait.is_none() && has_none_left(history.avoided) {
                    history.backoff = (2 * history.backoff).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
                    (pause, history.avoided) = (history.backoff, history.failed);
                }
            }
            // After a reload, a server that has failed may be the only one left.
            _ if (attempt.is_unsent || settings.model_api.is_some()) && !history.failed.has(position) => {
                (history.failed, history.avoided) = (history.failed.with(position), history.avoided.with(position));
                if has_none_left(history.failed) {
                    return Ok(false);
                } else if has_none_left(history.avoided) {
                    history.avoided = history.failed;
                }
            }
            _ => return Ok(false),
        }
        if (!pause.is_zero() && pause.as_secs_f64() > claim.max_wait) || !(attempt.is_unsent || self.body.rewind()) {
            return Ok(false);
        }

        passage.slot = None;
        match self.serving.take_slot_again(gate, Claim { avoids: history.avoided, ..claim }, pause, passage).await {
            Ok(()) => {
                self.serving.count_superseded(passage);
                Ok(true)
            }
            Err(Stop::ClientLeft) => {
                (passage.ending.response, passage.ending.usage) = (ResponseStatus::GatewayError, None);
                Err(Stop::ClientLeft)
            }
            Err(_) => Ok(false),
        }
    }

    /// Sends the request to one server, and waits for the head of its answer.
    async fn send(&mut self, server: &Arc<Server>, is_first: bool, passage: &mut Passage<'_>) -> Result<Attempt, Stop> {
        let (settings, client) = (&self.upstream.settings, self.client);
        let renamed = if server.settings.renames.is_empty() { None } else { self.rename_model(server, passage)? };
        self.note_server(server, passage);
        let sent_headers = passage.facts.headers();
        let mut head = RequestHead::new(passage.facts.method(), passage.facts.uri(), sent_headers);
        self.edit(&mut head, server, renamed.as_ref(), passage).map_err(Stop::Upstream)?;
        let body = match &renamed {
            Some(Renamed::Body(body)) => Upload::buffered(body.clone(), None),
            _ => self.body.take(),
        };
        let outgoing =
            Outgoing { head: &head, body, private: &client.private_connections, reserved: self.reserved.take() };
        let is_prompt = is_first && passage.queued.is_none() && passage.verdict.delay() == 0;
        let began = passage.decided.filter(|_| is_prompt).unwrap_or_else(Instant::now);
        let mut sending = pin!(self.serving.worker.pool.send(self.upstream, server, outgoing, began));
        let Ok(sent) = self.serving.unless_left(sending.as_mut()).await else {
            // Most servers work on when a connection closes, so the request keeps its place. A model server stops, and so
            // does one that lacks the rest of the body.
            let has_place = passage.slot.is_some() || passage.verdict.held().any(|(_, it)| it.tier.is_concurrency());
            if has_place && settings.model_api.is_none() && self.progress.is_none_or(Progress::is_complete) {
                let sent = Box::pin(self.serving.until_shutdown(sending)).await;
                // Or `auto` would not hear of an upstream that is slower than its clients are patient.
                if let Some((slot, sent)) = passage.slot.as_mut().zip(sent) {
                    slot.note_answer(if sent.is_ok() { Outcome::Served } else { Outcome::Failed }, Instant::now());
                }
            }
            return Err(Stop::ClientLeft);
        };

        let mut is_unsent = false;
        let answer = sent.map_err(|SendError { failure, unsent }| {
            is_unsent = unsent.is_some();
            unsent
                .into_iter()
                .filter(|_| !matches!(renamed, Some(Renamed::Body(_))))
                .for_each(|it| self.body.upload = it);
            failure
        });
        let attempt = Attempt {
            answer: answer.and_then(|it| relayable(it, sent_headers)),
            is_unsent,
            began,
            ended: Instant::now(),
        };
        attempt.note(&mut passage.forwarded.get_or_insert_default().response);
        Ok(attempt)
    }

    /// Turns the client's head into the one that this server gets.
    fn edit(
        &self,
        head: &mut RequestHead,
        server: &Server,
        renamed: Option<&Renamed>,
        passage: &Passage,
    ) -> Result<(), UpstreamError> {
        let settings = &self.upstream.settings;
        model_heads::clean_request(passage, head);
        if provider_keys::has_any(settings) || body_paths(&passage.verdict).next().is_some() {
            body::accept_readable_encodings(head.headers_mut());
        }
        self.call.iter().for_each(|call| call.edit(head.headers_mut()));
        let mut rewritten = self.body.whole().filter(|_| self.body.is_rewritten);
        match renamed {
            Some(Renamed::Body(body)) => rewritten = Some(body),
            Some(Renamed::Path(path)) => replace_path(head.target.to_mut(), path.clone())?,
            None => {}
        }
        if let Some(body) = rewritten {
            head.headers_mut().remove(CONTENT_ENCODING);
            head.set(CONTENT_LENGTH, body.len().into());
        }
        hygiene::add_hop(head, self.client);
        passage.span.iter().for_each(|span| span.propagate(head.headers_mut()));
        for set_headers in [&settings.set_headers, &server.settings.set_headers].into_iter().filter(|it| !it.is_empty())
        {
            set_headers.resolve(&passage.facts).apply(head.headers_mut());
        }
        server.address(head, settings)
    }

    /// The call is charged at this server's price, and shown under its name.
    fn note_server(&self, server: &Server, passage: &mut Passage) {
        if self.upstream.settings.model_api.is_some() || server.settings.is_named {
            passage.forwarded.get_or_insert_default().server = Some(server.settings.name.as_str().into());
        }
        if let Some(usage) = &mut passage.ending.usage {
            usage.candidate = self.upstream.priced_as(server).unwrap_or(0);
        }
    }

    /// `None` if this server takes the model under the name that the client gave.
    fn rename_model(&self, server: &Server, passage: &Passage) -> Result<Option<Renamed>, BodyError> {
        let (facts, limits) = (&passage.facts, passage.body_limits());
        let Some(model) = facts.body.as_ref().and_then(|body| body.model()) else { return Ok(None) };
        let (Some(name), Some(provider)) = (server.settings.renamed(model), passage.provider()) else {
            return Ok(None);
        };
        if !provider.names_model_in_body(facts.path()) {
            let around = facts.path().rsplit_once(&format!("/{model}"));
            return Ok(around.map(|(before, after)| Renamed::Path(format!("{before}/{name}{after}"))));
        }
        let Some(whole) = self.body.whole() else { return Ok(None) };
        let content =
            if self.body.is_rewritten { whole.clone() } else { body::decode(facts.headers(), whole, limits)? };
        Ok(models::with_model(&content, name, limits)?.map(Renamed::Body))
    }

    /// Reads as much of the answer as tells whether another attempt would do better, and tells the queue.
    async fn examine(
        &self,
        server: &Server,
        attempt: &mut Attempt,
        passage: &mut Passage<'_>,
    ) -> Result<Option<Outcome>, Stop> {
        let settings = &self.upstream.settings;
        let start = self.read_start(attempt, passage).await?;
        let (outcome, readings) = match &mut attempt.answer {
            Ok(response) if settings.model_api.is_some() => {
                let relation =
                    Relation { is_limited: true, has_key: provider_keys::is_own(settings, &server.settings) };
                let outcome =
                    outcomes::of_answer(response.status(), response.headers(), models::trouble_in(&start), relation);
                (outcome, outcomes::quota_readings(response.headers()))
            }
            Ok(response) => {
                let is_limited = settings.capacity.bounds.limit.or(server.settings.bounds.limit).is_some();
                let relation = Relation { is_limited, has_key: false };
                (outcomes::of_answer(response.status(), response.headers(), None, relation), Default::default())
            }
            Err(failure) => match outcomes::of_failure(failure) {
                Some(outcome) => (outcome, Default::default()),
                None => return Ok(None),
            },
        };
        if let (Ok(response), Outcome::Unusable) = (&attempt.answer, outcome) {
            static REJECTED: Throttle = Throttle::new();
            if let Some(suppressed) = REJECTED.admit() {
                let (upstream, server, status) = (&settings.name, &server.settings.name, response.status().as_u16());
                tracing::error!(upstream, server, status, suppressed, "a server rejects its key");
            }
            passage.forwarded.get_or_insert_default().key_was_rejected = server.settings.has_key;
        } else {
            passage.forwarded.get_or_insert_default().key_was_rejected = false;
        }
        if let Some((gate, id)) = self.upstream.gate.as_ref().zip(models::response_id(&start)) {
            gate.note_context(id, server);
        }
        if let Some(slot) = &mut passage.slot {
            slot.hear(outcome, &readings);
            if settings.model_api.is_none() {
                slot.output_began();
            }
        }
        Ok(Some(outcome))
    }

    /// Reads an error, or the start of an answer that another server could still replace. The attempt fails if that
    /// does not come.
    async fn read_start(&self, attempt: &mut Attempt, passage: &mut Passage<'_>) -> Result<Bytes, Stop> {
        let (settings, Ok(response)) = (&self.upstream.settings, &mut attempt.answer) else { return Ok(Bytes::new()) };
        let (is_model_api, status) = (settings.model_api.is_some(), response.status());
        let is_error = status == StatusCode::TOO_MANY_REQUESTS || (is_model_api && status.as_u16() >= 400);
        if !(is_error || is_model_api && settings.servers.len() > 1 && status.is_success()) {
            return Ok(Bytes::new());
        }
        let has_events = is_event_stream(response.headers());
        let is_stream = !is_error && (has_events || passage.facts.path().contains(":stream"));
        // Comments only keep the connection alive.
        let awaits_event = has_events && !response.headers().contains_key(CONTENT_ENCODING);
        let has_begun = |read: &[u8]| match awaits_event && read.len() < LONGEST_PRELUDE {
            true => memmem::find(read, b"data:").is_some(),
            false => !read.is_empty(),
        };
        let is_enough = |read: &[u8]| read.len() >= READ_AHEAD || (is_stream && has_begun(read));
        let patience = if is_error { ERROR_TIMEOUT } else { settings.timeouts.response };
        let reading =
            self.serving.unless_left(pin!(timeout(patience, response.body_mut().read_ahead(is_enough)))).await?;

        let read = response.body().read_so_far();
        let start = body::decode(response.headers(), &read, passage.body_limits()).unwrap_or_default();
        let failure = match reading {
            _ if is_error => None,
            Ok(Ok(())) => (is_stream && !has_begun(&read)).then_some(UpstreamError::Closed),
            Ok(Err(cause)) => Some(UpstreamError::BadResponse(cause)),
            Err(_) => Some(UpstreamError::ResponseTimeout),
        };
        if let Some(failure) = failure {
            attempt.answer = Err(failure);
            attempt.note(&mut passage.forwarded.get_or_insert_default().response);
        }
        Ok(start)
    }
}

/// For an upstream whose answers always stand.
fn glance_at(attempt: &Attempt, passage: &mut Passage) -> Option<Outcome> {
    let outcome = match &attempt.answer {
        Ok(response) => outcomes::of_answer(
            response.status(),
            response.headers(),
            None,
            Relation { is_limited: false, has_key: false },
        ),
        Err(failure) => outcomes::of_failure(failure)?,
    };
    match (passage.slot.as_mut()?, outcome) {
        (slot, Outcome::Served | Outcome::Rejected) => slot.note_answer(outcome, attempt.ended),
        (slot, _) => slot.hear(outcome, &[]),
    }
    Some(outcome)
}

impl Attempt {
    /// For the metrics, which leave out what is not the upstream's doing.
    fn note(&self, response: &mut Option<(StatusCode, Duration)>) {
        let status = match &self.answer {
            Ok(response) => Some(response.status()),
            Err(failure) => outcomes::of_failure(failure).map(|_| failure.status()),
        };
        *response = status.map(|status| (status, self.ended - self.began));
    }
}

/// Where a request names the model that a server has renamed.
enum Renamed {
    Body(Bytes),
    Path(String),
}

/// Refuses a response that the client would misread.
fn relayable(response: Response<Download>, sent: &HeaderMap) -> Answer {
    static UNRELAYABLE: Throttle = Throttle::new();
    let headers = response.headers();
    let cause = match response.status() {
        StatusCode::SWITCHING_PROTOCOLS if !(hygiene::is_websocket(sent) && hygiene::is_websocket(headers)) => {
            "it switched to a protocol that nobody asked for"
        }
        _ if hygiene::has_unknown_coding(headers) && !response.body().is_end_stream() => {
            "its body has a transfer coding other than chunked"
        }
        _ => return Ok(response),
    };
    if let Some(suppressed) = UNRELAYABLE.admit() {
        tracing::warn!(cause, suppressed, "cannot relay a response");
    }
    Err(UpstreamError::BadResponse(cause.into()))
}
