"""Where a daemon listens, and what a call to it needs."""

import resource
from typing import NamedTuple

import grpc

from fr_agent.cluster.addresses import Address

SPARE_DESCRIPTORS = 192  # for look-ups, scrapes, pages and incident files


class Endpoint(NamedTuple):
    address: Address
    metadata: tuple[tuple[str, str], ...] = ()
    credentials: grpc.ChannelCredentials | None = None
    tls_name: str = ""

    @property
    def uri(self) -> str:
        address = self.address
        return f"{'' if not address.port else 'ipv6:' if ':' in address.host else 'ipv4:'}{address}"


def room_for(connections: int) -> int:
    """Raise the limit on open files as far as these need, and return how many of them fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(connections + SPARE_DESCRIPTORS, hard))
    if limit > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return min(connections, max(limit - SPARE_DESCRIPTORS, limit // 4))
