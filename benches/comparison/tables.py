"""Prints results as Markdown tables, and draws the chart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .laps import Runner, cpu, latency, redis_cpu


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> list[str]:
        if self.at_least is not None:
            bound, met = f"≥ {self.at_least:.3g}", self.measured >= self.at_least
        else:
            bound, met = f"≤ {self.at_most:.3g}", self.measured <= (self.at_most or 0)
        return [self.name, bound, f"{self.measured:.3g}", "met" if met else "**missed**"]


def table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n### {title}\n")
    for row in [heads, ["---"] * len(heads), *rows]:
        print("| " + " | ".join(row) + " |", flush=True)


def results(title: str, runners: Sequence[Runner]) -> None:
    """Speed is the first runner's CPU per request over each one's own."""
    heads = ["contender", "speed", "CPU µs", "Redis CPU µs", "requests/s", "median µs", "p99 µs"]
    rows = (
        [
            runner.contender.name,
            f"{runners[0].over(runner, cpu):.2f}",
            f"{runner.median(cpu):.1f}",
            f"{runner.median(redis_cpu):.2f}" if runner.contender.redis else "",
            f"{runner.median(lambda lap: lap.totals.requests / lap.totals.seconds):,.0f}",
            f"{runner.median(latency):,.0f}",
            f"{runner.median(lambda lap: lap.totals.p99_us):,.0f}",
        ]
        for runner in runners
    )
    table(title, heads, rows)


def chart(groups: Mapping[str, Sequence[Runner]]) -> str:
    """An SVG with a bar for each runner: its CPU per request, and Redis's after it."""
    label_width, bar_width, row_height = 170, 440, 24
    scale = bar_width / max(
        runner.median(cpu) + runner.median(redis_cpu) for group in groups.values() for runner in group
    )
    shapes, y = [], 0
    for title, runners in groups.items():
        y += row_height + 8
        shapes.append(f'<text x="12" y="{y - 6}" font-weight="600">{title}</text>')
        for runner in runners:
            name, own, in_redis = runner.contender.name, runner.median(cpu), runner.median(redis_cpu)
            colour = "#0b6bcb" if runner.contender.admin_port else "#7d8590"
            figure = f"{own:.1f}" + (f" + {in_redis:.1f} in Redis" if runner.contender.redis else "")
            bar = f'y="{y + 3}" height="{row_height - 6}" fill="{colour}"'
            shapes += [
                f'<text x="{label_width - 8}" y="{y + 17}" text-anchor="end">{name}</text>',
                f'<rect x="{label_width}" width="{own * scale:.1f}" {bar}/>',
                f'<rect x="{label_width + own * scale:.1f}" width="{in_redis * scale:.1f}" {bar} opacity="0.4"/>',
                f'<text x="{label_width + (own + in_redis) * scale + 6:.1f}" y="{y + 17}">{figure}</text>',
            ]
            y += row_height
    size = f'width="{label_width + bar_width + 150}" height="{y + 12}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} rx="6" fill="#fff"/>', *shapes, "</svg>\n"])
