"""An `If` that the inputs decide, such as the one around each half of a merged decoder.

The model is read once for each branch, with that branch in the `If`'s place. A call computes the
condition, and then runs one of the two. They share their tasks and their weights.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence

import onnx
from onnx import helper, numpy_helper

from metasched import MetaschedError, UsageError
from metasched.backends import Argument, FallbackNode, ModelOptions, Program

from ..check.verdicts import Misread
from ..graph.nodes import Heavy, Scan
from ..importing import imported
from ..parts.partition import Pieces, PlanItem
from ..shapes import choose_shapes, dimension_names, own_ranges
from .file import OnnxFile
from .importer import needed_nodes

_MOST_DECISIONS = 3
"""In one call. Each may double the time of a build."""

InParts = Callable[[OnnxFile, ModelOptions, MetaschedError, Pieces], list[PlanItem]]
"""Gives the steps of a model that has been refused as a whole."""


def in_branches(
    source: OnnxFile, options: ModelOptions, inputs: Sequence[Argument], in_parts: InParts
) -> Program | None:
    """None unless it has such an `If`, and some branch can be compiled."""
    if not _decision(source, options):
        return None
    branching = _Branching(source, options, in_parts)
    try:
        steps, pieces = branching.steps(source, 0), branching.pieces
    except MetaschedError as error:
        if isinstance(error, Misread) or not options.fallback:
            raise
        return None
    return pieces.program(source.path, inputs, steps) if pieces.results else None


class _Branching:
    def __init__(self, whole: OnnxFile, options: ModelOptions, in_parts: InParts) -> None:
        self._whole, self._options, self._in_parts = whole, options, in_parts
        self.pieces = Pieces(whole.framework, "onnxruntime", options)
        self._inputs = [declared.name for declared in whole.inputs]
        self._outputs = [output.name for output in whole.proto.graph.output]

    def steps(self, source: OnnxFile, decisions: int) -> list[PlanItem]:
        found = _decision(source, self._options) if decisions < _MOST_DECISIONS else None
        if found is None:
            return self._straight(source)
        condition, known = found
        if known is not None:
            return self.steps(_inlined(source, condition, known), decisions)
        steps: list[PlanItem] = []
        if condition not in self._inputs:
            test, options = _test(source, condition, self._options)
            names = [declared.name for declared in test.inputs]
            signatures = self.pieces.compiled(test, options)
            steps.append({"inputs": names, "outputs": [condition], "signatures": signatures})
        branches = [
            self.steps(_inlined(source, condition, x), decisions + 1) for x in (False, True)
        ]
        choice = {"inputs": [condition, *self._inputs], "outputs": self._outputs}
        return [*steps, choice | {"branches": branches}]

    def _straight(self, source: OnnxFile) -> list[PlanItem]:
        """For a model with no decision left."""
        # Sample inputs take one branch, and need not suit another.
        unsampled = [dataclasses.replace(self._options, samples=None)] * bool(self._options.samples)
        errors = []
        for options in (self._options, *unsampled):
            try:
                model, own = _trimmed(source, self._outputs, options)
                signatures = self.pieces.compiled(model, own, is_all=True)
                names = [declared.name for declared in model.inputs]
                return [{"inputs": names, "outputs": self._outputs, "signatures": signatures}]
            except Misread:
                raise
            except MetaschedError as error:
                errors.append(error)
        try:
            return self._in_parts(
                *_trimmed(source, self._outputs, self._options), errors[0], self.pieces
            )
        except MetaschedError as error:
            if isinstance(error, Misread) or not self._options.fallback:
                raise
            reason = str(error).removeprefix(f"{source.path}: ").partition("\n")[0].rstrip(".")
        nodes, _ = needed_nodes(source.proto.graph.node, self._outputs)
        self.pieces.fallbacks += (
            FallbackNode(
                x.op_type, x.name, f"its branch cannot be compiled: {reason}", 1 / len(nodes)
            )
            for x in nodes
        )
        # A branch that no valid call takes may be no valid model on its own.
        file = self.pieces.stored(self._whole.with_weights().SerializeToString())
        return [{"inputs": self._inputs, "outputs": self._outputs, "file": file}]


def _decision(source: OnnxFile, options: ModelOptions) -> tuple[str, bool | None] | None:
    """The first condition that is cheap enough to compute twice, and its value if that is fixed."""
    nodes, _ = needed_nodes(source.proto.graph.node, (x.name for x in source.proto.graph.output))
    for condition in (x.input[0] for x in nodes if _is_if(x)):
        if any(declared.name == condition for declared in source.inputs):
            return condition, None
        with contextlib.suppress(UsageError):
            test, own = _test(source, condition, options)
            graphs = [imported(test, inputs) for inputs in choose_shapes(test, own)]
            values = {
                None if (x := graph.outputs[condition].value) is None else bool(x.item())
                for graph in graphs
            }
            if not any(isinstance(x.op, Heavy | Scan) for graph in graphs for x in graph.nodes):
                return condition, values.pop() if len(values) == 1 else None
    return None


def _test(source: OnnxFile, condition: str, options: ModelOptions) -> tuple[OnnxFile, ModelOptions]:
    """The model that gives a condition."""
    test, own = _trimmed(source, [condition], options)
    return test, ModelOptions(own.shapes)


def _trimmed(
    source: OnnxFile, outputs: Sequence[str], options: ModelOptions
) -> tuple[OnnxFile, ModelOptions]:
    """With only the inputs that `outputs` need. The others may be dummies of any shape."""
    nodes, names = needed_nodes(source.proto.graph.node, outputs)
    model = _with_nodes(source, nodes, names, outputs)
    kept = [x for x in zip(*choose_shapes(source, options), strict=True) if x[0].name in names]
    shapes = {x[0].name: tuple(a.shape for a in x) for x in kept if not any(a.dims for a in x)}
    dimensions = dimension_names(source, [argument for same in kept for argument in same])
    ranges = {k: x for k, x in own_ranges(source, options.ranges).items() if k in dimensions}
    samples = {name: x for name, x in (options.samples or {}).items() if name in names}
    if not samples or (options.ranges and dimensions and not ranges):  # They would fix the shapes.
        return model, dataclasses.replace(options, shapes=shapes, ranges=ranges, samples=None)
    return model, dataclasses.replace(options, shapes=shapes, ranges=ranges, samples=samples)


def _inlined(source: OnnxFile, condition: str, holds: bool) -> OnnxFile:
    """With one branch in the place of each `If` that has this condition."""
    nodes, model = list[onnx.NodeProto](), copy.copy(source)
    model.weights = dict(source.weights)
    for proto in source.proto.graph.node:
        if not _is_if(proto) or proto.input[0] != condition:
            nodes.append(proto)
            continue
        side = "then_branch" if holds else "else_branch"
        body = copy.deepcopy(next(x.g for x in proto.attribute if x.name == side))
        # Two bodies may each have a value of one name.
        own = (*(x.name for x in body.initializer), *(y for x in body.node for y in x.output if y))
        _rename(body, {name: f"{proto.output[0]}/{side}/{name}" for name in own})
        model.weights |= {x.name: numpy_helper.to_array(x) for x in body.initializer}
        pairs = zip(body.output, proto.output, strict=True)
        nodes += (*body.node, *(helper.make_node("Identity", [a.name], [b]) for a, b in pairs if b))
    outputs = [output.name for output in source.proto.graph.output]
    return _with_nodes(model, nodes, [declared.name for declared in source.inputs], outputs)


def _with_nodes(
    source: OnnxFile,
    nodes: Sequence[onnx.NodeProto],
    inputs: Collection[str],
    outputs: Sequence[str],
) -> OnnxFile:
    declared = [x for x in source.inputs if x.name in inputs]
    values = {value.name: value for value in source.proto.graph.input}
    model = source.excerpt(
        needed_nodes(nodes, outputs)[0], [values[x.name] for x in declared], outputs
    )
    model.inputs = declared
    model.weights |= {name: source.weights[name] for name in outputs if name in source.weights}
    return model


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for proto in graph.node:
        for values in (proto.input, proto.output):
            values[:] = [names.get(name, name) for name in values]
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _is_if(proto: onnx.NodeProto) -> bool:
    return proto.op_type == "If" and proto.domain in ("", "ai.onnx")
