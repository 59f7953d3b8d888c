"""What each thread does for a stage of its team's tile."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, tirx

from metasched.rules import Axis, GpuTarget, is_call

from ..frames import Window
from ..masks import without_masks
from ..sizes import itemsize
from ..spans import span_of
from ..stages import Read, Stage
from ..windows import Rebinding, or_zero
from .layout import VECTOR_BYTES, Layout, Share, alignment, is_contiguous
from .loops import Loops, guarded
from .memory import DYNAMIC, Memory, SharedTile
from .teams import WARP

_ALL_LANES = tirx.const(2**WARP - 1, "uint32")


class Element(NamedTuple):
    """One of a thread's. Each mapping is by the variables of a stage's axes."""

    registers: Mapping[ir.Var, Any]
    within: Mapping[ir.Var, Any]
    """Its place in the tile. One that is dealt past the end has the last place."""
    is_inside: Mapping[ir.Var, Any]
    """A test, for each axis that may be dealt past its end."""


class Threads:
    def __init__(self, layout: Layout, thread: Any, rebinding: Rebinding) -> None:
        self.layout, self.thread, self.rebinding = layout, thread, rebinding
        frame, team = layout.frame, layout.team
        self.loops = Loops(frame.dtype, thread, team.threads)
        # A matrix unit's tiles are aligned only if nothing else lies between them.
        self.memory = Memory(frame.dtype, "shared" if team.unit else DYNAMIC)
        self.registers = {
            x.buffer: self.memory.declare(x.buffer, self._shape(x), "local") for x in layout.shares
        }
        windows = [frame.own[x.buffer] for x in layout.stages if x.buffer in layout.published]
        self.tiles: dict[Window, SharedTile] = {
            x: self.memory.tile(x.buffer, list(map(int, x.buffer.shape)))
            for x in (*layout.staged, *windows)
        }

    def value(self, stage: Stage, element: Element, part: Any = None) -> Any:
        def load(read: Read, node: ir.TensorLoad) -> Any:
            if self.layout.is_own(stage, read):
                return self._own(read, node.indices, element.registers)
            return self._from_memory(self.layout.frame.window_of(read), node.indices)

        value = self.layout.frame.value(stage, element.within, load, part)
        return self._with_quick_weights(value) if self.layout.stream.is_online else value

    def register(self, stage: Stage, element: Element) -> tuple[ir.Var, list[Any]]:
        indices = [element.registers[axis.var] for axis in self.layout.register_axes(stage)]
        return self.registers[stage.buffer], indices or [self.loops.number(0)]

    def for_each(
        self,
        stage: Stage,
        axes: Sequence[Axis],
        body: Callable[[Element], tirx.Stmt],
        share: Share | None = None,
    ) -> tirx.Stmt:
        """Over the thread's own indices of these axes, the outermost first."""
        layout, loops, share = self.layout, self.loops, share or self.layout.shares[stage]
        vector, width = self._vector(stage, axes, share)
        levels = [
            (
                loops.rolled if layout.may_roll(stage, axis, share) else loops.unrolled,
                layout.held(stage, axis, share) // (width if axis is vector else 1),
            )
            for axis in axes
        ]

        def innermost(*counters: Any) -> tirx.Stmt:
            registers = {axis.var: n for axis, n in zip(axes, counters, strict=False)}
            if vector:
                registers[vector.var] = registers[vector.var] * width + counters[-1]
            return body(self._element(stage, share, registers))

        return loops.nest([*levels, (loops.vector, width)], innermost)

    def assigned(self, stage: Stage, value: Callable[[Element], Any]) -> tirx.Stmt:
        def store(element: Element) -> tirx.Stmt:
            buffer, indices = self.register(stage, element)
            return tirx.BufferStore(buffer, value(element), indices)

        return self.for_each(stage, self.layout.register_axes(stage), store)

    def elementwise(self, stage: Stage) -> tirx.Stmt:
        return self._unless_masked(
            stage, lambda part: self.assigned(stage, lambda x: self.value(stage, x, part))
        )

    def accumulated(self, stage: Stage) -> tirx.Stmt:
        """Combine its registers with the terms that the thread has."""
        layout = self.layout

        def add(part: Any, element: Element) -> tirx.Stmt:
            (buffer, indices), term = (
                self.register(stage, element),
                self.value(stage, element, part),
            )
            for axis in (x for x in stage.over if x.var in element.is_inside):
                term = tirx.Select(element.is_inside[axis.var], term, stage.init)
            return tirx.BufferStore(buffer, stage.combine(buffer[tuple(indices)], term), indices)

        axes = [*layout.moving(stage, stage.over), *layout.register_axes(stage)]
        return self._unless_masked(
            stage, lambda part: self.for_each(stage, axes, functools.partial(add, part))
        )

    def combined(self, stage: Stage, combine: Any) -> Iterator[tirx.Stmt]:
        """The lanes of a row each have a part of its results, and then each has the whole."""
        lanes = self.layout.team.lanes

        def own(element: Element) -> Any:
            return tirx.BufferLoad(*self.register(stage, element))

        for distance in (1 << n for n in range(min(lanes, WARP).bit_length() - 1)):
            flipped = functools.partial(_from_lane, distance)
            yield self.assigned(stage, lambda x, other=flipped: combine(own(x), other(own(x))))  # type: ignore[misc]
        if lanes <= WARP:
            return
        shape, warps = self._shape(stage) or [1], lanes // WARP
        tile = self.memory.tile(stage.buffer, [*shape, self.layout.team.threads // WARP])

        def place(element: Element, warp: Any) -> list[Any]:
            return [tile.offset([*self.register(stage, element)[1], warp])]

        def offered(element: Element) -> tirx.Stmt:
            return tirx.BufferStore(tile.buffer, own(element), place(element, self.thread // WARP))

        def whole(element: Element) -> Any:
            numbers = (self.thread // lanes * warps + n for n in range(warps))
            parts = (tirx.BufferLoad(tile.buffer, place(element, n)) for n in numbers)
            return functools.reduce(combine, parts)

        offers = self.for_each(stage, self.layout.register_axes(stage), offered)
        yield guarded(offers, [tirx.EQ(self.thread % WARP, self.loops.number(0))])
        yield self.assigned(stage, whole)

    def handed_on(self, stage: Stage, window: Window) -> tirx.Stmt:
        """From its registers to shared memory, or else to the tensor that `window` is of."""
        layout, share, team = self.layout, self.layout.shares[stage], self.layout.team
        spatial, axes = layout.moving(stage, stage.axes), layout.register_axes(stage)
        last = spatial[-1] if spatial else None
        deal = share.deals.get(last.var) if last else None
        run = deal.run if deal else layout.extent(stage, last) if last else 1
        width = math.gcd(run, alignment(window))
        axes = [*(x for x in axes if x is not last), last] if last else []
        levels = [
            (self.loops.unrolled, layout.held(stage, x) // width ** (x is last)) for x in axes
        ]

        def vector(*counters: Any) -> tirx.Stmt:
            first = {x.var: n * width ** (x is last) for x, n in zip(axes, counters, strict=True)}
            element = self._element(stage, share, first, is_clamped=False)
            within = [element.within[axis.var] for axis in spatial] or [self.loops.number(0)]
            buffer, indices, tests = self._destination(window, within)

            def store(lane: Any) -> tirx.Stmt:
                each = {var: n + lane * var.same_as(last.var) for var, n in first.items() if last}
                value = tirx.BufferLoad(*self.register(stage, element._replace(registers=each)))
                return tirx.BufferStore(buffer, value, [*indices[:-1], indices[-1] + lane])

            return guarded(self.loops.vector(width, store), [*element.is_inside.values(), *tests])

        # Of threads that hold the same elements, the first writes them.
        copies = [self.thread // team.lanes] * (share.down is None and team.down > 1)
        is_across = share.across is not None and not share.is_shared_sum
        copies += [self.thread % team.lanes] * (not is_across and team.lanes > 1)
        firsts = [tirx.EQ(number, self.loops.number(0)) for number in copies]
        return guarded(self.loops.nest(levels, vector), firsts)

    def spread(self, stage: Stage) -> tirx.Stmt:
        layout, window = self.layout, self.layout.frame.own[stage.buffer]
        spatial, over = layout.moving(stage, stage.axes), layout.moving(stage, stage.over)
        total = self.memory.declare(stage.buffer, [], "local") if stage.combine else None

        def one(*within: Any) -> tirx.Stmt:
            def term(*steps: Any) -> Any:
                places = zip((*spatial, *over), (*within[: len(spatial)], *steps), strict=True)
                return self.value(stage, Element({}, {x.var: n for x, n in places}, {}))

            buffer, indices, tests = self._destination(window, within)
            if total is None:
                return guarded(tirx.BufferStore(buffer, term(), indices), tests)
            return tirx.stmt_seq(
                tirx.BufferStore(total, stage.init, [0]),
                self.loops.nest(
                    [(self.loops.rolled, layout.extent(stage, axis)) for axis in over],
                    lambda *steps: tirx.BufferStore(
                        total, stage.combine(total[0], term(*steps)), [0]
                    ),
                ),
                guarded(tirx.BufferStore(buffer, total[0], indices), tests),
            )

        return self.loops.spread(list(map(int, window.buffer.shape)), one)

    def fetched(
        self, window: Window, shape: Sequence[int], place: Callable[..., tuple[ir.Var, list[Any]]]
    ) -> tirx.For:
        """Copy it to shared memory, where it has this `shape`, with zeros past its own."""
        width = math.gcd(alignment(window), shape[-1])

        def vector(*numbers: Any) -> tirx.Stmt:
            *rows, column = *numbers[:-1], numbers[-1] * width
            source, tests = self.rebinding.source_of(window, [*rows, column])
            ends = zip((*rows, column), map(int, window.buffer.shape), shape, strict=True)
            tests += [index < extent for index, extent, padded in ends if extent < padded]

            def store(lane: Any) -> tirx.Stmt:
                value = tirx.BufferLoad(window.source, [*source[:-1], source[-1] + lane])
                buffer, indices = place(*rows, column + lane)
                return tirx.BufferStore(buffer, or_zero(value, tests), indices)

            return self.loops.loop(width, tirx.ForKind.VECTORIZED, store)

        return self.loops.spread([*shape[:-1], shape[-1] // width], vector)

    def _shape(self, stage: Stage) -> list[int]:
        return [self.layout.held(stage, axis) for axis in self.layout.register_axes(stage)]

    def _element(
        self, stage: Stage, share: Share, registers: Mapping[ir.Var, Any], is_clamped: bool = True
    ) -> Element:
        within, tests = dict(registers), {}
        for var in (var for var in registers if var in share.deals):
            deal, extent = share.deals[var], self.layout.frame.tile.places[stage][var].extent
            within[var] = deal.index(self.thread, registers[var])
            if extent % deal.period:
                tests[var] = within[var] < extent
                within[var] = tirx.min(within[var], extent - 1) if is_clamped else within[var]
        return Element(registers, within, tests)

    def _own(self, read: Read, within: Sequence[Any], registers: Mapping[ir.Var, Any]) -> Any:
        maker = self.layout.maker(read.buffer)
        assert maker
        moving, deals = self.layout.moving(maker, maker.axes), self.layout.shares[maker].deals
        theirs = {axis.var: index for axis, index in zip(moving, within, strict=False)}
        for axis, used in zip(maker.axes, read.dim_variables, strict=True):
            if axis.var in deals:
                (var,) = used
                theirs[axis.var] = registers[var]
        return tirx.BufferLoad(*self.register(maker, Element(theirs, {}, {})))

    def _from_memory(self, window: Window, within: Sequence[Any]) -> Any:
        if tile := self.tiles.get(window):
            return tile.buffer[tile.offset(within)]
        indices, tests = self.rebinding.source_of(window, within)
        return or_zero(tirx.BufferLoad(window.source, indices), tests)

    def _destination(
        self, window: Window, within: Sequence[Any]
    ) -> tuple[ir.Var, list[Any], list[Any]]:
        if tile := self.tiles.get(window):
            return tile.buffer, [tile.offset(within)], []
        return window.source, *self.rebinding.destination_of(window, within)

    def _vector(self, stage: Stage, axes: Sequence[Axis], share: Share) -> tuple[Axis | None, int]:
        """The axis along which most is loaded in vectors, and their length."""
        loads = [x for x in stage.distinct_reads if not self.layout.is_own(stage, x)]
        options: list[tuple[int, Axis | None, int]] = [(0, None, 1)]
        for axis in reversed(axes):
            deal, along = share.deals.get(axis.var), [x for x in loads if is_contiguous(x, axis)]
            widest = VECTOR_BYTES // min((itemsize(x.buffer) for x in along), default=VECTOR_BYTES)
            width = math.gcd(deal.run if deal else self.layout.extent(stage, axis), widest)
            options.append((len(along) * (width > 1), axis, width))
        return max(options, key=lambda option: option[0])[1:]

    def _unless_masked(self, stage: Stage, make: Callable[[Any], tirx.Stmt]) -> tirx.Stmt:
        """With a second version for the tiles that no mask touches, which are most."""
        (plain, forms), frame = without_masks(stage), self.layout.frame
        spans = [span_of(form, frame.tile.places[stage]) for form in forms]
        if not spans or not all(span.origin for span in spans):
            return make(stage.value)
        is_clear = tirx.all(*(span.first(frame.dtype) >= 0 for span in spans))
        return tirx.IfThenElse(is_clear, make(plain), make(stage.value))

    def _with_quick_weights(self, value: Any) -> Any:
        base = self.registers.get(self.layout.stream.base)

        def weight(call: ir.Call) -> Any:
            power = call.args[0] if is_call(call, "exp") and str(call.ty) == "float32" else None
            top = power.b if isinstance(power, tirx.Sub) else None
            if not (isinstance(top, ir.TensorLoad) and top.source.same_as(base)):
                return call
            return tirx.call_pure_extern("float32", GpuTarget.SOFTMAX_WEIGHT, power.a, top)  # type: ignore[union-attr]

        return tvm_ffi.structural_map(value, (ir.Call, weight))


def _from_lane(distance: int, value: Any) -> Any:
    """CUDA exchanges nothing narrower than 32 bits."""
    dtype = str(value.ty)
    wide = dtype if value.ty.dtype.bits >= 32 else "float32" if "float" in dtype else "int32"
    arguments = _ALL_LANES, value.astype(wide), distance
    return tirx.call_extern(wide, "__shfl_xor_sync", *arguments).astype(dtype)
