"""Each of the stand-in's traps for a hook can fire, and lets correct use pass."""

import signal
import subprocess
import sys

import pytest

from tests.nccl import standin
from tests.support import program

# It calls CUDA as the hook does, in a process whose context is on device 1.
PRELUDE = """
import ctypes, resource, signal, threading
from ctypes import byref, c_float, c_int, c_void_p

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cuda = ctypes.CDLL(None)
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
NON_BLOCKING, UNSUPPORTED, INVALIDATED, CAPTURED_EVENT = 1, 900, 901, 907

def new(create, *arguments):
    handle = c_void_p()
    assert create(byref(handle), *arguments) == 0
    return handle

def use_device():
    new(cuda.cuDevicePrimaryCtxRetain, 1)
    cuda.cudaSetDevice(1)
    return new(cuda.cudaStreamCreateWithFlags, NON_BLOCKING), new(cuda.cudaEventCreate)

def in_thread(call, *arguments, device=1, mode=GLOBAL):
    results = []
    def run():
        if device is not None:
            cuda.cudaSetDevice(device)
        cuda.cudaThreadExchangeStreamCaptureMode(byref(c_int(mode)))
        results.append(call(*arguments))
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]

def end_capture():
    return cuda.cudaStreamEndCapture(stream, byref(graph))

graph = c_void_p()
"""
CONTEXT = "stream, event = use_device()\n"
CAPTURE = CONTEXT + "cuda.cudaStreamBeginCapture(stream, GLOBAL)\n"


@pytest.fixture
def run(newest_python):
    library = standin.library(newest_python)

    def run(code, exit_code=0):
        """The stand-in's complaints."""
        command = ["env", "-u", "CUDA_VISIBLE_DEVICES", f"LD_PRELOAD={library}", sys.executable]
        command += ["-c", PRELUDE + code]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == exit_code, done.stderr
        return [line.removeprefix("STANDIN: ") for line in done.stderr.splitlines()]

    return run


@pytest.mark.parametrize(
    "call",
    [
        "in_thread(cuda.cudaEventQuery, event)",
        "in_thread(cuda.cudaEventSynchronize, event)",
        "in_thread(cuda.cudaEventElapsedTime, byref(c_float()), event, event)",
        "in_thread(cuda.cudaStreamQuery, None)",
        "in_thread(cuda.cudaStreamQuery, stream, mode=RELAXED)",
        "in_thread(cuda.cudaDeviceSynchronize, mode=RELAXED)",
        "cuda.cudaEventQuery(event)",
    ],
)
def test_a_forbidden_call_invalidates_a_capture(run, call):
    (line,) = run(CAPTURE + f"assert ({call}, end_capture()) == (UNSUPPORTED, INVALIDATED)")
    assert "captur" in line


@pytest.mark.parametrize("mode", ["THREAD_LOCAL", "RELAXED"])
def test_a_thread_that_has_left_global_mode_may_record_and_query(run, mode):
    code = f"""
assert in_thread(cuda.cudaEventRecord, event, None, mode={mode}) == 0
assert in_thread(cuda.cudaEventSynchronize, event, mode={mode}) == 0
assert in_thread(cuda.cudaEventQuery, event, mode={mode}) == 0
assert in_thread(cuda.cudaStreamQuery, None, mode={mode}) == 0
status = c_int()
assert (cuda.cudaStreamIsCapturing(stream, byref(status)), status.value) == (0, 1)
assert end_capture() == 0
"""
    assert run(CAPTURE + code) == []


def test_recording_into_a_capture_is_seen_and_the_event_cannot_be_queried(run):
    code = """
in_thread(cuda.cudaEventRecord, event, stream)
cuda.cudaEventRecord(event, stream)
assert end_capture() == 0
assert cuda.cudaEventQuery(event) == cuda.cudaGetLastError() == CAPTURED_EVENT
"""
    assert run(CAPTURE + code) == [
        "cudaEventRecord into another thread's capture",
        "cudaEventRecord into a capture, and not by PyTorch",
        "cudaEventQuery on a captured event",
    ]


def test_captured_work_runs_at_each_replay_and_not_before(run):
    code = """
byte = ctypes.c_byte()
cuda.cudaMemsetAsync(byref(byte), 7, ctypes.c_size_t(1), stream)
assert (end_capture(), cuda.cudaStreamSynchronize(stream), byte.value) == (0, 0, 0)
ready = new(cuda.cudaGraphInstantiate, graph)
for _ in range(2):
    byte.value = 0
    cuda.cudaGraphLaunch(ready, stream)
    assert (cuda.cudaStreamSynchronize(stream), byte.value) == (0, 7)
"""
    assert run(CAPTURE + code) == []


@pytest.mark.parametrize(
    "call",
    [
        "cuda.cudaEventCreateWithFlags, byref(c_void_p()), 0",
        "cuda.cudaStreamCreateWithFlags, byref(c_void_p()), NON_BLOCKING",
        "cuda.cudaEventRecord, event, stream",
        "cuda.cudaStreamQuery, None",
        "cuda.cudaStreamIsCapturing, None, byref(c_int())",
    ],
)
def test_a_thread_that_chose_no_device_makes_a_context_on_device_0(run, call):
    assert run(CONTEXT + f"in_thread({call})") == []
    (line,) = run(CONTEXT + f"in_thread({call}, device=None)")
    assert line.endswith("a second context, on device 0 beside 1, without cudaSetDevice")


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("cuda.cudaSetDevice(1)", "the first context, and not for PyTorch"),
        (CONTEXT + "cuda.cudaSetDevice(2)", "a second context, on device 2 beside 1"),
        (CONTEXT + "in_thread(cuda.cudaEventRecord, event, None, device=0)", "event of device 1"),
        (CONTEXT + "new(cuda.cudaStreamCreateWithFlags, 0)", "the default stream would wait for"),
    ],
    ids=["first_context", "second_context", "wrong_device", "blocking_stream"],
)
def test_other_misuse_is_seen(run, code, complaint):
    assert complaint in run(code)[-1]


def test_only_the_jobs_threads_may_record_into_the_default_stream(run):
    code = """
assert in_thread(cuda.cudaEventRecord, event, None) == 0
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # as the hook's threads do
cuda.cudaEventRecord(event, stream)
cuda.cudaStreamQuery(None)
cuda.cudaEventRecord(event, None)
"""
    assert run(CONTEXT + code) == [
        "cudaEventRecord into the default stream, from a thread of the hook's"
    ]


def test_a_recorder_polls_beside_another_librarys_capture_and_makes_no_context(run):
    code = """
import queue
from fr_agent.hook import Recorder

class Event:
    def query(self):
        answers.put(cuda.cudaEventQuery(event))
        return True

answers, recorder = queue.Queue(), Recorder(rank=0, world_size=1)
recorder._watch(recorder.group("all", [0]).record("reduce"), Event())
assert (answers.get(timeout=60), end_capture()) == (0, 0)
"""
    assert run(CAPTURE + code) == []


def test_a_destroyed_event_crashes_its_user(run):
    code = "assert cuda.cudaEventQuery(event) == 0\n"
    code += "cuda.cudaEventDestroy(event)\ncuda.cudaEventQuery(event)"
    assert run(CONTEXT + code, -signal.SIGSEGV) == ["cudaEventQuery on a destroyed event"]


def test_it_exports_nothing_of_the_cpp_runtime(newest_python):
    command = [program("nm"), "-D", "--defined-only", standin.library(newest_python)]
    names = [line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()]
    assert [name for name in names if not name.startswith(("cu", "__cuda", "nccl"))] == []
