"""Runs a fuzz target under atheris, and reports each distinct failure with a small input.

A target is a module with `seeds()`, which gives trees, and `check(tree)`, which raises on a bug.
One instrumented worker fuzzes it for a fixed time and keeps going after a failure; failures are
distinct by their type and innermost product line. This process then replays and shrinks each. Both
run under a cap on memory, and an input that takes too much CPU time is a failure too.
"""

import argparse
import importlib
import marshal
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from random import Random

from benchmarks.stress import trees
from benchmarks.stress.trees import Tree

MEMORY_BYTES = 2 << 30
SLOW_SECONDS = 5.0  # of CPU time, without instrumentation
_SUSPECT_SECONDS = 0.5  # after which the worker sets an input aside for the replay to judge
_SHRINK_SECONDS = 10
_MAX_INPUT_BYTES = 200_000
_MAX_FAILURES = 100

Check = Callable[[Tree], None]


class TooSlow(BaseException):
    """Not an Exception, so that the product cannot contain it."""


def _pack(tree: Tree) -> bytes:
    return marshal.dumps(tree, 2)  # the last version that copies what is shared


def _interrupt(*_: object) -> None:
    raise TooSlow


def _set_limits() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, _interrupt)


def _failure(check: Check, tree: Tree, seconds: float) -> tuple[str, str]:
    """Where it failed and why, or two empty strings."""
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            check(tree)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except TooSlow:
        return "too slow", f"over {seconds:g} s of CPU time"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = ([frame for frame in frames if "/fr_agent/" in frame.filename] or frames)[-1]
        place = f"{os.path.relpath(last.filename)}:{last.lineno}"
        return f"{type(error).__name__} at {place}", f"{str(error)[:200]}\n    {last.line}"
    return "", ""


def _work(module: str, folder: Path, flags: list[str]) -> None:
    import atheris

    with atheris.instrument_imports(include=["fr_agent"], exclude=["fr_agent.wire.v1"]):
        check = importlib.import_module(module).check
    seen: set[str] = set()

    def mutate(data: bytes, limit: int, seed: int) -> bytes:
        tree, rng = marshal.loads(data) if data[:1] == b"[" else [], Random(seed)
        for _ in range(rng.choice([1, 1, 2, 4, 8])):
            trees.mutate(tree, rng, lambda raw: atheris.Mutate(raw or b"0", len(raw) + 16))
        return packed if len(packed := _pack(tree)) <= limit else data

    def test(data: bytes) -> None:
        place, _ = _failure(check, marshal.loads(data), _SUSPECT_SECONDS) if data else ("", "")
        if place and place not in seen and len(seen) < _MAX_FAILURES:
            seen.add(place)
            (folder / f"failure-{zlib.crc32(place.encode()):08x}").write_bytes(data)

    _set_limits()
    atheris.Setup([module, str(folder / "corpus"), *flags], test, custom_mutator=mutate)
    atheris.Fuzz()


def _replay(check: Check, tree: Tree) -> str:
    place, _ = _failure(check, tree, SLOW_SECONDS)
    if not place:
        return ""
    deadline = time.monotonic() + _SHRINK_SECONDS

    def still_fails(smaller: Tree) -> bool:
        return time.monotonic() < deadline and _failure(check, smaller, SLOW_SECONDS)[0] == place

    trees.shrink(tree, still_fails)
    return f"{place}: {_failure(check, tree, SLOW_SECONDS)[1]}\n    input: {tree!a:.4000}"


def fuzz(module: str, description: str | None, seeds: list[Tree], check: Check) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not (1 <= options.seconds <= 86_400 and options.seed >= 1):
        parser.error("--seconds must be from 1 to 86,400, and --seed at least 1")
    _set_limits()
    with tempfile.TemporaryDirectory(prefix="fr-fuzz-") as name:
        folder = Path(name)
        (folder / "corpus").mkdir()
        for number, tree in enumerate(seeds):
            (folder / "corpus" / str(number)).write_bytes(_pack(tree))
        flags = [
            f"-max_total_time={options.seconds}",
            f"-seed={options.seed}",
            f"-max_len={_MAX_INPUT_BYTES}",
            f"-artifact_prefix={folder}/",
            "-timeout=60",
        ]
        worker = subprocess.run(
            [sys.executable, "-m", __name__, module, name, *flags],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=options.seconds + 300,
        )
        start = re.search(r"INITED cov: (\d+)", worker.stderr)
        done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", worker.stderr)
        inputs = [marshal.loads(path.read_bytes()) for path in sorted(folder.glob("failure-*"))]
    failures = [text for tree in inputs if (text := _replay(check, tree))]
    if worker.returncode == 0 and start and done:
        print(f"{done[1]} inputs; coverage {start[1]} from {len(seeds)} seeds, {done[2]} in all")
    else:
        failures.append(f"the worker ended with {worker.returncode}: {worker.stderr[-3000:]}")
    print("\n".join(f"FAILED: {failure}" for failure in failures) or "passed")
    return 1 if failures else 0


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
