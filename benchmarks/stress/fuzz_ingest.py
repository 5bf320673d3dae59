"""Fuzzes ingestion in one process: messages, store, snapshot, diagnosis, and every output.

An input is a list of steps. A step is `[stream, request]`, where the request is a ReportRequest's
bytes or its fields as a dict, or "gone" for the process's death. Taking a message may fail with
ProtocolError or DumpError. Nothing else may: whatever was taken must be diagnosed, both while the
ranks are fresh and once they are silent, and then scraped, printed, saved and read back.
fuzzing.py describes the search.
"""

import pickle
import sys
import time
from contextlib import suppress
from typing import Any

import msgspec

from benchmarks.stress import samples
from benchmarks.stress.fuzzing import fuzz
from benchmarks.stress.trees import Tree
from fr_agent.context import Context
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.diagnose.tracker import Tracker
from fr_agent.errors import DumpError, ProtocolError
from fr_agent.export import terminal
from fr_agent.export.html import render_incident
from fr_agent.export.metrics import Metrics
from fr_agent.health import Health
from fr_agent.model import Incident, JobState
from fr_agent.server.intake import Intake
from fr_agent.store.process import Process
from fr_agent.store.registry import Attempt, Registry
from fr_agent.wire.requests import read
from fr_agent.wire.v1 import ingest_pb2 as pb

Fields = dict[str, Any]

_THEN_NS = 1_700_000_000 * 10**9
_STALL_SECONDS = 10.0
_FRAMES = [{"function": "step", "file": "train.py", "line": 7, "source": "f()"}]
_THROW = {"type": b"E", "what": b"no", "frames": [b"f (a.so+0x1)"], "unix_ns": _THEN_NS, "count": 2}
_ERROR = {"id": "1", "type": "E", "message": "bad", "source": 1, "unix_ns": _THEN_NS, "where": "w"}
_ACTIVITY = {
    "threads": [{"name": "main", "frames": _FRAMES, "main": True}],
    "cpu_seconds": 1.0,
    "io_bytes": 1,
    "workers": [{"pid": 9, "traceback": 'Thread 0x1:\n  File "a\\xe9.py", line 1 in f'}],
    "in_flight": [_ERROR | {"source": 6}],
    "gpu": {"uuid": "GPU-1", "local_rank": 0},
}
_ENDINGS: list[list[Fields | str]] = [
    [],
    [{"activity": _ACTIVITY}, {"activity": _ACTIVITY | {"cpu_seconds": 9.0}}, {"thrown": _THROW}],
    [{"error": _ERROR | {"frames": _FRAMES, "causes": [_ERROR], "native": _THROW}}, "gone"],
    [
        {"terminate": _THROW},
        {"signal": {"number": 6, "unix_ns": _THEN_NS, "from_parent": False, "flushed": True}},
        "gone",
    ],
    [{"launcher_note": {"stopping": False, "return_code": -9, "unix_ns": _THEN_NS}}, "gone"],
    [{"goodbye": {"exit_code": 3}}, "gone"],
]


def _as_records(dump: samples.Dump) -> Fields:
    records = []
    for entry in dump["entries"]:
        op, _, peers = entry["profiling_name"].partition(":")[2].partition(" ")
        call = {"op": op, "sizes": [{"dims": [4, 2]}], "dtype": "float32"}
        records.append(
            {
                "id": entry["record_id"],
                "epoch": 0,
                "group": entry["process_group"][0],
                "seq": entry["collective_seq_id"],
                "state": pb.STATE_COMPLETED if entry["retired"] else pb.STATE_STARTED,
                "created_unix_ns": entry["time_created_ns"],
                "started_unix_ns": entry["time_created_ns"],
                "completed_unix_ns": entry["time_discovered_completed_ns"] or 0,
                "call": call | ({"peer": int(peers[-1])} if peers else {}),
                "timeout_ms": 600_000,
            }
        )
    return {"records": {"recorder": "own", "records": records, "epoch": 0, "blocking": False}}


