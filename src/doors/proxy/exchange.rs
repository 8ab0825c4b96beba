//! One request at the proxy: its body, and the response that its client gets.

use std::mem;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::response::Parts;
use http::{Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::attempts::Attempts;
use super::costs::CostReader;
use super::model_call::ModelCall;
use super::provider_keys::KeyMask;
use super::relay::{Outlet, ResponseBody, ResponsePart};
use super::request_body::RequestBody;
use super::{hygiene, model_heads, provider_keys};
use crate::body::{self, BodyError, Limits};
use crate::counters::limiter::{Ending, ResponseStatus};
use crate::doors::connection::{Busy, ClientConnection, Tunnel, close_after};
use crate::models::{AnswerEnd, is_event_stream};
use crate::pipeline::{
    self, AnswerFormat, CorsGrant, Door, DoorOptions, Environment, Passage, Serving, Stop, Worker, add_limit_headers,
};
use crate::policy::pricing::Usage;
use crate::policy::request::Facts;
use crate::telemetry::Scheme;
use crate::upstream::{Download, FdPermit, Progress, Upstream, UpstreamError};

/// A refused body up to this size is read and thrown away, which is cheaper than a new connection.
const LARGEST_DISCARDED: u64 = 64 << 10;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(30);
/// An answer of a stated length up to this is read before its head goes out, so that the limit headers are exact.
const SHORT_ANSWER: u64 = 64 << 10;
const LONGEST_ERROR: usize = 1 << 20;

pub fn handle(
    worker: &Rc<Worker>,
    client: Rc<ClientConnection>,
    request: Request<Incoming>,
) -> impl Future<Output = Response<ResponseBody>> + use<> {
    let outlet = Rc::<Outlet>::default();
    let (mut head, body) = request.into_parts();
    let (upload, own) = (client.upload(body), (client.clone(), outlet.clone()));
    let life = Serving::start(worker, |serving| async move {
        let (serving, client, outlet) = (&serving, &*own.0, &*own.1);
        let (version, awaits_continue) = (head.version, head.headers.contains_key(EXPECT));
        let mut exchange = Exchange {
            serving,
            client,
            outlet,
            version,
            awaits_continue,
            progress: upload.progress(),
            body: RequestBody::new(upload),
            reserved: None,
        };

        let identity = &serving.snapshot.settings.identity;
        hygiene::warn_of_overlooked_proxy(&head.headers, client.peer, identity);
        let flaw = hygiene::clean_request(&mut head, client.peer, identity).err();
        let mut facts = Facts::new(&head.method, &head.uri, &head.headers, client.peer, identity);
        facts.certificate = client.certificate.as_deref();
        let mut passage = serving.passage(facts, DoorOptions::PROXY, &head.headers);
        if passage.span.is_some() {
            // The headers of a flawed request may not have been cleaned.
            passage.scheme = Scheme::forwarded(&head.headers)
                .filter(|_| flaw.is_none())
                .unwrap_or(Scheme::of_connection(client.tls));
        }
        passage.stop = flaw.map(|flaw| Stop::Malformed(flaw.status(), flaw.to_string()));
        pipeline::run(serving, &mut exchange, &mut passage).await
    });
    ResponseBody::after_head(life, outlet, client)
}

struct Exchange<'a> {
    serving: &'a Serving,
    client: &'a ClientConnection,
    outlet: &'a Outlet,
    version: Version,
    awaits_continue: bool,
    body: RequestBody,
    /// Of the body as the client sends it.
    progress: Option<Rc<Progress>>,
    /// For a connection to the upstream.
    reserved: Option<FdPermit>,
}

