"""A reader's connection to one daemon: its summaries, its silence, and calls to it.

Coroutines run on the background loop. Other threads only read attributes, which are replaced whole.
"""

import asyncio
import errno
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Literal, NamedTuple, NoReturn, Protocol

from fr_agent.cluster.answer import Clock
from fr_agent.cluster.query_client import NO_CONNECTION, TOO_SLOW, QueryClient
from fr_agent.cluster.target import Target
from fr_agent.errors import ProtocolError
from fr_agent.model import Node, Outline, Record
from fr_agent.text import MAX_WORLD_SIZE, unpack_ranks
from fr_agent.wire.packing import decode, unpack
from fr_agent.wire.v1 import query_pb2 as pb

_PROBE_SECONDS = 1.5  # the kernel repeats a lost SYN after one
_RETRY_SECONDS = 0.5
_CLOCK_EVERY = 16  # summaries
_LEAST_GAP_SECONDS = 0.02  # so that a daemon which floods its stream takes little of our time
_MAX_JOBS = 256
_DARK = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.ETIMEDOUT)

Port = Literal["open", "closed", "dark", "unknown"]


class Summary(NamedTuple):
    outline: Outline
    alarm: int = 0
    uneven: bool = False
    records_lost: int = 0


class Verdict(NamedTuple):
    """A TellRequest, whose bytes all links share until it is sent."""

    report: bytes
    alarm: int
    leader: bytes


class Reader(Protocol):
    """Who holds the link."""

    interval_seconds: float  # between summaries
    deadline_seconds: float  # for an answer
    slack_seconds: float  # for a summary that is due
    max_blocks: int

    def notice(self) -> None:
        """A link's summaries or silence have changed."""

    def take_blocks(
        self, link: "Link", outline: Outline, groups: Sequence[pb.GroupBlocks], sent_ns: int
    ) -> None: ...


async def _probe(target: Target) -> Port:
    """gRPC does not say whether a connection was refused, or had no answer."""
    if not target.address.port:
        return "unknown"
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*target.address), _PROBE_SECONDS)
    except asyncio.TimeoutError:
        return "dark"
    except ConnectionError:
        return "closed"
    except OSError as error:
        return "dark" if error.errno in _DARK else "unknown"
    writer.close()
    return "open"


def _outline(data: bytes) -> Outline:
    outline = decode(data, Outline)
    with suppress(ValueError):
        ranks = unpack_ranks(outline.ranks)
        if max(ranks, default=0) < outline.world_size <= MAX_WORLD_SIZE:
            return outline
    raise ProtocolError("its answer is malformed")


