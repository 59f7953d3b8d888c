"""The public names whose home is a plugin that metasched carries."""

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
    "Model": ("models", "model"),
    **dict.fromkeys(
        ("Call", "Guide", "Referee", "Rounded", "Variant", "tail_of"), ("models", "variants")
    ),
    "is_worth_repeating": ("models", "graph.growth"),
    "roll_loops": ("dropin", "rolling"),
    "relative_error": ("models", "check.agreement"),
    "sample": ("devtools", "sampling.sample"),
    "SampleResult": ("devtools", "sampling.sample"),
    "tasks": ("inspect", "tasks"),
    "TaskSummary": ("inspect", "tasks"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_from(*_HOMES[name]), name)
