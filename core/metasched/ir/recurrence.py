"""A loop that carries state, as a stage of TE, and `te.scan` in that form.

    state = first                     one block, which holds a loop nest for each line
    for round in range(count):
        ... = f(state, inputs)        the stages of one step
        stack[round] = ...
        state = following
    last = state

Only the current state is stored, so a rule can keep a tile of it in the cache for all the rounds.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, te, tirx

from metasched.errors import UsageError
from metasched.ir.exprs import constant, find, is_call, substitute
from metasched.ir.externs import assignment, block_of, buffer_like, extern, in_loops
from metasched.ir.from_te import create_prim_func, rebuilt, stages_of

Tensors = Sequence[te.Tensor]
Step = Callable[[ir.Var, Tensors], tuple[Tensors, Tensors]]
"""From the round's number and the states, to the next states and the round's rows."""

_NAME = "a recurrence"


def recurrence(
    count: Any, firsts: Tensors, step: Step, lasts: Sequence[int] = ()
) -> list[te.Tensor]:
    """The stack of each of the step's rows, and then the last value of each state in `lasts`.

    A row has a first extent of 1. A stage that is the same in every round is computed once.
    """
    number = ir.Var("round", "int32")
    states = [te.placeholder(x.shape, x.dtype, "state") for x in firsts]
    following, rows = step(number, states)
    # Copies, so that each has a buffer of its own even if it is an input, or comes twice.
    made = [*(_copy(x, "following") for x in following), *(_copy(x, "row") for x in rows)]
    inputs, func = _one_round(number, states, made)
    outer = {x: buffer_like(x) for x in (*firsts, *inputs)}
    held, results = ([buffer_like(x) for x in side] for side in (states, made))
    buffers = *(outer[x] for x in inputs), *held, *results
    root = substitute(func.body.block, dict(zip(func.params[1:], buffers, strict=True)))
    stacks = [buffer_like(x, "stack", (count, *x.shape[1:])) for x in rows]
    ends = [buffer_like(states[n], "last") for n in lasts]

    records = map(assignment, stacks, results[len(held) :], itertools.repeat(number))
    body = tirx.stmt_seq(root.body, *records, *map(assignment, held, results))
    rounds = tirx.IterVar(ir.Range.from_min_extent(0, count), number, tirx.IterVar.Ordered)
    nests = (
        *map(assignment, held, (outer[x] for x in firsts)),
        in_loops(block_of("step", [rounds], body)),
        *map(assignment, ends, (held[n] for n in lasts)),
    )
    own = [*held, *results, *root.alloc_buffers]
    return extern(
        [in_loops(block_of("recurrence", [], tirx.stmt_seq(*nests), own))], outer, [*stacks, *ends]
    )


def steps_in(statement: tirx.Stmt) -> list[s_tir.SBlock]:
    """The block of each recurrence's step. Its one axis counts the rounds."""
    blocks = find(statement, s_tir.SBlock)
    return [x for x in blocks if [a.iter_type for a in x.iter_vars] == [tirx.IterVar.Ordered]]


def _one_round(number: ir.Var, states: Tensors, made: Tensors) -> tuple[Tensors, tirx.PrimFunc]:
    """What it reads from outside, and a function of `number`, those, `states` and `made`."""
    inside = {x.op for x in (*states, *made)}
    for stage in stages_of(made, _NAME):
        is_timed = isinstance(stage, te.ComputeOp) and number in set(find(stage.body, ir.Var))
        if is_timed or any(x.op in inside for x in stage.input_tensors):
            inside.add(stage)
    read = (x for stage in stages_of(made, _NAME) if stage in inside for x in stage.input_tensors)
    stand_ins = {x: te.placeholder(x.shape, x.dtype) for x in read if x.op not in inside}
    results = rebuilt(made, _NAME, swaps=stand_ins)
    arguments = [number, *stand_ins.values(), *states, *results]
    return list(stand_ins), create_prim_func(arguments, _NAME, [str(number.name)])


