"""Finding PyTorch's dump functions, in libraries that are laid out as a wheel's are."""

import ctypes
import subprocess
from types import SimpleNamespace

import pytest

from fr_agent.hook.adapters.pytorch import recorders

# Each function answers with whether its caller has kept the GIL.
LIBRARY = r"""
#include <stdlib.h>
#include <string.h>
typedef struct { char *data; size_t size; char local[16]; } string;
int PyGILState_Check(void);
static string answer(void) { return (string){strdup(PyGILState_Check() ? "held" : "free"), 4}; }
void _ZdlPv(void *data) { free(data); }
"""
ENTRIES = "string _ZN4c10d15dump_nccl_traceB5cxx11Ebbb(void) { return answer(); }"
COUNTERS = "string _ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb(void) { return answer(); }"


def torch_with(folder, library, functions):
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*build, folder / library], input=LIBRARY + functions, text=True, check=True)
    subprocess.run([*build, folder / "_C.so", folder / library], input="", text=True, check=True)
    ctypes.CDLL(folder / "_C.so")
    names = "_dump_nccl_trace", "_dump_nccl_trace_json", "_dump_fr_trace", "_dump_fr_trace_json"
    bindings = SimpleNamespace(**dict.fromkeys(names, lambda *_: b"held"))
    extension = SimpleNamespace(__file__=str(folder / "_C.so"), _distributed_c10d=bindings)
    return SimpleNamespace(__version__="2.9.1+rocm6.4", __file__=f"{folder}/x.py", _C=extension)


@pytest.mark.parametrize("library", ["libtorch_cuda.so", "libtorch_hip.so"])
def test_entries_and_counters_are_dumped_without_the_gil(tmp_path, library):
    recorder = recorders.FlightRecorder(torch_with(tmp_path, library, ENTRIES + COUNTERS), "nccl")
    assert recorder.mode == recorders.STREAMED
    assert recorder._entries(True, False, False) == recorder._counters(False, False) == b"free"


@pytest.mark.parametrize(("name", "found"), [("nccl", ENTRIES), ("nccl", COUNTERS), ("gloo", "")])
def test_a_healthy_job_is_not_dumped_with_the_gil(tmp_path, name, found):
    recorder = recorders.FlightRecorder(torch_with(tmp_path, "libtorch_hip.so", found), name)
    assert recorder.mode == recorders.SAMPLED
