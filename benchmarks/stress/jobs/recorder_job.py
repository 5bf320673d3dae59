"""One rank of a job without torch: `recorder_job.py BEHAVIOUR SECONDS`.

Its ranks exchange nothing. Each records what it would have, and rank 1 is the one that goes wrong.
"""

import ctypes
import os
import signal
import sys
import time

from fr_agent.hook import Recorder

FAULTS = ("hang", "exception", "kill", "segfault")
_STEP_SECONDS = 0.05
_HANG_SECONDS = 8


def fail(fault: str) -> None:
    if fault == "exception":
        raise ValueError("label 1001 is out of range")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(8)


def main(behaviour: str, seconds: float) -> None:
    rank = int(os.environ["RANK"])
    recorder = Recorder(rank, 2)
    group = recorder.group("world", [0, 1])
    for step in range(1, round(seconds / _STEP_SECONDS) + 1):
        operation = group.record("all_reduce", sizes=[[1024 + step % 7]], dtype="float32")
        operation.started()
        operation.completed()
        time.sleep(_STEP_SECONDS)
        if behaviour == "reset" and step % 20 == 0:
            recorder.reset()
    if behaviour in FAULTS:
        if rank == 0:
            operation = group.record("all_reduce", sizes=[[1024]], dtype="float32")
            operation.started()
        else:
            fail(behaviour)
        time.sleep(_HANG_SECONDS if behaviour == "hang" else 2)
        if behaviour != "hang":  # as a real library does once it has lost a peer
            operation.failed("connection closed by peer")
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
