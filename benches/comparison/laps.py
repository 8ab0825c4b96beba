"""Runs wrk against contenders in turns, and compares them round by round."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .servers import SHARED_CORE, Contender, get

SCRIPT = Path(__file__).parent / "requests.lua"
ATTEMPTS = 3


@dataclass(frozen=True)
class Load:
    users: int = 10_000
    paths: int = 1
    connections: int = 64
    seconds: int = 1
    flood: bool = False
    pause_ms: int = 0
    """Each connection waits up to this long, at random, before its next request."""
    is_skewed: bool = False
    """Users are drawn by Zipf's law with exponent 1, and do not take turns."""


@dataclass(frozen=True)
class Totals:
    requests: int
    seconds: float
    refused: int
    broken: int
    median_us: int
    p99_us: int


@dataclass(frozen=True)
class Lap:
    totals: Totals
    cpu_us: float
    redis_cpu_us: float
    redis_calls: float
    """Per request, like the CPU times."""


Figure = Callable[[Lap], float]


def cpu(lap: Lap) -> float:
    return lap.cpu_us


def redis_cpu(lap: Lap) -> float:
    return lap.redis_cpu_us


def redis_calls(lap: Lap) -> float:
    return lap.redis_calls


def latency(lap: Lap) -> float:
    return lap.totals.median_us


def totals_of(command: list[object]) -> Totals:
    output = subprocess.check_output(["taskset", "-c", SHARED_CORE, *map(str, command)], text=True)
    return Totals(**json.loads(output.splitlines()[-1]))


def wrk(script: Path, url: str, load: Load, *arguments: object) -> Totals:
    options = ["-t1", f"-c{load.connections}", f"-d{load.seconds}s", "--timeout", "10s", "-s", script]
    return totals_of(["wrk", *options, url, "--", *arguments])


def send(contender: Contender, load: Load, first_user: int = 0) -> Totals:
    url = f"http://127.0.0.1:{contender.proxy.port}"
    return wrk(SCRIPT, url, load, load.users, load.paths, first_user, load.pause_ms, load.is_skewed)


class Runner:
    """A contender under one load."""

    def __init__(self, contender: Contender, load: Load) -> None:
        self.contender, self.load = contender, load
        self.laps: list[Lap] = []
        self.sent = 0
        self.calls = 0.0
        self.fallbacks = 0.0

    def send(self) -> Totals:
        return send(self.contender, self.load, self.sent)

    def run_lap(self) -> None:
        for _ in range(ATTEMPTS):
            lap, fault = self._try_lap()
            if not fault:
                self.laps.append(lap)
                return
            print(f"void lap: {self.contender.name} had {fault}", file=sys.stderr)
        raise SystemExit(f"{self.contender.name} gave no valid lap in {ATTEMPTS} attempts")

    def _try_lap(self) -> tuple[Lap, str | None]:
        contender = self.contender
        totals = self.send()
        self.sent += totals.requests
        # CPU counts from the end of the last lap, so work that is put off until after a lap is not free.
        spent = contender.proxy.cpu_since_last_look(), contender.redis.cpu_since_last_look() if contender.redis else 0
        calls, fallbacks = (
            contender.metric("penstock_store_calls_total"),
            contender.metric("penstock_store_fallbacks_total"),
        )
        fault = "requests that Redis did not decide" if fallbacks > self.fallbacks else self._fault(totals)
        requests = max(totals.requests, 1)
        lap = Lap(totals, spent[0] / requests, spent[1] / requests, (calls - self.calls) / requests)
        self.calls, self.fallbacks = calls, fallbacks
        contender.proxy.cpu_since_last_look()  # Our own questions are not part of any lap.
        return lap, fault

    def _fault(self, totals: Totals) -> str | None:
        if totals.broken or not totals.requests:
            return "socket errors"
        if not self.load.flood:
            return "error statuses" if totals.refused else None
        # wrk does not tell error statuses apart, so two are looked at. The limit may just have room for one.
        statuses = [get(self.contender.proxy.port, "/")[0] for _ in range(2)]
        return None if totals.refused > 0.99 * totals.requests and 429 in statuses else "statuses other than 429"

    def median(self, figure: Figure) -> float:
        return statistics.median(map(figure, self.laps))

    def over(self, other: Runner, figure: Figure) -> float:
        """The median, over rounds, of this runner's figure divided by the other's."""
        return statistics.median(
            figure(mine) / figure(theirs) for mine, theirs in zip(self.laps, other.laps, strict=True)
        )


def race(runners: Sequence[Runner], rounds: int) -> None:
    """The order is reversed each round, so that a drift in the machine's speed favours nobody."""
    for warming in runners:
        warming.run_lap()
        warming.laps.clear()
    for number in range(rounds):
        for runner in runners if number % 2 else reversed(runners):
            runner.run_lap()
