"""A daemon's real query service on loopback, over snapshots that a test gives it."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from msgspec.structs import replace

from fr_agent.cluster.digest import fault_digest_of
from fr_agent.cluster.local_jobs import LocalJob, LocalJobs
from fr_agent.context import Context
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.model import JobState
from fr_agent.server.query import Query
from fr_agent.store.registry import Registry
from fr_agent.wire.v1.query_pb2_grpc import add_QueryServiceServicer_to_server


class FakeNode(Query):
    """Override a method to make it misbehave."""

    def __init__(self, *snapshots):
        self.local_jobs, self.asked = LocalJobs(), 0
        super().__init__(Registry(0), self.local_jobs, Context())
        self.show(*snapshots)
        self._server = grpc.server(ThreadPoolExecutor(8))
        add_QueryServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def show(self, *snapshots):
        parts = {}
        for key, snapshot in enumerate(snapshots):
            diagnosis = diagnose(snapshot, snapshot.taken_at, Thresholds())
            fresh = replace(snapshot, taken_at=time.time() + 3600)
            parts[key] = LocalJob(
                JobState(fresh, diagnosis.report), fault_digest_of(fresh, diagnosis), False
            )
        self.local_jobs.publish(parts)

    def GetJobs(self, request, call):
        self.asked += bool(request.history)
        return super().GetJobs(request, call)

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
