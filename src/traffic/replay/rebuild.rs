//! Turns a line of a log back into as much of its request as the log tells.

use http::header::{HOST, REFERER, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};

use crate::request::{Facts, Field, Identity};
use crate::rules::{Rule, RuleSet};
use crate::traffic::common_format::combined_headers;
use crate::traffic::record::{Flaw, Format, Record};

pub struct Rebuilder<'a> {
    identity: &'a Identity,
    /// Whether any rule reads a header. Most don't, and copying them would be most of the work.
    needs_headers: bool,
    headers: HeaderMap,
}

impl<'a> Rebuilder<'a> {
    pub fn new(rules: &RuleSet, identity: &'a Identity) -> Self {
        let mut fields = rules.rules().iter().flat_map(Rule::fields);
        let needs_headers = fields.any(|field| matches!(field, Field::Host | Field::Header(_)));
        Self { identity, needs_headers, headers: HeaderMap::new() }
    }

    pub fn with_facts<T>(&mut self, record: &Record, look: impl FnOnce(&Facts) -> T) -> Result<T, Flaw> {
        let method = Method::from_bytes(record.method).map_err(|_| Flaw::Request)?;
        let uri = Uri::try_from(&*record.path_and_query()).map_err(|_| Flaw::Request)?;
        let user = record.user.as_deref().map(String::from_utf8_lossy);
        if self.needs_headers {
            self.restore_headers(record);
        }
        Ok(look(&Facts::new(&method, &uri, &self.headers, record.ip, self.identity).with_user(user.as_deref())))
    }

    fn restore_headers(&mut self, record: &Record) {
        self.headers.clear();
        self.set(HOST, record.host());
        if let Field::Header(name) = &self.identity.user {
            self.set(name.clone(), record.user.as_deref());
        }
        if let Format::Common { rest } = record.format {
            let [referer, agent] = combined_headers(rest);
            self.set(REFERER, referer.as_deref());
            self.set(USER_AGENT, agent.as_deref());
        }
    }

    fn set(&mut self, name: HeaderName, value: Option<&[u8]>) {
        if let Some(value) = value.and_then(|value| HeaderValue::from_bytes(value).ok()) {
            self.headers.insert(name, value);
        }
    }
}
