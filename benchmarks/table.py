"""Results, and how they are written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    what: str
    measured: str
    compared_with: str = ""
    target: str = ""
    met: bool | None = None  # None without a target


def spread(values: Sequence[float], unit: str, form: str = ".1f") -> str:
    middle = f"{median(values):{form}}{unit}"
    if len(values) == 1:
        return f"{middle} (one run)"
    return f"{middle} ({min(values):{form}} to {max(values):{form}})"


def excess(values: Sequence[float], baselines: Sequence[float]) -> list[float]:
    """Each value less the baseline of its own round."""
    return [value - baseline for value, baseline in zip(values, baselines, strict=True)]


def alternate(variants: Sequence[K], rounds: int, measure: Callable[[K], T]) -> dict[K, list[T]]:
    """Measure every variant in each round. The order turns round, so that drift favours none."""
    results: dict[K, list[T]] = {variant: [] for variant in variants}
    for number in range(rounds):
        for variant in variants[:: -1 if number % 2 else 1]:
            results[variant].append(measure(variant))
    return results


def render(rows: Sequence[Row]) -> str:
    verdicts = {True: "yes", False: "**no**", None: ""}
    lines = [("What", "Measured", "Compared with", "Target", "Met"), ("---",) * 5]
    lines += [(r.what, r.measured, r.compared_with, r.target, verdicts[r.met]) for r in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
