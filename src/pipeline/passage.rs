//! One request on its way through the steps.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::descriptors::{DescriptorAsk, DescriptorPlan, DescriptorVerdict, assess_descriptors};
use super::door_options::DoorOptions;
use super::inspection::{Inspection, excuse, model_named_in};
use super::likely_costs::hold_likely_costs;
use super::routing::{Route, route};
use super::running::Listed;
use crate::body::{self, BodyError, Limits, Reservation};
use crate::config::{Settings, UpstreamSettings};
use crate::counters::SHORT_RETRY;
use crate::counters::limiter::{Ending, Verdict};
use crate::fleet::Overrides;
use crate::models::{self, Habits, ModelRequest, Provider};
use crate::policy::algorithm::Millis;
use crate::policy::pricing::{PriceList, Tariff, Usage};
use crate::policy::request::Facts;
use crate::policy::rules::{Assessment, CustomResponse, Denial, RuleIndexes, RuleSet};
use crate::telemetry::{Decision, Queued, Scheme, SpanContext};
use crate::upstream::{Slot, UpstreamError};
use crate::usage::Label;

/// All that is known of a request so far. Its door makes it, and each step adds to it.
pub struct Passage<'a> {
    pub settings: &'a Settings,
    pub rules: &'a RuleSet,
    pub facts: Facts<'a>,
    /// Empty unless the call is about descriptors.
    pub asks: &'a [DescriptorAsk<'a>],
    pub options: DoorOptions,
    /// Set if the request is traced.
    pub span: Option<SpanContext>,
    /// Only the span reads it, so a door need not work it out for a request that has none.
    pub scheme: Scheme,
    pub arrived: Instant,

    /// Its index in the settings.
    pub upstream: Option<usize>,
    /// Set if a model call's tokens are to be counted, until it is forwarded.
    pub model_request: Option<Box<ModelRequest>>,
    /// For the fields that were copied from the body.
    body_memory: Reservation,

    /// Until the request is decided, that of one which no rule applies to.
    pub verdict: Verdict,
    pub decided: Option<Instant>,
    /// What the usage meters count it under, once it is decided.
    pub labels: SmallVec<[Label; 1]>,
    descriptors: DescriptorPlan,
    /// `None` while the request passes.
    pub stop: Option<Stop>,

    /// Set once it waits for its turn or its upstream, if it has anything to account for meanwhile.
    pub(super) running: Option<Listed>,
    pub queued: Option<Queued>,
    /// Its room at an upstream that has a queue.
    pub slot: Option<Box<Slot>>,
    pub forwarded: Option<Forwarded>,
    pub ending: Ending,
    /// When the held costs were settled, if that was before the request's end.
    pub costs_settled: Option<Instant>,
    /// The status that the client got, where `stop` does not tell it.
    pub answered: Option<StatusCode>,
}

/// What became of a request at its upstream.
#[derive(Default)]
pub struct Forwarded {
    /// The status of its response, or of the 502 or 504 in its place, and how long that took.
    pub response: Option<(StatusCode, Duration)>,
    /// The response broke off after its head.
    pub broke_off: bool,
    /// Set if the call's tokens are counted.
    pub model: Option<Box<str>>,
    /// The server that it was last sent to, if that has a name or is a model API's.
    pub server: Option<Rc<str>>,
    /// That server does not take the key that the gateway has for it.
    pub key_was_rejected: bool,
    /// The provider has answered the call to its end, and with success. So the model exists.
    pub model_answered: bool,
}

