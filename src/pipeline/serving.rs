//! The environment of a running gateway.

use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, Response, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::door_options::DoorOptions;
use super::gateway::{Gateway, LocalSnapshot, Worker};
use super::live::Snapshot;
use super::passage::{Forwarded, Passage, Stop};
use super::readers;
use super::receipt::Receipt;
use super::running::Running;
use super::steps::Environment;
use super::to_the_end::{Presence, ToTheEnd};
use crate::accounts::Purpose;
use crate::counters::limiter::{ResponseStatus, Verdict};
use crate::fleet::Overrides;
use crate::models::Habits;
use crate::policy::algorithm::Millis;
use crate::policy::pricing::Usage;
use crate::policy::request::Facts;
use crate::telemetry::SpanContext;

/// What one request is served with: its worker, and the snapshot that was live when it came.
pub struct Serving {
    pub worker: Rc<Worker>,
    pub snapshot: LocalSnapshot,
    pub presence: Presence,
}

impl Serving {
    /// Starts a request's life, which goes on to its end even if the result is dropped.
    pub fn start<T, F: Future<Output = T> + 'static>(worker: &Rc<Worker>, life: impl FnOnce(Self) -> F) -> ToTheEnd<T> {
        worker
            .stragglers
            .see_through(|presence| life(Self { worker: worker.clone(), snapshot: worker.snapshot(), presence }))
    }

    /// Counts and logs what could not be read as a request, and has been answered with `status`.
    pub fn record_unparsable(worker: &Rc<Worker>, peer: IpAddr, status: StatusCode) {
        let serving = Self { worker: worker.clone(), snapshot: worker.snapshot(), presence: Presence::default() };
        let Snapshot { settings, rules, .. } = &**serving.snapshot;
        let mut passage = Passage::new(settings, rules, Facts::headless(peer, &settings.identity), DoorOptions::UNSEEN);
        passage.stop = Some(Stop::Malformed(status, String::new()));
        serving.record(&Receipt::of(&passage));
    }

    /// `headers` tell which trace the request belongs to.
    pub fn passage<'a>(&'a self, facts: Facts<'a>, options: DoorOptions, headers: &HeaderMap) -> Passage<'a> {
        let Snapshot { settings, rules, .. } = &**self.snapshot;
        let mut passage = Passage::new(settings, rules, facts, options);
        passage.span = settings.tracing.as_ref().and_then(|tracing| SpanContext::sample(headers, tracing.sample));
        passage
    }

    /// Gives `work` up if the client leaves.
    pub fn unless_left<F: Future>(&self, work: Pin<&mut F>) -> impl Future<Output = Result<F::Output, Stop>> {
        self.presence.unless_left(work).map(|output| output.ok_or(Stop::ClientLeft))
    }

    /// Goes on with `work` for a client that has left, unless the gateway is stopping.
    pub async fn until_shutdown<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut closing_time = self.worker.gateway.closing_time.subscribe();
        tokio::select! {
            done = work => Some(done),
            _ = closing_time.wait_for(Option::is_some) => None,
        }
    }

    /// Whether a stop has begun to cut off the requests that still run.
    pub fn is_past_closing_time(&self) -> bool {
        self.worker.gateway.closing_time.borrow().is_some_and(|time| time <= tokio::time::Instant::now())
    }

    /// Counts the answer of an attempt that another one will replace.
    pub fn count_superseded(&self, passage: &mut Passage) {
        let response = passage.forwarded.as_mut().and_then(|forwarded| forwarded.response.take());
        if let Some((upstream, (status, after))) = passage.upstream.zip(response) {
            self.snapshot.series.upstreams()[upstream].responded(status, after);
        }
    }

    /// Marks a request as forwarded. It is counted now and not by its receipt, since the rate of requests must not seem
    /// to fall when an upstream hangs.
    pub fn begin_forwarding(&self, passage: &mut Passage) {
        passage.forwarded = Some(Forwarded::default());
        self.worker.gateway.metrics.count(passage.decision());
    }

    /// Settles the held costs ahead of the request's end, so that the limit headers tell what they came to.
    pub async fn settle_costs(&self, passage: &mut Passage<'_>) {
        if passage.verdict.held().next().is_some() {
            self.close_instalments(passage).await;
            self.worker.limiter.settle_costs(&mut passage.verdict, &passage.ending).await;
            passage.costs_settled = Some(Instant::now());
            passage.running.iter().for_each(|running| running.note_paid(&passage.verdict));
        }
    }

    /// Tells how far a request has come, in case it runs for long. Call it before each wait in which it costs more.
    pub fn note_progress(&self, passage: &mut Passage) {
        let holds_cost = |verdict: &Verdict| verdict.held().any(|(_, charge)| !charge.tier.is_concurrency());
        // For the history alone, only what may cost more as it runs is worth the trouble.
        let is_metered =
            passage.settings.usage.is_some() || (passage.ending.usage.is_some() && !passage.labels.is_empty());
        if passage.running.is_none() && (is_metered || holds_cost(&passage.verdict)) {
            let decided = passage.decided.unwrap_or(passage.arrived);
            let tariff = passage.tariff().cloned();
            let running = Running::new(&passage.verdict, std::mem::take(&mut passage.labels), tariff, decided);
            passage.running = Some(self.worker.running.list(running));
        }
        if let Some(running) = &passage.running {
            let mut progress = running.progress.borrow_mut();
            (progress.ending, progress.status) = (passage.ending.clone(), passage.answered.map(|it| it.as_u16()));
            progress.server = passage.forwarded.as_ref().and_then(|forwarded| forwarded.server.clone());
        }
    }

    async fn close_instalments(&self, Passage { running, verdict, ending, .. }: &mut Passage<'_>) {
        if let Some(instalments) = running.as_ref().and_then(|running| running.instalments.as_deref()) {
            self.worker.limiter.close_instalments(instalments, verdict, ending).await;
        }
    }
}

