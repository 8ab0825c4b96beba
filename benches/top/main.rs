//! Top talkers: how right their rankings are, and what recording a request costs. `cargo bench --bench top`

mod zipf;

use std::hint::black_box;
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use penstock::internals::{Decision, Facts, Fleet, Identity, Metrics, RuleDecision, Series, Store, StoreSettings};

use self::zipf::{K, Traffic};

fn main() {
    println!("10 million Zipf requests over a million keys, split over three gateways");
    println!("exponent  per flush  found of {K}  median error  worst error");
    for exponent in [0.8, 1.0, 1.2] {
        for per_flush in [6_000, 600_000] {
            let accuracy = Traffic { requests: 10_000_000, keys: 1_000_000, exponent, per_flush }.accuracy();
            let [median, worst] = [K / 2, K - 1].map(|at| 100.0 * accuracy.errors[at]);
            println!("{exponent:>8.1} {per_flush:>10} {:>13} {median:>12.2}% {worst:>11.2}%", accuracy.found);
        }
    }
    println!(
        "\nRecording one request in metrics and top talkers; address and path are derived beforehand, as rules do"
    );
    println!("10,000 users, one address, one path: {:?}", recording(10_000, 1));
    println!("10,000 users, addresses and paths:   {:?}", recording(10_000, 10_000));
}

fn recording(users: u32, others: u32) -> Duration {
    const REQUESTS: u32 = 5_000_000;
    let request = |number: u32| {
        let headers = HeaderMap::from_iter([(HeaderName::from_static("x-user-id"), number.into())]);
        let uri: Uri = format!("/api/items/{}", number % others).parse().unwrap();
        (headers, uri, (0x0a00_0000 + number % others).to_be_bytes())
    };
    let requests: Vec<_> = (0..users).map(request).collect();
    let fleet = Fleet::new("bench", &Store::open(&StoreSettings::default(), Default::default()).unwrap(), None);
    let identity = Identity { user: "header.x-user-id".parse().ok(), ..Identity::default() };
    let (metrics, recorder) = (Metrics::new(), fleet.top.recorder());
    let series = Series::default().next(["per-user"], ["api"]);

    let rules = penstock::internals::RuleSet::default();
    let per_request = |record: &dyn Fn(&Facts)| {
        let start = Instant::now();
        for (headers, uri, address) in requests.iter().cycle().take(REQUESTS as usize) {
            let facts = Facts::new(&Method::GET, uri, headers, (*address).into(), &identity);
            black_box((facts.ip_key(), facts.path()));
            record(&facts);
        }
        start.elapsed() / REQUESTS
    };
    let recorded = per_request(&|facts| {
        recorder.record(facts, None, None, &rules);
        metrics.count(Decision::Allowed);
        metrics.decided_in(Duration::from_micros(2));
        series.count(0, RuleDecision::Allowed);
        series.upstreams()[0].responded(StatusCode::OK, Duration::from_micros(300));
    });
    recorded.saturating_sub(per_request(&|_| ()))
}
