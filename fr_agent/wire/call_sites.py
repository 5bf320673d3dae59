"""Turns CallSites messages into the model, refusing what is out of bounds."""

import hashlib
from functools import lru_cache
from os.path import basename

from google.protobuf.message import DecodeError

from fr_agent.errors import ProtocolError
from fr_agent.model import CallSite, Splits
from fr_agent.wire import convert
from fr_agent.wire.messages import Issued
from fr_agent.wire.v1 import ingest_pb2 as pb

MAX_SITE_BYTES = 32_768
MAX_SPLITS = 1024  # in one message, and members of each


@lru_cache(maxsize=2048)
def _site(data: bytes) -> tuple[int, CallSite]:
    if len(data) > MAX_SITE_BYTES:
        raise ProtocolError(f"a call site may have at most {MAX_SITE_BYTES} bytes")
    try:
        message = pb.CallSite.FromString(data)
    except DecodeError as error:
        raise ProtocolError("a call site is not a CallSite") from error
    root = message.root if message.HasField("root") else None
    frames = convert.frames(message.frames)
    site = CallSite(convert.name(message.op), frames, root, convert.name(message.operator))
    lines = [(frame.function, basename(frame.file), frame.line) for frame in frames]
    digest = hashlib.blake2b(repr((site.op, lines, root, site.operator)).encode(), digest_size=6)
    return int.from_bytes(digest.digest(), "big") or 1, site


def seqs(message: pb.CallSites | pb.Arrivals) -> list[int]:
    if not message.seqs:
        return [0] * len(message.issued_unix_ns)
    return convert.times(message.seqs, message.issued_unix_ns)[0]


def issued(message: pb.CallSites) -> list[Issued]:
    times, indices = convert.times(message.issued_unix_ns, message.indices)
    if max(indices, default=-1) >= len(message.sites) or len(message.sites) > len(times):
        raise ProtocolError("each call needs a site, and each site a call")
    sites = list(map(_site, message.sites))
    calls = zip(seqs(message), times, indices, strict=True)
    return [Issued(seq, at, *sites[index]) for seq, at, index in calls]


def splits(message: pb.CallSites) -> dict[int, Splits]:
    """By the time of issue."""
    listed = message.splits
    if len(listed) > MAX_SPLITS or any(len(each.sent) > MAX_SPLITS for each in listed):
        raise ProtocolError(f"there may be at most {MAX_SPLITS} splits, of as many members")
    return {
        each.issued_unix_ns: Splits(*map(tuple, convert.times(each.sent, each.expected)))
        for each in listed
    }
