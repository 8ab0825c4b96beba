//! Several servers behind one model API: routing, keys, fallback and quotas.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use http::Response;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::provider::{Provider, WORDS, document};
use super::script::{CHAT, Script, WAIT, ask, read_until};
use super::sdks::call;
use super::{ONE_FOR_ONE, chat, chat_body, gzip, post, used, used_reaches};
use crate::harness::{Folder, Gateway, Setup, Store, Upstream, count, eventually, full, penstock, run};

/// What every answer of the stand-in uses.
const TOKENS: u64 = 165;
const KEYS: [&str; 2] = ["sk-first-secret", "sk-spare-secret"];

/// The first server gets every call for as long as it is well.
struct Pool {
    first: Provider,
    spare: Provider,
}

impl Pool {
    fn start() -> Self {
        Self { first: Provider::start(), spare: Provider::start() }
    }

    /// Each server follows its script, if it has one.
    fn config(&self, api: &str, [first, spare]: [&str; 2]) -> String {
        let server = |name, provider: &Provider, key, script: &str| {
            let headers = if script.is_empty() { json!({}) } else { json!({"x-script": script}) };
            json!({"name": name, "url": provider.upstream.url(), "key": key, "backup": name == "spare", "set_headers": headers})
        };
        let response = if first == "hang" { "2s" } else { "1m" };
        let servers = [server("first", &self.first, KEYS[0], first), server("spare", &self.spare, KEYS[1], spare)];
        let upstream = json!({"name": "llm", "api": api, "timeouts": {"response": response}, "servers": servers});
        json!({"upstreams": [upstream], "log": {"access": "access.log"}}).to_string()
    }

    async fn gateway(&self, scripts: [&str; 2]) -> Gateway {
        Setup::new(ONE_FOR_ONE).config(&self.config("openai", scripts)).start().await
    }

    fn requests(&self) -> [usize; 2] {
        [&self.first, &self.spare].map(|provider| provider.upstream.requests())
    }
}