def with_scans_as_recurrences(arguments: Sequence[Any], name: str) -> list[Any]:
    """TVM makes no function of a `te.scan`."""

    def convert(stage: Any, renewed: Callable[[Any], Any]) -> Any:
        if not isinstance(stage, te.ScanOp):
            return stage
        init, update = (list(map(renewed, x)) for x in (stage.init, stage.update))
        return _from_scan(init, update, list(stage.state_placeholder), name)[0].op

    tensors = [x for x in arguments if isinstance(x, te.Tensor)]
    has_scans = any(isinstance(stage, te.ScanOp) for stage in stages_of(tensors, name))
    return rebuilt(arguments, name, convert) if has_scans else list(arguments)


def _from_scan(init: Tensors, update: Tensors, stacks: Tensors, name: str) -> list[te.Tensor]:
    """With `depth` first rows, so many are carried. A round gives out the oldest, and makes one."""
    depth = constant(init[0].shape[0])
    if depth is None:
        raise UsageError(f"{name}: the first rows of a scan must be a fixed number.")
    cell: list[te.Tensor] = []
    for stage in stages_of(update, name):
        if stage.output(0) in set(update) or not {*stacks, *cell}.isdisjoint(stage.input_tensors):
            if not isinstance(stage, te.ComputeOp) or stage.num_outputs > 1:
                raise UsageError(f"{name}: '{stage.name}' is in a scan, but is no plain stage.")
            cell.append(stage.output(0))

    def step(number: ir.Var, states: Tensors) -> tuple[Tensors, Tensors]:
        past = {x: states[n * depth :][:depth] for n, x in enumerate(stacks)}
        rows = {x: dict(enumerate(reversed(own), 1)) for x, own in past.items()}
        for tensor in cell:
            rows[tensor] = {0: _row(tensor, number + depth, rows, name)}
        pairs = zip(past.values(), update, strict=True)
        following = [x for own, new in pairs for x in (*own[1:], rows[new][0])]
        return following, [own[0] for own in past.values()]

    firsts = [_row_at(x, n) for x in init for n in range(depth)]
    return recurrence(update[0].shape[0], firsts, step)


def _row(
    tensor: te.Tensor, time: Any, rows: dict[te.Tensor, dict[int, te.Tensor]], name: str
) -> te.Tensor:
    """One row of a scan's stage. `rows` has those of the others, by how far back they lie."""
    now, *axes = (axis.var for axis in tensor.op.axis)

    def load(call: ir.Call) -> Any:
        if not is_call(call, "tensor_load"):
            return call
        source, *indices = call.args
        if source not in rows:  # The last rounds make rows that are past the end.
            is_timed, zero = now in set(find(indices, ir.Var)), tirx.const(0, source.dtype)
            return tirx.if_then_else(now < tensor.shape[0], call, zero) if is_timed else call
        back = constant(sym.Analyzer().simplify(now - indices[0]))
        if back is None or back not in rows[source]:
            allowed = " or ".join(f"{now.name} - {n}" if n else str(now.name) for n in rows[source])
            raise UsageError(
                f"{name}: '{tensor.name}' reads '{source.name}' at {indices[0]}. "
                f"In this scan, that can be read only at {allowed}."
            )
        return rows[source][back](0, *indices[1:])

    value = tvm_ffi.structural_map(tensor.op.body[0], (ir.Call, load))

    def element(*index: Any) -> Any:
        return substitute(value, {now: time, **dict(zip(axes, index[1:], strict=True))})

    return te.compute((1, *tensor.shape[1:]), element, tensor.op.name)


def _row_at(x: te.Tensor, n: int) -> te.Tensor:
    is_whole = constant(x.shape[0]) == 1
    return x if is_whole else te.compute((1, *x.shape[1:]), lambda *i: x(n, *i[1:]), "first")


def _copy(x: te.Tensor, name: str) -> te.Tensor:
    return te.compute(x.shape, lambda *index: x(*index), name)
