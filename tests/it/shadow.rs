//! Shadow rules are measured, and change no answer.

use fastrand::Rng;

use crate::harness::{Reply, Store, clear_of_the_hour, on_both_stores};

on_both_stores!(
    no_shadow_rule_changes_an_answer,
    a_shadow_rule_reports_what_it_would_refuse,
    a_shadow_ban_never_becomes_real
);

const KEYS: [&str; 4] = ["ip", "user", "global", "[user, path]"];
const LIVE: [&str; 6] = [
    "limit: 6/day",
    "limit: 5/hour, algorithm: fixed_window, cost: 2",
    "limit: 4/hour, algorithm: sliding_window_log, ban: 1h",
    "limit: 7/hour, algorithm: sliding_window_counter",
    "limit: 3/hour, algorithm: sliding_window_ring, count_status: [401]",
    "limit: 20/day, cost: {response_header: x-cost, default: 2}",
];
const STRICT: [&str; 8] = [
    "limit: 1/hour, ban: 1h",
    "limit: 1/minute, algorithm: leaky_bucket, queue: 4",
    "concurrency: 1",
    "action: block",
    "action: exempt",
    "key: cookie.absent, if_missing: deny, limit: 9/hour",
    "key: query.twice, limit: 9/hour",
    "key: user, limit: 1/day, count_status: [2xx]",
];

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

/// All of an answer that does not depend on the time.
fn gist(reply: &Reply) -> impl PartialEq + std::fmt::Debug + use<> {
    let headers = ["x-ratelimit-limit", "x-ratelimit-remaining", "ratelimit-policy"];
    let policies = (reply.status == 429).then(|| reply.json()["violated-policies"].clone());
    (reply.status, headers.map(|name| reply.headers.get(name).cloned()), policies)
}

async fn no_shadow_rule_changes_an_answer(store: Store) {
    const CASES: usize = 24;
    let mut rng = Rng::with_seed(7);
    let (mut live, mut shadows) = ("rules:\n".to_owned(), String::new());
    for case in 0..CASES {
        let rule = |name: &str, fields: &str| {
            format!("- {{name: {name}-{case}, match: {{header.x-case: {case}}}, {fields}}}\n")
        };
        let counting = |rng: &mut Rng| format!("key: {}, {}", pick(rng, &KEYS), pick(rng, &LIVE));
        for name in &["b", "d"][..rng.usize(..=2)] {
            live += &rule(name, &counting(&mut rng));
        }
        shadows += &rule("a", &format!("shadow: true, {}", STRICT[case % STRICT.len()]));
        shadows += &rule("c", &format!("shadow: true, {}", counting(&mut rng)));
    }
    let start = async |rules: &str| store.setup(rules).config("headers: [x-ratelimit, ietf]").start().await;
    let gateways = [start(&live).await, start(&format!("{live}{shadows}")).await];

    for case in 0..CASES {
        clear_of_the_hour().await;
        for step in 0..12 {
            let (target, user) = (pick(&mut rng, &["/a", "/b", "/a?twice=1&twice=2"]), pick(&mut rng, &["ada", "bob"]));
            let (status, cost) = (if rng.bool() { 200 } else { 401 }, rng.u8(..8));
            let [plain, shadowed] = gateways.each_ref().map(|gateway| {
                let call = gateway.get(target).header("x-case", case).user(user);
                call.upstream_status(status).upstream_header("x-cost", cost)
            });
            assert_eq!(gist(&plain.await), gist(&shadowed.await), "case {case}, step {step}");
        }
    }
    assert!(gateways[1].metric(r#"penstock_rule_decisions_total{decision="shadowed"}"#).await > 0.0);
    assert!(gateways[1].metric(r#"penstock_requests_total{decision="limited"}"#).await > 0.0);
}

async fn a_shadow_rule_reports_what_it_would_refuse(store: Store) {
    let rules = "rules: [{name: trial, limit: 3/hour, shadow: true}, {name: live, match: {path: /a}, limit: 1/hour}]";
    let gateway = store.setup(rules).config("log: {access: access.log}").start().await;
    // The refused requests are not charged to the shadow rule either.
    assert_eq!(gateway.passes("/a", 5).await, 1);
    assert_eq!(gateway.passes("/b", 5).await, 5);

    assert_eq!(gateway.metric(r#"penstock_rule_decisions_total{rule="trial",decision="shadowed"}"#).await, 3.0);
    let log = gateway.access_log(10).await;
    assert_eq!(log.iter().filter(|line| line["shadowed_by"][0]["rule"] == "trial").count(), 3);
}

async fn a_shadow_ban_never_becomes_real(store: Store) {
    let gateway = store.gateway("rules: [{name: trial, limit: 1/hour, ban: 1h, shadow: true}]").await;
    assert_eq!(gateway.passes("/", 4).await, 4);
    gateway.edit_rules("rules: [{name: trial, limit: 3/hour, ban: 1h}]").await;
    assert_eq!(gateway.passes("/", 4).await, 2);
}
