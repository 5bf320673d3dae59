"""Tells the daemon while torchrun waits for other nodes, when the job has no ranks to do that."""

from __future__ import annotations

import os

from fr_agent.hook import hello, identity, pb, startup, stderr, threads
from fr_agent.hook.builtin import posix, time
from fr_agent.hook.channel import Channel, wait
from fr_agent.hook.guard import contained, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

_REPEAT_SECONDS = 0.3
_LAST_VERDICT_SECONDS = 4.0
_LAST_EXCHANGES = 8  # in which the daemon is to take the last message
_DEFAULT_PORT = 29400  # of the c10d rendezvous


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
                pb.Hello.stall_after(os.environ.get("FR_AGENT_STALL_AFTER", "")[:64]),
            ),
            b"" if since is None else pb.LaunchRequest.waiting_seconds(time.monotonic() - since),
            pb.LaunchRequest.nodes(self._nodes),
            pb.LaunchRequest.node_rank(self._node_rank),
        )
        return b"".join(parts)

    def _exchange(self, channel: Channel) -> None:
        channel.write()
        if wait(channel, -1, _REPEAT_SECONDS)[0]:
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


def attach(module: ModuleType) -> None:
    """To torch.distributed.launcher.api."""
    launches: list[_Launch] = []

    def begin(config: Any, *_: object, **__: object) -> None:
        launches[:] = [_Launch(config)]
        launches[0].wait()

    def end(failed: bool) -> None:
        while launches:
            launches.pop().end(failed)

    def waits(_agent: object, group: Any) -> _Launch | None:
        for launch in launches:
            launch.wait(group.spec.rdzv_handler)
        return launches[0] if launches else None

    def raised(_: None, error: BaseException) -> None:
        end(failed=type(error).__name__ == "ChildFailedError")

    wrap(module, "launch_agent", begin, lambda *_: end(failed=False), raised)
    with contained:
        agent = module.LocalElasticAgent
        wrap(agent, "_rendezvous", waits, lambda launch, _: launch and launch.joined())
