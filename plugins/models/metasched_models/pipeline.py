"""From a source model to a program of tasks."""

from collections.abc import Sequence

from metasched import Argument, Model, ModelOptions, Program, UsageError, Variant

from .examples import make_examples, with_index_limits
from .extraction import Extraction
from .folding import fold_scales
from .graph import Node, in_order
from .importer import import_graph
from .shapes import choose_shapes
from .sinking import sink_views
from .source import Source

_TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-4}


def to_program(source: Source, options: ModelOptions) -> Program:
    extraction, graphs, tolerance = Extraction(), [], 0.0
    for inputs in choose_shapes(source, options):
        outputs = import_graph(source, inputs)
        _require_elements(source, outputs)
        optimised = fold_scales(sink_views(list(outputs.values())))
        calls = extraction.calls(dict(zip(outputs, optimised, strict=True)))
        results = [Argument(name, x.dtype, x.shape, "output") for name, x in outputs.items()]
        graphs.append((with_index_limits(inputs, optimised), results, calls))
        tolerance = max(tolerance, _tolerance(optimised))
    variants = []
    for inputs, results, calls in graphs:
        examples = make_examples(source, inputs, results, options.samples)
        variants.append(Variant((*inputs, *results), calls, examples))
    model = Model(tuple(variants), extraction.weights, source.framework, tolerance)
    return Program(source.path.name, extraction.tasks, model)


def _require_elements(source: Source, outputs: dict[str, Node]) -> None:
    for name, output in outputs.items():
        if not output.size:
            raise UsageError(f"{source.path}: the output '{name}' is empty: {list(output.shape)}.")


def _tolerance(outputs: Sequence[Node]) -> float:
    """That of the coarsest type in which anything is computed."""
    types = {node.dtype for node in in_order(outputs) if node.inputs}
    return max(_TOLERANCES.get(dtype, _TOLERANCES["float32"]) for dtype in types or {""})
