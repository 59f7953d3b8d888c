"""A graph of tensors, made of a few operations.

Nodes are immutable, and there is one for each distinct computation, so equal subgraphs merge as
they are made. The operands of an operation have the same rank, except those of `Take`. A tensor
that never has elements is a constant or a broadcast of one, and is the operand of nothing else.

An extent is a number or an open `Size`. Only the number 1 broadcasts, and extents that have to be
equal have the same form. So a graph is right at every size, also where an open one is 0 or 1.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from metasched import Array
from metasched.sizes import Extent, Size, value_of

T = TypeVar("T")
Shape = tuple[Extent, ...]
Axes = tuple[int, ...]
"""Dimensions, or a fixed number for each."""
Reducer = Literal["sum", "max", "min", "prod", "peak"]
"""A peak is a maximum that is never -inf. TVM vectorises only that kind."""

WORD = "uint32"
"""The type that holds several codes of a `Dequantise`."""

_LARGE = 1009


class Unsupported(Exception):
    """Says what cannot be done. The importer adds which node asked for it."""


@dataclass(frozen=True)
class Input:
    name: str
    is_parameter: bool = False
    """It is a weight, whose values each call brings."""


@dataclass(frozen=True, eq=False)
class Constant:
    value: Array


@dataclass(frozen=True)
class Extents:
    """A few integers, of which some are open sizes."""

    values: Shape


@dataclass(frozen=True)
class Iota:
    """Counts along its one dimension that is not 1."""

    start: Extent
    step: Extent


@dataclass(frozen=True)
class Reshape:
    """The same bytes in another shape."""


@dataclass(frozen=True)
class Transpose:
    order: Axes


@dataclass(frozen=True)
class Slice:
    starts: Shape
    steps: Axes


@dataclass(frozen=True)
class Broadcast:
    """Repeats dimensions of extent 1."""


@dataclass(frozen=True)
class Pad:
    """Element i goes to `before + i * stride`, and all the others are `value`."""

    before: Shape
    strides: Axes
    value: float


@dataclass(frozen=True)
class Dequantise:
    """A matrix of `(code - zero) * scale`, from those three. Like a view, it is never stored.

    Along `axis`, each `block` of codes has a scale and a zero point. One zero point may serve all.
    Codes are packed into words as `blockwise` describes, or are int8 with a zero point of 0.
    """

    axis: int
    block: int
    bits: int
    rounds_activations: bool = False
    """Whether the other operand of a matmul may be rounded to int8."""


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Take:
    """`numpy.take` of the first operand, at the second."""

    axis: int
    user: str = field(compare=False)
    """The node of the source model, to name when an index is out of range."""
    wraps: bool = True
    """Whether negative indices count from the end. If not, they are out of range."""


@dataclass(frozen=True)
class Map:
    """One of `scalars.FUNCTIONS` or "bitcast", on each element. Operands broadcast."""

    function: str


@dataclass(frozen=True)
class Reduce:
    """In its own type, which may be the wider. The reduced dimensions stay, with extent 1."""

    reducer: Reducer
    axes: Axes


@dataclass(frozen=True)
class MatMul:
    """Batch dimensions broadcast. Like `Reduce` and `Conv`, it sums in its own type."""


@dataclass(frozen=True)
class Conv:
    """Of padded data (n, ..., channels) with weights (..., channels / groups, filters)."""

    strides: Axes
    dilations: Axes
    groups: int


@dataclass(frozen=True)
class Pool:
    """Of padded data (n, ..., channels)."""

    reducer: Reducer
    window: Axes
    strides: Axes
    dilations: Axes


@dataclass(frozen=True)
class Scatter:
    """The first operand, with each element of the third combined in at the place in the second.

    Places run along `axis`, and broadcast. They are in range, or else -1, which is skipped.
    """

    axis: int
    function: str | None
    """One of `Map`'s. With None, the last to be written stays."""


@dataclass(frozen=True)
class Segments:
    """Row n reduces the first operand's rows from n of the second up to n of the third."""

    reducer: Reducer


@dataclass(frozen=True)
class Body:
    """One round of a scan, as a graph of its own."""

    inputs: tuple["Node", ...]
    """An `Input` for each state, for each row that it is given, and for each other operand."""
    following: tuple["Node", ...]
    """The next value of each state."""
    rows: tuple["Node", ...]
    """What it gives out. Like the rows that it is given, each has a first extent of 1."""
    stacks: int
    """How many rows it is given."""

    @property
    def outputs(self) -> tuple["Node", ...]:
        return *self.rows, *self.following


@dataclass(frozen=True)
class Scan:
    """One result of `count` rounds: the stack of one of the body's rows, or a last state.

    The operands are the first states, the stacks with a row for each round, and the others.
    """

    body: Body
    count: Extent
    result: int
    """Its position among the body's outputs."""
    ranks: bool = False
    """Whether it sorts the rows of its first other operand, and gives out the places."""


