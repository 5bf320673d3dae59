"""The gRPC client of one daemon's QueryService. It is used only on the background loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from fr_agent.cluster.answer import Clock
from fr_agent.cluster.endpoint import Endpoint
from fr_agent.errors import ProtocolError
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceStub

T = TypeVar("T")

CALLS_PER_SECOND = 1000  # by which deadlines grow with the number of daemons
NO_TOKEN = "it needs a token, and none was given"
WRONG_TOKEN = "it refused the token"
NO_CONNECTION = "no connection"
TOO_SLOW = "no answer in time"

_REASONS = {
    grpc.StatusCode.UNAVAILABLE: NO_CONNECTION,
    grpc.StatusCode.DEADLINE_EXCEEDED: TOO_SLOW,
    grpc.StatusCode.UNIMPLEMENTED: "it is no fr-agent daemon, or is too old and must be upgraded",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "it is too busy, or its answer is too large",
}
_OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
)


def _checked(message: object, kind: type[T]) -> T:
    """gRPC gives None for a message that it cannot decode."""
    if not isinstance(message, kind):
        raise ProtocolError("its answer is malformed")
    return message


class QueryClient:
    """A call that fails raises ProtocolError, whose text is the reason to show to the user."""

    def __init__(self, endpoint: Endpoint, clock: Clock | None = None) -> None:
        if endpoint.credentials:
            options = (*_OPTIONS, ("grpc.ssl_target_name_override", endpoint.tls_name))
            self._channel = grpc.aio.secure_channel(endpoint.uri, endpoint.credentials, options)
        else:
            self._channel = grpc.aio.insecure_channel(endpoint.uri, _OPTIONS)
        self._stub, self._metadata = QueryServiceStub(self._channel), endpoint.metadata
        self._stream: Any = None  # the generated stubs have no types
        self.clock = clock or Clock()

    async def aclose(self) -> None:
        await self._channel.close()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except asyncio.TimeoutError:
            raise ProtocolError(TOO_SLOW) from None
        except grpc.RpcError as error:
            code = error.code()
            if code == grpc.StatusCode.UNAUTHENTICATED:
                raise ProtocolError(WRONG_TOKEN if self._metadata else NO_TOKEN) from None
            reason = _REASONS.get(code, f"the query failed with gRPC's {code.name}")
            raise ProtocolError(reason) from None

    async def get_jobs(self, request: pb.GetJobsRequest, timeout: float) -> pb.GetJobsResponse:
        asked_ns = time.time_ns()
        with self._explaining_errors():
            message = await self._stub.GetJobs(request, timeout=timeout, metadata=self._metadata)
        response = _checked(message, pb.GetJobsResponse)
        self.clock.note(response.unix_ns, time.time_ns(), asked_ns)
        return response

    async def get_records(
        self, request: pb.GetRecordsRequest, timeout: float
    ) -> AsyncIterator[pb.GetRecordsResponse]:
        with self._explaining_errors():
            call = self._stub.GetRecords(request, timeout=timeout, metadata=self._metadata)
            async for message in call:
                yield _checked(message, pb.GetRecordsResponse)

    def follow(self, request: pb.FollowRequest) -> None:
        """Open the stream that `next_summaries` reads, in place of any earlier one."""
        self.unfollow()
        self._stream = self._stub.Follow(request, metadata=self._metadata)

    def unfollow(self) -> None:
        if self._stream:
            self._stream.cancel()

    async def next_summaries(self, timeout: float) -> pb.FollowResponse:
        with self._explaining_errors():
            message = await asyncio.wait_for(self._stream.read(), timeout)
        if message is grpc.aio.EOF:
            raise ProtocolError(NO_CONNECTION)
        response = _checked(message, pb.FollowResponse)
        self.clock.note(response.unix_ns, time.time_ns())
        return response

    async def introduce(self, request: pb.IntroduceRequest, timeout: float) -> None:
        with self._explaining_errors():
            await self._stub.Introduce(request, timeout=timeout, metadata=self._metadata)

    async def tell(self, request: pb.TellRequest, timeout: float) -> None:
        with self._explaining_errors():
            await self._stub.Tell(request, timeout=timeout, metadata=self._metadata)
