"""Asks daemons for their jobs: all at once, and within a deadline."""

import time
from collections.abc import Collection

import grpc

from fr_agent.cluster.agents import Agents
from fr_agent.cluster.answer import MAX_ANSWER_BYTES, Answer, Clock, read
from fr_agent.cluster.target import Target
from fr_agent.config import Settings
from fr_agent.errors import AgentError, ProtocolError
from fr_agent.model import Group, Node, Record, Snapshot
from fr_agent.wire.factored import Expander
from fr_agent.wire.packing import MAX_UNPACKED_BYTES, unpack
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceStub

Part = tuple[int, list[Record], dict[str, Group]]  # one rank's


def history_for(agents: int) -> int:
    """How many collectives to fetch for each rank and group: fewer from very many nodes."""
    return max(32, min(128, 65_536 // max(agents, 1)))


class _Agent:
    def __init__(self, target: Target) -> None:
        if target.credentials:
            self.channel = grpc.secure_channel(target.uri, target.credentials, target.options)
        else:
            self.channel = grpc.insecure_channel(target.uri, target.options)
        self.target, self.stub, self._clock = target, QueryServiceStub(self.channel), Clock()
        self._times_ns: list[int] = []  # when the latest request was sent, and answered

    def ask(self, request: pb.GetJobsRequest, timeout: float) -> None:
        times_ns, metadata = [time.time_ns()], self.target.metadata
        self._call = self.stub.GetJobs.future(request, timeout=timeout, metadata=metadata)
        self._call.add_done_callback(lambda _: times_ns.append(time.time_ns()))
        self._times_ns = times_ns

    def read(self, label: str, expander: Expander, max_bytes: int) -> Answer:
        response: pb.GetJobsResponse = self._call.result()
        sent_ns, received_ns = [*self._times_ns, time.time_ns()][:2]  # the callback may be late
        self._clock.note(response.unix_ns, received_ns, sent_ns)
        return read(label, response, self._clock, expander, max_bytes)


class Client:
    """For a command that asks once. `watch` and a job's leader follow daemons through a Fleet."""

    def __init__(self, settings: Settings) -> None:
        self._names, self._deadline = Agents(settings), settings.agent_deadline
        self._agents: dict[str, _Agent] = {}

    def close(self) -> None:
        self._names.close()
        while self._agents:
            self._agents.popitem()[1].channel.close()

    def jobs(
        self, stack_ranks: Collection[int] = (), own_view: bool = False, history: int = 0
    ) -> tuple[list[Answer], list[Node]]:
        """Every answer, and every daemon that gave none. `own_view` adds reports and all stacks."""
        targets, unasked = self._names.current()
        request = pb.GetJobsRequest(
            stack_ranks=stack_ranks,
            all_stacks=own_view,
            reports=own_view,
            history=max(history, history_for(len(targets))),
            factored=True,
        )
        for label, target in targets.items():
            self._agents[label] = self._agents.get(label) or _Agent(target)
            self._agents[label].ask(request, self._deadline + len(targets) / 1000)
        max_bytes = MAX_UNPACKED_BYTES if own_view else MAX_ANSWER_BYTES
        answers, silent, expander = [], list(unasked), Expander()
        for label, target in targets.items():
            try:
                answers.append(self._agents[label].read(label, expander, max_bytes))
            except grpc.RpcError as error:
                silent.append(Node(label, target.reason(error)))
            except ProtocolError as error:
                silent.append(Node(label, str(error)))
        return answers, silent

    def records(self, job: str, all_epochs: bool) -> tuple[list[Part], list[Node]]:
        """Each rank's part of one job, and the daemons that could not give theirs."""
        answers, silent = self.jobs()
        chosen = _choose([s for a in answers for s in a.snapshots if s.ranks], job, silent)
        names = {a.address: s.job for a in answers for s in a.snapshots if id(s) in chosen}
        parts: list[Part] = []
        for label, name in names.items():
            agent, request = self._agents[label], pb.GetRecordsRequest(job=name)
            request.all_epochs = all_epochs
            try:
                parts += [
                    (p.rank, unpack(p.records, list[Record]), unpack(p.groups, dict[str, Group]))
                    for p in agent.stub.GetRecords(
                        request, timeout=60, metadata=agent.target.metadata
                    )
                ]
            except grpc.RpcError as error:
                silent.append(Node(label, agent.target.reason(error)))
        return parts, silent


def _choose(snapshots: list[Snapshot], name: str, silent: list[Node]) -> set[int]:
    """The ids of the snapshots of one job's latest attempt."""
    if not snapshots:
        if silent:
            raise AgentError(f"cannot reach {silent[0].address}: {silent[0].reason}")
        raise AgentError("there is no job to dump", "See `fr-agent status`.")
    named = [s for s in snapshots if name in ("", s.job)]
    fitting = [s for s in named if not s.ended] or named
    if len({s.job for s in fitting}) != 1:
        known = ", ".join(sorted({s.job for s in snapshots}))
        raise AgentError(f"cannot tell which job to dump: name one of {known}", "Use --job.")
    latest = max(fitting, key=lambda snapshot: snapshot.started_at)
    return {
        id(s) for s in fitting if (s.attempt, s.world_size) == (latest.attempt, latest.world_size)
    }
