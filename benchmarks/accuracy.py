"""The diagnosis against the simulator: `python -m benchmarks.accuracy [RUNS]`.

Faults go through the same code as `analyze`. Healthy runs go through the daemon's store, dump after
dump, with the default stall threshold. These are simulated figures, not field accuracy.
"""

import gc
import sys
from collections import Counter
from collections.abc import Iterator

from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.dumps.dialects import Dump, checked
from fr_agent.model import Finding
from fr_agent.sources.dump_files.assemble import assemble
from fr_agent.sources.dump_files.rank_dump import reduce_dump
from fr_agent.store.registry import Registry
from fr_agent.wire.convert import Hello
from simulator import Case, LiveRun, ambiguous, faulty, healthy


def findings_of(case: Case) -> list[Finding]:
    dumps = [reduce_dump(rank, dump) for rank, dump in case.dumps.items()]
    snapshot = assemble(dumps, "simulated", max(case.dumps) + 1, 0.0)
    return diagnose(snapshot, 0.0, Thresholds()).report.findings


def judge(case: Case) -> str:
    """`exact`, `tie`, `unknown` (some or all culprits unnamed) or `innocent`."""
    critical = [finding for finding in findings_of(case) if finding.severity == "critical"]
    blamed = {rank for f in critical if not f.evidence.tie for rank in f.culprit_ranks}
    if blamed - case.culprits:
        return "innocent"
    if ties := [finding for finding in critical if finding.evidence.tie]:
        listed = {rank for finding in ties for rank in finding.culprit_ranks}
        return "innocent" if listed and case.culprits and not listed & case.culprits else "tie"
    return "exact" if blamed == case.culprits and blamed else "unknown"


def live_findings(run: LiveRun) -> Iterator[Finding]:
    jobs, thresholds = Registry(0.0), Thresholds()
    for now, readings in run:
        for rank, reading in readings.items():
            hello = Hello(f"t{rank}", "simulated", rank, run.world_size, host=reading.host)
            process = jobs.greet(hello, now)
            process.records.add_dump("nccl", checked(reading.dump, Dump), 0, False, True, list)
            process.heard_at, process.times_itself = now, True
            process.still_seconds = reading.read_at - reading.changed_at
        snapshot = jobs.attempts[0].snapshot(now, thresholds.stall_after)
        for rank, reading in readings.items():
            view = snapshot.ranks[rank]
            view.working = "it uses a core" if reading.working else ""
            view.exerting = bool(reading.working)
            # As `watch` measures it: off by up to a millisecond.
            view.clock_offset_ns = reading.clock_offset_ns // 10**6 * 10**6
            view.clock_error_ns = 10**6
        yield from diagnose(snapshot, now, thresholds).report.findings


def judge_straggler(run: LiveRun) -> str:
    named = {rank for finding in live_findings(run) for rank in finding.culprit_ranks}
    assert run.straggler
    return "innocent" if named - {run.straggler.rank} else "exact" if named else "unknown"


def main() -> int:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    gc.set_threshold(100_000)
    faults = Counter(judge(faulty(seed)) for seed in range(runs))
    print(f"{runs} decidable faults: {dict(faults)}", flush=True)
    doubts = Counter(judge(ambiguous(seed)) for seed in range(runs))
    print(f"{runs} faults that may not be: {dict(doubts)}", flush=True)
    alarms: Counter[str] = Counter()
    for seed in range(runs):
        alarms.update({f"{f.severity} {f.kind}" for f in live_findings(healthy(seed))})
    print(f"{runs} healthy runs, by what they raised: {dict(alarms)}", flush=True)
    slow = Counter(judge_straggler(healthy(seed, straggler=True)) for seed in range(runs // 20))
    print(f"{runs // 20} stragglers: {dict(slow)}")
    critical = any(alarm.startswith("critical") for alarm in alarms)
    return faults["exact"] < 0.99 * runs or (faults + doubts + slow)["innocent"] > 0 or critical


if __name__ == "__main__":
    sys.exit(main())
