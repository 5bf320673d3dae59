"""A worker's traceback, as PyTorch really forwards it, and what a rank is blocked in."""

import fcntl
import sys
import threading
import time
import traceback

import pytest
import torch
from torch._utils import ExceptionWrapper

from fr_agent.hook import slow_section
from fr_agent.hook.adapters.python.blocking_calls import OpenFiles, SystemCalls, polled_lock
from fr_agent.hook.core import describe
from fr_agent.hook.transport import pb as encoders
from fr_agent.model import Error, Frame
from fr_agent.store.worker_errors import with_dead_workers, with_own_line
from fr_agent.wire import convert
from fr_agent.wire.v1 import ingest_pb2 as pb
from tests.support import wait_for


def with_a_cause():
    raise ValueError("bad sample") from OSError(5, "Input/output error")


def quotes_a_traceback():
    try:
        int("x")
    except ValueError:
        text = traceback.format_exc()
    raise OSError(5, f"cannot decode:\n{text}")


def deep_and_long(depth=40):
    if depth % 2:
        return deep_and_long(depth - 1)
    if depth:
        return deep_and_long(depth - 1)
    raise ValueError("bad record:\n" + "".join(f"field{n}: {'x' * 60}\n" for n in range(200)))


@pytest.mark.parametrize(
    ("function", "kind", "start", "causes"),
    [
        (with_a_cause, "ValueError", "bad sample", [("OSError", "caused by")]),
        (quotes_a_traceback, "OSError", "[Errno 5] cannot decode:", []),
        (deep_and_long, "ValueError", "bad record:", []),
    ],
)
def test_a_workers_error_gets_its_own_line_and_message(function, kind, start, causes):
    try:
        function()
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="Caught") as raised:
        wrapper.reraise()
    sent = pb.Error.FromString(describe.exception(raised.value, encoders.ERROR_SOURCE_MAIN))
    error = with_own_line(convert.error(sent, 0))
    assert (error.type, error.frames[0].function) == (kind, function.__name__)
    assert error.message.startswith(start)
    assert [(cause.type, cause.where) for cause in error.causes] == causes


@pytest.mark.parametrize(
    ("file", "types"),
    [("/torch/utils/data/dataloader.py", ["SIGSEGV"]), ("client.py", ["SIGSEGV", "EOFError"])],
)
def test_a_loader_that_only_loses_its_connection_reports_its_workers_death(file, types):
    death = Error("SIGSEGV", "", "child", 5.0, "Process-1 (pid 7)")
    lost = Error("EOFError", "", "main", 6.0, frames=(Frame("get", file, 1),))
    assert [error.type for error in with_dead_workers([death, lost])] == types


def polls(file, done):
    while not done:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)


def tries_once(file, done):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.flush()
    while not done:
        time.sleep(0.02)


@pytest.mark.parametrize(("function", "name"), [(polls, "lock"), (tries_once, "")])
def test_only_a_loop_that_tries_a_lock_waits_for_it(tmp_path, function, name):
    done = []
    with (tmp_path / "lock").open("w") as held, (tmp_path / "lock").open("w") as wanted:
        fcntl.flock(held, fcntl.LOCK_EX)
        thread = threading.Thread(target=function, args=(wanted, done))
        thread.start()
        try:
            wait_for(
                lambda: "sleep" in traceback.format_stack(sys._current_frames()[thread.ident])[-1]
            )
            files = OpenFiles()
            wait_for(lambda: sum(file.path == held.name for file in files.read()) == 2)
            path = polled_lock(sys._current_frames()[thread.ident])
            found = b"" if path is None else SystemCalls(files).lock_on(path)
        finally:
            done.append(True)
            thread.join()
    assert pb.SystemCall.FromString(found).name == name


def test_a_slow_section_does_not_keep_a_function_from_compiling():
    def step(x):
        with slow_section("step"):
            return x + 1

    assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
