"""From graphs to tasks and calls. Equal kernels become one task, and equal weights one weight."""

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from metasched import Array, Workload
from metasched.backends import Bound, ModelOptions, Sizes, Task
from metasched.sizes import Extent, Size, value_of

from ..graph.nodes import (
    Conv,
    Dequantise,
    Input,
    Map,
    MatMul,
    Node,
    Pool,
    Reduce,
    Scan,
    Scatter,
    Segments,
    Take,
    constant,
    in_order,
    node,
)
from ..graph.tensors import with_rank
from ..passes import ties
from ..passes.caches import is_appending
from ..passes.last_bits import feeding_steps
from ..passes.rounding import holds_rounding
from ..variants import Call, tail_of
from .fusion import Fusion, stored
from .grouping import group
from .loops import structure_of, to_workload

_NAMED_STEPS = 4
_CACHED_BYTES = 8 << 20
"""With more weights than this, one run is taken to push them out of the caches before the next."""
_MANY_ROWS = 128
"""From here on, more rows hardly change which schedule is the best."""
_FEW_ROWS = 16


@dataclass(frozen=True)
class Extracted:
    calls: list[tuple[Call, ...]]
    """For each sub-range."""
    rounded: dict[str, tuple[Node, str]]
    """The results that are rounded, by their names in the calls, and what makes each."""


class Extraction:
    """Collects the tasks and weights of a model, over all the shapes that it is built for."""

    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self.weights: dict[str, Array] = {}
        self._workloads: dict[str, Workload] = {}
        self._counts: Counter[int] = Counter()
        self._priorities: Counter[int] = Counter()
        self._written: dict[object, tuple[Workload, dict[str, Size]]] = {}
        """By `structure_of`, since each layer of a model repeats the kernels of the one before."""
        self._sized: dict[tuple[object, ...], Workload] = {}

    @property
    def tasks(self) -> tuple[Task, ...]:
        is_cold = sum(weight.nbytes for weight in self.weights.values()) > _CACHED_BYTES
        return tuple(
            Task(x.cold() if is_cold else x, self._counts[n], priority=self._priorities[n])
            for n, x in enumerate(self._workloads.values())
        )

    def add(
        self,
        outputs: Mapping[str, Node],
        typical: Sequence[Sizes],
        awkward: Sequence[Sizes],
        caches: Iterable[str] = (),
        priority: int = 1,
    ) -> Extracted:
        """What computes one graph. `typical` has sizes for each sub-range, the largest last."""
        names: dict[Node, str] = {}
        for name, output in outputs.items():
            if output.size == 0:
                continue
            output = stored(output)
            while not output.inputs or output in names:  # Nothing would write it, so copy it.
                whole = with_rank(output, max(1, output.rank))
                output = node(Map("cast"), [whole], whole.shape)
            names[output] = name
        aligned = (x for x in caches if _row_bytes(outputs[x]) % self._options.offset_multiple == 0)
        appended = {outputs[name] for name in aligned if _place_tail(outputs[name], name, names)}
        steps: list[list[Call]] = []
        rounded, feeding, panels = {}, feeding_steps(names), ties.storage(names)
        # A program has a task even if no output has any elements.
        roots = list(names) or [node(Map("cast"), [constant([0], "int32")], [1])]
        for kernel in group(roots, self._options):
            root = kernel.root
            if root in appended:  # Its parts are in their places already.
                continue
            structure, operands = structure_of(kernel, panels)
            if structure not in self._written:
                self._written[structure] = to_workload(
                    kernel, _describe(kernel, typical[-1]), panels
                )
            workload, sizes = self._written[structure]
            if not feeding.isdisjoint(kernel.results):
                workload = dataclasses.replace(workload, feeds_a_step=True)
            read = [self._name(x, names, panels.get(x)) for x in map(stored, operands)]
            # No model has such names.
            results = [
                names.setdefault(x, f"\0{len(steps)}.{n}") for n, x in enumerate(kernel.results)
            ]
            values, bounds = (*read, *results), _bounds(kernel, operands)
            calls = [
                Call(self._task(kernel, workload, sizes, at, awkward), values, bounds, sizes)
                for at in _timed_sizes(kernel, typical)
            ]
            for call in calls:
                self._counts[call.task] += 1
                self._priorities[call.task] = max(self._priorities[call.task], priority)
            steps.append(calls)
            if holds_rounding(root):
                rounded[results[0]] = root, f"kernel {len(steps)} ({workload.name})"
        return Extracted(list(zip(*steps, strict=True)), rounded)

    def _task(
        self,
        kernel: Fusion,
        workload: Workload,
        meanings: Mapping[str, Size],
        timed: Sizes,
        checked: Sequence[Sizes],
    ) -> int:
        """Its position. The sizes are those of the model's dimensions."""

        def own(sizes: Sizes) -> Sizes:
            return {name: value_of(size, sizes) for name, size in meanings.items()}

        if meanings:
            key = workload.key, *own(timed).values()
            if key not in self._sized:
                sized = workload.for_sizes([own(timed)], map(own, checked))
                self._sized[key] = dataclasses.replace(sized, name=_describe(kernel, timed))
            workload = self._sized[key]
        self._workloads.setdefault(workload.key, workload)
        return list(self._workloads).index(workload.key)

    def _name(self, value: Node, names: dict[Node, str], panels: ties.Panels | None) -> str:
        if isinstance(value.op, Input):
            return value.op.name
        if value not in names:
            assert value.value is not None
            array = panels.content() if panels else value.value
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            names[value] = f"\0{hashlib.sha256(content.data).hexdigest()}"
            self.weights.setdefault(names[value], content)
        return names[value]


