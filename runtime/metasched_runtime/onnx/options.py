"""What ONNX Runtime's options ask for, and whether compiled code can honour it.

The lists here name what is honoured. Anything else, a later release's additions too, raises
`Unhonoured`. Much that goes into `SessionOptions` and `RunOptions` cannot be read back, so ONNX
Runtime is given a tiny model with those options, and what it does with that tells.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from metasched_runtime.onnx import forks
from metasched_runtime.onnx.errors import Unhonoured

CPU = "CPUExecutionProvider"
"""The provider that an artifact for a processor stands in for."""
CUDA = "CUDAExecutionProvider"
"""That of one for a GPU."""
_ON_THE_CPU = (CPU, "AzureExecutionProvider")  # That one only adds operators.

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SPINS, _STOPS_SPINNING = "session.intra_op.allow_spinning", "session.force_spinning_stop"

# Most of these say only how ONNX Runtime goes about its own work, and hold for what it does run.
_LOGGING = {"log_severity_level", "log_verbosity_level", "logid"}
_OF_A_RUN = frozenset(_LOGGING | {"only_execute_path_to_fetches", "terminate"})
_OF_A_SESSION = frozenset(_LOGGING).union(
    ("intra_op_num_threads", "inter_op_num_threads", "execution_mode", "execution_order"),
    ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "use_deterministic_compute"),
    ("graph_optimization_level", "optimized_model_filepath", "profile_file_prefix"),
)
_OF_THE_CPU = {"arena_extend_strategy", "use_arena"}
_OF_CUDA = {"arena_extend_strategy", "device_id", "do_copy_in_default_stream", "use_tf32"}.union(
    ("cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d"),
    ("prefer_nhwc", "sdpa_kernel", "enable_skip_layer_norm_strict_mode"),
)
_ENTRIES = {_DATA_FOLDER, _SPINS, _STOPS_SPINNING}.union(
    f"session.{name}"
    for names in (
        "inter_op.allow_spinning dynamic_block_base disable_prepacking use_env_allocators",
        "use_device_allocator_for_initializers disable_aot_function_inlining x64quantprecision",
        "disable_quant_qdq disable_double_qdq_remover enable_quant_qdq_cleanup qdqisint8allowed",
        "save_model_format optimized_model_external_initializers_file_name",
        "optimized_model_external_initializers_min_size_in_bytes",
    )
    for name in names.split()
) | {"optimization.disable_specified_optimizers", "optimization.enable_gelu_approximation"}

_INFO, _ONLY_FATAL = 1, 4
_UNTOUCHED = (0, 7)
"""The shape of each initializer of a probe."""
_TRIVIAL = bytes.fromhex(
    "08083a1e0a0b0a017712017922034e65671201672a070800100142017762030a017942040a001011"
)
"""An ONNX model that negates an empty constant."""


class SessionOptions:
    """A session's own copy of the caller's, which the caller may go on to change."""

    def __init__(self, given: Any) -> None:
        """Raises `Unhonoured`."""
        _require_only(_OF_A_SESSION, given, "SessionOptions")
        if getattr(given, "has_providers", bool)():
            raise Unhonoured("SessionOptions has execution providers of its own.")
        with _blamed_on("SessionOptions"):
            self._own = _copy(given)
            entries = dict(_entries(self._own))
        if others := sorted(entries.keys() - _ENTRIES):
            raise Unhonoured(f"compiled code does not honour the config entry '{others[0]}'.")
        self.threads: int | None = given.intra_op_num_threads or None
        self.saves_model = bool(given.optimized_model_filepath)
        self.data_folder: str | None = entries.get(_DATA_FOLDER)
        self.may_spin = entries.get(_SPINS) != "0" and entries.get(_STOPS_SPINNING) != "1"

    def duplicate(self, model: Path | bytes | None = None) -> Any:
        """For the caller, or for ONNX Runtime to open a `model` that has its weights beside it."""
        options = _copy(self._own)
        if isinstance(model, Path):
            _look_beside(model, options)
        return options

    def fixes_dimensions(self, probe: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs' shapes that they change. Raises `Unhonoured` if they change anything else."""
        with _blamed_on("SessionOptions"), _opened(probe, quiet(self._own)) as session:
            # Not through the Python layer, which would insist on the inputs.
            values = session._sess.run([x.name for x in session.get_outputs()], {}, None)
        for output, value in zip(session.get_outputs(), values, strict=True):
            if value.shape != _UNTOUCHED and output.name != probe["own"]:
                raise Unhonoured(f"SessionOptions replaces the initializer '{output.name}'.")
        if others := [name for name in session.get_providers() if name not in _ON_THE_CPU]:
            raise Unhonoured(f"SessionOptions selects {others[0]}.")
        return {x.name: x.shape for x in session.get_inputs() if x.shape != probe["shapes"][x.name]}


