"""QueryService: snapshots, summaries and records for readers, and calls between a job's nodes."""

import threading
import time
from collections.abc import Hashable, Iterator, Mapping

import grpc

from fr_agent.context import Context
from fr_agent.errors import ProtocolError
from fr_agent.health import Count
from fr_agent.server.summaries import Summaries
from fr_agent.store.answers import answer
from fr_agent.store.board import Board, Meeting, Part
from fr_agent.store.registry import Registry
from fr_agent.wire.packing import pack
from fr_agent.wire.security import JOB_SECRET
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceServicer

SERVICE = pb.DESCRIPTOR.services_by_name["QueryService"].full_name
MAX_FOLLOWERS = 48  # each takes a thread
_MAX_BLOCKS = 256
_INTERVAL_SECONDS = 0.25, 60.0
_LEAST_GAP_SECONDS = 0.05


class Query(QueryServiceServicer):
    def __init__(self, jobs: Registry, board: Board, context: Context) -> None:
        self._jobs, self._board, self._context = jobs, board, context
        self._followers = threading.BoundedSemaphore(MAX_FOLLOWERS)

    def _meeting(self, call: grpc.ServicerContext) -> Meeting:
        meeting = self._board.meeting(str(dict(call.invocation_metadata()).get(JOB_SECRET, "")))
        if meeting is None:
            self._context.health.add(Count.queries_refused)
            call.abort(grpc.StatusCode.UNAUTHENTICATED, "no job here has that secret")
        return meeting

    def _scope(self, call: grpc.ServicerContext) -> Meeting | None:
        """The one job that a call may see, or None if it may see all."""
        return self._meeting(call) if JOB_SECRET in dict(call.invocation_metadata()) else None

    def _parts(self, scope: Meeting | None) -> Mapping[Hashable, Part]:
        return {k: p for k, p in self._board.parts.items() if scope is None or k is scope.key}

    def GetJobs(self, request: pb.GetJobsRequest, call: grpc.ServicerContext) -> pb.GetJobsResponse:
        parts = list(self._parts(self._scope(call)).values())
        if request.HasField("job"):
            parts = [part for part in parts if part.state.snapshot.name == request.job]
        response = answer(parts, request)
        response.gpu_status = self._context.gpus.text
        return response

    def Follow(
        self, request: pb.FollowRequest, call: grpc.ServicerContext
    ) -> Iterator[pb.FollowResponse]:
        shortest, longest = _INTERVAL_SECONDS
        interval = min(longest, max(shortest, request.interval_seconds))
        summaries, news = Summaries(min(request.max_blocks, _MAX_BLOCKS)), None
        if not self._followers.acquire(blocking=False):
            call.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"over {MAX_FOLLOWERS} readers")
        try:
            while call.is_active():
                news, scope = self._board.wait(news, interval), self._scope(call)
                yield summaries.next(self._parts(scope), time.time_ns())
                time.sleep(_LEAST_GAP_SECONDS)
        finally:
            self._followers.release()

    def Introduce(
        self, request: pb.IntroduceRequest, call: grpc.ServicerContext
    ) -> pb.IntroduceResponse:
        try:
            self._meeting(call).take_introduction(request)
        except ProtocolError as error:
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])
        return pb.IntroduceResponse()

    def Tell(self, request: pb.TellRequest, call: grpc.ServicerContext) -> pb.TellResponse:
        try:
            self._meeting(call).take_verdict(request)
        except ProtocolError as error:
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:500])
        return pb.TellResponse()

    def GetRecords(
        self, request: pb.GetRecordsRequest, call: grpc.ServicerContext
    ) -> Iterator[pb.GetRecordsResponse]:
        scope = self._scope(call)
        with self._jobs.lock:
            allowed = (run for run in self._jobs.attempts if scope is None or run is scope.key)
            latest = {run.name: run for run in allowed}
            running = {name: run for name, run in latest.items() if run.ended_at is None} or latest
            run = latest.get(request.job) if request.job else None
            if not request.job and len(running) == 1:
                (run,) = running.values()
            processes = run.processes.items() if run else ()
            found = [
                (rank, process.records.ordered(request.all_epochs), process.records.groups)
                for rank, process in processes
                if not request.ranks or rank in request.ranks
            ]
        if run is None:
            known = f"name one of {', '.join(latest)}" if latest else "this daemon has no job"
            call.abort(grpc.StatusCode.NOT_FOUND, known)
        for rank, records, groups in found:
            yield pb.GetRecordsResponse(rank=rank, records=pack(records), groups=pack(groups))
