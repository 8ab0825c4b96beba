//! The promises of `docs/redis.md` for short limits, checked against the record of a run.

use std::collections::HashMap;
use std::hash::Hash;

use super::scenario::{PERMITS, PRICED, QUOTA, RATE, Request, Scenario};
use super::world::{Call, Decision, World};
use crate::counters::{CounterUpdate, HOLD_LIFETIME, Operation, SHORT_RETRY};
use crate::policy::algorithm::{Algorithm, Millis};
use crate::policy::{OnFailure, Refusal, Standing};

/// How soon after the end of a fault every gateway counts in Redis again.
const RECOVERY: Millis = 2_000;

type Checked = Result<(), String>;
type Promise = fn(&Run) -> Checked;

pub fn check(scenario: &Scenario, world: &World) -> Checked {
    let mut passes = Vec::new();
    for decision in world.decisions.iter().filter(|decision| decision.passed) {
        let request = &scenario.requests[decision.request];
        for (update, standing) in request.updates.iter().zip(&decision.standings) {
            let rule = scenario.rule_of(update);
            passes.extend(standing.map(|standing| Pass { request, decision, update, standing, rule }));
        }
    }
    let run = Run { scenario, world, passes };
    let promises: [(&str, Promise); 7] = [
        ("the limit holds while Redis is reachable", limit_holds),
        ("a gateway keeps to its share", share_holds),
        ("nothing is charged twice", charged_once),
        ("what Redis missed is written back", written_back),
        ("every hold is released", holds_released),
        ("counting resumes within two seconds", recovers),
        ("deadlines are met, and a share's refusal is short", answers_well),
    ];
    promises
        .into_iter()
        .try_for_each(|(name, check)| check(&run).map_err(|cause| format!("\"{name}\" is broken: {cause}")))
}

struct Run<'a> {
    scenario: &'a Scenario,
    world: &'a World,
    /// In the order of their answers.
    passes: Vec<Pass<'a>>,
}

/// One update of a request that passed.
struct Pass<'a> {
    request: &'a Request,
    decision: &'a Decision,
    update: &'a CounterUpdate,
    standing: Standing,
    rule: usize,
}

impl Pass<'_> {
    /// In a request that only partly fell back, a share is known by its smaller capacity.
    fn is_by_share(&self) -> bool {
        let is_smaller = self.standing.capacity < self.update.tier.allowance.capacity();
        self.decision.fell_back && (is_smaller || self.request.updates.len() == 1)
    }

    fn algorithm(&self) -> Option<Algorithm> {
        self.update.tier.allowance.limit().map(|limit| limit.algorithm)
    }
}

/// Groups in the order of their first members, so that a seed always fails in the same words.
fn grouped<T, K: Hash + Eq>(all: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups = indexmap::IndexMap::<K, Vec<T>>::new();
    all.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups.into_values().collect()
}

fn total(passes: &[&Pass]) -> u64 {
    passes.iter().map(|pass| pass.update.cost).sum()
}

/// Any stretch of `RATE` has at most `per_window` for each window that it touches, and `extra`.
fn keeps_rate(passes: &[&Pass], per_window: u64, extra: u64) -> Checked {
    for first in 0..passes.len() {
        for stretch in (first..passes.len()).map(|last| &passes[first..=last]) {
            let began = stretch.iter().map(|pass| pass.decision.asked).min().unwrap();
            let length = stretch[stretch.len() - 1].decision.answered - began;
            let windows =
                length / 1_000 + if stretch[0].algorithm() == Some(Algorithm::SlidingWindowLog) { 1 } else { 2 };
            ensure!(
                total(stretch) <= windows * per_window + extra,
                "{} passed in {length} ms from {began}",
                total(stretch)
            );
        }
    }
    Ok(())
}

fn limit_holds(run: &Run) -> Checked {
    let by_redis = |rule| run.passes.iter().filter(move |pass| pass.rule == rule && !pass.decision.fell_back);
    let capacity = |rule: usize| run.scenario.tiers[rule].allowance.capacity();
    for passes in grouped(by_redis(QUOTA), |pass| pass.update.counter()) {
        let forgotten =
            run.world.forgotten.iter().filter(|call| call.is_charged && call.counter == passes[0].update.counter());
        let most = capacity(QUOTA) + forgotten.map(|call| call.cost).sum::<u64>();
        ensure!(total(&passes) <= most, "{} passed a quota where {most} may", total(&passes));
    }
    let in_one_epoch = |pass: &&Pass| pass.decision.epochs[0] == pass.decision.epochs[1];
    for passes in grouped(by_redis(RATE).filter(in_one_epoch), |pass| (pass.update.counter(), pass.decision.epochs)) {
        keeps_rate(&passes, capacity(RATE), 0)?;
    }
    for passes in grouped(by_redis(PERMITS).filter(in_one_epoch), |pass| pass.decision.epochs) {
        for now in passes.iter().map(|pass| pass.decision.answered) {
            let is_running =
                |pass: &&&Pass| pass.decision.answered <= now && pass.decision.ended.is_some_and(|end| now < end);
            let running = passes.iter().filter(is_running).count() as u64;
            ensure!(running <= capacity(PERMITS), "{running} requests had permits at {now}");
        }
    }
    Ok(())
}

