//! Some request fields exist only if the configuration gives them a source. This finds what reads one without it.
//!
//! Such a field is missing from every request. A key would quietly become the address, a block would stop nobody, and
//! an invoice would have no customer. So a gateway refuses it, and the tools that only answer questions warn.

use super::diagnostics::{ConfigError, Faults};
use super::settings::{Settings, UpstreamSettings};
use super::yaml::Entry;
use crate::policy::request::Field;
use crate::policy::rules::{Condition, Limiting, Rule};

/// The fields of our files whose values are the names of request fields. In a condition, those are the keys.
const NAMING_FIELDS: [&str; 9] =
    ["key", "fields", "limit_from", "resets_on", "by", "from", "user", "share_by", "weight_from"];

/// What must be set up before requests have some of their fields.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldSource {
    User,
    Tokens,
    Accounts,
    Certificates,
    ModelApi,
    Prices,
    Descriptors,
}

/// What a field is read from.
#[derive(Clone, Copy)]
enum Traffic<'a> {
    /// HTTP requests at any door, and calls about descriptors.
    All,
    Http,
    /// The requests that the proxy sends to this upstream.
    To(&'a UpstreamSettings),
}

impl FieldSource {
    /// What keeps every request from having `field`.
    pub fn missing_for(field: &Field, settings: &Settings) -> Option<Self> {
        Self::missing_in(Traffic::All, field, settings)
    }

    /// What is wrong while it is missing, and how to set it up.
    pub fn lack_and_fix(self) -> (&'static str, &'static str) {
        match self {
            Self::User => (
                "nothing says where the user comes from",
                "if a proxy in front sets X-User-Id, pass --user header.x-user-id or set identity.user to that; for \
                 users with tokens, set identity.jwt",
            ),
            Self::Tokens => (
                "no tokens are verified",
                "set identity.jwt, as in \"jwt: {jwks: URL, audience: NAME}\", or PENSTOCK_JWT_SECRET",
            ),
            Self::Accounts => {
                ("there are no accounts", "set identity.accounts, as in \"accounts: {key: header.x-api-key}\"")
            }
            Self::Certificates => ("clients are not asked for a certificate", "set tls.client_ca"),
            Self::ModelApi => (
                "its requests go to no model API",
                "give the upstream \"api: openai\", anthropic or gemini in the configuration",
            ),
            Self::Prices => (
                "there are no prices",
                "add \"prices: {catalogue: FILE}\" to the configuration, or list the models under prices.models",
            ),
            Self::Descriptors => (
                "it meets no calls about descriptors",
                "read a field of an HTTP request; a meter can count descriptors once decisions is set",
            ),
        }
    }

    fn missing_in(traffic: Traffic, field: &Field, settings: &Settings) -> Option<Self> {
        let source = match settings.identity.source_of(field) {
            Field::User => Self::User,
            Field::Claim(_) => Self::Tokens,
            Field::Account | Field::AccountColumn(_) => Self::Accounts,
            Field::CertSubject | Field::CertSan => Self::Certificates,
            Field::Model => Self::ModelApi,
            Field::Domain | Field::DescriptorKeys | Field::Descriptor(_) => Self::Descriptors,
            Field::Ip
            | Field::Host
            | Field::Method
            | Field::Path
            | Field::Param(_)
            | Field::Header(_)
            | Field::Query(_)
            | Field::Cookie(_)
            | Field::Body(_) => return None,
        };
        (!source.is_set_up(traffic, settings)).then_some(source)
    }

    fn is_set_up(self, traffic: Traffic, settings: &Settings) -> bool {
        // A caller of the decision service can send a certificate and a model's call, but none of that is proxied.
        let has_callers = settings.decisions.is_some() && !matches!(traffic, Traffic::To(_));
        match (self, traffic) {
            (Self::User, _) => settings.identity.user.is_some(),
            (Self::Tokens, _) => settings.identity.jwt.is_some(),
            (Self::Accounts, _) => settings.accounts.is_some(),
            (Self::Certificates, _) => settings.has_client_ca || has_callers,
            (Self::ModelApi, Traffic::To(upstream)) => upstream.model_api.is_some(),
            // With no upstream, the model is read from any body.
            (Self::ModelApi, _) => {
                let upstreams = &settings.upstreams;
                has_callers || upstreams.is_empty() || upstreams.iter().any(|upstream| upstream.model_api.is_some())
            }
            (Self::Prices, _) => settings.prices.is_some(),
            (Self::Descriptors, _) => has_callers && matches!(traffic, Traffic::All),
        }
    }
}

/// Holds everything that reads request fields against settings that have no other fault.
pub struct FieldCheck<'a> {
    settings: &'a Settings,
    /// Whether a missing source is an error, and not a warning.
    refuses: bool,
    /// For the first reader of each missing source.
    warnings: Vec<(FieldSource, String)>,
}

impl<'a> FieldCheck<'a> {
    pub fn new(settings: &'a Settings, refuses: bool) -> Self {
        Self { settings, refuses, warnings: Vec::new() }
    }

    pub fn warnings(self) -> impl Iterator<Item = String> + use<> {
        self.warnings.into_iter().map(|(_, warning)| warning)
    }

