"""Learning an ONNX model's inner values on one example, by having ONNX Runtime run pieces of it."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from metasched import UsageError

from .file import OnnxFile
from .importer import needed_nodes, reads

_PROFILED_RUNS = 2


class Probe:
    """Values are kept, so that all of them come from the same random numbers."""

    def __init__(self, source: OnnxFile, example: Mapping[str, Any]) -> None:
        self._source, self._example, self._values = source, example, dict(example)
        self._nodes = list(source.proto.graph.node)

    def values(self, names: Sequence[str]) -> list[Any]:
        """Raises `UsageError`."""
        if missing := [name for name in dict.fromkeys(names) if name not in self._values]:
            unknown = (
                x for x in self._nodes if not self._values.keys() >= set(filter(None, x.output))
            )
            nodes, _ = needed_nodes(unknown, missing)
            made = {name for node in nodes for name in node.output}
            inputs = list(
                {x for node in nodes for x in reads(node) if x not in made} & self._values.keys()
            )
            # What later nodes read is fetched too, or it would be computed again for them.
            others = (node for node in self._nodes if made.isdisjoint(node.output))
            outputs = list(
                {*missing, *made.intersection(x for node in others for x in reads(node))}
            )
            piece = self._source.excerpt(nodes, self.declared(inputs), outputs)
            self._values.update(
                zip(outputs, piece.run({x: self._values[x] for x in inputs}), strict=True)
            )
        return [self._values[name] for name in names]

    def declared(self, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        """Their types, with any shape."""
        return list(map(helper.make_value_info, names, map(_type, self.values(names))))

    def seconds(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[float]:
        """For each of `nodes`, which are the whole model."""
        whole = self._source.excerpt(nodes, self.declared(list(self._example)), outputs)
        for number, node in enumerate(whole.proto.graph.node):
            node.name = f"metasched{number}"
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            session = whole.session(options)
            for _ in range(_PROFILED_RUNS):
                session.run(outputs, self._example)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        last = Counter({event["name"]: event["dur"] for event in events})
        return [1e-6 * last[f"{node.name}_kernel_time"] for node in whole.proto.graph.node]


def _type(value: Any) -> onnx.TypeProto:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
    if isinstance(value, list) and value:
        return helper.make_sequence_type_proto(_type(value[0]))
    raise UsageError(f"a {type(value).__name__} cannot pass from one part to the next.")
