"""The axes along which several results can be cut into tiles together."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvm import ir

from .stages import Stage, is_equal, same

Dim = tuple[ir.Var, int]
"""One dimension of a buffer."""


@dataclass(frozen=True, eq=False)
class Cut:
    extent: int
    dims: Mapping[ir.Var, int]
    """Which dimension it is, in each buffer that has it."""


def cuts_of(
    results: Sequence[Stage], stages: Sequence[Stage], carried: Mapping[ir.Var, ir.Var]
) -> list[Cut]:
    """`carried` has, for each state of a recurrence, the buffer of its next value.

    A tile of a state has to be made from that very tile, so nothing may mix along such an axis.
    """
    if len(results) == 1 and not carried:
        return _side_by_side(results)
    alike, mixed = linked_dims(stages, carried)
    first, found = results[0], []
    for dim, axis in enumerate(first.axes):
        members = alike[first.buffer, dim]
        if axis.extent > 1 and members.isdisjoint(mixed) and _is_once_in(members, results, carried):
            found.append(Cut(axis.extent, dict(members)))
    found = [cut for cut in found if all(_is_as_long(x, cut) for x in results)]
    is_alike = all(same(x.buffer.shape, first.buffer.shape) for x in results)
    return _side_by_side(results) if is_alike and not found and not carried else found


def _side_by_side(results: Sequence[Stage]) -> list[Cut]:
    """For those of one shape."""
    axes = enumerate(results[0].axes)
    return [Cut(axis.extent, {x.buffer: dim for x in results}) for dim, axis in axes]


def linked_dims(
    stages: Sequence[Stage], carried: Mapping[ir.Var, ir.Var]
) -> tuple[dict[Dim, set[Dim]], list[Dim]]:
    """For each dimension, all that run along with it. And those that are read in another way."""
    inner = {stage.buffer for stage in stages}
    alike = {(x.buffer, dim): {(x.buffer, dim)} for x in stages for dim in range(len(x.axes))}
    mixed = []

    def merge(a: Dim, b: Dim) -> None:
        both = alike[a] | alike[b]
        alike.update(dict.fromkeys(both, both))

    for stage in stages:
        own = {axis.var: dim for dim, axis in enumerate(stage.axes) if axis.extent > 1}
        for read in (x for x in stage.distinct_reads if x.buffer in inner):
            for dim, form in enumerate(read.forms):
                terms = {var: n for var, n in (form or {}).items() if var is not None or carried}
                var = next(iter(terms), None)
                if var in own and terms == {var: 1}:
                    merge((read.buffer, dim), (stage.buffer, own[var]))
                else:
                    mixed.append((read.buffer, dim))
    for state, following in carried.items():
        for dim in range(len(state.shape)):
            merge((state, dim), (following, dim))
    return alike, mixed


def _is_once_in(members: Iterable[Dim], results: Sequence[Stage], states: Iterable[ir.Var]) -> bool:
    counts = Counter(buffer for buffer, _ in members)
    wanted = (*(result.buffer for result in results), *states)
    return max(counts.values()) == 1 and all(buffer in counts for buffer in wanted)


def _is_as_long(result: Stage, cut: Cut) -> bool:
    return is_equal(result.axes[cut.dims[result.buffer]].extent, cut.extent)