fn share_holds(run: &Run) -> Checked {
    let by_share = run.passes.iter().filter(|pass| pass.is_by_share());
    for passes in grouped(by_share, |pass| (pass.decision.life, pass.update.counter())) {
        let (first, life) = (passes[0], &run.scenario.lives[passes[0].decision.life]);
        ensure!(run.scenario.settings.on_failure == OnFailure::Local, "a share was used: {:?}", first.decision);
        let share = passes.iter().map(|pass| pass.standing.capacity).max().unwrap();
        let fair = first.update.tier.allowance.capacity().div_ceil(run.scenario.gateways as u64);
        // A gateway that starts during a fault may not yet have seen all the others.
        ensure!(share <= fair || life.span.start > 0, "a share of {share} where {fair} is fair: {:?}", first.decision);
        let dearest = passes.iter().map(|pass| pass.update.cost).max().unwrap();
        match first.rule {
            QUOTA => ensure!(total(&passes) <= share.max(dearest), "{} passed a share of {share}", total(&passes)),
            RATE => keeps_rate(&passes, share, dearest)?,
            _ => {}
        }
    }
    Ok(())
}

fn is_write_back(call: &Call) -> bool {
    call.operation == Operation::Restore || (call.operation == Operation::Settle && call.held == 0)
}

/// Each request's cost reaches Redis in its own call or in a write-back, and not in both.
fn charged_once(run: &Run) -> Checked {
    let charges = run.world.executed.iter().filter(|call| call.is_charged && call.cost > 0 && !call.is_sale);
    let mut direct = HashMap::new();
    for call in charges.clone().filter(|call| !is_write_back(call)) {
        ensure!(direct.insert((call.hold, call.counter), call).is_none(), "{call:?} ran a second time");
    }
    for write_backs in grouped(charges.filter(|call| is_write_back(call)), |call| call.counter) {
        let (counter, mut uncharged) = (write_backs[0].counter, 0);
        for request in run.scenario.requests.iter().filter(|request| !direct.contains_key(&(request.hold, counter))) {
            // A request in two steps may be charged to the share in the first, and then be refused or cut short.
            let may_be_owed =
                request.updates.len() > 1 || run.passes.iter().any(|pass| pass.request.hold == request.hold);
            let cost = |update: &CounterUpdate| {
                if run.scenario.rule_of(update) == PRICED { request.price } else { update.cost }
            };
            uncharged +=
                request.updates.iter().filter(|it| may_be_owed && it.counter() == counter).map(cost).sum::<u64>();
        }
        let written: u64 = write_backs.iter().map(|call| call.cost).sum();
        ensure!(
            written <= uncharged,
            "{written} was written back, and only {uncharged} was not charged: {write_backs:?}"
        );
    }
    Ok(())
}

fn written_back(run: &Run) -> Checked {
    let was_sent = |pass: &Pass| {
        run.world.sent.iter().any(|call| call.hold == pass.request.hold && call.operation == Operation::Decide)
    };
    let owed = run.passes.iter().filter(|pass| {
        // A bucket has drained a little by then, and is rounded down.
        let is_exact = pass.rule == QUOTA && pass.algorithm() != Some(Algorithm::TokenBucket);
        is_exact && pass.is_by_share() && !run.scenario.lives[pass.decision.life].is_killed && !was_sent(pass)
    });
    for passes in grouped(owed, |pass| (pass.decision.life, pass.update.counter())) {
        let (life, counter) = (passes[0].decision.life, passes[0].update.counter());
        let sent = run
            .world
            .sent
            .iter()
            .filter(|call| is_write_back(call) && (call.origin.life, call.counter) == (life, counter));
        let sent: u64 = sent.map(|call| call.cost).sum();
        ensure!(sent >= total(&passes), "{sent} of {} was sent, from {:?} on", total(&passes), passes[0].decision);
    }
    Ok(())
}

/// A hold may be left to lapse only if its gateway was killed, if Redis was away for as long as a lifetime, or if a
/// release overtook it on another connection.
fn holds_released(run: &Run) -> Checked {
    ensure!(run.world.left_in_memory.is_empty(), "{:?} stayed in a gateway's memory", run.world.left_in_memory);
    let events = run.world.executed.iter().filter(|call| call.is_charged && call.held > 0 && !call.is_sale);
    for events in grouped(events, |call| (call.hold, call.counter)) {
        let last = events[events.len() - 1];
        let is_overtaken =
            events.iter().any(|it| it.operation == Operation::Settle && it.origin.connection != last.origin.connection);
        let mut long_faults =
            run.scenario.faults.iter().filter(|fault| fault.span.end - fault.span.start >= HOLD_LIFETIME);
        let may_lapse = is_overtaken
            || run.scenario.lives[last.origin.life].is_killed
            || long_faults.any(|fault| (fault.span.start.saturating_sub(3_000)..=fault.span.end).contains(&last.at));
        ensure!(last.operation == Operation::Settle || may_lapse, "the last that Redis heard is {last:?}");
    }
    Ok(())
}

fn recovers(run: &Run) -> Checked {
    for decision in run.world.decisions.iter().filter(|decision| decision.fell_back) {
        let mut faults = run.scenario.faults.iter();
        let is_near_fault =
            faults.any(|fault| fault.span.start <= decision.answered && decision.asked < fault.span.end + RECOVERY);
        let is_late =
            run.scenario.requests[decision.request].deadline.is_some_and(|it| decision.answered >= decision.asked + it);
        ensure!(is_near_fault || is_late, "Redis was not asked for {decision:?}");
    }
    Ok(())
}

fn answers_well(run: &Run) -> Checked {
    for decision in &run.world.decisions {
        let deadline = run.scenario.requests[decision.request].deadline;
        ensure!(
            deadline.is_none_or(|deadline| decision.answered <= decision.asked + deadline + 1),
            "late: {decision:?}"
        );
        for standing in decision.standings.iter().flatten().filter(|standing| standing.refusal == Some(Refusal::Share))
        {
            ensure!(decision.fell_back && standing.wait <= SHORT_RETRY, "{decision:?}");
        }
    }
    Ok(())
}
