"""Rolling a Python loop, which tracing has unrolled, into PyTorch's `scan`.

It serves Dynamo's graphs, before gradients are derived, and exported ones. A loop is a run of nodes
that repeats. In every round an operand has to be the same thing: a node of that round or of the
one before, a node from before the loop, or the next row of one.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..boundary import hint
from .rows import Builder, Rows, joined_pieces, value_of

aten = torch.ops.aten

_LEAST_ROUNDS, _MANY_ROUNDS, _MOST_NODES = 16, 64, 400
_LARGE = 1 << 18
"""A few steps on so many elements are better left to kernels of their own."""


class _Unlike(Exception):
    """The rounds differ in more than a scan can say."""


@dataclass
class _Loop:
    """Positions are within a round."""

    rounds: Sequence[Sequence[Node]]
    firsts: dict[int, Node] = field(default_factory=dict)
    """For each position that the next round reads, what the first round reads in its place."""
    carried: dict[tuple[int, int], int] = field(default_factory=dict)
    """Which of those an operand is, by its node's position and its own among the arguments."""
    read: dict[int, Rows] = field(default_factory=dict)
    written: dict[int, Rows] = field(default_factory=dict)
    given: dict[tuple[int, int], Rows] = field(default_factory=dict)
    """Operands whose rows were all taken before the loop, as by `unbind`."""
    others: dict[Node, None] = field(default_factory=dict)


def roll_loops(module: GraphModule) -> bool:
    rolled = set[Node]()
    for loop in _loops(module.graph, rolled):
        with contextlib.suppress(_Unlike):
            _roll(module, loop)
            rolled.update(*loop.rounds)
    if rolled:
        module.recompile()
    return bool(rolled)


def rolled_copy(module: GraphModule) -> GraphModule | None:
    """None if it has no such loop."""
    if not any(_loops(module.graph, set())):
        return None
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = GraphModule(module, graph)
    copy.meta.update(module.meta)
    return copy if roll_loops(copy) else None


def _loops(graph: Graph, gone: set[Node]) -> Iterator[_Loop]:
    nodes = list(graph.nodes)
    if torch.is_autocast_enabled("cpu") or any("autocast" in str(x.target) for x in nodes):
        return  # A scan's body would not see it.
    for rounds in _repetitions(nodes):
        for start in (0, 1):  # The first round may start from a state of another shape.
            if all(map(gone.isdisjoint, rounds[start:])):
                with contextlib.suppress(_Unlike):
                    yield _analysed(rounds[start:])


