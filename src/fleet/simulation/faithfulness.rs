//! Checks that the stand-in answers as a real Redis with the real Lua does.

use redis::{Cmd, ConnectionLike, Value, cmd};

use super::long_faults::renewals;
use super::play_out;
use super::scenario::Scenario;
use super::stand_in::{Role, ScriptRequests, StandIn, Step, words};
use crate::counters::Operation;
use crate::counters::wire::{
    BatchReply, Layout, PERMISSIONS_SCRIPT, ScriptCall, ScriptClock, ScriptFailure, ScriptOutput, WRITE_SCRIPT,
};
use crate::fleet::census;
use crate::policy::algorithm::Millis;
use crate::test_servers::redis_server::{Port, RedisServer};

fn script_call(now: Millis, requests: &ScriptRequests, with_source: bool) -> (Cmd, Layout) {
    let mut call = ScriptCall::new("penstock:v1:", ScriptClock::Given(now), requests.len());
    requests.iter().for_each(|(operation, hold, updates)| call.add(*operation, *hold, updates));
    call.command(with_source)
}

/// An error is reduced to what the client makes of it.
fn meaning(reply: Value) -> Result<Value, (ScriptFailure, bool)> {
    match reply {
        Value::ServerError(error) => Err((ScriptFailure::of_reply(&error), error.code() == "NOSCRIPT")),
        reply => Ok(reply),
    }
}

#[test]
fn real_redis_gives_the_stand_ins_answers_to_whole_runs() {
    let server = RedisServer::start();
    let (mut redis, mut compared) = (server.connection().unwrap(), 0);
    for (scenario, world) in (0..40).map(Scenario::new).chain(renewals().take(2)).map(play_out) {
        let seed = scenario.seed;
        for process in &world.lock().processes {
            server.run("FLUSHALL");
            for step in &process.server.history {
                match step {
                    Step::Script(now, requests, expected) => {
                        let (command, layout) = script_call(*now, requests, compared == 0);
                        let reply: Vec<u8> = command.query(&mut redis).unwrap();
                        let mut reply = ScriptOutput::parse(&reply, layout).unwrap();
                        for (request @ (operation, _, updates), expected) in requests.iter().zip(expected) {
                            assert_eq!(
                                reply.standings(*operation, updates).as_ref(),
                                Some(expected),
                                "seed {seed}: {request:?}"
                            );
                            compared += 1;
                        }
                    }
                    Step::Evict(update, is_counter) => {
                        let name = if *is_counter { &update.tier.counter } else { &update.tier.credits };
                        server.run(&format!("DEL penstock:v1:{{{}}}:books:{}", update.client, name.text));
                    }
                    // This one reads Redis's own clock.
                    Step::Command(_, command, _) if words(command)[1] == census::SCRIPT => {}
                    Step::Command(_, command, expected) => {
                        assert_eq!(
                            meaning(redis.req_command(command).unwrap()),
                            meaning(expected.clone()),
                            "seed {seed}"
                        );
                    }
                }
            }
        }
    }
    assert!(compared > 2_000, "only {compared} requests");
}

#[test]
fn real_redis_fails_as_the_stand_in_does() {
    let (scenario, nobody) = ((0..).map(Scenario::new).find(|it| !it.requests.is_empty()).unwrap(), Port::reserve());
    let (now, request) = (1_800_000_000_000, &scenario.requests[0]);
    let requests = vec![(Operation::Decide, request.hold, request.updates.clone())];
    let replica = format!("REPLICAOF 127.0.0.1 {}", nobody.number);
    for (role, making) in [(Role::Master, "PING"), (Role::Replica, &replica), (Role::Full, "CONFIG SET maxmemory 1")] {
        let (server, mut stand_in) = (RedisServer::start(), StandIn::after(&[]));
        let mut redis = server.connection().unwrap();
        server.run(making);
        stand_in.role = role;
        for with_source in [false, true] {
            let real = meaning(redis.req_command(&script_call(now, &requests, with_source).0).unwrap()).err();
            let simulated = match stand_in.run_script(now, &requests, now, with_source) {
                BatchReply::Error(error) => meaning(Value::ServerError(error)).err(),
                _ => None,
            };
            assert_eq!(real, simulated, "{role:?}");
        }
        for (script, key, arguments) in [
            (WRITE_SCRIPT, "probe", &["2"][..]),
            (census::SCRIPT, "gateways", &["first", "10"]),
            (census::SCRIPT, "gateways", &["second", "10"]),
        ] {
            let command = cmd("EVAL").arg(script).arg(1).arg(key).arg(arguments).take();
            let real = meaning(redis.req_command(&command).unwrap());
            assert_eq!(real, meaning(stand_in.run_command(now, &command)), "{role:?}: {script}");
        }
        let trial = cmd("EVAL").arg(PERMISSIONS_SCRIPT).arg(1).arg("probe").take();
        let lists_setex = |reply: Value| reply.as_sequence().unwrap().contains(&Value::BulkString("setex".into()));
        assert_eq!(lists_setex(redis.req_command(&trial).unwrap()), lists_setex(stand_in.run_command(now, &trial)));
    }
}
