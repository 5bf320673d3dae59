"""QueryService: snapshots and records, for `status`, `watch` and `dump`."""

import hmac
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from msgspec.structs import replace

from fr_agent.health import Health
from fr_agent.model import JobState, Rank, Snapshot
from fr_agent.store.recorder_log import shorten
from fr_agent.store.registry import Registry
from fr_agent.wire.packing import pack
from fr_agent.wire.v1 import query_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["QueryService"].full_name
_BRIEF_FRAMES = 4  # enough to tell whether a rank is inside a communication call


def _brief(rank: Rank, history: int, stacks: bool) -> Rank:
    rank = replace(rank, progress=shorten(rank.progress, history))
    if stacks or rank.status == "ended":
        return rank
    threads = tuple(replace(t, frames=t.frames[:_BRIEF_FRAMES]) for t in rank.threads)
    return replace(rank, threads=threads, workers=(), samples=())


def compact(snapshot: Snapshot, request: pb.GetJobsRequest) -> Snapshot:
    wanted = set(request.stack_ranks)
    ranks = {
        number: _brief(rank, request.history, request.all_stacks or number in wanted)
        for number, rank in snapshot.ranks.items()
    }
    return replace(snapshot, ranks=ranks)


class Query:
    def __init__(
        self,
        jobs: Registry,
        states: Callable[[], Sequence[JobState]],
        gpu_status: Callable[[], str],
        health: Health,
    ) -> None:
        self._jobs, self._states, self._gpu_status, self._health = jobs, states, gpu_status, health

    def handler(self, token: str = "") -> grpc.GenericRpcHandler:
        def admit(context: grpc.ServicerContext) -> None:
            given = dict(context.invocation_metadata() or ()).get("authorization", "")
            if token and not hmac.compare_digest(str(given).encode(), f"Bearer {token}".encode()):
                self._health.add("queries_refused")
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

        def get_jobs(
            request: pb.GetJobsRequest, context: grpc.ServicerContext
        ) -> pb.GetJobsResponse:
            admit(context)
            return self._get_jobs(request)

        def get_records(
            request: pb.GetRecordsRequest, context: grpc.ServicerContext
        ) -> Iterator[pb.GetRecordsResponse]:
            admit(context)
            return self._get_records(request, context)

        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetJobs": grpc.unary_unary_rpc_method_handler(
                get_jobs, pb.GetJobsRequest.FromString, pb.GetJobsResponse.SerializeToString
            ),
            "GetRecords": grpc.unary_stream_rpc_method_handler(
                get_records,
                pb.GetRecordsRequest.FromString,
                pb.GetRecordsResponse.SerializeToString,
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _get_jobs(self, request: pb.GetJobsRequest) -> pb.GetJobsResponse:
        states = self._states()
        return pb.GetJobsResponse(
            host=socket.gethostname(),
            snapshots=pack([compact(state.snapshot, request) for state in states]),
            reports=pack([state.report for state in states if request.reports]),
            gpu_status=self._gpu_status(),
            unix_ns=time.time_ns(),
        )

    def _get_records(
        self, request: pb.GetRecordsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.GetRecordsResponse]:
        with self._jobs.lock:
            latest = {run.name: run for run in self._jobs.attempts}
            running = {name: run for name, run in latest.items() if run.ended_at is None} or latest
            run = latest.get(request.job) if request.job else None
            if not request.job and len(running) == 1:
                (run,) = running.values()
            records = run.records(request.all_epochs) if run else {}
            groups = {rank: p.records.groups for rank, p in run.processes.items()} if run else {}
        if run is None:
            known = f"name one of {', '.join(latest)}" if latest else "this daemon has no job"
            context.abort(grpc.StatusCode.NOT_FOUND, known)
        for rank, its in records.items():
            yield pb.GetRecordsResponse(rank=rank, records=pack(its), groups=pack(groups[rank]))
