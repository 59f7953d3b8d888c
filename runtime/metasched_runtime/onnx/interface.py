"""What a session says of its model: the inputs, outputs and metadata, in ONNX Runtime's terms."""

import contextlib
import json
from typing import Any

from metasched_runtime.artifact import Artifact
from metasched_runtime.kernel import Kernel
from metasched_runtime.onnx.content import Content
from metasched_runtime.onnx.errors import Unhonoured
from metasched_runtime.onnx.options import probe_of
from metasched_runtime.signature import Argument

INTERFACE = "interface.json"
"""Among the files of an ONNX model's artifact: what the model declares, and its digests."""

Description = dict[str, Any]
"""A model's `inputs`, `outputs`, `overridable_initializers` and `metadata`, as JSON."""

_TYPES = {"float32": "float", "float64": "double"}
_NO_VERSION = 2**63 - 1
_TEXTS = ("description", "domain", "graph_description", "graph_name", "producer_name")


def declarations(model: Any, content: Content | None) -> bytes:
    """The `INTERFACE` of a ModelProto, whose files have that `content`."""
    graph = model.graph
    texts = model.doc_string, model.domain, graph.doc_string, graph.name, model.producer_name
    shapes = {
        x.name: [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in x.type.tensor_type.shape.dim
        ]
        for x in (*graph.input, *graph.output)
        if x.type.tensor_type.HasField("shape")
    }
    metadata = dict(zip(_TEXTS, texts, strict=True)) | {
        "custom_metadata_map": {x.key: x.value for x in model.metadata_props},
        "version": model.model_version if model.HasField("model_version") else _NO_VERSION,
    }
    found = {"shapes": shapes, "metadata": metadata, "source": content and content.identity}
    with contextlib.suppress(Unhonoured):  # The build says why ONNX Runtime cannot have it.
        found["probe"] = probe_of(graph)
    return json.dumps(found).encode()


def declared_in(artifact: Artifact) -> dict[str, Any]:
    path = artifact.files.get(INTERFACE)
    return json.loads(path.read_bytes()) if path else {}


def description_of(kernel: Kernel, declared: dict[str, Any]) -> Description:
    def row(x: Argument) -> tuple[str, list[Any], str]:
        own = [n if isinstance(n, int) else str(n) for n in x.extents]
        shape = declared.get("shapes", {}).get(x.name, own)
        return x.name, shape, f"tensor({_TYPES.get(x.dtype, x.dtype)})"

    blank = dict.fromkeys(_TEXTS, "") | {"custom_metadata_map": {}, "version": _NO_VERSION}
    return {
        "inputs": list(map(row, kernel.inputs)),
        "outputs": list(map(row, kernel.outputs)),
        "overridable_initializers": [],
        "metadata": declared.get("metadata", blank),
    }
