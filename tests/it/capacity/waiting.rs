//! Who waits at one gateway, in which order, and what becomes of those who are never sent.

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use http::Response;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use serde_json::json;

use super::{Load, WAITING, in_front_of, queued, upstreams};
use crate::harness::{Gateway, Setup, Signal, Store, Upstream, clear_of_the_hour, count, in_time, on_both_stores};

const ONE_AT_A_TIME: &str = "{concurrency: 1, max_wait: 10m, share_by: user, priorities: [
    {when: {path: /high}, priority: high},
    {when: {path: /low}, priority: low},
    {when: {path: /hasty}, priority: normal, max_wait: 50ms}]}";
const IN_FLIGHT: &str = "penstock_capacity_in_flight";

on_both_stores!(a_shed_request_spends_no_quota_and_no_credit);

fn one_at_a_time(store: Store, rules: &str) -> Setup {
    in_front_of(&Upstream::echo(), store, rules, ONE_AT_A_TIME)
}

/// Its only slot is taken until the upstream is released.
async fn full_gateway(setup: Setup) -> Gateway {
    let gateway = setup.start().await;
    tokio::spawn(gateway.get("/first").user("first").held().try_send());
    gateway.upstream().holds(1).await;
    gateway
}

fn targets(gateway: &Gateway) -> Vec<String> {
    gateway.upstream().seen().into_iter().map(|seen| seen.target).collect()
}

