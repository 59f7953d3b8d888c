"""The functions of own_functions.py through `torch.compile`, beside eager PyTorch and Inductor.

    python benchmarks/functions.py TABLE [CASE...] [--time SECONDS]

| table   | what it measures                                                                     |
|---------|--------------------------------------------------------------------------------------|
| forward | a call, with no options and with tuning. KeOps joins the sums over pairs, if it can. |
| train   | the call and its gradients, likewise. Each of the two graphs is tuned for that long. |
| memory  | the peak of a call and its gradients, and again with ten times the pairs             |
| wait    | the first call of selective_scan, from when Dynamo has traced it                     |
| models  | two layers of Mamba and of Qwen3-MoE on 128 tokens, with random weights              |
"""

import argparse
import contextlib
import inspect
import os
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import metasched
import timing
from own_functions import FORMULAS, INPUTS
from versus_inductor import apart, row

TARGETS = {"forward": [(2.0, 0.95), (3.0, 1.1)], "train": [(0, 0), (2.0, 1.0)]}
"""The least mean and the least ratio, with no options and with tuning."""
WAIT, GROWTH = 20, 4  # Seconds; and memory at ten times the pairs, where inputs grow 3.2 times.
MODELS = {
    "mamba": (2.0, transformers.MambaConfig(hidden_size=768)),
    "qwen3-moe": (
        1.2,
        transformers.Qwen3MoeConfig(
            hidden_size=512,
            num_attention_heads=8,
            num_key_value_heads=2,
            head_dim=64,
            moe_intermediate_size=256,
            num_experts=32,
            num_experts_per_tok=4,
        ),
    ),
}
TOLERANCE = 1e-3  # Of the largest result.


def _keops(name: str):
    from pykeops.torch import LazyTensor

    def gaussian_sum(x, y, heights):
        squares = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
        return ((-squares).exp() * LazyTensor(heights[None, :, None])).sum(1)[:, 0]

    def lennard_jones(points):
        gaps = LazyTensor(points[:, None]) - LazyTensor(points[None])
        near = 1 / ((gaps**2).sum(-1) + 0.5)
        return (24 * (2 * near**7 - near**4) * gaps).sum(1)

    return {x.__name__: x for x in (gaussian_sum, lennard_jones)}.get(name)


