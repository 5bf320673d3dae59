"""Small stalled jobs in each of PyTorch's dialects, from which the fuzzers' seeds are made."""

from collections.abc import Iterator
from typing import Any

Dump = dict[str, Any]
WORLD = 3

# Each rank's operations, as GROUP OPERATION, with a `?` on those that have not finished.
_STALLS = {
    "healthy": ["0 all_reduce"] * 3,
    "missing": ["0 all_reduce?", "", "0 all_reduce?"],
    "mismatch": ["0 all_gather?", "0 all_reduce?", "0 all_reduce?"],
    "stuck": ["0 all_reduce?"] * 3,
    "deadlock": ["0 barrier?", "1 broadcast?", "0 barrier?"],
    "pipeline": ["0 send 0->1,0 recv 0<-1?", "0 recv 1<-0", "0 recv 2<-1?,0 coalesced?"],
}


def _dump(backend: str, script: str) -> Dump:
    entries, status, counts = [], {}, {"0": [0, 0], "1": [0, 0]}
    for id, step in enumerate(filter(None, f"1 broadcast,0 all_reduce,{script}".split(","))):
        group, name, done = step[0], step[2:].rstrip("?"), not step.endswith("?")
        p2p = name.startswith(("send", "recv"))
        counts[group][p2p] += name != "coalesced"
        seq, p2p_seq = counts[group]
        sizes = [] if name == "coalesced" else [[4, 2]]
        created = 1_700_000_000 * 10**9 + id * 10**8
        entries.append(
            {
                "record_id": id,
                "pg_id": int(group),
                "process_group": [group, "default_pg" if group == "0" else "undefined"],
                "profiling_name": f"{backend}:{name}",
                "collective_seq_id": seq,
                "p2p_seq_id": p2p_seq,
                "op_id": seq + p2p_seq,
                "state": "completed" if done and backend != "gloo" else "scheduled",
                "retired": done,
                "time_created_ns": created,
                "time_discovered_completed_ns": created + 10**7 if done else None,
                "duration_ms": 1.5,
                "timeout_ms": 600_000,
                "input_sizes": sizes,
                "output_sizes": sizes,
                "input_dtypes": ["Float"] * len(sizes),
                "frames": [] if done else [{"name": "step", "filename": "train.py", "line": 7}],
            }
        )
        status[group] = {
            "last_enqueued_collective": seq + p2p_seq,
            "last_completed_collective": seq + p2p_seq - (not done),
        }
    config = {name: {"desc": "", "ranks": str(list(range(WORLD)))} for name in counts}
    return {
        "version": "2.10",
        "pg_config": {} if backend == "gloo" else config,
        "pg_status": status,
        "entries": entries,
    }


def jobs() -> Iterator[list[Dump]]:
    """Each job's dumps, by rank."""
    for backend in ("nccl", "nccl2", "gloo"):
        for scripts in _STALLS.values():
            yield [_dump(backend, script) for script in scripts]
