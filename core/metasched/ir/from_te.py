"""From TE tensors to a function that computes just what they say."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from metasched.ir import limits
from metasched.ir.arithmetic import with_barriers, without_barriers
from metasched.ir.exprs import accessed_regions, find, is_call
from metasched.ir.externs import with_externs_opened

_make_compute = tvm_ffi.get_global_func("te.ComputeOp")
_make_extern = tvm_ffi.get_global_func("te.ExternOp")


def create_prim_func(arguments: Sequence[Any], name: str, sizes: Collection[str]) -> tirx.PrimFunc:
    """As TE's function of this name, but for its simplification of data. Open sizes are no data."""
    open_sizes = set(find([x.shape for x in arguments if isinstance(x, te.Tensor)], ir.Var))
    open_sizes |= {x for x in arguments if isinstance(x, ir.Var) and x.name in sizes}

    def guarded(stage: Any, renewed: Callable[[Any], Any]) -> Any:
        if not isinstance(stage, te.ComputeOp):
            return stage
        indices = {axis.var for axis in (*stage.axis, *stage.reduce_axis)} | open_sizes
        return _with_body(stage, with_barriers(stage.body, indices))

    func = without_barriers(te.create_prim_func(rebuilt(arguments, name, guarded)))
    body = with_externs_opened(func.body)
    return func.with_body(tvm_ffi.structural_map(body, (s_tir.SBlock, _with_narrow_reads)))


def rebuilt(
    arguments: Sequence[Any],
    name: str,
    change: Callable[[Any, Callable[[Any], Any]], Any] = lambda stage, _: stage,
    swaps: Mapping[te.Tensor, te.Tensor] | None = None,
) -> list[Any]:
    """`change` gets each stage once it reads the new tensors, and what gives those for the old."""
    new: dict[te.tensor.Operation, te.tensor.Operation] = {}

    def renewed(x: Any) -> Any:
        if swaps and x in swaps:
            return swaps[x]
        is_new = isinstance(x, te.Tensor) and x.op in new
        return new[x.op].output(x.value_index) if is_new else x

    def load(call: ir.Call) -> Any:
        return renewed(call.args[0])(*call.args[1:]) if is_call(call, "tensor_load") else call

    for old in stages_of([x for x in arguments if isinstance(x, te.Tensor)], name):
        stage = old
        if isinstance(old, te.ComputeOp):
            stage = _with_body(old, tvm_ffi.structural_map(old.body, (ir.Call, load)))
        elif isinstance(old, te.ExternOp):
            buffers = old.input_placeholders, old.output_placeholders
            inputs = list(map(renewed, old.inputs))
            stage = _make_extern(old.name, old.tag, old.attrs, inputs, *buffers, old.body)
        new[old] = change(stage, renewed)
    return list(map(renewed, arguments))


def _with_body(stage: te.ComputeOp, body: Sequence[Any]) -> te.ComputeOp:
    return _make_compute(stage.name, stage.tag, stage.attrs, stage.axis, _reducing_together(body))


def _reducing_together(values: Sequence[Any]) -> Sequence[Any]:
    """The values of one reduction, such as an argmax, must share the very same parts."""
    first = values[0]
    if not isinstance(first, te.Reduce):
        return values
    parts = first.combiner, first.source, first.axis, first.condition
    return [te.Reduce(*parts, value.value_index, first.init) for value in values]


def _with_narrow_reads(block: s_tir.SBlock) -> s_tir.SBlock:
    """Barriers hid a gather's range. Records are found by a key that includes it."""
    indices = [load.indices for load in find(block.body, ir.TensorLoad)]
    if not isinstance(block.body, tirx.BufferStore) or not find(indices, ir.TensorLoad):
        return block
    reads, _ = accessed_regions(block)
    rest = block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock(
        block.iter_vars, reads, block.writes, block.name_hint, block.body, block.init, *rest
    )


def stages_of(tensors: Sequence[te.Tensor], name: str) -> list[te.tensor.Operation]:
    """Each after those that it reads."""
    seen: set[te.tensor.Operation] = set()
    ordered, pending = [], [(tensor.op, False) for tensor in tensors]
    while pending:
        stage, is_ready = pending.pop()
        if is_ready:
            ordered.append(stage)
        elif stage not in seen and not isinstance(stage, te.PlaceholderOp):
            seen.add(stage)
            limits.require_few_blocks(len(seen), name)  # Before TVM spends its time on them.
            pending += [(stage, True), *((tensor.op, False) for tensor in stage.input_tensors)]
    return ordered
