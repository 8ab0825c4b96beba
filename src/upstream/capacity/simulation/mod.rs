//! Runs the scheduler against upstreams of many kinds, on seeded traffic. `scripts/simulate capacity` adds large ones.

mod backend;
mod provider;
mod world;

use std::ops::Range;
use std::time::Duration;

use self::backend::{Kind, Spread};
use self::provider::{Counting, Provider};
use self::world::{Scenario, Tenant, World};
use super::decay::Seconds;
use crate::config::{Bounds, Concurrency, Priority, Throughput};

const AUTO: Bounds = Bounds { concurrency: Some(Concurrency::Auto), limit: None, tokens: None };
const SPREADS: [Spread; 4] =
    [Spread::Narrow, Spread::Exponential, Spread::Mixed { is_by_route: true }, Spread::Mixed { is_by_route: false }];
const CALM_LOAD: f64 = 0.75;
const EVERYONE: Range<usize> = 0..usize::MAX;

fn seed() -> Option<u64> {
    std::env::var("PENSTOCK_SEED").ok().map(|seed| seed.parse().unwrap())
}

fn run(scenario: Scenario) -> World {
    World::run(scenario, seed().unwrap_or(1))
}

/// Workers, and the time for a request. The large ones take minutes in a test build, so they need a seed to be named.
fn sizes() -> Vec<(usize, Seconds)> {
    let large = [(2, 0.001), (8, 0.02), (30, 0.05), (100, 1.), (500, 10.)];
    [(2, 0.05), (2, 1.), (8, 0.1), (8, 2.)].into_iter().chain(large.into_iter().filter(|_| seed().is_some())).collect()
}

fn fixed(concurrency: u32) -> Bounds {
    Bounds { concurrency: Some(Concurrency::Fixed(concurrency)), ..Bounds::default() }
}

fn scenario(bounds: Bounds, workers: usize, tenants: Vec<Tenant>, length: Seconds) -> Scenario {
    let (changes, providers) = (Vec::new(), Vec::new());
    Scenario { bounds, kind: Kind::Queues, spread: Spread::Narrow, workers, changes, providers, tenants, length }
}

/// Collects what falls short, so that one run shows all of it.
#[derive(Default)]
struct Findings(Vec<String>);

impl Findings {
    fn at_least(&mut self, what: &str, found: f64, least: f64) {
        println!("{what}: {found:.3}");
        self.0.extend((found < least || found.is_nan()).then(|| format!("{what} is {found:.3}, under {least}")));
    }

    fn at_most(&mut self, what: &str, found: f64, most: f64) {
        println!("{what}: {found:.3}");
        self.0.extend((found > most || found.is_nan()).then(|| format!("{what} is {found:.3}, over {most}")));
    }

    fn near(&mut self, what: &str, found: f64, right: f64) {
        self.at_most(&format!("the error in {what}"), (found / right - 1.).abs(), 0.1);
    }

    #[track_caller]
    fn assert_none(self) {
        assert!(self.0.is_empty(), "{}", self.0.join("\n"));
    }
}

/// Five seconds, unless that is too short for a few dozen round trips, or for enough answers to see through the noise.
fn time_to_follow(spread: Spread, workers: usize, time: Seconds) -> Seconds {
    let (round_trips, answers) = match spread {
        Spread::Narrow => (40., 400.),
        Spread::Exponential => (80., 2_000.),
        Spread::Mixed { .. } => (200., 4_000.),
    };
    (time * f64::max(round_trips, answers / workers as f64)).max(5.)
}

/// An overload from the start. The capacity falls to a quarter, by fewer workers or by slower ones, and returns.
/// Tenant 0 has a high priority, the next three are small, and the other four send twice the capacity.
fn overload(
    kind: Kind,
    spread: Spread,
    (workers, time): (usize, Seconds),
    is_slower: bool,
    gateways: usize,
) -> Scenario {
    let capacity = workers as f64 / time;
    let phase = 2.5 * time_to_follow(spread, workers, time);
    let tenant = |part: f64| Tenant {
        gateways: 0..gateways,
        max_wait: 5_f64.max(20. * time),
        ..Tenant::new(part * capacity, time)
    };
    let mut tenants = vec![Tenant { priority: Priority::High, ..tenant(0.03) }];
    tenants.extend([0.01, 0.01, 0.01, 0.5, 0.5, 0.5, 0.5].map(tenant));
    let fall = if is_slower { (phase, workers, 4.) } else { (phase, workers.div_ceil(4), 1.) };
    let changes = vec![fall, (2. * phase, workers, 1.)];
    Scenario { kind, spread, changes, ..scenario(AUTO, workers, tenants, 3. * phase) }
}

