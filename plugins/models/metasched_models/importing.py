"""Importing and simplifying a model, again and again until its open dimensions are understood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from metasched import UsageError
from metasched.backends import Argument
from metasched.sizes import Extent, Requirement, Size, Undecided, bounds, names_in

from .graph import hints, tensors
from .graph.constraints import Constraints, demanded_by, require_at_most, require_equal
from .graph.nodes import Generated, Node, in_order, is_fixed, open_sizes
from .passes import halves
from .passes.caches import (
    Cache,
    as_compiled,
    find_caches,
    scale_queries_only,
    with_growing_axes_first,
)
from .passes.folding import fold_scales
from .passes.pairwise import with_pairs_only_summed
from .passes.prefixes import with_prefix_scans_as_loops
from .passes.sinking import sink_views
from .passes.windows import with_pads_shared, with_planes_kept
from .shapes import dimension_names, flags_that_fix, with_extents
from .source import NeedsFixedSizes, Refusal, Source

Named = dict[str, Node]

_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Imported:
    """A model's graph, for inputs whose dimensions may be open."""

    inputs: Sequence[Argument]
    outputs: Named
    rounded: Named
    """The values that the source rounds."""
    requirements: tuple[Requirement, ...]
    dimensions: Mapping[str, Extent]
    """What became of each dimension that was open: itself with its bounds, or what pins it."""
    caches: tuple[Cache, ...] = ()
    """Among the inputs and the outputs, these have their growing axis first."""
    is_step: bool = False
    """It is a decoder's graph for one new token, and another graph takes all other calls."""
    advice: hints.Hints = field(default_factory=hints.Hints)
    written_in: frozenset[str] = frozenset()
    """The types that the model says it computes in. Its framework may round to any of them."""

    @cached_property
    def names(self) -> list[str]:
        """Of the dimensions that are still open."""
        return names_in(*(extent for argument in self.inputs for extent in argument.extents))

    @cached_property
    def nodes(self) -> list[Node]:
        return list(in_order(self.outputs.values()))

    @cached_property
    def extents(self) -> list[Size]:
        """The open ones, of all its tensors."""
        shapes = (*(a.extents for a in self.inputs), *(x.shape for x in self.nodes))
        return list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, Size)))


def imported(
    source: Source,
    inputs: Sequence[Argument],
    *,
    has_caches: bool = False,
    multiplies_halves: bool = False,
) -> Imported:
    """Without `has_caches`, a decoder's are like any other tensors."""
    names = dimension_names(source, inputs)
    known = Constraints(names)
    while True:
        current = [with_extents(a, tuple(map(known.resolved, a.extents))) for a in inputs]
        advice = hints.Hints()
        try:
            with known.collecting(), advice.collecting():
                _require_limits(source, known, names)
                outputs, rounded = source.graph(current)
                caches = find_caches(outputs) if has_caches and not source.updates else ()
                if not known.has_learnt:
                    types = frozenset(x.dtype for x in in_order(outputs.values()) if x.inputs)
                    outputs, rounded = _optimised(
                        source, current, outputs, rounded, caches, multiplies_halves
                    )
        except NeedsFixedSizes as error:
            if not known.has_learnt:
                flags = flags_that_fix(source, current, error.names, known.requirements)
                raise Refusal(f"{error} {flags}") from None
        except UsageError:
            if not known.has_learnt:
                raise
        if not known.has_learnt:
            dimensions = {name: known.dimension(name) for name in names}
            compiled = as_compiled(current, caches) if caches else current
            graph = compiled, outputs, rounded, known.requirements, dimensions, caches
            return Imported(*graph, advice=advice, written_in=types)


def _require_limits(source: Source, known: Constraints, names: Sequence[str]) -> None:
    with demanded_by("the exported program"):
        for name in filter(source.limits.__contains__, names):
            (low, high), extent = source.limits[name], known.dimension(name)
            if not is_fixed([extent]):
                require_at_most(low, extent)
                if high is not None:
                    require_at_most(extent, high)


def _optimised(
    source: Source,
    inputs: Sequence[Argument],
    outputs: Named,
    rounded: Named,
    caches: Sequence[Cache],
    multiplies_halves: bool,
) -> tuple[Named, Named]:
    try:
        outputs = outputs | _updates(source, inputs, outputs)
        outputs, others = with_growing_axes_first(outputs, list(rounded.values()), caches)
        nodes = with_prefix_scans_as_loops([*outputs.values(), *others])
        nodes = sink_views(scale_queries_only(nodes))
        if (planar := with_planes_kept(nodes)) != nodes:
            nodes = sink_views(planar)
        nodes = with_pairs_only_summed(with_pads_shared(nodes), has_halves=multiplies_halves)
        if source.widens_halves:
            nodes = halves.with_wide_intermediates(nodes, multiplies_halves=multiplies_halves)
        nodes = fold_scales(halves.with_narrow_reshapes(nodes))
        _require_modest_sizes(nodes)
        _require_indexable(source, nodes)
    except Undecided as error:
        raise NeedsFixedSizes.of(str(source.path), error) from None
    new = iter(nodes)
    return {name: next(new) for name in outputs}, {name: next(new) for name in rounded}


def _updates(source: Source, inputs: Sequence[Argument], outputs: Named) -> Named:
    """Each has to keep the shape of what it updates."""
    shapes, found = {argument.name: argument.extents for argument in inputs}, {}
    for name, target in source.updates.items():
        if not is_fixed((*outputs[name].shape, *shapes[target])):
            with demanded_by(f"the update of '{target}'"):
                for new, old in zip(outputs[name].shape, shapes[target], strict=True):
                    require_equal(new, old)
            found[name] = tensors.conformed(outputs[name], shapes[target])
    return found


def _require_indexable(source: Source, outputs: Sequence[Node]) -> None:
    """Its tasks would be refused too, but only once the check had filled such tensors."""
    for x in in_order(outputs):
        is_stored = not x.inputs or x in outputs
        if is_stored and is_fixed(x.shape) and x.size > _LARGEST_SIZE:
            raise UsageError(
                f"{source.path}: a tensor of the shape {list(x.shape)} has {x.size:,} elements. "
                "Kernels index with 32 bits, so the limit is 2^31 - 1."
            )


def _require_modest_sizes(outputs: Sequence[Node]) -> None:
    """Kernels take sizes as 32-bit integers. The tensors' own extents are bounded anyway."""
    nodes = list(in_order(outputs))
    extents = dict.fromkeys(extent for x in nodes for extent in x.shape)
    for extent in extents:
        require_at_most(0, extent)
    values = (size for x in nodes if isinstance(x.op, Generated) for size in open_sizes(x))
    for value in dict.fromkeys(size for size in values if size not in extents):
        require_at_most(value, _LARGEST_SIZE)
        if bounds(value)[0] < -_LARGEST_SIZE:
            require_at_most(-_LARGEST_SIZE, value)
