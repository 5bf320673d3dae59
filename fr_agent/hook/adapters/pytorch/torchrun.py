"""torchrun's own process. It reports while it waits for other nodes, as there are no ranks yet."""

from __future__ import annotations

import os

from fr_agent.hook.adapters.children import exit_notes
from fr_agent.hook.adapters.children.oom import OomKills
from fr_agent.hook.core import identity, startup, states, threads
from fr_agent.hook.core.adapter import ACTIVE, Adapter
from fr_agent.hook.core.builtin import posix, time
from fr_agent.hook.transport import descriptors, hello, pb, stderr
from fr_agent.hook.transport.channel import Channel, wait

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REPEAT_SECONDS = 0.3
_LAST_VERDICT_SECONDS = 4.0
_LAST_EXCHANGES = 8  # in which the daemon is to take the last message
_DEFAULT_PORT = 29400  # of the c10d rendezvous
_API = "torch.distributed.launcher.api"
_HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
_RENDEZVOUS = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"

adapter = Adapter(
    __name__,
    "Reports torchrun's wait for other nodes, its restarts, and the ranks that it stops",
    ran_on="PyTorch 2.9.1, 2.13.0, 2.14.1 and 2.16.0",
    misses="a node that never joins, and which ranks torchrun itself stopped",
)
_ATTEMPT = adapter.variable(
    "FR_AGENT_ATTEMPT", "Is the rendezvous round, which every node shares, unless the job sets it"
)
_STATE = adapter.variable(states.LAUNCHER_STATE, "Tells the ranks if this adapter is broken")


class _Launch:
    def __init__(self, config: Any) -> None:
        endpoint, static = config.rdzv_endpoint.strip(), config.rdzv_backend == "static"
        if not endpoint.rpartition(":")[2].isdigit():
            endpoint = f"{endpoint}:{_DEFAULT_PORT}"
        local = config.nproc_per_node
        self._who = who = identity.Identity(0, config.min_nodes * local, endpoint, local)
        if who.job == who.rendezvous and config.run_id not in (None, "", "none"):
            who.job = config.run_id
        on_a_file = config.rdzv_configs.get("store_type") == "file"
        who.store = endpoint if static or (config.rdzv_backend == "c10d" and not on_a_file) else ""
        self._nodes = config.min_nodes
        self._node_rank = int(config.rdzv_configs["rank"]) if static else None
        self._handler: Any = None
        self._rounds = 0
        self._waiting_since: float | None = None
        self._channel: Channel | None = None
        self._reporting: threads.Event | None = None
        self._over = self._printed = False

    def wait(self, handler: Any = None) -> None:
        self._handler = handler
        if self._nodes > 1:
            self._waiting_since = self._waiting_since or time.monotonic()
        if self._has_news() and (not self._reporting or self._reporting.is_set()):
            self._reporting = threads.start(self._report)

    def joined(self) -> None:
        self._waiting_since, self._printed = None, False
        self._rounds += 1

    def end(self, failed: bool) -> None:
        """After a crash no rank may be left to print the verdict."""
        deadline = time.monotonic() + _LAST_VERDICT_SECONDS * (failed and identity.prints())
        while self._channel and not self._printed and time.monotonic() < deadline:
            threads.sleep(0.05)
        self._over = True

    def _has_news(self) -> bool:
        return not self._over and (self._waiting_since is not None or identity.prints())

    def _request(self) -> bytes:
        since, number = self._waiting_since, self._rounds
        if holder := getattr(self._handler, "_state_holder", None):
            state = holder.state
            # A spare node waits beside a job that runs.
            since, number = None if state.complete else since, state.round
        self._who.attempt = f"rendezvous-{number}"
        parts = (
            pb.LaunchRequest.hello(
                hello.common(self._who),
                pb.Hello.token(f"launcher-{posix.getpid()}"),
                pb.Hello.launcher(f"{identity.namespace('pid')}-{posix.getpid()}"),
            ),
            b"" if since is None else pb.LaunchRequest.waiting_seconds(time.monotonic() - since),
            pb.LaunchRequest.nodes(self._nodes),
            pb.LaunchRequest.node_rank(self._node_rank),
        )
        return b"".join(parts)

    def _exchange(self, channel: Channel) -> None:
        channel.write()
        if wait(channel, -1, _REPEAT_SECONDS).answered:
            channel.read()
        while channel.texts:
            stderr.write(channel.texts.pop(0))
            self._printed = True

    def _report(self) -> None:
        while self._has_news():
            try:
                self._channel = channel = Channel(startup.socket_path, b"Launch")
                while self._has_news():
                    if not channel.queued_bytes:
                        channel.send(self._request())
                    self._exchange(channel)
                channel.send(self._request())
                channel.finish()
                for _ in range(_LAST_EXCHANGES):
                    self._exchange(channel)
            except OSError:
                pass  # the stream is over, or there is no daemon that knows launchers
            ended, self._channel = self._channel, None
            if ended:
                ended.close()
            threads.sleep(_REPEAT_SECONDS * self._has_news())


_launches: list[_Launch] = []


def _begin(config: Any, *_: object, **__: object) -> None:
    _launches[:] = [_Launch(config)]
    _launches[0].wait()


def _end(_: None, outcome: object) -> None:
    while _launches:
        _launches.pop().end(failed=type(outcome).__name__ == "ChildFailedError")


def _waits(_agent: object, group: Any) -> None:
    for launch in _launches:
        launch.wait(group.spec.rdzv_handler)


def _joined(*_: object) -> None:
    for launch in _launches:
        launch.joined()


def _count_oom_kills(*_: object, **__: object) -> None:
    if not exit_notes.oom_kills:
        exit_notes.oom_kills.append(OomKills(descriptors.read))
        _POLL.apply()


def _name_attempt(handler: Any, _result: object) -> None:
    if _ATTEMPT.is_made or _ATTEMPT.name not in os.environ:
        _ATTEMPT.set(str(handler._state_holder.state.round))


adapter.observe(
    _API,
    "launch_agent",
    "Learns the job. With `FR_AGENT_PRINT`, waits up to 4 s for the verdict on a failure",
    _begin,
    _end,
    _end,
)
adapter.observe(_API, "LocalElasticAgent._rendezvous", "Reports the wait", _waits, _joined)
adapter.observe(
    _RENDEZVOUS,
    "DynamicRendezvousHandler.next_rendezvous",
    "Learns the round",
    lambda handler: handler,
    _name_attempt,
)
adapter.observe(
    _HANDLER,
    "SubprocessHandler.close",
    "Notes that it stops a rank",
    lambda handler, *_, **__: exit_notes.stopping(handler.proc),
)
adapter.observe(_HANDLER, "SubprocessHandler.__init__", "Notes that ranks start", _count_oom_kills)
_POLL = adapter.observe(
    "subprocess",
    "Popen.poll",
    "From then on, reads the cgroup's count of OOM kills once a second",
    lambda *_: exit_notes.oom_kills[0].sample(),
    on_request=True,
)


@adapter.on(_API)
def _pass_state_on(_module: object) -> None:
    state, reason = adapter.state()
    if state != ACTIVE:
        _STATE.set("\n".join((adapter.name, state, reason, adapter.misses)))