/// Why the gateway answers a request itself. The text is what its client is told.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    /// The verdict says why.
    #[error("This request is not allowed.")]
    Denied,
    #[error("The gateway answers this request itself.")]
    Answered(Box<Response<Bytes>>),
    #[error("{1}")]
    Malformed(StatusCode, String),
    #[error(transparent)]
    Body(#[from] BodyError),
    #[error("The gateway has too many requests in flight.")]
    Overloaded,
    #[error("No service is set up for this request.")]
    NoUpstream,
    #[error("No model of this name is served here.")]
    UnknownModel,
    /// `retry` is how long it would have had to wait, as far as that is known.
    #[error("The service is overloaded, and has no room for this request.")]
    Shed { retry: Millis },
    #[error("The gateway is shutting down before this request's turn.")]
    ShuttingDown,
    #[error("The connection was closed before this request's turn.")]
    ClientLeft,
    #[error("{}", .0.for_client())]
    Upstream(UpstreamError),
}

impl<'a> Passage<'a> {
    pub fn new(settings: &'a Settings, rules: &'a RuleSet, facts: Facts<'a>, options: DoorOptions) -> Self {
        Self {
            settings,
            rules,
            facts,
            asks: &[],
            options,
            span: None,
            scheme: Scheme::default(),
            arrived: Instant::now(),
            upstream: None,
            model_request: None,
            body_memory: Reservation::default(),
            verdict: Verdict::default(),
            decided: None,
            labels: SmallVec::new(),
            descriptors: DescriptorPlan::default(),
            stop: None,
            running: None,
            queued: None,
            slot: None,
            forwarded: None,
            ending: Ending::default(),
            costs_settled: None,
            answered: None,
        }
    }

    pub fn passes(&self) -> bool {
        self.stop.is_none()
    }

    pub fn has_waited(&self) -> bool {
        self.verdict.delay() > 0 || self.queued.is_some_and(|queued| !queued.waited.is_zero())
    }

    pub fn body_limits(&self) -> Limits {
        Limits::of(self.settings)
    }

    /// The status that the client gets. For a request that passes and is not forwarded, 200.
    pub fn status(&self) -> StatusCode {
        self.answered.unwrap_or_else(|| match &self.stop {
            None => StatusCode::OK,
            Some(Stop::Denied) => {
                let denial = self.verdict.denial.as_ref().map_or(StatusCode::FORBIDDEN, Denial::status);
                self.custom_response().map_or(denial, |custom| custom.status)
            }
            Some(Stop::Answered(response)) => response.status(),
            Some(Stop::Malformed(status, _)) => *status,
            Some(Stop::Body(error)) => error.status(),
            Some(Stop::Overloaded | Stop::ShuttingDown) => StatusCode::SERVICE_UNAVAILABLE,
            Some(Stop::Shed { .. }) => {
                self.provider().map_or(StatusCode::SERVICE_UNAVAILABLE, |it| it.overloaded_status())
            }
            Some(Stop::NoUpstream | Stop::UnknownModel) => StatusCode::NOT_FOUND,
            Some(Stop::ClientLeft) => StatusCode::BAD_REQUEST,
            Some(Stop::Upstream(failure)) => failure.status(),
        })
    }

    /// How long the client should wait, if waiting can help.
    pub fn retry(&self) -> Option<Millis> {
        match self.stop.as_ref()? {
            Stop::Denied => self.verdict.retry(),
            Stop::Shed { retry } => Some(SHORT_RETRY.max(*retry)),
            // Nothing tells how long the trouble will last, and another gateway may well have room now.
            _ => (self.status() == StatusCode::SERVICE_UNAVAILABLE).then_some(SHORT_RETRY),
        }
    }

