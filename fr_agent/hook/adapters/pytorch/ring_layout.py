"""Where Flight Recorder's fields lie in memory, by the C++ headers that PyTorch ships.

Any member or type that is not listed here makes the layout unknown, and the ring is then not read.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from fr_agent.hook.transport import descriptors

# In the order of `layout` in native/ring.c.
_RECORDER = "mutex entries next id reset_epoch all_pg_status pg_name_to_ranks"
_ENTRY = """id reset_epoch pg_id pg_name collective_seq_id p2p_seq_id op_id profiling_name start end
    time_created timeout_ms duration time_discovered_started time_discovered_completed input_dims
    input_dtypes output_dims output_dtypes sizes thread_id thread_name retired"""
_ABSENT = -1  # of reset_epoch, before PyTorch 2.10

# Each known member's type, size and alignment, with libstdc++ on x86-64.
_WORD, _FLAG, _STRING = ("size_t", 8, 8), ("bool", 1, 1), ("std::string", 32, 8)
_NAMES = "std::tuple<std::string,std::string>"
_MEMBERS = {
    **dict.fromkeys(("id", "reset_epoch", "pg_id", "collective_seq_id", "p2p_seq_id"), _WORD),
    **dict.fromkeys(("op_id", "max_entries", "next"), _WORD),
    **dict.fromkeys(("isP2P", "retired", "enabled", "capture_cpp_stack"), _FLAG),
    **dict.fromkeys(("profiling_name", "thread_name"), _STRING),
    **dict.fromkeys(("start", "end"), ("EventType*", 8, 8)),
    **dict.fromkeys(("time_created", "timeout_ms"), ("c10::time_t", 8, 8)),
    **dict.fromkeys(
        ("time_discovered_started", "time_discovered_completed"),
        ("std::optional<c10::time_t>", 16, 8),
    ),
    **dict.fromkeys(("input_dims", "output_dims"), ("c10::SmallVector<int64_t,4>", 48, 8)),
    **dict.fromkeys(("input_dtypes", "output_dtypes"), ("std::vector<c10::ScalarType>", 24, 8)),
    "pg_name": (_NAMES, 64, 8),
    "traceback": ("std::shared_ptr<torch::CapturedTraceback>", 16, 8),
    "duration": ("std::optional<float>", 8, 4),
    "sizes": ("c10::SmallVector<int64_t,8>", 80, 8),
    "thread_id": ("std::thread::id", 8, 8),
    "mutex": ("std::mutex", 40, 8),
    "entries": ("std::vector<Entry>", 24, 8),
    "reset_epoch_start_idx": ("std::unordered_map<size_t,size_t>", 56, 8),
    "all_pg_status": ("std::map<size_t,std::shared_ptr<ProcessGroupStatus>>", 48, 8),
    "pg_name_to_ranks": (f"std::map<{_NAMES},std::vector<uint64_t>>", 48, 8),
}
_STRUCTS = r"struct Entry \{(.*?)\n  \};(.*?pg_name_to_ranks_[^;]*;)"
_STATUS = (
    r"struct ProcessGroupStatus \{\s*int64_t lastEnqueuedSeq\{-1\};"
    r"\s*int64_t lastStartedSeq\{-1\};\s*int64_t lastCompletedSeq\{-1\};"
)
_EVENT = (
    r"private:\s*unsigned int flags_[^;]*;\s*bool is_created_[^;]*;"
    r"(?:\s*(?:bool|DeviceIndex) \w+[^;]*;){0,3}\s*cudaEvent_t event_\b"
)


class Layout(NamedTuple):
    offsets: list[int]  # as native/ring.c takes them
    recorder: dict[str, int]  # offsets by member
    dtypes: list[bytes]  # names, by their numbers
    knows_events: bool


def _offsets(body: str) -> tuple[dict[str, int], int]:
    """Each member's offset, and the struct's size. Raises ValueError for an unknown member."""
    offsets, end = {}, 0
    body = body.replace("EventType *start_, *end_;", "EventType* start_; EventType* end_;")
    for statement in map(str.strip, body.split(";")[:-1]):
        if re.fullmatch(r"(TORCH_API )?std::string getTraceback\(\)", statement):
            continue
        found = re.fullmatch(r"(.*\S)\s+(\w+)_(?: = [^=]+)?", statement, re.DOTALL)
        kind, size, alignment = _MEMBERS.get(found[2] if found else "", ("", 0, 1))
        if not found or "".join(found[1].split()) != kind:
            raise ValueError(f"unknown member: {statement}")
        offsets[found[2]] = end + -end % alignment
        end = offsets[found[2]] + size
    return offsets, end + -end % 8


def _header(include: str, *names: str) -> str:
    return "".join(descriptors.read(f"{include}/{name}").decode() for name in names)


def _code(include: str, *names: str) -> str:
    return re.sub(r"//.*", "", _header(include, *names))


@functools.cache
def read(include: str) -> Layout | None:
    """`include` is PyTorch's folder of headers."""
    c10d = "torch/csrc/distributed/c10d"
    structs = re.search(_STRUCTS, _code(include, f"{c10d}/FlightRecorder.hpp"), re.DOTALL)
    types = _header(include, "torch/headeronly/core/ScalarType.h", "c10/core/ScalarType.h")
    numbered = re.findall(r", (\w+)\) /\* (\d+) \*/", types)
    counted = numbered and [int(number) for _, number in numbered] == list(range(len(numbered)))
    if not (structs and counted and re.search(_STATUS, _code(include, f"{c10d}/logger.hpp"))):
        return None
    try:
        (entry, entry_size), (recorder, _) = _offsets(structs[1]), _offsets(structs[2])
        entry.setdefault("reset_epoch", _ABSENT)
        recorder.setdefault("reset_epoch", _ABSENT)
        offsets = [recorder[name] for name in _RECORDER.split()]
        offsets += [entry_size, *(entry[name] for name in _ENTRY.split())]
    except (ValueError, KeyError):
        return None
    events = _code(include, "c10/cuda/CUDAEvent.h", "ATen/cuda/CUDAEvent.h")
    dtypes = [name.encode() for name, _ in numbered]
    return Layout(offsets, recorder, dtypes, bool(re.search(_EVENT, events)))
