"""The operation in which a peer's failure reached a rank, whose record may not say so."""

from typing import NamedTuple

from fr_agent.diagnose.state import errors
from fr_agent.diagnose.state.failure import suffered
from fr_agent.model import Rank, Record


class FailedOperation(NamedTuple):
    record: Record
    timed_out: bool


def failed_operation(rank: Rank) -> FailedOperation | None:
    """Gloo retires an operation that failed as it does any other, and NCCL leaves it pending."""
    nature = suffered(rank) if rank.errors or rank.pending else None
    record = rank.pending[0] if rank.pending else rank.last
    if nature is None or record is None or record.state in ("completed", "abandoned"):
        return None
    timed_out = nature is errors.Nature.TIMEOUT
    issued_at = (record.created_ns - rank.clock_offset_ns) / 1e9
    since = [error for error in rank.errors if error.at >= issued_at]
    if (rank.errors and not since) or any(map(errors.is_store_timeout, since)):
        return None
    return FailedOperation(record, timed_out)
