"""What an operation asks for, in one vocabulary, and what its members must agree on."""

import math
import re
import sys
from functools import lru_cache

from fr_agent.model import ANY_PEER, Call, CallKind

Sizes = tuple[tuple[int, ...], ...]

_FAMILIES = {
    "allreduce": "all_reduce",
    "sparseallreduce": "all_reduce",
    "allreducebarrier": "barrier",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "recvanysource": "recv",
}
_VARIANT = re.compile(r"(intotensor|tensor|base|single|oop|coalesced)+$")
_PEER = re.compile(r"(?:->|<-)(\d{1,7})$")
_BITS = re.compile(r"\d+")
_DTYPES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_MAX_BYTES = 1 << 62


def _family(name: str) -> str:
    plain = name.rpartition(":")[2].partition(" ")[0]
    squeezed = plain.replace("_", "").lower()
    stem = _VARIANT.sub("", squeezed) or squeezed
    known = stem in ("broadcast", "reduce", "gather", "scatter")
    return _FAMILIES.get(stem, stem if known else plain)


@lru_cache(maxsize=4096)
def _apart_from_sizes(name: str, recorded_dtype: str) -> tuple[str, CallKind, int, str, int]:
    """The operation, its kind, its peer, its element type, and the bytes of an element."""
    op = _family(name)
    kind: CallKind = "send" if op == "send" else "recv" if op == "recv" else "collective"
    peer = int(found[1]) if (found := _PEER.search(name)) else ANY_PEER
    dtype = _DTYPES.get(recorded_dtype, recorded_dtype.lower())
    width = max(int(bits[0][:3]) // 8, 1) if (bits := _BITS.search(dtype)) else 1
    return op, kind, peer, dtype, width


def _elements(sizes: Sizes) -> int:
    return min(sum(map(math.prod, sizes)), _MAX_BYTES)


def op_of(signature: str) -> str:
    """The operation that one of `make_call`'s signatures begins with."""
    return signature.partition(" ")[0]


def make_call(
    name: str,
    inputs: Sizes,
    outputs: Sizes,
    input_dtypes: tuple[str, ...],
    output_dtypes: tuple[str, ...],
    peer: int | None = None,
) -> Call:
    dtypes = input_dtypes or output_dtypes
    op, kind, named_peer, dtype, width = _apart_from_sizes(name, dtypes[0] if dtypes else "")
    elements = _elements(inputs or outputs)
    if op in ("all_reduce", "reduce", "reduce_scatter", "broadcast") and (inputs or outputs):
        signature = f"{op} of {elements} {dtype}"
    elif op == "all_gather" and outputs:
        # Contributions may be uneven, but every rank receives them all.
        signature = f"{op} of {_elements(outputs)} {dtype}"
    elif op == "coalesced":
        signature = ""  # a rank that was read in the middle of the batch shows a member instead
    else:
        # The sizes of an all_to_all differ by rank, and only the root of a gather or scatter has
        # the whole. An empty share may be of any type, so the type proves nothing either.
        signature = op
    return Call(
        op,
        name,
        kind,
        sys.intern(signature.rstrip()),
        named_peer if peer is None else peer,
        min(elements * width, _MAX_BYTES),
        inputs,
        outputs,
        input_dtypes,
        output_dtypes,
    )
