"""The schedule that rules write against: primitives, plus sampling, plans and questions."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, s_tir, tirx

from metasched.errors import UsageError, unknown
from metasched.ir.blocks import BlockInfo, analyse
from metasched.ir.exprs import constant, find
from metasched.ir.open_sizes import Typical, extent_of
from metasched.ir.target import Target
from metasched.ir.workload import Workload
from metasched.language.distributions import Distribution, V
from metasched.language.plan import Plan
from metasched.language.primitives import Intrinsics, Primitives
from metasched.language.recorder import Block, Loop
from metasched.language.rule import Rule
from metasched.language.sampler import Decision, Recipe, Sampler
from metasched.language.trace import Trace


@dataclass(frozen=True)
class Journal:
    """All that has happened in a run so far, each kind in order, for explaining it."""

    changes: list[str]
    """The primitives applied."""
    refusals: list[str]
    """The primitives refused, and why."""
    sites: list[tuple[Decision, Distribution[Any]]]
    """Each decision, with what it was drawn from."""
    claims: list[Block]
    reasons: list[str]
    """Those that rules gave for declining."""


class Schedule(Primitives):
    """One run of a probabilistic program over a workload."""

    def __init__(
        self,
        workload: Workload,
        target: Target,
        recipe: Recipe | None = None,
        library: Mapping[str, type[Rule]] | None = None,
        intrinsics: Intrinsics | None = None,
        rules: Sequence[Rule] = (),
    ) -> None:
        super().__init__(workload.func, intrinsics)
        self.workload = workload
        self.whole = workload
        """The workload that is being tuned. In a `part`, that is not `workload`."""
        self.target = target
        self.rules = tuple(rules)
        """Those of the space, in order."""
        self._prefix = ""
        self._sampler = Sampler(recipe or Recipe())
        self._library = library or {}
        self._rules = {rule.name: rule for rule in rules}
        self._plans: dict[Block, Plan] = {}
        self._errors: list[float] = []
        self._reasons: list[str] = []
        self._typical: Typical = tuple(
            zip(workload.func.params, workload.typical.values(), strict=False)
        )
        self.blocks()  # Labels the workload's own blocks by their positions.

    def trace(self) -> Trace:
        """The decisions and primitives so far, from which the program can be replayed."""
        decisions = tuple(self._sampler.decisions.values())
        error, warnings = sum(self._errors, 0.0), tuple(self._recorder.warnings)
        return Trace(self._recorder.steps(), decisions, error, warnings)

    def journal(self) -> Journal:
        """What the rules have changed, sampled, claimed and declined so far."""
        recorder, sampler = self._recorder, self._sampler
        sites = [(d, sampler.distributions[site]) for site, d in sampler.decisions.items()]
        refusals, reasons = list(recorder.refusals), list(self._reasons)
        return Journal(recorder.changes(), refusals, sites, list(self._plans), reasons)

    @contextlib.contextmanager
    def acting_as(self, rule: str, block: Block | None = None) -> Iterator[None]:
        """Credit steps, sites and claims to `rule`. The composer does this around each call."""
        recorder = self._recorder
        before = recorder.rule, recorder.scope
        recorder.rule, recorder.scope = rule, f"{block.label}/{rule}/" if block else f"{rule}/"
        try:
            yield
        finally:
            recorder.rule, recorder.scope = before

    # Sampling

    def sample(self, name: str, distribution: Distribution[V]) -> V:
        """Draw a concrete value. `name` need only be unique for this rule and block."""
        return self._sampler.decide(self._prefix + self._recorder.scope + name, distribution)

    # Working with other rules

    def claim(
        self,
        block: Block,
        tiles: Sequence[tuple[int, ...]] = (),
        *,
        order: Sequence[int] = (),
        vector_axis: int | None = None,
    ) -> Plan:
        """Take `block` for the rule at work, and publish its tile sizes."""
        order = order or range(len(tiles))
        self._plans[block] = Plan(self._recorder.rule, list(tiles), tuple(order), vector_axis)
        return self._plans[block]

    def plan_of(self, block: Block) -> Plan | None:
        """The plan for `block`, whichever rule claimed it. None if it is unclaimed."""
        return self._plans.get(block)

    def own_plan(self, block: Block) -> Plan | None:
        """The plan for `block`, if it is the rule at work that claimed it."""
        plan = self._plans.get(block)
        return plan if plan and plan.owner == self._recorder.rule else None

    def rule(self, name: str, **options: Any) -> Rule:
        """Another installed rule. Its methods, called from here, act for the calling rule.

        It has the options that the space gives it, but for those given here. List its name in
        your rule's `calls`, unless you first ask `has_rule`.
        """
        if listed := self._rules.get(name):
            return listed.configure(listed.options() | options) if options else listed
        if name not in self._library:
            raise UsageError(unknown("rule", name, self._library))
        return self._library[name].configure(options)

    def has_rule(self, name: str) -> bool:
        """Whether a rule of this name is installed."""
        return name in self._rules or name in self._library

    def part(self, name: str, workload: Workload, target: Target) -> "Schedule":
        """A schedule for a piece of this program, such as one tile, to put back with `rewrite`.

        Its sample sites, under `name`, its declared errors and its warnings belong to this run.
        """
        part = Schedule(workload, target, None, self._library, self._intrinsics, self.rules)
        part.whole, part._prefix = self.whole, f"{self._prefix}{name}."
        part._sampler, part._errors, part._reasons = self._sampler, self._errors, self._reasons
        part._recorder.warnings = self._recorder.warnings
        return part

    def declare_error(self, relative_error: float) -> None:
        """State what a rewrite adds to the error, so that the result check allows for it."""
        self._errors.append(relative_error)

    def decline(self, reason: str, *, warn: bool = False) -> None:
        """Say why the rule at work is about to return, for `--explain`. With `warn`, always."""
        self._reasons.append(reason)
        if warn:
            self._recorder.warnings.append(f"{self._recorder.rule} declined: {reason}")

    # Questions

    def info(self, block: Block | s_tir.SBlock) -> BlockInfo | None:
        """The block's axes and accesses; None unless it is a single store over plain axes."""
        return analyse(block.node if isinstance(block, Block) else block, self._typical)

    def extent(self, loop: Loop | tirx.For) -> int:
        """For planning: its extent, which may be an `OpenExtent`. 1 if outer loops decide it."""
        node = loop.node if isinstance(loop, Loop) else loop
        return extent_of(node.extent, self._typical) or 1

    def is_output(self, block: Block) -> bool:
        """Whether `block` writes one of the function's parameters."""
        params = set(self.func.params)
        return any(region.source in params for region in block.node.writes)

    def is_constant(self, buffer: ir.Var) -> bool:
        """Whether `buffer` is a constant input, or is computed from those alone."""
        func = self.func
        for param, argument in zip(func.params, self.workload.arguments, strict=True):
            if param.same_as(buffer):
                return argument.kind == "constant"
        if not any(argument.kind == "constant" for argument in self.workload.arguments):
            return False
        writers = [
            node
            for node in find(func.body.block.body, s_tir.SBlock)
            if any(region.source.same_as(buffer) for region in node.writes)
        ]
        sources = {region.source for node in writers for region in node.reads} - {buffer}
        if scalars := {param for param in func.params if not tirx.is_buffer_var(param)}:
            sources |= scalars.intersection(find(writers, ir.Var))
        return len(writers) == 1 and all(map(self.is_constant, sources))

    def own_loops(self, block: Block) -> list[Loop]:
        """The innermost loops around `block` that hold nothing else, outermost first."""
        own: list[Loop] = []
        for loop in reversed(self.loops(block)):
            if not isinstance(loop.node.body, tirx.For | s_tir.SBlockRealize):
                break
            own.insert(0, loop)
        return own

    def axis_loops(self, block: Block) -> list[Loop] | None:
        """The loop for each axis, if `block` still stands alone in one plain loop for each."""
        loops = self.loops(block)
        if not loops or loops != self.own_loops(block) or len(loops) != len(block.node.iter_vars):
            return None
        realize = loops[-1].node.body
        by_var = {loop.node.loop_var: loop for loop in loops if loop.is_serial}
        if constant(realize.predicate) != 1 or set(realize.iter_values) != set(by_var):
            return None
        return [by_var[value] for value in realize.iter_values]

    def loop_axes(self, block: Block) -> dict[Loop, frozenset[int]]:
        """The loops around `block`, outermost first, each with the axes that it moves."""
        used = [set(find(value, ir.Var)) for value in self.realize(block).iter_values]
        variables = {loop: loop.node.loop_var for loop in self.loops(block)}
        return {
            loop: frozenset(axis for axis, in_axis in enumerate(used) if var in in_axis)
            for loop, var in variables.items()
        }

    def tile_under(self, block: Block, loop: Loop) -> dict[int, int]:
        """How far each axis of `block` runs in one iteration of `loop`, for `Access.footprint`."""
        moves = list(self.loop_axes(block).items())
        tile: dict[int, int] = {}
        for inner, axes in moves[[outer for outer, _ in moves].index(loop) + 1 :]:
            for axis in axes:
                tile[axis] = tile.get(axis, 1) * self.extent(inner)
        return tile

    def realize(self, block: Block) -> s_tir.SBlockRealize:
        """The node that binds the axes of `block` to loops, and holds its predicate."""
        node, body = block.node, block.sref.parent.stmt.body
        nearby = list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]
        for realize in nearby:
            if isinstance(realize, s_tir.SBlockRealize) and realize.block.same_as(node):
                return realize
        return next(r for r in find(body, s_tir.SBlockRealize) if r.block.same_as(node))
