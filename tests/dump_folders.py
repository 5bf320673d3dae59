"""Folders of dumps, and their verdicts."""

import pickle

from fr_agent.sources import dump_files
from tests.builders import dump, entry


def hang(rank, first=0):
    """Rank 1 never issues the 21st collective."""
    done = [entry(n, n + 1) for n in range(first, 20)]
    return done + ([] if rank == 1 else [entry(20, 21, done=False)])


def write(folder, entries_of=hang, **options):
    for rank in range(3):
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump(entries_of(rank), **options)))
    return folder


def verdict(folder):
    return [(f.kind, f.culprit_ranks) for f in dump_files.read([folder]).report.findings]


def small_dump(entries=3):
    return {
        "version": "2.10",
        "entries": [
            {"record_id": n, "process_group": (str(n), "größe"), "input_sizes": [[n, 4]]}
            for n in range(entries)
        ],
    }
