"""From a source model to a program of tasks."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

from metasched import UsageError
from metasched.backends import Argument, ModelOptions, Program, Ranges, Sizes
from metasched.sizes import Size, value_of

from . import sizing
from .check.checks import Checks, Samples
from .check.referee import require_right_reading
from .check.state import with_initial_state
from .check.verdicts import Auditor
from .graph import interpreter
from .graph.nodes import Node
from .importing import Imported, Named, imported
from .kernels.extraction import Extraction
from .model import Model
from .passes.caches import Arranged, arranged, as_declared
from .passes.narrowing import narrow_contractions, narrow_weights, round_activations
from .shapes import choose_shapes, flags_that_fix, misfit, own_ranges, with_extents
from .source import Source
from .variants import Variant

_TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-4}
_STEPS_A_PROMPT = 64
"""A reply of so many tokens decides how a decoder's tuning time is shared."""

_log = logging.getLogger("metasched.models")

Examples = tuple[Samples, ...]


def to_program(source: Source, options: ModelOptions) -> Program:
    """Raises `Refusal` unless all of it can be compiled."""
    extraction = Extraction(options)
    variants, tolerance = to_variants(source, options, extraction)
    model = Model(tuple(variants), extraction.weights, source.framework, tolerance, source.state)
    return Program(source.path.name, extraction.tasks, model)


def to_variants(
    source: Source, options: ModelOptions, extraction: Extraction, *, is_part: bool = False
) -> tuple[list[Variant], float]:
    """The shipped ones come first. Also gives the tolerance of their check."""
    options = with_initial_state(source, options)
    options = dataclasses.replace(options, ranges=own_ranges(source, options.ranges))
    graphs = _graphs(source, options, is_part)
    tolerance = max(_tolerance(graph) for graph in graphs)
    variants = []
    for graph in graphs:
        checks = _checks(source, graph, options, tolerance, is_part)
        if sizes := sizing.prompt_sizes(graph):
            checks = dataclasses.replace(checks, cached=checks.filled_caches(sizes))
        if names := sizing.row_names(graph, options.ranges):
            try:
                one_row = _step(source, graph, names, options)
                step = _checks(source, one_row, options, tolerance, is_part)
                step = dataclasses.replace(step, cached=checks.cached)
                variants += _variants(step, options.ranges, extraction)
            except UsageError as error:
                _log.warning("a step of one token gets no kernels of its own: %s", error)
        variants += _variants(checks, options.ranges, extraction)
    require_right_reading(source, variants)
    interpreter.forget_weights()
    return sorted(variants, key=lambda variant: not variant.is_shipped), tolerance


def _graphs(source: Source, options: ModelOptions, is_part: bool) -> list[Imported]:
    """One for each shape in `--input`."""
    shapes, samples = choose_shapes(source, options), options.samples
    graphs = [_imported(source, inputs, options) for inputs in shapes]
    if samples is not None:
        if any(sizing.sizes_of(x, arranged(samples, x.caches)) is not None for x in graphs):
            return graphs
        if is_part:
            raise UsageError("it would refuse the shapes that it gets in the example.")
        raise misfit(samples, as_declared(graphs[0].inputs, graphs[0].caches))
    return graphs


def _imported(source: Source, inputs: Sequence[Argument], options: ModelOptions) -> Imported:
    has_caches, multiplies_halves = options.extends_caches, options.multiplies_halves
    return imported(source, inputs, has_caches=has_caches, multiplies_halves=multiplies_halves)


def _step(
    source: Source, general: Imported, names: Sequence[str], options: ModelOptions
) -> Imported:
    """With one row, most kernels have fixed shapes, and those with little work need no threads."""
    sizes = {name: Size.named(name) for name in general.names} | dict.fromkeys(names, 1)
    inputs = [
        with_extents(argument, tuple(value_of(extent, sizes) for extent in argument.extents))
        for argument in as_declared(general.inputs, general.caches)
    ]
    return dataclasses.replace(_imported(source, inputs, options), is_step=True)


def _checks(
    source: Source, graph: Imported, options: ModelOptions, tolerance: float, is_part: bool
) -> Checks:
    judge = Arranged(source, graph.caches) if graph.caches else source
    samples = options.samples and arranged(options.samples, graph.caches)
    built = _narrowed(source, graph, options, is_part)
    auditor = source if isinstance(source, Auditor) else None
    return Checks(judge, graph, built, tolerance, samples, auditor=auditor)