class Link:
    def __init__(self, label: str, target: Target, reader: Reader, delay: float = 0.0) -> None:
        self.label, self.target, self._reader = label, target, reader
        self.clock = Clock()
        self.summaries: tuple[Summary, ...] = ()
        self.heard = False  # at any time
        self.silence = ""  # why it is not heard from; empty while it is, or has yet to fail
        self.failure = ""  # why its last answer was of no use
        self.last_answer: pb.GetJobsResponse | None = None  # that it left behind
        self._port: Port = "unknown"
        self._due_at = time.monotonic()  # its next summary
        self._failures = 0  # streams that have failed since its last summary
        self._client: QueryClient | None = None
        self._verdict: Verdict | None = None
        self._told: Verdict | None = None
        self._telling: asyncio.Task[None] | None = None
        self._following = asyncio.ensure_future(self._keep_following(delay))

    def close(self) -> None:
        self._following.cancel()

    def stand_in(self, last_answer: pb.GetJobsResponse, summary: Summary, heard_ns: int) -> None:
        self.close()
        self.clock.note(last_answer.unix_ns, heard_ns)
        self.last_answer, self.summaries = last_answer, (summary,)
        self.heard, self.silence, self.failure = True, "", ""
        self._reader.notice()

    def as_silent(self) -> Node:
        seconds = max(time.monotonic() - self._due_at, 0.0)
        return Node(
            self.label,
            self.silence or self.failure or TOO_SLOW,
            host_state="" if self._port == "unknown" else "dark" if self._port == "dark" else "up",
            silent_seconds=seconds if self.heard or self._port == "dark" else None,
        )

    # Summaries

    async def _keep_following(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            async with aclosing(QueryClient(self.target, self.clock)) as client:
                self._client = client
                try:
                    while (reason := await self._follow(client)) not in (NO_CONNECTION, TOO_SLOW):
                        self._set_silence(reason, "open")
                        await asyncio.sleep(_RETRY_SECONDS * self._reader.interval_seconds)
                finally:
                    self._client = None
            self._failures += 1
            while True:
                port = await _probe(self.target)
                # One late summary from a daemon that still listens is no silence.
                if port != "open" or self._failures > 1:
                    self._set_silence(reason, port)
                pause = _RETRY_SECONDS * (self._reader.interval_seconds if self.silence else 0.2)
                await asyncio.sleep(pause)
                if port in ("open", "unknown"):
                    break

    def _set_silence(self, reason: str, port: Port) -> None:
        if (reason, port) != (self.silence, self._port):
            self.silence, self._port = reason, port
            self._reader.notice()

    def _hear(self, summaries: tuple[Summary, ...], next_in_seconds: float) -> None:
        self._due_at, self._failures = time.monotonic() + next_in_seconds, 0
        if summaries != self.summaries or not self.heard:
            self.summaries, self.heard = summaries, True
            self._reader.notice()
        self._set_silence("", "unknown")

    async def _follow(self, client: QueryClient) -> str:
        """Until it fails. Returns why."""
        try:
            await self._stream(client)
        except ProtocolError as error:
            return str(error)
        finally:
            client.unfollow()

    async def _stream(self, client: QueryClient) -> NoReturn:
        reader, count = self._reader, 0
        interval, timeout = reader.interval_seconds, reader.deadline_seconds
        request = pb.FollowRequest(interval_seconds=interval, max_blocks=reader.max_blocks)
        client.follow(request)
        while True:
            self._take(await client.next_summaries(timeout), interval)
            timeout = interval + reader.slack_seconds
            if not count:
                self._told = None  # it may have been restarted
            self._start_telling()
            if count % _CLOCK_EVERY == 0 or count == 1 or not self.clock.is_known:
                await client.get_jobs(pb.GetJobsRequest(job=""), reader.slack_seconds + 1)
            if (interval, request.max_blocks) != (reader.interval_seconds, reader.max_blocks):
                interval = request.interval_seconds = reader.interval_seconds
                request.max_blocks = reader.max_blocks
                client.follow(request)
            count += 1
            await asyncio.sleep(_LEAST_GAP_SECONDS)

    def _take(self, message: pb.FollowResponse, interval: float) -> None:
        summaries = []
        for at, job in enumerate(message.jobs[:_MAX_JOBS]):
            unchanged = not job.outline and at < len(self.summaries)
            outline = self.summaries[at].outline if unchanged else _outline(job.outline)
            summaries.append(Summary(outline, job.alarm, job.uneven, job.records_lost))
            if job.groups and self.clock.is_known:
                sent_ns = message.unix_ns - self.clock.offset_ns
                self._reader.take_blocks(self, outline, job.groups, sent_ns)
        self._hear(tuple(summaries), interval)

    # Calls

    async def ask(self, request: pb.GetJobsRequest) -> pb.GetJobsResponse | None:
        """None if it gives no answer, and then `as_silent` says why."""
        deadline = time.monotonic() + self._reader.deadline_seconds
        while not (self.last_answer or self.silence):
            if client := self._client:
                try:
                    return await client.get_jobs(request, self._reader.deadline_seconds)
                except ProtocolError as error:
                    self.failure = str(error)
                    if self.failure not in (NO_CONNECTION, TOO_SLOW):
                        return None
                except asyncio.CancelledError:  # its channel was closed
                    pass
            # The stream is failing too, and the probe that follows will tell more.
            if time.monotonic() > deadline + (0 if self._client else _PROBE_SECONDS):
                return None
            await asyncio.sleep(0.05)
        return self.last_answer

    async def records(self, ranks: Sequence[int]) -> dict[int, list[Record]]:
        found, request = {}, pb.GetRecordsRequest(ranks=ranks)
        if client := self._client:
            with suppress(ProtocolError, asyncio.CancelledError):
                async for part in client.get_records(request, self._reader.deadline_seconds):
                    if part.rank in ranks:
                        found[part.rank] = unpack(part.records, list[Record])
        return found

    def tell(self, verdict: Verdict | None) -> None:
        """It gets the latest verdict now, or else once it answers again."""
        if verdict != self._verdict:
            self._verdict = verdict
            self._start_telling()

    @property
    def is_telling(self) -> bool:
        return self._telling is not None

    def _start_telling(self) -> None:
        if self._verdict is not self._told and not self._telling:
            self._telling = asyncio.ensure_future(self._tell())

    async def _tell(self) -> None:
        with suppress(ProtocolError, asyncio.CancelledError):
            while self._client and (verdict := self._verdict) and verdict is not self._told:
                request = pb.TellRequest(**verdict._asdict())
                await self._client.tell(request, self._reader.deadline_seconds)
                self._told = verdict
        self._telling = None
