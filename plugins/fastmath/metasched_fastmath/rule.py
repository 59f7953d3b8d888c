"""Replacing library calls by vector code."""

from typing import Any, Literal

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Block, BlockInfo, GpuTarget, Rule, Schedule, find, is_call

from . import functions as vector
from .steps import reaches_a_step

Function = Literal["exp", "log", "log1p", "erf", "tanh", "sigmoid"]


class FastMath(Rule):
    """Compute float32 exp, log, log1p, erf, tanh and sigmoid with vector arithmetic, to 5e-7.

    A GPU's own are quick, so there it replaces only GELU's `1 + erf(x)`.
    """

    name = "fast-math"

    functions: tuple[Function, ...] = ("exp", "log", "log1p", "erf", "tanh", "sigmoid")
    """Those to replace. The others stay calls to the C library, one element at a time."""
    reciprocals: bool = True
    """Also multiply by the reciprocal of a divisor that a whole row shares."""

    # This waits until after inlining, which must still see these blocks as the costly ones.
    def prepare(self, sch: Schedule, block: Block) -> None:
        info = sch.info(block)
        if info is None or sch.whole.feeds_a_step or sch.is_constant(info.write.buffer):
            return
        replaced, is_gpu = 0, isinstance(sch.target, GpuTarget)
        find_faster = self._faster_on_gpu if is_gpu else self._faster

        def replace(node: Any) -> Any:
            nonlocal replaced
            faster = find_faster(node, info, sch.whole.func) if str(node.ty) == "float32" else None
            replaced += faster is not None
            return node if faster is None else faster

        store = info.node.body
        value = tvm_ffi.structural_map(
            store.value, (tirx.Add if is_gpu else (ir.Call, tirx.Div), replace)
        )
        if replaced:
            new = tirx.BufferStore(store.buffer, value, store.indices)
            swap = (tirx.BufferStore, lambda old: new if old.same_as(store) else old)
            sch.rewrite(sch.func.with_body(tvm_ffi.structural_map(sch.func.body, swap)))
            sch.declare_error(replaced * vector.RELATIVE_ERROR)

    def _faster(self, node: Any, info: BlockInfo, program: tirx.PrimFunc) -> Any:
        if isinstance(node, tirx.Div):
            pays = self.reciprocals and not info.is_reduction and _is_shared(node.b, info)
            is_safe = pays and not reaches_a_step(program, _is_float_division)
            return vector.divide(node.a, node.b) if is_safe else None
        name = next((name for name in self.functions if is_call(node, name)), None)
        if name is None or reaches_a_step(program, lambda other: is_call(other, name)):
            return None
        return getattr(vector, name)(node.args[0])

    def _faster_on_gpu(self, node: tirx.Add, _: BlockInfo, program: tirx.PrimFunc) -> Any:
        for one, erf in ((node.a, node.b), (node.b, node.a)):
            if isinstance(one, tirx.FloatImm) and one.value == 1 and is_call(erf, "erf"):
                is_kept = "erf" not in self.functions or reaches_a_step(program, _is_erf)
                return None if is_kept else vector.one_plus_erf(erf.args[0])
        return None


def _is_erf(node: Any) -> bool:
    return is_call(node, "erf")


def _is_float_division(node: Any) -> bool:
    return isinstance(node, tirx.Div) and "float" in str(node.ty)


def _is_shared(divisor: Any, info: BlockInfo) -> bool:
    """Whether the divisor stays the same along the block's innermost axis."""
    innermost = next((axis for axis in reversed(info.axes) if axis.extent > 1), None)
    return innermost is not None and innermost.var not in set(find(divisor, ir.Var))
