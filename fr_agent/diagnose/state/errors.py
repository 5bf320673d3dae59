"""Reading errors: whether one is the rank's own, or what another rank's failure did to it."""

import errno
import os
import re
import signal
from enum import Enum, auto

from fr_agent.diagnose.state import stacks
from fr_agent.model import WORKER_EXIT, Error


class Nature(Enum):
    OWN = auto()
    PEER_GONE = auto()
    TIMEOUT = auto()  # a peer never came
    SIZES = auto()  # a peer sent another size
    STOP = auto()  # someone asked the process to end


FATAL_SOURCES = ("main", "native", "operation", "device")
SIDE_SOURCES = ("thread", "child")

# As the hook writes an error's chain: the `where` of a context, and the entry for what it left out.
_CONTEXT, _OMITTED = "while handling", "["
_STOPS = ("KeyboardInterrupt", "SignalException", "SIGTERMException")
# As CUDA and NCCL word them. An NVLink error is left out, since a failed GPU's peers get it too.
_HARDWARE = re.compile(
    r"(CUDA error|Cuda failure|CUDA_ERROR)[^\n]{0,80}(uncorrectable ECC|fallen off the bus)"
)
_COMMUNICATION = re.compile(r"gloo|nccl|c10d|tcpstore|\bDist\w*Error|RendezvousE", re.I)
_SIZES = re.compile(r"preamble\.length|data size doesn't match|message truncated", re.I)
_TIMEOUT = re.compile(r"timed? ?out|watchdog got stuck|failed to pass monitoredBarrier", re.I)
_CLOSED = re.compile(
    r"connection (was likely )?(closed|reset|refused|aborted)|broken pipe|"
    r"socket (unexpectedly )?closed|is not connected|"
    r"closed by (remote )?peer|remote process exit|failed to recv, got 0|communicator was aborted|"
    r"dump signal from another rank|pair closure|EOFError(?!:? Ran out of input)",
    re.I,
)
_STORAGE_CODES = (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EREMOTEIO)
_NETWORK_CODES = (errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH)
_OUTSIDE = {
    "storage": re.compile(
        "|".join(map(os.strerror, (*_STORAGE_CODES, errno.ENOTCONN, errno.ESHUTDOWN, errno.ENODEV)))
        + r"|PytorchStream\w+ failed (writing|reading) file \S+: file (write|read) failed"
        + r"|unexpected pos \d+ vs|basic_ios::clear|unable to write to file"
    ),
    "memory": re.compile(
        rf"{os.strerror(errno.ENOMEM)}|can't allocate memory|^\S*MemoryError(?<!OutOfMemoryError)"
    ),
    "network": re.compile(
        "|".join(map(os.strerror, _NETWORK_CODES))
        + r"|Connection (refused|reset|aborted)|failure in name resolution|Read timed out"
        + r"|^(TimeoutError|socket\.timeout) timed out|read operation timed out|Broken pipe"
        + r"|Name or service not known|^\S*(RemoteDisconnected|IncompleteRead|ConnectionError) "
        + r"|HTTP Error 5\d\d|\b5\d\d Server Error|SlowDown|ServiceUnavailable"
    ),
}
_FAILED_RANKS = re.compile(r"CheckpointException ranks: ?(?:dict_keys\()?\[([\d, ]{1,4000})\]")
_VARIES = re.compile(
    r"\[[0-9a-f:.]+\]:\d+|0x[0-9a-f]+|[0-9a-f]{8}-[0-9a-f-]{27}|[\w.-]+:\d{2,5}\b|\d+(\.\d+)*(e[-+]?\d+)?",
    re.I,
)


def from_communication(error: Error) -> bool:
    return (
        error.source == "operation"
        or stacks.in_c10d(error.frames)
        or bool(_COMMUNICATION.search(f"{error.type} {error.message[:2000]}"))
    )


def nature(error: Error) -> Nature:
    if error.type.rpartition(".")[2] in _STOPS:
        return Nature.STOP
    # An error raised while handling another says nothing new: the first one counts.
    first = next((c for c in reversed(error.causes) if not c.type.startswith(_OMITTED)), None)
    if first and (its := nature(first)) is not Nature.OWN:
        return its
    if (first and first.where == _CONTEXT) or not from_communication(error):
        return Nature.OWN
    text = f"{error.type} {error.message}"
    kinds = ((_SIZES, Nature.SIZES), (_CLOSED, Nature.PEER_GONE), (_TIMEOUT, Nature.TIMEOUT))
    return next((kind for pattern, kind in kinds if pattern.search(text)), Nature.OWN)


def is_own(error: Error) -> bool:
    return nature(error) is Nature.OWN


def is_store_timeout(error: Error) -> bool:
    return error.type.endswith("DistStoreError") and nature(error) is Nature.TIMEOUT


def is_hardware(error: Error) -> bool:
    return bool(_HARDWARE.search(error.message))


def may_be_hardware(error: Error) -> bool:
    """Errors of CUDA or communication, and a late loader, come from code and machines alike."""
    unclear = ("CUDA error", "DataLoader timed out")
    return from_communication(error) or any(text in error.message for text in unclear)


def outside_cause(error: Error) -> tuple[str, Error] | None:
    """The part of the machine's surroundings that failed, and the first error that shows it."""
    for each in (*reversed(error.causes), error):
        text = f"{each.type} {each.message[:4000]}"
        for part, pattern in _OUTSIDE.items():
            if pattern.search(text) and not (part == "network" and from_communication(error)):
                return part, each
    return None


def worker_death(error: Error) -> str:
    """The name of the signal that ended the rank's worker, or WORKER_EXIT, or nothing."""
    return error.type if error.type in (*signal.Signals.__members__, WORKER_EXIT) else ""


def ranks_named_by(error: Error) -> set[int]:
    """A distributed checkpoint raises one rank's error on all, and says whose it was."""
    found = _FAILED_RANKS.search(error.message[:5000])
    return set(map(int, re.findall(r"\d{1,7}", found[1]))) if found else set()


def fingerprint(error: Error) -> tuple[object, ...]:
    """Equal for ranks that fail alike, whose addresses, ports and other numbers differ."""
    mine = stacks.user_frame(error.frames) if error.source != "native" else None
    thrown = error.native_frames[0].rpartition(" (")[0] if error.native_frames and not mine else ""
    place = (mine.function, mine.file.rpartition("/")[2], mine.line) if mine else thrown
    # A helper such as assert_finite raises on one line for all its callers.
    above = error.frames[error.frames.index(mine) + 1 :] if mine else ()
    caller = stacks.user_frame(above) if above and is_own(error) else None
    text = _VARIES.sub("#", error.message[:500].partition("\n")[0])
    return error.type, place, caller and (caller.function, caller.line), text
