//! One customer, one fault, and the exact bill.

use std::net::Ipv4Addr;

use futures_util::future::join_all;
use serde_json::json;

use super::audit::Bill;
use super::{Books, PREPAID, confirm, entries, fields, grant, pair, pair_that_shares, statement, usage, with_books};
use crate::counting::WINDOW_ALGORITHMS;
use crate::harness::{
    Fleet, Folder, Gateway, RedisServer, Setup, Signal, Traffic, assert_mentions, count, crowd, eventually, pause,
};
use crate::redis::sentinel::Group;
use crate::redis::shards::Cluster;
use crate::redis::store_is_up;

with_books! {
    overage_during_a_freeze_is_billed: sqlite, no_database;
    a_prepaid_customer_is_served_while_redis_is_down: postgres, no_database;
    a_gateway_that_has_not_seen_a_customer_asks_the_database: sqlite;
    requests_that_are_refused_in_a_stall_spend_no_credits: sqlite, no_database;
    what_allow_lets_pass_is_charged_afterwards: postgres, no_database;
    an_outage_gives_only_what_was_left: postgres, no_database;
    a_share_ends_with_its_outage: sqlite;
    restarts_during_an_outage_renew_no_share: sqlite, no_database;
    a_planned_failover_loses_no_grant_and_returns_no_credit: postgres;
    what_redis_forgets_is_restored: postgres, sqlite;
    a_reset_a_take_back_and_credits_under_a_short_limit_outlast_redis: sqlite;
    every_algorithm_gives_only_what_was_left: sqlite, no_database;
    a_request_that_the_gateway_fails_during_an_outage_pays_nothing: sqlite, no_database;
    a_request_that_loses_a_race_in_another_slot_spends_no_credit: sqlite, no_database;
    credits_pay_while_a_slot_is_stuck_in_its_move: sqlite, no_database;
    credits_pay_while_the_acl_denies_hmget: sqlite, no_database;
    a_stop_fails_if_it_has_nowhere_to_keep_unsent_charges: no_database;
    a_gateway_sends_what_another_left_in_the_same_data: no_database;
}

/// How many of so many requests from `ada` pass, which go to the gateways in turn.
async fn served(gateways: &[Gateway], requests: usize) -> usize {
    let replies = crowd(requests, |turn| gateways[turn % gateways.len()].get("/").user("ada")).await;
    assert_eq!(count(&replies, 200) + count(&replies, 429), requests);
    count(&replies, 200)
}

async fn kill_redis(fleet: &[Gateway]) {
    fleet[0].redis().kill();
    store_is_up(fleet, false).await;
}

async fn overage_during_a_freeze_is_billed(books: Books) {
    let fleet = books.fleet("rules: [{name: quota, key: user, limit: 100/month, overage: true}]").await;
    assert_eq!(served(&fleet, 50).await, 50);
    fleet[0].redis().freeze();
    assert_eq!(served(&fleet, 1_000).await, 1_000);
    fleet[0].redis().thaw();
    assert_eq!(served(&fleet, 250).await, 250);
    books.final_audit(fleet, &[Bill::new(100, 0, 1_300).with_overage()]).await;
}

async fn a_prepaid_customer_is_served_while_redis_is_down(books: Books) {
    let fleet = books.fleet(PREPAID).await;
    grant(&fleet[0], 14_610, "first").await;
    assert_eq!(served(&fleet, 10).await, 10);
    kill_redis(&fleet).await;
    for _ in 0..10 {
        assert_eq!(served(&fleet, 10).await, 10);
        pause(500).await;
    }
    fleet[0].redis().restart();
    books.final_audit(fleet, &[Bill::new(0, 14_610, 110)]).await;
}

