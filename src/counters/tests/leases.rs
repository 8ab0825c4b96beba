//! Redis's side of leases.

use fastrand::Rng;

use super::*;
use crate::counters::stamp::{Detail, LeaseRequest};
use crate::policy::Refusal;

const LEASED: [Algorithm; 3] = [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindowCounter];

fn take(id: u64, want: u64) -> LeaseRequest {
    LeaseRequest { id, is_new: true, spent: 0, keep: 0, least: 4, want }
}

fn give_back(id: u64, spent: u64) -> LeaseRequest {
    LeaseRequest { is_new: false, spent, ..take(id, 0) }
}

fn asking(tier: &Arc<Tier>, request: LeaseRequest) -> CounterUpdate {
    CounterUpdate { detail: Some(Detail::Lease(request).into()), cost: 0, ..update(tier, "client", 1) }
}

impl Twins {
    #[track_caller]
    fn lease(&mut self, now: Millis, tier: &Arc<Tier>, request: LeaseRequest) -> Standing {
        self.apply(now, Operation::Lease, asking(tier, request))
    }

    #[track_caller]
    fn used(&mut self, now: Millis, tier: &Arc<Tier>) -> (u64, u64) {
        let standing = self.apply(now, Operation::Peek, update(tier, "client", 1));
        (standing.used - standing.held, standing.held)
    }
}

#[test]
fn all_leases_together_are_a_hundredth_and_none_is_in_the_last_tenth() {
    let (mut twins, tier) = (Twins::start(), tier(limit(Algorithm::FixedWindow, 10_000, HOUR)));
    let granted = Vec::from_iter((1..=5).map(|id| twins.lease(START, &tier, take(id, 5_000)).leased));
    assert_eq!(granted, [75, 19, 5, 0, 0]);
    (1..=3).for_each(|id| _ = twins.lease(START, &tier, give_back(id, 0)));
    twins.decide(START, &tier, 8_997);
    assert_eq!(twins.lease(START, &tier, take(6, 50)).leased, 0);
}

#[test]
fn a_request_that_only_a_lease_stands_in_the_way_of_is_charged_nothing_and_recalls_it() {
    let (mut twins, other) = (Twins::start(), tier(limit(Algorithm::SlidingWindowLog, 10, HOUR)));
    for algorithm in LEASED {
        twins.empty();
        let tier = tier(limit(algorithm, 10_000, HOUR));
        twins.lease(START, &tier, take(1, 50));
        let request = [in_mode(Mode::Forced, &other, 1), in_mode(Mode::Exact, &tier, 9_980)];
        assert_eq!(twins.request(START, Operation::Decide, 0, &request)[1].refusal, Some(Refusal::Leased));
        assert_eq!((twins.used(START, &other), twins.used(START, &tier)), ((0, 0), (0, 50)));

        let renewed = twins.lease(START, &tier, LeaseRequest { keep: 30, want: 50, ..give_back(1, 20) });
        assert_eq!((renewed.leased, renewed.wait, twins.lease(START, &tier, take(2, 10)).leased), (30, 0, 0));
        (0..2).for_each(|_| _ = twins.lease(START, &tier, give_back(1, 20)));
        assert_eq!(twins.request(START, Operation::Decide, 0, &request)[1].remaining(), 0);
        assert_eq!(twins.decide(START, &tier, 1).refusal, Some(Refusal::Spent));
    }
}

#[test]
fn a_lease_occupies_a_bucket_until_it_is_spent_and_a_lost_one_counts_as_used() {
    let (mut twins, tier) = (Twins::start(), tier(limit(Algorithm::TokenBucket, 10_000, 1_000)));
    twins.lease(START, &tier, take(1, 50));
    assert_eq!(twins.used(START + 2_900, &tier), (0, 50));
    assert_eq!(twins.used(START + 3_000, &tier), (40, 0));
    assert_eq!(twins.lease(START + 3_000, &tier, give_back(1, 50)).used, 40);
}

#[test]
fn a_lease_ends_with_its_window() {
    let (mut twins, tier) = (Twins::start(), tier(limit(Algorithm::FixedWindow, 10_000, 1_000)));
    assert_eq!(twins.lease(START + 700, &tier, take(1, 50)).wait, 300);
    assert_eq!(twins.used(START + 1_000, &tier), (0, 0));
}

