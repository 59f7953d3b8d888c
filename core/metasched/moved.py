"""The names that `metasched` offers on behalf of the plugins that it carries."""

from typing import Any

from metasched.plugins.installed import import_from

_HOMES = {
    "ablate": ("report", "ablation"),
    "AblationStep": ("report", "ablation"),
    "InferenceSession": ("dropin", "session"),
    "OnnxBackend": ("dropin", "onnx_backend"),
    "patch_onnxruntime": ("dropin", "patching"),
    "torch_backend": ("dropin", "dynamo"),
    "explain": ("dropin", "report"),
    "Report": ("dropin", "report"),
    "GraphReport": ("dropin", "report"),
    "sample": ("devtools", "sampling.sample"),
    "SampleResult": ("devtools", "sampling.sample"),
    "tasks": ("inspect", "tasks"),
    "TaskSummary": ("inspect", "tasks"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_from(*_HOMES[name]), name)
