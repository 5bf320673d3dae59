"""The hook's CPU and memory with large rings, pauses and large groups.

One rank fills its ring, and then pauses for 0.7 s after every 50 collectives. It runs on Gloo, and
on nccl2 and legacy NCCL over the stand-in for CUDA, which needs `make newest-torch legacy-torch`.
CPU is that of the hook's threads in three windows, with the whole process's excess over a run
without the hook beside it. Memory is the excess of the peak. The last row times readings of the
counters alone, beside four groups that list 16,384 members each.
"""

import importlib
import sys
from statistics import median
from typing import Any

from benchmarks.rig import ROOT, BenchmarkError, scratch, serve, workload
from benchmarks.table import Row, spread
from fr_agent.hook.core.periods import TICK
from fr_agent.launch import HOOK_PATH

_PYTHONS = {"nccl2": ".venv-newest", "legacy NCCL": ".venv-legacy"}


def _measure(backend: str, ring: int, quick: bool) -> list[dict[str, Any]]:
    """Without the hook, and with it."""
    python, variables = sys.executable, {"TORCH_FR_BUFFER_SIZE": str(ring)}
    if backend in _PYTHONS:
        python = str(ROOT / _PYTHONS[backend] / "bin" / "python")
        # Imported by name, since test helpers have no types.
        variables |= importlib.import_module("tests.nccl.machines").simulated(python).env
        variables |= {"PYTHONPATH": str(HOOK_PATH), "STANDIN_LATENCY_US": "20"}
    options = {"bursts": 4, "windows": 1 if quick else 3, "nccl": backend in _PYTHONS}
    with scratch() as folder, serve() as daemon:
        variables["STANDIN_DIR"] = str(folder)
        runs = [workload("bursts", by, 1, python, variables, **options) for by in (None, daemon)]
        if lost := daemon.count("records_lost"):
            raise BenchmarkError(f"{lost:,} records were lost at a ring of {ring:,}")
    return runs


def _cpu(what: str, runs: list[dict[str, Any]], limit: float) -> Row:
    bare, hooked = (median(each["process_percent"] for each in run["costs"]) for run in runs)
    own = [each["hook_percent"] for each in runs[1]["costs"]]
    measured = f"{spread(own, '%', '.2f')}; the whole process {hooked - bare:+.2f}%"
    met = max(median(own), hooked - bare) <= limit
    return Row(what, measured, f"no hook: {bare:.2f}%", f"at most {limit}% of a core", met)


def _counters() -> Row:
    def percent(in_place: str) -> list[float]:
        result = workload("counters", None, variables={"FR_AGENT_READ_RING": in_place})
        if not result["complete"]:
            raise BenchmarkError("a group's counters were not read")
        return [seconds / TICK * 100 for seconds in result["seconds"]]

    ours, theirs = percent("1"), percent("0")
    return Row(
        "Five readings of the counters a second, with groups of 16,384",
        spread(ours, "%", ".3f"),
        f"through PyTorch's dump: {spread(theirs, '%', '.2f')}",
        "at most 0.3% of a core",
        median(ours) <= 0.3,
    )


def run(quick: bool) -> list[Row]:
    cases = [("Gloo", 2000), ("Gloo", 20_000), *((name, 100_000) for name in ("Gloo", *_PYTHONS))]
    rows = []
    for backend, ring in cases[:1] if quick else cases:
        runs, where = _measure(backend, ring, quick), f"{backend}, ring of {ring:,}"
        rows.append(_cpu(f"Hook's CPU with pauses, {where}", runs, 1 if ring <= 2000 else 2))
        bare, hooked = (each["megabytes"] for each in runs)
        rows.append(
            Row(
                f"Hook's peak memory, {where}",
                f"{hooked - bare:+.0f} MB",
                f"no hook: {bare:.0f} MB",
                "at most 60 MB",
                hooked - bare <= 60,
            )
        )
    return [*rows, _counters()]
