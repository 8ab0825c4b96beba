//! A request's wait for room at its upstream.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use tokio::time::{Instant, sleep_until};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::passage::{Passage, Stop};
use super::serving::Serving;
use crate::config::CapacitySettings;
use crate::counters::limiter::ResponseStatus;
use crate::models::is_about_stored_context;
use crate::policy::algorithm::Millis;
use crate::policy::pricing::{DEFAULT_ASSUMED_OUTPUT, Tokens};
use crate::policy::request::{Account, Facts, Field, own_name};
use crate::policy::rules::cut_text;
use crate::telemetry::Queued;
use crate::upstream::{Affinity, Claim, ClientKey, Entry, Gate, ServerSet, Slot, TokenCount, Upstream, Waiting};

/// Once the listeners have closed, those who wait get this long to be served.
const LAST_CALL: Duration = Duration::from_secs(1);
/// In characters. Callers choose the names.
const LONGEST_MODEL_NAME: usize = 100;

impl Serving {
    pub(super) async fn take_slot(&self, passage: &mut Passage<'_>, signed_in_to: Option<u64>) -> Result<(), Stop> {
        let upstream = passage.upstream.map(|index| &self.snapshot.upstreams[index]);
        let Some(Upstream { settings, gate: Some(gate), .. }) = upstream else { return Ok(()) };
        let mut claim = claim(passage, &settings.capacity, gate);
        claim.affinity = signed_in_to.map_or(claim.affinity, Affinity::At);
        passage.queued = Some(Queued { priority: claim.client.priority.name(), waited: Duration::ZERO });
        let now = Instant::now();
        match gate.enter(claim, || self.most_waiting(), now) {
            Entry::Slot(slot) => passage.slot = Some(slot),
            Entry::Waiting(waiting) => {
                self.note_progress(passage);
                let waited = Box::pin(self.wait_for_slot(waiting, &claim, now, passage)).await;
                if let Err(stop) = &waited {
                    // It was never sent, so it pays as for any failure of the gateway's own.
                    passage.ending.response = ResponseStatus::GatewayError;
                    if matches!(stop, Stop::Shed { .. }) {
                        gate.count_shed(claim.client.priority);
                    }
                }
                passage.slot = Some(waited?);
            }
        }
        Ok(())
    }

    /// For another attempt, after a `pause`. The claim's `max_wait` is what is left of it.
    pub async fn take_slot_again(
        &self,
        gate: &Arc<Gate>,
        claim: Claim,
        pause: Duration,
        passage: &mut Passage<'_>,
    ) -> Result<(), Stop> {
        let began = Instant::now();
        if !pause.is_zero() {
            self.wait_for(sleep_until(began + pause)).await?;
            passage.queued.iter_mut().for_each(|queued| queued.waited += pause);
        }
        let claim = Claim { max_wait: claim.max_wait - pause.as_secs_f64(), is_again: true, ..claim };
        passage.slot = Some(match gate.enter(claim, || self.most_waiting(), Instant::now()) {
            Entry::Slot(slot) => slot,
            Entry::Waiting(waiting) => self.wait_for_slot(waiting, &claim, Instant::now(), passage).await?,
        });
        Ok(())
    }

    /// Makes room for the next request, and tells the queue what this one has used.
    pub(super) fn release_slot(passage: &mut Passage) {
        if let Some(mut slot) = passage.slot.take() {
            slot.used = passage.ending.usage.as_ref().filter(|it| !it.is_estimate).map(|it| counted(&it.all_tokens()));
        }
    }

    async fn wait_for_slot(
        &self,
        mut waiting: Waiting,
        claim: &Claim,
        since: Instant,
        passage: &mut Passage<'_>,
    ) -> Result<Box<Slot>, Stop> {
        let deadline = since + Duration::try_from_secs_f64(claim.max_wait).unwrap_or_default();
        let slot = self.wait_for(tokio::time::timeout_at(deadline, waiting.slot())).await;
        waiting.has_given_up = matches!(slot, Err(Stop::ClientLeft));
        passage.queued.iter_mut().for_each(|queued| queued.waited += since.elapsed());
        slot?.unwrap_or(Err(Duration::ZERO)).map_err(|wait| Stop::Shed { retry: wait.as_millis() as Millis })
    }

    /// Gives up if the client leaves, or the gateway stops.
    async fn wait_for<T>(&self, work: impl Future<Output = T>) -> Result<T, Stop> {
        let (mut closing_time, grace) =
            (self.worker.gateway.closing_time.subscribe(), self.snapshot.settings.shutdown_timeout);
        let last_call = async {
            let closing_time = closing_time.wait_for(Option::is_some).await.ok().and_then(|time| *time);
            let closed = closing_time.and_then(|time| time.checked_sub(grace)).unwrap_or_else(Instant::now);
            sleep_until(closed + LAST_CALL.min(grace / 2)).await;
        };
        let waiting = async {
            tokio::select! {
                biased;
                done = work => Ok(done),
                () = last_call => Err(Stop::ShuttingDown),
            }
        };
        self.presence.while_there(pin!(waiting)).await.ok_or(Stop::ClientLeft)?
    }