#[test]
fn a_lost_lease_on_a_quota_counts_as_used_until_its_gateway_is_back() {
    let (mut twins, tier) = (Twins::start(), tier(limit(Algorithm::FixedWindow, 10_000, 400 * DAY)));
    twins.lease(START, &tier, take(1, 50));
    twins.decide(START, &tier, 9_950);
    assert_eq!(twins.decide(START + HOUR, &tier, 1).refusal, Some(Refusal::Spent));
    twins.lease(START + HOUR, &tier, give_back(1, 0));
    assert_eq!(twins.decide(START + HOUR, &tier, 50).refusal, None);
}

#[test]
fn leases_follow_the_record_as_the_manual_says() {
    let (mut twins, tier) = (Twins::start(), tier(limit(Algorithm::FixedWindow, 10_000, HOUR)));
    twins.decide(START, &tier, 2);
    twins.lease(START, &tier, take(9, 50));
    let key = script::key("test:v1:", update(&tier, "client", 1).client, &tier.counter);
    let packed = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|it| it.to_be_bytes().into_iter().skip(2)));
    let record = packed(&[2, START + HOUR]);
    let lease = packed(&[9, 0, 50, START + 3_000, START + 3_000]);
    assert_eq!(twins.server.query::<Vec<u8>>(&format!("GET {key}")), [&record[..], b"L", &lease, &[0]].concat());
    twins.lease(START, &tier, give_back(9, 0));
    assert_eq!(twins.server.query::<Vec<u8>>(&format!("GET {key}")), record);
}

#[test]
fn the_stores_agree_on_random_sequences_with_leases() {
    let (mut twins, mut seen, mut holds) = (Twins::start(), [0; 2], 0);
    for seed in 0..150 {
        println!("seed {seed}");
        twins.empty();
        let rng = &mut Rng::with_seed(seed);
        let limit =
            limit(rng.choice(LEASED).unwrap(), rng.u64(1_000..4_000), rng.choice([1_000, 7_000, HOUR, DAY]).unwrap());
        let terms = Terms { ban: (rng.u8(..4) == 0).then_some(500), ..Terms::default() };
        let (tier, mut now) =
            (Arc::new(Tier::new("rule", Allowance::Rate(limit.clone()), terms)), START + rng.u64(..DAY));
        if rng.u8(..4) == 0 {
            twins.grant(now, &update(&tier, "client", 1), &credits(100));
        }
        for _ in 0..40 {
            now = if rng.u8(..30) == 0 {
                now - rng.u64(..9_000)
            } else {
                now + rng.choice([0, 10, 400, 400, 2_900]).unwrap()
            };
            let (used, held) = twins.used(now, &tier);
            let nearly_all = limit.capacity.saturating_sub(used + rng.u64(..=held + 2)).max(1);
            let request = |_| {
                let mode = rng.choice([Mode::Capped, Mode::Exact, Mode::Forced, Mode::Look]).unwrap();
                let (operation, update) = match rng.u8(..12) {
                    0..6 => {
                        let (spent, keep, want) = (rng.u64(..40), rng.u64(..20), rng.u64(..3) * rng.u64(..20));
                        (
                            Operation::Lease,
                            asking(&tier, LeaseRequest { is_new: rng.bool(), spent, keep, ..take(rng.u64(..4), want) }),
                        )
                    }
                    6 => (Operation::Refund, in_mode(Mode::Exact, &tier, rng.u64(1..3_000))),
                    7 => (rng.choice([Operation::Decide, Operation::Settle]).unwrap(), hold(&tier, 5)),
                    8 => (Operation::Decide, CounterUpdate { overage: rng.bool(), ..in_mode(mode, &tier, nearly_all) }),
                    _ => (Operation::Decide, in_mode(mode, &tier, rng.u64(1..20))),
                };
                holds += u64::from(operation == Operation::Decide && update.held > 0);
                (operation, HoldId(holds), vec![update])
            };
            for standing in twins.batch(now, &Vec::from_iter((0..3).map(request))).into_iter().flatten().flatten() {
                seen[0] += usize::from(standing.leased > 0);
                seen[1] += usize::from(standing.refusal == Some(Refusal::Leased));
            }
        }
    }
    assert!(seen.iter().all(|&count| count > 100), "leased, deferred: {seen:?}");
}
