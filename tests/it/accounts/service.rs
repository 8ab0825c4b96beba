//! A look-up service in place of the file.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::spellings::{limit, plans};
use super::{Billing, NO_RULES, reply, sha256};
use crate::harness::{
    Client, Gateway, Setup, Store, Upstream, assert_mentions, count, crowd, eventually, on_both_stores, pause,
};

on_both_stores!(a_key_is_looked_up_once_by_its_digest);

#[derive(Clone)]
enum Behaviour {
    Right,
    KnowsNobody,
    Slow(u64),
    Answers(u16, String),
    RedirectsTo(String),
}

/// Knows the keys `k-0` to `k-299`, all of the account `acme`.
struct Service {
    billing: Billing,
    behaviour: Arc<Mutex<Behaviour>>,
}

impl Service {
    fn start() -> Self {
        let behaviour = Arc::new(Mutex::new(Behaviour::Right));
        let (current, keys) = (behaviour.clone(), (0..300).map(|it| sha256(&format!("k-{it}"))).collect::<Vec<_>>());
        let billing = Billing::answering(move |question: Value| {
            let behaviour = current.lock().unwrap().clone();
            let is_known = question["account"] == "acme" || keys.iter().any(|key| question["key_sha256"] == **key);
            async move {
                match behaviour {
                    Behaviour::Right => {}
                    Behaviour::KnowsNobody => return reply(404, ""),
                    Behaviour::Slow(milliseconds) => pause(milliseconds).await,
                    Behaviour::Answers(status, body) => return reply(status, body),
                    Behaviour::RedirectsTo(url) => {
                        let mut redirect = reply(307, "");
                        redirect.headers_mut().insert("location", url.parse().unwrap());
                        return redirect;
                    }
                }
                let account = json!({"account": "acme", "Plan": "pro", "limits": {"daily": 7}});
                if is_known { reply(200, account) } else { reply(404, "") }
            }
        });
        Self { billing, behaviour }
    }

    fn behave(&self, behaviour: Behaviour) {
        *self.behaviour.lock().unwrap() = behaviour;
    }

    fn questions(&self) -> usize {
        self.billing.received().len()
    }

    /// The timeout is so long that a busy machine can't pass for a slow service.
    fn behind(&self, setup: Setup) -> Setup {
        let url = self.billing.server.url();
        setup.config(&format!("identity: {{accounts: {{key: header.x-api-key, url: '{url}/lookup', timeout: 20s}}}}"))
    }

    async fn gateway(&self, accounts: &str) -> Gateway {
        let setup = self.behind(Setup::new(NO_RULES).behind_proxy());
        setup.config(&format!("identity: {{accounts: {accounts}}}")).start().await
    }
}

async fn a_key_is_looked_up_once_by_its_digest(store: Store) {
    let service = Service::start();
    service.behave(Behaviour::Slow(200));
    let rules = "rules: [{name: a, key: account, limit: 1/day, limit_from: account.limits.daily}]";
    let credential = "identity: {accounts: {headers: {authorization: {env: BILLING_TOKEN, prefix: 'Bearer '}}}}";
    let setup = service.behind(store.setup(rules)).config(credential).env("BILLING_TOKEN", "t0ken");
    let fleet = setup.fleet(if store == Store::Redis { 2 } else { 1 }).await;

    assert_eq!(count(&fleet.at_once(20, |gateway| gateway.as_key("k-1")).await, 200), 7);
    assert_eq!(service.billing.received(), vec![json!({"key_sha256": sha256("k-1")}); fleet.len()]);
    let seen = service.billing.server.last();
    assert_eq!((&*seen.target, seen.headers["authorization"].to_str().unwrap()), ("/lookup", "Bearer t0ken"));

    for _ in 0..2 {
        assert_eq!(count(&fleet.at_once(10, |gateway| gateway.as_key("made-up")).await, 401), 10);
    }
    fleet[0].edit_rules(&rules.replace("1/day", "2/day")).await;
    assert_eq!(fleet[0].as_key("k-1").await.status, 429);
    assert_eq!(service.questions(), 2 * fleet.len(), "a 404 is cached, and a reload keeps the cache");

    let client = fleet[0].admin.get("/api/client?field=account&value=acme").await.json();
    assert_eq!((&client["rules"][0]["limit"], &client["account"]["fields"]["plan"]), (&json!(7), &json!("pro")));
    assert_eq!(service.billing.received().pop(), Some(json!({"account": "acme"})));
}

