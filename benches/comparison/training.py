"""A load through every door and tool, from which scripts/build-optimised learns which code is hot.

It measures nothing. Code that it never runs is compiled for size, so whatever has to be fast belongs here.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from .accounts import write_keys
from .decisions import DOMAIN, DecisionStage, ForwardAuthRunner, GrpcRunner
from .laps import Load, Runner
from .production import BrowserRunner, ProductionStage
from .servers import Stage
from .speed import ALGORITHMS, rule
from .streams import TOKEN_RULE, ModelStage, PostRunner, chat
from .usage import config as usage_config
from .usage import write_records

SECONDS = 3


def train(runner: Runner) -> None:
    if not runner.send().requests:
        raise SystemExit(f"{runner.contender.name} answered nothing")
    # The profile is written when the process exits in good order.
    runner.contender.proxy.stop()


def proxy(binary: Path) -> None:
    busy, quiet = Load(users=3_000, paths=50, seconds=SECONDS), Load(users=100, connections=2)
    flood = Load(users=3, seconds=SECONDS)
    mixed = [rule(name, algorithm=name, limit="100000/minute", **fields) for name, fields in ALGORITHMS.items()]
    with Stage(binary) as stage:
        for redis in (None, stage.redis()):
            train(Runner(stage.penstock("one rule", [rule()], redis), busy))
            train(Runner(stage.penstock("light traffic", [rule(key="ip")], redis), quiet))
            train(Runner(stage.penstock("all algorithms", mixed, redis, config=usage_config("usage")), quiet))
            train(Runner(stage.penstock("a flood", [rule("tight", limit="100/hour")], redis), flood))
    with ProductionStage(binary) as secure:
        train(BrowserRunner(secure.gateway(), secure))


def accounts(binary: Path) -> None:
    with Stage(binary) as stage:
        config = write_keys(Path(stage.enter_context(tempfile.TemporaryDirectory())), 200_000)
        train(Runner(stage.penstock("accounts", [rule(key="account")], config=config), Load(seconds=SECONDS)))


def decisions(binary: Path) -> None:
    with DecisionStage(binary) as stage:
        train(ForwardAuthRunner(stage.decisions("forward-auth", {"rules": [rule()]}), Load()))
        train(GrpcRunner(stage.decisions("gRPC", DOMAIN), Load(seconds=SECONDS)))


def models(binary: Path) -> None:
    with ModelStage(binary) as stage:
        provider, body = stage.provider(), chat(20_000, stream=True)
        for pace in ("apart", "together"):
            gateway = stage.in_front_of(provider, "streams", [TOKEN_RULE])
            train(PostRunner(gateway, Load(connections=4), f"/{pace}/chat/completions", body))
        gateway = stage.penstock("a key in the body", [rule(key="body.model")])
        train(PostRunner(gateway, Load(connections=4), "/", chat(100_000)))


def tools(binary: Path) -> None:
    def run(*arguments: str) -> None:
        subprocess.run([binary, *arguments], stdout=subprocess.DEVNULL, check=True)

    with tempfile.TemporaryDirectory() as folder:
        write_records(Path(folder), range(300_000))
        run("usage", folder, "--by", "account", "--csv")
    with tempfile.TemporaryDirectory() as folder, Stage(binary) as stage:
        log = f"{folder}/access.log"
        gateway = stage.penstock("logging", [rule()], config={"log": {"access": log}})
        train(Runner(gateway, Load(paths=50, seconds=SECONDS)))
        run("report", log)
        run("replay", log, "--limit", "100/minute")


for part in (proxy, accounts, decisions, models, tools):
    part(Path(sys.argv[1]).resolve())