impl Environment for Serving {
    fn admit(&self) -> Option<impl Sized> {
        struct Place<'a>(&'a AtomicUsize);
        impl Drop for Place<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        let (requests, most) = (&self.worker.gateway.requests, self.snapshot.settings.max_requests);
        requests.try_update(Relaxed, Relaxed, |count| (count < most).then_some(count + 1)).ok().map(|_| Place(requests))
    }

    /// A look-up may take half of the time until `deadline`, which leaves the rest to the counters.
    async fn identify(&self, facts: &mut Facts<'_>, deadline: Option<Instant>) -> Result<(), Stop> {
        let Some(accounts) = &self.snapshot.accounts else { return Ok(()) };
        let halfway = deadline.map(|deadline| deadline - deadline.saturating_duration_since(Instant::now()) / 2);
        self.unless_left(pin!(accounts.identify(facts, halfway.map(Instant::into_std), Purpose::Request))).await
    }

    fn ban(&self, facts: &Facts) -> Option<Millis> {
        self.worker.gateway.ban(facts)
    }

    fn overrides(&self) -> Option<&Overrides> {
        Some(&self.worker.gateway.fleet.overrides)
    }

    async fn usage(&self, passage: &Passage<'_>) -> Response<Bytes> {
        let Worker { gateway, limiter, .. } = &*self.worker;
        gateway.usage_readings.answer(limiter, &gateway.fleet.overrides, gateway.metering.history(), passage).await
    }

    fn habits(&self) -> Option<&Habits> {
        Some(&self.worker.gateway.habits)
    }

    fn judge(&self, verdict: &mut Verdict, deadline: Option<Instant>) -> impl Future<Output = ()> {
        self.worker.limiter.judge(verdict, deadline)
    }

    fn still_wanted(&self) -> Result<(), Stop> {
        if self.presence.has_left() { Err(Stop::ClientLeft) } else { Ok(()) }
    }

    async fn wait_for_turn(&self, passage: &mut Passage<'_>) -> Result<(), Stop> {
        let Gateway { metrics, closing_time, .. } = &*self.worker.gateway;
        let turn = Instant::now() + Duration::from_millis(passage.verdict.delay());
        // The request is counted already, so it passes early where its caller would stop waiting.
        let end = passage.options.deadline.map_or(turn, |deadline| deadline.min(turn));
        if passage.upstream.is_some() {
            self.note_progress(passage);
        }
        let mut closing_time = closing_time.subscribe();
        let waiting = async {
            tokio::select! {
                () = sleep_until(end) => Ok(()),
                _ = closing_time.wait_for(|time| time.is_some_and(|time| time <= turn)) => Err(Stop::ShuttingDown),
            }
        };
        metrics.queued_requests.inc();
        let waited = self.unless_left(pin!(waiting)).await;
        metrics.queued_requests.dec();
        waited?.inspect_err(|_| passage.ending.response = ResponseStatus::GatewayError)
    }

    async fn wait_for_room(&self, passage: &mut Passage<'_>, signed_in_to: Option<u64>) -> Result<(), Stop> {
        self.take_slot(passage, signed_in_to).await
    }

    async fn settle(&self, passage: &mut Passage<'_>) {
        Self::release_slot(passage);
        self.close_instalments(passage).await;
        let Passage { verdict, ending, decided, .. } = passage;
        self.worker.limiter.settle(verdict, ending).await;
        if let (ResponseStatus::GatewayError, Some(decided)) = (ending.response, decided) {
            Box::pin(self.worker.limiter.refund(verdict, decided.elapsed())).await;
        }
        self.worker.limiter.confirm(verdict);
    }

    fn record(&self, receipt: &Receipt) {
        let Worker { gateway, top, usage, .. } = &*self.worker;
        let Receipt { facts, rules, .. } = *receipt;
        readers::count(receipt, &gateway.metrics, &self.snapshot.series, &gateway.models);
        readers::log(receipt, self.snapshot.access_log.as_deref(), &self.snapshot.settings.log.fields, &gateway.spans);
        usage.record(receipt);
        top.record(facts, receipt.verdict, receipt.shed_by, rules);
        if let Some(verdict) = receipt.verdict {
            gateway.bans.note(verdict, rules, facts);
            gateway.notifier.notify(receipt, verdict);
            if let Some((.., Forwarded { model: Some(_), model_answered, .. })) = receipt.forwarded {
                let tokens = receipt.usage.map(Usage::all_tokens).unwrap_or_default();
                top.record_spending(facts, verdict, tokens, receipt.bill.map(|bill| bill.units), *model_answered);
            }
        }
    }
}