#[tokio::test]
async fn a_revoked_key_stops_once_its_answer_is_old() {
    let service = Service::start();
    let gateway = service.gateway("{cache: 100ms}").await;
    assert_eq!(gateway.as_key("k-1").await.status, 200);
    service.behave(Behaviour::KnowsNobody);
    eventually("the key is refused", async || gateway.as_key("k-1").await.status == 401).await;
    service.behave(Behaviour::Right);
    eventually("the key is back", async || gateway.as_key("k-1").await.status == 200).await;
    service.behave(Behaviour::Answers(410, String::new()));
    eventually("the key is gone", async || gateway.as_key("k-1").await.status == 401).await;
}

#[tokio::test]
async fn a_wrong_answer_leaves_known_keys_working_and_others_with_503() {
    let (service, elsewhere) = (Service::start(), Upstream::echo());
    let huge = json!({"account": "acme", "notes": vec!["x".repeat(1_000); 2_000]}).to_string();
    for (behaviour, cause) in [
        (Behaviour::Answers(200, "<html>Sign in</html>".into()), "invalid JSON"),
        (Behaviour::Answers(200, r#"{"plan": "pro"}"#.into()), "account is missing"),
        (Behaviour::Answers(200, String::new()), "expected one object"),
        (Behaviour::Answers(200, huge), "65536"),
        (Behaviour::Answers(500, r#"{"account": "acme"}"#.into()), "500"),
        (Behaviour::RedirectsTo(elsewhere.url()), "307"),
    ] {
        service.behave(Behaviour::Right);
        let gateway = service.gateway("{cache: 0}").await;
        assert_eq!(gateway.as_key("k-1").await.status, 200);
        service.behave(behaviour);
        assert_eq!(gateway.as_key("k-1").passes(3).await, 3);
        let unchecked = gateway.as_key("k-2").await;
        assert_eq!((unchecked.status, unchecked.number("retry-after")), (503, 1));
        let warning = gateway.process.logged("the accounts service failed").await;
        assert!(warning.contains(cause), "{warning}");
    }
    assert_eq!(elsewhere.requests(), 0);
}

#[tokio::test]
async fn while_the_service_is_down_old_answers_serve_and_public_routes_work() {
    let service = Service::start();
    let gateway = service.gateway("{cache: 0, public: {path: /signup}}").await;
    assert_eq!((gateway.as_key("k-1").await.status, gateway.as_key("made-up").await.status), (200, 401));
    service.billing.server.stop().await;
    assert_eq!((gateway.as_key("k-1").await.status, gateway.as_key("made-up").await.status), (200, 401));
    assert_eq!(gateway.as_key("k-2").await.status, 503);
    assert_eq!(gateway.get("/signup").header("x-api-key", "k-2").await.status, 200);
    service.billing.server.resume();
    assert_eq!(gateway.as_key("k-2").await.status, 200);
}

#[tokio::test]
async fn a_slow_service_is_not_waited_for_beyond_its_timeout() {
    let service = Service::start();
    let gateway = service.gateway("{cache: 0}").await;
    assert_eq!(gateway.as_key("k-1").await.status, 200);
    service.behave(Behaviour::Slow(600_000));
    assert_eq!(gateway.as_key("k-1").passes(3).await, 3);
    assert_eq!(service.billing.receives(2).await.len(), 2, "one look-up for a key is in flight");
    gateway.edit_config("identity: {accounts: {timeout: 50ms}}").await;
    assert_eq!(gateway.as_key("k-2").await.status, 503);
}

#[tokio::test]
async fn a_grpc_caller_gets_its_answer_while_the_service_hangs() {
    let service = Service::start();
    service.behave(Behaviour::Slow(600_000));
    let setup = service.behind(Setup::new(NO_RULES).with_decisions()).config("identity: {accounts: {timeout: 1h}}");
    let gateway = setup.start().await;

    // Envoy's CheckRequest, in Protocol Buffers. Every part is shorter than 128 bytes.
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let key = [field(1, b"x-api-key"), field(2, b"k-1")].concat();
    let http = [field(2, b"GET"), field(3, &key), field(4, b"/"), field(5, b"api.test")].concat();
    let message = field(1, &field(4, &field(2, &http)));
    let call = Client::http2(gateway.decisions.address)
        .request("POST", "/envoy.service.auth.v3.Authorization/Check")
        .header("content-type", "application/grpc")
        .header("grpc-timeout", "20m")
        .body([&[0, 0, 0, 0, message.len() as u8], &message[..]].concat());
    assert!(call.await.text().contains("The API key can't be checked right now."));
}

#[tokio::test]
async fn made_up_keys_neither_flood_the_service_nor_hurt_customers() {
    let service = Service::start();
    let gateway = service.gateway("{cache: 1h}").await;
    let customers = || crowd(250, |number| gateway.as_key(&format!("k-{number}")).ip("192.0.2.1"));
    assert_eq!(count(&customers().await, 200), 250, "real keys are not held back");

    let started = std::time::Instant::now();
    let flood = crowd(1_000, |number| gateway.as_key(&format!("made-up-{number}")).ip("192.0.2.1")).await;
    let (asked, seconds) = (service.questions() - 250, started.elapsed().as_secs() as usize + 1);
    assert_eq!((count(&flood, 401), count(&flood, 503)), (asked, 1_000 - asked));
    assert!(asked <= 100 + 20 * seconds, "{asked} in {seconds} s");

    assert_eq!(count(&customers().await, 200), 250);
    assert_eq!(service.questions(), 250 + asked);
    eventually("a new customer gets in", async || gateway.as_key("k-299").ip("192.0.2.2").await.status == 200).await;
}

const TWO_FIELDS: &str = "{key: [header.authorization, header.x-api-key], cache: 1h}";

#[tokio::test]
async fn a_foreign_token_beside_a_good_key_does_no_harm_whatever_the_service_does() {
    let service = Service::start();
    let gateway = service.gateway(TWO_FIELDS).await;
    assert_eq!((gateway.as_key("made-up").bearer("k-0").await.status, service.questions()), (200, 1));
    assert_eq!(gateway.as_key("k-1").bearer("foreign").passes(3).await, 3);
    assert_eq!(service.questions(), 3, "both answers are cached");
    assert_eq!(gateway.as_key("made-up").bearer("foreign").await.status, 401);
    let explain =
        ["explain", "--config", "penstock.yaml", "-H", "authorization: Bearer a", "-H", "x-api-key: k-1", "/"];
    assert_mentions(gateway.folder.penstock(explain).await.success(), &["account   acme"]);

    service.behave(Behaviour::Answers(200, json!({"account": "other"}).to_string()));
    let both = json!({"url": "/", "headers": ["authorization: Bearer new", "x-api-key: k-1"]}).to_string();
    let first = async || gateway.admin.request("POST", "/api/explain").body(both.clone()).await.json();
    eventually("the first known key counts", async || first().await["explanation"]["account"] == "other").await;

    service.behave(Behaviour::Slow(600_000));
    gateway.edit_config(&format!("identity: {{accounts: {}}}", TWO_FIELDS.replace("cache", "timeout"))).await;
    assert_eq!(gateway.as_key("k-1").bearer("while-it-hangs").await.status, 200);
    service.billing.server.stop().await;
    assert_eq!(gateway.as_key("k-1").bearer("while-it-is-down").await.status, 200);
    assert_eq!(gateway.as_key("k-2").bearer("foreign").await.status, 503);
    assert_eq!(gateway.as_key("made-up").bearer("k-2").await.status, 503);
}

#[tokio::test]
async fn foreign_tokens_neither_flood_the_service_nor_use_up_the_look_ups_of_keys() {
    let service = Service::start();
    let gateway = service.gateway(TWO_FIELDS).await;
    let started = std::time::Instant::now();
    let most_misses = || 100 + 20 * (started.elapsed().as_secs() as usize + 1);
    let call = |number: usize| gateway.as_key(&format!("k-{}", number % 250)).bearer(&format!("foreign-{number}"));
    assert_eq!(count(&crowd(1_000, call).await, 200), 1_000);
    assert!(service.questions() <= 250 + most_misses(), "{}", service.questions());
    assert_eq!(gateway.as_key("k-298").await.status, 200);
    assert_eq!(gateway.as_key("made-up").bearer("k-299").await.status, 200);

    let flood = crowd(500, |number| gateway.as_key(&format!("a-{number}")).bearer(&format!("b-{number}"))).await;
    assert_eq!(count(&flood, 401) + count(&flood, 503), 500);
    assert!(service.questions() <= 252 + most_misses(), "{}", service.questions());
}

#[tokio::test]
async fn an_answer_that_misses_a_plan_by_its_spelling_is_not_used() {
    let service = Service::start();
    let setup = service.behind(Setup::new(&plans("pro"))).config("identity: {accounts: {cache: 0}}");
    let gateway = setup.start().await;
    assert_eq!(limit(&gateway, "k-1").await, 7);
    service.behave(Behaviour::Answers(200, json!({"account": "acme", "plan": "Pro"}).to_string()));
    assert_eq!(limit(&gateway, "k-1").await, 7, "the last good answer stays");
    assert_eq!(count(&gateway.as_key("k-2").at_once(5).await, 503), 5);
    assert_mentions(&gateway.process.logged("is not used").await, &["ERROR", "\"acme\"", "\"Pro\"", "rule m"]);
    let explained =
        gateway.folder.penstock(["explain", "--config", "penstock.yaml", "-H", "x-api-key: k-2", "/"]).await;
    assert!(explained.stdout.contains("503") && explained.stderr.contains("\"Pro\""), "{explained:?}");

    gateway.edit_rules(&plans("Pro")).await;
    assert_eq!(limit(&gateway, "k-2").await, 7);
    eventually("the old answer is renewed", async || gateway.as_key("k-1").await.status != 503).await;
    assert_eq!(limit(&gateway, "k-1").await, 7);
}

#[tokio::test]
async fn rules_that_misspell_a_plan_in_the_services_answers_are_not_applied() {
    let service = Service::start();
    let gateway = service.behind(Setup::new(&plans("pro"))).start().await;
    assert_eq!(limit(&gateway, "k-1").await, 7);
    gateway.folder.write("rules/rules.yaml", plans("Pro"));
    assert_mentions(&gateway.process.logged("letter case").await, &["\"acme\"", "rule m"]);
    gateway.metric_reaches("penstock_last_reload_successful", 0.0).await;
    assert_eq!(limit(&gateway, "k-1").await, 7);
}

#[tokio::test]
async fn every_gateway_forgets_an_account_when_it_is_told_to() {
    let service = Service::start();
    let fleet = service.behind(Store::Redis.setup(NO_RULES)).fleet(2).await;
    let forget =
        async |account: &str| fleet[0].admin.request("DELETE", &format!("/api/accounts/{account}/cache")).await.status;
    assert_eq!(count(&fleet.at_once(2, |gateway| gateway.as_key("k-1")).await, 200), 2);
    service.behave(Behaviour::KnowsNobody);
    assert_eq!(forget("another").await, 204);
    pause(1_000).await;
    assert_eq!(count(&fleet.at_once(2, |gateway| gateway.as_key("k-1")).await, 200), 2);

    for (behaviour, status) in [(Behaviour::KnowsNobody, 401), (Behaviour::Right, 200)] {
        service.behave(behaviour);
        assert_eq!((forget("acme").await, fleet[0].as_key("k-1").await.status), (204, status));
        eventually("the other has forgotten", async || fleet[1].as_key("k-1").await.status == status).await;
    }
}

#[tokio::test]
async fn a_key_that_the_service_says_has_expired_is_refused() {
    let service = Service::start();
    let gateway = service.gateway("{}").await;
    for (key, expires, status) in [("k-1", "2020-01-01", 401), ("k-2", "2999-01-01", 200)] {
        service.behave(Behaviour::Answers(200, json!({"account": "acme", "key_expires": expires}).to_string()));
        assert_eq!(gateway.as_key(key).await.status, status);
    }
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(2);
    service.behave(Behaviour::Answers(200, json!({"account": "acme", "key_expires": soon.to_string()}).to_string()));
    eventually("the key ends", async || gateway.as_key("k-3").await.status == 401).await;
    assert_eq!(service.questions(), 3, "it ends while its answer is cached");
}

#[tokio::test]
async fn a_key_that_an_operator_gives_in_place_of_a_name_never_reaches_the_service() {
    let (service, rules) = (Service::start(), "rules: [{name: a, key: account, limit: 9/month}]");
    let gateway = service.behind(Setup::new(rules)).start().await;
    let send = |method, path, body: Value| gateway.admin.request(method, path).body(body.to_string());
    let doubling = |key| send("PUT", "/api/overrides", json!({"rule": "a", "key": key, "times": 2, "for": "1h"}));
    let granted = send("POST", "/api/credits", json!({"rule": "a", "key": "k-1", "amount": 5})).await;
    assert_mentions(&granted.text(), &["not its API key"]);
    assert_eq!(doubling("k-1").await.status, 400);
    assert_eq!(gateway.admin.get("/api/client?field=account&value=k-1").await.status, 404);
    assert_eq!(gateway.admin.request("DELETE", "/api/usage?rule=a&key=k-1").await.status, 204);
    assert!(service.billing.received().iter().all(|question| question["account"].is_null()));

    service.behave(Behaviour::Answers(500, String::new()));
    assert_eq!(doubling("acme").await.status, 503);
}