async fn a_gateway_that_has_not_seen_a_customer_asks_the_database(books: Books) {
    let fleet = pair_that_shares(books.setup(PREPAID).redis(RedisServer::start())).await;
    grant(&fleet[0], 100, "first").await;
    assert_eq!(served(&fleet[..1], 60).await, 60);
    books.audit(&fleet[..1], &[Bill::new(0, 100, 60)]).await;
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet[1..], 100).await, 20);
    fleet[0].redis().restart();
    books.final_audit(fleet, &[Bill::new(0, 100, 80)]).await;
}

async fn requests_that_are_refused_in_a_stall_spend_no_credits(books: Books) {
    let fleet = books.fleet("rules: [{name: quota, key: user, limit: 0/month, cost: 100, on_failure: deny}]").await;
    grant(&fleet[0], 100_000, "first").await;
    let mut passed = 0;
    for _ in 0..5 {
        passed += count(&fleet.at_once(10, |gateway| gateway.get("/").user("ada")).await, 200);
        fleet[0].redis().freeze();
        let (replies, ()) = tokio::join!(fleet.at_once(10, |gateway| gateway.get("/").user("ada")), pause(500));
        assert_eq!(count(&replies, 503), 10);
        fleet[0].redis().thaw();
        store_is_up(&fleet, true).await;
    }
    assert!(passed > 0);
    books.final_audit(fleet, &[Bill::new(0, 100_000, 100 * passed)]).await;
}

async fn what_allow_lets_pass_is_charged_afterwards(books: Books) {
    let fleet = books.fleet("rules: [{name: quota, key: user, limit: 10/month, on_failure: allow}]").await;
    grant(&fleet[0], 20, "first").await;
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet, 100).await, 100);
    fleet[0].redis().restart();
    books.final_audit(fleet, &[Bill::new(10, 20, 100)]).await;
}

async fn an_outage_gives_only_what_was_left(books: Books) {
    let rules = "rules: [{name: quota, key: user, limit: 1000/month, cost: 10}]";
    let fleet = pair_that_shares(books.setup(rules).redis(RedisServer::lasting())).await;
    assert_eq!(served(&fleet, 86).await + served(&fleet[..1], 1).await + served(&fleet[1..], 1).await, 88);
    kill_redis(&fleet).await;
    let during = served(&fleet, 200).await;
    fleet[0].redis().restart();
    store_is_up(&fleet, true).await;
    assert!((11..=14).contains(&during), "{during}");
    books.audit(&fleet, &[Bill::new(1_000, 0, 880 + 10 * during)]).await;
    assert_eq!(served(&fleet, 20).await, 12_usize.saturating_sub(during));
}

async fn a_share_ends_with_its_outage(books: Books) {
    let rules = "rules: [{name: quota, key: user, limit: 100/month}]";
    let fleet = pair_that_shares(books.setup(rules).redis(RedisServer::lasting())).await;
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet[1..], 1).await, 1);
    fleet[0].redis().restart();
    store_is_up(&fleet, true).await;
    books.audit(&fleet[..1], &[Bill::new(100, 0, 1)]).await;
    assert_eq!(served(&fleet[..1], 120).await, 99);
    // By then the database has it all, and what Redis told the other gateway is old.
    pause(3_000).await;
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet[1..], 20).await, 0);
}

async fn restarts_during_an_outage_renew_no_share(books: Books) {
    let rules = "rules: [{name: quota, key: user, limit: 200/month}]";
    let mut fleet = pair_that_shares(books.setup(rules).redis(RedisServer::lasting())).await;
    kill_redis(&fleet).await;
    let mut passed = vec![served(&fleet, 220).await];
    for _ in 0..2 {
        fleet = Fleet::from_iter(join_all(fleet.into_iter().map(Gateway::restart)).await);
        passed.push(served(&fleet, 60).await);
    }
    fleet[0].redis().restart();
    let total = passed.iter().sum();
    assert!((150..=200).contains(&total), "{passed:?}");
    books.final_audit(fleet, &[Bill::new(200, 0, total)]).await;
}