def _row_bytes(cache: Node) -> int:
    """Or what those are a multiple of, if a row has an open size."""
    fixed = (extent for extent in cache.shape[1:] if isinstance(extent, int))
    return math.prod(fixed) * np.dtype(cache.dtype).itemsize


def _place_tail(cache: Node, name: str, names: dict[Node, str]) -> bool:
    """Have its new part computed where it belongs, unless that is wanted elsewhere too."""
    if not is_appending(cache) or names.get(cache) != name:
        return False
    tail = stored(cache.inputs[1])
    if not tail.inputs or tail in names or holds_rounding(tail):
        return False
    names[tail] = tail_of(name)
    return True


def _timed_sizes(kernel: Fusion, typical: Sequence[Sizes]) -> list[Sizes]:
    """For each sub-range, the sizes that its task is tuned for. Each further task costs a build."""
    product = kernel.anchor
    if isinstance(kernel.root.op, Scan):
        step = in_order(kernel.root.op.body.outputs)
        product = next((x for x in step if isinstance(x.op, MatMul)), None)
    if product is None or not isinstance(product.op, MatMul | Conv):
        return [typical[-1]] * len(typical)
    rows = product.shape[-2] if isinstance(product.op, MatMul) else math.prod(product.shape[:-1])
    # With few rows, a product of two computed operands takes no time beside one with weights.
    least = 0 if any(x.is_parameter for x in product.inputs) else _FEW_ROWS
    chosen = [typical[-1]]
    for sizes in typical[-2::-1]:
        own, larger = value_of(rows, sizes), value_of(rows, chosen[-1])
        is_apart = least < own < _MANY_ROWS and 2 * own <= larger
        chosen.append(sizes if is_apart else chosen[-1])
    return chosen[::-1]


def _bounds(kernel: Fusion, operands: list[Node]) -> tuple[Bound, ...]:
    bounds = []
    for member in kernel.members:
        if isinstance(member.op, Take) and member.inputs[1].value is None:
            table, indices = member.inputs
            extent = table.shape[member.op.axis]
            floor = -extent if member.op.wraps else 0
            bounds.append(Bound(operands.index(indices), floor, extent, member.op.user))
    return tuple(bounds)


def _describe(kernel: Fusion, sizes: Sizes) -> str:
    """Such as `matmul+add+erf 128x3072 k=768`. An open extent is a typical size, as in `~47`."""

    def text(extent: Extent) -> str:
        return f"~{value_of(extent, sizes)}" if isinstance(extent, Size) else str(extent)

    members = kernel.members[::-1]
    steps = list(dict.fromkeys(filter(None, map(_step, members)))) or ["copy"]
    name = "+".join(steps[:_NAMED_STEPS]) + "+..." * (len(steps) > _NAMED_STEPS)
    shape = "x".join(text(extent) for extent in kernel.root.shape if extent != 1) or "1"
    match kernel.anchor:
        case Node(MatMul(), (left, _)):
            return f"{name} {shape} k={text(left.shape[-1])}"
        case Node(Conv(strides), (_, weights)):
            stride = f" stride={max(strides)}" * (max(strides) > 1)
            return f"{name} {shape} k={'x'.join(map(str, weights.shape[:-1]))}{stride}"
    return f"{name} {shape}"


def _step(member: Node) -> str | None:
    match member.op:
        case Map(function):
            return function
        case Reduce(reducer):
            return f"reduce_{reducer}"
        case Pool(reducer):
            return f"pool_{reducer}"
        case Dequantise(bits=bits) if member.is_weight:
            return f"int{bits}"
        case MatMul() | Conv() | Take() | Scatter() | Segments() | Scan():
            return type(member.op).__name__.lower()
    return None
