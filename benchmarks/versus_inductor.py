"""`torch.compile(backend="metasched")` beside eager PyTorch and Inductor, from empty caches.

    python benchmarks/versus_inductor.py TABLE [CASE...]

| table    | what it times                                                               |
|----------|-----------------------------------------------------------------------------|
| plain    | a call of a model, with no options                                          |
| frozen   | the same with `freeze` and a minute of tuning, beside frozen Inductor       |
| wait     | the first call, the first with a second length, and the first of a restart  |
| generate | transformers' `generate`, and the memory of its process                     |
| train    | a step of training                                                          |
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import torch
import transformers

import metasched
import timing
from model_zoo import MODELS

BACKENDS = ("metasched", "eager", "inductor")
ENCODERS = ("distilbert", "vit", "dinov2", "resnet-50")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATORS = {
    "smollm2-float32": (SMOL, "float32", "dynamic"),
    "smollm2-float32-static": (SMOL, "float32", "static"),
    "smollm2-bfloat16": (SMOL, "bfloat16", "dynamic"),
    "smollm2-bfloat16-static": (SMOL, "bfloat16", "static"),
    "distilgpt2": ("distilbert/distilgpt2", "float32", "dynamic"),
    "whisper-tiny": ("openai/whisper-tiny", "float32", "dynamic"),
}
NEW_TOKENS, STEPS, BATCH = 48, 50, 8


def compiled(function, backend: str, **options):
    if backend == "eager":
        return function
    return torch.compile(function, backend=backend, options=options or None)


def apart(function, *arguments):
    """In a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(name: str, *cells: float) -> None:
    print(f"| {name} | " + " | ".join(f"{cell:.3g}" for cell in cells) + " |", flush=True)


def _encoder(name: str):
    return MODELS[name].module(), list(map(torch.from_numpy, MODELS[name].arrays().values()))


@torch.no_grad()
def call(name: str, ours: dict, theirs: dict) -> float:
    module, inputs = _encoder(name)
    fast = compiled(module, "metasched", **ours)
    with torch._inductor.config.patch(theirs):
        each = fast, module, compiled(copy.deepcopy(module), "inductor")
        runs, expected = [partial(x, *inputs) for x in each], module(*inputs)
        for run in runs:
            torch.testing.assert_close(run(), expected, rtol=0, atol=1e-3 * expected.std())
        own, *others = timing.race(runs, 5)
    assert not (report := metasched.explain(fast)).framework_calls, report
    row(name, *(1e3 * x for x in (*others, own)), min(others) / own)
    return min(others) / own


def wait(name: str) -> float:
    (first, second), (their_first, their_second) = (
        apart(_waits, name, x, 2) for x in BACKENDS[::2]
    )
    (again,), (their_again,) = (apart(_waits, name, x, 1) for x in BACKENDS[::2])
    row(name, their_first, first, their_second, second, their_again, again)
    return min(their_first / first / 2, their_second / second / 2, their_again / again)


@torch.no_grad()
def _waits(name: str, backend: str, count: int) -> list[float]:
    """A second length of a text, or a second batch size of images."""
    (module, inputs), waits = _encoder(name), []
    other = [x[:, :96].clone() if MODELS[name].is_text else torch.cat([x, x]) for x in inputs]
    start = time.perf_counter()
    fast = compiled(module, backend)
    for given in (inputs, other)[:count]:
        fast(*given)
        waits.append(time.perf_counter() - start)
        start = time.perf_counter()
    assert backend != "metasched" or not metasched.explain(fast).framework_calls
    return waits


def generate(name: str) -> float:
    own, eager, inductor = (apart(_generated, name, backend) for backend in BACKENDS)
    assert GENERATORS[name][1] != "float32" or own["tokens"] == eager["tokens"]
    ratio = own["rate"] / max(eager["rate"], inductor["rate"])
    waits = inductor["wait"], own["wait"]
    row(
        name, eager["rate"], inductor["rate"], own["rate"], ratio, own["rss"] / eager["rss"], *waits
    )
    return ratio


