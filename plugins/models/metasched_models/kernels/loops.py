"""A kernel as a loop program, in TE.

Elementwise operations become one expression, so that the rules see a single epilogue. A node gets
a stage of its own only where it reduces, or where its expression would be evaluated again.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from metasched import Workload
from metasched.rules import recurrence, reduce_segments, scatter
from metasched.sizes import Extent, Size, bounds

from ..graph.dimensions import groups, inverse
from ..graph.nodes import (
    WORD,
    Broadcast,
    Concat,
    Conv,
    Dequantise,
    Extents,
    Generated,
    Heavy,
    Iota,
    Map,
    MatMul,
    Node,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Segments,
    Shape,
    Slice,
    Take,
    Transpose,
    View,
    identity,
)
from ..passes import quantised
from ..passes.ties import PANEL, Panels, Storage, is_in_panels
from . import fusion, scalars
from .elements import Element, Index, Stored, Variables, as_tensor, stored
from .formulas import formulas_in, literal
from .fusion import Fusion, fuse, is_free, joined
from .joins import by_branches, by_windows
from .sums import reduction

_LARGEST_EXPRESSION = 96
_OVERLAP = 1.5
"""Slices that together are this many times their source are a stencil's windows."""
_OWN_STAGE = Heavy | Reduce | Scatter | Segments | Scan


def to_workload(kernel: Fusion, name: str, storage: Storage) -> tuple[Workload, dict[str, Size]]:
    """The workload, and what each of its open sizes stands for."""
    sizes, formulas = Variables(), formulas_in(kernel)
    loaded: dict[Node, te.Tensor] = {}

    def load(operand: Node) -> Element:
        if operand in formulas:
            return functools.partial(formulas[operand].at, dtype=operand.dtype)
        return _load(operand, loaded, sizes, storage.get(operand))

    elements = _elements(kernel, load, sizes, storage)
    results = [_stage(x, elements[x], sizes).tensor for x in kernel.results]
    constants = [tensor.name for node, tensor in loaded.items() if node.value is not None]
    meanings = {str(var.name): size for size, var in sizes.by_size.items()}
    arguments = [*sizes.by_size.values(), *loaded.values(), *results]
    # `_taken` has clamped every index that comes from data.
    return Workload.of(
        arguments, name=name, constants=constants, sizes=meanings, trusts_indices=True
    ), meanings


def _elements(
    kernel: Fusion, load: Callable[[Node], Element], sizes: Variables, storage: Storage
) -> dict[Node, Element]:
    staged, members = _stages(kernel), set(kernel.members)
    elements: dict[Node, Element] = {}
    for node in (x for x in reversed(kernel.members) if x not in elements):
        for operand in (x for x in node.inputs if x not in members and x not in elements):
            elements[operand] = load(operand)
        operands = [elements[operand] for operand in node.inputs]
        if isinstance(node.op, Scan):
            elements |= _scanned(node.op, kernel.results, operands, sizes)
            continue
        if quantised.has_reduced_range(node):
            operands[1] = _in_reduced_range(operands[1], node.inputs[1].shape)
        is_tied = isinstance(node.op, MatMul) and is_in_panels(node.inputs[1], storage)
        if is_tied:
            element = _in_whole_panels(node, operands, sizes)
        else:
            element = by_windows(node, elements) or _element(
                node, operands, sizes, is_grouped=bool(kernel.parts)
            )
        is_inner_stage = node in staged and node is not kernel.root
        elements[node] = _stage(node, element, sizes) if is_inner_stage else element
    return elements


def _scanned(
    scan: Scan, results: Sequence[Node], operands: Sequence[Element], sizes: Variables
) -> dict[Node, Element]:
    """The kernels of its body are the stages of one step."""
    body, count = scan.body, len(scan.body.following)
    wanted = {x.op.result: x for x in results if isinstance(x.op, Scan)}
    rows = [x for n, x in enumerate(body.rows) if n in wanted]
    outputs = list(dict.fromkeys((*body.following, *rows)))
    parts = fuse([x for x in map(fusion.stored, outputs) if x.inputs])

    def tensor(x: Node, element: Element, name: str) -> te.Tensor:
        return as_tensor(sizes.shape(x.shape), element, name)

    def step(number: Any, states: Sequence[te.Tensor]) -> tuple[list[te.Tensor], list[te.Tensor]]:
        known: dict[Node, Element] = dict(zip(body.inputs, operands, strict=True))
        known |= zip(body.inputs, map(Stored, states), strict=False)
        for x in body.inputs[count:][: body.stacks]:
            known[x] = Stored(tensor(x, _at_row(known[x], number), "given"))

        def load(x: Node) -> Element:
            return known.get(x) or _reshaped(known[x.inputs[0]], x, sizes)

        if parts:
            whole = joined(parts, [part.root for part in parts])
            known |= _elements(whole, load, sizes, {})
        made = {x: tensor(x, load(x), "made") for x in outputs}
        return [made[x] for x in body.following], [made[x] for x in rows]

    firsts = [tensor(x, first, "first") for x, first in zip(body.following, operands, strict=False)]
    lasts = [n - len(body.rows) for n in sorted(wanted) if n >= len(body.rows)]
    tensors = recurrence(sizes.extent(scan.count), firsts, step, lasts)
    return {wanted[n]: Stored(x) for n, x in zip(sorted(wanted), tensors, strict=True)}


