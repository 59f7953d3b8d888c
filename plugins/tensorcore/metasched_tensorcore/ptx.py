"""Calling inline PTX."""

from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "f32",
    "int8": "s8", "uint8": "u8", "int32": "s32",
}  # fmt: skip
REGISTERS = {"float32": {"total": "float", "kind": "f"}, "int32": {"total": "int", "kind": "r"}}
"""For a sum: its type in C, and its constraint in an `asm`."""


def call(name: str, template: str, *arguments: Any, **fields: Any) -> tirx.Stmt:
    """Call the function whose source is `template`, filled in with its `name` and the `fields`."""
    source = template.format(name=name, **fields)
    return tirx.Evaluate(cuda_func_call(name, *arguments, source_code=source))