async fn a_planned_failover_loses_no_grant_and_returns_no_credit(books: Books) {
    let group = Group::with("").await;
    let fleet = pair(books.setup(PREPAID).redis_url(&group.url())).await;
    grant(&fleet[0], 100_000, "first").await;
    let traffic = Traffic::start(&fleet, |client, _| client.get("/").user("ada"));
    for id in 0..200 {
        if id == 20 {
            let begins = async || group.sentinel.try_query::<()>("SENTINEL FAILOVER main").is_ok();
            eventually("a failover starts", begins).await;
        }
        grant(fleet.turn(id), 1, &id.to_string()).await;
        pause(10).await;
    }
    eventually("it ends", async || group.sentinel.log().contains("+switch-master")).await;
    traffic.flows(100).await;
    let passed = traffic.stop().await.len();
    books.final_audit(fleet, &[Bill::new(0, 100_200, passed)]).await;
}

async fn what_redis_forgets_is_restored(books: Books) {
    let rules = "rules: [{name: quota, key: user, limit: 10/month}]";
    let fleet = pair(books.setup(rules).redis(RedisServer::with("maxmemory-policy volatile-lru"))).await;
    let order = json!({"rule": "quota", "key": "ada", "amount": 50, "id": "order-1", "expires": "30d"});
    confirm(&fleet[0], &order).await;
    let evict = |redis: &RedisServer| ["1", "0"].map(|bytes| redis.run(&format!("CONFIG SET maxmemory {bytes}")));
    let faults: [&dyn Fn(&RedisServer); 2] = [&|redis| _ = evict(redis), &RedisServer::restart];
    for (fault, total) in faults.into_iter().zip([20, 40]) {
        assert_eq!(served(&fleet, 20).await, 20);
        books.audit(&fleet, &[Bill::new(10, 50, total)]).await;
        fault(fleet[0].redis());
        store_is_up(&fleet, true).await;
        books.audit(&fleet, &[Bill::new(10, 50, total)]).await;
        assert_eq!(confirm(&fleet[1], &order).await["applied"], false);
    }
    assert_eq!(served(&fleet, 50).await, 20);
    let ledger = entries(&statement(&fleet[0], "quota", "ada").await, &["kind", "id"]);
    assert_eq!(ledger, json!([["grant", "order-1"], ["spend", null]]));
}

async fn a_reset_a_take_back_and_credits_under_a_short_limit_outlast_redis(books: Books) {
    let fleet = books
        .fleet("rules: [{name: quota, key: user, limit: 10/month}, {name: short, key: user, limit: 0/minute}]")
        .await;
    grant(&fleet[0], 50, "first").await;
    confirm(&fleet[0], &json!({"rule": "short", "key": "ada", "amount": 100, "id": "first"})).await;
    assert_eq!(served(&fleet, 14).await, 14);
    assert_eq!(fleet[0].admin.request("DELETE", "/api/usage?rule=quota&key=ada").await.status, 204);
    grant(&fleet[1], -40, "refund").await;
    fleet[0].redis().run("FLUSHALL");
    let standing = async |rule| fields(&usage(&fleet[0], rule, "ada").await, &["used", "credits"]);
    let both = async || json!([standing("quota").await, standing("short").await]);
    eventually("all is restored", async || both().await == json!([[0, 6], [0, 86]])).await;
    assert_eq!(served(&fleet, 30).await, 16);
}

