//! What a request costs before it is forwarded: matching, each algorithm, and a whole decision in memory.

use std::hint::black_box;
use std::net::Ipv4Addr;
use std::thread;
use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use http::Request;
use penstock::internals::{
    self, Assessment, Charges, CounterUpdate, Decision, Facts, HoldId, Keepers, Limiter, Loaded, MemoryStore, Metrics,
    OfflineLimiter, Operation, RuleDecision, Scope, Series, Sources, Store, StoreSettings, Verdict, runtime,
};

const USERS: usize = 10_000;
const START: u64 = 1_800_000_000_000;
const PER_USER: &str = "key: header.x-user-id, limit: 100000/minute";

/// Rules, and requests from many users on many paths.
struct Traffic {
    loaded: Loaded,
    requests: Vec<Request<()>>,
}

impl Traffic {
    fn under(rules: impl IntoIterator<Item = String>) -> Self {
        let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
        let rules = rules.into_iter().zip(0..).map(|(fields, number)| format!("  - {{name: r{number}, {fields}}}\n"));
        std::fs::write(&file, format!("rules:\n{}", rules.collect::<String>())).unwrap();
        let loaded = internals::load(&Sources { rules: Some(file.path().into()), ..Sources::default() }).unwrap();
        let request = |n| Request::get(format!("/api/items-{n}")).header("x-user-id", format!("user-{n}")).body(());
        Self { loaded, requests: (0..USERS).map(|number| request(number).unwrap()).collect() }
    }

    fn charges(&self, number: u64) -> Charges {
        let (request, identity) = (&self.requests[number as usize % USERS], &self.loaded.settings.identity);
        let facts =
            Facts::new(request.method(), request.uri(), request.headers(), Ipv4Addr::LOCALHOST.into(), identity);
        let charges = self.loaded.rules.assess(&facts).charges;
        assert!(!charges.is_empty(), "every request should be charged");
        charges
    }
}

/// Hands `step` the number of the request and a clock that moves as at 50,000 requests a second.
fn measure<T>(criterion: &mut Criterion, name: &str, step: impl Fn(u64, u64) -> T) {
    let mut number = 0;
    criterion.bench_function(name, |bencher| {
        bencher.iter(|| {
            number += 1;
            step(black_box(number), START + number / 50)
        });
    });
}

fn matching(criterion: &mut Criterion) {
    let on_paths = |count| (0..count).map(|n| format!("{PER_USER}, match: {{path: /api/items-{n}}}")).collect();
    let ranges: Vec<_> = (1..100_000u32).map(|n| format!("{}/24", Ipv4Addr::from(0x0A00_0000 + 512 * n))).collect();
    let values: Vec<_> = (0..20_000).map(|n| format!("user-{n}")).collect();
    for (name, rules) in [
        ("one rule", vec![PER_USER.to_owned()]),
        ("10000 paths", on_paths(10_000)),
        ("100000 ranges", vec![format!("{PER_USER}, match: {{ip: [127.0.0.0/8, {}]}}", ranges.join(", "))]),
        ("20000 values", vec![format!("{PER_USER}, match: {{header.x-user-id: [{}]}}", values.join(", "))]),
    ] {
        let traffic = Traffic::under(rules);
        measure(criterion, &format!("matching/{name}"), |number, _| traffic.charges(number));
    }
}

fn algorithms(criterion: &mut Criterion) {
    for (name, fields) in [
        ("token_bucket", ""),
        ("leaky_bucket", ", queue: 100"),
        ("fixed_window", ""),
        ("sliding_window_log", ""),
        ("sliding_window_counter", ""),
        ("sliding_window_ring", ""),
    ] {
        let traffic = Traffic::under([format!("{PER_USER}, algorithm: {name}{fields}")]);
        let updates: Vec<_> =
            (0..USERS as u64).map(|number| [CounterUpdate::from(&traffic.charges(number)[0])]).collect();
        let store = MemoryStore::new(1_000_000);
        measure(criterion, &format!("algorithm/{name}"), |number, now| {
            store.apply(Operation::Decide, HoldId::default(), &updates[number as usize % USERS], Scope::Whole, now)
        });
    }
}

fn decisions(criterion: &mut Criterion) {
    let rules = [PER_USER, "key: ip, limit: 100000000/minute", "key: global, limit: 100000000/minute"];
    for (name, rules) in [("one rule", &rules[..1]), ("three rules", &rules[..])] {
        let (traffic, limiter) = (Traffic::under(rules.iter().map(ToString::to_string)), OfflineLimiter::new());
        measure(criterion, &format!("decision/{name}"), |number, now| {
            assert!(limiter.decide(traffic.charges(number).into(), now).passes());
        });
    }
}

/// Workers share the rules, the store and the metrics, and one worker hides what that costs. The time is each worker's
/// for one request, so workers that were never in each other's way would show the same.
fn workers(criterion: &mut Criterion) {
    let everyone = "key: global, limit: 1000000000/second";
    for (name, rules) in [("one rule", &[PER_USER][..]), ("with a global rule", &[PER_USER, everyone])] {
        let traffic = Traffic::under(rules.iter().map(ToString::to_string));
        let (store, metrics) = (Store::open(&StoreSettings::default(), Keepers::default()).unwrap(), Metrics::new());
        let series = Series::default().next(traffic.loaded.rules.rules().iter().map(|rule| &*rule.name), []);
        let work = |first: u64, requests: u64| {
            runtime().unwrap().block_on(async {
                let (limiter, began) = (Limiter::new(&store), Instant::now());
                for number in first..first + requests {
                    let mut verdict = Verdict::from(Assessment::from(traffic.charges(number)));
                    limiter.judge_at_once(&mut verdict).unwrap();
                    verdict.entries().for_each(|(charge, _)| series.count(charge.rule, RuleDecision::Allowed));
                    metrics.count(Decision::Allowed);
                }
                began.elapsed()
            })
        };
        for workers in [1, 2] {
            criterion.bench_function(&format!("workers/{name}/{workers}"), |bencher| {
                bencher.iter_custom(|requests| {
                    thread::scope(|scope| {
                        let start = |worker| scope.spawn(move || work(worker * USERS as u64 / 2, requests));
                        Vec::from_iter((0..workers).map(start)).into_iter().map(|it| it.join().unwrap()).max().unwrap()
                    })
                });
            });
        }
    }
}

criterion_group!(benches, matching, algorithms, decisions, workers);
criterion_main!(benches);