#[tokio::test]
async fn a_server_that_fails_costs_no_call_and_the_call_is_charged_once() {
    let faults = ["500", "503", "529", "429", "401", "403", "hang", "dead"];
    let cases = faults.into_iter().flat_map(|fault| [(fault, false), (fault, true)]);
    futures_util::future::join_all(cases.map(async |(fault, stream)| {
        let pool = Pool::start();
        let gateway = pool.gateway([fault, ""]).await;
        if fault == "dead" {
            pool.first.upstream.stop().await;
        }
        let reply = chat(&gateway, json!({"stream": stream})).await;
        assert!(reply.status == 200 && reply.text().contains(WORDS[2]), "{fault}: {reply:?}");
        assert_eq!(pool.requests(), [usize::from(fault != "dead"), 1], "{fault}");
        used_reaches(&gateway, "tokens", TOKENS).await;
        assert_eq!(gateway.access_log(1).await[0]["server"], "spare");
        gateway.metric_reaches(r#"penstock_model_tokens_total{server="spare"}"#, TOKENS as f64).await;
    }))
    .await;
}

#[tokio::test]
async fn each_sdk_gets_its_answer_from_the_next_server_without_a_retry_of_its_own() {
    for sdk in ["openai", "anthropic", "gemini"] {
        let pool = Pool::start();
        let gateway = Setup::new(ONE_FOR_ONE).config(&pool.config(sdk, ["503", ""])).start().await;
        let results = call(&gateway, sdk, vec![json!({"retries": 0, "stream": true}), json!({"retries": 0})]).await;
        assert!(results.iter().all(|result| result["text"] == WORDS.concat()), "{results:?}");
        assert!(format!("{:?}", pool.spare.upstream.last().headers).contains(KEYS[1]));
    }
}

#[tokio::test]
async fn a_server_that_has_failed_comes_back_by_itself() {
    let pool = Pool::start();
    let gateway = pool.gateway(["", ""]).await;
    pool.first.upstream.stop().await;
    assert_eq!(count(&chat(&gateway, json!({})).at_once(10).await, 200), 10);
    pool.first.upstream.resume();
    eventually("the first server has calls again", async || {
        assert_eq!(chat(&gateway, json!({})).await.status, 200);
        pool.requests()[0] >= 3
    })
    .await;
}

#[tokio::test]
async fn a_callers_own_mistake_is_not_sent_again_and_rests_no_server() {
    let pool = Pool::start();
    let gateway = pool.gateway(["", ""]).await;
    for status in [400, 404, 413, 422] {
        assert_eq!(chat(&gateway, json!({})).header("x-script", status).await.status, status);
    }
    assert_eq!((chat(&gateway, json!({})).await.status, pool.requests()), (200, [5, 0]));
}

#[tokio::test]
async fn nothing_is_sent_again_once_output_has_reached_the_client() {
    let pool = Pool::start();
    let gateway = pool.gateway(["break", ""]).await;
    let stream = chat(&gateway, json!({"stream": true})).open().await.unwrap();
    pool.first.release();
    assert!(stream.into_body().collect().await.is_err());
    assert_eq!(pool.requests(), [1, 0]);
}

#[tokio::test]
async fn if_all_fail_the_client_gets_the_last_error_and_no_key_is_shown_anywhere() {
    for (last, status) in [("502", 502), ("401", 401)] {
        let pool = Pool::start();
        let gateway = pool.gateway(["500", last]).await;
        let reply = chat(&gateway, json!({})).await;
        assert_eq!((reply.status, pool.requests(), used(&gateway, "tokens").await), (status, [1, 1], 0));
        assert!(reply.json()["error"]["message"].is_string());

        let mut shown = format!("{reply:?}{:?}{}", gateway.access_log(1).await, gateway.process.log());
        for page in ["/metrics", "/api/status"] {
            shown += &gateway.admin.get(page).await.text();
        }
        assert!(!shown.contains("-secret"), "{shown}");
    }
}

#[tokio::test]
async fn the_callers_key_reaches_no_provider_and_a_health_check_has_the_servers() {
    let pool = Pool::start();
    let mut config: Value = serde_json::from_str(&pool.config("anthropic", ["", ""])).unwrap();
    config["upstreams"][0]["health"] = json!({"path": "/v1/messages", "every": "1h"});
    let gateway = Setup::new("rules: []")
        .config(&config.to_string())
        .config("identity: {accounts: {key: header.x-team-key, file: accounts.csv}}")
        .file("accounts.csv", "key,account\nthe-callers-key,search\n")
        .start()
        .await;
    eventually("the check has come", async || pool.requests()[0] == 1).await;
    assert_eq!(pool.first.upstream.last().headers["x-api-key"], KEYS[0]);

    let mut call = post(&gateway, "/v1/messages?key=the-callers-key&beta=true", &chat_body(json!({})));
    for name in ["x-team-key", "x-api-key", "api-key", "x-goog-api-key", "x-copy", "cookie"] {
        call = call.header(name, "the-callers-key");
    }
    assert_eq!(call.header("authorization", "Bearer another").await.status, 200);
    let sent = pool.first.upstream.last();
    assert_eq!((&*sent.target, sent.headers.get("authorization")), ("/v1/messages?beta=true", None));
    assert!(sent.headers["x-api-key"] == KEYS[0] && !format!("{sent:?}").contains("callers"), "{sent:?}");
}

#[tokio::test]
async fn a_server_without_a_key_gets_none_in_a_pool_that_has_keys() {
    let pool = Pool::start();
    let mut config: Value = serde_json::from_str(&pool.config("openai", ["500", ""])).unwrap();
    config["upstreams"][0]["servers"][0]["key"] = format!("Bearer {}", KEYS[0]).into();
    config["upstreams"][0]["servers"][1].as_object_mut().unwrap().remove("key");
    let gateway = Setup::new("rules: []").config(&config.to_string()).start().await;
    assert_eq!(chat(&gateway, json!({})).header("authorization", "Bearer the-callers-key").await.status, 200);
    assert_eq!(pool.first.upstream.last().headers["authorization"], format!("Bearer {}", KEYS[0]));
    assert_eq!(pool.spare.upstream.last().headers.get("authorization"), None);
}

#[tokio::test]
async fn a_stream_moves_on_until_its_first_event_and_never_quotes_a_key() {
    let error = format!("data: {}\n\n", json!({"error": {"type": "server_error", "message": KEYS[0]}}));
    for (events, moves_on) in
        [(": ping\n\n".to_owned(), true), (error.clone(), true), (format!("data: {{}}\n\n{error}"), false)]
    {
        let pool = Pool::start();
        let first = Upstream::with(move |_| {
            std::future::ready(
                Response::builder().header("content-type", "text/event-stream").body(full(events.clone())).unwrap(),
            )
        });
        let mut config: Value = serde_json::from_str(&pool.config("openai", ["", ""])).unwrap();
        config["upstreams"][0]["servers"][0]["url"] = first.url().into();
        let gateway = Setup::new("rules: []").config(&config.to_string()).start().await;
        let text = chat(&gateway, json!({"stream": true})).await.text();
        assert!(text.contains(if moves_on { WORDS[2] } else { "********" }) && !text.contains("secret"), "{text}");
    }
}

#[tokio::test]
async fn a_key_that_spans_two_parts_of_a_stream_is_masked() {
    let script = Script::start();
    let server = json!({"url": script.upstream.url(), "key": KEYS[0]});
    let config = json!({"upstreams": [{"name": "llm", "api": "openai", "servers": [server]}]});
    let gateway = Setup::new("rules: []").config(&config.to_string()).start().await;
    let answer = format!("data: {{}}\n\ndata: sk-first{WAIT}-secret, sk-");
    let rest = read_until(ask(&gateway, CHAT, &chat_body(json!({})), answer), "data: {}\n\ndata: ").await;
    script.go_on(1);
    assert_eq!(rest.collect().await.unwrap().to_bytes(), "***************, sk-");
}

#[tokio::test]
async fn a_call_with_an_image_by_its_url_moves_on() {
    let pool = Pool::start();
    let image = json!({"type": "image", "source": {"type": "url", "url": "https://images.example/a.png"}});
    let reply = chat(&pool.gateway(["503", ""]).await, json!({"messages": [{"content": [image]}]})).await;
    assert_eq!((reply.status, pool.requests()), (200, [1, 1]));
}

#[tokio::test]
async fn one_address_serves_each_model_from_its_upstream() {
    let [claude, gemini, gpt, own] = [(); 4].map(|()| Provider::start());
    let upstream = |name, api, model, provider: &Provider, path| {
        let server = json!({"url": provider.upstream.url() + path});
        json!({"name": name, "api": api, "match": {"model": model}, "servers": [server]})
    };
    let upstreams = [
        upstream("claude", "anthropic", "claude-*", &claude, ""),
        upstream("gemini", "gemini", "gemini-*", &gemini, ""),
        upstream("gpt", "openai", "gpt-*", &gpt, "/openai/v1"),
        upstream("own", "openai", "llama-*", &own, ""),
    ];
    let gateway = Setup::new("rules: []").config(&json!({"upstreams": upstreams}).to_string()).start().await;
    let requests = || [&claude, &gemini, &gpt, &own].map(|provider| provider.upstream.requests());
    for sdk in ["anthropic", "gemini", "openai"] {
        assert_eq!(call(&gateway, sdk, vec![json!({})]).await[0]["text"], WORDS.concat());
    }
    let llama = chat_body(json!({"model": "llama-3"})).to_string();
    let compressed =
        gateway.post("/v1/chat/completions").header("content-encoding", "gzip").body(gzip(llama.as_bytes()));
    assert_eq!((compressed.await.status, requests()), (200, [1; 4]));
    assert_eq!(gpt.upstream.last().target, "/openai/v1/chat/completions");

    let unknown = chat(&gateway, json!({"model": "made-up"})).await;
    assert_eq!((unknown.status, &unknown.json()["error"]["code"]), (404, &json!("model_not_found")));
    for ambiguous in [r#"{"model": "gpt-4o", "model": "llama-3"}"#, r#"{"model": "gpt-4o", "MODEL": "llama-3"}"#] {
        assert_eq!(gateway.post("/v1/chat/completions").body(ambiguous).await.status, 400);
    }
    gateway.get("/v1/models").header("x-script", 200).await;
    gateway.get("/v1/models").header("x-script", 200).header("anthropic-version", "2023-06-01").await;
    assert_eq!(requests(), [2, 1, 2, 1]);
}

#[tokio::test]
async fn a_call_pays_for_the_model_that_answered_and_held_the_dearest_that_could_have() {
    let (pool, records) = (Pool::start(), Folder::new());
    let mut config: Value = serde_json::from_str(&pool.config("openai", ["", ""])).unwrap();
    config["upstreams"][0]["servers"][1]["models"] = json!({"gpt-*": "dear"});
    config["prices"] = json!({"models": {"gpt-4o": {"input": 1, "output": 1}, "dear": {"input": 100, "output": 100}}});
    config["usage"] = json!({"folder": records.root(), "meters": [{"name": "llm", "by": ["server"]}]});
    let gateway =
        Setup::new("rules: [{name: budget, key: global, limit: $1/month}]").config(&config.to_string()).start().await;

    // That many tokens would cost a cent at the first server, and more than the budget at the other.
    assert_eq!(chat(&gateway, json!({"max_tokens": 10_000})).await.status, 429);
    assert_eq!(chat(&gateway, json!({})).await.status, 200);
    assert_eq!(used(&gateway, "budget").await, TOKENS);
    pool.first.upstream.stop().await;
    assert_eq!(chat(&gateway, json!({"stream": true})).await.status, 200);
    used_reaches(&gateway, "budget", 101 * TOKENS).await;
    let sent: Value = serde_json::from_slice(&pool.spare.last_body()).unwrap();
    assert_eq!(sent, chat_body(json!({"model": "dear", "stream": true, "stream_options": {"include_usage": true}})));

    gateway.stop().await;
    let totals = run(penstock(["usage", "--by", "server", "--json"]).arg(records.root())).await;
    let rows: Vec<Value> = serde_json::from_value(totals.json()).unwrap();
    let cost = |server: &str| rows.iter().find(|row| row["server"] == server).map(|row| row["cost"].clone());
    assert_eq!([cost("first"), cost("spare")], [Some(json!(TOKENS)), Some(json!(100 * TOKENS))], "{rows:?}");
}

#[tokio::test]
async fn a_clients_calls_stay_on_one_server_and_stored_context_goes_nowhere_else() {
    let pool = Pool::start();
    let mut config: Value = serde_json::from_str(&pool.config("openai", ["", ""])).unwrap();
    config["upstreams"][0]["servers"][1]["backup"] = false.into();
    let gateway = Setup::new("rules: []").behind_proxy().config(&config.to_string()).start().await;
    for client in 0..20 {
        chat(&gateway, json!({})).ip(format!("192.0.2.{client}")).passes(5).await;
    }
    assert!(pool.requests().iter().all(|&calls| calls > 0 && calls % 5 == 0), "{:?}", pool.requests());

    let stored = json!({"model": "gpt-4o", "previous_response_id": "resp_1"});
    let failed = post(&gateway, "/v1/responses", &stored).header("x-script", 500).await;
    assert_eq!((failed.status, pool.requests().iter().sum()), (500, 101));
}

#[tokio::test]
async fn bodies_that_are_kept_for_another_attempt_count_against_their_memory() {
    let pool = Pool::start();
    let limits = "{max_body: 1MiB, max_body_memory: 1MiB}";
    let gateway = Setup::new("rules: []").config(&pool.config("openai", ["", ""])).config(limits).start().await;
    let large =
        || chat(&gateway, json!({"max_tokens": 1, "image": format!("data:image/png;base64,{}", "A".repeat(400_000))}));
    let calls = [large().held().spawn(), large().held().spawn()];
    pool.first.upstream.holds(2).await;
    let kept = gateway.metric("penstock_body_memory_bytes").await;
    let unkept = large().held().spawn();
    pool.first.upstream.holds(3).await;
    assert!(kept > 800_000. && gateway.metric("penstock_body_memory_bytes").await == kept);
    pool.first.upstream.release();
    assert!(
        futures_util::future::join_all(calls.into_iter().chain([unkept]))
            .await
            .into_iter()
            .all(|it| it.unwrap().status == 200)
    );
    gateway.metric_reaches("penstock_body_memory_bytes", 0.).await;
}

#[tokio::test]
async fn a_call_that_is_shed_gets_its_providers_own_answer_and_pays_nothing() {
    for (api, path, status, kind) in [
        ("anthropic", "/v1/messages", 529, "overloaded_error"),
        ("openai", "/v1/chat/completions", 503, "server_error"),
    ] {
        let provider = Provider::start();
        let capacity = json!({"concurrency": 1, "max_wait": "50ms"});
        let upstream = json!({"name": "llm", "api": api, "servers": [provider.upstream.url()], "capacity": capacity});
        let gateway = Setup::new(ONE_FOR_ONE).config(&json!({"upstreams": [upstream]}).to_string()).start().await;
        let first = post(&gateway, path, &chat_body(json!({}))).held().spawn();
        provider.upstream.holds(1).await;
        let shed = post(&gateway, path, &chat_body(json!({}))).await;
        assert_eq!((shed.status, &shed.json()["error"]["type"], shed.number("retry-after")), (status, &json!(kind), 1));
        provider.upstream.release();
        first.await.unwrap();
        assert_eq!(used(&gateway, "tokens").await, TOKENS);
    }
}

/// Has a bucket of tokens that fills in two seconds, and tells of it as OpenAI does.
fn with_quota(size: f64) -> Upstream {
    let (bucket, per_second) = (Arc::new(Mutex::new((size, Instant::now()))), size / 2.);
    Upstream::with(move |_| {
        let (left, updated) = &mut *bucket.lock().unwrap();
        (*left, *updated) = (size.min(*left + updated.elapsed().as_secs_f64() * per_second), Instant::now());
        let lacks = TOKENS as f64 - *left;
        *left -= if lacks > 0. { 0. } else { TOKENS as f64 };
        let response = Response::builder()
            .header("content-type", "application/json")
            .header("x-ratelimit-limit-tokens", size as u64)
            .header("x-ratelimit-remaining-tokens", *left as u64)
            .header("x-ratelimit-reset-tokens", format!("{:.3}s", (size - *left) / per_second));
        let refusal =
            json!({"error": {"type": "tokens", "code": "rate_limit_exceeded", "message": "Rate limit reached"}});
        let response = match lacks > 0. {
            true => response
                .status(429)
                .header("retry-after-ms", (1000. * lacks / per_second) as u64 + 1)
                .body(full(refusal.to_string())),
            false => response.body(full(document("completions").to_string())),
        };
        std::future::ready(response.unwrap())
    })
}

#[tokio::test]
async fn two_gateways_use_two_unwritten_quotas_together_and_no_call_fails() {
    let (small, large) = (with_quota(10. * TOKENS as f64), with_quota(30. * TOKENS as f64));
    let capacity = json!({"max_wait": "25s"});
    let upstream = json!({"name": "llm", "api": "openai", "servers": [small.url(), large.url()], "capacity": capacity});
    let fleet = Store::Redis.setup("rules: []").config(&json!({"upstreams": [upstream]}).to_string()).fleet(2).await;
    let replies = fleet.at_once(100, |gateway| chat(gateway, json!({"max_tokens": 145}))).await;
    assert_eq!(count(&replies, 200), 100, "{replies:?}");
    assert!(small.requests() >= 10 && large.requests() >= 30);
    let results = call(&fleet[0], "openai", vec![json!({"retries": 0}); 3]).await;
    assert!(results.iter().all(|result| result["text"] == WORDS.concat()), "{results:?}");
}
