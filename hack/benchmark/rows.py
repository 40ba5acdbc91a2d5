"""A measurement, its baseline and its target."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

MIB = 1 << 20


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    samples: list[float]
    baseline_name: str = ""
    baseline: list[float] = field(default_factory=list)
    at_most: float | None = None
    at_least: float | None = None
    """Both bound the ratio of the medians or, with no baseline, the median itself."""
    absolute: bool = False
    """They bound the median itself, and the baseline is only shown. It may then be zero."""
    note: str = ""

    def summary(self) -> dict:
        measured, baseline = _spread(self.samples), _spread(self.baseline)
        is_ratio = baseline and not self.absolute
        ratio = measured["median"] / baseline["median"] if is_ratio else None
        value, unit = (ratio, "x") if is_ratio else (measured["median"], f" {self.unit}")
        target = met = None
        if self.at_most is not None:
            target, met = f"<= {self.at_most:g}{unit}", value <= self.at_most
        elif self.at_least is not None:
            target, met = f">= {self.at_least:g}{unit}", value >= self.at_least
        return {
            "name": self.name,
            "unit": self.unit,
            "measured": measured,
            "baseline": baseline and {"name": self.baseline_name, **baseline},
            "ratio": ratio,
            "target": target,
            "met": met,
            "note": self.note,
        }


def _spread(samples: list[float]) -> dict | None:
    if not samples:
        return None
    p95 = sorted(samples)[math.ceil(0.95 * len(samples)) - 1]
    return {"median": statistics.median(samples), "p95": p95, "samples": len(samples)}


def milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def table(summaries: list[dict]) -> str:
    from tabulate import tabulate

    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def figure(spread: dict | None, unit: str) -> str:
        if not spread:
            return ""
        tail = f" ({number(spread['p95'])})" if spread["samples"] > 1 else ""
        return f"{number(spread['median'])}{tail} {unit}"

    lines = [
        [
            row["name"],
            figure(row["measured"], row["unit"]),
            row["baseline"]
            and f"{row['baseline']['name']}: {figure(row['baseline'], row['unit'])}",
            "" if row["ratio"] is None else f"{row['ratio']:.3g}x",
            row["target"] and f"{row['target']}: {'met' if row['met'] else 'MISSED'}",
            row["note"],
        ]
        for row in summaries
    ]
    titles = ["Measure", "Median (p95)", "Baseline", "Ratio", "Target", "Note"]
    return tabulate(lines, titles, "github")