/// Each phase, but for the time that `auto` is given to follow.
fn settled_phases(world: &World) -> [Range<Seconds>; 3] {
    let phase = world.scenario.length / 3.;
    [0., 1., 2.].map(|index| (index + 0.4) * phase..(index + 1.) * phase)
}

/// Goodput in each phase, the part of the small tenants' requests that was served, and the upstream's load for each worker.
fn follows(findings: &mut Findings, scenario: Scenario, [goodput, served, load]: [f64; 3]) {
    let Scenario { kind, spread, workers, changes, tenants, .. } = &scenario;
    let case = format!("{kind:?}, {spread:?}, {workers} × {} s, then {:?}", tenants[0].work, changes[0]);
    let world = run(scenario.clone());
    for (phase, span) in settled_phases(&world).into_iter().enumerate() {
        findings.at_least(&format!("{case}: the goodput in phase {phase}"), world.goodput(&span), goodput);
        let loads = world.loads.iter().filter(|(time, _)| span.contains(time)).map(|&(_, load)| load as f64);
        let workers = if phase == 1 { changes[0].1 } else { *workers } as f64;
        // Two more are always allowed, and so is a queue of two milliseconds.
        let allowed = workers * (1. + 0.002 / tenants[0].work) + 2.;
        findings.at_most(
            &format!("{case}: the load in phase {phase}"),
            loads.clone().sum::<f64>() / loads.count() as f64 / allowed,
            load,
        );
    }
    findings.at_least(&format!("{case}: the small tenants served"), world.served(0..4), served);
}

#[test]
fn auto_follows_upstreams_that_do_as_much_work_when_they_are_full() {
    let mut findings = Findings::default();
    for kind in [Kind::Queues, Kind::Refuses, Kind::SlowsDown(1.)] {
        for (size, is_slower) in sizes().into_iter().flat_map(|size| [(size, false), (size, true)]) {
            follows(&mut findings, overload(kind, Spread::Narrow, size, is_slower, 1), [0.9, 0.985, 1.5]);
        }
    }
    findings.assert_none();
}

#[test]
fn auto_follows_them_when_their_times_vary() {
    let mut findings = Findings::default();
    for spread in [Spread::Exponential, Spread::Mixed { is_by_route: true }] {
        for (kind, size, is_slower) in [
            (Kind::Queues, (2, 0.05), false),
            (Kind::Queues, (30, 0.2), true),
            (Kind::Refuses, (8, 0.1), false),
            (Kind::SlowsDown(1.), (8, 0.1), true),
        ] {
            follows(&mut findings, overload(kind, spread, size, is_slower, 1), [0.8, 0.99, 5.]);
        }
    }
    findings.assert_none();
}

/// Each request too many costs these some work, and so does each one too few.
#[test]
fn auto_follows_upstreams_that_do_less_work_when_they_are_full() {
    let mut findings = Findings::default();
    for kind in [Kind::SlowsDown(1.5), Kind::Contends] {
        for (size, is_slower) in [((8, 0.02), true), ((30, 0.2), false)] {
            follows(&mut findings, overload(kind, Spread::Narrow, size, is_slower, 1), [0.85, 0.98, 1.3]);
        }
    }
    findings.assert_none();
}

#[test]
fn three_gateways_find_one_number() {
    let mut findings = Findings::default();
    for (kind, served) in [(Kind::Queues, 0.99), (Kind::SlowsDown(1.), 0.99), (Kind::Refuses, 0.95)] {
        follows(&mut findings, overload(kind, Spread::Narrow, (30, 0.2), false, 3), [0.9, served, 1.5]);
    }
    findings.assert_none();
}

/// Half of the traffic comes all at once.
fn calm(kind: Kind, spread: Spread, workers: usize, time: Seconds) -> Scenario {
    let rate = CALM_LOAD * workers as f64 / time;
    let (half, length) = (Tenant::new(rate / 2., time), (3_000. / rate).max(20. * time).max(10.));
    let tenants = vec![half.clone(), Tenant { during: length / 2.0..length, ..half }];
    Scenario { kind, spread, ..scenario(AUTO, workers, tenants, length) }
}

