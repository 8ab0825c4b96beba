//! Every field of a rule file. The files beside this one read them, and check how they go together.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::{HeaderName, Uri};
use serde_json::json;

use super::rule_tests::TestFields;
use crate::config::declaration::{Declaration, declare};
use crate::config::diagnostics::quoted;
use crate::config::price_fields::{self, Backing};
use crate::config::shape::{self, ValueShape};
use crate::config::{ConfigError, MAX_COUNT, conditions, notation};
use crate::policy::OnFailure;
use crate::policy::algorithm::Algorithm;
use crate::policy::pricing::DEFAULT_ASSUMED_OUTPUT;
use crate::policy::request::Field;
use crate::policy::rules::IfMissing;

pub const MAX_THRESHOLDS: usize = 20;
const MAX_PERCENTAGE: u16 = 10_000;
const DEFAULT_SLOTS: u32 = 60;

/// What a rule's `action` says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RuleKind {
    Limit,
    Exempt,
    Block,
}

const ACTIONS: [(&str, RuleKind); 3] =
    [("limit", RuleKind::Limit), ("exempt", RuleKind::Exempt), ("block", RuleKind::Block)];

const IF_MISSING: [(&str, IfMissing); 3] =
    [("ip", IfMissing::Ip), ("skip", IfMissing::Skip), ("deny", IfMissing::Deny)];

const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowLog,
    Algorithm::SlidingWindowCounter,
    Algorithm::SlidingWindowRing { slots: DEFAULT_SLOTS },
];

declare! {
    pub struct RuleFileFields {
        /// Every rule that matches a request applies to it.
        rules = json(json!({"type": "array"})).with("items", RuleFields::as_record().named("rule"));
        /// They must pass before the rules go live.
        tests = json(json!({"type": "array"})).with("items", TestFields::as_record().named("test"));
        /// Rules that have had grants of credits, and are dropped or given another key on purpose.
        retired: Vec<String> = name().list(), default Vec::new();
    }

    pub struct RuleFields: LimitingFields {
        /// Unique among all rules.
        name: String = name(), required "per-ip";
        /// The requests that the rule applies to. Default: all.
        r#match = conditions::shape();
        /// The requests that it leaves out.
        unless = conditions::shape();
        /// What the rule does. block beats exempt.
        action: RuleKind = choice(ACTIONS), default RuleKind::Limit;
        /// Only log and measure what the rule would do.
        shadow: bool = boolean(), default false;
        /// Replaces the detail in the refusal.
        message: String = text();
        /// For descriptors: what an Envoy caller is told the limit is called.
        label: String = text();
        /// For descriptors: the names or labels of rules that a call under this rule is spared.
        replaces: Vec<String> = text().one_or_more(), default Vec::new();
        /// For descriptors: the rule refuses a call only if all of the call's rules with this flag do.
        quota_mode: bool = boolean(), default false;
    }

    /// Only a rule that limits has these.
    pub struct LimitingFields: TierFields {
        /// The first name of the rule, under which its counters and credits stay.
        renamed_from: String = name();
        /// Who shares a counter. Default: ip.
        key = either(field(), json!({"const": "global"})).one_or_more();
        /// What happens when a key field is absent or empty.
        if_missing: IfMissing = choice(IF_MISSING), default IfMissing::Ip;
        /// IPv4 addresses that share this many bits share a counter.
        ipv4_prefix: u8 = whole(1..=32), default 32;
        /// The same for IPv6. Default: identity.ipv6_prefix.
        ipv6_prefix: u8 = whole(1..=128);
        /// Default: token_bucket, or fixed_window for a month or with a timezone.
        algorithm: Algorithm = choice(ALGORITHMS.map(|algorithm| (algorithm.name(), algorithm)));
        /// leaky_bucket: how many of a burst pass at once, before the rest wait.
        nodelay: u64 = whole(1..=MAX_COUNT), default 1;
        /// sliding_window_ring: how finely the window is divided.
        slots: u32 = whole(2..=3_600), default DEFAULT_SLOTS;
        /// fixed_window: whose calendar a day, a week or a month follows.
        timezone = text().with("examples", ["Europe/Berlin"]);
        /// fixed_window: whether a day or a week follows the calendar, or is counted from 1970.
        align: bool = choice([("calendar", false), ("epoch", true)]), default false;
        /// Other limits or costs for some requests, on the same counter.
        overrides = OverrideFields::as_record().named("override").list();
        /// Charge only responses with these statuses.
        count_status: Vec<RangeInclusive<u16>> = statuses().one_or_more(), default Vec::new();
        /// How long a client stays refused once it has been refused.
        ban: Duration = time(10 * MILLISECOND);
        /// Whether all gateways share the counters, or each has its own.
        scope: bool = choice([("fleet", false), ("gateway", true)]), default false;
        /// What happens while Redis can't decide.
        on_failure: OnFailure = on_failure();
        /// The field that holds a client's own limit. Where it has a value, it beats limit and overrides.
        limit_from: Field = trusted_field();
        /// The requests that pass beyond the limit, and are counted for the invoice.
        overage = either(boolean(), conditions::shape()).with("default", false);
        /// Tell a webhook when a client reaches a share of its limit, once in each window.
        notify = NotifyFields::as_record();
        /// The day on which a monthly window begins, or the field that holds it.
        resets_on = either(whole::<u8>(1..=31), trusted_field()).with("default", 1);
        /// What a client gets in place of the 429 when its allowance is spent.
        response = ResponseFields::as_record();
    }

    pub struct OverrideFields: TierFields {
        /// The requests that it is for.
        when = conditions::shape(), required "{claim.plan: pro}";
    }

    /// What both a rule and an override can set.
    pub struct TierFields {
        /// N/WINDOW, or dollars as in $50/month. In an override, also unlimited.
        limit = text().with("examples", ["100/minute", "10/5s", "5000 per day", "$50/month"]);
        /// token_bucket: how many pass at once. Default: the limit's N.
        burst = either(whole::<u64>(1..=MAX_COUNT), text().with("pattern", r"^\$"));
        /// leaky_bucket: how many may wait their turn.
        queue: u64 = whole(0..=MAX_COUNT);
        /// Instead of a limit: how many requests may be in flight.
        concurrency: u64 = whole(1..=MAX_COUNT);
        /// Units per request, or how the response tells them.
        cost = cost();
    }

    pub struct CostFields {
        /// The response header that gives the cost.
        response_header: HeaderName = parsed(notation::header_name);
        /// A dotted path into a JSON answer, such as usage.credits.
        response_body: Box<str> = parsed(json_path);
        /// Held until the response, and charged if the response gives no cost.
        default: u64 = whole(1..=MAX_COUNT);
        /// The units that one token of each kind costs.
        tokens = price_fields::shape(Backing::Nothing);
        /// Patterns of models, with their weights. The first that fits applies.
        tokens_by_model = map_of(price_fields::shape(Backing::Nothing)).with("minProperties", 1);
        /// The tokens of output that are held for a call that sets no maximum.
        assume_output: u64 = whole(0..=MAX_COUNT), default DEFAULT_ASSUMED_OUTPUT;
    }

    pub struct NotifyFields {
        /// Percentages of the limit, as in [80%, 100%].
        at: Vec<u16> = threshold().one_or_more().with("maxItems", MAX_THRESHOLDS), required "[80%, 100%]";
        /// Where to POST.
        url: Uri = parsed(|text| Ok(notation::web_url(text)?.0)), required "http://billing.internal/quota";
    }

    pub struct ResponseFields {
        /// Its status.
        status: u16 = refusing_status(), default 429;
        /// Its headers.
        headers = map_of(scalar());
        /// Default: the usual problem document.
        body = text();
    }
}