    /// What the gateway did with the request, in the words of the metrics and the log.
    pub(super) fn decision(&self) -> Decision {
        let of_refusal = |status| match status {
            StatusCode::TOO_MANY_REQUESTS => Decision::Limited,
            StatusCode::FORBIDDEN | StatusCode::UPGRADE_REQUIRED => Decision::Blocked,
            StatusCode::SERVICE_UNAVAILABLE => Decision::Unavailable,
            _ => Decision::Invalid,
        };
        match (&self.stop, self.decided.map(|_| &self.verdict)) {
            (
                Some(Stop::Overloaded | Stop::Shed { .. } | Stop::ShuttingDown | Stop::Body(BodyError::OutOfMemory)),
                _,
            ) => Decision::Unavailable,
            (Some(Stop::Answered(response)), _) if response.status().is_success() => Decision::Allowed,
            (Some(Stop::Answered(response)), _) => of_refusal(response.status()),
            (_, None) => Decision::Invalid,
            (_, Some(Verdict { denial: Some(denial), .. })) => of_refusal(denial.status()),
            (_, Some(verdict)) if verdict.exempting.is_empty() || verdict.entries().next().is_some() => {
                Decision::Allowed
            }
            (_, Some(_)) => Decision::Exempt,
        }
    }

    pub fn refusing_rules(&self) -> RuleIndexes {
        match &self.verdict.denial {
            Some(Denial::Limited) | None => self.verdict.violated(),
            Some(denial) => denial.rules().into(),
        }
    }

