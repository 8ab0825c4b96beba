//! Refusals that are repeated from memory.

use std::time::{Duration, Instant};

use super::*;
use crate::counters::refusals::RefusalCache;
use crate::policy::{Allowance, Refusal, Standing, Terms, Tier};

fn banning(shadow: bool) -> [CounterUpdate; 1] {
    let allowance = Allowance::Rate(limit(Algorithm::TokenBucket, 1, 1_000));
    let tier = Tier::new("rule", allowance, Terms { ban: Some(HOUR), shadow, ..Terms::default() });
    [update(&Arc::new(tier), "client", 1)]
}

fn flooded(updates: &[CounterUpdate], at: Instant) -> RefusalCache {
    let (refusals, ban) =
        (RefusalCache::new(100), Standing { refusal: Some(Refusal::Banned), wait: HOUR, ..Standing::default() });
    (0..100).for_each(|_| refusals.learn(updates, &[Some(ban)].into_iter().collect(), at));
    refusals
}

#[test]
fn a_ban_is_repeated_for_under_a_second_and_stands_to_its_end() {
    let (live, now) = (banning(false), Instant::now());
    let (refusals, after) = (flooded(&live, now), |millis| now + Duration::from_millis(millis));
    assert_eq!([800, 1_000].map(|time| refusals.repeat(&live, after(time), &mut Default::default())), [true, false]);
    assert!(
        refusals.in_force(&live[0], after(HOUR - 1)).is_some() && refusals.in_force(&live[0], after(HOUR)).is_none()
    );
}

#[test]
fn a_shadow_ban_does_not_become_real_when_its_rule_does() {
    let (live, now) = (banning(false), Instant::now());
    let refusals = flooded(&banning(true), now);
    assert_eq!((refusals.repeat(&live, now, &mut Default::default()), refusals.in_force(&live[0], now)), (false, None));
}
