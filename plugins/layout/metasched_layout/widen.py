"""Converting 16-bit floating-point operands once, and not at every use."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Access, Block, BlockInfo, Choice, Rewriter, Rule, Schedule, find

from .copies import absorb_producers

_WORTH_A_COPY = 16  # Uses of each element.
_SLOW_BYTES = (
    "8-bit products are several times faster with the plugin dotprod. Install "
    "metasched-plugin-dotprod; from a checkout, with: pip install ./plugins/dotprod"
)
_SLOW_CODES = (
    "block-quantised weights are several times faster with the plugins lowbit and dotprod. From a "
    "checkout, install them with: pip install ./plugins/lowbit ./plugins/dotprod"
)


class WidenOperands(Rule):
    """Read a float16 or bfloat16 operand from a float32 copy, so that the tile only multiplies."""

    name = "widen-operands"

    def prepare(self, sch: Schedule, block: Block) -> None:
        plan, original = sch.plan_of(block), sch.info(block)
        if not plan or not plan.tiles or plan.intrinsic or not original:
            return
        is_quantised = sum(read.dtype in ("int8", "uint8") for read in original.reads) > 1
        if is_quantised and sch.target.kind == "cpu" and not sch.has_rule("use-dot-product"):
            sch.decline(_SLOW_BYTES, warn=True)
        is_coded = {"int8", "uint32", "float32"} <= {read.dtype for read in original.reads}
        if is_coded and sch.target.kind == "cpu" and not sch.has_rule("use-low-bit"):
            sch.decline(_SLOW_CODES, warn=True)
        for position, read in enumerate(original.reads):
            info = sch.info(block)
            if not info or not _is_only_widened(info, read) or info.reuse(read) < _WORTH_A_COPY:
                continue
            if sch.axis_loops(block) and sch.sample(
                f"operand{position}", Choice([True, False], [4, 1])
            ):
                before = sch.blocks()
                after = sch.rewrite(_widened(sch.func, info, read.buffer))
                absorb_producers(sch, next(new for new in after if new not in before))


def _is_only_widened(info: BlockInfo, read: Access) -> bool:
    value = info.node.body.value
    loads = [load for load in find(value, ir.TensorLoad) if load.source.same_as(read.buffer)]
    casts = [cast for cast in find(value, tirx.Cast) if _widens(cast, read.buffer)]
    return read.dtype in ("float16", "bfloat16") and len(loads) == len(casts) > 0


def _widens(cast: tirx.Cast, buffer: ir.Var) -> bool:
    is_load = isinstance(cast.value, ir.TensorLoad) and cast.value.source.same_as(buffer)
    return is_load and str(cast.ty) == "float32"


def _widened(func: tirx.PrimFunc, info: BlockInfo, buffer: ir.Var) -> tirx.PrimFunc:
    rewriter, store = Rewriter(func, info.node), info.node.body
    copy = rewriter.buffer(f"{buffer.name}_wide", info.reads_of(buffer)[0].shape, "float32")
    rewriter.fill(copy, lambda *index: buffer[index].astype("float32"))

    def redirect(cast: tirx.Cast) -> Any:
        return tirx.BufferLoad(copy, cast.value.indices) if _widens(cast, buffer) else cast

    update = tvm_ffi.structural_map(store, (tirx.Cast, redirect))
    rewriter.block(str(info.node.name_hint), info.axes, update, info.node.init)
    return rewriter.finish()
