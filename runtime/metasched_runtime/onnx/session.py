"""`InferenceSession` on an artifact, for code that was written against ONNX Runtime's."""

import functools
import itertools
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from metasched_runtime.artifact import Artifact
from metasched_runtime.errors import UsageError
from metasched_runtime.kernel import Kernel
from metasched_runtime.loading import kernel_of
from metasched_runtime.native import let_pool_sleep
from metasched_runtime.onnx import binding
from metasched_runtime.onnx.content import Content
from metasched_runtime.onnx.errors import Unhonoured, also_a
from metasched_runtime.onnx.interface import Description, declared_in, description_of
from metasched_runtime.onnx.options import (
    CPU,
    CUDA,
    SessionOptions,
    default_options,
    providers_of,
    require_plain_run,
)
from metasched_runtime.onnx.values import as_array, as_value

Names = Sequence[str] | None
Feed = Mapping[str, Any]
Folders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_OWN = re.compile(r"metasched_(runtime|dropin)")


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    name: str
    shape: list[int | str | None]
    type: str


class InferenceSession:
    """Runs the artifact in a folder, with ONNX Runtime's arguments and methods.

    It also takes an ONNX model, if one of the folders in `artifacts` was built from the same
    content. `threads` is as for `load`. An option that compiled code cannot honour is an error.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        artifacts: Folders = (),
        **keywords: Any,
    ) -> None:
        model = _path_or_bytes(path_or_bytes)
        self._model_path = os.fspath(path_or_bytes) if isinstance(model, Path) else None
        self._model_bytes = model if isinstance(model, bytes) else None
        self._name = model.name if isinstance(model, Path) else "model"
        self._keywords, self._compiled_calls = keywords, 0
        self._kernel: Kernel | None = None
        self._providers = [CPU]
        self._options: SessionOptions | None = None
        self._artifact = _artifact_for(model, artifacts)
        if self._artifact:
            self._open_artifact(self._artifact, sess_options, providers, provider_options)
        else:
            self._open_model(model, sess_options, providers, provider_options)
        if "onnxruntime" in sys.modules:
            binding.install(InferenceSession)

    def run(self, output_names: Names, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """The named outputs, or else all of them. Any number of threads may call it at once."""
        return self._call(_with_arrays, output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: Any = None
    ) -> list[Any]:
        results = self._call(_with_values, output_names, input_dict_ort_values, run_options)
        return list(map(as_value, results))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """On another thread, `callback` gets the outputs, `user_data` and an error's text."""

        def work(feed: Feed) -> None:
            try:
                results, problem = self.run(output_names, feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> Any:
        import onnxruntime

        binding.install(InferenceSession)
        return onnxruntime.IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not self._is_own(iobinding):
            raise UsageError("an IOBinding must be used with the session that it was made for.")
        call = functools.partial(self._call, _with_values, run_options=run_options)
        try:
            iobinding._iobinding.run(call)
        except Exception as error:
            raise also_a(RuntimeError, f"Error in execution: {error}") from error

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["inputs"]]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["outputs"]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["overridable_initializers"]]

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._interface["metadata"])

    def get_session_options(self) -> Any:
        given = self._options
        return given.duplicate() if given else default_options(self._keywords.get("threads"))

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> Any:
        return {provider: {} for provider in self._providers}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        before = self._providers
        self._use_providers(providers, provider_options)
        if (CUDA in before) != (CUDA in self._providers):
            self._providers = before
            raise Unhonoured("it was compiled for another device.")

    def enable_fallback(self) -> None:
        """Of ONNX Runtime, from one provider to another. Compiled code has only one."""

    def disable_fallback(self) -> None:
        """Likewise."""

    @property
    def _sess(self) -> Any:
        """The native session, as `onnxruntime.IOBinding` asks for it."""
        binding.install(InferenceSession)
        return self

    def is_webgpu_graph_capture_enabled(self) -> bool:
        """`onnxruntime.IOBinding` asks that of `_sess`."""
        return False

    def _open_artifact(
        self, artifact: Artifact, sess_options: Any, providers: Any, provider_options: Any
    ) -> None:
        given = self._take_options(sess_options, providers, provider_options)
        declared, fixed = declared_in(artifact), {}
        if given and (given.saves_model or given.data_folder):
            raise Unhonoured("an artifact has no model to save, and no folder of external weights.")
        if given and "probe" in declared:
            fixed = given.fixes_dimensions(declared["probe"])
            declared["shapes"] |= fixed
        elif given and artifact.name.endswith(".onnx"):
            raise Unhonoured(f"to take SessionOptions, {artifact.folder} must be built again.")
        threads = self._keywords.get("threads") or (given.threads if given else None)
        kernel = kernel_of(artifact, threads=threads)
        self._providers = [CUDA, CPU] if self._has_gpu() else self._providers
        self._serve(kernel, description_of(kernel, declared), insists_on_sizes=bool(fixed))

    def _open_model(
        self, model: Path | bytes, sess_options: Any, providers: Any, provider_options: Any
    ) -> None:
        raise UsageError(
            f"{self._model_path or 'the model'} is no artifact, and none in `artifacts` has it."
            " Make one with: metasched build MODEL -o FOLDER"
        )

    def _take_options(
        self, sess_options: Any, providers: Any, provider_options: Any
    ) -> SessionOptions | None:
        """Raises `Unhonoured`."""
        from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        if int(self._keywords.get("read_config_from_model", from_model)):
            raise Unhonoured("it is to read its options from the model.")
        self._use_providers(providers, provider_options)
        self._options = None if sess_options is None else SessionOptions(sess_options)
        return self._options

    def _serve(
        self, kernel: Kernel, interface: Description, *, insists_on_sizes: bool = False
    ) -> None:
        self._interface = interface
        shapes = [(x.name, enumerate(x.shape)) for x in self.get_inputs() if insists_on_sizes]
        self._fixed = [(k, n, x) for k, shape in shapes for n, x in shape if isinstance(x, int)]
        """An input, an axis, and the size that the options give it."""
        self._may_spin = self._options is None or self._options.may_spin
        self._inputs = dict.fromkeys(argument.name for argument in kernel.inputs)
        self._positions = {x.name: n for n, x in enumerate(self.get_outputs())}
        self._kernel = kernel

    def _has_gpu(self) -> object:
        return self._artifact and self._artifact.target["kind"] == "cuda"

    def _use_providers(self, providers: Any, provider_options: Any) -> None:
        self._providers, missing = providers_of(providers, provider_options, self._has_gpu)
        for name in missing:
            warn(f"this ONNX Runtime has no {name}, so the model runs on the CPU.")

    def _is_own(self, iobinding: Any) -> bool:
        bound = iobinding._iobinding
        return isinstance(bound, binding.Binding) and bound.session is self

    def _call(
        self, theirs: Callable[..., Any], names: Names, feed: Feed, run_options: Any
    ) -> list[Any]:
        """`theirs` would make the same call in ONNX Runtime."""
        assert self._kernel is not None
        return self._compiled(self._kernel, names, feed, run_options)

    def _compiled(self, kernel: Kernel, names: Names, feed: Feed, run_options: Any) -> list[Any]:
        if run_options is not None:
            require_plain_run(run_options)
        if feed.keys() != self._inputs.keys():
            raise UsageError(f"the model takes {list(self._inputs)}, and got {list(feed)}.")
        if unknown := [x for x in names or () if x not in self._positions]:
            raise UsageError(f"the model has no output '{unknown[0]}'.")
        for name, axis, size in self._fixed:
            if np.shape(as_array(feed[name]))[axis : axis + 1] != (size,):
                raise UsageError(f"axis {axis} of '{name}' is fixed at {size}.")
        results = kernel.run(
            [x if type(x := feed[name]) is np.ndarray else as_array(x) for name in self._inputs]
        )
        if not self._may_spin:
            let_pool_sleep()
        if run_options is not None and run_options.terminate:  # Another thread has set it.
            require_plain_run(run_options)
        results = [results[self._positions[x]] for x in names] if names else results
        self._compiled_calls += 1
        return results


