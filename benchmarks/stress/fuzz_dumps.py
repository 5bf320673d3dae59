"""Fuzzes the analysis of dump files: decode, reduce, assemble, diagnose, and every output.

An input lists one dump for each rank: a dict, which is pickled, or a file's bytes in any format.
Only reading a dump may fail, and only with DumpError; that rank is then left out, as in `analyze`.
fuzzing.py describes the search.
"""

import gzip
import json
import pickle
import sys
from contextlib import suppress

import msgspec

from benchmarks.stress import samples
from benchmarks.stress.fuzzing import fuzz
from benchmarks.stress.trees import Tree
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.dumps.files import version_note
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.errors import DumpError
from fr_agent.export import terminal
from fr_agent.export.html import render_incident
from fr_agent.model import Incident
from fr_agent.sources.dump_files.assemble import assemble
from fr_agent.sources.dump_files.rank_dump import reduce_dump
from simulator import torch_pickle

_NOW = 1_700_001_000.0


def seeds() -> list[Tree]:
    jobs: list[Tree] = list(samples.jobs())
    dump = jobs[1][0]
    text = json.dumps(dump)
    files = [pickle.dumps(dump, protocol) for protocol in (2, 5)]
    files += [text.encode(), text.encode("utf-16"), gzip.compress(text.encode(), mtime=0)]
    loop = [dump["entries"][1] | {"record_id": n, "collective_seq_id": n + 1} for n in range(6)]
    files.append(torch_pickle(dump | {"entries": loop}))
    counters = [{**each, "entries": []} for each in jobs[1]]
    return [*jobs, counters, *([file] for file in files)]


def check(tree: Tree) -> None:
    dumps = []
    for rank, item in enumerate(tree):
        with suppress(DumpError):
            raw = decode_quickly(item if isinstance(item, bytes) else pickle.dumps(item, 2))
            version_note(raw)
            dumps.append(reduce_dump(rank, raw))
    if not dumps:
        return
    snapshot = assemble(dumps, "job", len(tree), _NOW)
    report = diagnose(snapshot, _NOW, Thresholds()).report
    msgspec.json.encode(report)
    terminal.whole(report).encode()
    incident = Incident(
        format=1, id="", saved_at=_NOW, stall_after=10, report=report, snapshot=snapshot
    )
    render_incident(incident).encode()


if __name__ == "__main__":
    sys.exit(fuzz("benchmarks.stress.fuzz_dumps", __doc__, seeds(), check))