async fn every_algorithm_gives_only_what_was_left(books: Books) {
    let rule = |it| format!("- {{name: {it}, match: {{path: /{it}}}, key: user, limit: 40/366d, algorithm: {it}}}\n");
    let rules = format!("rules:\n{}", WINDOW_ALGORITHMS.map(rule).concat());
    let redis = if books.database.is_some() { RedisServer::start() } else { RedisServer::lasting() };
    let fleet = pair_that_shares(books.setup(&rules).redis(redis)).await;
    let grants = WINDOW_ALGORITHMS.map(|rule| json!({"rule": rule, "key": "ada", "amount": 30, "id": "first"}));
    join_all(grants.iter().map(|grant| confirm(&fleet[0], grant))).await;
    let passes = async |requests| {
        let fleet = &fleet;
        let under = async |rule| fleet.at_once(requests, |it| it.get(&format!("/{rule}")).user("ada")).await;
        Vec::from_iter(join_all(WINDOW_ALGORITHMS.map(under)).await.iter().map(|replies| count(replies, 200)))
    };
    let bills = |served| WINDOW_ALGORITHMS.map(|rule| Bill { rule, ..Bill::new(40, 30, served) });
    passes(20).await;
    books.audit(&fleet, &bills(20)).await;
    kill_redis(&fleet).await;
    assert_eq!(passes(60).await, WINDOW_ALGORITHMS.map(|_| 50));
    fleet[0].redis().restart();
    books.audit(&fleet, &bills(70)).await;
    assert_eq!(passes(4).await, WINDOW_ALGORITHMS.map(|_| 0));
}

async fn a_request_that_the_gateway_fails_during_an_outage_pays_nothing(books: Books) {
    let fleet = books.fleet("rules: [{name: quota, key: user, limit: 4/month}]").await;
    grant(&fleet[0], 100, "first").await;
    assert_eq!(served(&fleet, 2).await, 2);
    let in_flight = Vec::from_iter((0..6).map(|turn| fleet.turn(turn).get("/").user("ada").held().spawn()));
    fleet[0].upstream().holds(6).await;
    kill_redis(&fleet).await;
    fleet[0].upstream().stop().await;
    assert_eq!(count(&Vec::from_iter(join_all(in_flight).await.into_iter().flatten()), 502), 6);
    assert_eq!(count(&fleet.at_once(10, |gateway| gateway.get("/").user("ada")).await, 502), 10);
    fleet[0].upstream().resume();
    assert_eq!(served(&fleet, 6).await, 6);
    fleet[0].redis().restart();
    books.final_audit(fleet, &[Bill::new(4, 100, 8)]).await;
}

async fn a_request_that_loses_a_race_in_another_slot_spends_no_credit(books: Books) {
    let cluster = Cluster::start(3, 0, "appendonly yes\nappendfsync no").await;
    let rules = "rules:
      - {name: quota, key: user, limit: 0/month}
      - {name: per-ip, limit: 3/hour, algorithm: sliding_window_log}";
    let fleet = books.setup(rules).behind_proxy().redis_url(&cluster.url()).fleet(2).await;
    grant(&fleet[0], 10_000, "first").await;
    let address = |number: usize| Ipv4Addr::new(10, 0, 0, (number / 32) as u8);
    let replies = crowd(960, |number| fleet.turn(number).get("/").user("ada").ip(address(number))).await;
    assert_eq!((count(&replies, 200), count(&replies, 429)), (90, 870));
    books.final_audit(fleet, &[Bill::new(0, 10_000, 90)]).await;
}

async fn credits_pay_while_a_slot_is_stuck_in_its_move(books: Books) {
    let cluster = Cluster::start(2, 0, "appendonly yes\nappendfsync no").await;
    let rules = "rules: [{name: quota, key: user, limit: 4/month, overage: {user: ada}}]";
    let fleet = pair(books.setup(rules).redis_url(&cluster.url())).await;
    let users = ["ada", "bob"];
    for user in users {
        confirm(&fleet[0], &json!({"rule": "quota", "key": user, "amount": 100, "id": "first"})).await;
        assert_eq!(count(&fleet.at_once(6, |gateway| gateway.get("/").user(user)).await, 200), 6);
    }
    let slots = cluster.begin_to_move_clients_of("quota");
    assert_eq!(slots.iter().filter(|slot| slot.move_one_key()).count(), 2);
    assert_eq!(count(&crowd(40, |turn| fleet.turn(turn / 2).get("/").user(users[turn % 2])).await, 200), 40);
    fleet[0].process.logged("has been moving for too long").await;
    for slot in slots {
        slot.finish().await;
    }
    let bill = Bill::new(4, 100, 26);
    books.final_audit(fleet, &[Bill { user: "bob", ..bill.clone() }, bill.with_overage()]).await;
}