impl Door for Exchange<'_> {
    type Answer = ResponsePart;

    async fn body(&mut self, limits: Limits, required: bool) -> Result<Option<Bytes>, Stop> {
        if self.body.whole().is_some() || self.body.upload.is_end_stream() {
            return Ok(Some(self.body.whole().cloned().unwrap_or_default()));
        }
        let fits_easily = |length: u64| length <= limits.each as u64 && body::memory_in_use() < limits.total / 2;
        if !required && !self.body.upload.size_hint().exact().is_some_and(fits_easily) {
            // A body that is given up halfway can't be forwarded, and shadow rules must refuse nothing.
            return Ok(None);
        }
        let (sent, trailers) = self.serving.unless_left(pin!(body::receive(&mut self.body.upload, limits))).await??;
        self.body.keep(sent.clone(), trailers);
        Ok(Some(sent))
    }

    /// Those who wait in a queue must not hold the file descriptors of those whose turn it is.
    fn reserve(&mut self, upstream: usize) -> Result<(), Stop> {
        let upstream = &self.serving.snapshot.upstreams[upstream];
        if upstream.gate.is_none() {
            self.reserved = self.serving.worker.pool.reserve(upstream).map_err(|_| Stop::Overloaded)?;
        }
        Ok(())
    }

    fn signed_in_to(&self, upstream: usize) -> Option<u64> {
        self.client.private_connections.preferred_in(&self.serving.snapshot.upstreams[upstream])
    }

    async fn answer(&mut self, passage: &mut Passage<'_>) -> ResponsePart {
        let mut is_own_failure = false;
        if let Some(upstream) = passage.upstream.filter(|_| passage.passes()) {
            match self.forward(&self.serving.snapshot.upstreams[upstream], passage).await {
                Ok(last) => return last,
                Err(stop) => (is_own_failure, passage.stop) = (matches!(stop, Stop::Body(_)), Some(stop)),
            }
        }
        if is_own_failure || matches!(&passage.stop, Some(Stop::Upstream(failure)) if !failure.blames_client()) {
            // A provider bills the input of a call that it got, even if its answer comes too late.
            let was_sent = matches!(passage.stop, Some(Stop::Upstream(UpstreamError::ResponseTimeout)));
            let usage = passage.ending.usage.take().map(|input| if was_sent { input } else { Usage::default() });
            passage.ending = Ending { usage, ..Ending::of(ResponseStatus::GatewayError) };
        }
        self.serving.settle(passage).await;
        ResponsePart::Whole(self.answer_itself(passage))
    }
}

