"""A RingDump is converted whole, or refused with its fault."""

import pytest

from fr_agent.dumps.dialects import Entry, Status
from fr_agent.errors import ProtocolError
from fr_agent.wire import requests
from fr_agent.wire.v1 import ingest_pb2 as pb

KIND = {
    "pg_id": 3,
    "group_name": "1",
    "group_description": "tp",
    "profiling_name": "nccl:all_gather",
    "thread_id": 77,
    "timeout_ms": 600,
    "input_sizes": [{"dims": [2]}],
    "output_sizes": [{"dims": [2, 2]}, {}],
    "input_dtypes": ["Float"],
    "output_dtypes": ["Half", "Int"],
}
DUMP = {
    "recorder": "nccl",
    "counters": [{"local_id": 3, "enqueued": 13, "completed": -1}],
    "groups": [{"name": "1", "ranks": [4, 5]}],
    "kinds": [{}, KIND],
    "record_ids": [1, 2, 9],
    "kind_indices": [1, 0, 1],
    "collective_seq_ids": [11, 12, 13],
    "p2p_seq_ids": [21, 22, 23],
    "op_ids": [31, 32, 33],
    "created_unix_ns": [41, 42, 43],
    "started_unix_ns": [51, 52, 0],
    "completed_unix_ns": [61, 0, 0],
    "retired": [True, False, False],
    "durations_ms": [1.5, 0, 0],
}


def read(**changes):
    return requests.read(pb.ReportRequest(ring_dump=DUMP | changes).SerializeToString(), 0).dump


def test_it_gives_the_entries_of_pytorchs_own_dump():
    dump = read()
    assert dump.entries[0] == Entry(
        record_id=1,
        process_group=("1", "tp"),
        profiling_name="nccl:all_gather",
        collective_seq_id=11,
        pg_id=3,
        p2p_seq_id=21,
        op_id=31,
        state="completed",
        retired=True,
        time_created_ns=41,
        time_discovered_started_ns=51,
        time_discovered_completed_ns=61,
        duration_ms=1.5,
        timeout_ms=600,
        thread_id="77",
        input_sizes=[[2]],
        output_sizes=[[2, 2], []],
        input_dtypes=["Float"],
        output_dtypes=["Half", "Int"],
    )
    assert [entry.state for entry in dump.entries] == ["completed", "started", "scheduled"]
    assert (dump.pg_status, dump.pg_config) == ({3: Status(13, -1)}, {"1": {"ranks": [4, 5]}})


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"retired": [True]}, "equally long"),
        ({"kind_indices": [0, 0, 2]}, "kind indices must be from 0 to 1"),
        ({"record_ids": [1, 1, 2]}, "in order of id"),
        ({"record_ids": [1, 2, 1 << 48]}, "ids must be from"),
        ({"record_ids": range(200_000)}, "at most 131,072 entries"),
        ({"created_unix_ns": [1, -2, 1]}, "positions and times"),
        ({"durations_ms": [1, float("nan"), 1]}, "durations"),
        ({"durations_ms": [1, float("inf"), 1]}, "durations"),
        ({"kinds": [{}, {"group_name": "x" * 513}]}, "a name of over 512"),
    ],
)
def test_a_malformed_one_is_refused(changes, fault):
    with pytest.raises(ProtocolError, match=fault):
        read(**changes)
