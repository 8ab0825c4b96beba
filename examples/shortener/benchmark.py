#!/usr/bin/env python3
"""Sends creations and redirects at a fixed rate through the stack's two gateways, all as local processes.

Then compares the live list of the most visited links with the exact one. Exits with 1 if a request failed,
or if the rate was not kept up.
"""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import random
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASE = HERE.parents[1] / "target" / "release"
CREATIONS_PER_SECOND = 580
REDIRECTS_PER_CREATION = 10
SEEDED_LINKS = 10_000
CLIENTS = 20_000
CONNECTIONS = 128
TOP = 200


@dataclass
class Request:
    due: float
    message: bytes
    status: int


@dataclass
class Outcome:
    latencies: list[float] = field(default_factory=list)
    errors: collections.Counter[int] = field(default_factory=collections.Counter)
    codes: list[str] = field(default_factory=list)
    seconds: float = 0


class Stack(contextlib.ExitStack):
    """The services of docker-compose.yml that requests pass through."""

    def start(self, name: str, command: list[str], ready: str) -> re.Match[str]:
        log = self.folder / f"{name}.out"
        with log.open("w") as output:
            process = self.enter_context(subprocess.Popen(command, stdout=output, stderr=output, cwd=self.folder))
        self.callback(process.kill)
        deadline = time.monotonic() + 30
        while not (found := re.search(ready, log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        return found

    def redis(self, name: str, *flags: str) -> str:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.start(name, ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags], "Ready")
        return f"127.0.0.1:{port}"

    def up(self, penstock: str, shortener: str) -> None:
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        shutil.copytree(HERE / "gateway", self.folder, dirs_exist_ok=True)
        config = (self.folder / "penstock.yaml").read_text().replace("counters:6379", self.redis("counters"))
        links = self.redis("links", "--appendonly", "yes")
        for number in (1, 2):
            command = [shortener, "--listen=127.0.0.1:0", f"--redis=redis://{links}", f"--machine={number}"]
            address = self.start(f"shortener-{number}", command, r"listening on (\S+)\n")[1]
            config = config.replace(f"shortener-{number}:3000", address)
        # The load comes from one address, and names its many clients in X-Forwarded-For.
        (self.folder / "penstock.yaml").write_text(config + "identity: {trusted_proxies: [127.0.0.1]}\n")
        self.logs = [str(self.folder / f"access-{number}.log") for number in (1, 2)]
        serve = [penstock, "serve", "--config=penstock.yaml", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]
        listening = r"proxy=\S+:(\d+) admin=(\S+)\n"
        gateways = [self.start(Path(log).stem, [*serve, f"--access-log={log}"], listening) for log in self.logs]
        self.ports = [int(gateway[1]) for gateway in gateways]
        self.admins = [gateway[2] for gateway in gateways]

    def admin(self, gateway: int, target: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.admins[gateway]}{target}", timeout=30) as response:
            return str(response.read().decode())


def head(line: str, client: int) -> str:
    return f"{line} HTTP/1.1\r\nhost: localhost\r\nx-forwarded-for: 10.0.{client // 256}.{client % 256}\r\n"


def creation(due: float, page: int) -> Request:
    body = json.dumps({"url": f"https://example.com/articles/{page}"})
    message = f"{head('POST /api/links', page % CLIENTS)}content-length: {len(body)}\r\n\r\n{body}"
    return Request(due, message.encode(), 200)


def mix(seconds: int, codes: list[str]) -> Iterator[Request]:
    """New links, and visits to old ones whose popularity follows Zipf's law."""
    chance = random.Random(1)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(codes) + 1)))
    gap = 1 / CREATIONS_PER_SECOND / (1 + REDIRECTS_PER_CREATION)
    for number in range(seconds * CREATIONS_PER_SECOND):
        due = number / CREATIONS_PER_SECOND
        yield creation(due, len(codes) + number)
        for visit, code in enumerate(chance.choices(codes, cum_weights=weights, k=REDIRECTS_PER_CREATION), 1):
            yield Request(due + visit * gap, f"{head(f'GET /{code}', chance.randrange(CLIENTS))}\r\n".encode(), 302)


