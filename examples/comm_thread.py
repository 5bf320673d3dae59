"""A communication thread outside PyTorch, reported through fr_agent.hook.Recorder.

    fr-agent run --stall-after 3 --abort-on-hang -- python examples/comm_thread.py --stall 3

Four processes sum their numbers over pipes. In each, one thread takes work from a queue and
launches it, as a stack that drives NCCL itself would, and another waits for it to finish.
"""

import argparse
import multiprocessing
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

from fr_agent.hook import Recorder
from fr_agent.hook.operations import Operation

WORLD_SIZE, MACHINE_SIZE, LENGTH, STEPS = 4, 2, 256, 20
Data = list[float]


@dataclass
class Links:
    """The data plane. The first of `ranks` is the root."""

    rank: int
    pipes: dict[int, Connection]

    def reduce(self, data: Data, ranks: list[int]) -> None:
        if self.rank != ranks[0]:
            self.pipes[ranks[0]].send(data)
            return
        parts = [data, *(self.pipes[peer].recv() for peer in ranks[1:])]
        data[:] = map(sum, zip(*parts, strict=True))

    def broadcast(self, data: Data, ranks: list[int]) -> None:
        if self.rank != ranks[0]:
            data[:] = self.pipes[ranks[0]].recv()
            return
        for peer in ranks[1:]:
            self.pipes[peer].send(data)

    def all_reduce(self, data: Data, ranks: list[int]) -> None:
        self.reduce(data, ranks)
        self.broadcast(data, ranks)


class Communicator:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._recorder = Recorder(links.rank, WORLD_SIZE)
        self._queued: queue.Queue[tuple[Operation, Callable[[], None], Future[None]]] = (
            queue.Queue()
        )
        self._launched: queue.Queue[tuple[Operation, Future[None], Future[None]]] = queue.Queue()
        self._stream = ThreadPoolExecutor(1, "stream")  # runs in order, as a CUDA stream does
        for target in (self._launch, self._await):
            threading.Thread(target=target, daemon=True).start()

    def group(self, name: str, ranks: list[int]) -> Callable[[str, Data], Future[None]]:
        series = self._recorder.group(name, ranks=ranks)

        def submit(op: str, data: Data) -> Future[None]:
            operation = series.record(op, sizes=[[len(data)]], dtype="float64")
            done: Future[None] = Future()
            self._queued.put((operation, lambda: getattr(self._links, op)(data, ranks), done))
            return done

        return submit

    def _launch(self) -> None:
        def run(operation: Operation, kernel: Callable[[], None]) -> None:
            operation.started()
            kernel()

        while True:
            operation, kernel, done = self._queued.get()
            self._launched.put((operation, self._stream.submit(run, operation, kernel), done))

    def _await(self) -> None:
        while True:
            operation, running, done = self._launched.get()
            if error := running.exception():
                operation.failed(repr(error))
                done.set_exception(error)
            else:
                operation.completed()
                done.set_result(None)


def next_gradient(rank: int, step: int, stall: int | None) -> Data:
    if (rank, step) == (stall, STEPS // 2):
        threading.Event().wait()
    return [float(rank + step)] * LENGTH


def train(links: Links, flat: bool, stall: int | None) -> None:
    rank, communicator = links.rank, Communicator(links)
    leader = rank - rank % MACHINE_SIZE
    if flat:
        plan = [(communicator.group("world", list(range(WORLD_SIZE))), "all_reduce")]
    else:
        members = list(range(leader, leader + MACHINE_SIZE))
        machine = communicator.group(f"machine{leader // MACHINE_SIZE}", members)
        plan = [(machine, "reduce"), (machine, "broadcast")]
        if rank == leader:
            leaders = communicator.group("leaders", list(range(0, WORLD_SIZE, MACHINE_SIZE)))
            plan.insert(1, (leaders, "all_reduce"))
    for step in range(STEPS):
        gradient = next_gradient(rank, step, stall)
        for done in [submit(op, gradient) for submit, op in plan]:
            done.result()
    print(f"rank {rank}: the last sum is {gradient[0]:g}\n", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flat", action="store_true", help="one all-reduce, not two levels")
    parser.add_argument("--stall", type=int, metavar="RANK", help="stop this rank half-way")
    options = parser.parse_args()
    links = [Links(rank, {}) for rank in range(WORLD_SIZE)]
    for one in links:
        for other in links[: one.rank]:
            one.pipes[other.rank], other.pipes[one.rank] = multiprocessing.Pipe()
    ranks = [
        multiprocessing.Process(target=train, args=(its, options.flat, options.stall))
        for its in links
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    main()
