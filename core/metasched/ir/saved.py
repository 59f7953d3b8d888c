"""Reading back a program that was saved as TVM's JSON."""

import json
import re

from tvm import ir, tirx

from metasched.errors import UsageError

_LOOP_PROGRAM_NODE = re.compile(
    r"\w+|ffi\.(String|Bytes|Array|Map|Shape|BigInt)|relax\.(\w+Type|expr\.ShapeExpr)"
    r"|(?!ir\.EnvFunc)(ir|prim|ir\.prim|tirx|s_tir)\.\w+"
)


def load_func(text: str) -> tirx.PrimFunc:
    """TVM's reader would make any object that it knows of, functions and modules included."""
    for node in json.loads(text)["nodes"]:
        if not _LOOP_PROGRAM_NODE.fullmatch(node["type"]):
            raise UsageError(f"a saved program may not hold a {node['type']!r:.80}.")
    func = ir.load_json(text)  # Never TVMScript: parsing that runs Python.
    if not isinstance(func, tirx.PrimFunc):
        raise UsageError(f"a saved program is a {type(func).__name__}, and no function.")
    return func