def probe_of(graph: Any) -> dict[str, Any]:
    """As JSON: a model with the graph's inputs, whose outputs are its initializers, emptied."""
    from onnx import StringStringEntryProto, TensorProto, helper

    constants = dict(_constants(graph))
    inputs = [x for x in graph.input if x.name not in constants]
    taken = {x.name for x in inputs}
    tensors = [helper.make_tensor(x, TensorProto.UINT8, _UNTOUCHED, []) for x in constants]
    own = "metasched-probe-5b1e07c3"
    tensors.append(helper.make_tensor(own, TensorProto.UINT8, [1], [0]))
    if is_external := any(constants.values()):  # Files that are given in memory will lack its file.
        tensors[-1].ClearField("int32_data")
        tensors[-1].data_location = TensorProto.EXTERNAL
        tensors[-1].external_data.append(StringStringEntryProto(key="location", value=own))
    outputs = [helper.make_empty_tensor_value_info(x.name) for x in tensors if x.name not in taken]
    graph = helper.make_graph([], "probe", inputs, outputs, tensors)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    probe = {"model": model.SerializeToString().hex(), "own": own, "has_file": is_external}
    with _blamed_on("the model"), _opened(probe, quiet(None)) as session:
        return probe | {"shapes": {x.name: x.shape for x in session.get_inputs()}}


def _constants(graph: Any) -> Iterator[tuple[str, bool]]:
    """The name of all that ONNX Runtime takes for an initializer, and whether it is external."""
    for tensor in (*graph.initializer, *(x.values for x in graph.sparse_initializer)):
        yield tensor.name, bool(tensor.external_data)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant":
                yield node.output[0], bool(attribute.t.external_data)
            yield from _constants(attribute.g)


def providers_of(
    providers: Any, provider_options: Any, has_gpu: Callable[[], object]
) -> tuple[list[str], list[str]]:
    """Those that a session has, and those that are passed over since they are not installed.

    Raises `Unhonoured`.
    """
    with _blamed_on("providers"):
        pairs = [each if isinstance(each, tuple) else (each, {}) for each in providers or ()]
        names, options = [x for x, _ in pairs], provider_options or [each for _, each in pairs]
    available, is_plain = [CPU], names in ([], [CPU]) and not any(options)
    if not is_plain and find_spec("onnxruntime"):
        with forks.postponed:
            import onnxruntime
            from onnxruntime.capi import onnxruntime_inference_collection as layer

        available = onnxruntime.get_available_providers()
        with _blamed_on("providers"):
            names, options = layer.check_and_normalize_provider_args(
                providers, provider_options, [*available, *names]
            )
    wanted = next((x for x in names if x == CUDA or x in available), CPU)
    if wanted == CUDA and has_gpu():
        _require_first_gpu(options[names.index(CUDA)])
        return [CUDA, CPU], [x for x in names[: names.index(CUDA)] if x not in available]
    for name, each in zip(names, options, strict=False):
        if name not in _ON_THE_CPU and (name in available or CPU not in names):
            lack = (
                "there is no GPU, or no code for one"
                if name == CUDA
                else "a session compiles for the CPU or CUDA"
            )
            raise Unhonoured(f"{name} was asked for, and {lack}.")
        if name in _ON_THE_CPU:
            _require_known(name, each, _OF_THE_CPU)
    present = [name for name in names if name in available]
    return list(dict.fromkeys([*present, CPU])), [name for name in names if name not in available]


def has_cuda() -> bool:
    """Whether the installed ONNX Runtime has that provider."""
    import onnxruntime

    return CUDA in onnxruntime.get_available_providers()


def _require_first_gpu(options: Mapping[str, str]) -> None:
    _require_known(CUDA, options, _OF_CUDA)
    if options.get("device_id", "0") != "0":
        raise Unhonoured("a session compiles for the first GPU. CUDA_VISIBLE_DEVICES chooses it.")


def _require_known(provider: str, options: Mapping[str, str], honoured: Collection[str]) -> None:
    if others := sorted(options.keys() - honoured):
        raise Unhonoured(f"compiled code does not honour {provider}'s option '{others[0]}'.")


