"""An ONNX file, with ONNX Runtime as the judge of what it gives."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from metasched import Array, UsageError
from metasched.backends import Argument
from metasched.sessions import Content, declarations

from ..check import verdicts
from ..graph.nodes import Node
from . import audit
from .external import without_links
from .importer import import_graph, reads
from .judge import as_judge, has_packed_weights, in_full_accuracy, multiplies_bytes
from .source import OnnxSource

_ONLY_FATAL = 4
_WEIGHTS_NEED_NOT_BE_INPUTS = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class OnnxFile(OnnxSource):
    framework = "ONNX Runtime"
    is_in_memory = False
    widens_halves = True
    interface: bytes
    """For a session on its artifact."""

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "OnnxFile":
        if not model.graph.output or not model.opset_import:
            raise UsageError("the ONNX model has no outputs, or imports no operators.")
        copied = onnx.ModelProto()
        copied.CopyFrom(model)
        source = cls(Path(re.sub(r"\W", "_", model.graph.name) or "model"), copied, Path())
        source.is_in_memory, source.interface = True, declarations(model, None)
        return source

    def excerpt(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[str],
    ) -> "OnnxFile":
        """Some of its nodes as a model of their own, which shares the weights."""
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        model = helper.make_model(
            helper.make_graph(nodes, self.path.name, inputs, results),
            ir_version=max(self.proto.ir_version, _WEIGHTS_NEED_NOT_BE_INPUTS),
            opset_imports=self.proto.opset_import,
            functions=self.proto.functions,
        )
        part, used = copy.copy(self), {name for node in nodes for name in reads(node)}
        for cached in ("_session", "constants"):
            vars(part).pop(cached, None)
        part.proto, part.outputs, part.is_in_memory = model, outputs, True
        part.weights = {name: x for name, x in self.weights.items() if name in used}
        return part

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        try:
            proto = onnx.load(path, "protobuf", load_external_data=False)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        except DecodeError:
            proto = onnx.ModelProto()
        if not proto.graph.output or not proto.opset_import:
            raise UsageError(
                f"{path} is truncated, or is not an ONNX model. Download or export it again."
            )
        interface = declarations(proto, Content(path, None))
        source = cls(path, proto, path.parent)
        source.interface = interface
        return source

    def graph(self, inputs: Sequence[Argument]) -> tuple[dict[str, Node], dict[str, Node]]:
        return import_graph(self, inputs)

    def run(self, inputs: Mapping[str, Array]) -> Sequence[Array]:
        return self._run(inputs, [output.name for output in self.proto.graph.output])

    def inspect(self, inputs: Mapping[str, Array], names: Sequence[str]) -> Mapping[str, Array]:
        return dict(zip(names, self._run(inputs, names), strict=True)) if names else {}

    def audit(self, inputs: Mapping[str, Array], tolerance: float) -> verdicts.Audit | None:
        try:
            return audit.audit(self, inputs, tolerance)
        except UsageError:
            return None

    def _run(self, inputs: Mapping[str, Array], names: Sequence[str]) -> Sequence[Array]:
        try:
            return self._session.run(names, dict(inputs))
        except Exception as error:  # Its errors have no base class of their own.
            raise UsageError(
                f"ONNX Runtime cannot run {self.path}, so there is nothing to check against. If "
                f"the inputs are at fault, give valid ones with --sample-inputs. It says: {error}"
            ) from None

    @cached_property
    def _session(self) -> InferenceSession:
        return self.session(onnxruntime.SessionOptions())

    def session(self, options: onnxruntime.SessionOptions) -> InferenceSession:
        # As the file says it: fused operators round differently, and packing doubles the memory.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not has_packed_weights(self.proto):  # It would unpack those in every call.
            options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = _ONLY_FATAL
        is_quantised = bool(self.rounded) or multiplies_bytes(self.proto)
        model: Path | bytes = self.path
        if self.is_in_memory or is_quantised or has_packed_weights(self.proto):
            if self.is_in_memory:
                judge = self.with_weights()
            else:
                judge = onnx.load(self.path, "protobuf", load_external_data=False)
                options.add_session_config_entry(_DATA_FOLDER, str(without_links(judge, self.path)))
            in_full_accuracy(judge)
            model = (as_judge(judge, self.rounded) if is_quantised else judge).SerializeToString()
        return InferenceSession(model, options, ["CPUExecutionProvider"])
