"""Where a daemon listens, what a call to it needs, and what a failed call means."""

import resource
from typing import NamedTuple

import grpc

from fr_agent.cluster.addresses import Name

NO_TOKEN = "it needs a token, and none was given"
WRONG_TOKEN = "it refused the token"
NO_CONNECTION = "no connection"
TOO_SLOW = "no answer in time"
SPARE_DESCRIPTORS = 192  # for look-ups, scrapes, pages and incident files

_REASONS = {
    grpc.StatusCode.UNAVAILABLE: NO_CONNECTION,
    grpc.StatusCode.DEADLINE_EXCEEDED: TOO_SLOW,
    grpc.StatusCode.UNIMPLEMENTED: "it is no fr-agent daemon, or is too old and must be upgraded",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "it is too busy, or its answer is too large",
}


class Target(NamedTuple):
    address: Name
    metadata: tuple[tuple[str, str], ...] = ()
    credentials: grpc.ChannelCredentials | None = None
    tls_name: str = ""

    @property
    def uri(self) -> str:
        address = self.address
        return f"{'' if not address.port else 'ipv6:' if ':' in address.host else 'ipv4:'}{address}"

    @property
    def options(self) -> list[tuple[str, int | str]]:
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", 64 << 20),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.enable_http_proxy", 0),
            ("grpc.http2.bdp_probe", 0),
            ("grpc.use_local_subchannel_pool", 1),  # so that a new channel is a new connection
        ]
        return options + [("grpc.ssl_target_name_override", self.tls_name)] * bool(self.credentials)

    def reason(self, error: grpc.RpcError) -> str:
        code = error.code()
        if code == grpc.StatusCode.UNAUTHENTICATED:
            return WRONG_TOKEN if self.metadata else NO_TOKEN
        return _REASONS.get(code, f"the query failed with gRPC's {code.name}")


def room_for(connections: int) -> int:
    """Raise the limit on open files as far as these need, and return how many of them fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(connections + SPARE_DESCRIPTORS, hard))
    if limit > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(connections, max(limit - SPARE_DESCRIPTORS, limit // 4))
