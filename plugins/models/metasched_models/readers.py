"""The readers. ONNX and PyTorch are imported only once such a file is to be read."""

import dataclasses
import functools
import inspect
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from metasched import UsageError
from metasched.backends import ModelOptions, ModelReader, Program
from metasched.runtime import GIVES_TENSORS
from metasched.sessions import INTERFACE


class OnnxReader(ModelReader):
    name = "onnx"
    example = "model.onnx"

    def accepts(self, spec: str) -> bool:
        return spec.lower().endswith(".onnx")

    def read_model(self, spec: str, options: ModelOptions) -> Program:
        _require(spec, "onnx", "onnxruntime")
        from .onnx.file import OnnxFile
        from .onnx.parts import read

        source = OnnxFile.read(Path(spec))
        return _with_files(read(source, options), {INTERFACE: source.interface})

    def accepts_object(self, model: object) -> bool:
        onnx = sys.modules.get("onnx")
        return bool(onnx and isinstance(model, onnx.ModelProto))

    def read_object(self, model: Any, options: ModelOptions) -> Program:
        _require_packages("an ONNX model", "onnxruntime")
        from .onnx.file import OnnxFile
        from .onnx.parts import read

        source = OnnxFile.of(model)
        return _with_files(read(source, options), {INTERFACE: source.interface, GIVES_TENSORS: b""})


class TorchReader(ModelReader):
    name = "torch-export"
    example = "model.pt2"

    def accepts(self, spec: str) -> bool:
        return spec.lower().endswith(".pt2")

    def read_model(self, spec: str, options: ModelOptions) -> Program:
        _require(spec, "torch")
        from .torch.reading import read_file

        return read_file(Path(spec), options)

    def accepts_object(self, model: object) -> bool:
        torch = sys.modules.get("torch")
        is_module = torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
        return bool(is_module or (torch and _needs_arguments(model)))

    def read_object(self, model: Any, options: ModelOptions) -> Program:
        from .torch.reading import is_traced, read_object, read_traced

        if is_traced(model):
            return read_traced(model, options)
        return _with_files(read_object(model, options), {GIVES_TENSORS: b""})


def _needs_arguments(function: object) -> bool:
    """One that needs none makes an operator's TE tensors."""
    if not (inspect.isroutine(function) or isinstance(function, functools.partial)):
        return False
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):  # PyTorch's built-in functions have no signature.
        return True
    return False


def _with_files(program: Program, further: dict[str, bytes]) -> Program:
    from .model import Model

    assert isinstance(program.model, Model)
    files = {**program.model.files, **further}
    return dataclasses.replace(program, model=dataclasses.replace(program.model, files=files))


def _require(spec: str, *packages: str) -> None:
    if not Path(spec).is_file():
        raise UsageError(f"cannot read {spec}: there is no such file.")
    _require_packages(spec, *packages)


def _require_packages(spec: str, *packages: str) -> None:
    if missing := " ".join(package for package in packages if find_spec(package) is None):
        raise UsageError(
            f"reading {spec} needs more packages. Run: pip install {missing}\n"
            "metasched's extra [onnx] brings all but torch."
        )
