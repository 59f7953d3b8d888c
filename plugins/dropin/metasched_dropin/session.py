"""`metasched.InferenceSession`, for code that was written against ONNX Runtime's."""

import contextlib
import functools
import itertools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from metasched import Kernel, UsageError
from metasched.backends import FallbackNode
from metasched.runtime import let_pool_sleep

from . import binding, forks
from .builds import Note, kernel_for
from .content import Archive, Changed, Content
from .errors import Unhonoured, also_a, as_usage_error
from .onnx_files import Description, OnnxFiles, interface_of
from .options import (
    CUDA,
    SessionOptions,
    default_options,
    gpu_target,
    has_cuda,
    plain_session,
    providers_of,
    require_plain_run,
)
from .values import as_array, as_value

if TYPE_CHECKING:
    from .report import Report

Names = Sequence[str] | None
Feed = Mapping[str, Any]

_ONLY_FOR_ONNX_RUNTIME = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_ONLY_ASK = ("get_", "is_", "create_ortvalue", "end_profiling")
"""How those of ONNX Runtime's other methods begin that leave its session as it is."""
_ATTEMPTS = 3


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    name: str
    shape: list[int | str | None]
    type: str


class InferenceSession:
    """Runs an ONNX model, given as a path, as bytes or as a ModelProto.

    It takes ONNX Runtime's arguments, and the keywords of `tune`. Without `time` or `trials`, it
    builds from records and defaults. Whatever compiled code cannot do, or an option that it cannot
    honour, sends the work to ONNX Runtime with a warning. With `fallback=False`, that is an error.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **options: Any,
    ) -> None:
        model = _path_or_bytes(path_or_bytes)
        self._model_path = os.fspath(path_or_bytes) if isinstance(model, Path) else None
        self._model_bytes = model if isinstance(model, bytes) else None
        self._name = model.name if isinstance(model, Path) else "model"
        self._keywords, self._may_fall_back = options, options.get("fallback", True)
        self._kernel: Kernel | None = None
        self._archive: Archive | None = None
        self._note = Note()
        self._opened: Any = None
        self._compiled_calls = self._framework_calls = 0
        self.fallbacks: list[FallbackNode] = []
        """The nodes that are not compiled."""
        try:
            self._compile(model, sess_options, providers, provider_options)
        except Unhonoured as reason:
            self._archive = None
            sess_options = sess_options or default_options(options.get("threads"))
            with as_usage_error():
                self._opened = plain_session(
                    model, sess_options, providers, provider_options, **options
                )
            self._hand_over(reason)
        if "onnxruntime" in sys.modules:
            binding.install(InferenceSession)
        for warning in self._note.warnings:
            _warn(warning)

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
        bound = iobinding._iobinding
        if isinstance(bound, binding.Binding) and bound.session is self:
            try:
                bound.run(functools.partial(self._call, _with_values, run_options=run_options))
            except Exception as error:
                raise also_a(RuntimeError, f"Error in execution: {error}") from error
        elif self._kernel is None:
            self._framework_calls += 1
            self._onnx_runtime.run_with_iobinding(iobinding, run_options)
        else:
            raise UsageError("an IOBinding must be used with the session that it was made for.")

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["inputs"]]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["outputs"]]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(*fields) for fields in self._interface["overridable_initializers"]]

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(**self._interface["metadata"])

    def get_session_options(self) -> Any:
        if self._kernel is None:
            return self._onnx_runtime.get_session_options()
        given = self._options
        return given.duplicate() if given else default_options(self._keywords.get("threads"))

    def get_providers(self) -> list[str]:
        return list(self._providers if self._kernel else self._onnx_runtime.get_providers())

    def get_provider_options(self) -> Any:
        if self._kernel is None:
            return self._onnx_runtime.get_provider_options()
        return {provider: {} for provider in self._providers}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self._archive is None:
            self._opened.set_providers(providers, provider_options)
        elif self._kernel is None:
            self._opened = self._open(providers, provider_options)
        else:
            try:
                was_on_gpu = CUDA in self._providers
                self._use_providers(providers, provider_options)
                if was_on_gpu != (CUDA in self._providers):
                    raise Unhonoured("it was compiled for another device.")
            except Unhonoured as reason:
                self._opened = self._open(providers, provider_options)
                self._hand_over(reason)

    def enable_fallback(self) -> None:
        """Of ONNX Runtime, from one provider to another. It has no bearing on `fallback=`."""
        if self._kernel is None:
            self._onnx_runtime.enable_fallback()

    def disable_fallback(self) -> None:
        if self._kernel is None:
            self._onnx_runtime.disable_fallback()

    def explain(self) -> "Report":
        """As `metasched.explain` gives it."""
        from .report import GraphReport, Report

        note, tasks = self._note, list(self._note.task_names) if self._kernel else []
        graph = GraphReport(tasks, list(self.fallbacks), note.build_s, note.is_cached, self._name)
        return Report([graph], self._compiled_calls, self._framework_calls)

    def __getattr__(self, name: str) -> Any:
        """The rest is ONNX Runtime's own. After a method that may change it, it runs the model."""
        if name.startswith("_"):
            raise AttributeError(name)
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Theirs

        if not callable(getattr(Theirs, name)) or name.startswith(_ONLY_ASK):
            return getattr(self._onnx_runtime, name)

        def method(*args: Any, **keywords: Any) -> Any:
            theirs = functools.partial(getattr(self._onnx_runtime, name), *args, **keywords)
            reason = Unhonoured(f"compiled code does not offer {name}().")
            if name.startswith("run"):
                return self._elsewhere(theirs, reason if self._kernel else None)
            if self._kernel:
                self._hand_over(reason)
            return theirs()

        return method

    @property
    def _sess(self) -> Any:
        """The native session, as `onnxruntime.IOBinding` asks for it."""
        binding.install(InferenceSession)
        if self._kernel and CUDA in self._providers and has_cuda():
            self._hand_over(Unhonoured("on a GPU, compiled code does not offer IOBinding."))
        return self if self._kernel else self._onnx_runtime._sess

    def is_webgpu_graph_capture_enabled(self) -> bool:
        """`onnxruntime.IOBinding` asks that of `_sess`."""
        return False

    def _compile(
        self, model: Path | bytes, sess_options: Any, providers: Any, provider_options: Any
    ) -> None:
        """Raises `Unhonoured`."""
        from_model = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        if int(self._keywords.get("read_config_from_model", from_model)):
            raise Unhonoured("it is to read its options from the model.")
        self._use_providers(providers, provider_options)
        given = self._options = None if sess_options is None else SessionOptions(sess_options)
        options = {k: x for k, x in self._keywords.items() if k not in _ONLY_FOR_ONNX_RUNTIME}
        if CUDA in self._providers:
            options.setdefault("target", gpu_target())
        else:
            options.setdefault("threads", given and given.threads)
        kernel = self._built(model, options)
        if CUDA in self._providers and self._note.fallbacks and has_cuda():
            node = self._note.fallbacks[0]
            raise Unhonoured(f"{node.op_type} would have to leave the GPU: {node.reason}")
        self._interface: Description = self._note.description
        self._fixed: list[tuple[str, int, int]] = []
        """An input, an axis, and the size that the options give it."""
        if given and (given.fixes_dimensions(self._interface["probe"]) or given.saves_model):
            self._interface = interface_of(self._onnx_runtime)
            shapes = [(x.name, enumerate(x.shape)) for x in self.get_inputs()]
            self._fixed = [(k, n, x) for k, shape in shapes for n, x in shape if isinstance(x, int)]
        self._may_spin = given is None or given.may_spin
        self._inputs = [argument.name for argument in kernel.inputs]
        self._positions = {x.name: n for n, x in enumerate(self.get_outputs())}
        self._kernel, self.fallbacks = kernel, self._note.fallbacks

    def _built(self, model: Path | bytes, options: Mapping[str, Any]) -> Kernel:
        def approve(description: Description) -> None:
            self._note.description = description
            if self._options:
                self._options.fixes_dimensions(description["probe"])

        folder = self._options.data_folder if self._options else None
        for _ in range(_ATTEMPTS):
            try:
                source = OnnxFiles(Content(model, folder), approve)
            except OSError as error:
                raise Unhonoured(f"cannot read {error.filename}: {error.strerror}.") from None
            with contextlib.suppress(Changed):
                kernel, self._note = kernel_for(source.identity, source, options)
                if kernel is None:
                    shown = self._model_path or self._name
                    raise Unhonoured(str(self._note.error).replace(str(source.copy), shown))
                self._archive = source.archive
                return kernel
        raise Unhonoured("its files keep changing.")

    def _use_providers(self, providers: Any, provider_options: Any) -> None:
        self._providers, missing = providers_of(providers, provider_options)
        for name in missing:
            _warn(f"this ONNX Runtime has no {name}, so the model runs on the CPU.")

    def _hand_over(self, reason: Unhonoured) -> None:
        """For good."""
        if not self._may_fall_back:
            self._opened = None
            raise UsageError(str(reason))
        self._interface = interface_of(self._onnx_runtime)
        nodes = (self._note.description or {}).get("nodes") or [("Graph", self._name)]
        headline = str(reason).partition("\n")[0]
        self.fallbacks = [FallbackNode(op, name, headline, 1 / len(nodes)) for op, name in nodes]
        self._kernel = None
        _warn(f"ONNX Runtime runs all of this model: {reason}")

    def _call(
        self, theirs: Callable[..., Any], names: Names, feed: Feed, run_options: Any
    ) -> list[Any]:
        """`theirs` makes the same call in ONNX Runtime."""
        refusal = None
        if kernel := self._kernel:
            try:
                return self._compiled(kernel, names, feed, run_options)
            except KeyError as error:
                refusal = UsageError(f"the input {error} is missing, or there is no such output.")
            except UsageError as error:
                refusal = error
        return self._elsewhere(
            lambda: theirs(self._onnx_runtime, names, feed, run_options), refusal
        )

    def _compiled(self, kernel: Kernel, names: Names, feed: Feed, run_options: Any) -> list[Any]:
        if run_options is not None:
            require_plain_run(run_options)
        if len(feed) != len(self._inputs):
            raise UsageError(f"the model takes {self._inputs}, and got {list(feed)}.")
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

    def _elsewhere(self, call: Callable[[], Any], refusal: UsageError | None) -> Any:
        if refusal and not self._may_fall_back:
            raise refusal
        preface = f"{refusal} ONNX Runtime says: "
        with as_usage_error(preface) if refusal else contextlib.nullcontext():
            results = call()
        self._framework_calls += 1
        if refusal:
            _warn(f"ONNX Runtime took a call that the compiled model refused: {refusal}")
        return results

    @property
    def _onnx_runtime(self) -> Any:
        if self._opened is None:
            with forks.postponed:
                theirs = [x for x in self._providers if x != CUDA or has_cuda()]
                self._opened = self._opened or self._open(theirs, None)
        return self._opened

    def _open(self, providers: Any, provider_options: Any) -> Any:
        """On the content that was compiled."""
        assert self._archive is not None
        given, threads = self._options, self._keywords.get("threads")
        with self._archive.model() as model:
            options = given.duplicate(model) if given else default_options(threads)
            return plain_session(model, options, providers, provider_options, **self._keywords)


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


def _warn(message: str) -> None:
    """It is put down to the nearest caller outside this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda x: x.f_globals.get("__package__") == __package__, frames)
    warnings.warn(f"metasched: {message}", stacklevel=1 + len(list(ours)))
