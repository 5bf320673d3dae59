"""The native library under AddressSanitizer and UndefinedBehaviorSanitizer.

jobs/throwers.cpp throws from 200 places on many threads, with every throw counted, and rethrows
each exception on whichever thread comes next, while a reader calls fr_place. Then several threads
terminate at once. The sanitizers must be silent, every message must be read right, the places must
add up to the throws, and the process must die of SIGABRT with its exception in the journal.

A first run overruns a buffer inside the library on purpose, to show that the sanitizer is watching.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import wait_for
from benchmarks.stress.rig import JOBS, Rig, conclude
from fr_agent.hook import native
from fr_agent.wire.v1 import ingest_pb2 as pb

_FLAGS = ["-g", "-pthread", "-fsanitize=address,undefined", "-fno-omit-frame-pointer"]
_RUN_SECONDS = 300


def build(folder: Path) -> str:
    library, program = str(folder / "libfr_agent.so"), str(folder / "throwers")
    sources = sorted(map(str, Path(native.PATH).parent.rglob("*.c")))
    as_shipped = ["-O2", "-shared", "-fPIC", "-fexceptions", "-fvisibility=hidden"]
    cc, cxx = shlex.split(os.environ.get("CC", "cc")), shlex.split(os.environ.get("CXX", "c++"))
    for command in (
        [*cc, *_FLAGS, *as_shipped, *sources, "-ldl", "-o", library],
        [
            *cxx,
            *_FLAGS,
            "-std=c++17",
            "-rdynamic",
            str(JOBS / "throwers.cpp"),
            library,
            "-o",
            program,
        ],
    ):
        try:
            subprocess.run(command, check=True, timeout=_RUN_SECONDS)
        except (OSError, subprocess.SubprocessError) as error:
            raise SystemExit(f"FAILED: cannot build with the sanitizers: {error}") from error
    return program


def requests(journal: bytes) -> Iterator[pb.ReportRequest]:
    while journal:
        end = 4 + int.from_bytes(journal[:4], "big")
        yield pb.ReportRequest.FromString(journal[4:end])
        journal = journal[end:]


def stress(rig: Rig, threads: int, throws: int) -> list[str]:
    program = build(rig.path)
    rig.start([program, str(rig.temporary), "0", "0"], "overrun").wait(_RUN_SECONDS)
    if "heap-buffer-overflow" not in rig.read("overrun.err"):
        return [f"the sanitizer missed a deliberate overrun: {rig.read('overrun.err')[:2000]}"]
    process = rig.start([program, str(rig.path), str(threads), str(throws)], "throwers")
    wait_for(lambda: process.poll() is not None, _RUN_SECONDS)
    errors, figures = rig.read("throwers.err"), rig.read("throwers.out").split()
    problems = [errors[:6000]] if "Sanitizer" in errors or "runtime error:" in errors else []
    if process.returncode != -signal.SIGABRT or not figures:
        return [*problems, f"it ended with {process.returncode}, having printed {figures}"]
    thrown, rethrown, misread = map(int, figures)
    places = [pb.Throw.FromString(path.read_bytes()) for path in rig.path.glob("place-*")]
    counted = sum(place.count for place in places)
    journal = list(requests((rig.path / "journal").read_bytes()))
    last = [(r.terminate.type, r.terminate.what) for r in journal if r.HasField("terminate")]
    print(f"{threads} threads: {thrown} throws, {rethrown} rethrows, {misread} messages misread")
    print(f"{counted} throws counted in {len(places)} places; the journal ends with {last}")
    for wrong, problem in (
        (misread, "messages were misread"),
        (counted != thrown, "the places do not add up to the throws"),
        (last != [(b"VirtualBase", b"the last words")], "the journal lacks the fatal exception"),
        (all(r.signal.number != signal.SIGABRT for r in journal), "the journal lacks the signal"),
    ):
        problems += [problem] if wrong else []
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=32)
    parser.add_argument("--throws", type=int, default=2000, help="on each thread")
    options = parser.parse_args()
    if not (1 <= options.threads <= 1024 and 1 <= options.throws <= 1_000_000):
        parser.error("--threads must be from 1 to 1,024, and --throws from 1 to 1,000,000")
    with Rig() as rig:
        return conclude(stress(rig, options.threads, options.throws))


if __name__ == "__main__":
    sys.exit(main())