def _with_gradients(function, inputs):
    result = function(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    return result, *(torch.autograd.grad(result, wanted, result.detach()) if wanted else ())


def _inputs(name: str, is_trained: bool, *sizes: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    inputs = INPUTS[FORMULAS[name]](*sizes)
    return [x.requires_grad_(is_trained and x.is_floating_point()) for x in inputs]


def _require_compiled(fast) -> None:
    report = metasched.explain(fast)
    assert not report.framework_calls and not any(x.fallbacks for x in report.graphs), report


def speed(name: str, is_trained: bool, seconds: float) -> list[float]:
    """The ratios with no options and with tuning."""
    function, inputs = FORMULAS[name], _inputs(name, is_trained)
    ours = [
        torch.compile(function, backend="metasched", options=x) for x in ({}, {"time": seconds})
    ]
    peers = [function, torch.compile(function)]
    with contextlib.suppress(ImportError):
        peers += filter(None, [_keops(name)])
    runs = [partial(_with_gradients if is_trained else _called, x, inputs) for x in (*ours, *peers)]
    expected = runs[len(ours)]()
    for run in runs:
        for result, right in zip(run(), expected, strict=True):
            torch.testing.assert_close(
                result, right, rtol=0, atol=TOLERANCE * right.abs().max().item()
            )
    plain, tuned, eager, inductor, *keops = (1e3 * x for x in timing.race(runs, 3, own=len(ours)))
    for fast in ours:
        _require_compiled(fast)
    best = min(eager, inductor)
    row(name, eager, inductor, *(keops or [float("nan")]), plain, best / plain, tuned, best / tuned)
    return [best / plain, best / tuned]


def _called(function, inputs):
    return (function(*inputs),)


def _peak_megabytes(name: str, points: int) -> float:
    """What two calls and their gradients add to the process. The build is in the cache by then."""
    inputs, status = _inputs(name, True, points), Path("/proc/self/status")

    def megabytes(field: str) -> float:
        return int(re.search(rf"{field}:\s+(\d+)", status.read_text())[1]) / 1024

    small = torch.compile(lambda *x: FORMULAS[name](*x), backend="metasched")
    _with_gradients(small, _inputs(name, True, 64))  # It loads all the code.
    fast = torch.compile(FORMULAS[name], backend="metasched", dynamic=False)
    before = megabytes("VmRSS")
    _with_gradients(fast, inputs)
    Path("/proc/self/clear_refs").write_text("5")
    _with_gradients(fast, inputs)
    _require_compiled(fast)
    return megabytes("VmHWM") - before


def memory(name: str) -> bool:
    (points,) = (x.default for x in inspect.signature(INPUTS[FORMULAS[name]]).parameters.values())
    sizes = points // 2, int(points // 2 * 10**0.5)
    for size in sizes:  # The build's own check runs PyTorch, so it is done before.
        apart(_peak_megabytes, name, size)
    small, large = (apart(_peak_megabytes, name, size) for size in sizes)
    row(name, sizes[0], small, sizes[1], large)
    return large <= GROWTH * max(small, 10)


def wait() -> bool:
    traced = []

    def backend(graph, inputs):
        traced.append(time.perf_counter())
        return torch._dynamo.lookup_backend("metasched")(graph, inputs)

    start = time.perf_counter()
    fast = torch.compile(FORMULAS["selective_scan"], backend=backend)
    fast(*_inputs("selective_scan", False))
    row("selective_scan", traced[0] - start, waited := time.perf_counter() - traced[0])
    return waited < WAIT


@torch.no_grad()
def model(name: str) -> bool:
    target, config = MODELS[name]
    config.update({"num_hidden_layers": 2, "vocab_size": 1000, "use_cache": False})
    torch.manual_seed(0)
    module, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(1000, (1, 128))
    each = torch.compile(module, backend="metasched"), module, torch.compile(module)
    expected = module(ids)[0]
    torch.testing.assert_close(each[0](ids)[0], expected, rtol=0, atol=TOLERANCE * expected.std())
    own, *others = timing.race([partial(x, ids) for x in each], 5)
    _require_compiled(each[0])
    row(name, *(1e3 * x for x in (*others, own)), min(others) / own)
    return min(others) / own >= target


def _speeds(table: str, names: list[str], seconds: float) -> bool:
    print("| function | eager (ms) | Inductor | KeOps | no options | ratio | tuned | ratio |")
    columns = list(zip(*(speed(name, table == "train", seconds) for name in names), strict=True))
    row("mean", *(means := list(map(statistics.geometric_mean, columns))))
    figures = zip(means, columns, TARGETS[table], strict=True)
    return all(mean >= a and min(ratios) >= b for mean, ratios, (a, b) in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=[*TARGETS, "memory", "wait", "models"])
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--time", type=float, default=60, help="seconds of tuning for each graph")
    options = parser.parse_args()
    pairwise = [x.__name__ for x, make in INPUTS.items() if inspect.signature(make).parameters]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"METASCHED_CACHE": scratch, "METASCHED_DB": f"{scratch}/records.db"}
        if options.table in TARGETS:
            holds = [_speeds(options.table, options.cases or list(FORMULAS), options.time)]
        elif options.table == "memory":
            holds = list(map(memory, options.cases or pairwise))
        else:
            holds = (
                [wait()] if options.table == "wait" else list(map(model, options.cases or MODELS))
            )
    if not all(holds):
        sys.exit("short of a target")


if __name__ == "__main__":
    main()