fn failing_by_chance(part: f64, workers: usize, time: Seconds) -> Scenario {
    let tenants = vec![Tenant::new(CALM_LOAD * workers as f64 / time, time)];
    Scenario { kind: Kind::Fails(part), ..scenario(AUTO, workers, tenants, 40.) }
}

/// The upstream is never full.
fn slower_for_a_while(time: Seconds) -> Scenario {
    let changes = vec![(10., 5_000, 4.), (30., 5_000, 1.)];
    Scenario { changes, ..scenario(AUTO, 5_000, vec![Tenant::new(100., time)], 40.) }
}

#[test]
fn chance_does_not_pass_for_an_overload() {
    let mut findings = Findings::default();
    for (chance, scenario, seeds) in [
        ("quick first answers of many", calm(Kind::Queues, Spread::Exponential, 500, 10.), [5, 29, 108]),
        ("quick first answers of a few", calm(Kind::Queues, Spread::Exponential, 100, 1.), [10, 50, 89]),
        ("more load as the upstream slows", slower_for_a_while(0.5), [17, 27, 64]),
        ("failures in a row", failing_by_chance(0.1, 8, 0.02), [5, 37, 74]),
    ] {
        for seed in seeds {
            let shed = World::run(scenario.clone(), seed).requests.iter().filter(|it| it.is_shed).count();
            findings.at_most(&format!("shed for {chance}, on seed {seed}"), shed as f64, 0.);
        }
    }
    findings.assert_none();
}

#[test]
fn refusals_that_have_nothing_to_do_with_load_shed_nothing() {
    let mut findings = Findings::default();
    for part in [0.01, 0.1] {
        for (workers, time) in [(8, 0.02), (100, 0.5)] {
            let world = run(failing_by_chance(part, workers, time));
            let shed = world.requests.iter().filter(|request| request.is_shed).count();
            findings.at_most(&format!("shed when {part} fail of {workers} × {time} s"), shed as f64, 0.);
        }
    }
    findings.assert_none();
}

#[test]
fn calm_traffic_is_never_shed() {
    let mut findings = Findings::default();
    for (kind, spread) in
        [Kind::Queues, Kind::SlowsDown(1.)].into_iter().flat_map(|it| SPREADS.map(|spread| (it, spread)))
    {
        for (workers, time) in sizes() {
            // A few answers a second, of very uneven length, queue up for longer than `max_wait` with no overload at all.
            if CALM_LOAD * workers as f64 / time < 5. && spread != Spread::Narrow {
                continue;
            }
            let world = run(calm(kind, spread, workers, time));
            findings.at_least(
                &format!("served of {kind:?}, {spread:?}, {workers} × {time} s"),
                world.served(EVERYONE),
                1.,
            );
        }
    }
    findings.assert_none();
}

#[test]
fn calm_traffic_is_not_shed_when_the_upstream_gets_slower_or_the_routes_change() {
    let mut findings = Findings::default();
    for time in [0.005, 0.05, 0.5] {
        let world = run(slower_for_a_while(time));
        findings.at_least(&format!("served at four times {time} s"), world.served(EVERYONE), 1.);
        let tenants = vec![Tenant::new(100., time), Tenant { during: 10.0..30., ..Tenant::new(20., 1.5) }];
        findings.at_least(
            &format!("served beside {time} s"),
            run(scenario(AUTO, 5_000, tenants, 40.)).served(EVERYONE),
            1.,
        );
    }
    findings.assert_none();
}

#[test]
fn clients_share_the_upstreams_time_by_weight() {
    let (mut findings, span) = (Findings::default(), 5.0..65.);
    for (bounds, workers, gateways) in [(fixed(8), 8, 1), (AUTO, 8, 1), (AUTO, 20, 1), (fixed(8), 8, 3)] {
        let tenant = |rate, work| Tenant { gateways: 0..gateways, ..Tenant::new(rate * workers as f64 / 8., work) };
        let tenants =
            vec![tenant(60., 0.05), tenant(20., 0.5), Tenant { weight: 3., ..tenant(160., 0.05) }, tenant(300., 0.05)];
        let world = run(scenario(bounds, workers, tenants, span.end));
        let work = |tenant| world.work(tenant..tenant + 1, &span);
        // Under `auto` the upstream has a short queue of its own, and the time in it can only be estimated.
        let error = (work(1) / work(0) - 1.).abs();
        findings.at_most("the error in the share of the slow one", error, if bounds == AUTO { 0.2 } else { 0.1 });
        for (tenant, times) in [(2, 3.), (3, 1.)] {
            findings.near(&format!("the share of {tenant} of {workers} workers"), work(tenant) / work(0), times);
        }
    }
    findings.assert_none();
}

