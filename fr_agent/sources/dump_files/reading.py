"""Reads the dumps that were found, on several cores where that pays."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from fr_agent.dumps.files import Found, unpack
from fr_agent.errors import DumpError
from fr_agent.sources.dump_files.rank_dump import RankDump, read_rank

_PARALLEL_FROM_BYTES = 8 << 20
_MAX_WORKERS = 8
_BATCH_FILES = 4
_BATCH_BYTES = 4 << 20

_Item = tuple[int, Path, bytes | DumpError | None]


def _read(item: _Item) -> RankDump | str:
    try:
        return read_rank(*item)
    except DumpError as error:
        return str(error) if str(item[1]) in str(error) else f"{item[1]}: {error}"


def _read_batch(batch: list[_Item]) -> list[RankDump | str]:
    return list(map(_read, batch))


def _items(found: Found) -> Iterator[_Item]:
    yield from ((n, path, None) for n, path in found.files.items() if path not in found.packed)
    yield from ((n, found.files[n], data) for n, data in unpack(found))


def _batches(found: Found) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    for item in _items(found):
        batch.append(item)
        held = sum(len(data) for _, _, data in batch if isinstance(data, bytes))
        if len(batch) == _BATCH_FILES or held >= _BATCH_BYTES:
            yield batch
            batch = []
    yield batch


def read_all(found: Found) -> Iterator[RankDump | str]:
    """For each file, its dump or what is wrong with it."""
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if workers < 2 or found.size() < _PARALLEL_FROM_BYTES:
        yield from map(_read, _items(found))
        return
    # `analyze` has no other thread, and forking saves each worker the imports.
    with ProcessPoolExecutor(workers, get_context("fork")) as pool:
        # `pool.map` would first unpack a whole archive into memory.
        waiting: deque[Future[list[RankDump | str]]] = deque()
        for batch in _batches(found):
            waiting.append(pool.submit(_read_batch, batch))
            if len(waiting) > 2 * workers:
                yield from waiting.popleft().result()
        while waiting:
            yield from waiting.popleft().result()
