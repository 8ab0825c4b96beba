"""What a team would deploy: TLS, browsers behind a balancer, tokens, three rules with a quota, and the access log."""

from __future__ import annotations

import base64
import hmac
import ipaddress
import json
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .laps import Load, Runner, Totals, cpu, race, wrk
from .servers import PROXY_CORE, SHARED_CORE, Contender, Stage, filled, free_port
from .speed import NEVER_REACHED, Run, rule
from .tables import Target, results

USERS = 5_000
ANSWER = "x" * 1_400
TOKEN_BYTES = 400
BROWSER = {
    "Host": "api.test",
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36",
    "Accept": "application/json, text/plain, */*",
    "Accept-Language": "en-GB,en;q=0.9,de;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "Origin": "https://app.test",
    "Referer": "https://app.test/orders",
    "Sec-Fetch-Mode": "cors",
    "Sec-Fetch-Site": "same-site",
    "Cookie": "theme=dark; consent=necessary",
}


def token(user: int, secret: str) -> str:
    def encoded(data: bytes) -> bytes:
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def signed(padding: int) -> bytes:
        claims = {"sub": f"user-{user}", "plan": "free" if user % 4 else "pro", "exp": 4_000_000_000}
        parts = [{"alg": "HS256", "typ": "JWT"}, claims | {"sid": "s" * padding}]
        text = b".".join(encoded(json.dumps(part).encode()) for part in parts)
        return text + b"." + encoded(hmac.digest(secret.encode(), text, "sha256"))

    return signed((TOKEN_BYTES - len(signed(0))) * 3 // 4).decode()


def request(user: int, secret: str) -> str:
    """nginx checks no token, and counts by the short header that names the user."""
    own = {
        "Authorization": f"Bearer {token(user, secret)}",
        "X-Forwarded-For": ipaddress.ip_address(0x0A000000 + 97 * user),
        "X-User-Id": f"user-{user}",
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in (BROWSER | own).items())
    return f"GET /api/orders?page={user % 7}&sort=created&status=open HTTP/1.1\r\n{lines}\r\n"


class ProductionStage(Stage):
    def __init__(self, binary: Path) -> None:
        super().__init__(binary)
        port = free_port()
        self.upstream = self.nginx_with(SHARED_CORE, port, filled("production_upstream.conf", port=port, answer=ANSWER))
        self.folder, self.secret = Path(self.enter_context(tempfile.TemporaryDirectory())), secrets.token_hex(32)
        (self.folder / "requests").write_bytes("".join(request(user, self.secret) for user in range(USERS)).encode())
        certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api.test"
        command = [*certify.split(), "-keyout", "key.pem", "-out", "cert.pem"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)

    def peer(self) -> Contender:
        """It has the same TLS and log, and a zone for each rule."""
        port = free_port()
        http = filled(
            "production.conf", port=port, upstream=self.upstream.port, limit=NEVER_REACHED, folder=self.folder
        )
        return Contender("nginx", self.nginx_with(PROXY_CORE, port, http))

    def gateway(self, name: str = "Penstock, Redis", binary: Path | None = None) -> Contender:
        tier = {"when": {"claim.plan": "pro"}, "limit": f"{2 * NEVER_REACHED}/minute"}
        rules = [
            rule("per-ip", key="ip"),
            rule(key="user", if_missing="deny", algorithm="sliding_window_counter", overrides=[tier]),
            rule("monthly", key="user", if_missing="deny", limit=f"{NEVER_REACHED}/month"),
        ]
        config = {
            "tls": {"cert": str(self.folder / "cert.pem"), "key": str(self.folder / "key.pem")},
            "identity": {"jwt": {"secret": self.secret}, "trusted_proxies": ["127.0.0.1"]},
            "log": {"access": "access.log"},
        }
        return self.penstock(name, rules, self.redis(), config=config, binary=binary)


class BrowserRunner(Runner):
    def __init__(self, contender: Contender, stage: ProductionStage) -> None:
        super().__init__(contender, Load(users=USERS))
        self.requests = stage.folder / "requests"

    def send(self) -> Totals:
        script, url = Path(__file__).with_suffix(".lua"), f"https://127.0.0.1:{self.contender.proxy.port}"
        return wrk(script, url, self.load, self.requests, self.sent)


def production(run: Run) -> Iterator[Target]:
    with ProductionStage(run.binary) as stage:
        released = [stage.gateway("the release, Redis", run.released)] if run.released else []
        nginx, ours, *_ = runners = [BrowserRunner(it, stage) for it in (stage.peer(), stage.gateway(), *released)]
        race(runners, run.rounds)
    results("Production: TLS, browsers, tokens, three rules with a quota, 1.4 KB, the access log", runners)
    yield Target("production, Redis: speed over nginx", nginx.over(ours, cpu), at_least=1.2)