def _with_arrays(session: Any, names: Names, feed: Feed, run_options: Any) -> Any:
    return session.run(names, feed, run_options)


def _with_values(session: Any, names: Names, feed: Feed, run_options: Any) -> Any:
    values = {name: as_value(x) for name, x in feed.items()}
    return session.run_with_ort_values(names, values, run_options)


def _path_or_bytes(model: Any) -> Path | bytes:
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if not isinstance(model, bytes) and not hasattr(model, "SerializeToString"):
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}.")
    return model if isinstance(model, bytes) else model.SerializeToString()


def listed(folders: Folders) -> list[Path]:
    each = [folders] if isinstance(folders, str | os.PathLike) else folders
    return [Path(folder).absolute() for folder in each]


def _artifact_for(model: Path | bytes, folders: Folders) -> Artifact | None:
    if isinstance(model, Path) and model.is_dir():
        return Artifact.read(model)
    paths = listed(folders)
    if not paths or (isinstance(model, Path) and not model.is_file()):
        return None
    identity = list(Content(model, None).identity)
    return next(
        (x for x in map(Artifact.read, paths) if declared_in(x).get("source") == identity), None
    )


def warn(message: str) -> None:
    """Give a warning, which is put down to the nearest caller outside the sessions' own code."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda x: _OWN.search(x.f_globals.get("__package__") or ""), frames)
    warnings.warn(f"metasched: {message}", stacklevel=1 + len(list(ours)))
