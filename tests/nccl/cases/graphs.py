"""Collectives inside CUDA graphs, of which Flight Recorder sees no replay."""

import time

import torch
import torch.distributed as dist

from .truth import RANKS, TIMING, case, missing_rank
from .work import filled, holds, next_batch, steps


def capture(source, pause=0):
    """A graph that reduces `source` twice, and the tensor that takes the result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone()
        for _ in range(2):
            dist.all_reduce(result)
            time.sleep(pause)
    return graph, result


@case(name="graph")
@case(name="graph_streamed", eager=True, env={"FR_AGENT_STREAM_LEGACY_NCCL": "1"})
@case(name="graph_timing", env=TIMING)
def captures_and_replays(rank):
    source = filled(0)
    for _ in range(2):
        steps(20)  # leaves the hook fresh entries to read during the capture
        graph, result = capture(source, pause=1.25)
        for value in range(20):
            source.copy_(filled(value + rank))
            graph.replay()
            assert holds(result, RANKS * (RANKS * value + sum(range(RANKS))))
        del graph  # NCCL does not destroy a communicator while a graph refers to it


@missing_rank(waiting=(0, 2))
def missing_in_graph(rank):
    """The others' eager all_reduce never starts, since it is queued behind their replay."""
    steps(20)
    source = filled(0)
    graph, _ = capture(source)
    for step in range(40):
        if (rank, step) == (1, 20):
            next_batch()
        graph.replay()
        steps(1)