fn statuses() -> ValueShape<RangeInclusive<u16>> {
    let class = shape::text().with("pattern", "^[1-5]([0-9]{2}|[xX]{2})$");
    shape::either(shape::whole::<u16>(100..=599), class).read_by(|entry| entry.parse(status_range)).named("statuses")
}

fn status_range(text: &str) -> Result<RangeInclusive<u16>, ConfigError> {
    match (text.parse(), text.to_ascii_lowercase().strip_suffix("xx").map(str::parse::<u16>)) {
        (Ok(status @ 100..600), _) => Ok(status..=status),
        (_, Some(Ok(class @ 1..=5))) => Ok(class * 100..=class * 100 + 99),
        _ => Err(ConfigError::new(
            format!("invalid status {}", quoted(text)),
            "write a status or a class, as in [401, 5xx]",
        )),
    }
}

/// A proxy that asks the decision service would take a 2xx for a pass, and a 304 can have no body.
fn refusing_status() -> ValueShape<u16> {
    shape::whole(300..=599).only(|&status| status != 304, "a status that can refuse a request, such as 402")
}

/// A field that the client can't choose.
pub fn trusted_field() -> ValueShape<Field> {
    let parse = |text: &str| match notation::field(text)? {
        field @ (Field::AccountColumn(_) | Field::Claim(_)) => Ok(field),
        _ => Err(ConfigError::new(
            format!("unusable field {}", quoted(text)),
            "name an account.* or claim.* field; a client must not be able to choose its own limit",
        )),
    };
    shape::parsed(parse).with("pattern", r"^(account|claim)\..+$").named("trusted_field")
}

fn threshold() -> ValueShape<u16> {
    shape::parsed(percentage).with("pattern", "^[1-9][0-9]* ?%$").named("threshold")
}

fn percentage(text: &str) -> Result<u16, ConfigError> {
    let number = text.strip_suffix('%').and_then(|number| number.trim_end().parse().ok());
    number.filter(|number| (1..=MAX_PERCENTAGE).contains(number)).ok_or_else(|| {
        ConfigError::new(
            format!("invalid threshold {}", quoted(text)),
            "write a whole percentage of the limit, as in 80%",
        )
    })
}

fn cost() -> ValueShape {
    let sources: [&[&str]; 5] = [
        &["response_header", "default"],
        &["response_body", "default"],
        &["tokens"],
        &["tokens_by_model"],
        &["assume_output"],
    ];
    let record = CostFields::as_record().with("anyOf", sources.map(|names| json!({"required": names})));
    shape::either(shape::whole::<u64>(1..=MAX_COUNT), record).named("cost")
}

fn json_path(text: &str) -> Result<Box<str>, ConfigError> {
    if text.split('.').any(|name| name.is_empty() || name == "$" || name.contains(['[', ']'])) {
        let fix = "write names with dots between them, as in usage.credits or items.0.cost";
        return Err(ConfigError::new(format!("invalid path {}", quoted(text)), fix));
    }
    Ok(text.into())
}
