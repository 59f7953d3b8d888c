"""Joining kernels that a large, cheap tensor lies between, so that the search can fuse them.

A *sweep* is the sums that run along one axis of some pairs, with all that makes those pairs. Sums
along another axis, as a gradient has, are another sweep, which computes the pairs again.
"""

import graphlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from metasched.backends import ModelOptions
from metasched.sizes import Extent

from ..graph.nodes import Map, Node, Reshape, View, in_order
from ..graph.pairs import Pairs, is_shifted
from ..passes.rounding import holds_rounding
from .fusion import Fusion, fuse, is_elementwise, joined, stored
from .neighbours import with_gates_joined, with_launches_saved

_SHORT_ROW = 512
"""A tile can hold whole rows of so many pairs, and pass over them again."""
_MOST_KERNELS = 48
_FACTORS = Map("mul"), Map("div")


@dataclass(eq=False)
class _Sweep:
    axes: dict[object, Extent]
    own: set[Fusion] = field(default_factory=set)
    """Its sums, and the small kernels between them."""
    pairs: set[Fusion] = field(default_factory=set)


def group(outputs: Sequence[Node], options: ModelOptions) -> list[Fusion]:
    """The kernels, in an order in which they can run."""
    kept = {x for x in in_order(outputs) if holds_rounding(x)}
    while True:
        pairs = Pairs(outputs, kept, has_halves=options.multiplies_halves)
        flow = _Flow(fuse(outputs, pairs.statistics), pairs)
        if not (wasteful := flow.wasteful()):
            kernels = with_gates_joined(flow.kernels(outputs), outputs)
            return with_launches_saved(kernels, outputs) if options.saves_launches else kernels
        kept |= wasteful


class _Flow:
    """The kernels of a graph, and their sweeps."""

    def __init__(self, kernels: Sequence[Fusion], pairs: Pairs) -> None:
        self._pairs, self._positions = pairs, {kernel: n for n, kernel in enumerate(kernels)}
        self._makers = _makers(kernels)
        self._sweeps: dict[Fusion, _Sweep] = {}
        for kernel in kernels:
            if kernel.root not in pairs and (behind := self._pairs_behind(kernel)):
                self._place(kernel, behind)

    def wasteful(self) -> set[Node]:
        """The pairs that are better stored after all."""
        sweeps = set(self._sweeps.values())
        uses = Counter(kernel.root for sweep in sweeps for kernel in sweep.pairs)
        long = {x.root for sweep in sweeps if len(sweep.pairs) > _MOST_KERNELS for x in sweep.pairs}
        return long | {x for x in uses if uses[x] > 1 and not self._pairs.is_worth_repeating(x)}

    def kernels(self, outputs: Sequence[Node]) -> list[Fusion]:
        alone = [x for x in self._positions if x.root not in self._pairs and x not in self._sweeps]
        parts = {
            sweep: sorted(sweep.own | sweep.pairs, key=self._positions.__getitem__)
            for sweep in self._sweeps.values()
        }
        whole = (joined(each, [each[-1].root]) for each in parts.values())
        wanted = {*outputs, *(stored(x) for kernel in (*alone, *whole) for x in kernel.operands)}
        places = {kernel: self._positions[kernel] for kernel in alone}
        for each in parts.values():
            group = joined(each, [part.root for part in each if part.root in wanted])
            places[group] = self._positions[each[-1]]
        return _in_running_order(places)

    def _place(self, kernel: Fusion, behind: set[Fusion]) -> None:
        """In the last sweep that can take it, or else in a new one."""
        sums = (x for x in kernel.members if x not in self._pairs)
        total = next(x for x in sums if any(map(self._pairs.__contains__, x.inputs)))
        new = _Sweep(self._pairs.summed_axes(total))
        for sweep in dict.fromkeys(reversed(self._sweeps.values())):
            if sweep.axes == new.axes and not behind.isdisjoint(sweep.pairs):
                between = self._between(sweep, kernel)
                if self._may_join(sweep, kernel, between):
                    new = sweep
                    new.own |= {x for x in between if x.root not in self._pairs}
                    break
        new.own.add(kernel)
        new.pairs |= behind
        self._sweeps |= dict.fromkeys(new.own, new)

    def _may_join(self, sweep: _Sweep, kernel: Fusion, between: set[Fusion]) -> bool:
        others = [x for x in between - sweep.own if x.root not in self._pairs]
        if any(x in self._sweeps or not is_elementwise(x) for x in others):
            return False
        if holds_rounding(kernel.root) or any(holds_rounding(x.root) for x in sweep.own):
            return False
        is_short = all(isinstance(n, int) and n <= _SHORT_ROW for n in sweep.axes.values())
        parts = sorted({*between, kernel}, key=self._positions.__getitem__)
        return is_short or _is_one_pass(parts, sweep, self._pairs)

    def _read_by(self, kernel: Fusion) -> list[Fusion]:
        return [self._makers[x] for x in map(stored, kernel.operands) if x in self._makers]

    def _pairs_behind(self, kernel: Fusion) -> set[Fusion]:
        found, pending = set[Fusion](), [kernel]
        while pending:
            new = {x for x in self._read_by(pending.pop()) if x.root in self._pairs} - found
            found |= new
            pending += new
        return found

    def _between(self, sweep: _Sweep, kernel: Fusion) -> set[Fusion]:
        """Those on all paths from the sweep's sums to `kernel`. Another sweep counts as one."""
        readers: defaultdict[Fusion, set[Fusion]] = defaultdict(set)
        pending, start = [kernel], min(map(self._positions.__getitem__, sweep.own))
        while pending:
            other = self._sweeps.get(current := pending.pop(), sweep)
            along = [] if other is sweep else list(other.own)
            if any(self._positions[x] >= start for x in (current, *along)):
                for source in (*self._read_by(current), *along):
                    pending += [source] * (source not in readers)
                    readers[source].add(current)
        found, pending = set[Fusion](), [x for x in sweep.own if x in readers]
        while pending:
            found.add(current := pending.pop())
            pending += readers[current] - found
        return found - {kernel}


def _is_one_pass(parts: Sequence[Fusion], sweep: _Sweep, pairs: Pairs) -> bool:
    """Whether the sweep's sums come back to the pairs only as in a softmax, or as factors."""
    late = {kernel.root for kernel in sweep.own}
    for x in joined(parts, [parts[-1].root]).members[::-1]:
        after = [operand for operand in x.inputs if stored(operand) in late or operand in late]
        if not after:
            continue
        late.add(x)
        if x in pairs and not isinstance(x.op, View | Reshape):
            is_weight = x.op == Map("exp") and is_shifted(x.inputs[0])
            is_rounded = x.op == Map("cast") and x.inputs[0].op in _FACTORS
            if not (is_weight or is_shifted(x) or x.op in _FACTORS or is_rounded):
                return False
    return True


def _makers(kernels: Iterable[Fusion]) -> dict[Node, Fusion]:
    return {x: kernel for kernel in kernels for x in kernel.results}


def _in_running_order(places: dict[Fusion, int]) -> list[Fusion]:
    """By their places, as far as what they read allows."""
    makers, at = _makers(places), {n: kernel for kernel, n in places.items()}
    reads = {
        n: {places[makers[x]] for x in map(stored, kernel.operands) if x in makers}
        for n, kernel in at.items()
    }
    sorter, ready, ordered = graphlib.TopologicalSorter(reads), list[int](), []
    sorter.prepare()
    while sorter:
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        sorter.done(n := heapq.heappop(ready))
        ordered.append(at[n])
    return ordered
