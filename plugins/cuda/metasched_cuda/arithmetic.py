"""The last changes to a kernel's arithmetic, where CUDA's own would be wrong or slow."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.op import cuda_func_call

from metasched.rules import GpuTarget, is_call

from .architecture import AMPERE, compute_capability

_EXTREME = """
__forceinline__ __device__ float {name}(float a, float b) {{
  float result;
  asm volatile("{which}.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}}
"""
_WEIGHT = """
__forceinline__ __device__ float softmax_weight(float x, float top) {
  float result, power = __fsub_rn(x, top) * 1.442695041f;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}
"""


def finished(arch: str, func: tirx.PrimFunc) -> tirx.PrimFunc:
    has_instruction = compute_capability(arch) >= AMPERE

    def extreme(node: Any) -> Any:
        """CUDA's max and min give the operand that is not NaN."""
        if str(node.ty) == "float32" and has_instruction:
            which = type(node).__name__.lower()
            source = _EXTREME.format(name=(name := f"{which}_or_nan"), which=which)
            return cuda_func_call(name, node.a, node.b, source_code=source, return_type="float32")
        if "float" not in str(node.ty):
            return node
        a, b = ir.Var("a", node.ty), ir.Var("b", node.ty)
        kept = tirx.Select(tirx.EQ(b, b), tirx.Select(tirx.EQ(a, a), type(node)(a, b), a), b)
        return tirx.Let(a, node.a, tirx.Let(b, node.b, kept))

    changes = [((tirx.Max, tirx.Min), extreme), (ir.Call, _exponential), (tirx.Evaluate, _useful)]
    return func.with_body(tvm_ffi.structural_map(func.body, changes))


def _useful(statement: tirx.Evaluate) -> tirx.Evaluate:
    """A rule may take an address only to keep TVM from shrinking a buffer."""
    return tirx.Evaluate(0) if is_call(statement.value, "address_of") else statement


def _exponential(call: ir.Call) -> Any:
    """In `exp(x * s - top)`, a fused multiply-add would keep the error of a huge `top`."""
    name = call.args[0].value if is_call(call, "call_pure_extern") else None
    if name == GpuTarget.SOFTMAX_WEIGHT:
        options = {"source_code": _WEIGHT, "return_type": "float32"}
        return cuda_func_call("softmax_weight", *call.args[1:], **options)
    if (
        name in ("expf", "__expf")
        and str(call.ty) == "float32"
        and isinstance(call.args[1], tirx.Sub)
    ):
        power = tirx.call_pure_extern("float32", "__fsub_rn", call.args[1].a, call.args[1].b)
        return tirx.call_pure_extern("float32", name, power)
    return call
