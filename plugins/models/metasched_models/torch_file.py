"""A program saved by torch.export. PyTorch translates it to ONNX, and judges what it gives."""

import contextlib
import importlib
import logging
import re
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree

from metasched import Array, UsageError

from .source import Source


class TorchFile(Source):
    framework = "PyTorch"

    def __init__(self, path: Path, exported: Any) -> None:
        self._module = exported.module()
        self._structure = exported.call_spec.in_spec
        specs = exported.graph_signature.input_specs
        self._leaves = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        with tempfile.TemporaryDirectory() as folder:
            translated = Path(folder, "model.onnx")
            _translate(path, exported).save(translated, external_data=True)
            super().__init__(path, onnx.load(translated, load_external_data=False), Path(folder))

    @classmethod
    def read(cls, path: Path) -> "TorchFile":
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{path} is truncated, or was not written by torch.export.save.")
        return cls(path, _load(path))

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        tensors = (_to_torch(inputs[declared.name]) for declared in self.inputs)
        leaves = [leaf.value if hasattr(leaf, "value") else next(tensors) for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        try:
            with torch.no_grad():
                results = pytree.tree_leaves(self._module(*args, **kwargs))
        except Exception as error:
            raise UsageError(
                f"PyTorch cannot run {self.path}, so there is nothing to check against. If the "
                f"inputs are at fault, give valid ones with --sample-inputs. It says: {error}"
            ) from None
        return [_to_numpy(result) for result in results if torch.is_tensor(result)]


def _to_torch(array: Array) -> Any:
    """PyTorch and NumPy can exchange bfloat16 only as bits."""
    if array.dtype.name != "bfloat16":
        return torch.from_numpy(np.array(array))
    return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)


def _to_numpy(tensor: Any) -> Array:
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy())
    return np.asarray(tensor.view(torch.int16).numpy()).view("bfloat16")


def _load(path: Path) -> Any:
    with _silenced() as logged:
        try:
            return torch.export.load(path)
        except Exception as error:  # It only logs the cause.
            reason = _cause(next((r.exc_info[1] for r in logged if r.exc_info), None) or error)
    # A class that the model takes or gives, as those of transformers do, registers on import.
    wanted = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", reason)
    if wanted and wanted[1] not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(wanted[1])
            return _load(path)
    raise UsageError(f"PyTorch cannot load {path}: {reason}")


def _translate(path: Path, exported: Any) -> Any:
    try:
        with _silenced():
            return torch.onnx.export(exported, dynamo=True, optimize=False, verbose=False)
    except Exception as error:
        raise UsageError(f"{path} holds what is not supported. {_cause(error)}") from None


def _cause(error: BaseException) -> str:
    """PyTorch wraps the message that names the operator and its node in pages of advice."""
    lines = []
    while error.__cause__ is not None:
        error = error.__cause__
        lines.append(str(error).strip().partition("\n")[0])
    return " ".join(lines) or str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def _silenced() -> Iterator[list[logging.LogRecord]]:
    """Gives what PyTorch logs meanwhile, in place of printing it."""
    logged: list[logging.LogRecord] = []
    names = [name for name in logging.root.manager.loggerDict if name.startswith("torch")]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    for handler in handlers:
        handler.addFilter(logged.append)  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield logged
    finally:
        for handler in handlers:
            handler.removeFilter(logged.append)  # type: ignore[arg-type]