#[test]
fn small_clients_that_come_in_bursts_do_not_wait_behind_many_heavy_ones() {
    let mut tenants = vec![Tenant::new(1., 0.2); 5];
    tenants.extend(vec![Tenant::new(20., 0.2); 15]);
    let (world, mut findings) = (run(scenario(fixed(8), 8, tenants, 120.)), Findings::default());
    findings.at_most("their wait", world.percentile(0..5, &(5.0..120.), 0.99, |it| it.sent), 0.2);
    findings.assert_none();
}

#[test]
fn idling_earns_nothing() {
    let tenants = vec![Tenant::new(800., 0.02), Tenant { during: 20.0..30., ..Tenant::new(800., 0.02) }];
    let (world, mut findings) = (run(scenario(fixed(8), 8, tenants, 30.)), Findings::default());
    findings.near("the share of the one that came late", world.work(1..2, &(20.0..21.)), 4.);
    findings.assert_none();
}

#[test]
fn a_stream_of_new_clients_does_not_starve_one_that_stays() {
    let mut tenants = vec![Tenant::new(1., 0.05)];
    tenants.extend(
        (0..6_000).map(f64::from).map(|n| Tenant { during: n / 100.0..n / 100. + 0.01, ..Tenant::new(130., 0.05) }),
    );
    let (world, mut findings) = (run(scenario(fixed(4), 4, tenants, 60.)), Findings::default());
    findings.at_least("its requests served", world.work(0..1, &(20.0..60.)) / 0.05, 0.9);
    findings.assert_none();
}

#[test]
fn clients_that_give_up_early_are_still_served_in_time() {
    let tenants = vec![Tenant { patience: 1., ..Tenant::new(500., 0.05) }];
    let (world, mut findings) = (run(scenario(fixed(8), 8, tenants, 20.)), Findings::default());
    findings.at_least("goodput", world.goodput(&(5.0..20.)), 0.95);
    findings.assert_none();
}

#[test]
fn a_batch_leaves_room_for_the_product() {
    let batch = Tenant { priority: Priority::Low, max_wait: 600., ..Tenant::new(10., 3.) };
    let (mut findings, span) = (Findings::default(), 0.0..600.);
    let world = run(scenario(fixed(8), 8, vec![Tenant::new(1.04, 1.), batch], span.end));
    findings.at_least("the slots used", world.goodput(&span), 0.8);
    findings.at_least("the product's calls served", world.served(0..1), 1.);
    findings.at_most("the product's wait", world.percentile(0..1, &span, 0.95, |it| it.sent), 0.7);
    findings.assert_none();
}

#[test]
fn gateways_never_exceed_a_number_and_use_it_wherever_the_load_is() {
    let mut findings = Findings::default();
    for slots in [1, 2, 8] {
        let rate = f64::from(slots) * 60.;
        let at = |gateways, during| Tenant { gateways, during, ..Tenant::new(rate, 0.05) };
        let tenants = vec![at(0..1, 0.0..10.), at(2..3, 15.0..30.), at(0..3, 30.0..40.)];
        let world = run(scenario(fixed(slots), slots as usize, tenants, 40.));
        findings.at_most("the load", world.loads.iter().map(|it| it.1).max().unwrap() as f64, slots.into());
        for span in [1.0..10., 16.0..30., 31.0..40.] {
            findings.at_least(
                &format!("the use of {slots} in {span:?}"),
                world.goodput(&span),
                if slots < 3 { 0.85 } else { 0.95 },
            );
        }
    }
    findings.assert_none();
}

#[test]
fn gateways_never_exceed_a_rate_and_use_it() {
    let mut findings = Findings::default();
    for (count, gateways) in [(10, 1), (10, 3), (300, 1), (300, 3), (2, 3)] {
        let bounds = Bounds { limit: Some(Throughput { count, window: Duration::from_secs(1) }), ..Bounds::default() };
        let at = |gateways, during| Tenant { gateways, during, ..Tenant::new(3. * count as f64, 0.01) };
        let world = run(scenario(bounds, 100, vec![at(0..1, 0.0..10.), at(0..gateways, 10.0..20.)], 20.));
        let shortest =
            world.loads.windows(count as usize + 1).map(|it| it[count as usize].0 - it[0].0).fold(9., f64::min);
        findings.at_least(&format!("the time for more than {count} at {gateways}"), shortest, 1.);
        findings.at_least(
            "the use",
            world.loads.iter().filter(|it| it.0 > 2.).count() as f64 / count as f64 / 18.,
            0.94,
        );
    }
    findings.assert_none();
}