def require_plain_run(run_options: Any) -> None:
    """Raises `Unhonoured`, or ONNX Runtime's own error if `terminate` is set."""
    _require_only(_OF_A_RUN, run_options, "RunOptions")
    try:
        _trivial_session().run(["y"], {}, run_options)
    except Exception:  # An adapter feeds inputs that this model has not.
        if getattr(run_options, "terminate", False):
            raise
        raise Unhonoured("RunOptions has an active adapter, or an entry for a device.") from None


def plain_session(model: Path | bytes, *args: Any, **keywords: Any) -> Any:
    """ONNX Runtime's own, whatever has become of `onnxruntime.InferenceSession`."""
    with forks.postponed:
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession(model, *args, **keywords)


def default_options(threads: int | None = None) -> Any:
    """ONNX Runtime's `SessionOptions`, with nothing set but the threads."""
    with forks.postponed:
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    return options


def _require_only(honoured: frozenset[str], options: Any, kind: str) -> None:
    given: type = type(options)
    others = _other_defaults(given, kind, honoured)
    for name in (*others, *getattr(options, "__dict__", ())):
        if not name.startswith("_") and getattr(options, name) != others.get(name):
            raise Unhonoured(f"compiled code does not honour {kind}.{name}.")


@functools.cache
def _other_defaults(given: type, kind: str, honoured: Collection[str]) -> dict[str, Any]:
    import onnxruntime

    default = getattr(onnxruntime, kind)()
    names = (name for name in dir(given) if not name.startswith("_") and name not in honoured)
    return {x: getattr(default, x, None) for x in names if not callable(getattr(given, x))}


@contextlib.contextmanager
def _blamed_on(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise Unhonoured(f"{what} needs more than compiled code offers. {error}") from None


def _unstarted(options: Any) -> Any:
    from onnxruntime.capi import _pybind_state as native

    return native.InferenceSession(options, _TRIVIAL, False, False)


def _copy(options: Any) -> Any:
    return _unstarted(options).session_options


def quiet(options: Any) -> Any:
    """A copy, or for None the defaults, that starts no thread and writes nothing."""
    copy = default_options() if options is None else _copy(options)
    copy.intra_op_num_threads = copy.inter_op_num_threads = 1
    copy.log_severity_level, copy.optimized_model_filepath = _ONLY_FATAL, ""
    return copy


@contextlib.contextmanager
def _opened(probe: Mapping[str, Any], options: Any) -> Iterator[Any]:
    model = bytes.fromhex(probe["model"])
    if not probe["has_file"]:
        yield plain_session(model, options)
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, probe["own"]).write_bytes(b"\0")
        (path := Path(folder, "probe.onnx")).write_bytes(model)
        _look_beside(path, options)
        yield plain_session(path, options)


def _look_beside(model: Path, options: Any) -> None:
    with _lines_of_stderr(_DATA_FOLDER):  # It complains where this replaces the caller's entry.
        options.add_session_config_entry(_DATA_FOLDER, str(model.parent))


@functools.cache
def _trivial_session() -> Any:
    options = quiet(None)
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_DISABLE_ALL
    return plain_session(_TRIVIAL, options, [CPU])


def _entries(options: Any) -> Iterator[tuple[str, str]]:
    """The config entries. Only the log of a new session lists them."""
    telling = quiet(options)
    telling.log_severity_level, telling.logid = _INFO, uuid.uuid4().hex
    with _lines_of_stderr(telling.logid) as lines:
        _unstarted(telling)
    listed = re.search(r"config_options: \{(.*)", "".join(lines))
    if listed is None:
        raise LookupError("ONNX Runtime's log does not list its config entries.")
    for key in re.findall(r"  (\S+): ", listed[1]):
        with contextlib.suppress(RuntimeError):  # It was part of a value.
            yield key, options.get_session_config_entry(key)


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":  # A container may have no folder to write to.
        return os.fdopen(os.memfd_create("stderr"), "rb")
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def _lines_of_stderr(tag: str) -> Iterator[list[str]]:
    """Takes out those that have `tag`. What other threads write meanwhile is passed on."""
    lines: list[str] = []
    with forks.postponed, _nameless_file() as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            for line in log:
                if tag.encode() in line:
                    lines.append(line.decode(errors="replace"))
                else:
                    os.write(2, line)
