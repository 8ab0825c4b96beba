"""The races: against the peers, between algorithms, and as the work grows."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .laps import Load, Runner, cpu, latency, race, redis_calls, redis_cpu
from .servers import Rule, Stage
from .tables import Target, results

NEVER_REACHED = 100_000_000
ALGORITHMS: dict[str, Rule] = {
    "token_bucket": {},
    "leaky_bucket": {"queue": 100},
    "fixed_window": {},
    "sliding_window_log": {},
    "sliding_window_counter": {},
    "sliding_window_ring": {},
}


@dataclass
class Run:
    binary: Path
    rounds: int
    soak_minutes: int
    ratelimit: Path | None
    released: Path | None
    timeline: Path | None
    charted: dict[str, list[Runner]] = field(default_factory=dict)


def rule(name: str = "per-user", /, **fields: object) -> Rule:
    return {"name": name, "key": "header.x-user-id", "limit": f"{NEVER_REACHED}/minute", **fields}


def with_peers(stage: Stage, load: Load, per_minute: int = NEVER_REACHED) -> list[Runner]:
    rules = [rule(limit=f"{per_minute}/minute")]
    contenders = [
        stage.nginx(per_minute),
        stage.penstock("Penstock, memory", rules),
        stage.haproxy(per_minute),
        stage.penstock("Penstock, Redis", rules, stage.redis()),
        stage.nginx_lua(per_minute),
    ]
    return [Runner(contender, load) for contender in contenders]


def main_case(run: Run) -> Iterator[Target]:
    with Stage(run.binary) as stage:
        nginx, memory, haproxy, redis, lua = runners = with_peers(stage, Load())
        race(runners, run.rounds)
        resident = max(runner.contender.proxy.resident_bytes() for runner in (memory, redis))
    results("One rule, 10,000 users", runners)
    run.charted["CPU µs per proxied request"] = runners
    best_peer = min(nginx.over(memory, cpu), haproxy.over(memory, cpu))
    yield Target("memory store: speed over the better of nginx and HAProxy", best_peer, at_least=1.05)
    yield Target("Redis store: speed over nginx with Lua and Redis", lua.over(redis, cpu), at_least=2)
    yield Target("Redis store: speed over nginx counting locally", nginx.over(redis, cpu), at_least=0.85)
    yield Target("Redis's CPU over the INCR script's", redis.over(lua, redis_cpu), at_most=1 / 2)
    yield Target("resident MB", resident / 1e6, at_most=30)


def skewed(run: Run) -> Iterator[Target]:
    """Laps are long, so that they show leases in use and not only being taken."""
    load, rules = Load(is_skewed=True, seconds=3), [rule(), rule("everyone", key="global")]
    with Stage(run.binary) as stage:
        contenders = [
            stage.nginx(NEVER_REACHED, "skewed.conf"),
            stage.penstock("Penstock, Redis", rules, stage.redis()),
        ]
        if run.released:
            contenders.append(stage.penstock("the release, Redis", rules, stage.redis(), binary=run.released))
        nginx, ours, *released = runners = [Runner(contender, load) for contender in contenders]
        race(runners, run.rounds)
    results("Skewed: 10,000 users by Zipf's law, a rule by user and a global one", runners)
    yield Target("skewed, Redis: speed over nginx counting locally", nginx.over(ours, cpu), at_least=1)
    for release in released:
        yield Target("skewed: Redis's CPU over the release's", ours.over(release, redis_cpu), at_most=1 / 3)


def hot_key(run: Run) -> Iterator[Target]:
    with Stage(run.binary) as stage:
        lua = Runner(stage.nginx_lua(NEVER_REACHED), Load(users=1))
        redis = Runner(stage.penstock("Penstock, Redis", [rule()], stage.redis()), Load(users=1))
        race([lua, redis], run.rounds)
    results("One hot key", [lua, redis])
    yield Target("one hot key: Redis's CPU over the INCR script's", redis.over(lua, redis_cpu), at_most=1 / 6)
    yield Target("one hot key: script runs for 1,000 requests", 1000 * redis.median(redis_calls), at_most=3)


def flood(run: Run) -> Iterator[Target]:
    with Stage(run.binary) as stage:
        nginx, _, _, redis, _ = runners = with_peers(stage, Load(users=1, flood=True), per_minute=10)
        race(runners, run.rounds)
    results("A flood: one user, 10/minute", runners)
    run.charted["CPU µs per refusal in a flood"] = runners
    yield Target("flood, Redis store: speed over nginx", nginx.over(redis, cpu), at_least=0.95)
    yield Target("flood: Redis calls per 1,000 refusals", 1000 * redis.median(redis_calls), at_most=1)


def one_connection(run: Run) -> Iterator[Target]:
    with Stage(run.binary) as stage:
        nginx, memory, _, redis, lua = with_peers(stage, Load(connections=1))
        race([nginx, memory, redis, lua], run.rounds)
    results("One connection", [nginx, memory, redis, lua])
    yield Target("one connection, memory store: latency over nginx", memory.over(nginx, latency), at_most=1.2)
    yield Target("one connection, Redis store: latency over nginx with Lua", redis.over(lua, latency), at_most=1)


def three_rules(run: Run) -> Iterator[Target]:
    rules = [rule("per-ip", key="ip"), rule(), rule("everyone", key="global")]
    with Stage(run.binary) as stage:
        one = Runner(stage.penstock("one rule", [rule()], stage.redis()), Load())
        three = Runner(stage.penstock("three rules", rules, stage.redis()), Load())
        race([one, three], run.rounds)
        lone = Runner(three.contender, Load(connections=1))
        race([lone], rounds=1)
    results("Rules per IP, per user and global, on Redis", [one, three])
    yield Target("three rules: speed over one", one.over(three, cpu), at_least=0.8)
    yield Target("three rules: round trips for a lone request", round(lone.median(redis_calls), 2), at_most=1)


def on_distinct_paths(count: int) -> list[Rule]:
    return [rule(f"rule-{number}", match={"path": f"/api/items-{number}"}) for number in range(count)]


def large_rule_sets(run: Run) -> Iterator[Target]:
    """Every request is matched by exactly one rule, and the requests are spread over all paths and values."""
    ranges = [f"{ipaddress.ip_address(0x0A000000 + 512 * number)}/24" for number in range(99_999)] + ["127.0.0.0/8"]
    values = [f"user-{number}" for number in range(20_000)]
    sets = {
        "one rule": [rule()],
        "10,000 rules on distinct paths": on_distinct_paths(10_000),
        "100,000 ranges": [rule(match={"ip": ranges})],
        "20,000 exact values": [rule(match={"header.x-user-id": values})],
    }
    with Stage(run.binary) as stage:
        one, *large = runners = [
            Runner(stage.penstock(name, rules), Load(paths=10_000)) for name, rules in sets.items()
        ]
        race(runners, run.rounds)
    results("Large rule sets, memory store", runners)
    for runner in large:
        yield Target(f"{runner.contender.name}: speed over one rule", one.over(runner, cpu), at_least=0.85)
    yield Target(
        "large rule sets: seconds to start", max(runner.contender.start_seconds for runner in large), at_most=1
    )


def algorithms(run: Run) -> Iterator[Target]:
    for store in ("memory", "Redis"):
        with Stage(run.binary) as stage:
            runners = []
            for name, fields in ALGORITHMS.items():
                rules = [rule(algorithm=name, limit="100000/minute", **fields)]
                runners.append(Runner(stage.penstock(name, rules, stage.redis() if store == "Redis" else None), Load()))
            race(runners, run.rounds)
        results(f"Algorithms, {store} store", runners)
    yield from ()


def cluster(run: Run) -> Iterator[Target]:
    with Stage(run.binary) as stage:
        servers = {"one Redis": stage.redis(), "a Cluster of one shard": stage.cluster()}
        runners = [Runner(stage.penstock(name, [rule()], redis), Load()) for name, redis in servers.items()]
        race(runners, run.rounds)
    results("Cluster, where clients can't share a script call", runners)
    yield Target("Cluster: Redis's CPU over a single node's", runners[1].over(runners[0], redis_cpu), at_most=1.5)


def growth(run: Run) -> Iterator[Target]:
    """Hourly fixed windows keep every counter alive, so that more users mean more keys."""

    def kept(name: str = "per-user") -> Rule:
        return rule(name, algorithm="fixed_window", limit=f"{NEVER_REACHED}/hour")

    cases: list[tuple[str, list[Rule], Load, int]] = [
        ("the usual: 1 rule, 10,000 users, 64 connections, 1 worker", [kept()], Load(), 1),
        ("10 rules that all apply", [kept(f"rule-{number}") for number in range(10)], Load(), 1),
        ("100,000 users", [kept()], Load(users=100_000), 1),
        ("a new user each request", [kept()], Load(users=10**12), 1),
        ("640 connections", [kept()], Load(connections=640), 1),
        ("2 workers on the one core", [kept()], Load(), 2),
        ("10 workers on the one core", [kept()], Load(), 10),
    ]
    for store in ("memory", "Redis"):
        with Stage(run.binary) as stage:
            runners = [
                Runner(stage.penstock(name, rules, stage.redis() if store == "Redis" else None, workers), load)
                for name, rules, load, workers in cases
            ]
            race(runners, run.rounds)
        results(f"Growth, {store} store", runners)
    yield from ()
