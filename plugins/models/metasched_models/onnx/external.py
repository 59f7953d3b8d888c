"""Tensors whose bytes are in a file beside the model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data


def with_data(tensor: onnx.TensorProto, folder: Path, model: Path) -> onnx.TensorProto:
    """One that holds its own bytes. Raises `OSError` or `ValueError`.

    ONNX's own reader refuses every link, and the Hugging Face cache is made of them.
    """
    if not uses_external_data(tensor):
        return tensor
    info = ExternalDataInfo(tensor)
    path = _located(Path(info.location), folder, model)
    start, size = info.offset or 0, path.stat().st_size
    length = size - start if info.length is None else info.length
    if not start <= start + length <= size:
        raise ValueError(f"it has only {size} bytes")
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(length)
    return onnx.TensorProto(
        name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
    )


class OutOfBounds(ValueError):
    """A model may not read just any of the user's files."""


def _located(location: Path, folder: Path, model: Path) -> Path:
    """As in ONNX Runtime, a link may lead to the folder that the model's own link leads to."""
    if location.is_absolute() or ".." in location.parts:
        raise OutOfBounds(f"'{location}' must be a relative path with no '..' in it")
    path = (folder / location).resolve()
    if not any(map(path.is_relative_to, (folder.resolve(), model.resolve().parent))):
        raise OutOfBounds(f"'{location}' is a link to {path}, which is outside the model's folder")
    return path


def without_links(model: onnx.ModelProto, path: Path) -> Path:
    """Rewrites the locations to be real files, and gives the folder that they are relative to.

    ONNX Runtime follows links only for a model that it reads from a file itself.
    """
    root = Path(path.resolve().anchor)
    for tensor in (*model.graph.initializer, *tensors_in(model.graph.node)):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(_located(Path(entry.value), path.parent, path).relative_to(root))
    return root


def tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    """Those in attributes and in subgraphs."""
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        yield from attribute.g.initializer
        yield from tensors_in(attribute.g.node)
