//! Turns a request's body into facts, where a rule, a usage meter or the upstream needs them.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, UPGRADE};
use http::{HeaderMap, Method};

use crate::body::{self, BodyError, Limits};
use crate::config::{ModelApi, ServerSettings, Settings, UpstreamSettings};
use crate::models::{self, CallClass, CallKind, ModelRequest, Provider};
use crate::policy::pricing::{Candidate, Order, PriceList, Seller, Tariff};
use crate::policy::request::{BodyFacts, Facts, Field, TokenUse};
use crate::policy::rules::{BodyNeeds, RuleSet};

/// What is to be read of one request's body.
pub(super) struct Inspection<'a> {
    needs: BodyNeeds<'a>,
    upstream: Option<&'a UpstreamSettings>,
    /// Set if the path is that of a call that can be metered.
    kind: Option<&'static CallKind>,
    call: TokenUse,
    must_be_empty: bool,
    asks_for_usage: bool,
    /// The body has no stated length, and the call could not go to another server without it.
    must_be_kept: bool,
    pub limits: Limits,
}

impl<'a> Inspection<'a> {
    /// Tells `facts` what is known without the body. `None` if nothing more is needed.
    pub fn plan(
        rules: &'a RuleSet,
        settings: &'a Settings,
        upstream: Option<&'a UpstreamSettings>,
        facts: &mut Facts,
    ) -> Option<Box<Self>> {
        let model_api = upstream.and_then(|upstream| upstream.model_api.as_ref());
        let provider = model_api.map(|it| models::provider(it.api));
        let (kind, call) = match model_api {
            Some(model_api) => classify(model_api, facts),
            None if upstream.is_some() => (None, TokenUse::Free),
            None => (None, facts.body.as_ref().map_or(TokenUse::Unknown, |known| known.call)),
        };
        let mut needs = BodyNeeds::default();
        needs.add_rules(rules, facts, call);
        for meter in settings.usage.iter().flat_map(|usage| &usage.meters) {
            needs.add_meter(&meter.matching, &meter.by, facts, call);
        }
        if settings.keeps_history() && facts.account().is_some() {
            needs.add_wish_for_tokens(call);
        }
        needs.add_fields(upstream.iter().flat_map(|upstream| upstream.fields()), true);
        needs.add_fields(settings.log.fields.iter().filter(|_| settings.log.access.is_some()), false);
        let asks_for_usage = needs.tokens || upstream.is_some_and(|upstream| upstream.has_capacity);
        let is_pool = upstream.is_some_and(UpstreamSettings::is_pool);
        if let Some(upstream) = upstream.filter(|_| model_api.is_some() && facts.method() == Method::POST) {
            let renames = upstream.servers.iter().any(|server| !server.renames.is_empty());
            if is_pool || renames {
                needs.add_wish_for_tokens(call);
            }
            // A quota is learnt for each model.
            if kind.is_some() || (renames && call == TokenUse::Free) {
                let is_enforced = renames || upstream.condition.fields().any(|field| *field == Field::Model);
                needs.add_fields([&Field::Model].into_iter(), is_enforced);
            }
        }
        let must_be_kept = is_pool && kind.is_some() && !facts.headers().contains_key(CONTENT_LENGTH);
        if let Some(unmetered) = model_api.and_then(|it| it.unmetered.as_ref())
            && needs.has_token_rule
            && call != TokenUse::Free
        {
            needs.add_fields(unmetered.fields(), false);
        }
        let must_be_empty = needs.has_token_rule && provider.is_some_and(|it| is_free_only_if_empty(it, facts));

        if !provider.map_or(upstream.is_none(), |provider| provider.names_model_in_body(facts.path())) {
            (needs.model, needs.model_is_enforced) = (false, false);
        }
        if model_api.is_some() || needs.has_token_rule {
            let model = provider.and_then(|provider| provider.model_in_path(facts.path()));
            // Until its body is read, a call can't be metered.
            let call = if kind.is_some() { TokenUse::Unmeterable } else { call };
            facts.body = Some(Box::new(BodyFacts { model: model.map(Box::from), call, ..BodyFacts::default() }));
        }
        let limits = Limits::of(settings);
        (needs.is_any() || must_be_empty).then(|| {
            Box::new(Self { needs, upstream, kind, call, must_be_empty, asks_for_usage, must_be_kept, limits })
        })
    }

    /// False if the request can do without a body that is hard to keep.
    pub fn requires_body(&self) -> bool {
        self.is_enforced() || self.must_be_kept
    }

    /// False if only shadow rules need the body. They never cause a refusal.
    pub fn is_enforced(&self) -> bool {
        let needs = &self.needs;
        let checks_emptiness = self.must_be_empty && needs.has_live_token_rule;
        needs.fields_are_enforced || needs.model_is_enforced || needs.tokens_are_enforced || checks_emptiness
    }

