"""Taking matrix products out of a scan's step, where one product can serve all rounds."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import tensors
from .nodes import Input, Map, MatMul, Node, Reshape, Take, in_order, node, rewrite


@dataclass
class Round:
    """A scan that is being made. `held` and `given` stand for its states and its stacks' rows."""

    firsts: list[Node]
    held: list[Node]
    following: list[Node]
    stacks: list[Node]
    given: list[Node]
    rows: list[Node]

    def give(self, stack: Node) -> Node:
        """What stands for a row of it."""
        self.stacks.append(stack)
        self.given.append(stand_in(f"row {len(self.given)}", tensors.along(stack, 0, slice(1))))
        return self.given[-1]

    def rewrite(self, rule: Callable[[Node], Node | None]) -> None:
        def each(old: Node, inputs: list[Node]) -> Node:
            made = node(old.op, inputs, old.shape, old.dtype)
            return rule(made) or made

        outputs = rewrite([*self.following, *self.rows], each)
        self.following, self.rows = outputs[: len(self.held)], outputs[len(self.held) :]

    def is_fixed(self, x: Node) -> bool:
        """Whether it is the same in every round."""
        return {*self.held, *self.given}.isdisjoint(in_order([x]))

    def stack_of(self, x: Node) -> Node | None:
        """If it is one of the given rows, in whatever shape."""
        row = x.inputs[0] if isinstance(x.op, Reshape) else x
        return self.stacks[self.given.index(row)] if row in self.given else None


def stand_in(name: str, like: Node) -> Node:
    return node(Input(f"\0{name}", like.is_parameter), [], like.shape, like.dtype)


def do_ahead(loop: Round) -> None:
    """`row @ weights` and `table[row]` become rows of a stack, which is computed before."""

    def rule(x: Node) -> Node | None:
        match x:
            case Node(MatMul(), (left, right)) if x.rank == 2 and x.dtype == left.dtype:
                if (stack := loop.stack_of(left)) and loop.is_fixed(right):
                    rows = tensors.reshape(stack, (stack.shape[0], *left.shape))
                    return tensors.reshape(loop.give(tensors.matmul(rows, right)), x.shape)
            case Node(Take(axis, user, wraps), (table, index)) if index.size == 1:
                if (stack := loop.stack_of(index)) and loop.is_fixed(table):
                    at = tensors.reshape(stack, stack.shape[:1])
                    found = tensors.take(table, at, axis, user, wraps=wraps)
                    return tensors.reshape(loop.give(tensors.move_axis(found, axis, 0)), x.shape)
        return None

    loop.rewrite(rule)


def do_afterwards(loop: Round) -> dict[int, Callable[[Sequence[Node]], Node]]:
    """A state that only sums products, as a weight's gradient does, becomes one product of stacks.

    Gives, for each such state, what makes its last value from the stacks that are given out.
    """
    uses = Counter(x for y in in_order([*loop.following, *loop.rows]) for x in y.inputs)
    uses.update([*loop.following, *loop.rows])
    found = {}
    for number, (state, total) in enumerate(zip(loop.held, loop.following, strict=True)):
        others = [x for x in total.inputs if x is not state]
        if total.op != Map("add") or len(others) != 1 or uses[state] != 1 or uses[total] != 1:
            continue
        (product,) = others
        is_plain = isinstance(product.op, MatMul) and product.shape == state.shape
        if is_plain and product.rank == 2 and product.inputs[0].dtype == product.dtype:
            left, right = product.inputs
            found[number] = _summing(loop.firsts[number], len(loop.rows))
            sides = tensors.transpose(left, (1, 0)), right
            loop.rows += (tensors.reshape(x, (1, *x.shape)) for x in sides)
    return found


def _summing(first: Node, position: int) -> Callable[[Sequence[Node]], Node]:
    def last(stacks: Sequence[Node]) -> Node:
        left, right = (tensors.reshape(x, (-1, x.shape[-1])) for x in stacks[position:][:2])
        return tensors.apply("add", first, tensors.matmul(tensors.transpose(left, (1, 0)), right))

    return last
