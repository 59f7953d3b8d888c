"""Reading back a program that was saved as TVM's JSON."""

import json
import re

import tvm
from tvm import ir, tirx
from tvm_ffi.serialization import from_json_graph_str

from metasched.errors import UsageError

_LOOP_PROGRAM_NODE = re.compile(
    r"\w+|ffi\.(String|Bytes|Array|Map|Shape|BigInt)|relax\.(\w+Type|expr\.ShapeExpr)"
    r"|(?!ir\.EnvFunc)(ir|prim|ir\.prim|tirx|s_tir)\.\w+"
)


def load_func(text: str) -> tirx.PrimFunc:
    """TVM's reader would make any object that it knows of, functions and modules included."""
    saved = json.loads(text)
    for node in saved["nodes"]:
        if not _LOOP_PROGRAM_NODE.fullmatch(node["type"]):
            raise UsageError(f"a saved program may not hold a {node['type']!r:.80}.")
    # Never TVMScript: parsing that runs Python. `load_json` upgrades it first, which is slow.
    is_current = saved.get("metadata") == {"tvm_version": tvm.__version__}
    func = from_json_graph_str(text) if is_current else ir.load_json(text)
    if not isinstance(func, tirx.PrimFunc):
        raise UsageError(f"a saved program is a {type(func).__name__}, and no function.")
    return func
