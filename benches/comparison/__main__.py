"""Runs the parts of the comparison that are asked for, and prints each target beside what was measured."""

from __future__ import annotations

import argparse
import resource
import subprocess
from pathlib import Path

from . import (
    accounts,
    books,
    decisions,
    distant,
    endurance,
    keys,
    overload,
    pools,
    production,
    release,
    speed,
    streams,
    usage,
)
from .tables import Target, chart, table

USUAL = {
    "main": speed.main_case,
    "production": production.production,
    "skewed": speed.skewed,
    "distant": distant.distant_redis,
    "far-region": distant.far_region,
    "cluster": speed.cluster,
    "hot-key": speed.hot_key,
    "flood": speed.flood,
    "one-connection": speed.one_connection,
    "three-rules": speed.three_rules,
    "large-rule-sets": speed.large_rule_sets,
    "release": release.side_by_side,
    "forward-auth": decisions.forward_auth,
    "grpc": decisions.rate_limit_service,
    "accounts": accounts.million_keys,
    "kept-keys": keys.million_kept_keys,
    "history": keys.year_of_history,
    "credits": accounts.credits,
    "books": books.quota_with_credits,
    "lasting-counters": books.million_counters,
    "streams": streams.streams,
    "open-streams": streams.open_streams,
    "large-body": streams.large_body,
    "overload": overload.overload,
    "calm": overload.calm,
    "shares": overload.shares,
    "capacity": overload.not_reached,
    "waiting": overload.waiting_crowd,
    "pools": pools.pools,
    "pool-latency": pools.pool_latency,
    "metering": usage.metering,
    "usage-totals": usage.totals,
    "usage-keys": usage.key_flood,
    "exactness": endurance.exactness,
    "memory": endurance.memory,
}
ON_REQUEST = {
    "algorithms": speed.algorithms,
    "growth": speed.growth,
    "soak": endurance.soak,
    "spark": usage.spark,
}
PARTS = USUAL | ON_REQUEST


def installed_build() -> Path:
    """The one that the README tells users to install."""
    folder = usage.ROOT / "target/installed"
    command = ["cargo", "install", "--quiet", "--locked", "--force", "--profile", "dist", "--path", ".", "--root"]
    subprocess.run([*command, str(folder)], cwd=usage.ROOT, check=True)
    return folder / "bin/penstock"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default {', '.join(USUAL)}; on request {', '.join(ON_REQUEST)}")
    parser.add_argument("--binary", type=Path, help="the penstock to measure; by default the README's build")
    parser.add_argument("--ratelimit", type=Path, help="a build of envoyproxy/ratelimit's server, the peer for gRPC")
    parser.add_argument("--released", type=Path, help="a release's binary, built alike, to compare with")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--soak-minutes", type=int, default=10)
    parser.add_argument("--chart", type=Path, help="draw the main case and the flood into this SVG file")
    parser.add_argument("--timeline", type=Path, help="draw the last case of overload into this SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    binary = arguments.binary or installed_build()
    released = arguments.released and arguments.released.resolve()
    run = speed.Run(
        binary.resolve(), arguments.rounds, arguments.soak_minutes, arguments.ratelimit, released, arguments.timeline
    )
    targets = [target for part in arguments.parts or USUAL for target in PARTS[part](run)]
    if targets:
        table("Targets", ["case", "target", "measured", ""], map(Target.row, targets))
    if arguments.chart and run.charted:
        arguments.chart.write_text(chart(run.charted))


main()