def _at_row(stack: Element, number: Any) -> Element:
    return lambda index: stack([number, *index[1:]])


def structure_of(kernel: Fusion, storage: Storage) -> tuple[object, list[Node]]:
    """All that its workload depends on, and the nodes that are the workload's inputs."""
    members, formulas = kernel.members[::-1], formulas_in(kernel)
    outside = dict.fromkeys(x for member in members for x in member.inputs if x not in members)
    numbers = {x: n for n, x in enumerate((*outside, *members))}

    def operand(x: Node) -> object:
        panels = storage.get(x)
        kind = repr(formulas.get(x)), x.value is None, panels and panels.is_table
        return x.shape, x.dtype, kind, x.op == Map("exp")  # `sums` asks for that.

    def member(x: Node) -> object:
        filler = repr(x.op.value) if isinstance(x.op, Pad) else None  # -0.0 equals 0.0.
        kind = x.op, filler, quantised.has_reduced_range(x)
        return kind, x.shape, x.dtype, *map(numbers.get, x.inputs)

    stages = sorted(map(numbers.__getitem__, _stages(kernel)))
    results = tuple(map(numbers.__getitem__, kernel.results))
    structure = *map(operand, outside), *map(member, members), *stages, bool(kernel.parts), results
    return structure, [x for x in outside if x not in formulas]


def _load(
    node: Node, loaded: dict[Node, te.Tensor], sizes: Variables, panels: Panels | None
) -> Element:
    name = f"{'x' if node.value is None else 'w'}{len(loaded)}"
    shape = panels.shape if panels else sizes.shape(node.shape)
    tensor = loaded[node] = te.placeholder(shape, node.dtype, name)
    return (lambda index: tensor(*panels.index(index))) if panels else Stored(tensor)


def _in_reduced_range(weights: Element, shape: Shape) -> Element:
    """It changes no weight, but lets a rule prove that pairs of products fit in 16 bits."""
    least, most = (tirx.const(sign * quantised.REDUCED_RANGE, "int8") for sign in (-1, 1))
    return stored(shape, lambda index: tirx.min(tirx.max(weights(index), least), most), "clip")


def _in_whole_panels(product: Node, operands: list[Element], sizes: Variables) -> Element:
    """With a few more columns, which nothing reads, so that tiles divide them."""
    rows, columns = product.shape
    whole = dataclasses.replace(product, shape=(rows, columns + -columns % PANEL))
    element = _element(whole, operands, sizes)
    return element if whole.shape == product.shape else lambda index: element(index)


def _stages(kernel: Fusion) -> set[Node]:
    """The elementwise nodes and paddings that are stored within the kernel."""
    if kernel.parts:
        return set().union(*map(_stages, kernel.parts))
    staged = {kernel.root}
    users: defaultdict[Node, set[Node]] = defaultdict(set)  # The stages that evaluate each node.
    windows: defaultdict[Node, set[Node]] = defaultdict(set)  # The slices through which it is read.
    for node in kernel.members:
        is_stencil = sum(x.nominal_size for x in windows[node]) > _OVERLAP * node.nominal_size
        is_repeated = node.nominal_size < kernel.root.nominal_size and kernel.reduces_rows
        if isinstance(node.op, Pad):
            is_stage = is_stencil or any(isinstance(user.op, Heavy) for user in users[node])
        else:
            is_wanted = len(users[node]) > 1 or (is_repeated and users[node] - _small(kernel))
            is_own_kind = isinstance(node.op, View | Dequantise | Heavy | Reduce)
            is_stage = bool(is_wanted or is_stencil) and not is_own_kind and not is_free(node)
        if is_stage:
            staged.add(node)
        evaluates = {node} if node in staged or isinstance(node.op, Heavy | Reduce) else users[node]
        for operand in node.inputs:
            users[operand] |= evaluates
            if isinstance(node.op, View) and node not in staged:
                windows[operand] |= {node} if isinstance(node.op, Slice) else windows[node]
    lengths: dict[Node, int] = {}
    for node in reversed(kernel.members):
        lengths[node] = 1 + sum(lengths.get(x, 1) for x in node.inputs if x not in staged)
        if lengths[node] > _LARGEST_EXPRESSION and isinstance(node.op, Map):
            staged.add(node)
    return staged