def _generated(name: str, backend: str) -> dict:
    checkpoint, dtype, cache = GENERATORS[name]
    torch.manual_seed(0)
    if "whisper" in checkpoint:
        kind, prompt = transformers.AutoModelForSpeechSeq2Seq, torch.randn(1, 80, 3000)
    else:
        kind, prompt = transformers.AutoModelForCausalLM, torch.randint(1000, 20000, (1, 32))
    model = kind.from_pretrained(checkpoint, dtype=getattr(torch, dtype))
    model.forward = compiled(model.forward, backend)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    run = partial(model.generate, prompt, do_sample=False, cache_implementation=cache, **lengths)
    start = time.perf_counter()
    tokens = run().tolist()
    waited = time.perf_counter() - start
    (seconds,) = timing.race([run], 3)
    assert backend != "metasched" or not metasched.explain(model).framework_calls
    rss = psutil.Process().memory_info().rss
    return {"tokens": tokens, "rate": NEW_TOKENS / seconds, "wait": waited, "rss": rss}


def train(name: str) -> float:
    module, inputs = _encoder(name)
    torch.manual_seed(0)
    inputs = [
        torch.randn(BATCH, *x.shape[1:]) if x.is_floating_point() else x.repeat(BATCH, 1)
        for x in inputs
    ]
    modules = [compiled(copy.deepcopy(module).train(), backend) for backend in BACKENDS]
    steps = [_trainer(each, inputs) for each in modules]
    own, eager = (torch.manual_seed(1) and [step() for _ in range(STEPS)] for step in steps[:2])
    torch.testing.assert_close(own, eager, rtol=0.02, atol=0.002 * eager[0])
    assert not (report := metasched.explain(modules[0])).framework_calls, report
    own, *others = timing.race(steps, 3)
    row(name, *(1e3 * x for x in (*others, own)), min(others) / own)
    return min(others) / own


def _trainer(module, inputs):
    optimiser, labels = torch.optim.SGD(module.parameters(), 1e-3), torch.arange(BATCH)

    def step() -> float:
        optimiser.zero_grad()
        scores = module(*inputs)
        loss = torch.nn.functional.cross_entropy(
            scores[:, 0] if scores.ndim > 2 else scores, labels
        )
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


_MILLISECONDS = "eager (ms) | Inductor (ms) | metasched (ms) | ratio"
_WAITS = " | ".join(
    f"{what}: Inductor (s) | metasched (s)" for what in ("first call", "second size", "restart")
)
_RATES = (
    "eager (tokens/s) | Inductor | metasched | ratio | memory / eager's "
    "| wait: Inductor (s) | metasched (s)"
)
_FROZEN = partial(call, ours={"freeze": True, "time": 60}, theirs={"freezing": True})
TABLES = {  # What makes a row, its cases, its columns, and the ratio that they should reach.
    "plain": (partial(call, ours={}, theirs={}), ENCODERS, _MILLISECONDS, 1.2),
    "frozen": (_FROZEN, ENCODERS, _MILLISECONDS, 1.25),
    "wait": (wait, ENCODERS, _WAITS, 1.0),
    "generate": (generate, GENERATORS, _RATES, 1.3),
    "train": (train, ("minilm", "resnet-18"), _MILLISECONDS, 1.1),
}


@contextlib.contextmanager
def empty_caches():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            METASCHED_CACHE=f"{folder}/metasched",
            METASCHED_DB=f"{folder}/records.db",
            TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor",
            TMPDIR=folder,  # Inductor keeps its precompiled headers there.
        )
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    options, ratios = parser.parse_args(), []
    measure, cases, columns, target = TABLES[options.table]
    print(f"| model | {columns} |")
    for name in options.cases or cases:
        with empty_caches():
            ratios.append(apart(measure, name))
    print(f"Geometric mean: {(mean := statistics.geometric_mean(ratios)):.2f}")
    if mean < target or min(ratios) < 1:
        sys.exit("short of the target")


if __name__ == "__main__":
    main()
