//! The bounds of the memory store.

use super::*;

fn decide(store: &MemoryStore, meter: &Arc<Meter>, client: &str, now: Millis) -> Option<Refusal> {
    store.apply(Operation::Decide, HoldId::default(), &[posting(meter, client, 1)], Scope::Whole, now)[0]
        .unwrap()
        .refusal
}

#[test]
fn a_flood_of_new_keys_does_not_free_a_client_that_is_refused() {
    for max_keys in [2, 100, 10_000] {
        let (store, meter) = (MemoryStore::new(max_keys), meter(limit(Algorithm::TokenBucket, 1, HOUR)));
        assert_eq!([(); 2].map(|()| decide(&store, &meter, "refused", START)), [None, Some(Refusal::Spent)]);
        for number in 1..=10 * max_keys as u64 {
            assert_eq!(decide(&store, &meter, &number.to_string(), START + number), None);
        }
        assert_eq!((store.keys(), store.evictions()), (max_keys as u64, 9 * max_keys as u64 + 1));
        assert_eq!(decide(&store, &meter, "refused", START + HOUR / 2), Some(Refusal::Spent));
    }
}

#[test]
fn a_sweep_drops_only_counters_that_say_nothing() {
    let store = MemoryStore::new(1_000_000);
    decide(&store, &meter(limit(Algorithm::SlidingWindowLog, 1, 1_000)), "client", START);
    decide(&store, &meter(limit(Algorithm::SlidingWindowLog, 1, HOUR)), "client", START);
    store.sweep(START + 5_000);
    assert_eq!((store.keys(), store.evictions()), (1, 0));
}

#[test]
fn a_share_has_its_part_of_the_capacity_and_of_the_rate() {
    let (store, bucket) = (MemoryStore::new(10), meter(limit(Algorithm::TokenBucket, 10, 10_000)));
    let postings = [posting(&bucket, "client", 1)];
    let decide = || store.apply(Operation::Decide, HoldId::default(), &postings, Scope::Share(3), START)[0].unwrap();
    assert_eq!([(); 5].map(|()| decide().wait), [0, 0, 0, 0, 3_000]);
}

#[test]
fn a_shares_debt_lasts_no_longer_than_the_whole_rules() {
    let (store, bucket) = (MemoryStore::new(10), meter(limit(Algorithm::TokenBucket, 100, 1_000)));
    let postings = [Posting { cost: 1 << 40, ..posting(&bucket, "client", 1) }];
    let settled = store.apply(Operation::Settle, HoldId::default(), &postings, Scope::Share(10), START);
    assert_eq!(settled[0].unwrap().reset, 11_000);
}