def _small(kernel: Fusion) -> set[Node]:
    """The members that are computed once for each row."""
    whole = kernel.root.nominal_size
    return {x for x in kernel.members if x.nominal_size < whole and not isinstance(x.op, Reduce)}


def _stage(node: Node, element: Element, sizes: Variables) -> Stored:
    if isinstance(element, Stored) and (isinstance(node.op, _OWN_STAGE) or element.node is node):
        return element
    name = node.op.function if isinstance(node.op, Map) else type(node.op).__name__.lower()
    return Stored(stored(sizes.shape(node.shape), element, name).tensor, node)


def _element(
    node: Node, operands: list[Element], sizes: Variables, *, is_grouped: bool = False
) -> Element:
    if isinstance(node.op, Generated):
        return _generated(node.op, node, sizes)
    x, source = operands[0], node.inputs[0].shape
    match node.op:
        case Map(function):
            reads = [_broadcast(*pair) for pair in zip(operands, node.inputs, strict=True)]
            return lambda i: scalars.evaluate(function, [read(i) for read in reads], node.dtype)
        case Broadcast():
            return _broadcast(x, node.inputs[0])
        case Reshape():
            return _reshaped(x, node, sizes)
        case Transpose(order):
            return lambda i: x([i[dim] for dim in inverse(order)])
        case Slice(starts, steps):
            return lambda i: x([i[d] * steps[d] + sizes.value(starts[d]) for d in range(node.rank)])
        case Pad():
            return _padded(node.op, x, source, node, sizes)
        case Dequantise():
            return _dequantised(node.op, node, *operands)
        case Concat(axis):
            return by_branches(operands, [sizes.extent(x.shape[axis]) for x in node.inputs], axis)
        case Take(axis) as lookup:
            return _taken(lookup, x, operands[1], sizes.extent(source[axis]), node.inputs[1].rank)
        case Scatter(axis, combiner):
            old, places, terms = _tensors(node, operands, sizes)
            return Stored(scatter(old, places, terms, axis, _combining(combiner, node.dtype)))
        case Segments(reducer):
            first = literal(identity(reducer, node.dtype), node.dtype)
            combine = _combining({"sum": "add", "prod": "mul"}.get(reducer, reducer), node.dtype)
            terms, starts, ends = _tensors(node, operands, sizes)
            return Stored(reduce_segments(terms, starts, ends, combine, first))
        case Reduce(reducer, axes):
            return reduction(
                node,
                reducer,
                tuple(source[axis] for axis in axes),
                lambda i, k: x([k[axes.index(d)] if d in axes else i[d] for d in range(node.rank)]),
                sizes,
                is_grouped=is_grouped,
            )
        case MatMul():
            a, b = (_broadcast(*pair) for pair in zip(operands, node.inputs, strict=True))
            return reduction(
                node,
                "sum",
                source[-1:],
                lambda i, k: _product(node, a([*i[:-1], *k]), b([*i[:-2], *k, i[-1]])),
                sizes,
                is_grouped=is_grouped,
            )
        case Conv():
            return _convolution(node.op, node, x, operands[1], sizes)
        case Pool(reducer, window) as pool:
            return reduction(
                node, reducer, window, lambda i, k: x([*_taps(pool, i, k), i[-1]]), sizes
            )
    raise AssertionError(f"{node} is in no kernel")


def _tensors(node: Node, operands: Sequence[Element], sizes: Variables) -> list[te.Tensor]:
    pairs = zip(node.inputs, operands, strict=True)
    return [as_tensor(sizes.shape(x.shape), element, "operand") for x, element in pairs]


def _combining(function: str | None, dtype: str) -> Callable[[Any, Any], Any]:
    def combine(old: Any, new: Any) -> Any:
        return new if function is None else scalars.evaluate(function, [old, new], dtype)

    return combine