#[tokio::test]
async fn what_is_over_the_number_waits_and_is_served() {
    let (load, upstream) = Load::upstream(20);
    let gateway = in_front_of(&upstream, Store::Memory, "rules: []", "{concurrency: 4, max_wait: 1m}").start().await;
    assert_eq!(count(&gateway.get("/").at_once(100).await, 200), 100);
    assert_eq!(load.peak(), 4);
    assert_eq!(gateway.metric("penstock_capacity_limit").await, 4.);
    assert_eq!(gateway.metric(r#"penstock_capacity_wait_seconds_count{upstream="api",priority="normal"}"#).await, 100.);
    gateway.metric_reaches(IN_FLIGHT, 0.).await;
}

#[tokio::test]
async fn priority_goes_first_and_then_the_client_that_has_had_least() {
    let gateway = full_gateway(one_at_a_time(Store::Memory, "rules: []")).await;
    let mut replies = Vec::new();
    for (target, user) in [("/low", "a"), ("/b1", "b"), ("/b2", "b"), ("/b3", "b"), ("/c", "c"), ("/high", "b")] {
        replies.push(queued(&gateway, gateway.get(target).user(user).upstream_delay(20)).await);
    }
    assert_eq!(gateway.metric(&format!(r#"{WAITING}{{priority="normal"}}"#)).await, 4.);
    gateway.upstream().release();
    assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
    let mut order = targets(&gateway);
    order[2..4].sort();
    assert_eq!(order, ["/first", "/high", "/b1", "/c", "/b2", "/b3", "/low"]);

    let log = gateway.access_log(7).await;
    let low = log.iter().find(|line| line["path"] == "/low").unwrap();
    assert_eq!(low["priority"], "low");
    assert!(low["wait_ms"].as_f64().unwrap() >= 100., "{low}");
}

async fn a_shed_request_spends_no_quota_and_no_credit(store: Store) {
    clear_of_the_hour().await;
    let gateway =
        one_at_a_time(store, "rules: [{name: quota, key: user, limit: 1/day, algorithm: fixed_window}]").start().await;
    let grant = json!({"rule": "quota", "key": "ada", "amount": 1}).to_string();
    assert_eq!(gateway.admin.request("POST", "/api/credits").body(grant).await.status, 200);
    // The first round would have taken the quota, and the second the credit.
    for round in 0..2 {
        let holder = gateway.get("/").user(round).held().spawn();
        gateway.upstream().holds(1).await;
        for _ in 0..2 {
            let shed = gateway.get("/hasty").user("ada").await;
            assert!(shed.status == 503 && shed.number("retry-after") >= 1, "{shed:?}");
        }
        gateway.upstream().release();
        holder.await.unwrap();
        assert_eq!(gateway.get("/").user("ada").await.status, 200);
    }
    assert_eq!(gateway.get("/").user("ada").await.status, 429);
    assert!(!targets(&gateway).contains(&"/hasty".to_owned()));
    assert_eq!(gateway.metric(r#"penstock_capacity_shed_total{priority="normal"}"#).await, 4.);
    assert_eq!(gateway.metric(r#"penstock_requests_total{decision="unavailable"}"#).await, 4.);
}

#[tokio::test]
async fn a_request_that_a_rule_refuses_never_waits() {
    let gateway =
        full_gateway(one_at_a_time(Store::Memory, "rules: [{name: none, match: {path: /no}, limit: 0/hour}]")).await;
    assert_eq!(gateway.get("/no").await.status, 429);
}

#[tokio::test]
async fn a_client_that_leaves_the_queue_is_never_forwarded() {
    let gateway = full_gateway(one_at_a_time(Store::Memory, "rules: []")).await;
    for length in [0, 3 << 20] {
        queued(&gateway, gateway.post("/left").body(vec![b'x'; length])).await.abort();
        gateway.metric_reaches(WAITING, 0.).await;
    }
    gateway.upstream().release();
    assert_eq!(gateway.get("/next").await.status, 200);
    assert_eq!(targets(&gateway), ["/first", "/next"]);
}

#[tokio::test]
async fn a_slow_upload_takes_no_slot() {
    let gateway = one_at_a_time(Store::Memory, "rules: []").start().await;
    let mut slow = gateway.socket().await;
    slow.send("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 4\r\nexpect: 100-continue\r\n\r\n").await;
    assert!(slow.read_head().await.contains("100"));
    assert_eq!(gateway.get("/hasty").await.status, 200);
    slow.send("done").await;
    assert!(slow.read_until("done").await.contains("200"));
}

#[tokio::test]
async fn a_slot_outlasts_its_client_until_the_upstream_answers() {
    let gateway = one_at_a_time(Store::Memory, "rules: []").start().await;
    let leaving = gateway.get("/").held().spawn();
    gateway.upstream().holds(1).await;
    leaving.abort();
    gateway.metric_reaches("penstock_connections", 0.).await;
    assert_eq!(gateway.get("/hasty").await.status, 503);
    gateway.upstream().release();
    assert_eq!(gateway.get("/").await.status, 200);
}

#[tokio::test]
async fn a_download_keeps_its_slot_to_its_end_and_an_event_stream_to_its_head() {
    let upstream = Upstream::with(async |request| {
        let kind = if request.uri().path() == "/events" { "text/event-stream" } else { "text/plain" };
        let endless =
            futures_util::StreamExt::chain(stream::iter([Ok(Frame::data(Bytes::from("x")))]), stream::pending());
        Response::builder().header("content-type", kind).body(StreamBody::new(endless).boxed_unsync()).unwrap()
    });
    let gateway = in_front_of(&upstream, Store::Memory, "rules: []", ONE_AT_A_TIME).start().await;
    let _events = gateway.get("/events").open().await.unwrap();
    let download = gateway.get("/file").open().await.unwrap();
    assert_eq!(gateway.get("/hasty").await.status, 503);
    drop(download);
    gateway.metric_reaches(IN_FLIGHT, 0.).await;
}

#[tokio::test]
async fn a_full_queue_sheds_the_heaviest_client_of_the_lowest_priority() {
    let gateway = full_gateway(one_at_a_time(Store::Memory, "rules: []").config("max_requests: 12")).await;
    let mut replies = Vec::new();
    for (target, user, times) in [("/low", "light", 1), ("/low", "heavy", 3), ("/normal", "heaviest", 5)] {
        for _ in 0..times {
            replies.push(queued(&gateway, gateway.get(target).user(user)).await);
        }
    }
    replies.push(gateway.get("/high").spawn());
    assert_eq!(in_time("the last of the heavy client is shed", replies.remove(3)).await.unwrap().status, 503);
    gateway.upstream().release();
    assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
}

#[tokio::test]
async fn shutdown_answers_those_who_wait() {
    let mut gateway = full_gateway(one_at_a_time(Store::Memory, "rules: []")).await;
    let waiting = queued(&gateway, gateway.get("/")).await;
    gateway.process.signal(Signal::TERM);
    let reply = waiting.await.unwrap();
    assert_eq!((reply.status, reply.number("retry-after")), (503, 1));
    gateway.upstream().release();
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn a_reload_keeps_the_queue_and_what_is_in_flight() {
    let gateway = full_gateway(one_at_a_time(Store::Memory, "rules: []")).await;
    let mut replies = Vec::new();
    for _ in 0..3 {
        replies.push(queued(&gateway, gateway.get("/").held()).await);
    }
    gateway.edit_config(&upstreams(gateway.upstream(), "{concurrency: 3, max_wait: 1m}")).await;
    gateway.upstream().holds(3).await;
    assert_eq!((gateway.metric(WAITING).await, gateway.metric(IN_FLIGHT).await), (1., 3.));

    // Without a capacity, nothing is left to wait for.
    gateway.edit_config(&format!("upstreams: [{{name: api, servers: ['{}']}}]", gateway.upstream().url())).await;
    gateway.upstream().holds(4).await;
    gateway.upstream().release();
    assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
    assert_eq!(gateway.metrics().await.get(WAITING), None);
}

#[tokio::test]
async fn a_request_that_waits_through_a_reload_takes_no_old_credential_to_a_new_server() {
    let [old, new] = [(); 2].map(|()| Upstream::echo());
    let config = |server: &Upstream, token| {
        let fields = format!("capacity: {ONE_AT_A_TIME}, set_headers: {{authorization: {token}}}");
        format!("upstreams: [{{name: api, servers: ['{}'], {fields}}}]", server.url())
    };
    let gateway = full_gateway(Setup::new("rules: []").upstream(&old).config(&config(&old, "old"))).await;
    let waiting = queued(&gateway, gateway.get("/")).await;
    gateway.edit_config(&config(&new, "new")).await;
    old.release();
    assert_eq!([waiting.await.unwrap().status, gateway.get("/").await.status], [503, 200]);
    assert_eq!((old.requests(), new.requests()), (1, 1));
    assert_eq!(new.last().headers["authorization"], "new");
}

#[tokio::test]
async fn servers_take_turns_by_weight_under_their_own_paths_and_a_backup_waits_for_a_failure() {
    for capacity in ["", ", capacity: 5"] {
        let [one, other, spare] = [(); 3].map(|()| Upstream::echo());
        let config = format!(
            "upstreams: [{{name: api{capacity}, servers: [{{url: '{}/v2/', weight: 3, set_headers: {{x-zone: a}}}}, '{}', \
             {{url: '{}', name: spare, backup: true}}]}}]",
            one.url(),
            other.url(),
            spare.url()
        );
        let gateway = Setup::new("rules: []").config(&config).config("log: {access: access.log}").start().await;
        assert_eq!(gateway.passes("/x?y", 8).await, 8);
        assert_eq!([&one, &other, &spare].map(Upstream::requests), [6, 2, 0]);
        assert_eq!((&*one.last().target, &one.last().headers["x-zone"]), ("/v2/x?y", &"a".parse().unwrap()));
        gateway.get("/../secret").at_once(4).await;
        assert_eq!(one.requests(), 6);

        join_all([one.stop(), other.stop()]).await;
        // These may still meet a connection that is closing.
        gateway.get("/").at_once(8).await;
        assert_eq!(gateway.post("/").body("kept").await.text(), "kept");
        assert_eq!(gateway.access_log(21).await[20]["server"], "spare");
    }
}
