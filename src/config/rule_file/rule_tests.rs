//! Reads the `tests` of a rule file. `offline/rule_tests` runs them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};
use serde_json::{Value, json};

use crate::config::declaration::{Declaration, declare, forbid_each};
use crate::config::diagnostics::{Place, quoted, suggestion};
use crate::config::rate::Period;
use crate::config::yaml::Entry;
use crate::config::{ConfigError, MAX_COUNT, Rate, notation};
use crate::policy::algorithm::Millis;
use crate::policy::request::{Account, Claims, column_name, request_head};
use crate::policy::rules::RuleSet;

const NAMES_OFFERED: usize = 100;

#[derive(Debug)]
pub struct RuleTest {
    /// In quotes.
    pub name: String,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Step {
    pub place: Place,
    /// A `wait` has none.
    pub request: Option<TestRequest>,
    pub schedule: Schedule,
    pub expected: Expectation,
}

/// When a step sends its requests.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub count: u64,
    pub duration: Millis,
    /// So many in so long.
    pace: (u64, Millis),
}

impl Schedule {
    fn spread(count: u64, duration: Millis) -> Self {
        Self { count, duration, pace: (count, duration) }
    }

    /// From the step's start.
    pub fn times(self) -> impl Iterator<Item = Millis> {
        (0..self.count).map(move |number| number.saturating_mul(self.pace.1) / self.pace.0)
    }
}

#[derive(Debug)]
pub struct TestRequest {
    pub head: Parts,
    pub body: Bytes,
    /// Where its connection comes from.
    pub ip: IpAddr,
    pub user: Option<String>,
    pub claims: Option<Arc<Claims>>,
    pub account: Option<Account>,
    /// The upstream's answer.
    pub status: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Allowed,
    Limited,
    Blocked,
}

impl Fate {
    pub const ALL: [(&str, Self); 3] =
        [("allowed", Self::Allowed), ("limited", Self::Limited), ("blocked", Self::Blocked)];
}

#[derive(Debug, Default)]
pub struct Expectation {
    /// How many requests meet each [`Fate`].
    pub counts: [Option<u64>; 3],
    /// Each of these rules refuses a request, and each refused request meets one of them.
    pub limited_by: Vec<String>,
}

declare! {
    pub struct TestFields {
        /// What the test shows.
        name: String = scalar(), required "a flood is refused";
        /// They run in order, and begin with empty counters.
        steps = StepFields::as_record().one_or_more(), required "[{request: {url: /}, expect: allowed}]";
    }

    struct StepFields {
        /// The request to send, or only its URL.
        request = either(text(), RequestFields::as_record());
        /// How many to send at once, or a rate such as 50/second.
        send = either(whole::<u64>(1..=MAX_COUNT), text()).with("default", 1);
        /// For how long to send.
        r#for: Duration = time(MILLISECOND);
        /// What becomes of all of them, or of how many.
        expect = either(choice(Fate::ALL), CountFields::as_record());
        /// Instead of a request: how much time passes.
        wait: Duration = time(MILLISECOND);
    }

    struct RequestFields {
        /// A path with any query, or a whole URL.
        url = text().with("default", "/");
        /// Its method.
        method: Method = parsed(method), default Method::GET;
        /// Where its connection comes from.
        ip: IpAddr = parsed(address), default Ipv4Addr::LOCALHOST.into();
        /// A list sends a header several times.
        headers = map_of(scalar().list());
        /// Text, or a map or a list that is sent as JSON.
        body = json(json!({}));
        /// The user, wherever the gateway takes that from.
        user: String = scalar();
        /// The claims of a verified token.
        claims = json(json!({"type": "object"}));
        /// An account's id and its other fields, or only the id. Its parent is written in the same way.
        account = json(json!({"type": ["object", "string"]}));
        /// The status that the upstream answers with.
        status: u16 = whole(100..=599), default 200;
    }

    struct CountFields {
        /// How many pass.
        allowed: u64 = whole(0..=MAX_COUNT);
        /// How many a limit refuses.
        limited: u64 = whole(0..=MAX_COUNT);
        /// How many are refused for any other cause.
        blocked: u64 = whole(0..=MAX_COUNT);
        /// The rules that refuse them.
        limited_by: Vec<String> = text().one_or_more(), default Vec::new();
    }
}

pub fn read(entry: Entry, warnings: &mut Vec<String>) -> Option<RuleTest> {
    let record = TestFields::record(entry)?;
    let (name, steps) = (record.name().get(), record.steps().read(|list| list.one_or_more(step)));
    let name = quoted(&name?);
    if steps.is_some() && record.steps().entry()?.find(&|step| step.has_field("expect")).is_none() {
        warnings.push(format!("{}: test {name} expects nothing, so it can't fail", entry.location()));
    }
    Some(RuleTest { name, steps: steps? })
}

impl RuleTest {
    /// The steps that name a rule which does not exist, and what to do about it.
    pub fn unknown_rules(&self, rules: &RuleSet) -> impl Iterator<Item = (&Place, ConfigError)> {
        let named = self.steps.iter().flat_map(|step| step.expected.limited_by.iter().map(|name| (&step.place, name)));
        named.filter(|(_, name)| rules.find(name).is_none()).map(|(place, name)| {
            let problem =
                format!("test {} expects a refusal by {}, but there is no such rule", self.name, quoted(name));
            let names: Vec<_> = rules.rules().iter().take(NAMES_OFFERED).map(|rule| &*rule.name).collect();
            (place, ConfigError::new(problem, suggestion(name, &names)))
        })
    }
}

