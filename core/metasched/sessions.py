"""For those who extend the runtime's `InferenceSession`, as metasched's own does."""

from metasched_runtime.onnx.content import Changed, Content
from metasched_runtime.onnx.errors import Unhonoured, as_usage_error
from metasched_runtime.onnx.forks import postponed
from metasched_runtime.onnx.interface import INTERFACE, Description, declarations
from metasched_runtime.onnx.options import (
    CPU,
    CUDA,
    SessionOptions,
    default_options,
    has_cuda,
    plain_session,
    probe_of,
    quiet,
)
from metasched_runtime.onnx.patching import Patch, patch_with
from metasched_runtime.onnx.session import InferenceSession, warn

ArtifactSession = InferenceSession
"""`metasched_runtime.InferenceSession`, which opens only artifacts."""

__all__ = [
    "CPU",
    "CUDA",
    "INTERFACE",
    "ArtifactSession",
    "Changed",
    "Content",
    "Description",
    "Patch",
    "SessionOptions",
    "Unhonoured",
    "as_usage_error",
    "declarations",
    "default_options",
    "has_cuda",
    "patch_with",
    "plain_session",
    "postponed",
    "probe_of",
    "quiet",
    "warn",
]