    /// Those who wait must leave room for a request that would go before them to get in at all.
    fn most_waiting(&self) -> usize {
        let (settings, gateway) = (&self.snapshot.settings, &self.worker.gateway);
        let connections = settings.max_connections.min(gateway.most_clients);
        let is_crowded = gateway.metrics.connections.get() as usize > connections / 4 * 3;
        (settings.max_requests.min(if is_crowded { connections } else { usize::MAX }) / 4 * 3).max(1)
    }
}

fn claim(passage: &Passage, capacity: &CapacitySettings, gate: &Gate) -> Claim {
    let facts = &passage.facts;
    let (priority, max_wait) = capacity.class_of(facts);
    let caller = facts
        .account()
        .map_or_else(|| xxh3_64(facts.ip_key().as_bytes()), |it| xxh3_64_with_seed(it.id().as_bytes(), 1));
    let shared_by = capacity.share_by.as_ref().and_then(|field| value_of(field, facts));
    let id = shared_by.map_or(caller, |value| xxh3_64_with_seed(&value, 1));
    let weight = capacity.weight_from.as_ref().and_then(|field| value_of(field, facts));
    let weight = weight.and_then(|text| CapacitySettings::weight(str::from_utf8(&text).ok()?).ok()).unwrap_or(1.);
    let claim = Claim {
        client: ClientKey { priority, id },
        weight,
        max_wait: max_wait.as_secs_f64(),
        route: route(facts),
        model: 0,
        tokens: TokenCount::default(),
        affinity: Affinity::None,
        avoids: ServerSet::default(),
        is_again: false,
    };
    if passage.provider().is_some() { model_claim(passage, claim, id ^ caller.rotate_left(32), gate) } else { claim }
}

/// `home` tells the server whose cache the caller's calls share.
fn model_claim(passage: &Passage, claim: Claim, home: u64, gate: &Gate) -> Claim {
    let (facts, request) = (&passage.facts, passage.model_request.as_deref());
    let key = |name| gate.model_key(name, || cut_text(&facts.show(&Field::Model, name), LONGEST_MODEL_NAME));
    let model = facts.body.as_ref().and_then(|body| body.model()).map_or(0, key);
    let tokens = match facts.body.as_ref().and_then(|body| body.order.as_ref()) {
        Some(order) => counted(&order.estimate.tokens(DEFAULT_ASSUMED_OUTPUT)),
        None => {
            let length = facts.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<u32>().ok());
            TokenCount { input: length.filter(|_| model != 0).map_or(0., |bytes| f64::from(bytes / 4)), output: 0. }
        }
    };
    let is_bound =
        request.map_or_else(|| is_about_stored_context(facts.method(), facts.path()), |it| it.names_stored_context());
    let names = request.and_then(|it| it.previous_response.as_deref()).into_iter().chain(facts.path().split('/'));
    let affinity = match names.filter(|_| is_bound).find_map(|name| gate.server_of_context(name.as_bytes())) {
        Some(server) => Affinity::At(server),
        None if is_bound => Affinity::Stays(home),
        None => Affinity::Prefers(home),
    };
    // The time to the first token grows with the input.
    Claim { model, tokens, affinity, route: model ^ (tokens.input.max(256.).log2() as u64 * 2), ..claim }
}

fn counted(tokens: &Tokens) -> TokenCount {
    TokenCount { input: tokens.all_input().min(1 << 26) as f64, output: tokens.all_output().min(1 << 24) as f64 }
}

/// An account without a parent stands in for it, with its name and with its columns.
fn value_of<'f>(field: &Field, facts: &'f Facts) -> Option<Cow<'f, [u8]>> {
    match field {
        Field::AccountColumn(name) if name.starts_with(Account::PARENT) || own_name(name) == Account::PARENT => {
            facts.account()?.column_or_own(name).map(|value| value.as_bytes().into())
        }
        _ => facts.key_value(field).ok()?,
    }
}

/// The method, and the path without what looks like an ID. The lowest bit is left free.
fn route(facts: &Facts) -> u64 {
    let is_name = |segment: &&str| segment.len() <= 3 || !segment.bytes().any(|byte| byte.is_ascii_digit());
    let names =
        facts.path().split('/').take(4).filter(is_name).filter(|it| !it.bytes().all(|byte| byte.is_ascii_digit()));
    names.fold(facts.method().as_str().len() as u64, |hash, name| xxh3_64_with_seed(name.as_bytes(), hash)) << 1
}
