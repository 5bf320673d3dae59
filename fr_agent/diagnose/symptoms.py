"""Tells a rank's own failure from what another rank's failure did to it."""

import re
import signal
from typing import Literal

from fr_agent.diagnose import frames
from fr_agent.model import Error, Rank

# `closed` and `timeout`: a peer went away, or never came. `sizes`: a peer sent another size.
# `stop`: someone asked the process to end.
Nature = Literal["own", "closed", "timeout", "sizes", "stop"]

FATAL_SOURCES = ("main", "native", "operation", "device")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_COMMUNICATION = re.compile(r"gloo|nccl|c10d|tcpstore|\bDist\w*Error|RendezvousE", re.I)
_SIZES = re.compile(r"preamble\.length|data size doesn't match|message truncated", re.I)
_TIMEOUT = re.compile(r"timed? ?out|watchdog got stuck|failed to pass monitoredBarrier", re.I)
_CLOSED = re.compile(
    r"connection (was likely )?(closed|reset|refused|aborted)|broken pipe|"
    r"socket (unexpectedly )?closed|is not connected|"
    r"closed by (remote )?peer|remote process exit|failed to recv, got 0|communicator was aborted|"
    r"dump signal from another rank|pair closure|EOFError",
    re.I,
)


def from_communication(error: Error) -> bool:
    return (
        error.source == "operation"
        or frames.in_c10d(error.frames)
        or bool(_COMMUNICATION.search(f"{error.type} {error.message[:2000]}"))
    )


def nature(error: Error) -> Nature:
    if error.type.rpartition(".")[2] in (
        "KeyboardInterrupt",
        "SignalException",
        "SIGTERMException",
    ):
        return "stop"
    # An error raised while handling another says nothing new: the first one counts.
    first = next(
        (cause for cause in reversed(error.causes) if not cause.type.startswith("[")), None
    )
    if first and (its := nature(first)) != "own":
        return its
    if (first and first.where == "while handling") or not from_communication(error):
        return "own"
    text = f"{error.type} {error.message}"
    if _SIZES.search(text):
        return "sizes"
    return "closed" if _CLOSED.search(text) else "timeout" if _TIMEOUT.search(text) else "own"


def suffered(rank: Rank) -> Nature | None:
    """How a peer's failure has reached this rank, unless it failed by itself first."""
    for error in rank.errors:
        if error.source in (*FATAL_SOURCES, "trapped", "handled"):
            found = nature(error)
            if found in ("closed", "timeout", "sizes"):
                return found
            if found == "own" and error.source != "handled":
                return None
    return None


def is_store_timeout(error: Error) -> bool:
    return error.type.endswith("DistStoreError") and nature(error) == "timeout"


def was_stopped(rank: Rank) -> bool:
    """Whether it ended because its launcher, or someone at a keyboard, told it to."""
    by_launcher = rank.exit is not None and (
        rank.exit.by_launcher or rank.exit.signal == signal.SIGINT
    )
    return by_launcher or any(e.source == "main" and nature(e) == "stop" for e in rank.errors)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def how_it_ended(rank: Rank) -> str:
    end = rank.exit
    if end is None:
        return "ended"
    if end.signal:
        memory = ", out of memory by its cgroup's count" if end.out_of_memory else ""
        return f"was killed by {signal_name(end.signal)}{memory}"
    if end.code is not None:
        return f"exited with code {end.code}"
    if end.orderly:
        return "exited normally"
    memory = ", and its cgroup counted an out-of-memory kill" if end.out_of_memory else ""
    return f"vanished; its signal or exit code cannot be known from here{memory}"
