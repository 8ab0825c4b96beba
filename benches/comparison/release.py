"""Today's build beside a release, on the cases that have no peer of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .laps import Load, Runner, cpu, race
from .servers import Rule, Server, Stage
from .speed import Run, on_distinct_paths, rule
from .tables import Target, results

THREE_RULES = [rule("per-ip", key="ip"), rule(), rule("everyone", key="global")]
CASES: dict[str, tuple[list[Rule], Callable[[Stage], Server] | None, Load]] = {
    "memory store": ([rule()], None, Load()),
    "Redis": ([rule()], Stage.redis, Load()),
    "one connection, Redis": ([rule()], Stage.redis, Load(connections=1)),
    "three rules, Redis": (THREE_RULES, Stage.redis, Load()),
    "Cluster": ([rule()], Stage.cluster, Load()),
    "10,000 rules": (on_distinct_paths(10_000), None, Load(paths=10_000)),
    "flood, Redis": ([rule(limit="10/minute")], Stage.redis, Load(users=1, flood=True)),
}


def side_by_side(run: Run) -> Iterator[Target]:
    if not run.released:
        print("\nNothing was compared with a release: name its binary with --released.")
        return
    for case, (rules, store, load) in CASES.items():
        with Stage(run.binary) as stage:
            released, ours = runners = [
                Runner(stage.penstock(name, rules, store(stage) if store else None, binary=binary), load)
                for name, binary in (("the release", run.released), ("today", run.binary))
            ]
            race(runners, run.rounds)
        results(f"Beside the release: {case}", runners)
        yield Target(f"{case}: speed over the release", released.over(ours, cpu), at_least=1)