async def send(ports: list[int], requests: list[Request]) -> Outcome:
    """Latency runs from when a request was due, so a stall counts against every request that it holds up."""
    outcome, pending, start = Outcome(), iter(requests), time.monotonic()

    async def connection(port: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in pending:
            if (early := start + request.due - time.monotonic()) > 0:
                await asyncio.sleep(early)
            writer.write(request.message)
            response = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", response)
            body = await reader.readexactly(int(length[1]) if length else 0)
            outcome.latencies.append(time.monotonic() - start - request.due)
            if (status := int(response[9:12])) != request.status:
                outcome.errors[status] += 1
            elif body:
                outcome.codes.append(json.loads(body)["code"])
        writer.close()

    await asyncio.gather(*(connection(ports[number % len(ports)]) for number in range(CONNECTIONS)))
    outcome.seconds = time.monotonic() - start
    return outcome


def most_visited(report: str) -> dict[str, int]:
    entries = [entry for entry in json.loads(report)["top"] if entry["key"] != "/api/links"]
    return {entry["key"]: entry["count"] for entry in entries}


def compare_top(stack: Stack, penstock: str) -> None:
    # Gateways merge their counts every few seconds.
    time.sleep(6)
    live = most_visited(stack.admin(0, f"/api/top?by=path&window=5m&k={TOP + 1}"))
    report = [penstock, "report", *stack.logs, "--by=path", f"--top={SEEDED_LINKS + 1}", "--json"]
    exact = most_visited(subprocess.check_output(report, text=True))
    cutoff = list(exact.values())[TOP - 1]
    right = sum(exact.get(link, 0) >= cutoff for link in live)
    errors = sorted(abs(count - exact[link]) / exact[link] for link, count in live.items())
    print(f"live top {TOP}: {right} of {len(live)} belong in the exact one, whose last has {cutoff} visits")
    print(f"error of live counts: median {errors[len(errors) // 2]:.1%}, worst {errors[-1]:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--penstock", type=Path, default=RELEASE / "penstock")
    parser.add_argument("--shortener", type=Path, default=RELEASE / "shortener")
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    for binary in (options.penstock, options.shortener):
        if not binary.is_file():
            sys.exit(f"{binary} is missing; run: cargo build --release --workspace")
    penstock = str(options.penstock.resolve())

    with Stack() as stack:
        stack.up(penstock, str(options.shortener.resolve()))
        seeded = asyncio.run(send(stack.ports, [creation(0, page) for page in range(SEEDED_LINKS)]))
        if seeded.errors:
            sys.exit(f"seeding failed, by status: {dict(seeded.errors)}")
        outcome = asyncio.run(send(stack.ports, list(mix(options.seconds, seeded.codes))))

        latencies, made = sorted(outcome.latencies), len(outcome.codes)
        followed = len(latencies) - made - outcome.errors.total()
        repeated = SEEDED_LINKS + made - len({*seeded.codes, *outcome.codes})
        metrics = stack.admin(0, "/metrics") + stack.admin(1, "/metrics")
        fallbacks = sum(map(int, re.findall(r"(?m)^penstock_store_fallbacks_total (\d+)", metrics)))
        median, p99 = (1000 * latencies[int(len(latencies) * share)] for share in (0.5, 0.99))
        print(f"{made} creations and {followed} redirects in {outcome.seconds:.2f} s")
        print(f"errors by status: {dict(outcome.errors)}; repeated codes: {repeated}; Redis fallbacks: {fallbacks}")
        print(f"latency: median {median:.1f} ms, 99th percentile {p99:.1f} ms")
        compare_top(stack, penstock)
    if outcome.errors or repeated or fallbacks or outcome.seconds > 1.01 * options.seconds:
        sys.exit(1)


if __name__ == "__main__":
    main()
