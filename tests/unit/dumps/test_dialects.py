"""Each backend's entries become the same records."""

import pytest

from fr_agent.dumps.dialects import Entry, Translator, checked
from fr_agent.errors import DumpError
from tests.builders import entry


def records(*entries, believe=False):
    return Translator().records(checked(entries, list[Entry]), 0, lambda e: "g", believe)


@pytest.mark.parametrize(
    ("name", "state", "retired", "expected", "streamed"),
    [
        ("gloo:all_reduce", "scheduled", True, "retired", False),
        ("gloo:all_reduce", "completed", True, "completed", False),
        ("gloo:all_reduce", "scheduled", False, "scheduled", False),
        ("nccl:all_reduce", "completed", False, "scheduled", True),  # its event is not recorded yet
        ("nccl:all_reduce", "started", False, "started", True),
        ("nccl:all_reduce", "scheduled", True, "failed", True),
        ("nccl2:all_reduce", "scheduled", True, "retired", True),
    ],
)
def test_states(name, state, retired, expected, streamed):
    (record,) = records(entry(0, 1, name, state=state, retired=retired))
    assert (record.state, record.streamed, record.call.nbytes) == (expected, streamed, 32)


@pytest.mark.parametrize(
    ("name", "op", "peer"),
    [
        ("nccl:_all_gather_base", "all_gather", -1),
        ("nccl:reduce_scatter_tensor_coalesced", "reduce_scatter", -1),
        ("gloo:all_to_all_single", "all_to_all", -1),
        ("nccl:all_reduce_barrier", "barrier", -1),
        ("nccl:send 1->2", "send", 2),
        ("nccl:recv 3<-0", "recv", 0),
        ("nccl2:recv 3<-?", "recv", -1),
    ],
)
def test_names(name, op, peer):
    call = records(entry(0, 1, name))[0].call
    assert (call.op, call.peer) == (op, peer)


def test_a_p2p_batch_takes_the_state_of_its_closing_entry():
    found = records(
        entry(0, 4),
        entry(1, 4, "nccl:send 0->1", done=False, p2p_seq_id=1),
        entry(2, 4, "nccl:recv 0<-1", done=False, p2p_seq_id=1),
        entry(3, 4, "nccl:coalesced", sizes=(), p2p_seq_id=1),
        entry(4, 4, "nccl:send 0->1", done=False, p2p_seq_id=2),
    )
    assert [record.call.kind for record in found] == ["collective", "send", "recv", "part", "send"]
    assert [record.state for record in found] == ["completed"] * 4 + ["scheduled"]


def test_a_coalesced_collective_holds_one_position():
    members = [entry(n, 1, "nccl:_broadcast_oop", done=False, sizes=((n + 1,),)) for n in range(2)]
    found = records(*members, entry(2, 1, "nccl:coalesced", sizes=()))
    assert [(r.call.kind, r.state) for r in found] == [("part", "completed")] * 2 + [
        ("collective", "completed")
    ]


def test_sizes_that_are_not_numbers_are_refused():
    with pytest.raises(DumpError, match="not a Flight Recorder dump"):
        records(entry(0, 1, input_sizes=[["big"]]))
