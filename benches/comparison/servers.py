"""Starts the servers under test on loopback, pinned to their cores, and reads what they use."""

from __future__ import annotations

import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

PROXY_CORE, SHARED_CORE = (str(core) for core in (2 * sorted(os.sched_getaffinity(0)))[:2])
PEERS = Path(__file__).parent / "peers"
INCR = "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('EXPIRE', KEYS[1], 60) end return n"
LUA_MODULES = "".join(
    f"load_module /usr/lib/nginx/modules/{name}.so;" for name in ("ndk_http_module", "ngx_http_lua_module")
)

GIVEN_PORTS: set[int] = set()

Rule = Mapping[str, object]


@dataclass
class Server:
    pid: int
    port: int
    scheme: str = "redis"
    seen: dict[str, int] = field(default_factory=dict)

    def cpu_since_last_look(self) -> float:
        """In microseconds, over all threads."""
        now = {}
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            try:
                now[thread.name] = int((thread / "schedstat").read_text().split()[0])
            except OSError:  # The thread has just ended.
                continue
        spent = sum(total - self.seen.get(name, 0) for name, total in now.items())
        self.seen = now
        return spent / 1000

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) * 1024

    def stop(self) -> None:
        os.kill(self.pid, signal.SIGTERM)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def redis(self, *command: str) -> str:
        return subprocess.check_output(["redis-cli", "-p", str(self.port), *command], text=True).strip()


@dataclass
class Contender:
    name: str
    proxy: Server
    redis: Server | None = None
    admin_port: int | None = None
    start_seconds: float = 0

    def metric(self, name: str) -> float:
        """The sum of a metric's series, or 0 for a peer."""
        lines = get(self.admin_port, "/metrics")[1].splitlines() if self.admin_port else []
        return sum(float(line.split()[-1]) for line in lines if line.startswith((name + " ", name + "{")))


def get(port: int, path: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path, headers={"X-User-Id": "user-0"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def free_port() -> int:
    """The system may offer a port again that its server has not bound yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = int(listener.getsockname()[1])
        if port not in GIVEN_PORTS:
            GIVEN_PORTS.add(port)
            return port


def filled(template: str, **values: object) -> str:
    text = (PEERS / template).read_text()
    for name, value in values.items():
        text = text.replace(f"@{name}@", str(value))
    return text


class Stage(ExitStack):
    """An upstream, and whatever is started in front of it. All of it stops when the block ends."""

    def __init__(self, binary: Path) -> None:
        super().__init__()
        self.binary = binary
        port = free_port()
        self.upstream = self.nginx_with(SHARED_CORE, port, filled("upstream.conf", port=port))

    def nginx(self, per_minute: int, template: str = "limit_req.conf") -> Contender:
        port = free_port()
        http = filled(template, port=port, upstream=self.upstream.port, limit=per_minute)
        return Contender("nginx", self.nginx_with(PROXY_CORE, port, http))

    def nginx_lua(self, per_minute: int) -> Contender:
        port, redis = free_port(), self.redis()
        script = redis.redis("SCRIPT", "LOAD", INCR)
        http = filled(
            "lua_redis.conf", port=port, upstream=self.upstream.port, limit=per_minute, redis=redis.port, script=script
        )
        return Contender("nginx, Lua and Redis", self.nginx_with(PROXY_CORE, port, http, LUA_MODULES), redis)

    def haproxy(self, per_minute: int) -> Contender:
        port = free_port()
        files = {"haproxy.cfg": filled("haproxy.cfg", port=port, upstream=self.upstream.port, limit=per_minute)}
        return Contender("HAProxy", self._start(PROXY_CORE, port, ["haproxy", "-q", "-db", "-f", "haproxy.cfg"], files))

    def redis(self, *options: str) -> Server:
        port = free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *options]
        return self._start(SHARED_CORE, port, command, {})

    def cluster(self) -> Server:
        """One server with all slots."""
        server = self.redis("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
        server.redis("CLUSTER", "ADDSLOTSRANGE", "0", "16383")
        server.scheme = "redis+cluster"
        for _ in range(100):
            if "cluster_state:ok" in server.redis("CLUSTER", "INFO"):
                return server
            time.sleep(0.1)
        raise SystemExit("the Cluster did not come up")

    def penstock(
        self,
        name: str,
        rules: Sequence[Rule],
        redis: Server | None = None,
        workers: int = 1,
        config: Mapping[str, object] | None = None,
        binary: Path | None = None,
    ) -> Contender:
        port, admin_port = free_port(), free_port()
        command = [str(binary or self.binary), "serve", "--rules", "rules.yaml", "--workers", str(workers)]
        command += ["--listen", f"127.0.0.1:{port}", "--admin", f"127.0.0.1:{admin_port}"]
        command += ["--upstream", f"http://127.0.0.1:{self.upstream.port}"]
        command += ["--redis", f"{redis.scheme}://127.0.0.1:{redis.port}"] if redis else []
        files = {"rules.yaml": "rules:\n" + "".join(f"  - {json.dumps(rule)}\n" for rule in rules)}
        settings = json.loads(json.dumps(config or {}))
        # With a user, every request is also ranked by it, as in a real deployment.
        if "jwt" not in settings.setdefault("identity", {}):
            settings["identity"]["user"] = "header.x-user-id"
        command += ["--config", "penstock.yaml"]
        files["penstock.yaml"] = json.dumps(settings)
        started = time.monotonic()
        proxy = self._start(PROXY_CORE, admin_port, command, files)
        get(admin_port, "/readyz")
        proxy.port = port
        return Contender(name, proxy, redis, admin_port, time.monotonic() - started)

    def nginx_with(self, core: str, port: int, http: str, modules: str = "") -> Server:
        files = {"nginx.conf": filled("nginx.conf", modules=modules, http=http)}
        return self._start(core, port, ["nginx", "-e", "stderr", "-p", ".", "-c", "nginx.conf"], files)

    def _start(self, core: str, port: int, command: list[str], files: Mapping[str, str]) -> Server:
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for name, text in files.items():
            (folder / name).write_text(text)
        log = self.enter_context((folder / "log").open("w"))
        process = self.enter_context(
            subprocess.Popen(["taskset", "-c", core, *command], cwd=folder, stdout=log, stderr=log)
        )
        self.callback(process.kill)
        deadline = time.monotonic() + 30
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return Server(process.pid, port)
            time.sleep(0.01)
        raise SystemExit(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
