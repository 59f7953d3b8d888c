"""`metasched.InferenceSession`, for code that was written against ONNX Runtime's."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metasched import Kernel, UsageError
from metasched.backends import FallbackNode
from metasched.sessions import (
    CUDA,
    ArtifactSession,
    Changed,
    Content,
    Description,
    Unhonoured,
    as_usage_error,
    default_options,
    has_cuda,
    plain_session,
    postponed,
    warn,
)

from .archive import Archive
from .builds import Note, kernel_for
from .onnx_files import OnnxFiles, interface_of

if TYPE_CHECKING:
    from .report import Report

Names = Sequence[str] | None
Feed = Mapping[str, Any]

_ONLY_FOR_ONNX_RUNTIME = ("disabled_optimizers", "enable_fallback", "read_config_from_model")
_ONLY_ASK = ("get_", "is_", "create_ortvalue", "end_profiling")
"""How those of ONNX Runtime's other methods begin that leave its session as it is."""
_ATTEMPTS = 3


class InferenceSession(ArtifactSession):
    """Runs an ONNX model, given as a path, as bytes or as a ModelProto, or an artifact's folder.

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
        self._may_fall_back = options.get("fallback", True)
        self._archive: Archive | None = None
        self._note = Note()
        self._opened: Any = None
        self._framework_calls = 0
        self.fallbacks: list[FallbackNode] = []
        """The nodes that are not compiled."""
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **options)
        for warning in self._note.warnings:
            warn(warning)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if self._kernel or self._is_own(iobinding):
            super().run_with_iobinding(iobinding, run_options)
        else:
            self._framework_calls += 1
            self._onnx_runtime.run_with_iobinding(iobinding, run_options)

    def get_session_options(self) -> Any:
        if self._kernel:
            return super().get_session_options()
        return self._onnx_runtime.get_session_options()

    def get_providers(self) -> list[str]:
        if self._kernel:
            return super().get_providers()
        return list(self._onnx_runtime.get_providers())

    def get_provider_options(self) -> Any:
        if self._kernel:
            return super().get_provider_options()
        return self._onnx_runtime.get_provider_options()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self._kernel:
            try:
                super().set_providers(providers, provider_options)
            except Unhonoured as reason:
                self._opened = self._open(providers, provider_options)
                self._hand_over(reason)
        elif self._archive is None:
            self._opened.set_providers(providers, provider_options)
        else:
            self._opened = self._open(providers, provider_options)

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
        if self._kernel and self._archive and CUDA in self._providers and has_cuda():
            self._hand_over(Unhonoured("on a GPU, compiled code does not offer IOBinding."))
        return super()._sess if self._kernel else self._onnx_runtime._sess

    def _open_artifact(self, *args: Any) -> None:
        self._may_fall_back = False
        super()._open_artifact(*args)
        notes = self._kernel.notes if self._kernel else {}
        self.fallbacks = [FallbackNode(**fields) for fields in notes.get("fallbacks", ())]
        self._note = Note(task_names=notes.get("tasks", []), is_cached=True)

    def _open_model(
        self, model: Path | bytes, sess_options: Any, providers: Any, provider_options: Any
    ) -> None:
        options = self._keywords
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

    def _compile(
        self, model: Path | bytes, sess_options: Any, providers: Any, provider_options: Any
    ) -> None:
        """Raises `Unhonoured`."""
        given = self._take_options(sess_options, providers, provider_options)
        options = {k: x for k, x in self._keywords.items() if k not in _ONLY_FOR_ONNX_RUNTIME}
        if CUDA in self._providers:
            options.setdefault("target", _gpu_target())
        else:
            options.setdefault("threads", given and given.threads)
        kernel = self._built(model, options)
        if CUDA in self._providers and self._note.fallbacks and has_cuda():
            node = self._note.fallbacks[0]
            raise Unhonoured(f"{node.op_type} would have to leave the GPU: {node.reason}")
        description = self._note.description
        if given and (given.fixes_dimensions(description["probe"]) or given.saves_model):
            self._serve(kernel, interface_of(self._onnx_runtime), insists_on_sizes=True)
        else:
            self._serve(kernel, description)
        self.fallbacks = self._note.fallbacks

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

    def _has_gpu(self) -> object:
        return super()._has_gpu() if self._artifact else _gpu_target()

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
        warn(f"ONNX Runtime runs all of this model: {reason}")

    def _call(
        self, theirs: Callable[..., Any], names: Names, feed: Feed, run_options: Any
    ) -> list[Any]:
        """`theirs` makes the same call in ONNX Runtime."""
        refusal = None
        if kernel := self._kernel:
            try:
                return self._compiled(kernel, names, feed, run_options)
            except UsageError as error:
                refusal = error
        return self._elsewhere(
            lambda: theirs(self._onnx_runtime, names, feed, run_options), refusal
        )

    def _elsewhere(self, call: Callable[[], Any], refusal: UsageError | None) -> Any:
        if refusal and not self._may_fall_back:
            raise refusal
        preface = f"{refusal} ONNX Runtime says: "
        with as_usage_error(preface) if refusal else contextlib.nullcontext():
            results = call()
        self._framework_calls += 1
        if refusal:
            warn(f"ONNX Runtime took a call that the compiled model refused: {refusal}")
        return results

    @property
    def _onnx_runtime(self) -> Any:
        if self._opened is None:
            with postponed:
                theirs = [x for x in self._providers if x != CUDA or has_cuda()]
                self._opened = self._opened or self._open(theirs, None)
        return self._opened

    def _open(self, providers: Any, provider_options: Any) -> Any:
        """On the content that was compiled."""
        if self._archive is None:
            raise UsageError("that needs ONNX Runtime, and an artifact holds no model for it.")
        given, threads = self._options, self._keywords.get("threads")
        with self._archive.model() as model:
            options = given.duplicate(model) if given else default_options(threads)
            return plain_session(model, options, providers, provider_options, **self._keywords)


def _gpu_target() -> str | None:
    """This machine's first GPU, as `--target` names it."""
    from metasched.commands import Registry, resolve_target

    with postponed, contextlib.suppress(UsageError):
        target = resolve_target(Registry.discover(), "cuda")
        return f"{target}@{target.device}"
    return None