def _repetitions(nodes: Sequence[Node]) -> Iterator[list[Sequence[Node]]]:
    """Runs of nodes that look alike, cut into rounds. Those with the shortest rounds come first."""
    kinds: dict[object, int] = {}
    numbers = np.array([kinds.setdefault(_kind(x), len(kinds)) for x in nodes])
    for period in range(1, min(_MOST_NODES, len(nodes) // _LEAST_ROUNDS) + 1):
        is_alike = numbers[period:] == numbers[:-period]
        for start, end in np.flatnonzero(np.diff(is_alike, prepend=0, append=0)).reshape(-1, 2):
            if (count := (end - start) // period + 1) >= _LEAST_ROUNDS:
                yield [nodes[start + n * period :][:period] for n in range(count)]


def _kind(node: Node) -> object:
    if node.op not in ("call_function", "call_method"):
        return node
    blurred = map_aggregate(
        (node.args, node.kwargs), lambda x: type(x) if type(x) in (Node, int) else x
    )
    values = pytree.tree_leaves(value_of(node))
    types = [(x.shape, x.dtype, x.device) if torch.is_tensor(x) else x for x in values]
    return str(node.target), repr(blurred), repr(types)


def _operands(node: Node) -> list[Any]:
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def _analysed(rounds: Sequence[Sequence[Node]]) -> _Loop:
    loop = _Loop(rounds)
    places = {x: (n, at) for n, each in enumerate(rounds) for at, x in enumerate(each)}
    for at, column in enumerate(zip(*rounds, strict=True)):
        rows = Rows.of(column)
        if rows and rows.whole not in places:
            is_store = column[0].target is operator.setitem
            (loop.written if is_store else loop.read)[at] = rows
            continue
        if value_of(column[0]) is None or isinstance(
            column[0].target, torch._ops.HigherOrderOperator
        ):
            raise _Unlike
        for slot, seen in enumerate(zip(*map(_operands, column), strict=True)):
            if isinstance(seen[0], Node):
                _note_operand(loop, (at, slot), seen, [places.get(x) for x in seen])
            elif any(x != seen[0] for x in seen):
                raise _Unlike
    for at in loop.written:
        stored = [places.get(each[at].args[2]) for each in rounds]
        if stored[0] is None or stored != [(n, stored[0][1]) for n in range(len(rounds))]:
            raise _Unlike
    tensors = filter(torch.is_tensor, pytree.tree_leaves(list(map(value_of, rounds[0]))))
    is_large = any((hint(x.numel()) or 0) >= _LARGE for x in tensors)
    if not loop.firsts or (is_large and len(rounds) <= _MANY_ROUNDS):
        raise _Unlike
    return loop


def _note_operand(loop: _Loop, slot: tuple[int, int], seen: Sequence[Node], places: Any) -> None:
    if not any(places):
        if len(set(seen)) == 1:
            loop.others[seen[0]] = None
        elif rows := Rows.of(seen):
            loop.given[slot] = rows
        else:
            raise _Unlike
        return
    _, at = places[-1] or (0, -1)
    if places == [(n, at) for n in range(len(seen))]:
        return
    first, last = map(value_of, (seen[0], seen[-1]))
    is_alike = torch.is_tensor(first) and (first.dtype, str(first.shape)) == (
        last.dtype,
        str(last.shape),
    )
    if places != [None, *((n, at) for n in range(len(seen) - 1))] or not is_alike:
        raise _Unlike
    if loop.firsts.setdefault(at, seen[0]) is not seen[0]:
        raise _Unlike
    loop.carried[slot] = at


def _roll(module: GraphModule, loop: _Loop) -> None:
    rounds, members = loop.rounds, {x for each in loop.rounds for x in each}
    columns = list(zip(*rounds, strict=True))
    wanted = [at for at, column in enumerate(columns) if _is_stacked(column, at, loop, members)]
    body = _body(loop, wanted)
    stacks = [*loop.read.values(), *loop.given.values()]
    _require_pure(body, loop, stacks, members)

    graph, name = module.graph, f"loop_{rounds[0][0].name}"
    module.add_submodule(name, body)
    with graph.inserting_before(rounds[-1][-1].next):
        make = Builder(graph, value_of(next(iter(loop.firsts.values()))))
        firsts = [make.copy(x) for x in loop.firsts.values()]
        given = [rows.stacked(make) for rows in stacks] or [make.blank(len(rounds))]
        results = make.scan(name, body, firsts, given, tuple(loop.others))
        lasts = dict(zip(loop.firsts, results, strict=False))
        stacked = dict(zip(wanted, results[len(lasts) :], strict=True))
        for at, rows in loop.written.items():
            rows.fill(make, stacked[rounds[0].index(rounds[0][at].args[2])])
    for at, column in enumerate(columns):
        if at in stacked:
            _use_stack(make, column, stacked[at], members)
        elif at in lasts:
            column[-1].replace_all_uses_with(lasts[at], lambda user: user not in members)
    for node in reversed([x for each in rounds for x in each]):
        graph.erase_node(node)


def _is_stacked(column: Sequence[Node], at: int, loop: _Loop, members: set[Node]) -> bool:
    """Whether something outside needs more of it than a last state."""
    stores = {loop.rounds[0][position] for position in loop.written}
    used = column[:-1] if at in loop.firsts else column
    is_used = any(not members.issuperset(x.users) for x in used)
    if is_used and not torch.is_tensor(value_of(column[0])):
        raise _Unlike
    return is_used or not stores.isdisjoint(column[0].users)


def _body(loop: _Loop, wanted: Sequence[int]) -> GraphModule:
    """It takes the states, the rows and the others. A scan's results may be no views of those."""
    graph, nodes = Graph(), loop.rounds[0]
    make = Builder(graph, value_of(next(iter(loop.firsts.values()))))
    states = {at: make.input(first) for at, first in loop.firsts.items()}
    made = {nodes[at]: make.input(nodes[at]) for at in loop.read}
    given = {slot: make.input(_operands(nodes[slot[0]])[slot[1]]) for slot in loop.given}
    if not made and not given:
        make.input(make.fake(torch.empty, (), device="cpu"))
    made |= {x: make.input(x) for x in loop.others}
    given |= {slot: states[at] for slot, at in loop.carried.items()}
    for at, node in enumerate(nodes):
        if at not in loop.read and at not in loop.written:
            new = [
                given.get((at, slot)) or (made[x] if isinstance(x, Node) else x)
                for slot, x in enumerate(_operands(node))
            ]
            args, kwargs = map_aggregate((node.args, node.kwargs), lambda _, new=new: new.pop(0))
            made[node] = graph.create_node(node.op, node.target, args, kwargs)
            made[node].meta["val"] = value_of(node)
    graph.output([make.copy(made[nodes[at]]) for at in (*loop.firsts, *wanted)])
    return GraphModule({}, graph)


def _require_pure(
    body: GraphModule, loop: _Loop, stacks: Sequence[Rows], members: set[Node]
) -> None:
    """No round may draw random numbers, or write to what another reads."""
    operands = *loop.firsts.values(), *(rows.whole for rows in stacks), *loop.others
    outside = _memories([value_of(x) for x in operands])
    written = [value_of(rows.whole) for rows in loop.written.values()]
    if len(_memories(written) - outside) < len(written):
        raise _Unlike
    for node in members:  # What is written through a view afterwards would go astray.
        users = (x for x in node.users if x not in members and not joined_pieces(x))
        if any(users) and not _memories(value_of(node)).isdisjoint(outside):
            raise _Unlike
    inputs = [x.meta["val"] for x in body.graph.find_nodes(op="placeholder")]
    with inputs[0].fake_mode, _Watch(_memories(inputs)):
        body(*inputs)


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, guarded: set[StorageWeakRef]) -> None:
        super().__init__()
        self._guarded = guarded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        changed = [named.get(x.name) for x in func._schema.arguments if x.is_write]
        is_seeded = torch.Tag.nondeterministic_seeded in func.tags
        if is_seeded or not _memories(changed).isdisjoint(self._guarded):
            raise _Unlike
        return func(*args, **(kwargs or {}))


def _memories(values: Any) -> set[StorageWeakRef]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}


def _use_stack(make: Builder, column: Sequence[Node], stack: Node, members: set[Node]) -> None:
    """Where all its rows are joined again, the stack takes their place whole."""
    graph = stack.graph
    for user in [x for x in column[-1].users if x not in members]:
        if found := joined_pieces(user):
            with graph.inserting_before(user):
                if whole := make.joined(*found, column, stack):
                    user.replace_all_uses_with(whole)
                    graph.erase_node(user)
    for number, node in enumerate(column):
        if not members.issuperset(node.users):
            with graph.inserting_before(stack.next):
                row = make.copy(make(aten.select.int, stack, 0, number))
            node.replace_all_uses_with(row, lambda user: user not in members)
