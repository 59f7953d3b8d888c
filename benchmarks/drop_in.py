"""`InferenceSession` against ONNX Runtime's, and `torch.compile` against eager and Inductor.

    python benchmarks/drop_in.py [CASE...] [--time 120] [--work DIR]

Each case starts from an empty store and cache. `torch.compile` gets half the time. 0 only builds.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

import metasched
import timing
from metasched_runtime import host
from model_zoo import MODELS
from whole_programs import PROGRAMS

MEAN, LEAST, COMPILED = 1.1, 1.0, 1.2
MODULES = ("distilbert", "vit", "resnet-50")


def session_ratio(name: str, seconds: float, work: Path) -> float:
    path, inputs = work / f"{name}.onnx", work / f"{name}.npz"
    if not inputs.exists():
        np.savez(inputs, **PROGRAMS[name](path))
    feed, options = dict(np.load(inputs)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.cores()
    theirs = onnxruntime.InferenceSession(path, options)
    sizes = {
        dim: size
        for declared in theirs.get_inputs()
        for dim, size in zip(declared.shape, feed[declared.name].shape, strict=True)
        if isinstance(dim, str)
    }
    dims = {dim: (max(1, size // 2), 2 * size - 1) for dim, size in sizes.items()}
    start = time.perf_counter()
    ours = metasched.InferenceSession(
        path, options, time=seconds or None, dims=dims, sample_inputs=feed
    )
    took = time.perf_counter() - start
    # Kokoro's waveform is chaotic: ONNX Runtime's own optimiser moves it by its whole range.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = ours, theirs, onnxruntime.InferenceSession(path, options)
    for mine, expected, plain in zip(*(x.run(None, feed) for x in sessions), strict=True):
        allowed = max(1e-3 * np.ptp(expected), 2 * np.abs(plain - expected).max())
        np.testing.assert_allclose(mine, expected, rtol=0, atol=allowed)
    own, other = timing.race([partial(x.run, None, feed) for x in (ours, theirs)], 5)
    outside = f"{len(ours.fallbacks)} ({sum(node.share for node in ours.fallbacks):.0%})"
    times = f"{1e3 * other:.2f} | {1e3 * own:.2f}"
    print(f"| {name} | {took:.0f} s | {outside} | {times} | {other / own:.2f} |")
    return other / own


@torch.no_grad()
def compile_ratio(name: str, seconds: float) -> float:
    entry = MODELS[name]
    module, inputs = (
        entry.module(),
        list(map(torch.from_numpy, entry.arrays().values())),
    )
    torch.compiler.reset()
    ours = torch.compile(
        module, backend="metasched", options={"time": seconds or None, "freeze": True}
    )
    with torch._inductor.config.patch(freezing=True):
        inductor = torch.compile(copy.deepcopy(module))
        runs = [partial(each, *inputs) for each in (ours, module, inductor)]
        expected = module(*inputs).numpy()
        for run in runs:
            np.testing.assert_allclose(run(), expected, rtol=0, atol=1e-4 * np.ptp(expected))
        own, *others = timing.race(runs, 5)
    assert not (report := metasched.explain(ours)).framework_calls, report
    cells = " | ".join(f"{1e3 * each:.1f}" for each in (*others, own))
    print(f"| {name} (eager, Inductor, metasched) | {cells} | {min(others) / own:.2f} |")
    return min(others) / own


def overhead_ratio() -> float:
    text = '<ir_version: 10, opset_import: ["": 17]> f (float[n] x) => (float[n] y) { y = Relu(x) }'
    model, feed = onnx.parser.parse_model(text).SerializeToString(), {"x": np.ones(4, "f")}
    sessions = (library.InferenceSession(model) for library in (metasched, onnxruntime))
    own, other = timing.race([partial(session.run, None, feed) for session in sessions])
    print(f"One node: {1e6 * own:.1f} us a call, and {1e6 * other:.1f} us in ONNX Runtime.")
    return other / own


def main() -> None:
    names = ["overhead", *PROGRAMS, *MODULES]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(names))
    parser.add_argument("--time", type=float, default=120, help="seconds of tuning for each")
    parser.add_argument("--work", type=Path, help="keep the models here")
    options, ratios = parser.parse_args(), {}
    if unknown := set(options.cases).difference(names):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    print("| model | first start | fallbacks | ONNX Runtime (ms) | metasched (ms) | ratio |")
    for name in options.cases or names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(METASCHED_CACHE=folder, METASCHED_DB=f"{folder}/records.db")
            if name in PROGRAMS:
                ratios[name] = session_ratio(name, options.time, options.work or Path(folder))
            else:
                ratios[name] = (
                    compile_ratio(name, options.time / 2) if name in MODULES else overhead_ratio()
                )
    short = [x for x, ratio in ratios.items() if ratio < (COMPILED if x in MODULES else LEAST)]
    if sessions := [ratios[name] for name in PROGRAMS if name in ratios]:
        print(
            f"Geometric mean of the sessions: {(mean := statistics.geometric_mean(sessions)):.2f}"
        )
        short += ["the mean"] * (mean < MEAN)
    if short:
        sys.exit(f"short of a target: {', '.join(short)}")


if __name__ == "__main__":
    main()
