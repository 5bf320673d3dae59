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
from fr_agent.cluster.link import Link
from fr_agent.cluster.query_client import CALLS_PER_SECOND
from fr_agent.cluster.target import Target
from fr_agent.errors import ProtocolError
from fr_agent.model import Node, Outline, Record
from fr_agent.wire.factored import Expander
from fr_agent.wire.v1 import query_pb2 as pb

MAX_BLOCKS = 8  # in one summary of one job
_SUMMARIES_PER_SECOND = 256  # from all daemons together
_LATECOMER_SECONDS = 0.3  # for a daemon whose last answer was of no use
_MAX_UNREAD_BLOCKS = 16_384


class Blocks(NamedTuple):
    label: str
    outline: Outline
    groups: Sequence[pb.GroupBlocks]
    sent_ns: int  # on our clock
    clock_error_ns: int


class Fleet:
    """Its methods may be called on any thread but the background loop's."""

    def __init__(self, deadline_seconds: float, changed: threading.Event) -> None:
        self._deadline, self._changed = deadline_seconds, changed
        self.links: Mapping[str, Link] = {}  # by label; replaced, never changed
        self.version = 0  # rises whenever a link's summaries or silence change
        self.blocks: deque[Blocks] = deque(maxlen=_MAX_UNREAD_BLOCKS)
        self.unasked: Sequence[Node] = ()  # daemons that have no link
        self.expected: Mapping[str, Node] = {}  # hosts and ranks that are known without asking
        self.max_blocks = MAX_BLOCKS
        self._set_pace(0)

    def _set_pace(self, count: int) -> None:
        self.interval_seconds = float(max(1, round(count / _SUMMARIES_PER_SECOND)))
        self.deadline_seconds = self._deadline + count / CALLS_PER_SECOND
        self.slack_seconds = 1 + count / CALLS_PER_SECOND

    def notice(self) -> None:
        self.version += 1
        self._changed.set()

    def take_blocks(
        self, link: Link, outline: Outline, groups: Sequence[pb.GroupBlocks], sent_ns: int
    ) -> None:
        self.blocks.append(
            Blocks(link.label, outline, groups[:MAX_BLOCKS], sent_ns, link.clock.error_ns)
        )

    def on_loop(self, work: Callable[[], object]) -> None:
        async def call() -> None:
            work()

        background.start(call()).result()

    def follow(self, targets: Mapping[str, Target]) -> None:
        """These daemons, by label, and no others."""

        def relink() -> None:
            self._set_pace(len(targets))
            kept = {k: link for k, link in self.links.items() if link.target == targets.get(k)}
            for label in self.links.keys() - kept.keys():
                self.links[label].close()
            # Thousands of first calls at once would take a quarter more memory than all else.
            delays = (number / CALLS_PER_SECOND for number in itertools.count())
            self.links = {
                k: kept.get(k) or Link(k, target, self, next(delays))
                for k, target in targets.items()
            }
            self.notice()

        self.on_loop(relink)

    def close(self) -> None:
        if self.links:
            self.follow({})

    def silent(self, failed: Sequence[Link] = ()) -> list[Node]:
        links = dict.fromkeys([*(link for link in self.links.values() if link.silence), *failed])
        nodes = [link.as_silent() for link in links]
        for at, node in enumerate(nodes):
            if known := self.expected.get(node.address):
                nodes[at] = replace(node, host=known.host, ranks=known.ranks)
        return [*self.unasked, *nodes]

    async def _ask(
        self, links: Sequence[Link], request: pb.GetJobsRequest
    ) -> list[pb.GetJobsResponse | None]:
        calls = [asyncio.ensure_future(link.ask(request)) for link in links]
        if sound := [call for call, link in zip(calls, links, strict=True) if not link.failure]:
            await asyncio.wait(sound)
        if late := [call for call in calls if not call.done()]:
            await asyncio.wait(late, timeout=_LATECOMER_SECONDS if sound else None)
        return [call.result() if call.done() else None for call in calls]

    def ask(
        self, links: Sequence[Link], request: pb.GetJobsRequest
    ) -> tuple[list[Answer], list[Node]]:
        """Every answer, and every daemon of the fleet that is known to give none."""
        responses = background.start(self._ask(links, request)).result()
        answers, failed, expander = [], [], Expander()
        for link, response in zip(links, responses, strict=True):
            try:
                if response is None:
                    failed.append(link)
                    continue
                answer = read(link.label, response, link.clock, expander)
                self._check_ranks(answer)
            except ProtocolError as error:
                link.failure = str(error)
                failed.append(link)
            else:
                link.failure = ""
                answers.append(answer)
        return answers, self.silent(failed)

    def _check_ranks(self, answer: Answer) -> None:
        known = self.expected.get(answer.address)
        others = (snapshot.ranks.keys() - known.ranks for snapshot in answer.snapshots if known)
        if any(others):
            raise ProtocolError("it answers for ranks that are not its own")

    def records(self, ranks: Mapping[Link, Sequence[int]]) -> dict[int, list[Record]]:
        async def fetch() -> list[dict[int, list[Record]]]:
            return await asyncio.gather(*(link.records(its) for link, its in ranks.items()))

        parts = background.start(fetch()).result()
        return {number: records for part in parts for number, records in part.items()}
