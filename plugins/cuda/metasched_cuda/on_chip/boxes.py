"""Copies between a swizzled tile and a box of a tensor, which TMA makes for one thread.

The rule vouches that the loops copy such a box, with zeros for what is outside the tensor.
`cuda.box` has its elements along each of the tensor's dimensions, and `cuda.box_steps` their
distances. A tile that is wider than its box is copied in strips.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import constant, find, is_call, substitute

from . import ptx
from .offsets import itemsize

BOX, STEPS = "cuda.box", "cuda.box_steps"
_TENSOR_MAP = "cuda.tensor_map"

_SET_UP = """
__forceinline__ __device__ void {name}(void* barriers) {{
  if (threadIdx.x || threadIdx.y) return;
  for (int stage = 0; stage < {stages}; ++stage) {{
    unsigned barrier = (unsigned)__cvta_generic_to_shared(barriers) + 8 * stage;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(barrier) : "memory");
  }}
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}}
"""
_EXPECT = """
__forceinline__ __device__ void {name}(void* barrier, int bytes) {{
  if (threadIdx.x || threadIdx.y) return;
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      :: "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(bytes) : "memory");
}}
"""
_LOAD = """
__forceinline__ __device__ void {name}(
    const CUtensorMap& map, void* tile, {parameters}, void* barrier) {{
  if (threadIdx.x || threadIdx.y) return;
  asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%1], [%0, {{{places}}}], [%{last}];"
      :: "l"(&map), "r"((unsigned)__cvta_generic_to_shared(tile)), {operands},
         "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}}
"""
# Only a try that began after the deadline counts, so a block that was preempted goes on.
_WAIT = """
__forceinline__ __device__ void {name}(void* barrier, int parity) {{
  for (long long start = 0, now = 0;; now = clock64(), start = start ? start : now) {{
    unsigned has_arrived;
    asm volatile("{{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p;}}"
        : "=r"(has_arrived) : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(parity)
        : "memory");
    if (has_arrived) return;
    if (now - start > 4000000000) __trap();  // A mistake must end the kernel, not hang the GPU.
  }}
}}
"""
_STORE = """
__forceinline__ __device__ void {name}(const CUtensorMap& map, void* tile, {parameters}) {{
  if (threadIdx.x || threadIdx.y) return;
  asm volatile("cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group "
      "[%0, {{{places}}}], [%1];"
      :: "l"(&map), "r"((unsigned)__cvta_generic_to_shared(tile)), {operands} : "memory");
}}
"""


def is_box(statement: tirx.Stmt) -> bool:
    return isinstance(statement, tirx.For) and BOX in statement.annotations


class Arrivals:
    """What fetches the boxes of iteration `k`, whose bytes an mbarrier for each stage counts."""

    def __init__(self, loops: Sequence[tirx.For], stages: int, k: ir.Var) -> None:
        self.set_up, self.fetch, self.wait = (list[tirx.Stmt]() for _ in range(3))
        if not loops:
            return
        barriers = tirx.decl_buffer([stages], "uint64", "full", scope="shared", layout=None)
        first, current = (ptx.unseen_pointer(barriers, n) for n in (0, k % stages))
        set_up = ptx.call(f"set_up_{stages}_barriers", _SET_UP, first, stages=stages)
        expect = ptx.call("expect_bytes", _EXPECT, current, sum(map(_nbytes, loops)))
        loads = (x for loop in loops for x in _strips(loop, "load_box", _LOAD, current))
        self.set_up += [tirx.AllocBuffer(barriers), set_up]
        self.fetch.append(tirx.stmt_seq(expect, *loads))
        self.wait.append(ptx.call("wait_for_bytes", _WAIT, current, k // stages % 2))


def stored_in_bulk(body: tirx.Stmt) -> Any:
    """The boxes that no pipeline has taken are results."""

    def stored(loop: tirx.For) -> tirx.Stmt:
        if not is_box(loop):
            return loop
        if find(loop, tirx.BufferStore)[0].buffer.scope() != "global":
            raise ValueError(f"a fetch with {BOX} must be in a pipeline")
        return tirx.stmt_seq(
            ptx.proxy_fence(),
            ptx.barrier(find(loop, ir.TensorLoad)[0].source),
            *_strips(loop, "store_box", _STORE),
            ptx.instruction("cp.async.bulk.commit_group"),
            ptx.instruction("cp.async.bulk.wait_group.read 0"),  # The tile must outlast the copy.
        )

    return tvm_ffi.structural_map(body, (tirx.For, stored))


def with_tensor_maps(body: tirx.Stmt) -> Any:
    """The host describes each tensor before the launch, and the kernel takes the descriptions."""

    def kernel(node: tirx.AttrStmt) -> tirx.Stmt:
        if node.attr_key != "thread_extent" or node.node.thread_tag != "blockIdx.x":
            return node
        maps = {x: ir.Var("map", x.ty) for x in find(node, ir.Call) if is_tensor_map(x)}
        launch = tvm_ffi.structural_map(node, (ir.Call, lambda call: maps.get(call, call)))
        return tirx.stmt_seq(*(tirx.Bind(var, call) for call, var in maps.items()), launch)

    return tvm_ffi.structural_map(body, (tirx.AttrStmt, kernel))


def is_tensor_map(value: Any) -> bool:
    """After its name come the tensor, its item size, and each dimension's size, box and step."""
    return is_call(value, "call_extern") and value.args[0].value == _TENSOR_MAP


def _strips(loop: tirx.For, name: str, template: str, *others: Any) -> Iterator[tirx.Stmt]:
    (store,), nest = find(loop, tirx.BufferStore), find(loop, tirx.For)
    (load,) = find(store.value, ir.TensorLoad)
    sides = [(store.buffer, store.indices), (load.source, load.indices)]
    (tensor, indices), (tile, (offset,)) = sorted(sides, key=lambda x: x[0].scope() != "global")
    box, steps = (list(map(int, loop.annotations[key])) for key in (BOX, STEPS))
    # TMA counts dimensions from the innermost, and has only five.
    dims = [d for d in reversed(range(len(box))) if constant(tensor.shape[d]) != 1 or box[d] > 1]
    described = (x for d in dims for x in (tensor.shape[d], box[d], steps[d]))
    kind = ir.PointerType(tirx.TensorMapType())
    tensor_map = tirx.call_extern(kind, _TENSOR_MAP, tensor.data, itemsize(tensor), *described)
    rank = len(dims)
    fields = {
        "parameters": ", ".join(f"int i{n}" for n in range(rank)),
        "operands": ", ".join(f'"r"(i{n})' for n in range(rank)),
        "places": ", ".join(f"%{2 + n}" for n in range(rank)),
    }
    across = nest[0]
    for column in range(0, int(across.extent), box[-1]):
        corner = {x.loop_var: x.min for x in nest} | {across.loop_var: across.min + column}
        start, *at = substitute([offset, *(indices[d] for d in dims)], corner)
        arguments = tensor_map, ptx.unseen_pointer(tile, start), *at, *others
        yield ptx.call(f"{name}_{rank}d", template, *arguments, rank=rank, last=2 + rank, **fields)


def _nbytes(loop: tirx.For) -> int:
    elements = math.prod(int(x.extent) for x in find(loop, tirx.For))
    return elements * itemsize(find(loop, tirx.BufferStore)[0].buffer)
