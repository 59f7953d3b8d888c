"""Decoding the blobs in a record, which may be damaged or a stranger's."""

import json
import re
import zlib

from metasched.ir.workload import Workload
from metasched.language.sampler import Decision
from metasched.language.trace import Trace
from metasched.language.trial import Candidate

MAX_UNPACKED_BYTES = 64 << 20

_WAYS_OUT = (
    *("_extern", "call_packed", "call_cpacked", "call_trace", "call_ffi", "func_call", "GlobalVar"),
    "pragma_import",  # LLVM or C source, or the path of some.
    *";(",  # A name that would be a statement in generated source.
)
_ESCAPED_ASCII = re.compile(r"u00[0-7]")  # It could spell any of those.


def decisions_in(trace: bytes) -> tuple[Decision, ...]:
    return Trace.decisions_in(_unpack(trace))


def workload_in(definition: bytes) -> Workload:
    return Workload.from_json(json.loads(_unpack(definition)))


def reaches_out(candidate: Candidate) -> bool:
    """Whether its trace might bring in code beyond loops, arithmetic and installed intrinsics."""
    text = _unpack(candidate.packed_trace)
    return any(sign in text for sign in _WAYS_OUT) or bool(_ESCAPED_ASCII.search(text))


def _unpack(packed: bytes) -> str:
    stream = zlib.decompressobj()
    text = stream.decompress(packed, MAX_UNPACKED_BYTES)
    if not stream.eof:
        raise ValueError(f"it is cut short, or unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB")
    return text.decode()
