//! Seeded properties of the parsers and the matcher, on the library's own code.

use std::net::{IpAddr, Ipv4Addr};

use http::{HeaderMap, HeaderValue, Method, Uri};
use ipnet::IpNet;
use penstock::internals::{
    self, AddressSet, Assessment, Denial, Diagnostics, Ending, Facts, Identity, Loaded, OfflineLimiter, PathPattern,
    Rate, Readings, ResponseStatus, RuleSet, Sources, TextSet,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::harness::Folder;

const PATH_PIECES: &[&str] =
    &["/", "/", "/", "a", "B", ".", "..", "%2e", "%2F", "%2f", "%", "%FF", ";", "é", "*", "{x}"];
const RATE_PIECES: &[&str] = &["0", "7", "99999999999", "_", ".", ",", "/", " per ", "k", "r", "ms", "m", "month", "é"];
const YAML_PIECES: &[&str] = &[
    "rules:", "\n", "\n  ", "\n  - ", "name: a", "limit: ", "1/s", "match: ", "token: ", "{", "}", "[", "]", ", ",
    "&a ", "*a", "<<: ", "\"", "é", "\t", "---", "|", "#", "? ", "\u{2028}",
];

/// The first is valid only as a `match`.
const CONDITIONS: &[&str] = &[
    "{}",
    "{path: /**}",
    "{path: /a}",
    "{path: /a/*}",
    "{path: ['/{x}/b', /]}",
    "{path: '/{x}/*', method: POST}",
    "{user: [ann, bob]}",
    "{user: 'a*'}",
    "[{query.q: 1}, {path: /b}]",
    "{ip: 192.0.2.0/31}",
];
const EFFECTS: &[&str] = &[
    "action: block",
    "action: exempt",
    "limit: 2/s",
    "limit: 3/s, ban: 2s, key: global",
    "limit: 1/s, key: user, if_missing: deny, algorithm: fixed_window",
    "limit: 2/s, key: [query.q, path], if_missing: skip",
    "limit: 1/s, count_status: 401, algorithm: sliding_window_log",
    "limit: 2/s, algorithm: leaky_bucket, queue: 3",
    "limit: 4/s, overrides: [{when: {path: /a/*}, cost: 3}, {when: {user: bob}, limit: 9/m}]",
    "concurrency: 1",
];
const TARGETS: &[&str] = &["/", "/a", "/A/b", "/b?q=1", "/b?q=1&q=2", "/a/../b", "/c%2Fb?q=2", "/a/b/c"];

fn made_of(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    vec(select(pieces), 0..most).prop_map(|pieces| pieces.concat())
}

/// The fields of a rule, less its name.
fn rule() -> impl Strategy<Value = String> {
    (select(CONDITIONS), proptest::option::weighted(0.2, select(&CONDITIONS[1..])), select(EFFECTS)).prop_map(
        |(matching, unless, effect)| match unless {
            Some(unless) => format!("match: {matching}, unless: {unless}, {effect}"),
            None => format!("match: {matching}, {effect}"),
        },
    )
}

#[derive(Clone, Debug)]
struct Request {
    method: Method,
    target: Uri,
    headers: HeaderMap,
    peer: IpAddr,
    status: u16,
    /// Since the request before.
    gap: u64,
}

impl Request {
    fn facts<'a>(&'a self, identity: &'a Identity) -> Facts<'a> {
        Facts::new(&self.method, &self.target, &self.headers, self.peer, identity)
    }
}

prop_compose! {
    fn request()(
        method in select(vec![Method::GET, Method::POST]),
        target in select(TARGETS),
        users in vec(select(&["ann", "bob", "eve"][..]), 0..3),
        host in 0..3u8,
        status in select(&[200, 401][..]),
        gap in 0..300u64,
    ) -> Request {
        let headers = users.into_iter().map(|user| ("x-user-id".parse().unwrap(), HeaderValue::from_static(user)));
        let peer = Ipv4Addr::new(192, 0, 2, host).into();
        Request { method, target: Uri::from_static(target), headers: headers.collect(), peer, status, gap }
    }
}

fn load(text: &str) -> Result<Loaded, Diagnostics> {
    let folder = Folder::with("rules.yaml", text);
    internals::load(&Sources { rules: Some(folder.path("rules.yaml")), ..Sources::default() })
}

fn users_by_header() -> Identity {
    Identity { user: Some("header.x-user-id".parse().unwrap()), ..Identity::default() }
}

/// Shadow rules are named so as to sort between the live ones.
fn rule_set(live: &[String], shadow: &[String]) -> RuleSet {
    let live = live.iter().enumerate().map(|(n, fields)| format!("{{name: r{n}, {fields}}}"));
    let shadow = shadow.iter().enumerate().map(|(n, fields)| format!("{{name: r{n}s, shadow: true, {fields}}}"));
    load(&format!("rules: [{}]", live.chain(shadow).collect::<Vec<_>>().join(", "))).unwrap().rules
}

/// All that the answers to these requests are made from.
fn answers(rules: &RuleSet, requests: &[Request]) -> Vec<String> {
    let (limiter, identity, mut now) = (OfflineLimiter::new(), users_by_header(), 1_700_000_000_000);
    let name = |index: &usize| &*rules.rules()[*index].name;
    let answer = |request: &Request| {
        now += request.gap;
        let mut verdict = limiter.decide(rules.assess(&request.facts(&identity)), now);
        let standings: Vec<_> = verdict.limits().map(|(charge, _, it)| (name(&charge.rule), it)).collect();
        let [refuser, headline] =
            [verdict.refuser(), verdict.headline()].map(|it| it.map(|(charge, _)| name(&charge.rule)));
        let denial = verdict.denial.as_ref().map(|it| (it.status(), it.rules().iter().map(name).collect::<Vec<_>>()));
        let (is_exempt, waits) = (!verdict.exempting.is_empty(), (verdict.delay(), verdict.retry()));
        let answer = format!("{denial:?} {is_exempt} {waits:?} {headline:?} {standings:?} {refuser:?}");
        limiter.settle(&mut verdict, &Ending::of(ResponseStatus::Answered(request.status)), now);
        answer
    };
    requests.iter().map(answer).collect()
}

fn glob_by_definition(pattern: &[u8], text: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'*', rest @ ..] => (0..=text.len()).any(|skipped| glob_by_definition(rest, &text[skipped..])),
        [b'\\', literal @ b'*', rest @ ..] | [literal, rest @ ..] => {
            text.first() == Some(literal) && glob_by_definition(rest, &text[1..])
        }
    }
}

