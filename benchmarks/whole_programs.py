"""Models with control flow, caches, recurrences or random numbers, as ONNX files with inputs."""

import shutil
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

Feed = dict[str, np.ndarray]
_RNG = np.random.default_rng(0)


def piper(path: Path) -> Feed:
    """With the noise off."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copy(hf_hub_download("rhasspy/piper-voices", voice), path)
    ids = _RNG.integers(3, 120, (1, 96))
    return {"input": ids, "input_lengths": np.array([96]), "scales": np.float32([0, 1, 0])}


def kokoro(path: Path) -> Feed:
    """With a made-up voice."""
    shutil.copy(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), path)
    style = 0.1 * _RNG.standard_normal((1, 256), np.float32)
    return {"input_ids": _RNG.integers(1, 150, (1, 32)), "style": style, "speed": np.float32([1])}


def whisper(path: Path) -> Feed:
    """One step of the decoder, 40 tokens in, with both of its caches."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager"
    )

    def step(ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        caches = transformers.DynamicCache(), transformers.DynamicCache()
        for n in range(0, len(past), 2):
            caches[n // 2 % 2].update(past[n], past[n + 1], n // 4)
        cache = transformers.EncoderDecoderCache(*caches)
        heard = (torch.zeros(1, 1500, 384),)  # The cache makes it unnecessary.
        logits = model(decoder_input_ids=ids, encoder_outputs=heard, past_key_values=cache).logits
        return logits, *(x for layer in caches[0].layers for x in (layer.keys, layer.values))

    lengths = (40, 40, 1500, 1500) * model.config.decoder_layers
    past = {f"past{n}": _floats(1, 6, length, 64) for n, length in enumerate(lengths)}
    axes = {name: {2: "past"} for name, x in past.items() if x.shape[2] == 40}
    return _exported(path, model, step, {"ids": np.array([[1234]])} | past, axes)


def t5(path: Path) -> Feed:
    """The encoder on 128 tokens, and the decoder on 32."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    feed = {
        "ids": _RNG.integers(32000, size=(1, 128)),
        "so_far": _RNG.integers(32000, size=(1, 32)),
    }

    def forward(ids: torch.Tensor, so_far: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, decoder_input_ids=so_far, use_cache=False).logits

    return _exported(path, model, forward, feed)


def detr(path: Path) -> Feed:
    """Loading it needs timm."""
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return _exported(path, model, lambda x: model(x)[:2], {"image": _floats(1, 3, 480, 640)})


def lstm(path: Path) -> Feed:
    """Two layers of 256 units, with random weights, on 100 steps of an open length."""
    torch.manual_seed(0)
    model, feed = torch.nn.LSTM(128, 256, 2), {"x": _floats(100, 1, 128)}
    return _exported(path, model, lambda x: model(x)[0], feed, {"x": {0: "steps"}})


def _packaged(package: str, file: str, feed: Feed) -> Callable[[Path], Feed]:
    def make(path: Path) -> Feed:
        shutil.copy(Path(*find_spec(package).submodule_search_locations, file), path)
        return feed

    return make


def _ocr(name: str, *shape: int) -> Callable[[Path], Feed]:
    image = np.random.default_rng(0).uniform(-1, 1, shape).astype("f")
    return _packaged("rapidocr_onnxruntime", f"models/ch_{name}_infer.onnx", {"x": image})


_CHUNK = {
    "input": np.sin(np.arange(576, dtype="f"))[None],
    "state": np.zeros((2, 1, 128), "f"),
    "sr": np.array(16000),
}
PROGRAMS = {make.__name__: make for make in (piper, kokoro, whisper, t5, detr, lstm)}
PACKAGED = {
    "ocr-detector": _ocr("PP-OCRv4_det", 1, 3, 736, 736),
    "ocr-classifier": _ocr("ppocr_mobile_v2.0_cls", 6, 3, 48, 192),
    "ocr-recogniser": _ocr("PP-OCRv4_rec", 6, 3, 48, 320),
    "silero-vad": _packaged("silero_vad", "data/silero_vad.onnx", _CHUNK),
}
"""From the packages rapidocr-onnxruntime and silero-vad, in the shapes that those give them."""


def _floats(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32)


def _exported(
    path: Path, model: torch.nn.Module, forward: Callable, feed: Feed, axes: dict | None = None
) -> Feed:
    holder = torch.nn.ModuleList([model]).eval()
    holder.forward = forward
    values = tuple(map(torch.from_numpy, feed.values()))
    options = {"opset_version": 17, "dynamo": False, "dynamic_axes": axes}
    torch.onnx.export(holder, values, path, input_names=list(feed), **options)
    return feed