#[test]
fn a_batch_uses_up_quotas_that_are_learnt_and_the_product_does_not_wait() {
    let mut findings = Findings::default();
    for (counting, window) in
        [(Counting::Bucket, 60.), (Counting::Bucket, 10.), (Counting::CoarseBucket, 60.), (Counting::FixedWindow, 60.)]
    {
        // What is kept for the product in one window is lost with it.
        let least_use = if counting == Counting::FixedWindow { 0.88 } else { 0.95 };
        for (rate, tokens) in [(4_000., 400.), (4_000., 1_000.)] {
            let tenant = |part: f64| Tenant { tokens, gateways: 0..2, ..Tenant::new(part * rate / tokens, 0.5) };
            let tenants = vec![tenant(0.25), Tenant { priority: Priority::Low, max_wait: 600., ..tenant(10.) }];
            let providers = [0.25, 0.75].map(|part| Provider::new(counting, part * rate * window, window)).into();
            let world = run(Scenario { providers, ..scenario(Bounds::default(), 100_000, tenants, 180.) });
            let (case, span) = (format!("{counting:?} of {window} s, {rate} a second, {tokens} a call"), 60.0..180.);
            let sent = world.requests.iter().filter(|request| request.sent.is_some());
            let refused = sent.clone().filter(|request| request.refusals > 0).count() as f64 / sent.count() as f64;
            findings.at_least(&format!("{case}: use"), world.tokens(EVERYONE, &span) / rate / 120., least_use);
            findings.at_most(&format!("{case}: 429s"), refused, 0.01);
            findings.at_least(&format!("{case}: the product's calls served"), world.served(0..1), 1.);
            findings.at_most(
                &format!("{case}: the product's wait"),
                world.percentile(0..1, &(0.0..180.), 0.95, |it| it.sent),
                0.1,
            );
        }
    }
    findings.assert_none();
}

#[test]
fn a_quota_without_headers_is_learnt_from_its_429s() {
    let tenants = vec![Tenant { tokens: 200., max_wait: 600., ..Tenant::new(60., 0.5) }];
    let providers = vec![Provider::new(Counting::Silent, 8_000., 2.)];
    let (world, mut findings) =
        (run(Scenario { providers, ..scenario(Bounds::default(), 100_000, tenants, 180.) }), Findings::default());
    let sent = world.requests.iter().filter(|request| request.sent.is_some_and(|time| time > 30.));
    findings.at_most(
        "429s",
        sent.clone().map(|request| request.refusals).sum::<u32>() as f64 / sent.count() as f64,
        0.02,
    );
    findings.at_least("use", world.tokens(EVERYONE, &(30.0..180.)) / 4_000. / 150., 0.85);
    findings.assert_none();
}

#[test]
fn teams_get_equal_tokens_however_they_call() {
    let (mut findings, span) = (Findings::default(), 60.0..180.);
    let written =
        Bounds { tokens: Some(Throughput { count: 600_000, window: Duration::from_secs(60) }), ..Bounds::default() };
    for (bounds, gateways) in [(Bounds::default(), 1), (Bounds::default(), 2), (written, 1), (written, 2)] {
        let tenant = |rate, tokens| Tenant { tokens, gateways: 0..gateways, ..Tenant::new(rate, 0.5) };
        let providers = vec![Provider::new(Counting::Bucket, 600_000., 60.)];
        let tenants = vec![tenant(8., 1_000.), tenant(80., 1_000.), tenant(8., 10_000.)];
        let world = run(Scenario { providers, ..scenario(bounds, 100_000, tenants, span.end) });
        for tenant in 0..3 {
            findings.near(&format!("the tokens of {tenant}"), world.tokens(tenant..tenant + 1, &span), 400_000.);
        }
        if bounds == written {
            findings.at_most("the first minute's tokens", world.tokens(EVERYONE, &(0.0..60.)), 600_000.);
        }
    }
    findings.assert_none();
}
