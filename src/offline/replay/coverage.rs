//! Which fields each log has, and so which rules can't be replayed faithfully.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use foldhash::HashSet;
use http::HeaderName;

use super::rebuild::WaitingRequest;
use crate::offline::format::header_of;
use crate::offline::request::{Headers, LoggedRequest};
use crate::policy::algorithm::{Algorithm, Limit, Millis};
use crate::policy::request::{Field, Identity, is_fingerprint};
use crate::policy::rules::{Condition, Limiting, Patterns, Rule, Test};

/// A log can name any number of fields.
const MOST_ADDED: usize = 1_000;
const SECOND: Millis = 1_000;
/// An error of a second matters to a limit that frees its whole capacity in less than this.
const SHORTEST_SPAN: Millis = 10 * SECOND;

/// What any line of one log has had.
#[derive(Default)]
pub struct Coverage {
    path: PathBuf,
    has_requests: bool,
    whole_seconds: bool,
    user: bool,
    account: bool,
    account_columns: bool,
    query: bool,
    all_headers: bool,
    headers: HashSet<HeaderName>,
    redacted_headers: HashSet<HeaderName>,
    /// Those of `log.fields`.
    added: HashSet<Field>,
    fingerprinted: HashSet<Field>,
}

impl Coverage {
    pub fn of(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn note(&mut self, request: &LoggedRequest, headers: &Headers, kept: &WaitingRequest) {
        let account = kept.account();
        for (field, values) in kept.fields.iter().take(MOST_ADDED.saturating_sub(self.added.len())) {
            self.added.insert(field.clone());
            self.fingerprinted.extend(values.iter().any(is_fingerprint).then(|| field.clone()));
        }
        self.has_requests = true;
        self.whole_seconds |= request.whole_seconds;
        self.user |= request.user.is_some();
        self.account |= account.is_some();
        self.account_columns |= account.is_some_and(|account| account.columns().next().is_some());
        self.query |= request.has_query;
        self.all_headers |= headers.is_complete;
        self.headers.extend(headers.values.keys().cloned());
        self.redacted_headers.extend(headers.redacted.iter().cloned());
        if request.gateway.is_some() {
            let fields = [Field::Path, Field::Host, Field::User, Field::Account];
            let values =
                [Some(&request.target), request.host.as_ref(), request.user.as_ref(), request.account.as_ref()];
            let hidden = fields.into_iter().zip(values).filter(|(_, value)| value.is_some_and(is_fingerprint));
            self.fingerprinted.extend(hidden.map(|(field, _)| field));
        }
    }

    fn lacking(&self, rule: &Rule, identity: &Identity) -> BTreeSet<String> {
        let absent = rule.fields().filter(|field| !self.has(field, identity)).map(Field::to_string);
        let hidden = rule.conditions().flat_map(Condition::tests).filter(|test| self.hides_from(test, identity));
        let mut lacking: BTreeSet<_> =
            absent.chain(hidden.map(|test| format!("{} before redaction", test.field))).collect();
        lacking.extend(rule.limiting().and_then(beyond_any_log).map(str::to_owned));
        lacking
    }

    fn has(&self, field: &Field, identity: &Identity) -> bool {
        let source = identity.source_of(field);
        match source {
            _ if self.user && identity.names_user(field) => true,
            Field::Ip | Field::Method => true,
            Field::Path | Field::Param(_) => !self.fingerprinted.contains(&Field::Path),
            Field::Host if self.fingerprinted.contains(source) => false,
            _ if self.added.contains(source) => true,
            Field::Query(_) => self.query,
            Field::Account => self.account,
            Field::AccountColumn(_) => self.account_columns,
            _ => header_of(source).is_some_and(|name| {
                !self.redacted_headers.contains(&name) && (self.all_headers || self.headers.contains(&name))
            }),
        }
    }

    /// A fingerprint can be compared with an exact value, but not with a pattern.
    fn hides_from(&self, test: &Test, identity: &Identity) -> bool {
        let has_globs = matches!(&test.patterns, Patterns::Texts(texts) if texts.has_partial_globs());
        match &test.field {
            field if identity.names_user(field) => has_globs && self.fingerprinted.contains(&Field::User),
            field @ (Field::Account | Field::AccountColumn(_)) => self.fingerprinted.contains(field),
            field => has_globs && self.added.contains(field) && self.fingerprinted.contains(field),
        }
    }
}

/// Each way in which the logs fall short of what `rule` needs.
pub fn warnings(logs: &[Coverage], rule: &Rule, identity: &Identity) -> Vec<String> {
    let logs: Vec<_> = logs.iter().filter(|log| log.has_requests).collect();
    let name = |some: &[&Coverage]| match some {
        _ if some.len() == logs.len() => "the log".to_owned(),
        [first, _, ..] => format!("{} (and {} more)", first.path.display(), some.len() - 1),
        _ => some.iter().map(|log| log.path.display().to_string()).collect(),
    };
    let mut by_lack = BTreeMap::<_, Vec<_>>::new();
    for log in &logs {
        by_lack.entry(Vec::from_iter(log.lacking(rule, identity)).join(", ")).or_default().push(*log);
    }
    by_lack.remove("");
    let mut warnings: Vec<_> = by_lack
        .iter()
        .map(|(lack, logs)| format!("rule {} needs what {} lacks: {lack}", rule.name, name(logs)))
        .collect();

    let coarse: Vec<_> = logs.iter().copied().filter(|log| log.whole_seconds).collect();
    if !coarse.is_empty() && rule.tiers().filter_map(|tier| tier.allowance.limit()).any(needs_fractions) {
        warnings.push(format!(
            "the clock of {} is too coarse for rule {}: it has whole seconds, so each second's requests seem to come \
             at once, and the refusals are not those of real traffic",
            name(&coarse),
            rule.name
        ));
    }
    warnings
}

fn needs_fractions(limit: &Limit) -> bool {
    let window = limit.window.length();
    if limit.algorithm == Algorithm::FixedWindow {
        return !window.is_multiple_of(SECOND);
    }
    u128::from(window) * u128::from(limit.capacity) < u128::from(SHORTEST_SPAN) * u128::from(limit.rate)
}

fn beyond_any_log(rule: &Limiting) -> Option<&'static str> {
    if rule.tier.allowance.limit().is_none() {
        Some("which requests were in flight together")
    } else if rule.costs().any(|cost| cost.tokens.is_some()) {
        Some("the tokens of each call, so it counts none")
    } else {
        rule.tier.terms.response_costs.then_some("the response that gives the cost")
    }
}
