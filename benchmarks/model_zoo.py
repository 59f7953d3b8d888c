"""Public models, fetched from Hugging Face by name and exported to ONNX where they have no file."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

TOKENS = 128
_TEXT = ("input_ids", "attention_mask", "token_type_ids")
_TEXT_AXES = {0: "batch_size", 1: "sequence_length"}
_IMAGE_AXES = {0: "batch_size", 2: "height", 3: "width"}


@dataclass(frozen=True)
class Entry:
    checkpoint: str | Callable[[], torch.nn.Module]
    """Or what makes the model from its configuration, with random weights."""
    inputs: tuple[str, ...]
    target: float | None = None
    """The ratio to ONNX Runtime that it should reach."""
    published: str | None = None
    """A repository that has it as ONNX."""

    @property
    def is_text(self) -> bool:
        return self.inputs[0] == "input_ids"

    def arrays(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        if not self.is_text:
            return {self.inputs[0]: rng.standard_normal((1, 3, 224, 224), np.float32)}
        ids = rng.integers(1000, 20000, (1, TOKENS))
        return dict(zip(self.inputs, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=False))

    def module(self) -> torch.nn.Module:
        if callable(self.checkpoint):
            return _FirstOutput(self.checkpoint(), self.inputs).eval()
        has_head = not self.is_text and "dinov2" not in self.checkpoint
        kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
        model = kind.from_pretrained(self.checkpoint)
        model.config.use_cache = False
        return _FirstOutput(model, self.inputs).eval()

    def onnx(self, path: Path, *, is_open: bool = False) -> Path:
        """Write the model to `path`, unless it is there. A published file is always open."""
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.published:
            return Path(shutil.copy(hf_hub_download(self.published, "onnx/model.onnx"), path))
        values = tuple(map(torch.from_numpy, self.arrays().values()))
        axes = _TEXT_AXES if self.is_text else _IMAGE_AXES
        options = {"dynamic_axes": dict.fromkeys(self.inputs, axes)} if is_open else {}
        torch.onnx.export(
            self.module(),
            values,
            path,
            input_names=list(self.inputs),
            opset_version=17,
            dynamo=False,
            **options,
        )
        return path


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, values, strict=True)))[0]


def _random_mobilenet() -> torch.nn.Module:
    """With statistics from one batch, or its activations would fade to subnormal numbers."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000)
    model = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model


def _random_resnet18() -> torch.nn.Module:
    torch.manual_seed(0)
    shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(num_labels=1000, **shape)
    return transformers.ResNetForImageClassification(config)


MODELS = {
    "minilm": Entry(
        "sentence-transformers/all-MiniLM-L6-v2", _TEXT, 1.15, "Xenova/all-MiniLM-L6-v2"
    ),
    "bert-base": Entry("google-bert/bert-base-uncased", _TEXT, 1.15),
    "resnet-50": Entry("microsoft/resnet-50", ("pixel_values",), 1.05),
    "mobilenet-v2": Entry(_random_mobilenet, ("pixel_values",), 1.05),
    "distilbert": Entry("distilbert/distilbert-base-uncased", _TEXT[:2]),
    "roberta": Entry("FacebookAI/roberta-base", _TEXT[:2]),
    "distilgpt2": Entry("distilbert/distilgpt2", _TEXT[:2]),
    "vit": Entry("google/vit-base-patch16-224", ("pixel_values",)),
    "dinov2": Entry("facebook/dinov2-small", ("pixel_values",)),
    "resnet-18": Entry(_random_resnet18, ("pixel_values",)),
}