def _variants(checks: Checks, ranges: Ranges, extraction: Extraction) -> list[Variant]:
    """One for each sub-range, and then those that only check other sizes."""
    graph = checks.model
    sampled = None if checks.samples is None else sizing.sizes_of(graph, checks.samples)
    shipped = _shipped(checks, ranges, sampled)
    bands = [band for band, _ in shipped]
    typical = [band.sizes for band in bands]
    others = _only_checked(checks, typical, sampled)
    _log.info("fusing the graph into kernels")
    presents = [cache.present for cache in graph.caches]
    priority = _STEPS_A_PROMPT if graph.is_step else 1
    awkward = sizing.awkward_sizes(graph)
    extracted = extraction.add(checks.built, typical, awkward, presents, priority)
    # Specials are many, so only the smallest variant that has rows to mask gets them.
    special = next((sizes for sizes in typical if max(sizes.values(), default=2) > 1), typical[0])
    variants: list[Variant] = []
    for sizes, examples in (*((band.sizes, x) for band, x in shipped), *others):
        number, is_shipped = sizing.serving(bands, sizes), len(variants) < len(bands)
        variant = checks.variant(
            sizes,
            examples,
            extracted.calls[number],
            extracted.rounded,
            has_specials=sizes is special,
        )
        serves = bands[number].serves if number < len(bands) - 1 else None
        variants.append(
            dataclasses.replace(
                variant, requirements=graph.requirements, serves=serves, is_shipped=is_shipped
            )
        )
    return variants


def _shipped(
    checks: Checks, ranges: Ranges, sampled: Sizes | None
) -> list[tuple[sizing.Band, Examples]]:
    """A sub-range that cannot be checked is left to its neighbour."""
    graph, found, errors = checks.model, [], []
    for band in sizing.bands(graph, ranges):
        try:
            found.append((band, checks.examples(band.sizes)))
        except UsageError as error:
            errors.append(error)
    if found:
        return found
    if sampled:
        return [(sizing.Band(sampled), checks.examples(sampled))]
    if errors:
        raise errors[-1]
    reasons = "; ".join(each.reason for each in graph.requirements)
    advice = flags_that_fix(checks.source, graph.inputs, graph.names)
    raise UsageError(f"{checks.source.path}: found no sizes that suit it: {reasons}. {advice}")


def _only_checked(
    checks: Checks, typical: Sequence[Sizes], sampled: Sizes | None
) -> list[tuple[Sizes, Examples]]:
    found = [(sampled, checks.examples(sampled))] if sampled and sampled not in typical else []
    for sizes in sizing.awkward_sizes(checks.model, few=True):
        if sizes not in (*typical, sampled):
            with contextlib.suppress(UsageError):  # The framework does not take these sizes.
                found.append((sizes, checks.examples(sizes, few=True)))
    for sizes in sizing.telling_sizes(checks.model, [*typical, *(sizes for sizes, _ in found)]):
        with contextlib.suppress(UsageError):
            found.append((sizes, checks.examples(sizes)))
    return found


def _narrowed(source: Source, graph: Imported, options: ModelOptions, is_part: bool) -> Named:
    """The outputs, as the kernels compute them."""
    nodes = list(graph.outputs.values())

    def changed(new: list[Node], flag: str, lacking: str) -> list[Node]:
        if new == nodes and not is_part:
            raise UsageError(f"{flag} would change nothing: {source.path} has no {lacking}.")
        return new

    if kind := options.weights:
        nodes = changed(
            narrow_weights(nodes, kind), f"--weights {kind}", "matmul with float weights"
        )
    if options.precision == "bf16":
        lacking = "matmul or convolution in float32"
        nodes = changed(narrow_contractions(nodes), "--precision bf16", lacking)
    return dict(zip(graph.outputs, round_activations(nodes), strict=True))


def _tolerance(graph: Imported) -> float:
    """That of the coarsest type in which anything is computed."""
    types = graph.written_in | {node.dtype for node in graph.nodes if node.inputs}
    return max(_TOLERANCES.get(dtype, _TOLERANCES["float32"]) for dtype in types or {""})