def _generated(op: Extents | Iota, node: Node, sizes: Variables) -> Element:
    def typed(value: Extent) -> Any:
        is_open = isinstance(value, Size)
        return sizes.value(value).astype(node.dtype) if is_open else tirx.const(value, node.dtype)

    def element(index: Index) -> Any:
        flat = tirx.const(0, "int32")
        for i, extent in zip(index, node.shape, strict=True):
            if extent != 1:
                flat = i if isinstance(op, Iota) else flat * extent + i
        if isinstance(op, Iota):
            return flat.astype(node.dtype) * typed(op.step) + typed(op.start)
        value = typed(op.values[0])
        for position, other in enumerate(op.values[1:], 1):
            value = tirx.Select(flat < position, value, typed(other))
        return value

    return element


def _broadcast(x: Element, node: Node) -> Element:
    return lambda index: x([i if n != 1 else 0 for i, n in zip(index, node.shape, strict=True)])


def _reshaped(x: Element, node: Node, sizes: Variables) -> Element:
    """Within a group or a scan. Elsewhere a reshape is only another name for the same bytes."""
    source = node.inputs[0].shape

    def element(index: Index) -> Any:
        at: list[Any] = [0] * len(source)
        for old, new in groups(source, node.shape):
            flat = index[new[0]]
            for dim in new[1:]:
                flat = flat * sizes.extent(node.shape[dim]) + index[dim]
            for dim in old[:0:-1]:
                at[dim], flat = flat % sizes.extent(source[dim]), flat // sizes.extent(source[dim])
            at[old[0]] = flat
        return x(at)

    return element


def _padded(pad: Pad, x: Element, source: Shape, node: Node, sizes: Variables) -> Element:
    def element(index: Index) -> Any:
        inside, at = [], []
        for dim, (before, stride) in enumerate(zip(pad.before, pad.strides, strict=True)):
            after = node.shape[dim] - (before + (source[dim] - 1) * stride + 1)
            i, start = index[dim], sizes.value(before)
            if bounds(before)[1] > 0:
                inside.append(i >= start)
            if bounds(after)[1] > 0:
                inside.append(i < start + (sizes.extent(source[dim]) - 1) * stride + 1)
            inside += [(i - start) % stride == 0] * (stride > 1)
            at.append((i - start) // stride)
        filler = literal(pad.value, node.dtype)
        return tirx.if_then_else(tirx.all(*inside), x(at), filler) if inside else x(at)

    return element


def _dequantised(
    op: Dequantise, node: Node, codes: Element, scales: Element, zeros: Element
) -> Element:
    per_word = 32 // op.bits

    def element(index: Index) -> Any:
        def at(count: int) -> Index:
            return [i // count if dim == op.axis else i for dim, i in enumerate(index)]

        if node.inputs[0].dtype == WORD:
            place = index[op.axis] % per_word
            shift = (place % 4 * 8 + place // 4 * op.bits).astype(WORD)
            code = (codes(at(per_word)) >> shift) & tirx.const(2**op.bits - 1, WORD)
            steps = code.astype("int32").astype("float32") - zeros(at(op.block)).astype("float32")
        else:
            steps = codes(index).astype("float32")
        return (steps * scales(at(op.block)).astype("float32")).astype(node.dtype)

    return element


def _taken(op: Take, x: Element, indices: Element, extent: Any, rank: int) -> Element:
    axis = op.axis

    def element(index: Index) -> Any:
        given = indices(index[axis : axis + rank]).astype("int32")
        # The model refuses an index that is out of range. Even so, no kernel should read there.
        wrapped = tirx.Select(given < 0, given + extent, given) if op.wraps else given
        return x([*index[:axis], tirx.max(tirx.min(wrapped, extent - 1), 0), *index[axis + rank :]])

    return element


def _convolution(conv: Conv, node: Node, x: Element, weights: Element, sizes: Variables) -> Element:
    *depth, filters = node.inputs[1].fixed_shape

    def term(index: Index, k: Index) -> Any:
        group = index[-1] // (filters // conv.groups) if conv.groups > 1 else 0
        data = x([*_taps(conv, index, k), group * depth[-1] + k[-1]])
        return _product(node, data, weights([*k, index[-1]]))

    return reduction(node, "sum", tuple(depth), term, sizes)


def _taps(op: Conv | Pool, index: Index, k: Index) -> list[Any]:
    steps = enumerate(zip(op.strides, op.dilations, strict=True))
    return [index[0], *(index[1 + d] * stride + k[d] * gap for d, (stride, gap) in steps)]


def _product(node: Node, a: Any, b: Any) -> Any:
    dtype = scalars.arithmetic_type(node.dtype)
    return tirx.Mul(scalars.converted(a, dtype), scalars.converted(b, dtype))
