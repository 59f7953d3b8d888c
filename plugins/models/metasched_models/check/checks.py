"""A variant: the graph at some sizes, with the examples and the judges of its check."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from metasched import Array, UsageError
from metasched.backends import Argument, Sizes
from metasched.sizes import value_of

from ..graph.nodes import Node
from ..graph.specialising import specialised
from ..importing import Imported, Named
from ..passes import caches
from ..shapes import fits, with_extents
from ..source import Source
from ..variants import Call, Variant
from .examples import make_examples, with_index_limits
from .guides import Guidance
from .interpreted import Interpreted
from .referee import GraphReferee
from .specials import make_specials
from .state import later_calls, marked
from .verdicts import Audit, Auditor

Samples = Mapping[str, Array]

_log = logging.getLogger("metasched.models")


@dataclass(frozen=True, eq=False)
class Checks:
    """For one graph, at any of its sizes."""

    source: Source
    model: Imported
    built: Named
    """The outputs, as the kernels compute them."""
    tolerance: float
    samples: Samples | None
    cached: Samples = field(default_factory=dict)
    """By input, rows that the model has put in its caches. Random ones would make it chaotic."""
    auditor: Auditor | None = None

    def filled_caches(self, sizes: Sizes) -> Samples:
        """What `cached` should be, from a call of these sizes."""
        inputs = self._inputs(sizes, list(self.model.outputs.values()))
        with contextlib.suppress(UsageError):
            results, lengths = self._results(sizes), self.model.advice.lengths_at(sizes)
            (example, *_) = make_examples(self.source, inputs, results, (), None, {}, lengths)
            return {cache.past: example[cache.present] for cache in self.model.caches}
        return {}

    def examples(self, sizes: Sizes, *, few: bool = False) -> tuple[Samples, ...]:
        """Raises `UsageError` if the framework takes no inputs of these sizes."""
        where = "".join(f", {name}={size}" for name, size in sizes.items())
        _log.info("running %s on the inputs of the check%s", self.source.framework, where)
        fixed = specialised(self.model.outputs.values(), sizes)
        graph = [fixed[x] for x in self.model.outputs.values()]
        inputs, results = self._inputs(sizes, graph), self._results(sizes)
        source = self._judge(sizes, graph)
        lengths = self.model.advice.lengths_at(sizes)
        examples_for = partial(
            make_examples, source, inputs, results, graph, cached=self.cached, lengths=lengths
        )
        examples = None
        if self.samples is not None and sizes and not fits(inputs, self.samples):
            given = resized(self.samples, inputs)
            longest = {k: np.full_like(x, lengths[k][-1]) for k, x in given.items() if k in lengths}
            with contextlib.suppress(UsageError):  # Drawn inputs may suit it better.
                examples = examples_for({**given, **longest})
        examples = examples or examples_for(self.samples)
        return examples[-1:] if few else examples + later_calls(source, examples, examples_for)

    def variant(
        self,
        sizes: Sizes,
        examples: tuple[Samples, ...],
        calls: tuple[Call, ...],
        rounded: Mapping[str, tuple[Node, str]],
        *,
        has_specials: bool,
    ) -> Variant:
        model, has_samples = self.model, self.samples is not None
        graphs = model.outputs, model.rounded, self.built
        fixed = specialised((x for graph in graphs for x in graph.values()), sizes)
        outputs, theirs, built = ({k: fixed[x] for k, x in graph.items()} for graph in graphs)
        source = self._judge(sizes, list(outputs.values()))
        stored = {k: (fixed[x], by) for k, (x, by) in rounded.items() if fixed[x].size}
        audit = self._audit if self.auditor and source is self.source else None
        guidance = Guidance(source, self.tolerance, outputs, theirs, built, stored, audit)
        is_guided = bool(rounded) or self.built != model.outputs
        guides = tuple(map(guidance.guide, examples)) if is_guided else ()
        specials = []
        if has_specials:
            inputs = self._inputs(sizes, list(outputs.values()))
            lengths = model.advice.lengths
            specials = make_specials(source, inputs, outputs, examples[0], has_samples, lengths)
        referee = GraphReferee(
            source.framework,
            self.tolerance,
            built,
            examples,
            specials,
            is_guided,
            has_samples,
            audit,
        )
        arguments = *self._inputs(sizes, list(model.outputs.values())), *self._results(sizes)
        checks = examples, guides, tuple(special.inputs for special in specials), referee
        arguments = marked(source, caches.marked(arguments, model.caches))
        return Variant(arguments, calls, *checks, sizes, parameters=self.source.parameters)

    def _audit(self, example: Samples) -> Audit | None:
        assert self.auditor is not None
        kept = self.model.caches
        pasts = {x.past: np.moveaxis(example[x.past], 0, x.axis).copy() for x in kept}
        found = self.auditor.audit({**example, **pasts}, self.tolerance)
        return found and Audit(found.misread, caches.arranged(found.outputs, kept))

    def _judge(self, sizes: Sizes, graph: Sequence[Node]) -> Source:
        """The framework, unless sizes that the user did not choose leave a tensor empty."""
        is_empty = any(value_of(extent, sizes) == 0 for extent in self.model.extents)
        is_given = self.samples is not None and fits(self._inputs(sizes, ()), self.samples)
        return Interpreted(self.source, graph) if is_empty and not is_given else self.source

    def _inputs(self, sizes: Sizes, graph: Sequence[Node]) -> list[Argument]:
        return with_index_limits([a.at(sizes) for a in self.model.inputs], graph)

    def _results(self, sizes: Sizes) -> list[Argument]:
        return [
            with_extents(Argument(name, x.dtype, (), "output"), x.shape).at(sizes)
            for name, x in self.model.outputs.items()
        ]


def resized(samples: Samples, inputs: Sequence[Argument]) -> Samples:
    """Cropped or repeated, since made-up values may not suit a model that was given samples."""
    found = {}
    for argument in (a for a in inputs if a.name in samples):
        value = samples[argument.name]
        if value.ndim == len(argument.shape) and value.size:
            for axis, extent in enumerate(argument.shape):
                if extent != value.shape[axis]:
                    value = value.take(np.arange(extent), axis, mode="wrap")
        found[argument.name] = value
    return found
