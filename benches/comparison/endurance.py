"""What must hold under load: exact counts, and memory that follows the counters and levels off."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from .laps import Load, send
from .servers import Contender, Server, Stage
from .speed import ALGORITHMS, Run, rule
from .tables import Target, table

EVER_NEW = 10**12

# The books keep the counters of a day or longer.
COUNTERS = [
    ("token_bucket", "23h"),
    ("token_bucket", "366d"),
    ("fixed_window", "366d"),
    ("sliding_window_counter", "366d"),
]


def exactness(run: Run) -> Iterator[Target]:
    """The window is so long that nothing drains or ends. A leaky bucket's queue can't be that long."""
    limit, rows, worst = 20_000, [], 0
    for algorithm in sorted(ALGORITHMS.keys() - {"leaky_bucket"}):
        rules = [rule(algorithm=algorithm, limit=f"{limit}/366d")]
        with Stage(run.binary) as stage, ThreadPoolExecutor() as pool:
            redis = stage.redis()
            gateways = [stage.penstock(algorithm, rules, redis) for _ in range(2)]
            totals = list(pool.map(send, gateways, [Load(users=1, seconds=2)] * 2))
        passed = [each.requests - each.refused for each in totals]
        rows.append(
            [
                algorithm,
                f"{sum(each.requests for each in totals):,}",
                f"{passed[0]:,} + {passed[1]:,}",
                f"{sum(passed):,}",
            ]
        )
        worst = max(worst, abs(sum(passed) - limit))
    table(f"A limit of {limit:,} over two gateways", ["algorithm", "requests", "passed by each", "passed"], rows)
    yield Target("two gateways: requests passed over or under the limit", worst, at_most=0)


def redis_bytes(redis: Server) -> int:
    return int(redis.redis("INFO", "memory").split("used_memory:")[1].split()[0])


def bytes_per_counter(gateway: Contender, rules: int) -> float:
    redis = gateway.redis

    def measure() -> tuple[float, float]:
        if redis:
            return redis_bytes(redis), int(redis.redis("DBSIZE"))
        return gateway.proxy.resident_bytes(), gateway.metric("penstock_local_keys")

    send(gateway, Load(users=1))
    empty, _ = measure()
    users = 1_000_000 // rules
    # One wrk run that is too short would start over on the same users, hence the offsets.
    sent = 0
    while sent < 1.05 * users:
        sent += send(gateway, Load(users=users), sent).requests
    full, counters = measure()
    return (full - empty) / counters


def memory(run: Run) -> Iterator[Target]:
    """A million counters: 100,000 users under ten rules."""
    rows, most = [], [0.0, 0.0]
    for algorithm, window in COUNTERS:
        rules = [rule(f"per-user-{number}", algorithm=algorithm, limit=f"100/{window}") for number in range(10)]
        sizes = []
        for shared in (False, True):
            with Stage(run.binary) as stage:
                sizes.append(
                    bytes_per_counter(stage.penstock(algorithm, rules, stage.redis() if shared else None), len(rules))
                )
        rows.append([algorithm, window, *(f"{size:.0f}" for size in sizes)])
        most = list(map(max, most, sizes))
    table("Bytes per counter, at a million", ["algorithm", "window", "in the process", "in Redis"], rows)
    yield Target("bytes per counter in the process", most[0], at_most=128)
    yield Target("bytes per counter in Redis", most[1], at_most=256)


def soak(run: Run) -> Iterator[Target]:
    """Both stores at once, with a new user in every request. Memory fills up to `max_keys`; Redis's keys expire."""
    rows, failed, sent = [], 0, 0
    with Stage(run.binary) as stage, ThreadPoolExecutor() as pool:
        redis = stage.redis()
        gateways = [
            stage.penstock("memory", [rule(limit="1/hour")]),
            stage.penstock("Redis", [rule(limit="2/minute")], redis),
        ]
        for minute in range(1, run.soak_minutes + 1):
            totals = list(pool.map(send, gateways, [Load(users=EVER_NEW, seconds=60)] * 2, [minute * 10**8] * 2))
            sent += sum(each.requests for each in totals)
            failed += sum(each.refused + each.broken for each in totals)
            sizes = [*(gateway.proxy.resident_bytes() for gateway in gateways), redis_bytes(redis)]
            rows.append([str(minute), f"{sent:,}", *(f"{size / 1e6:.1f}" for size in sizes)])
        failed += int(gateways[1].metric("penstock_store_fallbacks_total"))
    table("Ever new keys", ["minute", "requests", "memory store MB", "Redis store MB", "Redis MB"], rows)
    yield Target("ever new keys: requests that failed, or that Redis did not decide", failed, at_most=0)
