"""The process that calls NVML: `python -m fr_agent.gpu.sampler PLAN`.

Each GPU has a thread for readings and one for Xids, so a call that hangs holds up only its own.
The main thread never calls NVML: it ends the process when the daemon's end of stdin closes.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
import pynvml

from fr_agent.gpu.messages import (
    Asking,
    Device,
    Failed,
    Failure,
    Listed,
    Message,
    Plan,
    Unavailable,
    Xid,
)
from fr_agent.gpu.reader import LOST, UNSUPPORTED, Reader

IDENTIFY_EVERY_ROUNDS = 10  # MIG instances come and go
XID_WAIT_MS = 500
XID_GAP_SECONDS = 0.001  # a storm of Xids must not take a core from the job


def send(message: Message) -> None:
    # One short write is atomic. The first newline ends whatever a library left half printed.
    os.write(1, b"\n" + msgspec.json.encode(message) + b"\n")


def spawn(target: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        try:
            target(*arguments)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # no thread returns; if one ends, the daemon starts a whole new sampler

    threading.Thread(target=run, daemon=True).start()


def give_up(state: Failure, reason: str) -> NoReturn:
    send(Unavailable(state, reason))
    os._exit(0)


def sample_all(plan: Plan) -> NoReturn:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            give_up("no_library", "NVIDIA's library, libnvidia-ml.so.1, was not found.")
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            give_up("no_driver", "NVML is installed, but the NVIDIA driver is not loaded.")
        give_up("error", f"NVML did not start: {str(error).rstrip('.')}.")
    send(Listed(count))
    if not count:
        give_up("error", "The NVIDIA driver lists no GPU.")
    set_aside = plan.set_aside if count == plan.count else {}
    for index in range(count):
        # Taking turns shows which GPU hung first, should its call block all the others.
        turn = min(plan.interval_seconds, 1.0) * index / count
        spawn(sample_one, index, plan, turn + set_aside.get(index, 0.0))
    while True:
        time.sleep(3600)


def sample_one(index: int, plan: Plan, delay_seconds: float) -> NoReturn:
    reader = Reader(index, plan.stale_seconds)
    xids = XidWatch(index)
    device: Device | None = None
    rounds = 0
    due = time.monotonic() + delay_seconds
    while True:
        time.sleep(max(0.0, due - time.monotonic()))
        send(Asking(index))
        try:
            if device is None or rounds % IDENTIFY_EVERY_ROUNDS == 0:
                device = reader.identify()
                send(device)
                xids.register(reader.handle)
            send(reader.sample(watching_xids=xids.watching))
        except pynvml.NVMLError as error:
            device = None  # the handle may not outlive the fault
            unknown = error.value == pynvml.NVML_ERROR_UNKNOWN
            send(Failed(index, error.value in LOST, str(error), unknown))
        rounds += 1
        # Rounds that were missed are skipped, not made up for.
        due += plan.interval_seconds * (1 + (time.monotonic() - due) // plan.interval_seconds)


class XidWatch:
    """One GPU's Xids. A set of its own keeps a lost GPU's errors from hiding another's events."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._events: Any = None
        self._unsupported = False
        self.watching = False

    def register(self, handle: Any) -> None:
        if self.watching or self._unsupported:
            return
        try:
            self._events = self._events or pynvml.nvmlEventSetCreate()
            kind = pynvml.nvmlEventTypeXidCriticalError
            pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
        except pynvml.NVMLError as error:
            self._unsupported = error.value in UNSUPPORTED
            if error.value == pynvml.NVML_ERROR_UNKNOWN and self._events:  # as nvml.h asks
                events, self._events = self._events, None
                with suppress(pynvml.NVMLError):
                    pynvml.nvmlEventSetFree(events)
            return
        self.watching = True
        spawn(self._watch)

    def _watch(self) -> NoReturn:
        while True:
            try:
                event = pynvml.nvmlEventSetWait(self._events, XID_WAIT_MS)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    time.sleep(XID_WAIT_MS / 1000)
                continue
            if event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                send(Xid(self._index, event.eventData, time.time()))
            time.sleep(XID_GAP_SECONDS)


def main() -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the daemon blocks those that it waits for
    spawn(sample_all, msgspec.json.decode(sys.argv[1], type=Plan))
    while os.read(0, 4096):
        pass
    os._exit(0)  # nvmlShutdown, and the library's own exit handlers, could hang


if __name__ == "__main__":
    main()
