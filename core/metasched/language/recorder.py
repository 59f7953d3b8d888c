"""Handles on blocks and loops, and the bookkeeping that turns calls on them into a trace."""

import functools
import inspect
import keyword
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from metasched.errors import MetaschedError, PrimitiveError, Reject
from metasched.ir.exprs import constant
from metasched.ir.workload import unique_name
from metasched.language.trace import Name, PrimitiveCall


@dataclass(eq=False, repr=False)
class Handle:
    """A block or a loop. It follows its statement through transformations, and is unique to it."""

    name: str
    label: str
    """Identifies it by where it came from, so that sample sites survive renaming."""
    rv: Any
    sref: s_tir.StmtSRef
    _owner: "_TvmSchedule"
    """Keeps the statement alive, which `sref` points to without owning it."""

    @property
    def node(self) -> Any:
        """The TVM statement as it now stands; None once a transformation has removed it."""
        return self.sref.stmt

    def __repr__(self) -> str:
        return self.name


class Block(Handle):
    """A block: one computation over its axes."""


class Loop(Handle):
    """A loop."""

    @property
    def extent(self) -> int | None:
        """The number of iterations; None where it depends on outer loops or on an open size."""
        return constant(self.node.extent)

    @property
    def is_serial(self) -> bool:
        """Whether it has yet to be made parallel, vectorised, unrolled or bound."""
        return bool(self.node.kind == tirx.ForKind.SERIAL)


class Recorder:
    """Makes calls on a TVM schedule, and keeps the steps that would make them again."""

    def __init__(self, func: Any) -> None:
        self.rule = ""
        """The rule at work, which is credited with new steps."""
        self.scope = ""
        """Where that rule is at work, which prefixes the labels of new blocks."""
        self.refusals: list[str] = []
        """Why each illegal primitive was refused, whether or not its rule carried on."""
        self.warnings: list[str] = []
        """What the user is to be told, if the rules go on to finish this program."""
        self._steps: list[PrimitiveCall] = []
        self._queries: set[int] = set()
        self._answers: dict[tuple[str, tuple[Any, ...]], Any] = {}
        self._names = {"sch", "T", "schedule"}
        self._labels: Counter[str] = Counter()
        self._handles: dict[Any, Handle] = {}
        self.tvm = _TvmSchedule(func)

    def call(self, op: str, args: tuple[Any, ...], action: Callable[[], Any]) -> Any:
        """Record that `op(*args)` is done by `action`, and return handles for what that gives."""
        self._answers.clear()
        return self._record(op, args, action)

    def _record(self, op: str, args: tuple[Any, ...], action: Callable[[], Any]) -> Any:
        try:
            outcome = action()
        except MetaschedError:
            raise
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().rpartition("\n")[2].removeprefix("ScheduleError: ")
            self.refusals.append(f"{op}: {reason}")
            if isinstance(error, s_tir.ScheduleError):
                raise Reject(self.refusals[-1]) from error
            self.warnings.append(f"{self.rule} went on after an error in {op}: {reason}")
            raise PrimitiveError(self.refusals[-1]) from error
        result: Any = None
        names: str | tuple[str, ...] | None = None
        if isinstance(outcome, s_tir.schedule.SBlockRV | s_tir.schedule.LoopRV):
            result = self._handle(outcome)
            names = result.name
        elif outcome is not None:
            result = [self._handle(rv) for rv in outcome]
            names = tuple(handle.name for handle in result)
        self._steps.append(PrimitiveCall(op, tuple(map(_named, args)), names, self.rule))
        return result

    def query(self, op: str, args: tuple[Any, ...], action: Callable[[], Any]) -> Any:
        """As `call`, for a step that changes nothing. It is kept only if its answer is used."""
        if (op, args) not in self._answers:
            self._answers[op, args] = self._record(op, args, action)
            self._queries.add(len(self._steps) - 1)
        return self._answers[op, args]

    def restart(self, func: Any) -> None:
        """Go on with another function. A block's handle passes to the one of the same name.

        Blocks that share a name, as partial sums do, pass in order if there are as many as before.
        """
        handles, before = self._handles, self._leaves_by_name()
        self.tvm, self._handles = _TvmSchedule(func), {}
        after = self._leaves_by_name()
        for name, old in before.items():
            if len(old) == len(after.get(name, ())):
                for (_, previous), (rv, sref) in zip(old, after[name], strict=True):
                    if block := handles.pop(previous, None):
                        block.rv, block.sref, block._owner = rv, sref, self.tvm
                        self._handles[sref] = block
        for removed in handles.values():
            removed.sref, removed._owner = _REMOVED, self.tvm

    def _leaves_by_name(self) -> dict[str, list[tuple[Any, s_tir.StmtSRef]]]:
        found: dict[str, list[tuple[Any, s_tir.StmtSRef]]] = {}
        for rv in self.leaves():
            sref = self.tvm.get_sref(rv)
            found.setdefault(str(sref.stmt.name_hint), []).append((rv, sref))
        return found

    def leaves(self) -> list[Any]:
        """TVM's variables for the blocks under the root, in the order in which they run."""
        root = self.tvm.get_sblock(str(self.tvm.func.body.block.name_hint))
        return list(self.tvm.get_child_blocks(root))

    def steps(self) -> tuple[PrimitiveCall, ...]:
        """The steps so far, less the queries that nothing needs."""
        introduced: dict[str, int] = {}
        for position, step in enumerate(self._steps):
            for name in step.result_names:
                introduced.setdefault(name, position)
        needed: set[int] = set()
        for position in reversed(range(len(self._steps))):
            if position not in self._queries or position in needed:
                needed.add(position)
                needed.update(introduced[name] for name in self._steps[position].argument_names)
        return tuple(self._steps[position] for position in sorted(needed))

    def changes(self) -> list[str]:
        """The primitives applied so far, without the queries."""
        return [step.op for i, step in enumerate(self._steps) if i not in self._queries]

    def _handle(self, rv: Any) -> Handle:
        sref = self.tvm.get_sref(rv)
        if sref not in self._handles:
            node = sref.stmt
            if isinstance(node, s_tir.SBlock):
                label = f"{self.scope}b{self._labels[self.scope]}"
                self._labels[self.scope] += 1
                handle: Handle = Block(self._new_name(node.name_hint), label, rv, sref, self.tvm)
            else:
                handle = Loop(self._new_name(node.loop_var.name), "", rv, sref, self.tvm)
            self._handles[sref] = handle
        return self._handles[sref]

    def _new_name(self, hint: str) -> str:
        name = re.sub(r"\W|^(?=\d)|^$", "_", str(hint), flags=re.ASCII)
        name = unique_name(name + "_" * keyword.iskeyword(name), self._names)
        self._names.add(name)
        return name


class _Removed:
    stmt = None


_REMOVED = _Removed()


class _TvmSchedule:
    """TVM's schedule without its checks of argument types, which cost more than most primitives."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        # A detailed error costs a millisecond, and the search provokes many.
        self._schedule = s_tir.Schedule(func, error_render_level="fast")

    @property
    def func(self) -> tirx.PrimFunc:
        return self._schedule.mod["main"]

    def __getattr__(self, name: str) -> Any:
        method = functools.partial(inspect.unwrap(getattr(s_tir.Schedule, name)), self._schedule)
        setattr(self, name, method)
        return method


def _named(value: Any) -> Any:
    if isinstance(value, Handle):
        return Name(value.name)
    return [_named(item) for item in value] if isinstance(value, list | tuple) else value
