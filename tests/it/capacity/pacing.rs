//! `capacity.limit`, for those who call somebody else's API.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Response;
use http_body_util::BodyExt;

use super::{in_front_of, upstreams};
use crate::harness::{Store, Upstream, count, eventually, full, on_both_stores};

on_both_stores!(a_raised_limit_applies_at_once);

async fn a_raised_limit_applies_at_once(store: Store) {
    let api = Upstream::echo();
    let gateway = in_front_of(&api, store, "rules: []", "{limit: 1/hour, max_wait: 20s}").start().await;
    assert_eq!(gateway.get("/").await.status, 200);
    gateway.edit_config(&upstreams(&api, "{limit: 100/second, max_wait: 20s}")).await;
    assert_eq!(gateway.passes("/", 5).await, 5);
}

/// Echoes `allowed` requests a second. One more, and it refuses all for a second.
fn strict_api(allowed: usize) -> Upstream {
    let state = Arc::new(Mutex::new((VecDeque::<Instant>::new(), Instant::now())));
    Upstream::with(move |request| {
        let ((calls, punished_until), now) = (&mut *state.lock().unwrap(), Instant::now());
        calls.retain(|&call| now - call < Duration::from_secs(1));
        if calls.len() >= allowed {
            *punished_until = now + Duration::from_secs(1);
        }
        let is_refused = now < *punished_until;
        calls.extend((!is_refused).then_some(now));
        async move {
            let body = full(request.into_body().collect().await.unwrap().to_bytes());
            let response =
                if is_refused { Response::builder().status(429).header("retry-after", 1) } else { Response::builder() };
            response.body(body).unwrap()
        }
    })
}

#[tokio::test]
async fn the_recipe_gets_forty_workers_through_to_a_strict_api() {
    let (_, section) = include_str!("../../../docs/capacity.md").split_once("# Calling somebody else's API\n").unwrap();
    let (recipe, _) = section.split_once("```yaml\n").unwrap().1.split_once("```").unwrap();
    let api = strict_api(10);
    let fleet = Store::Redis
        .setup("rules: []")
        .config(&recipe.replace("https://api.partner.example", &api.url()))
        .fleet(2)
        .await;
    let replies = fleet.at_once(40, |gateway| gateway.post("/orders").body("an order")).await;
    assert!(replies.iter().all(|reply| (reply.status, &*reply.text()) == (200, "an order")), "{replies:?}");
    assert_eq!(api.last().headers["host"], api.address().to_string());
}

#[tokio::test]
async fn a_request_that_gets_429_waits_and_is_sent_again_with_its_body() {
    let api = strict_api(2);
    let gateway = in_front_of(&api, Store::Memory, "rules: []", "{limit: 100/second, max_wait: 20s}").start().await;
    let replies = gateway.post("/").body("twice").at_once(6).await;
    assert!(replies.iter().all(|reply| (reply.status, &*reply.text()) == (200, "twice")), "{replies:?}");
    assert!(gateway.metric(r#"penstock_upstream_responses_total{code="429"}"#).await >= 1.);
    assert_eq!(gateway.metric("penstock_requests_total").await, 6.);
}

#[tokio::test]
async fn retry_after_pauses_the_server_at_every_gateway() {
    let fleet =
        in_front_of(&Upstream::echo(), Store::Redis, "rules: []", "{limit: 100/second, max_wait: 10s}").fleet(2).await;
    // The wait is longer than `max_wait`, so the client gets the answer as it is.
    let punished = fleet[0].get("/").upstream_status(429).upstream_header("retry-after", 55).await;
    assert_eq!((punished.status, punished.number("retry-after")), (429, 55));
    eventually("the other gateway has heard", async || fleet[1].get("/").await.status == 503).await;

    let sent = fleet[0].upstream().requests();
    let replies = fleet.at_once(4, |gateway| gateway.get("/")).await;
    assert!(replies.iter().all(|reply| reply.status == 503 && reply.number("retry-after") > 10), "{replies:?}");
    assert_eq!(fleet[0].upstream().requests(), sent);
}

#[tokio::test]
async fn without_a_rate_a_429_is_about_one_client_and_is_passed_on() {
    let gateway = in_front_of(&Upstream::echo(), Store::Memory, "rules: []", "4").start().await;
    let refused = gateway.get("/").upstream_status(429).upstream_header("retry-after", 50).at_once(2).await;
    assert_eq!((count(&refused, 429), gateway.get("/").await.status, gateway.upstream().requests()), (2, 200, 3));
}
