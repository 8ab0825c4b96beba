//! The stages of the pipeline that lie between a request's arrival and its response.

use std::mem;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::Snapshot;
use super::pipeline::Exchange;
use super::stop::Stop;
use crate::limiter::{Ending, Ruling};
use crate::proxy::{forwarding, hygiene};
use crate::request::Facts;
use crate::rules::Action;
use crate::upstream::{Download, Failure};

impl<'a> Exchange<'a> {
    /// For a request that passes: its upstream, its wait in the leaky buckets, and the time of the decision.
    pub async fn judge(&mut self) -> Result<(usize, Duration, Instant), Stop<'a>> {
        let Self { gateway, client, snapshot, head, record, .. } = self;
        let (snapshot, identity): (&'a Snapshot, _) = (snapshot, &snapshot.settings.identity);
        let cleaned = hygiene::clean_request(head, client.peer, identity);
        let facts = Facts::new(&head.method, &head.uri, &head.headers, client.peer, identity);
        record.identify(&facts, head);

        let mut judgement = async || {
            cleaned.map_err(Stop::Flawed)?;
            record.admit(snapshot.settings.max_requests)?;
            let upstream = snapshot.upstreams.iter().position(|upstream| upstream.settings.condition.matches(&facts));
            let upstream = upstream.ok_or(Stop::NoUpstream)?;
            let assessment = snapshot.rules.assess(&facts);
            record.note_assessment(&assessment, &snapshot.series);
            let charges = match assessment.action {
                Action::Charge(charges) => charges,
                Action::Exempt(_) => return Ok((upstream, Duration::ZERO)),
                Action::Block(rules) => return Err(Stop::Blocked(rules)),
                Action::Unidentified { rule, field } => return Err(Stop::Unidentified { rule, field }),
                Action::Ambiguous { field, .. } => return Err(Stop::Ambiguous(field)),
            };
            let verdict = self.verdict.insert(gateway.limiter.decide(charges).await);
            record.note_verdict(verdict, &snapshot.series);
            match verdict.ruling() {
                Ruling::Pass { delay } => Ok((upstream, Duration::from_millis(delay))),
                Ruling::Limited { retry } => Err(Stop::Limited { retry }),
                Ruling::Unavailable => Err(Stop::StoreDown),
            }
        };
        let judgement = judgement().await;

        gateway.top.record(&facts, matches!(judgement, Err(Stop::Limited { .. } | Stop::Blocked(_))));
        let now = record.decided();
        judgement.map(|(upstream, delay)| (upstream, delay, now))
    }

    pub async fn wait_until(&mut self, turn: Instant) -> Result<(), Stop<'a>> {
        let mut closing_time = self.gateway.shared.closing_time.subscribe();
        let queued = self.record.queued();
        let in_time = tokio::select! {
            () = sleep_until(turn) => true,
            _ = closing_time.wait_for(|closing| closing.is_some_and(|closing| closing <= turn)) => false,
        };
        drop(queued);
        if self.client.socket.has_hung_up() {
            return Err(Stop::ClientLeft);
        }
        if !in_time {
            self.settle(Ending::GatewayError).await;
        }
        in_time.then_some(()).ok_or(Stop::ShuttingDown)
    }

    pub async fn forward(&mut self, index: usize, now: Instant) -> Result<Response<Download>, Failure> {
        self.record.forwarded_to(index);
        forwarding::add(&mut self.head.headers, self.client);
        let websocket = hygiene::is_websocket(&self.head.headers);
        let mut request = Request::new(mem::take(&mut self.upload));
        mem::swap(request.method_mut(), &mut self.head.method);
        mem::swap(request.uri_mut(), &mut self.head.uri);
        mem::swap(request.headers_mut(), &mut self.head.headers);

        let mut response = self.gateway.pool.send(&self.snapshot.upstreams[index], request, now).await;
        if let Ok(switch) = &response
            && switch.status() == StatusCode::SWITCHING_PROTOCOLS
            && !(websocket && hygiene::is_websocket(switch.headers()))
        {
            response = Err(Failure::BadResponse("it switched to a protocol that nobody asked for".into()));
        }
        match &response {
            Ok(response) => self.snapshot.series.upstreams()[index].responded(response.status(), now.elapsed()),
            Err(failure) if failure.blames_client() => {}
            Err(failure) => self.snapshot.series.upstreams()[index].responded(failure.status(), now.elapsed()),
        }
        response
    }

    pub async fn settle(&mut self, ending: Ending<'_>) {
        if let Some(verdict) = &mut self.verdict {
            verdict.settle(ending).await;
        }
    }
}