fn behind_proxy(header: &'static str, line: &[u8]) -> IpAddr {
    let proxy = IpAddr::from(Ipv4Addr::LOCALHOST);
    let trusted_proxies = [IpNet::from(proxy)].into_iter().collect();
    let identity = Identity { trusted_proxies, client_ip_header: header.parse().unwrap(), ..Identity::default() };
    let headers = [(identity.client_ip_header.clone(), HeaderValue::from_bytes(line).unwrap())];
    identity.client_address(proxy, &headers.into_iter().collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn adding_any_shadow_rule_changes_no_answer(
        live in vec(rule(), 0..4), shadow in vec(rule(), 1..4), requests in vec(request(), 40),
    ) {
        prop_assert_eq!(answers(&rule_set(&live, &shadow), &requests), answers(&rule_set(&live, &[]), &requests));
    }

    #[test]
    fn the_index_finds_what_trying_every_rule_does(conditions in vec(select(CONDITIONS), 0..9), request in request()) {
        let blocks: Vec<_> = conditions.iter().map(|condition| format!("match: {condition}, action: block")).collect();
        let (rules, identity) = (rule_set(&blocks, &[]), users_by_header());
        let facts = request.facts(&identity);
        let applies = |index: &usize| facts.readings().any(|reading| rules.rules()[*index].applies(reading));
        let found = if let Some(Denial::Blocked(by)) = rules.assess(&facts).denial { by.to_vec() } else { Vec::new() };
        prop_assert_eq!(found, (0..blocks.len()).filter(applies).collect::<Vec<_>>());
    }

    #[test]
    fn explain_names_the_counters_that_are_charged(rules in vec(rule(), 0..5), request in request()) {
        let (rules, identity) = (rule_set(&rules, &[]), users_by_header());
        let facts = request.facts(&identity);
        let Assessment { denial, charges, exempting, .. } = rules.assess(&facts);
        if denial.is_none() && exempting.is_empty() {
            let counters = rules.explain(&facts).into_iter().flat_map(|it| it.counter.into_iter().chain(it.also));
            let charged: Vec<_> = charges.iter().map(|charge| (charge.client.to_string(), charge.cost)).collect();
            prop_assert_eq!(counters.map(|counter| (counter.id, counter.cost)).collect::<Vec<_>>(), charged);
        }
    }

    #[test]
    fn a_resolved_path_has_no_empty_or_dot_segments(path in made_of(PATH_PIECES, 12)) {
        let resolved = Readings::of(&path).resolved;
        let is_clean = resolved.split('/').skip(1).all(|segment| !matches!(segment, "" | "." | ".."));
        prop_assert!(resolved == "/" || resolved.starts_with('/') && is_clean, "{resolved}");
        // The extra slash takes it off the fast path.
        let slow = format!("/{path}");
        prop_assert_eq!(Readings::of(&path), Readings::of(&slow));
        _ = PathPattern::parse(&path);
    }

    #[test]
    fn globs_match_as_defined(pattern in made_of(&["a", "b", "*", "*", "\\"], 6), text in made_of(&["a", "b", "*"], 7)) {
        let mut set = TextSet::default();
        set.insert(pattern.as_bytes());
        prop_assert_eq!(set.contains(text.as_bytes()), glob_by_definition(pattern.as_bytes(), text.as_bytes()));
    }

    #[test]
    fn an_address_set_holds_what_its_ranges_do(ranges in vec((any::<u8>(), 25..=32u8), 0..8)) {
        let address = |host| IpAddr::from([192, 0, 2, host]);
        let ranges: Vec<_> = ranges.into_iter().map(|(host, prefix)| IpNet::new(address(host), prefix).unwrap()).collect();
        let set: AddressSet = ranges.iter().copied().collect();
        for address in (0..=255).map(address) {
            prop_assert_eq!(set.contains(address), ranges.iter().any(|range| range.contains(&address)));
        }
    }

    #[test]
    fn nothing_that_a_client_writes_hides_what_its_proxy_appends(
        written in made_of(&["\"", "\\", ",", ";", " ", "for=", "[", "]", ":", "198.51.100.1", "é"], 12),
    ) {
        let client = IpAddr::from([192, 0, 2, 1]);
        prop_assert_eq!(behind_proxy("x-forwarded-for", format!("{written}, {client}").as_bytes()), client);
        prop_assert_eq!(behind_proxy("forwarded", format!("{written}, for=\"{client}:1\"").as_bytes()), client);
        _ = (behind_proxy("x-forwarded-for", written.as_bytes()), behind_proxy("forwarded", written.as_bytes()));
    }

    #[test]
    fn any_text_is_a_rate_in_range_or_gets_a_fix(count in made_of(RATE_PIECES, 4), window in made_of(RATE_PIECES, 4)) {
        match format!("{count}/{window}").parse::<Rate>() {
            Ok(rate) => prop_assert!((1..=1_000_000_000_000).contains(&rate.count)),
            Err(flaw) => prop_assert!(!flaw.fix.is_empty()),
        }
    }

    #[test]
    fn any_file_loads_or_gets_an_error_with_a_place(text in made_of(YAML_PIECES, 24)) {
        if let Err(errors) = load(&text) {
            prop_assert!(errors.to_string().contains("rules.yaml:"), "{errors}");
        }
    }
}

/// A megabyte of each would take hours if anything were quadratic.
#[test]
fn long_inputs_finish() {
    let long = |piece: &str| piece.repeat(1_000_000 / piece.len());
    assert_eq!(Readings::of(&(long("/a%2F") + &long("/.."))).resolved, "/");
    let mut globs = TextSet::default();
    globs.insert(format!("{}*b*", "*a".repeat(100)).as_bytes());
    assert!(!globs.contains(long("a").as_bytes()));
    for piece in ["127.0.0.1,", "\\\"", "for=127.0.0.1;,"] {
        let line = long(piece);
        assert!(["forwarded", "x-forwarded-for"].iter().all(|it| behind_proxy(it, line.as_bytes()).is_loopback()));
    }
    assert!(
        format!("1/{}", long("1d")).parse::<Rate>().is_err() && format!("1/{}", long("x")).parse::<Rate>().is_err()
    );
}
