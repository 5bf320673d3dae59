"""QueryService: snapshots and records, for `status`, `watch` and `dump`."""

import socket
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence

import grpc
from msgspec.structs import replace

from fr_agent.context import Context
from fr_agent.model import Finding, JobState, Progress, Rank, Snapshot
from fr_agent.store.recorder_log import tail
from fr_agent.store.registry import Registry
from fr_agent.wire.packing import pack
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceServicer

SERVICE = pb.DESCRIPTOR.services_by_name["QueryService"].full_name
MAX_SAMPLED_WORLD = 512  # beyond it, a rank on a stream sends its `samples` only when asked
_MOVING_SECONDS = 0.5
_HISTORY_BEFORE = 16  # collectives kept from before the first one that matters


def _is_moving(rank: Rank) -> bool:
    still = max(rank.still_seconds, rank.main_still_seconds, rank.main_idle_seconds)
    waits = rank.pending or rank.call or any(p.unrecorded for p in rank.progress.values())
    return rank.status == "running" and still < _MOVING_SECONDS and not (waits or rank.errors)


def _first_positions(snapshot: Snapshot, findings: Sequence[Finding]) -> dict[str, int]:
    """By group: the oldest collective that is unfinished here, or that a finding points at."""
    pending = (record for rank in snapshot.ranks.values() for record in rank.pending)
    places = [(r.group, r.seq) for r in pending if r.call.kind == "collective"]
    found = (f.evidence.position for f in findings if f.severity == "critical")
    places += [(at.group, at.seq) for at in found if at and at.seq]
    return dict(sorted(places, reverse=True))


def _trim_history(rank: Rank, length: int, first: Mapping[str, int]) -> dict[str, Progress]:
    trimmed = {}
    stalls = (progress.stalled_seconds for progress in rank.progress.values())
    still = rank.exit or rank.errors or max([rank.still_seconds, *stalls]) >= _MOVING_SECONDS
    for key, progress in rank.progress.items():
        seqs = progress.history.seqs
        needed = len(seqs) - bisect_left(seqs, first[key] - _HISTORY_BEFORE) if key in first else 0
        history, splits = tail(progress.history, max(length, needed)), progress.splits
        trimmed[key] = replace(progress, history=history, splits=splits if still else {})
    return trimmed


def compact(
    snapshot: Snapshot, request: pb.GetJobsRequest, findings: Sequence[Finding] = ()
) -> Snapshot:
    """Leaves out what no rule reads. tests/test_agreement.py checks that no finding changes."""
    findings = [finding for finding in findings if not finding.resolved_at]
    wanted = {
        *request.stack_ranks,
        *(n for f in findings for n in f.culprit_ranks + f.suspect_ranks),
    }
    first, ranks = _first_positions(snapshot, findings), {}
    for number, whole in snapshot.ranks.items():
        rank = ranks[number] = replace(whole, progress=_trim_history(whole, request.history, first))
        if request.all_stacks or number in wanted:
            continue
        if _is_moving(rank):
            rank.threads, rank.workers = tuple(t for t in rank.threads if t.main), ()
        if snapshot.world_size > MAX_SAMPLED_WORLD and rank.last and rank.last.streamed:
            rank.samples = ()
    histories = (progress.history for rank in ranks.values() for progress in rank.progress.values())
    used = set().union(*(history.sites for history in histories))
    sites = {id: site for id, site in snapshot.sites.items() if id in used}
    return replace(snapshot, ranks=ranks, sites=sites)


class Query(QueryServiceServicer):
    def __init__(
        self, jobs: Registry, states: Callable[[], Sequence[JobState]], context: Context
    ) -> None:
        self._jobs, self._states, self._context = jobs, states, context

    def GetJobs(self, request: pb.GetJobsRequest, call: grpc.ServicerContext) -> pb.GetJobsResponse:
        states = self._states()
        return pb.GetJobsResponse(
            host=socket.gethostname(),
            snapshots=pack([compact(s.snapshot, request, s.report.findings) for s in states]),
            reports=pack([state.report for state in states if request.reports]),
            gpu_status=self._context.gpus.text,
            unix_ns=time.time_ns(),
        )

    def GetRecords(
        self, request: pb.GetRecordsRequest, call: grpc.ServicerContext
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
            call.abort(grpc.StatusCode.NOT_FOUND, known)
        for rank, its in records.items():
            yield pb.GetRecordsResponse(rank=rank, records=pack(its), groups=pack(groups[rank]))
