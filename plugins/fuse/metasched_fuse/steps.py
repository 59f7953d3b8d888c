"""Scheduling a recurrence's step whole, as a program that all the threads work on."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from metasched.backends import partition
from metasched.rules import Rewriter, Schedule, constant, find, steps_in

from .programs import workload_of
from .spans import TileLoop
from .splicing import opaque
from .tiling import scheduled


@dataclass(frozen=True, eq=False)
class Loop:
    """A recurrence's block, as its loop nests before the steps, in each, and after them."""

    before: Sequence[tirx.Stmt]
    steps: tirx.For
    after: Sequence[tirx.Stmt]
    buffers: Sequence[ir.Var]
    """Those that only it sees."""

    @classmethod
    def of(cls, block: s_tir.SBlock) -> "Loop | None":
        nests = list(block.body.seq) if isinstance(block.body, tirx.SeqStmt) else []
        at = next((n for n, nest in enumerate(nests) if _is_over_steps(nest)), None)
        if at is None or block.iter_vars:
            return None
        return cls(nests[:at], nests[at], nests[at + 1 :], list(block.alloc_buffers))

    @property
    def own(self) -> set[ir.Var]:
        return set(self.buffers)

    @property
    def step(self) -> Sequence[tirx.Stmt]:
        return list(self.steps.body.block.body.seq)

    @property
    def time(self) -> ir.Var:
        return self.steps.body.block.iter_vars[0].var


def _is_over_steps(nest: tirx.Stmt) -> bool:
    if not isinstance(nest, tirx.For) or not isinstance(nest.body, s_tir.SBlockRealize):
        return False
    step = nest.body.block
    is_plain = constant(nest.min) == 0 and isinstance(step.body, tirx.SeqStmt)
    return is_plain and step in steps_in(nest)


def compute_by_steps(sch: Schedule, rule: str, label: str, loop: Loop, rewriter: Rewriter) -> None:
    """What is the same in every step, such as the packing of weights, goes before the loop."""
    states, buffers = _written(loop.before), dict.fromkeys(loop.buffers)
    carry = [nest for nest in loop.step if _written([nest]) & states]
    step = [nest for nest in loop.step if nest not in carry]
    timed = [x for x in find(step, ir.TensorLoad) if loop.time in set(find(x.indices, ir.Var))]
    outside = {x.source for x in find(step, ir.TensorLoad)} - loop.own - {x.source for x in timed}
    fixed = {x for x in outside if None not in map(constant, x.shape)}

    def part(
        name: str, nests: Sequence[tirx.Stmt], constants: Collection[ir.Var] = ()
    ) -> tirx.Stmt:
        results = (_written(nests) - loop.own) | states | set(find(carry, ir.Var))
        workload = workload_of(nests, results, constants, sch.workload.typical)
        func = scheduled(sch, rule, f"{label}.{name}", workload, sch.target)
        early, late = partition(workload, func)
        buffers.update(dict.fromkeys(func.body.block.alloc_buffers))
        for buffer in (x for x in func.body.block.alloc_buffers if x in _written(early)):
            rewriter.declare(buffer)
            del buffers[buffer]
        for nest in early:
            rewriter.nest(opaque([], nest, [], rewriter))
        return tirx.stmt_seq(*late)

    before = part("start", loop.before)
    body = tirx.stmt_seq(part("step", step, fixed), part("carry", carry))
    after = [part("finish", loop.after)] if loop.after else []
    rounds = TileLoop(loop.time, sch.extent(loop.steps), 1)
    whole = tirx.stmt_seq(before, opaque([rounds], body, [], rewriter), *after)
    used = set(find(whole, ir.Var))
    rewriter.nest(opaque([], whole, [x for x in buffers if x in used], rewriter))


def _written(nests: Iterable[tirx.Stmt]) -> set[ir.Var]:
    return {store.buffer for store in find(list(nests), tirx.BufferStore)}