impl Exchange<'_> {
    /// Gives the response's last part.
    async fn forward(&mut self, upstream: &Upstream, passage: &mut Passage<'_>) -> Result<ResponsePart, Stop> {
        if passage.has_waited() && self.client.socket.has_hung_up() {
            if passage.queued.is_some() {
                passage.ending.response = ResponseStatus::GatewayError;
            }
            return Err(Stop::ClientLeft);
        }
        self.serving.begin_forwarding(passage);
        let call = ModelCall::begin(self.serving, passage, &mut self.body);
        self.serving.note_progress(passage);
        let attempts = Attempts {
            serving: self.serving,
            client: self.client,
            upstream,
            call: call.as_deref(),
            body: &mut self.body,
            progress: self.progress.as_deref(),
            reserved: self.reserved.take(),
        };
        let outcome = attempts.run(passage).await;
        let (mut response, had_no_room) =
            outcome.inspect_err(|stop| call.iter().for_each(|call| call.give_up(stop, passage)))?;
        // A model call is read on for its usage, though nobody gets this answer.
        passage.stop = self.serving.presence.has_left().then_some(Stop::ClientLeft);
        let costs = CostReader::begin(passage, call, &mut response);
        if had_no_room {
            // The upstream's 429 is about the gateway, so the client pays no more than if it had been shed.
            passage.ending.response = ResponseStatus::GatewayError;
        }

        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return Box::pin(self.tunnel(response, passage)).await;
        }
        let (mask, may_quote_key) =
            (KeyMask::of(&upstream.settings), status.as_u16() >= 400 && provider_keys::has_any(&upstream.settings));
        let is_short = || response.body().size_hint().exact().is_some_and(|length| length <= SHORT_ANSWER);
        let has_cost_at_hand = costs
            .as_ref()
            .is_some_and(|costs| costs.reads_body() && is_short() && !is_event_stream(response.headers()));
        let (mut head, download) = response.into_parts();
        let mut whole = if download.is_end_stream() {
            drop(download);
            Bytes::new()
        } else if may_quote_key || has_cost_at_hand {
            Box::pin(self.read_whole(download, upstream)).await?
        } else {
            return Ok(self.stream(head, download, costs, mask, passage).await);
        };

        if let Some(mut costs) = costs {
            let frame = costs.read(Some(Frame::data(whole)), true, &mut passage.ending);
            whole = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            costs.conclude(AnswerEnd::Complete, passage);
        }
        if let Some(provider) =
            passage.forwarded.as_ref().filter(|it| it.key_was_rejected).and_then(|_| passage.provider())
        {
            whole = provider_keys::rejection(provider, &mut head);
        } else if may_quote_key {
            whole = mask.apply_to_error(&mut head.headers, whole, LONGEST_ERROR);
        } else {
            whole = mask.apply(whole);
        }
        self.serving.settle(passage).await;
        Ok(ResponsePart::Whole(Response::from_parts(self.for_client(head, passage), whole)))
    }

    async fn read_whole(&self, download: Download, upstream: &Upstream) -> Result<Bytes, Stop> {
        let reading = timeout(upstream.settings.timeouts.response, Limited::new(download, LONGEST_ERROR).collect());
        match self.serving.unless_left(pin!(reading)).await? {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(cause)) => Err(Stop::Upstream(UpstreamError::BadResponse(cause))),
            Err(_) => Err(Stop::Upstream(UpstreamError::ResponseTimeout)),
        }
    }

    /// Relays the response as it comes, and gives its last part.
    async fn stream(
        &self,
        head: Parts,
        mut download: Download,
        mut costs: Option<Box<CostReader>>,
        mut mask: KeyMask,
        passage: &mut Passage<'_>,
    ) -> ResponsePart {
        let mut awaits_output = false;
        if passage.slot.is_some() {
            let is_stream = is_event_stream(&head.headers);
            if passage.provider().is_some() {
                awaits_output = is_stream;
            } else if is_stream || AnswerFormat::of(&passage.facts).is_grpc() {
                // It may stay open for hours, and cost the upstream nothing.
                passage.slot = None;
            }
        }
        if costs.is_none() {
            self.serving.settle_costs(passage).await;
        }
        let length = if costs.as_ref().is_some_and(|costs| costs.changes_answer()) {
            SizeHint::default()
        } else {
            download.size_hint()
        };
        let head = self.for_client(head, passage);
        if passage.ending.response != ResponseStatus::GatewayError {
            self.serving.worker.limiter.confirm(&mut passage.verdict);
        }
        self.serving.note_progress(passage);
        self.send(ResponsePart::Head(Response::from_parts(head, length))).await;

        let (end, last) = loop {
            let mut frame = match self.serving.unless_left(pin!(download.frame())).await.map(Option::transpose) {
                Ok(Ok(frame)) => frame,
                Ok(Err(error)) => break (AnswerEnd::UpstreamFailed, ResponsePart::Broken(error)),
                Err(_) => break (AnswerEnd::ClientLeft, ResponsePart::Nothing),
            };
            passage.slot.iter_mut().filter(|_| mem::take(&mut awaits_output)).for_each(|slot| slot.output_began());
            let is_last = download.is_end_stream() || frame.as_ref().is_none_or(Frame::is_trailers);
            if let Some(costs) = &mut costs {
                frame = costs.read(frame, is_last, &mut passage.ending);
                self.serving.note_progress(passage);
            }
            let frame = frame.map(|frame| frame.map_data(|data| mask.apply_to_part(data, is_last)));
            if is_last {
                if let Some(rest) = mask.take_held_back() {
                    Box::pin(self.send(ResponsePart::Frame(Frame::data(rest)))).await;
                }
                break (AnswerEnd::Complete, frame.map_or(ResponsePart::Nothing, ResponsePart::Frame));
            }
            if let Some(frame) = frame.filter(|frame| !frame.data_ref().is_some_and(Bytes::is_empty)) {
                self.send(ResponsePart::Frame(frame)).await;
            }
        };
        costs.iter_mut().for_each(|costs| costs.conclude(end, passage));
        if end == AnswerEnd::UpstreamFailed || (end == AnswerEnd::ClientLeft && self.serving.is_past_closing_time()) {
            passage.forwarded.get_or_insert_default().broke_off = true;
            // In HTTP/1.0 a body can end with the connection, so an orderly close would hide a break.
            if self.version == Version::HTTP_10 {
                self.client.socket.reset_on_close();
            }
        }
        last
    }

    /// Returns when the tunnel has closed.
    async fn tunnel(&self, response: Response<Download>, passage: &mut Passage<'_>) -> Result<ResponsePart, Stop> {
        let (head, download) = response.into_parts();
        let tunnel = Tunnel::new(download).ok_or(Stop::Upstream(UpstreamError::Closed))?;
        passage.slot = None;
        self.serving.settle_costs(passage).await;
        let mut head = self.for_client(head, passage);
        hygiene::mark_as_websocket(&mut head.headers);
        self.serving.note_progress(passage);
        self.send(ResponsePart::Upgrade(Response::from_parts(head, Box::new(tunnel)))).await;
        Ok(ResponsePart::Nothing)
    }

    fn send(&self, part: ResponsePart) -> impl Future<Output = ()> {
        self.outlet.send(part, &self.serving.presence)
    }

    /// Turns the upstream's head into the client's.
    fn for_client(&self, mut head: Parts, passage: &mut Passage) -> Parts {
        (head.version, passage.answered) = (Version::HTTP_11, Some(head.status));
        hygiene::clean_response(&mut head.headers);
        model_heads::clean_response(passage, &mut head.headers);
        add_limit_headers(passage, &mut head.headers);
        CorsGrant::to(passage).iter().for_each(|grant| grant.apply(&mut head.headers));
        if let Some(upload) = self.progress.as_ref().filter(|_| AnswerFormat::of(&passage.facts) == AnswerFormat::Grpc)
        {
            upload.allow_rest();
        }
        // The upstream has answered early, and may never take the rest.
        if self.is_uploading() && head.status != StatusCode::SWITCHING_PROTOCOLS {
            close_after(&mut head.headers, self.version);
        }
        head
    }

    fn answer_itself(&mut self, passage: &mut Passage) -> Response<Bytes> {
        let (format, grant) = (AnswerFormat::of(&passage.facts), CorsGrant::to(passage));
        let preflight = grant.as_ref().and_then(CorsGrant::preflight_answer);
        // A gRPC refusal is an HTTP 200, and is logged under the status that it stands for.
        let has_own_status = preflight.is_some() || !format.is_grpc();
        let mut response = match preflight {
            Some(mut response) => {
                add_limit_headers(passage, response.headers_mut());
                response
            }
            None => self.serving.worker.refusals.own_response(passage, format).unwrap_or_default(),
        };
        grant.iter().for_each(|grant| grant.apply(response.headers_mut()));
        passage.answered = has_own_status.then_some(response.status());

        let is_malformed =
            matches!(passage.stop, Some(Stop::Malformed(..) | Stop::Body(BodyError::TooSlow | BodyError::Incomplete)));
        if (self.is_uploading() && !self.discard_upload()) || is_malformed {
            close_after(response.headers_mut(), self.version);
        }
        response
    }

    fn is_uploading(&self) -> bool {
        self.progress.as_ref().is_some_and(|upload| !upload.is_complete())
    }

    /// Tells whether the body will be out of the next request's way.
    fn discard_upload(&mut self) -> bool {
        let is_small =
            self.body.upload.size_hint().exact().is_some_and(|length| (1..=LARGEST_DISCARDED).contains(&length));
        // Dropping an HTTP/2 body resets its stream, and some clients then throw the answer away.
        let multiplexed = self.version == Version::HTTP_2;
        if self.serving.presence.has_left() || !multiplexed && (!is_small || self.awaits_continue) {
            return false;
        }
        let (mut upload, busy) = (self.body.take(), (!multiplexed).then(|| Busy::new(self.client)));
        spawn_local(timeout(DISCARD_TIMEOUT, async move {
            while let Some(Ok(_)) = upload.frame().await {}
            drop(busy);
        }));
        true
    }
}