    /// Adds to `facts` what the body says, and returns the model call whose tokens are to be counted.
    pub fn read(
        &self,
        facts: &mut Facts,
        body: &Bytes,
        prices: Option<PriceList>,
    ) -> Result<Option<ModelRequest>, BodyError> {
        let (needs, headers) = (&self.needs, facts.headers());
        let Some(content) = excuse(body::decode(headers, body, self.limits), self.is_enforced())? else {
            return Ok(None);
        };
        let model_api = self.upstream.and_then(|upstream| upstream.model_api.as_ref());
        let provider = model_api.map(|it| models::provider(it.api));
        let model_is_in_body = provider.is_none_or(|provider| provider.names_model_in_body(facts.path()));
        let known = facts.body.get_or_insert_default();
        if !needs.paths.is_empty() {
            let fields = body::fields(headers, &content, &needs.paths);
            known.fields = excuse(fields, needs.fields_are_enforced)?.unwrap_or_default();
        }

        let (mut request, is_enforced) = (None, needs.model_is_enforced || needs.tokens_are_enforced);
        match self.kind.zip(model_api) {
            Some((kind, model_api)) if needs.tokens || needs.model => {
                let call = ModelRequest::read(kind, headers, &content).and_then(|mut request| {
                    if needs.tokens && self.asks_for_usage && model_api.ask_for_usage {
                        request.ask_for_usage(self.limits)?;
                    }
                    Ok(request)
                });
                request = excuse(call, is_enforced)?;
                if model_is_in_body {
                    known.model = request.as_ref().and_then(|request| request.order.model.clone());
                }
            }
            None if needs.tokens || needs.model => {
                known.model = excuse(model_named_in(headers, &content), is_enforced && model_api.is_some())?.flatten();
            }
            _ => {}
        }

        let mut request = request.filter(|request| needs.tokens && !request.is_background);
        match &mut request {
            Some(request) => self.place(mem::take(&mut request.order), provider, prices, known),
            None if self.call == TokenUse::Unknown && known.model.is_some() => {
                self.place(Order::default(), None, prices, known)
            }
            None => {}
        }
        let call = match (&request, model_api) {
            (Some(_), _) => TokenUse::Metered,
            (None, Some(model_api)) if self.call != TokenUse::Free || (self.must_be_empty && !body.is_empty()) => {
                unmeterable(model_api, facts)
            }
            (None, _) => self.call,
        };
        facts.body.get_or_insert_default().call = call;
        Ok(request)
    }

    /// Says who may answer the order, and at what price.
    fn place(&self, order: Order, provider: Option<&dyn Provider>, prices: Option<PriceList>, known: &mut BodyFacts) {
        let order = Arc::new(Order {
            model: known.model.clone(),
            candidates: candidates(self.upstream, known.model()),
            fast_is_priority: provider.is_some_and(|provider| provider.fast_is_priority()),
            ..order
        });
        known.tariff = prices.map(|list| Tariff::new(list, order.clone()).map(Arc::new));
        known.order = Some(order);
    }
}

/// One for each of the upstream's servers, in their order. A door that knows no upstream gets one of which nothing is
/// known.
pub fn candidates(upstream: Option<&UpstreamSettings>, model: Option<&str>) -> Vec<Candidate> {
    let Some(upstream) = upstream else {
        return vec![Candidate { seller: Seller::default(), model: model.map(Box::from) }];
    };
    let api = upstream.model_api.as_ref().map(|it| models::provider(it.api).catalogue_id());
    let candidate = |server: &ServerSettings| Candidate {
        seller: Seller { provider: server.provider.as_deref().map(Box::from), url: Some(server.whole_url()), api },
        model: model.map(|model| server.renamed(model).unwrap_or(model).into()),
    };
    upstream.servers.iter().map(candidate).collect()
}

fn classify(model_api: &ModelApi, facts: &Facts) -> (Option<&'static CallKind>, TokenUse) {
    let class_at = |path| models::provider(model_api.api).classify(facts.method(), path);
    match class_at(facts.path()) {
        class if facts.readings().any(|reading| class_at(reading.path) != class) => (None, TokenUse::Unmeterable),
        CallClass::Metered(kind) => (Some(kind), TokenUse::Metered),
        CallClass::Free if !facts.headers().contains_key(UPGRADE) => (None, TokenUse::Free),
        CallClass::Free | CallClass::Unmeterable => (None, unmeterable(model_api, facts)),
    }
}

/// Some servers take any request with a body for a POST.
fn is_free_only_if_empty(provider: &'static dyn Provider, facts: &Facts) -> bool {
    let class_of = |method| provider.classify(method, facts.path());
    let may_cost = facts.method() == Method::OPTIONS || matches!(class_of(&Method::POST), CallClass::Metered(_));
    may_cost && class_of(facts.method()) == CallClass::Free
}

/// A path that servers read in two ways is never taken for `unmetered`, since one of them may lead to a model.
fn unmeterable(model_api: &ModelApi, facts: &Facts) -> TokenUse {
    let is_listed = model_api.unmetered.as_ref().is_some_and(|unmetered| unmetered.matches(facts));
    match models::provider(model_api.api).classify(&Method::POST, facts.path()) {
        _ if is_listed && facts.readings().count() == 1 => TokenUse::Free,
        CallClass::Metered(_) if facts.headers().contains_key(UPGRADE) => TokenUse::WebSocket,
        _ => TokenUse::Unmeterable,
    }
}

pub(super) fn model_named_in(headers: &HeaderMap, content: &Bytes) -> Result<Option<Box<str>>, BodyError> {
    let body = BodyFacts { fields: body::fields(headers, content, &["model"])?, ..BodyFacts::default() };
    let model = body.key_value("model").map_err(|_| BodyError::Repeated("model".into()))?;
    Ok(model.map(|model| String::from_utf8_lossy(&model).into()))
}

/// Passes an error on only if it is to refuse the request.
pub(super) fn excuse<T>(result: Result<T, BodyError>, is_enforced: bool) -> Result<Option<T>, BodyError> {
    if is_enforced { result.map(Some) } else { Ok(result.ok()) }
}
