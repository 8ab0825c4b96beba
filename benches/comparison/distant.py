"""A Redis that is 2 ms away, and one in another region: how long a request waits for it."""

from __future__ import annotations

import dataclasses
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .laps import Load, Runner, latency, race
from .servers import SHARED_CORE, Server, Stage, free_port
from .speed import Run, rule
from .tables import Target, results

DELAY_MS = 2
REGION_MS = 70


class DistantStage(Stage):
    def distant_redis(self, delay_ms: int) -> Server:
        redis, port = self.redis(), free_port()
        relay = [
            sys.executable,
            str(Path(__file__).with_name("delay_relay.py")),
            *map(str, (port, redis.port, delay_ms)),
        ]
        self._start(SHARED_CORE, port, relay, {})
        return dataclasses.replace(redis, port=port)


def round_trip_us(server: Server) -> float:
    times = []
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        for _ in range(101):
            began = time.perf_counter()
            connection.sendall(b"PING\r\n")
            connection.recv(16)
            times.append(1e6 * (time.perf_counter() - began))
    return statistics.median(times)


def distant_redis(run: Run) -> Iterator[Target]:
    """Clients pause between requests. Otherwise the cores are full, and the latency is that of their queues."""
    load = Load(pause_ms=40)
    with DistantStage(run.binary) as stage:
        far = stage.distant_redis(DELAY_MS)
        near = Runner(stage.penstock("Redis nearby", [rule()], stage.redis()), load)
        distant = Runner(stage.penstock(f"Redis {DELAY_MS} ms away", [rule()], far), load)
        race([near, distant], run.rounds)
        round_trip = round_trip_us(far)
    results(f"A distant Redis, at {round_trip:.0f} µs a round trip", [near, distant])
    rounds = [(theirs.totals, ours.totals) for theirs, ours in zip(near.laps, distant.laps, strict=True)]
    median = statistics.median(ours.median_us - theirs.median_us for theirs, ours in rounds)
    p99 = statistics.median(ours.p99_us - theirs.p99_us for theirs, ours in rounds)
    yield Target("distant Redis: round trips added to the median", median / round_trip, at_most=1.15)
    yield Target("distant Redis: round trips added to the 99th percentile", p99 / round_trip, at_most=1.5)


def far_region(run: Run) -> Iterator[Target]:
    """One client sends about 200 requests a second. Each lap begins with no lease."""
    load = Load(users=1, connections=4, pause_ms=40, seconds=3)
    with DistantStage(run.binary) as stage:
        near = Runner(stage.penstock("Redis nearby", [rule()], stage.redis()), load)
        far = Runner(stage.penstock(f"Redis {REGION_MS} ms away", [rule()], stage.distant_redis(REGION_MS)), load)
        race([near, far], run.rounds)
    results("A busy client in another region", [near, far])
    added = statistics.median(latency(ours) - latency(theirs) for theirs, ours in zip(near.laps, far.laps, strict=True))
    yield Target(f"a busy client, Redis {REGION_MS} ms away: ms added to the median", added / 1000, at_most=1)
