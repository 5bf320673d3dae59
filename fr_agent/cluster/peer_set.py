"""The daemons that one reader follows, and calls to many of them at once."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fr_agent.cluster import background
from fr_agent.cluster.answer import Answer, read
from fr_agent.cluster.endpoint import Endpoint
from fr_agent.cluster.factored import Expander
from fr_agent.cluster.peer import Peer
from fr_agent.cluster.placement import Placement
from fr_agent.cluster.query_client import CALLS_PER_SECOND
from fr_agent.errors import ProtocolError
from fr_agent.model import Node, Record
from fr_agent.wire.v1 import query_pb2 as pb

MAX_BLOCKS = 8  # in one summary of one job
_SUMMARIES_PER_SECOND = 256  # from all daemons together
_RETRIED_PEER_SECONDS = 0.3  # for a daemon whose last answer was of no use
_MAX_UNREAD_BLOCKS = 16_384


class Blocks(NamedTuple):
    label: str
    placement: Placement
    groups: Sequence[pb.GroupBlocks]
    sent_ns: int  # on our clock
    clock_error_ns: int


class PeerSet:
    """Its methods may be called on any thread but the background loop's."""

    def __init__(self, deadline_seconds: float, changed: threading.Event) -> None:
        self._deadline, self._changed = deadline_seconds, changed
        self.peers: Mapping[str, Peer] = {}  # by label; replaced, never changed
        self.version = 0  # rises whenever a peer's summaries or silence change
        self.blocks: deque[Blocks] = deque(maxlen=_MAX_UNREAD_BLOCKS)
        self.unasked: Sequence[Node] = ()  # daemons that have no peer
        self.expected: Mapping[str, Node] = {}  # hosts and ranks that are known without asking
        self.max_blocks = MAX_BLOCKS
        self._set_pace(0)

    def _set_pace(self, count: int) -> None:
        self.interval_seconds = float(max(1, round(count / _SUMMARIES_PER_SECOND)))
        self.deadline_seconds = self._deadline + count / CALLS_PER_SECOND
        self.slack_seconds = 1 + count / CALLS_PER_SECOND

    def notify_changed(self) -> None:
        self.version += 1
        self._changed.set()

    def add_blocks(
        self, peer: Peer, placement: Placement, groups: Sequence[pb.GroupBlocks], sent_ns: int
    ) -> None:
        self.blocks.append(
            Blocks(peer.label, placement, groups[:MAX_BLOCKS], sent_ns, peer.clock.error_ns)
        )

    def on_loop(self, work: Callable[[], object]) -> None:
        async def call() -> None:
            work()

        background.start(call()).result()

    def follow(self, endpoints: Mapping[str, Endpoint]) -> None:
        """These daemons, by label, and no others."""

        def replace_peers() -> None:
            self._set_pace(len(endpoints))
            kept = {k: peer for k, peer in self.peers.items() if peer.endpoint == endpoints.get(k)}
            for label in self.peers.keys() - kept.keys():
                self.peers[label].close()
            # Thousands of first calls at once would take a quarter more memory than all else.
            delays = (number / CALLS_PER_SECOND for number in itertools.count())
            self.peers = {
                k: kept.get(k) or Peer(k, endpoint, self, next(delays))
                for k, endpoint in endpoints.items()
            }
            self.notify_changed()

        self.on_loop(replace_peers)

    def close(self) -> None:
        if self.peers:
            self.follow({})

    def silent(self, failed: Sequence[Peer] = ()) -> list[Node]:
        peers = dict.fromkeys([*(peer for peer in self.peers.values() if peer.silence), *failed])
        nodes = [peer.as_silent() for peer in peers]
        for at, node in enumerate(nodes):
            if known := self.expected.get(node.address):
                nodes[at] = replace(node, host=known.host, ranks=known.ranks)
        return [*self.unasked, *nodes]

    async def _ask(
        self, peers: Sequence[Peer], request: pb.GetJobsRequest
    ) -> list[pb.GetJobsResponse | None]:
        calls = [asyncio.ensure_future(peer.ask(request)) for peer in peers]
        if reliable := [call for call, peer in zip(calls, peers, strict=True) if not peer.failure]:
            await asyncio.wait(reliable)
        if late := [call for call in calls if not call.done()]:
            await asyncio.wait(late, timeout=_RETRIED_PEER_SECONDS if reliable else None)
        return [call.result() if call.done() else None for call in calls]

    def ask(
        self, peers: Sequence[Peer], request: pb.GetJobsRequest
    ) -> tuple[list[Answer], list[Node]]:
        """Every answer, and every daemon that is known to give none."""
        responses = background.start(self._ask(peers, request)).result()
        answers, failed, expander = [], [], Expander()
        for peer, response in zip(peers, responses, strict=True):
            try:
                if response is None:
                    failed.append(peer)
                    continue
                answer = read(peer.label, response, peer.clock, expander)
                self._check_ranks(answer)
            except ProtocolError as error:
                peer.failure = str(error)
                failed.append(peer)
            else:
                peer.failure = ""
                answers.append(answer)
        return answers, self.silent(failed)

    def _check_ranks(self, answer: Answer) -> None:
        known = self.expected.get(answer.address)
        others = (snapshot.ranks.keys() - known.ranks for snapshot in answer.snapshots if known)
        if any(others):
            raise ProtocolError("it answers for ranks that are not its own")

    def records(self, ranks: Mapping[Peer, Sequence[int]]) -> dict[int, list[Record]]:
        async def fetch() -> list[dict[int, list[Record]]]:
            return await asyncio.gather(*(peer.records(its) for peer, its in ranks.items()))

        parts = background.start(fetch()).result()
        return {number: records for part in parts for number, records in part.items()}