def _stream(rank: int, dump: samples.Dump, raw: bool) -> list[Fields]:
    hello = {"token": f"t{rank}", "job": "job", "rank": rank, "world_size": samples.WORLD}
    hello |= {"attempt": "0", "host": "node", "provisional": False, "parent_token": "t9"}
    hello |= {"launcher": "p-1", "launch_index": rank, "local_world_size": samples.WORLD}
    group: Fields = {"recorder": "" if raw else "own", "generation": 0, "created_unix_ns": 1}
    group |= {"ranks": list(range(samples.WORLD)), "description": ""}
    taken = 1 + sum(1 + entry["retired"] for entry in dump["entries"])
    whole = {"recorder": "fr", "data": dump, "sampled": False, "resettable": True}
    counter = {"recorder": "fr", "local_id": 0, "enqueued": 2, "completed": 1}
    pulse = {"still_seconds": 30.0, "records_behind": False, "recorder_off": False}
    return [
        {"hello": hello | {"started_unix_ns": _THEN_NS}},
        *({"group": group | {"name": str(id), "local_id": id}} for id in (0, 1)),
        {"raw_dump": whole | {"taken_monotonic_ns": taken}} if raw else _as_records(dump),
        {"pulse": pulse | {"counters": [counter], "errors_hidden": 0}},
    ]


def seeds() -> list[Tree]:
    made: list[Tree] = []
    for number, dumps in enumerate(samples.jobs()):
        for raw in (True, False):
            steps = [[r, m] for r, dump in enumerate(dumps) for m in _stream(r, dump, raw)]
            ending = _ENDINGS[(number + number // 6 + 3 * raw) % len(_ENDINGS)]
            made.append([*steps, *([1, message] for message in ending)])
    wrapper = {"token": "t9", "job": "job", "world_size": samples.WORLD, "provisional": True}
    stray = {"token": "t8", "provisional": True, "launcher": "p-1", "launch_index": 2}
    early = [[9, {"hello": wrapper}], [8, {"hello": stray}], [8, {"error": _ERROR}], [8, "gone"]]
    # A rank that reports again, having moved on, reset its recorder or changed its backend.
    again = [made[a][:5] + made[b][3:5] for a, b in ((2, 0), (3, 1), (10, 14), (11, 1), (26, 24))]
    as_bytes = [[stream, _serialise(message)] for stream, message in made[1]]
    return [*made, early, early + made[1][:5], *again, as_bytes]


def _serialise(request: Any) -> bytes:
    if isinstance(request, bytes):
        return request
    if isinstance(data := dict(request).get("raw_dump"), dict) and "data" in data:
        pickled = data["data"] if isinstance(data["data"], bytes) else pickle.dumps(data["data"], 2)
        request = request | {"raw_dump": data | {"data": pickled}}
    return pb.ReportRequest(**request).SerializeToString()


def _take(tree: Tree, intake: Intake) -> None:
    streams: dict[int, Process] = {}
    for step in tree:
        try:
            stream, request = int(step[0]), step[1]
            data = None if request == "gone" else _serialise(request)
        except (TypeError, ValueError, LookupError, OverflowError, AttributeError):
            continue  # no client could send this
        process = streams.get(stream)
        if data is not None:
            with suppress(ProtocolError, DumpError):
                streams[stream] = intake.take(process, read(data, time.time()), live=True)
        elif process:
            process.ending.at = process.ending.caught_at or time.time()


def _state(run: Attempt, tracker: Tracker, now: float) -> JobState:
    snapshot = run.snapshot(now, _STALL_SECONDS)
    diagnosis = diagnose(snapshot, now, Thresholds(_STALL_SECONDS))
    tracker.update(snapshot, diagnosis, now)
    for report in diagnosis.report, tracker.report():
        (terminal.whole(report) + terminal.ranks(snapshot, report)).encode()
    return JobState(snapshot, diagnosis.report, diagnosis.wait_caused)


def _save(run: Attempt, state: JobState) -> None:
    incident = Incident(
        format=1,
        id="id",
        saved_at=state.snapshot.taken_at,
        stall_after=_STALL_SECONDS,
        report=state.report,
        snapshot=state.snapshot,
        records=run.records(),
    )
    render_incident(msgspec.json.decode(msgspec.json.encode(incident), type=Incident)).encode()


def check(tree: Tree) -> None:
    health, jobs = Health(), Registry(0.0)
    metrics = Metrics(Context(health=health))
    _take(tree, Intake(jobs, health, 100_000, metrics.records))
    now = time.time() + 2
    jobs.place_unassigned(now)
    states = []
    for run in jobs.attempts:
        tracker = Tracker()
        states.append(_state(run, tracker, now))
        _save(run, states[-1])
        _state(run, tracker, now + 1000)
        run.diagnosed = run.saved = run.ended_at is not None
    metrics.publish(states)
    metrics.render()
    jobs.expire(now + 1000, 300)


if __name__ == "__main__":
    sys.exit(fuzz("benchmarks.stress.fuzz_ingest", __doc__, seeds(), check))