    pub fn user_flag(&mut self, faults: &mut Faults) {
        let Some(field) = &self.settings.identity.user else { return };
        if let Some(source) = FieldSource::missing_for(field, self.settings)
            && let Some(flaw) = self.refusal(source, &format!("--user reads {field}"), None)
        {
            faults.add_unplaced(flaw);
        }
    }

    /// `top` is the document that the settings were read from.
    pub fn configuration(&mut self, top: Entry) {
        let settings = self.settings;
        let at = |path: &[&str]| path.iter().try_fold(top, |entry, name| entry.field(name));
        let items = |path: &[&str]| at(path).and_then(|list| list.each(Some)).unwrap_or_default();

        // `--user` may have replaced it.
        let user = at(&["identity", "user"]).filter(|entry| {
            settings.identity.user.as_ref().is_some_and(|user| entry.scalar().is_some_and(|text| spells(text, user)))
        });
        if let Some(entry) = user {
            self.reader(entry, "identity.user", Traffic::All, &settings.identity.user);
        }
        if let Some((entry, accounts)) = at(&["identity", "accounts"]).zip(settings.accounts.as_ref()) {
            let fields = accounts.key.iter().chain(accounts.public.iter().flat_map(Condition::fields));
            self.reader(entry, "identity.accounts", Traffic::Http, fields);
        }
        for (entry, upstream) in items(&["upstreams"]).into_iter().zip(&settings.upstreams) {
            let unmetered = upstream.model_api.iter().flat_map(|api| &api.unmetered).flat_map(Condition::fields);
            let fields = upstream.condition.fields().chain(unmetered).chain(upstream.fields());
            self.reader(entry, &format!("upstream {}", upstream.name), Traffic::To(upstream), fields);
        }
        if let Some((entry, decisions)) = at(&["decisions"]).zip(settings.decisions.as_ref()) {
            self.reader(entry, "decisions.set_headers", Traffic::All, decisions.set_headers.fields());
        }
        if let Some(entry) = at(&["log"]) {
            self.reader(entry, "log.fields", Traffic::All, &settings.log.fields);
        }
        let meters = settings.usage.iter().flat_map(|usage| &usage.meters);
        for (entry, meter) in items(&["usage", "meters"]).into_iter().zip(meters) {
            self.reader(
                entry,
                &format!("meter {}", meter.name),
                Traffic::All,
                meter.matching.fields().chain(&meter.by),
            );
        }
    }

    /// A rule for descriptors is left alone: without callers it meets nothing, and so decides nothing wrongly.
    pub fn rule(&mut self, entry: Entry, rule: &Rule) {
        if rule.is_for_descriptors() {
            return;
        }
        let reader = format!("rule {}", rule.name);
        self.reader(entry, &reader, Traffic::Http, rule.fields());
        let token_costs =
            || rule.limiting().into_iter().flat_map(Limiting::costs).filter_map(|cost| cost.tokens.as_ref());
        let cost = entry.find(&|it| it.name == "cost" && (it.has_field("tokens") || it.has_field("tokens_by_model")));
        let (limit, is_set_up) =
            (entry.field("limit").unwrap_or(entry), |it: FieldSource| it.is_set_up(Traffic::Http, self.settings));
        if token_costs().next().is_some() && !is_set_up(FieldSource::ModelApi) {
            self.report(FieldSource::ModelApi, &format!("{reader} counts tokens"), cost.unwrap_or(limit));
        } else if token_costs().any(|prices| prices.table.is_none()) && !is_set_up(FieldSource::Prices) {
            self.report(FieldSource::Prices, &format!("{reader} has a limit in dollars"), limit);
        }
    }

    /// Reports the first of `fields` for each source that is missing, where `entry` names it.
    fn reader<'f>(&mut self, entry: Entry, name: &str, traffic: Traffic, fields: impl IntoIterator<Item = &'f Field>) {
        let mut reported = Vec::new();
        for field in fields {
            let source = FieldSource::missing_in(traffic, field, self.settings);
            let Some(source) = source.filter(|source| !reported.contains(source)) else { continue };
            reported.push(source);
            let mention = entry.find(&|it| match it.scalar() {
                Some(text) if NAMING_FIELDS.contains(&it.name) && spells(text, field) => true,
                _ => spells(it.name, field),
            });
            self.report(source, &format!("{name} reads {field}"), mention.unwrap_or(entry));
        }
    }

    fn report(&mut self, source: FieldSource, reading: &str, entry: Entry) {
        if let Some(ConfigError { problem, fix }) = self.refusal(source, reading, Some(entry)) {
            entry.fail::<()>(problem, fix);
        }
    }

    /// The error, unless a warning is all that is wanted.
    fn refusal(&mut self, source: FieldSource, reading: &str, entry: Option<Entry>) -> Option<ConfigError> {
        let (lack, fix) = source.lack_and_fix();
        if self.refuses {
            return Some(ConfigError::new(format!("{reading}, but {lack}"), fix));
        }
        if self.warnings.iter().all(|(known, _)| *known != source) {
            let place = entry.map(|entry| entry.location() + ": ").unwrap_or_default();
            self.warnings.push((source, format!("{place}{reading}, but {lack}, so serve would refuse it; {fix}")));
        }
        None
    }
}

fn spells(text: &str, field: &Field) -> bool {
    text.parse::<Field>().is_ok_and(|named| named == *field)
}
