//! Pins what a request allocates. It is a program of its own, since it counts for the whole process.

use std::alloc::System;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use http::Request;
use penstock::internals::{Facts, Keepers, Limiter, Sources, Store, Verdict, load, runtime, serve};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tempfile::TempDir;

use self::redis_server::RedisServer;

#[allow(dead_code, reason = "the black-box tests use the rest")]
#[path = "it/harness/redis_server.rs"]
mod redis_server;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RULES: &str = "rules:
  - {name: per-ip, limit: 1000000/minute}
  - {name: per-user, key: header.x-user, limit: 1000000/minute, algorithm: sliding_window_counter}
  - {name: monthly, key: header.x-user, limit: 1000000/month, resets_on: 5}
  - {name: tight, match: {path: /tight}, limit: 1/hour}";

fn allocations_of<T>(work: impl FnOnce() -> T) -> (usize, T) {
    let so_far = || ALLOCATOR.stats().allocations + ALLOCATOR.stats().reallocations;
    let (before, result) = (so_far(), work());
    (so_far() - before, result)
}

/// The counts that a tenth or more of the requests had. Any other is from a thread that did its rounds meanwhile.
fn usual(mut counts: Vec<usize>) -> Vec<usize> {
    counts.sort_unstable();
    counts.chunk_by(usize::eq).filter(|same| same.len() >= counts.len() / 10).map(|same| same[0]).collect()
}

fn sources(folder: &TempDir) -> Sources {
    let (rules, any_port) = (folder.path().join("rules.yaml"), Some((Ipv4Addr::LOCALHOST, 0).into()));
    std::fs::write(&rules, RULES).unwrap();
    Sources {
        rules: Some(rules),
        data: Some(folder.path().into()),
        listen: any_port,
        admin: any_port,
        workers: Some(1),
        ..Sources::default()
    }
}

/// Of a passing and of a refused request, from its facts to its verdict.
fn of_decisions(sources: &Sources) -> [Vec<usize>; 2] {
    let loaded = load(sources).unwrap();
    runtime().unwrap().block_on(async {
        let store = Store::open(&loaded.settings.store, Keepers::default()).unwrap();
        store.start().await.unwrap();
        let (limiter, mut counts) = (Limiter::new(&store), [Vec::new(), Vec::new()]);
        for (path, counts) in ["/", "/tight"].into_iter().zip(&mut counts) {
            let request = Request::get(path).header("x-user", "ada").body(()).unwrap();
            let (method, uri, headers) = (request.method(), request.uri(), request.headers());
            let assess = || {
                let facts = Facts::new(method, uri, headers, Ipv4Addr::LOCALHOST.into(), &loaded.settings.identity);
                Verdict::from(loaded.rules.assess(&facts))
            };
            while counts.len() < 101 {
                let (count, (mut verdict, is_decided)) = allocations_of(|| {
                    let mut verdict = assess();
                    let is_decided = limiter.judge_at_once(&mut verdict).is_ok();
                    (verdict, is_decided)
                });
                if !is_decided {
                    limiter.judge(&mut verdict, None).await;
                } else if verdict.passes() == (path == "/") {
                    counts.push(count);
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
        counts.map(usual)
    })
}

/// The same two, from the client's socket to the upstream's and back.
fn of_requests(mut sources: Sources) -> [Vec<usize>; 2] {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    sources.upstream = Some(format!("http://{}", upstream.local_addr().unwrap()).parse().unwrap());
    thread::spawn(move || {
        let mut socket = upstream.accept().unwrap().0;
        while socket.read(&mut [0; 1024]).is_ok_and(|length| length > 0) {
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: 2\r\n\r\nok").unwrap();
        }
    });
    let (announce, listening) = mpsc::channel();
    thread::spawn(move || {
        runtime().unwrap().block_on(serve(sources, |it, _| announce.send(it.proxy).unwrap())).is_ok()
    });
    let mut client = TcpStream::connect(listening.recv().unwrap()).unwrap();
    [("/", "200"), ("/tight", "429")].map(|(path, status)| {
        let (request, mut answer) = (format!("GET {path} HTTP/1.1\r\nhost: api\r\nx-user: ada\r\n\r\n"), [0; 1024]);
        let mut exchange = || client.write_all(request.as_bytes()).and_then(|()| client.read(&mut answer)).unwrap();
        let counts = Vec::from_iter((0..4_000).map(|_| allocations_of(&mut exchange).0));
        assert!(answer.starts_with(format!("HTTP/1.1 {status}").as_bytes()));
        usual(counts)
    })
}

#[test]
fn a_decision_allocates_nothing_and_a_whole_request_little() {
    let (folder, redis) = (TempDir::new().unwrap(), RedisServer::start());
    assert_eq!(of_decisions(&sources(&folder)), [[0], [0]], "in memory");
    let with_redis = Sources { redis: Some(redis.url().parse().unwrap()), ..sources(&folder) };
    assert_eq!(of_decisions(&with_redis), [[0], [0]], "from leases, and by a remembered refusal");
    // The top lists spell out the keys of a sample. The slower the machine, the larger the share of the requests in it.
    for (counts, (plain, sampled)) in of_requests(sources(&folder)).into_iter().zip([(14, 32), (8, 32)]) {
        assert!(counts == [plain, sampled] || counts == [sampled], "{counts:?}");
    }
}
