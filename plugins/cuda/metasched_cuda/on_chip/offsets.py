"""Moving the elements of a buffer, by rewriting the offset of every access."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from metasched.rules import is_call, substitute


def strides(buffer: ir.Var) -> list[Any]:
    shape = list(buffer.shape)
    return list(buffer.strides) or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def span(buffer: ir.Var) -> int:
    """The elements that it takes up, with padding."""
    return int(buffer.shape[0]) * int(strides(buffer)[0])


def itemsize(buffer: ir.Var) -> int:
    return int(buffer.dtype.bits) // 8


def offset_of(buffer: ir.Var, indices: Sequence[Any]) -> Any:
    return sum(index * stride for index, stride in zip(indices, strides(buffer), strict=True))


def first_lane(vector: tirx.For, buffer: ir.Var, indices: Any) -> tuple[Any, ...] | None:
    """The indices of the first lane, if the lanes are provably consecutive and aligned."""
    analyzer, lane = sym.Analyzer(), vector.loop_var
    analyzer.bind(lane, ir.Range.from_min_extent(vector.min, vector.extent))
    first = substitute(list(indices), {lane: vector.min})
    offset, start = (analyzer.simplify(offset_of(buffer, x)) for x in (indices, first))
    is_run = analyzer.can_prove_equal(offset, start + lane)
    return tuple(first) if is_run and analyzer.can_prove(start % vector.extent == 0) else None


def pointee(pointer: Any) -> ir.Var | None:
    """The buffer that an `access_ptr` points into."""
    is_direct = is_call(pointer, "tvm_access_ptr") and is_call(pointer.args[1], "buffer_data")
    return pointer.args[1].args[0] if is_direct else None


def flat(like: ir.Var, size: int, scope: str | None = None) -> ir.Var:
    return tirx.decl_buffer([size], like.dtype, like.name, scope=scope or like.scope(), layout=None)


def moved(body: tirx.Stmt, old: ir.Var, new: ir.Var, place: Callable[[Any], Any]) -> Any:
    """`body` with the flat buffer `new` for `old`, whose offset `n` is now `place(n)`."""

    def allocation(node: tirx.AllocBuffer) -> Any:
        return tirx.AllocBuffer(new, node.annotations) if node.buffer.same_as(old) else node

    def store(node: tirx.BufferStore) -> Any:
        if not node.buffer.same_as(old):
            return node
        return tirx.BufferStore(new, node.value, [place(offset_of(old, node.indices))])

    def load(node: ir.TensorLoad) -> Any:
        return new[place(offset_of(old, node.indices))] if node.source.same_as(old) else node

    def pointer(node: ir.Call) -> Any:
        if not old.same_as(pointee(node)):
            return node
        kind, _, offset, *rest = node.args
        return tirx.tvm_access_ptr(kind, new.data, place(offset), *rest)

    kinds = tirx.AllocBuffer, tirx.BufferStore, ir.TensorLoad, ir.Call
    changes = zip(kinds, (allocation, store, load, pointer), strict=True)
    return tvm_ffi.structural_map(body, list(changes))