fn step(entry: Entry) -> Option<Step> {
    let (record, place) = (StepFields::record(entry)?, entry.place());
    if record.wait().is_given() {
        forbid_each!(record.{request, send, r#for, expect}, "with wait", "give the wait a step of its own");
        let schedule = Schedule::spread(0, record.wait().get()?.as_millis() as Millis);
        return Some(Step { place, request: None, schedule, expected: Expectation::default() });
    }
    let (request, schedule) = (record.request().required("{url: /}").read(request), schedule(&record)?);
    let expected = record.expect().entry().map_or(Some(Expectation::default()), |it| expectation(it, schedule.count));
    Some(Step { place, request: Some(request?), schedule, expected: expected? })
}

fn schedule(record: &StepFields) -> Option<Schedule> {
    let duration = record.r#for().get().map_or(0, |duration| duration.as_millis() as Millis);
    let Some(send) = record.send().entry() else { return Some(Schedule::spread(1, duration)) };
    if !send.scalar().is_some_and(|text| text.contains('/') || text.to_lowercase().contains("per")) {
        return Some(Schedule::spread(send.number(1..=MAX_COUNT)?, duration));
    }
    let Rate { count: count @ 1.., period: Period::Span(period) } = send.parse(str::parse)? else {
        return send.expected("a rate above 0 whose window has a fixed length, such as 50/second or 100/day");
    };
    record.r#for().required("1m").get()?;
    let all = (u128::from(count) * u128::from(duration)).div_ceil(period.into());
    Some(Schedule { count: all.try_into().unwrap_or(u64::MAX), duration, pace: (count, period) })
}

fn expectation(entry: Entry, sent: u64) -> Option<Expectation> {
    if !entry.is_map() {
        let all = entry.choice(&Fate::ALL)?;
        return Some(Expectation {
            counts: Fate::ALL.map(|(_, fate)| (fate == all).then_some(sent)),
            limited_by: vec![],
        });
    }
    let record = CountFields::record(entry)?;
    if CountFields::names().iter().all(|name| record.get(name).is_none()) {
        return record.lacks("what is expected", "add a count, as in \"allowed: 60\"");
    }
    let counts = [record.allowed().get(), record.limited().get(), record.blocked().get()];
    Some(Expectation { counts, limited_by: record.limited_by().get() })
}

fn request(entry: Entry) -> Option<TestRequest> {
    let is_url = entry.scalar().is_some();
    let record = if is_url { RequestFields::default() } else { RequestFields::record(entry)? };
    let mut headers = record.headers().read(headers).unwrap_or_default();
    let body = record.body().read(|body| {
        if body.is_map() || body.is_list() {
            headers.try_entry(CONTENT_TYPE).ok()?.or_try_insert(HeaderValue::from_static("application/json")).ok()?;
            return Some(body.json().to_string());
        }
        body.text().map(str::to_owned)
    });
    if let Some(body) = &body {
        headers.try_insert(CONTENT_LENGTH, body.len().into()).ok()?;
    }
    let url = if is_url { Some(entry) } else { record.url().entry() };
    let head = request_head(record.method().get(), url.map_or(Some("/"), Entry::text)?, headers);
    let claims = record.claims().read(|claims| match claims.json() {
        Value::Object(all) => Some(Claims::given(all).into()),
        _ => claims.expected("a map, as in {sub: ann, plan: pro}"),
    });
    let (ip, user, status) = (record.ip().get(), record.user().get(), record.status().get());
    let account = record.account().read(account);
    match head {
        Ok(head) => {
            Some(TestRequest { head, body: body.unwrap_or_default().into(), ip, user, claims, account, status })
        }
        Err(fault) => {
            url.unwrap_or(entry).fail(fault.to_string(), "write it as in /search?q=a or https://example.com/")
        }
    }
}

fn headers(entry: Entry) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for header in entry.fields("a map, as in {x-tenant: acme}")? {
        let name = notation::header_name(header.name).map_err(|flaw| header.reject(flaw.problem, flaw.fix)).ok()?;
        header.each(|value| {
            let added = HeaderValue::from_bytes(value.text()?.as_bytes()).ok().map(|it| headers.try_append(&name, it));
            added.and_then(Result::ok).or_else(|| value.expected("text on one line"))
        })?;
    }
    Some(headers)
}

fn account(entry: Entry) -> Option<Account> {
    if !entry.is_map() {
        return entry.text().map(Account::named);
    }
    let (mut id, mut parent, mut columns) = (None, None, Vec::new());
    for field in entry.fields("a map")?.into_iter().filter(|field| !field.is_null()) {
        match &*column_name(field.name) {
            "id" => id = Some(field.text()?),
            Account::PARENT => parent = Some(account(field)?),
            name => columns.push((name.to_owned(), field.text()?)),
        }
    }
    let id = id.or_else(|| entry.fail("the account has no id", "add it, as in \"id: acme\""))?;
    let columns = columns.iter().map(|(name, value)| (name.as_str(), *value));
    Some(
        Account::with_columns(id, columns.chain(parent.as_ref().map(|it| (Account::PARENT, it.id()))))
            .under(parent.clone()),
    )
}

fn method(text: &str) -> Result<Method, ConfigError> {
    let invalid = |_| ConfigError::new(format!("invalid method {}", quoted(text)), "write one, such as POST");
    text.to_ascii_uppercase().parse().map_err(invalid)
}

fn address(text: &str) -> Result<IpAddr, ConfigError> {
    text.parse().map_err(|_| ConfigError::new(format!("invalid address {}", quoted(text)), "write it as in 192.0.2.7"))
}