async fn credits_pay_while_the_acl_denies_hmget(books: Books) {
    let redis = RedisServer::lasting();
    redis.run("ACL SETUSER app on >secret ~* +@all");
    let url = format!("redis://app:secret@{}", redis.address());
    let fleet = pair(books.setup(PREPAID).redis(redis).redis_url(&url)).await;
    grant(&fleet[0], 100, "first").await;
    assert_eq!(served(&fleet, 4).await, 4);
    fleet[0].redis().run("ACL SETUSER app -hmget");
    assert_eq!(served(&fleet, 20).await, 20);
    fleet[0].process.logged("the ACL lacks +hmget").await;
    fleet[0].redis().run("ACL SETUSER app +hmget");
    books.final_audit(fleet, &[Bill::new(0, 100, 24)]).await;
}

const MONTHLY: &str = "rules: [{name: quota, key: user, limit: 100/month}]";

async fn a_stop_fails_if_it_has_nowhere_to_keep_unsent_charges(books: Books) {
    let fleet = pair(books.setup(MONTHLY).config("data: none").redis(RedisServer::lasting())).await;
    assert_eq!(served(&fleet, 4).await, 4);
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet[..1], 3).await, 3);
    let _redis = fleet[0].setup().clone();
    for (mut gateway, code) in fleet.into_iter().zip([1, 0]) {
        gateway.process.signal(Signal::TERM);
        assert_eq!(gateway.process.exit().await.code(), Some(code));
        assert!(!gateway.folder.path("penstock-data").exists());
        if code == 1 {
            assert_mentions(&gateway.process.log(), &["could not save everything", "no data folder"]);
        }
    }
}

async fn a_gateway_sends_what_another_left_in_the_same_data(books: Books) {
    let data = Folder::new();
    let fleet = pair(books.setup(MONTHLY).data(&data).redis(RedisServer::lasting())).await;
    kill_redis(&fleet).await;
    assert_eq!(served(&fleet, 30).await, 30);
    pause(1_500).await;
    let mut gateways = Vec::from_iter(fleet);
    gateways.remove(0).kill();
    gateways[0].redis().restart();
    let standing = async || fields(&usage(&gateways[0], "quota", "ada").await, &["used", "debt"]);
    eventually("both gateways' charges are counted", async || standing().await == json!([30, 0])).await;
}

#[tokio::test]
async fn redis_comes_to_agree_with_the_ledger_after_a_kill_and_after_a_backup_is_put_back() {
    let (folder, redis) = (Folder::new(), RedisServer::start());
    let [live, backup] = ["live.db", "backup.db"].map(|name| format!("sqlite:{}", folder.path(name).display()));
    let setup = Setup::new(PREPAID).redis(redis);
    let gateway = setup.clone().database(&live).start().await;
    let grant = |amount| json!({"rule": "quota", "key": "ada", "amount": amount});
    confirm(&gateway, &grant(8)).await;
    folder.penstock(["books", "copy", &live, &backup]).await.success();
    confirm(&gateway, &grant(100)).await;
    assert_eq!(gateway.get("/").user("ada").passes(5).await, 5);

    let gateway = gateway.kill_and_restart().await;
    let booked = statement(&gateway, "quota", "ada").await["credits"].take();
    eventually("they agree", async || usage(&gateway, "quota", "ada").await["credits"] == booked).await;
    gateway.stop().await;
    let gateway = setup.database(&backup).start().await;
    eventually("Redis follows the backup", async || usage(&gateway, "quota", "ada").await["credits"] == 8).await;
    assert_eq!(gateway.get("/").user("ada").passes(10).await, 8);
}
