"""Decoding dumps that PyTorch has just written."""

import gzip
import json
import pickle
import random
import subprocess
import sys

import pytest

from fr_agent.dumps import pickle_guard
from fr_agent.dumps.decode import decode
from fr_agent.errors import DumpError
from simulator import torch_pickle
from tests.dump_folders import small_dump

RECORD = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for step in range(600):
    dist.all_reduce(torch.ones(step * 150, 1))
c10d = torch._C._distributed_c10d
for name, data in [
    ("plain", c10d._dump_fr_trace(True, False, False)),
    ("frames", c10d._dump_fr_trace(True, True, False)),
    ("counters", c10d._dump_fr_trace(False, False, False)),
    ("json", c10d._dump_fr_trace_json(True, False)),
]:
    with open(f"{sys.argv[1]}/{name}", "wb") as file:
        file.write(data)
"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Dumps written by torch itself."""
    folder = tmp_path_factory.mktemp("real")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("TORCH_FR_BUFFER_SIZE", "2000")
        subprocess.run([sys.executable, "-c", RECORD, folder], check=True, timeout=120)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["plain", "frames", "counters"])
def test_torchs_pickles_load_as_with_pickle(real, name):
    expected = pickle.loads(real[name])
    assert decode(real[name]) == decode(gzip.compress(real[name])) == expected
    assert pickle_guard.check(real[name]) == (name != "frames")  # frames are shared
    assert len(expected.get("entries", ())) == (0 if name == "counters" else 600)


@pytest.mark.parametrize("name", ["plain", "counters"])
def test_the_simulator_pickles_byte_for_byte_as_torch_does(real, name):
    assert torch_pickle(decode(real[name])) == real[name]


def test_torchs_json_loads_as_with_json(real):
    assert decode(real["json"]) == decode(gzip.compress(real["json"])) == json.loads(real["json"])


@pytest.mark.parametrize("protocol", [None, 2, 3, 4, 5])
@pytest.mark.parametrize("name", ["plain", "frames"])
def test_ordinary_entries_take_one_step_each_even_when_saved_again(
    real, name, protocol, monkeypatch
):
    dump = pickle.loads(real[name])
    monkeypatch.setattr(pickle_guard, "MAX_STEPS", 5000)  # they have over 40,000 opcodes
    assert decode(pickle.dumps(dump, protocol) if protocol else real[name]) == dump


def test_damaged_bytes_give_a_dict_or_a_dump_error_and_nothing_else(real):
    rng = random.Random(1)
    samples = [real["counters"], json.dumps(small_dump()).encode(), gzip.compress(real["counters"])]
    samples += [pickle.dumps(small_dump(size), protocol) for size in (3, 60) for protocol in (2, 4)]
    refused = 0
    for _ in range(2000):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        try:
            assert isinstance(decode(bytes(data)), dict)
        except DumpError:
            refused += 1
    assert 1000 < refused < 2000
