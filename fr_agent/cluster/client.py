"""Asks daemons for their jobs: all at once, and within a deadline."""

import logging
import resource
import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import grpc

from fr_agent.cluster import addresses
from fr_agent.cluster.addresses import Name
from fr_agent.config import Settings
from fr_agent.errors import AgentError, ProtocolError
from fr_agent.model import Group, Node, Record, Report, Snapshot
from fr_agent.text import MAX_WORLD_SIZE, unpack_ranks
from fr_agent.wire import security
from fr_agent.wire.packing import unpack
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceStub

_STALE_SECONDS = 10.0
_RESOLVE_SECONDS = 5.0
_SPARE_DESCRIPTORS = 192  # for look-ups, scrapes, pages and incident files
_REASONS = {
    grpc.StatusCode.UNAVAILABLE: "no connection",
    grpc.StatusCode.DEADLINE_EXCEEDED: "no answer in time",
    grpc.StatusCode.UNIMPLEMENTED: "what listens there is not an fr-agent daemon",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "it is too busy, or its answer is too large",
}
NO_TOKEN = "it needs a token, and none was given"
WRONG_TOKEN = "it refused the token"

log = logging.getLogger(__name__)


def _room_for(connections: int) -> int:
    """Raise the limit on open files as far as these need, and return how many of them fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(connections + _SPARE_DESCRIPTORS, hard))
    if limit > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(connections, max(limit - _SPARE_DESCRIPTORS, limit // 4))


def history_for(agents: int) -> int:
    """How many collectives to fetch for each rank and group: fewer from very many nodes."""
    return max(32, min(128, 65_536 // max(agents, 1)))


Part = tuple[int, list[Record], dict[str, Group]]  # one rank's


@dataclass
class Answer:
    address: str
    host: str
    snapshots: list[Snapshot]
    clock_offset_ns: int = 0  # its clock less ours
    clock_error_ns: int = 0
    reports: list[Report] = field(default_factory=list)
    gpu_status: str = ""


class _Agent:
    def __init__(self, label: str, channel: grpc.Channel) -> None:
        self.label, self.channel, self.stub = label, channel, QueryServiceStub(channel)
        self._clock: deque[tuple[int, int]] = deque(maxlen=16)
        self._times_ns: list[int] = []  # when the latest request was sent, and answered

    def ask(
        self, request: pb.GetJobsRequest, timeout: float, metadata: tuple[tuple[str, str], ...]
    ) -> None:
        times_ns = self._times_ns = [time.time_ns()]
        self._call = self.stub.GetJobs.future(request, timeout=timeout, metadata=metadata)
        self._call.add_done_callback(lambda _: times_ns.append(time.time_ns()))

    def read(self) -> Answer:
        response: pb.GetJobsResponse = self._call.result()
        sent_ns, received_ns = [*self._times_ns, time.time_ns()][:2]  # the callback may be late
        # Its clock was read between our two readings. The shortest round trip bounds it best.
        error = (received_ns - sent_ns) // 2
        self._clock.append((error, response.unix_ns - sent_ns - error))
        error, offset = min(self._clock)
        snapshots = unpack(response.snapshots, list[Snapshot])
        for snapshot in snapshots:
            if not snapshot.ended and response.unix_ns / 1e9 - snapshot.taken_at > _STALE_SECONDS:
                raise ProtocolError("it has stopped diagnosing")
            if not 0 < snapshot.world_size <= MAX_WORLD_SIZE:
                raise ProtocolError("its answer is malformed")
            for group in snapshot.groups.values():
                unpack_ranks(group.members)
        reports = unpack(response.reports, list[Report])
        return Answer(
            self.label, response.host, snapshots, offset, error, reports, response.gpu_status
        )


class Client:
    """Asks `settings.agents` or, without any, the daemon on this node's socket."""

    def __init__(self, settings: Settings) -> None:
        remote, local = settings.agents, Name(f"unix:{settings.socket}", 0)
        self._settings, self._names = settings, addresses.parse(remote) if remote else [local]
        token = security.token(settings) if remote else ""
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._credentials = security.client_credentials(settings) if remote else None
        self._agents: dict[Name, _Agent] = {}
        self._resolver = ThreadPoolExecutor(32, "resolve")
        self._lookups: dict[Name, tuple[float, Future[list[Name]]]] = {}
        self._resolved: dict[Name, list[Name]] = {}
        self._unasked = 0

    def close(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)
        while self._agents:
            self._agents.popitem()[1].channel.close()

    def _silent(self, agent: _Agent, error: grpc.RpcError) -> Node:
        code = error.code()
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return Node(agent.label, WRONG_TOKEN if self._metadata else NO_TOKEN)
        return Node(agent.label, _REASONS.get(code, f"the query failed with gRPC's {code.name}"))

    def _connect(self, name: Name, address: Name, label: str) -> _Agent:
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", 64 << 20),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.enable_http_proxy", 0),
        ]
        scheme = "" if not address.port else "ipv6:" if ":" in address.host else "ipv4:"
        if self._credentials and address.port:
            options.append(("grpc.ssl_target_name_override", self._settings.tls_name or name.host))
            channel = grpc.secure_channel(f"{scheme}{address}", self._credentials, options)
        else:
            channel = grpc.insecure_channel(f"{scheme}{address}", options)
        return _Agent(label, channel)

    def _refresh(self) -> list[Node]:
        """Follow the names' addresses, and return the daemons that cannot be asked."""
        now = time.monotonic()
        for name in self._names:
            began, lookup = self._lookups.get(name, (0.0, None))
            if lookup is None or (lookup.done() and now - began > _RESOLVE_SECONDS):
                self._lookups[name] = now, self._resolver.submit(addresses.resolve, name)
        unknown = [
            lookup for name, (_, lookup) in self._lookups.items() if name not in self._resolved
        ]
        wait(unknown, self._settings.agent_deadline)
        for name, (_, lookup) in self._lookups.items():
            if lookup.done() and not lookup.exception():
                self._resolved[name] = lookup.result()
        wanted = {
            address: (name, str(address if len(found) > 1 else name))
            for name, found in self._resolved.items()
            for address in found
        }
        unasked = [wanted.pop(address)[1] for address in self._beyond_limit(list(wanted))]
        for address in self._agents.keys() - wanted.keys():
            self._agents.pop(address).channel.close()
        for address in wanted.keys() - self._agents.keys():
            self._agents[address] = self._connect(wanted[address][0], address, wanted[address][1])
        unresolved = [str(name) for name in self._names if name not in self._resolved]
        return [
            *(Node(label, "its name does not resolve") for label in unresolved),
            *(Node(label, "not asked: `ulimit -Hn` is too low here") for label in unasked),
        ]

    def _beyond_limit(self, wanted: list[Name]) -> list[Name]:
        beyond = wanted[_room_for(len(wanted)) :]
        if beyond and len(beyond) != self._unasked:
            log.warning(
                "%d of %d daemons are not asked, because this process may open only %d files. "
                "Raise the hard limit (ulimit -Hn, or LimitNOFILE under systemd) to %d or more.",
                len(beyond),
                len(wanted),
                resource.getrlimit(resource.RLIMIT_NOFILE)[1],
                len(wanted) + _SPARE_DESCRIPTORS,
            )
        self._unasked = len(beyond)
        return beyond

    def jobs(
        self, stack_ranks: Collection[int] = (), own_view: bool = False, history: int = 0
    ) -> tuple[list[Answer], list[Node]]:
        """Every answer, and every daemon that gave none. `own_view` adds reports and all stacks."""
        silent = self._refresh()
        request = pb.GetJobsRequest(
            stack_ranks=stack_ranks,
            all_stacks=own_view,
            reports=own_view,
            history=max(history, history_for(len(self._agents))),
        )
        agents = [agent for _, agent in sorted(self._agents.items())]
        for agent in agents:
            agent.ask(request, self._settings.agent_deadline, self._metadata)
        answers = []
        for agent in agents:
            try:
                answers.append(agent.read())
            except grpc.RpcError as error:
                silent.append(self._silent(agent, error))
            except (ProtocolError, ValueError) as error:
                silent.append(Node(agent.label, str(error)))
        return answers, silent

    def records(self, job: str, all_epochs: bool) -> tuple[list[Part], list[Node]]:
        """Each rank's part of one job, and the daemons that could not give theirs."""
        answers, silent = self.jobs()
        chosen = _choose([s for answer in answers for s in answer.snapshots], job, silent)
        names = {a.address: s.job for a in answers for s in a.snapshots if id(s) in chosen}
        parts: list[Part] = []
        for agent in (agent for agent in self._agents.values() if agent.label in names):
            request = pb.GetRecordsRequest(job=names[agent.label], all_epochs=all_epochs)
            try:
                parts += [
                    (p.rank, unpack(p.records, list[Record]), unpack(p.groups, dict[str, Group]))
                    for p in agent.stub.GetRecords(request, timeout=60, metadata=self._metadata)
                ]
            except grpc.RpcError as error:
                silent.append(self._silent(agent, error))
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