    /// The `response` of the rule that refused, if it applies to this refusal.
    pub fn custom_response(&self) -> Option<&'a CustomResponse> {
        let (charge, standing) = self.verdict.refuser()?;
        self.rules.rules().get(charge.rule)?.limiting()?.billing.response_to(standing)
    }

    pub fn upstream_settings(&self) -> Option<&'a UpstreamSettings> {
        self.settings.upstreams.get(self.upstream?)
    }

    /// Set if the request goes to a model API.
    pub fn provider(&self) -> Option<&'static dyn Provider> {
        Some(models::provider(self.upstream_settings()?.model_api.as_ref()?.api))
    }

    /// The prices of a model call in dollars: those of a budget, or else the configuration's.
    pub(super) fn tariff(&self) -> Option<&Arc<Tariff>> {
        let configured = self.facts.body.as_ref()?.tariff.as_ref().and_then(|tariff| tariff.as_ref().ok());
        let mut budgets = self.verdict.entries().filter(|(charge, _)| charge.unit().is_money());
        budgets.find_map(|(charge, _)| Some(&charge.token_pricing()?.tariff)).or(configured)
    }

    /// One for each of `asks`, in order.
    pub fn descriptor_verdicts(&self) -> impl Iterator<Item = DescriptorVerdict> {
        self.descriptors.verdicts(&self.verdict).take(self.asks.len())
    }

    /// What the meters and the history count the request under. Of several descriptors, each meter takes the first that it matches.
    fn usage_labels(&self) -> SmallVec<[Label; 1]> {
        let of_descriptor = |meter, ask: &DescriptorAsk| {
            Label::of(meter, &Facts::of_descriptor(&ask.descriptor, &self.settings.identity))
        };
        let label = |meter| match self.asks {
            [] => Label::of(meter, &self.facts),
            asks => asks.iter().find_map(|ask| of_descriptor(meter, ask)),
        };
        let of_history = Some(&self.facts).filter(|_| self.settings.keeps_history()).and_then(Label::of_account);
        self.settings.usage.iter().flat_map(|usage| &usage.meters).filter_map(label).chain(of_history).collect()
    }

    pub fn asks_for_usage(&self) -> bool {
        let Self { facts, .. } = self;
        self.settings.usage_endpoint.as_ref().is_some_and(|endpoint| {
            // Behind another proxy, a path that servers read in two ways could pass uncharged, and lead somewhere else.
            facts.has_head() && endpoint.path == facts.path() && (self.options.routes || facts.readings().count() == 1)
        })
    }

    /// Whether the request may be for one of the upstreams, as far as its head tells.
    pub fn has_upstream(&mut self) -> bool {
        route(&self.settings.upstreams, &mut self.facts, false) != Route::Nowhere
    }

    /// Chooses the upstream, as far as the head tells.
    pub(super) fn route(&mut self) -> Route {
        self.take_route(false)
    }

    /// Chooses it by the model that the body names, if there is a body.
    pub(super) fn route_by_model(&mut self, body: Option<&Bytes>) -> Result<Route, BodyError> {
        if let Some(body) = body {
            let content = body::decode(self.facts.headers(), body, self.body_limits())?;
            self.facts.body.get_or_insert_default().model = model_named_in(self.facts.headers(), &content)?;
        }
        Ok(self.take_route(true))
    }

    fn take_route(&mut self, has_model: bool) -> Route {
        let upstreams = if self.options.routes { &self.settings.upstreams[..] } else { &[] };
        let route = route(upstreams, &mut self.facts, has_model);
        self.upstream = match route {
            Route::To(upstream) | Route::ByModel(upstream) | Route::UnknownModel(upstream) => Some(upstream),
            Route::Nowhere => None,
        };
        route
    }

    pub(super) fn check_route(&self, route: Route) -> Result<(), Stop> {
        let adds_headers =
            |upstream: &UpstreamSettings| upstream.all_set_headers().any(|it| it.fixed().next().is_some());
        match self.upstream_settings() {
            None if self.options.routes => Err(Stop::NoUpstream),
            Some(_) if matches!(route, Route::UnknownModel(_)) => Err(Stop::UnknownModel),
            // A server answers TRACE with the request, which would show the client what `set_headers` has added.
            Some(upstream) if self.facts.method() == Method::TRACE && adds_headers(upstream) => {
                Err(Stop::Malformed(StatusCode::METHOD_NOT_ALLOWED, "TRACE is not passed on to this service.".into()))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn plan_inspection(&mut self) -> Option<Box<Inspection<'a>>> {
        self.facts
            .has_head()
            .then(|| Inspection::plan(self.rules, self.settings, self.upstream_settings(), &mut self.facts))?
    }

    pub(super) fn inspect(
        &mut self,
        inspection: &Inspection,
        body: &Bytes,
        prices: Option<PriceList>,
    ) -> Result<(), BodyError> {
        self.model_request = inspection.read(&mut self.facts, body, prices)?.map(Box::new);
        // A call that never reaches its provider uses nothing.
        self.ending.usage = self.model_request.is_some().then(Usage::default);
        let copied = self.facts.body.as_ref().map_or(0, |body| body.size());
        excuse(self.body_memory.grow(copied, inspection.limits), inspection.is_enforced()).map(drop)
    }

    /// Gives the verdict its charges.
    pub(super) fn assess(&mut self, overrides: Option<&Overrides>, habits: Option<&Habits>) {
        self.labels = self.usage_labels();
        self.facts.body.iter_mut().for_each(|body| body.has_stated_cost = self.options.cost.is_some());
        let mut assessment;
        match self.asks {
            [] => assessment = self.options.assess(self.rules, &self.facts),
            asks => {
                (assessment, self.descriptors) =
                    assess_descriptors(self.rules, asks, &self.settings.identity, self.options)
            }
        }
        if let Some(overrides) = overrides {
            overrides.apply(&mut assessment.charges);
        }
        if let Some((request, habits)) = self.model_request.as_mut().zip(habits) {
            request.habit_key = hold_likely_costs(&mut assessment.charges, &self.facts, habits);
        }
        if !self.labels.is_empty() {
            self.options.price_unlimited(&mut assessment, self.rules);
            let note = (!assessment.charges.is_empty()).then(|| Label::note(&self.labels));
            assessment.charges.iter_mut().for_each(|charge| charge.note.clone_from(&note));
        }
        self.verdict = assessment.into();
    }

    /// Fails if the verdict is a denial.
    pub(super) fn conclude(&mut self) -> Result<(), Stop> {
        self.decided = Some(Instant::now());
        if self.verdict.passes() { Ok(()) } else { Err(Stop::Denied) }
    }

    /// For a request that the rules never get to see.
    pub(super) fn deny(&mut self, denial: Denial) -> Result<(), Stop> {
        self.labels = self.usage_labels();
        self.verdict = Assessment::from(denial).into();
        self.conclude()
    }
}