View = Transpose | Slice | Broadcast | Pad
"""These only change where an element is found, so each kernel that reads one does it itself."""
Heavy = MatMul | Conv | Pool
Generated = Extents | Iota
"""What would be a constant, if the sizes were fixed."""
Moving = Reshape | View | Dequantise | Concat | Take
Op = Input | Constant | Generated | Moving | Map | Reduce | Heavy | Scatter | Segments | Scan


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Make one with `node`, or better with the functions of `tensors`."""

    op: Op
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: str
    depth: int
    """The longest chain of operations behind it, less reshapes and transposes."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @functools.cached_property
    def nominal_size(self) -> int:
        """For heuristics alone: its size if every open dimension is large."""
        return math.prod(map(nominal, self.shape))

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """Raises `Undecided` if an extent is open."""
        return tuple(map(int, self.shape))

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def value(self) -> Array | None:
        """None unless it is a constant."""
        return self.op.value if isinstance(self.op, Constant) else None

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant, as it is or still packed."""
        is_packed = isinstance(self.op, Dequantise) and self.inputs[0].value is not None
        return is_packed or self.value is not None

    @property
    def is_parameter(self) -> bool:
        """Whether it is a weight, or an input that is one, or a view or a cast of that."""
        if isinstance(self.op, Reshape | View) or self.op == Map("cast"):
            return self.inputs[0].is_parameter
        return self.is_weight or (isinstance(self.op, Input) and self.op.is_parameter)

    def __repr__(self) -> str:
        return f"<{type(self.op).__name__} {self.dtype}{list(self.shape)}>"


_made: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def node(op: Op, inputs: Sequence[Node], shape: Iterable[Extent], dtype: str | None = None) -> Node:
    """By default it has the type of its first input."""
    shape = tuple(n if isinstance(n, Size) else int(n) for n in shape)
    dtype = dtype or inputs[0].dtype
    if 0 in shape:
        empty = constant(np.empty([1 if isinstance(n, Size) else n for n in shape], dtype))
        if is_fixed(shape):
            return empty
        op, inputs = Broadcast(), [empty]
    key = op, tuple(inputs), shape, dtype
    depth = max((x.depth for x in inputs), default=0) + (not isinstance(op, Reshape | Transpose))
    return _made.setdefault(key, Node(*key, depth))


def constant(value: Any, dtype: str | None = None) -> Node:
    array = np.asarray(value, dtype)
    made = Node(Constant(array), (), array.shape, array.dtype.name, 0)
    return (
        _made.setdefault((array.tobytes(), made.shape, made.dtype), made)
        if array.size == 1
        else made
    )


def once_for_each_node(function: Callable[..., T]) -> Callable[..., T]:
    """Keep its results as long as its first argument lives. They must not refer to that."""
    kept: weakref.WeakKeyDictionary[Node, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(first: Node, *others: Any) -> T:
        own = kept.setdefault(first, {})
        if others not in own:
            own[others] = function(first, *others)
        return own[others]

    return remembering


def identity(reducer: Reducer, dtype: str) -> float:
    """What it makes of no elements."""
    if reducer in ("sum", "prod"):
        return int(reducer == "prod")
    if "float" in dtype:
        return math.inf if reducer == "min" else -math.inf
    return np.iinfo(dtype).max if reducer == "min" else np.iinfo(dtype).min


def is_fixed(extents: Iterable[Any]) -> bool:
    return not any(isinstance(extent, Size) for extent in extents)


def nominal(extent: Extent) -> int:
    if not isinstance(extent, Size):
        return extent
    return int(max(2, value_of(extent, dict.fromkeys(extent.names, _LARGE))))


def open_sizes(x: Node) -> list[Size]:
    """Those in its shape and in its operation."""
    parts = (
        part if isinstance(part, tuple) else [part] for part in (x.shape, *vars(x.op).values())
    )
    return [each for part in parts for each in part if isinstance(each, Size)]


def in_order(outputs: Iterable[Node]) -> Iterator[Node]:
    """Every node that `outputs` need, each after its inputs."""
    seen: set[Node] = set()
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        current, is_ready = stack.pop()
        if is_ready:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            stack.extend((operand, False) for operand in reversed(current.inputs))


def siblings_key(scan: Node) -> object:
    """Equal for the results of one scan."""
    assert isinstance(scan.op, Scan)
    return scan.op.body, scan.op.count, scan.inputs


def rewrite(outputs: Sequence[Node], rule: Callable[[Node, list[Node]], Node]) -> list[Node]:
    """Rebuild the graph. `rule` gets each old node with its new inputs, and gives the new one."""
    new: dict[Node, Node] = {}
    for old in in_order(outputs):
        new[old] = rule(old, [new[operand] for operand in old.inputs]) if old.inputs else old
    return [new[output] for output in outputs]
