"""A part that is an ONNX model."""

import onnxruntime

# Not `onnxruntime.InferenceSession`, which a user may have replaced with ours.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from metasched_runtime.frameworks import Run

_ONLY_FATAL = 4


def open_part(content: bytes, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Our threads come next.
    session = InferenceSession(content, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
