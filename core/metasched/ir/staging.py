"""Splitting a scheduled function into `prepare`, which runs once, and `run`."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from metasched.ir.exprs import find
from metasched.ir.open_sizes import size_params, with_sizes
from metasched.ir.target import Target
from metasched.ir.workload import Workload, describe_buffer, written_buffers
from metasched_runtime.signature import Signature

Lowering = Callable[[tirx.PrimFunc, Target], tirx.PrimFunc]
"""A plugin's pass, which turns the annotations that its rules leave on loops into code.

It gets every function, once blocks are gone and buffers are flat, and before loops are vectorised
or unrolled. It must not change what a function computes, since a back end may leave it out.
"""


@dataclass(frozen=True)
class Staged:
    """What a back end builds: a module with `run` and perhaps `prepare`, and their parameters.

    A function has the attribute `may_drop_nan` where `Workload.may_drop_nan` holds.
    """

    module: ir.IRModule
    signature: Signature
    is_trusting: bool = False
    """The code need not check its arguments: a trial's are right, and `link` adds checks."""
    lowerings: tuple[Lowering, ...] = ()
    """The plugins' passes, for the back end to run in order."""


def stage(workload: Workload, func: tirx.PrimFunc) -> Staged:
    """Move every top-level loop nest that depends on constants alone into `prepare`."""
    func = _initialising_early(func) if workload.size_names else func
    constants, inputs, outputs = (
        _params(workload, func, kind) for kind in ("constant", "input", "output")
    )
    early, late = partition(workload, func)
    used_late = set(find(late, ir.Var))
    made_early = set().union(*map(written_buffers, early))
    packed = [b for b in func.body.block.alloc_buffers if b in made_early and b in used_late]
    kept = [i for i, param in enumerate(constants) if param in used_late]

    run_params = [constants[i] for i in kept] + packed + inputs + outputs
    functions = {"run": _function("run", func, run_params, late)}
    if packed:
        functions["prepare"] = _function("prepare", func, constants + packed, early)
    signature = Signature(
        workload.arguments, tuple(describe_buffer(b, {}) for b in packed), tuple(kept)
    )
    if workload.may_drop_nan:
        functions = {name: f.with_attr("may_drop_nan", True) for name, f in functions.items()}
    return Staged(ir.IRModule(functions), signature)


def packed_origins(staged: Staged) -> list[set[int]]:
    """For each of the signature's `packed`: the positions of the constants that it is made from."""
    if not staged.signature.packed:
        return []
    prepare, count = staged.module["prepare"], len(staged.signature.constants)
    found = {constant: {n} for n, constant in enumerate(prepare.params[:count])}
    for nest in _nests(prepare):
        read = set[int]().union(*(found[x] for x in _uses(nest, set(found))))
        found |= dict.fromkeys(written_buffers(nest), read)
    return [found[buffer] for buffer in prepare.params[count:][: len(staged.signature.packed)]]


def _initialising_early(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM initialises a reduction in its first step, and one over an open size may have none."""
    sch = s_tir.Schedule(func, error_render_level="fast")
    blocks = list(sch.get_child_blocks(sch.get_sblock(str(func.body.block.name_hint))))
    for block in blocks:
        blocks += sch.get_child_blocks(block)  # As in a recurrence's step.
        node, loops = sch.get(block), sch.get_loops(block)
        reducing = [axis.iter_type == tirx.IterVar.CommReduce for axis in node.iter_vars]
        extents = [axis.dom.extent for axis in itertools.compress(node.iter_vars, reducing)]
        if node.init is None or not find(extents, ir.Var):
            continue
        realize = next(r for r in find(sch.mod["main"], s_tir.SBlockRealize) if r.block == node)
        moving = set(find(list(itertools.compress(realize.iter_values, reducing)), ir.Var))
        steps = [loop for loop in loops if sch.get(loop).loop_var in moving]
        if any(sch.get(loop).kind == tirx.ForKind.THREAD_BINDING for loop in steps):
            continue  # Across a GPU's threads, each starts its own share before the first step.
        with contextlib.suppress(s_tir.ScheduleError):  # The check on a size of 0 then decides.
            sch.decompose_reduction(block, steps[0])
    return sch.mod["main"]


def partition(workload: Workload, func: tirx.PrimFunc) -> tuple[list[tirx.Stmt], list[tirx.Stmt]]:
    """The top-level loop nests that can run ahead of time, and the others."""
    root, nests = func.body.block, _nests(func)
    known = set(_params(workload, func, "constant"))
    if not known or not all(isinstance(n, tirx.For | s_tir.SBlockRealize) for n in nests):
        return [], nests
    temporaries = {buffer for buffer in root.alloc_buffers if buffer.scope() == "global"}
    tensors = {*root.alloc_buffers, *func.params}  # With the open sizes, which only `run` gets.
    writes = [written_buffers(nest) for nest in nests]
    early, late = [], []
    for nest, written in zip(nests, writes, strict=True):
        sole_writer = sum(bool(written & other) for other in writes) == 1
        if sole_writer and written <= temporaries and _uses(nest, tensors) <= known | written:
            known |= written
            early.append(nest)
        else:
            late.append(nest)
    return early, late


def _nests(func: tirx.PrimFunc) -> list[tirx.Stmt]:
    body = func.body.block.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def _uses(nest: tirx.Stmt, tensors: set[ir.Var]) -> set[ir.Var]:
    return tensors.intersection(find(nest, ir.Var))


def _params(workload: Workload, func: tirx.PrimFunc, kind: str) -> list[ir.Var]:
    pairs = zip(func.params, workload.arguments, strict=True)
    return [param for param, argument in pairs if argument.kind == kind]


def _function(
    name: str, original: tirx.PrimFunc, params: list[ir.Var], nests: list[tirx.Stmt]
) -> tirx.PrimFunc:
    root = original.body.block
    own = set(find(nests, ir.Var)).difference(params)
    block = s_tir.SBlock(
        [],
        [],
        [],
        "root",
        tirx.stmt_seq(*nests),
        alloc_buffers=[buffer for buffer in root.alloc_buffers if buffer in own],
        match_buffers=root.match_buffers,
        annotations=root.annotations,
    )
    func = tirx.PrimFunc(params, s_tir.SBlockRealize([], True, block), attrs=original.attrs)
    func = with_sizes(func, size_params(original))
    # The two functions share buffers, and a module may define each variable only once.
    return s_tir.renew_defs(func.with_attr("global_symbol", name))
