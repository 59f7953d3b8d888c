"""A program saved by torch.export. PyTorch translates it to ONNX, and judges what it gives."""

import contextlib
import logging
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
        self._leaves = pytree.tree_leaves(exported.example_inputs)
        with tempfile.TemporaryDirectory() as folder:
            translated = Path(folder, "model.onnx")
            _translate(path, exported).save(translated, external_data=True)
            super().__init__(path, onnx.load(translated, load_external_data=False), Path(folder))

    @classmethod
    def read(cls, path: Path) -> "TorchFile":
        if not zipfile.is_zipfile(path):
            raise UsageError(f"{path} is truncated, or was not written by torch.export.save.")
        with _quiet():
            try:
                exported = torch.export.load(path)
            except Exception as error:
                raise UsageError(f"PyTorch cannot load {path}: {_cause(error)}") from None
            return cls(path, exported)

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        tensors = (torch.from_numpy(np.array(inputs[declared.name])) for declared in self.inputs)
        leaves = [next(tensors) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        try:
            with torch.no_grad():
                results = pytree.tree_leaves(self._module(*args, **kwargs))
        except Exception as error:
            raise UsageError(
                f"PyTorch cannot run {self.path}, so there is nothing to check against. If the "
                f"inputs are at fault, give valid ones with --sample-inputs. It says: {error}"
            ) from None
        return [result.numpy() for result in results if torch.is_tensor(result)]


def _translate(path: Path, exported: Any) -> Any:
    try:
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
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
