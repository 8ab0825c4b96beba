//! What each kind of answer costs under a budget, in millionths of a dollar.

use http_body_util::BodyExt;
use serde_json::{Value, json};

use super::script::*;
use super::{used, used_reaches};
use crate::harness::{Gateway, Setup, assert_mentions, eventually};

/// A path, what the request has beside 1,000 tokens of input, the answer, and its cost.
type Case = (&'static str, Value, String, u64);

const INPUT: u64 = 3000;
const DONE: &str = "data: [DONE]\n\n";

async fn assert_costs(cases: impl IntoIterator<Item = Case>) -> Gateway {
    let script = Script::start();
    let (gateway, mut total) = (script.setup(BUDGET).start().await, 0);
    for (path, extra, answer, cost) in cases {
        let call = ask(&gateway, path, &body_of(1000, extra), &answer);
        if let Some(start) = answer.strip_suffix(BREAK) {
            let body = read_until(call, start).await;
            script.go_on(1);
            assert!(body.collect().await.is_err());
        } else {
            assert_eq!(call.await.status, 200, "{answer}");
        }
        assert_eq!(used(&gateway, "budget").await - total, cost, "{answer}");
        total += cost;
    }
    gateway
}

fn plain(path: &'static str, answer: Value, cost: u64) -> Case {
    (path, json!({}), answer.to_string(), cost)
}

/// Estimated at 100 tokens.
fn words() -> String {
    "word ".repeat(80)
}

#[tokio::test]
async fn each_kind_of_token_and_each_use_of_a_tool_has_its_price() {
    let chat = |usage: Value, cost| plain(CHAT, json!({"usage": usage}), cost);
    let claude = |usage: Value, cost| plain(MESSAGES, json!({"usage": usage}), cost);
    let gemini = |usage: Value, cost| plain(GENERATE, json!({"usageMetadata": usage}), cost);
    let writes = json!({"cache_creation_input_tokens": 100_000, "output_tokens": 0,
        "cache_creation": {"ephemeral_5m_input_tokens": 20_000, "ephemeral_1h_input_tokens": 80_000}});
    let small = json!({"input_tokens": 2500, "output_tokens": 1000});
    let search = json!({"type": "web_search_call"});
    let drawing = json!({"input_tokens": 300, "input_tokens_details": {"image_tokens": 200}, "output_tokens": 1000});
    let grounded = json!({"groundingMetadata": {"webSearchQueries": ["a", "b", "a", ""]}, "finishReason": "STOP"});
    let cached = ["prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens", "cache_read_input_tokens"];
    let cases = [
        claude(writes.clone(), 555_000),
        (
            MESSAGES,
            json!({}),
            events([
                json!({"type": "message_start", "message": {"usage": writes}}),
                json!({"type": "message_delta", "usage": {"cache_creation_input_tokens": 100_000, "output_tokens": 2}}),
                json!({"type": "message_stop"}),
            ]),
            555_030,
        ),
        plain(
            RESPONSES,
            json!({"usage": {"input_tokens": 100, "output_tokens": 0, "input_tokens_details":
                {"cache_write_tokens": 100, "cache_write_tokens_details": {"ttl_12h_tokens": 60}}}}),
            510,
        ),
        chat(json!({"prompt_tokens": 200_000, "completion_tokens": 1000}), 615_000),
        chat(json!({"prompt_tokens": 300_000, "completion_tokens": 1000}), 1_822_500),
        claude(json!({"input_tokens": 1, "cache_read_input_tokens": 200_000, "output_tokens": 2}), 60_051),
        chat(
            json!({"prompt_tokens": 100, "prompt_tokens_details": {"audio_tokens": 60},
                "completion_tokens": 10, "completion_tokens_details": {"audio_tokens": 4}}),
            120 + 2400 + 90 + 320,
        ),
        chat(json!({"prompt_tokens": "10", "completion_tokens": 2.0, "prompt_tokens_details": []}), 60),
        plain(CHAT, json!({"x_groq": {"usage": {"prompt_tokens": 10, "completion_tokens": 2}}}), 60),
        gemini(
            json!({"promptTokenCount": 140, "candidatesTokenCount": 1220,
                "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1120}]}),
            420 + 1500 + 134_400,
        ),
        gemini(json!({"promptTokenCount": 10, "promptTokensDetails": [{"tokenCount": 10, "modality": 4}]}), 400),
        claude(
            json!({"input_tokens": 2500, "output_tokens": 1000, "server_tool_use": {"web_search_requests": 5, "web_fetch_requests": 2}}),
            72_500,
        ),
        plain(
            RESPONSES,
            json!({"usage": small, "output": [search, search], "tool_usage": {"web_search": {"num_requests": 1}}}),
            32_500,
        ),
        plain(RESPONSES, json!({"usage": small, "output": [search, search, {"type": "file_search_call"}]}), 45_000),
        (
            RESPONSES,
            json!({"tools": [{"type": "web_search_preview"}]}),
            events([
                json!({"type": "response.web_search_call.completed"}),
                json!({"type": "response.completed", "response": {"usage": small, "output": [search]}}),
            ]),
            32_500,
        ),
        (CHAT, json!({"web_search_options": {}}), json!({"usage": small}).to_string(), 32_500),
        plain(GENERATE, json!({"candidates": [grounded], "usageMetadata": {"promptTokenCount": 10}}), 20_030),
        (
            RESPONSES,
            json!({"tools": [{"type": "image_generation", "model": "painter"}]}),
            json!({"usage": small, "tool_usage": {"image_gen": drawing}}).to_string(),
            22_500 + 500 + 2000 + 40_000,
        ),
        (
            RESPONSES,
            json!({"tools": [{"type": "image_generation"}]}),
            json!({"usage": small, "tool_usage": {"image_gen": drawing}}).to_string(),
            22_500 + 900 + 120_000,
        ),
        plain("/v1beta/models/house:batchEmbedContents", json!({"usageMetadata": {"promptTokenCount": 7}}), 21),
        plain("/v1beta/models/house:embedContent", json!({"embedding": {"values": [0.5]}}), INPUT),
        plain("/v1/projects/p/publishers/anthropic/models/sage:rawPredict", json!({"usage": small}), 75_000),
        plain("/v1/projects/p/publishers/anthropic/models/sage:streamRawPredict", json!({"usage": small}), 75_000),
        plain("/v1/projects/p/publishers/anthropic/models/count-tokens:rawPredict", json!({"input_tokens": 9}), 0),
    ];
    let from_cache =
        cached.map(|name| chat(json!({"prompt_tokens": 100_000, "completion_tokens": 0, name: 90_000}), 57_000));
    let gateway = assert_costs(cases.into_iter().chain(from_cache)).await;
    assert!(gateway.metrics().await.get("penstock_model_unpriced_total").is_none());
}

#[tokio::test]
async fn a_call_pays_for_the_tier_and_the_models_that_its_answer_names() {
    let usage = json!({"input_tokens": 500, "output_tokens": 100});
    let tiered = |asked: Value, named: Value, cost| {
        (CHAT, asked, json!({"service_tier": named, "usage": usage}).to_string(), cost)
    };
    let step = |kind: &str, model: &str, output: u64| json!({"type": kind, "model": model, "input_tokens": 500, "output_tokens": output});
    let steps = |extra: Value, category: Value, steps: [Value; 2], cost| {
        let content = json!([{"type": "fallback", "trigger": {"category": category}}]);
        let usage = json!({"input_tokens": 500, "output_tokens": 100, "iterations": steps});
        (MESSAGES, extra, json!({"usage": usage, "content": content}).to_string(), cost)
    };
    let (advisor, fallbacks) =
        (json!({"tools": [{"type": "advisor_20260301", "model": "sage"}]}), json!({"fallbacks": [{"model": "sage"}]}));
    let refusal = |category: Value, output: u64, cost| {
        let usage = json!({"input_tokens": 500, "output_tokens": output});
        plain(MESSAGES, json!({"usage": usage, "stop_reason": "refusal", "stop_details": {"category": category}}), cost)
    };
    let gateway = assert_costs([
        tiered(json!({"service_tier": "priority"}), json!("priority"), 5100),
        tiered(json!({"service_tier": "priority"}), json!("default"), 3000),
        tiered(json!({"service_tier": "flex"}), json!(null), 1500),
        tiered(json!({"fallbacks": [{"model": "house-2", "speed": "fast"}]}), json!("standard"), 3000),
        tiered(json!({"tools": [{"type": "function", "speed": "flex"}]}), json!(null), 3000),
        tiered(json!({"service_tier": "auto"}), json!("priority"), 5100),
        tiered(json!({"service_tier": "fast", "model": "plain"}), json!("priority"), 1200),
        plain(
            MESSAGES,
            json!({"usage": {"input_tokens": 1000, "output_tokens": 0, "service_tier": "standard", "speed": "fast"}}),
            18_000,
        ),
        plain(
            GENERATE,
            json!({"usageMetadata": {"promptTokenCount": 1000, "trafficType": "ON_DEMAND_PRIORITY"}}),
            5100,
        ),
        plain(GENERATE, json!({"usageMetadata": {"promptTokenCount": 1000, "trafficType": "ON_DEMAND"}}), INPUT),
        steps(advisor, json!(null), [step("message", "house-1", 100), step("advisor_message", "sage", 100)], 13_000),
        steps(
            fallbacks.clone(),
            json!("cyber"),
            [step("message", "house", 0), step("fallback_message", "sage-20300101", 100)],
            10_000,
        ),
        steps(
            fallbacks.clone(),
            json!("bio"),
            [step("message", "house", 0), step("fallback_message", "sage", 100)],
            11_500,
        ),
        steps(
            fallbacks,
            json!("cyber"),
            [step("message", "house", 100), step("fallback_message", "sage", 100)],
            13_000,
        ),
        (CHAT, json!({"models": ["sage"]}), json!({"model": "sage", "usage": usage}).to_string(), 10_000),
        (CHAT, json!({}), json!({"model": "sage", "usage": usage}).to_string(), 3000),
        refusal(json!(null), 0, 0),
        refusal(json!("cyber"), 0, 0),
        refusal(json!("bio"), 0, 1500),
        refusal(json!("cyber"), 100, 3000),
        // Only these three answers reveal something that has no price.
        tiered(json!({}), json!("scale"), 18_000),
        steps(
            json!({"fallbacks": "default"}),
            json!(null),
            [step("message", "house", 0), step("fallback_message", "new", 100)],
            18_000,
        ),
        plain(RESPONSES, json!({"usage": usage, "output": [{"type": "code_interpreter_call"}]}), 13_000),
    ])
    .await;
    assert_eq!(gateway.metric("penstock_model_unpriced_total").await, 3.);
}

#[tokio::test]
async fn a_call_that_fails_pays_for_what_was_reported_or_delivered() {
    let stream = |path, text: String, cost| (path, json!({"max_tokens": 32_000}), text, cost);
    let error = json!({"error": {"message": "No."}});
    let (delta, delivered) = (json!({"choices": [{"delta": {"content": words()}}]}), INPUT + 1500);
    let finish = |reason: &str| json!({"choices": [{"delta": {}, "finish_reason": reason}]});
    let opening = json!({"type": "message_start", "message": {"usage": {"input_tokens": 10_000, "output_tokens": 1}}});
    let text = json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": words()}});
    let part = json!({"candidates": [{"content": {"parts": [{"text": words()}]}}]});
    let written = json!({"type": "response.output_text.delta", "delta": words()});
    let failed = |usage: Value| json!({"type": "response.failed", "response": {"status": "failed", "usage": usage}});
    let zeros = json!({"choices": delta["choices"], "usage": {"prompt_tokens": 0, "completion_tokens": 0}});

    let without_output = [
        error.to_string(),
        json!({"error": "No."}).to_string(),
        json!({"object": "error", "message": "No."}).to_string(),
        json!({"status": "failed", "error": null}).to_string(),
        json!({"choices": [{"error": {"code": 502}}]}).to_string(),
        json!({"base_resp": {"status_code": 1002}}).to_string(),
        finish("error").to_string(),
        String::new(),
        events([error.clone()]) + DONE,
        format!("event: error\ndata: No.\n\n{DONE}"),
        events([json!({"choices": [{"delta": {"role": "assistant"}}]})]),
    ];
    let after_output = [
        String::new(),
        BREAK.to_owned(),
        events([error.clone()]) + DONE,
        events([finish("error")]) + DONE,
        events([finish("abort")]) + DONE,
        events([finish("insufficient_system_resource")]) + DONE,
        events([json!({"x_groq": {"error": "over_capacity"}})]) + DONE,
    ];
    let others = [
        stream(MESSAGES, json!({"type": "error", "error": {}}).to_string(), 0),
        stream(MESSAGES, events([opening.clone(), text.clone()]), 30_000 + 101 * 15),
        stream(MESSAGES, events([opening, json!({"type": "error"})]), 30_015),
        stream(RESPONSES, events([written.clone()]), delivered),
        stream(RESPONSES, events([written.clone(), failed(json!(null))]), delivered),
        stream(RESPONSES, events([failed(json!(null))]), 0),
        stream(RESPONSES, events([written, failed(json!({"input_tokens": 10, "output_tokens": 2}))]), 60),
        stream(GENERATE, format!("[{part},{BREAK}"), delivered),
        stream(GENERATE, format!("[{part}"), delivered),
        stream(GENERATE, format!("[{part},{error}]"), delivered),
        stream(GENERATE, format!("[{error}]"), 0),
        stream(GENERATE, events([part]), delivered),
        stream(GENERATE, json!({"promptFeedback": {"blockReason": "OTHER"}}).to_string(), 0),
        stream(CHAT, format!(r#"{{"choices": [{{"message": {{"content": "{}{BREAK}"#, words()), delivered),
        stream(CHAT, events([zeros.clone()]), delivered),
        // Only a success without usage pays the estimate.
        stream(CHAT, events([zeros]) + DONE, INPUT + 480_000),
        stream(CHAT, events([delta.clone(), finish("stop")]) + DONE, INPUT + 480_000),
    ];
    let failures = without_output.map(|text| stream(CHAT, text, 0)).into_iter();
    let cut = after_output.map(|end| stream(CHAT, events([delta.clone()]) + &end, delivered));
    let gateway = assert_costs(failures.chain(cut).chain(others)).await;

    let before = used(&gateway, "budget").await;
    let answer = json!({"error": {"code": 500}, "usage": {"prompt_tokens": 10, "completion_tokens": 2}});
    assert_eq!(ask(&gateway, CHAT, &body_of(1000, json!({})), answer).header("x-status", 500).await.status, 500);
    used_reaches(&gateway, "budget", before + 60).await;
}

#[tokio::test]
async fn nothing_runs_unpriced_and_the_refusal_names_the_line_to_add() {
    let script = Script::start();
    let gateway = script.setup(BUDGET).start().await;
    let (model, search) = (r#""new": {input: DOLLARS, output: DOLLARS}"#, r#""sage": {each: {web_search: DOLLARS}}"#);
    let tool = |tool: Value| json!({"model": "sage", "tools": [{"type": "function"}, tool]});
    for (path, extra, line) in [
        (CHAT, json!({"model": "new"}), model),
        (MESSAGES, tool(json!({"type": "advisor_20260301", "model": "new"})), model),
        (MESSAGES, json!({"fallbacks": [{"model": "sage"}, {"model": "new"}]}), model),
        (CHAT, json!({"models": ["new"]}), model),
        (CHAT, tool(json!({"type": "openrouter:advisor", "parameters": {"model": "new"}})), model),
        (CHAT, json!({"plugins": [{"id": "fusion", "analysis_models": ["new"]}]}), model),
        (CHAT, json!({"compound_custom": {"models": {"answering_model": "new"}}}), model),
        (RESPONSES, tool(json!({"type": "image_generation", "model": "new"})), model),
        (RESPONSES, tool(json!({"type": "image_generation"})), "each: {image_generation: DOLLARS}"),
        (RESPONSES, tool(json!({"type": "code_interpreter"})), "each: {code_interpreter: DOLLARS}"),
        (RESPONSES, tool(json!({"type": "shell", "environment": {"type": "container_auto"}})), "code_interpreter"),
        (RESPONSES, tool(json!({"type": "web_search_preview_2025_03_11"})), search),
        (MESSAGES, tool(json!({"type": "web_search_20260209"})), search),
        (CHAT, json!({"model": "sage", "web_search_options": {}}), search),
        (CHAT, json!({"model": "sage", "plugins": [{"id": "web"}]}), search),
        ("/v1beta/models/sage:generateContent", json!({"tools": [{"googleSearch": {}}]}), search),
        ("/v1beta/models/sage:generateContent", json!({"tools": {"google_search": {}}}), search),
        (CHAT, json!({"service_tier": "scale"}), r#""house": {tiers: {scale: FACTOR}}"#),
        (MESSAGES, json!({"fallbacks": [{"model": "sage", "speed": "fast"}]}), r#""sage": {tiers: {fast: FACTOR}}"#),
        (MESSAGES, json!({"model": "plain", "speed": "fast"}), r#""plain": {tiers: {fast: FACTOR}}"#),
        (GENERATE, json!({"serviceTier": "offpeak"}), "tiers: {offpeak: FACTOR}"),
    ] {
        let refused = ask(&gateway, path, &body_of(100, extra.clone()), "").await;
        assert_eq!(refused.status, 403, "{extra}");
        assert_mentions(refused.json()["error"]["message"].as_str().unwrap(), &["no price", "prices.models", line]);
    }
    let by_header = ask(&gateway, GENERATE, &json!({}), "").header("x-vertex-ai-llm-shared-request-type", "offpeak");
    assert_eq!((by_header.await.status, script.upstream.requests()), (403, 0));

    for extra in [
        tool(json!({"type": "function", "parameters": {"model": "new", "type": "web_search"}})),
        tool(json!({"name": "mine", "input_schema": {"properties": {"model": {"type": "string"}}}})),
        tool(json!({"type": "web_fetch_20250910"})),
        tool(json!({"codeExecution": {}})),
        json!({"model": "sage", "service_tier": "standard_only", "speed": "standard", "web_search_options": null}),
    ] {
        assert_eq!(ask(&gateway, MESSAGES, &body_of(100, extra.clone()), "").await.status, 200, "{extra}");
    }
}

#[tokio::test]
async fn a_header_earns_a_discount_only_if_the_answer_confirms_it() {
    let script = Script::start();
    let (gateway, mut total) = (script.setup(BUDGET).start().await, 0);
    for (asked, named, cost) in
        [("flex", None, INPUT), ("flex", Some("ON_DEMAND_FLEX"), 1500), ("priority", None, 5100)]
    {
        let answer = json!({"usageMetadata": {"promptTokenCount": 1000, "trafficType": named}}).to_string();
        let call = ask(&gateway, GENERATE, &json!({}), &answer).header("x-vertex-ai-llm-shared-request-type", asked);
        assert_eq!(call.await.status, 200);
        total += cost;
        assert_eq!(used(&gateway, "budget").await, total, "{asked} {named:?}");
    }
}

#[tokio::test]
async fn a_call_that_waits_through_a_reload_goes_only_to_a_server_whose_price_it_has() {
    for (renames, status, cost) in [(json!({}), 200, INPUT), (json!({"*": "sage"}), 503, 0)] {
        let (old, new) = (Script::start(), Script::start());
        let config = |servers: &[Value]| {
            format!(
                "{PRICES}\nupstreams: {}",
                json!([{"name": "llm", "api": "openai", "capacity": {"max_wait": "1m"}, "servers": servers}])
            )
        };
        let full = json!({"url": old.upstream.url(), "capacity": {"concurrency": 1}});
        let gateway = Setup::new(BUDGET).config(&config(std::slice::from_ref(&full))).start().await;
        let answer = json!({"usage": {"input_tokens": 1000, "output_tokens": 0}}).to_string();
        let call = |answer: &str| ask(&gateway, CHAT, &body_of(1000, json!({})), answer).spawn();
        let first = call(&format!("{WAIT}{answer}"));
        eventually("the first call is sent", async || old.upstream.requests() == 1).await;
        let waiting = call(&answer);
        gateway.metric_reaches("penstock_capacity_waiting", 1.).await;

        gateway.edit_config(&config(&[full, json!({"url": new.upstream.url(), "models": renames})])).await;
        assert_eq!(waiting.await.unwrap().status, status);
        old.go_on(1);
        assert_eq!(first.await.unwrap().status, 200);
        used_reaches(&gateway, "budget", INPUT + cost).await;
    }
}

#[tokio::test]
async fn a_rules_own_weights_take_the_same_keys_and_let_other_tiers_and_tools_pass() {
    let rules = "rules: [{name: own, key: global, limit: 50_000_000/366d, cost: {tokens_by_model: {
        house: {input: 2.5, output: 10, above: {tokens: 200_000, output: 15}, tiers: {priority: 2}, each: {web_search: 0.01}},
        sage: {input: 10, output: 50}}}}]";
    let script = Script::start();
    let (gateway, mut total) = (script.setup(rules).config("prices: null").start().await, 0);
    let advisor = |model: &str| json!({"tools": [{"type": "advisor_20260301", "model": model}]});
    let advice = json!([{"type": "advisor_message", "model": "sage", "input_tokens": 1, "output_tokens": 1}]);
    for (extra, usage, cost) in [
        (json!({}), json!({"input_tokens": 300_000, "output_tokens": 1000}), 765_000),
        (
            json!({}),
            json!({"input_tokens": 10, "output_tokens": 0, "service_tier": "priority", "server_tool_use": {"web_search_requests": 5}}),
            50_050,
        ),
        (
            json!({"speed": "fast", "tools": [{"type": "code_execution_20250825"}]}),
            json!({"input_tokens": 10, "output_tokens": 0, "speed": "fast"}),
            25,
        ),
        (advisor("sage"), json!({"input_tokens": 10, "output_tokens": 0, "iterations": advice}), 85),
    ] {
        assert_eq!(ask(&gateway, MESSAGES, &body_of(100, extra), json!({"usage": usage})).await.status, 200);
        total += cost;
        assert_eq!(used(&gateway, "own").await, total, "{usage}");
    }
    assert_eq!(ask(&gateway, MESSAGES, &body_of(100, advisor("new")), "").await.status, 403);
}

#[tokio::test]
async fn escapes_and_sealed_reasoning_are_not_estimated_as_text() {
    let script = Script::start();
    let gateway = script.setup(BUDGET).start().await;
    let cost = async |text: String| {
        let before = used(&gateway, "budget").await;
        let body = format!(r#"{{"model":"plain","max_tokens":1,"messages":[{text}]}}"#);
        assert_eq!(ask(&gateway, CHAT, &json!({}), "{}").body(body).await.status, 200);
        used(&gateway, "budget").await - before
    };
    let written = cost(format!(r#""{}""#, "жa😀".repeat(10_000))).await;
    assert_eq!(
        (written / 100, cost(format!(r#""{}""#, r"\u0436\u0061\ud83d\ude00".repeat(10_000))).await),
        (175, written)
    );
    for name in ["thoughtSignature", "thought_signature", "encrypted_content", "signature"] {
        assert!(cost(json!({name: "gAAAAB+/".repeat(112_500)}).to_string()).await < 30);
        assert!(cost(json!({name: "Plain words. ".repeat(4000)}).to_string()).await > 13_000);
    }
}

#[tokio::test]
async fn a_search_is_billed_as_the_model_that_ran_it_is() {
    let script = Script::start();
    let server = json!({"url": script.upstream.url(), "models": {"house": "gemini-2.5-flash"}});
    let config = json!({"upstreams": [{"name": "gemini", "api": "gemini", "servers": [server]}],
        "prices": {"models": {"gemini-*": {"input": 1, "output": 1, "each": {"web_search": 0.01}}}}});
    let gateway = script.setup(BUDGET).config(&config.to_string()).start().await;
    let grounded = json!({"groundingMetadata": {"webSearchQueries": ["a", "b"]}, "finishReason": "STOP"});
    let answer = json!({"candidates": [grounded], "usageMetadata": {"promptTokenCount": 10}});
    assert_eq!(ask(&gateway, GENERATE, &json!({}), answer).await.status, 200);
    assert_eq!(used(&gateway, "budget").await, 10_010);
}

#[tokio::test]
async fn an_image_is_estimated_wherever_its_bytes_are() {
    let script = Script::start();
    let gateway = script.setup(BUDGET).start().await;
    let image = json!({"type": "image_url", "image_url": {"url": "https://images.example/a.png"}});
    let file = json!({"type": "file", "file": {"file_data": "data:"}});
    let body = json!({"model": "plain", "max_tokens": 1, "messages": [{"content": [image, file]}]});
    assert_eq!(ask(&gateway, CHAT, &body, "{}").await.status, 200);
    assert_eq!(used(&gateway, "budget").await, 2_001 + (body.to_string().len() - "data:".len()).div_ceil(4) as u64);
}
