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


@lru_cache(maxsize=1024)
def _family(name: str) -> str:
    plain = name.rpartition(":")[2].partition(" ")[0]
    squeezed = plain.replace("_", "").lower()
    stem = _VARIANT.sub("", squeezed) or squeezed
    known = stem in ("broadcast", "reduce", "gather", "scatter")
    return _FAMILIES.get(stem, stem if known else plain)


def _elements(sizes: Sizes) -> int:
    return min(sum(map(math.prod, sizes)), _MAX_BYTES)


def _dtype(dtypes: tuple[str, ...]) -> str:
    return _DTYPES.get(dtypes[0], dtypes[0].lower()) if dtypes else ""


@lru_cache(maxsize=1024)
def _width(dtype: str) -> int:
    return max(int(bits[0][:3]) // 8, 1) if (bits := _BITS.search(dtype)) else 1


def _signature(op: str, inputs: Sizes, outputs: Sizes, dtype: str) -> str:
    if op == "coalesced":
        return ""  # a rank that was read in the middle of the batch shows a member instead
    if op in ("all_reduce", "reduce", "reduce_scatter", "broadcast"):
        sizes = inputs or outputs
    elif op == "all_gather":
        sizes = outputs  # contributions may be uneven, but every rank receives them all
    else:
        # The sizes of an all_to_all differ by rank, and only the root of a gather or scatter has
        # the whole. An empty share may be of any type, so the type proves nothing either.
        return op
    return f"{op} of {_elements(sizes)} {dtype}".rstrip() if sizes else op


def make_call(
    name: str,
    inputs: Sizes,
    outputs: Sizes,
    input_dtypes: tuple[str, ...],
    output_dtypes: tuple[str, ...],
    peer: int | None = None,
) -> Call:
    op = _family(name)
    kind: CallKind = "send" if op == "send" else "recv" if op == "recv" else "collective"
    if peer is None:
        peer = int(found[1]) if (found := _PEER.search(name)) else ANY_PEER
    dtype = _dtype(input_dtypes or output_dtypes)
    return Call(
        op=op,
        name=name,
        kind=kind,
        signature=sys.intern(_signature(op, inputs, outputs, dtype)),
        peer=peer,
        nbytes=min(_elements(inputs or outputs) * _width(dtype), _MAX_BYTES),
        input_sizes=inputs,
        output_sizes=outputs,
        input_dtypes=input_dtypes,
        output_dtypes=output_dtypes,
    )
