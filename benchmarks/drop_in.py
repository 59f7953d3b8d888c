"""`InferenceSession` against ONNX Runtime's.

    python benchmarks/drop_in.py [CASE...] [--time 120] [--work DIR]

Each case starts from an empty store and cache. A time of 0 only builds. The packaged models get
no keywords at all.
"""

import argparse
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

import metasched
import timing
from metasched_runtime import host
from whole_programs import PACKAGED, PROGRAMS

MEAN, LEAST = 1.1, 1.0


def session_ratio(name: str, seconds: float, work: Path) -> float:
    path, inputs = work / f"{name}.onnx", work / f"{name}.npz"
    if not inputs.exists():
        np.savez(inputs, **(PROGRAMS | PACKAGED)[name](path))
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
    given = {"time": seconds or None, "dims": dims, "sample_inputs": feed}
    ours = metasched.InferenceSession(path, options, **({} if name in PACKAGED else given))
    took = time.perf_counter() - start
    # Kokoro's waveform is chaotic: ONNX Runtime's own optimiser moves it by its whole range.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = ours, theirs, onnxruntime.InferenceSession(path, options)
    for mine, expected, plain in zip(*(x.run(None, feed) for x in sessions), strict=True):
        spread = np.ptp(expected) if expected.size > 1 else 1e-2 * abs(expected.item())
        allowed = max(1e-3 * spread, 2 * np.abs(plain - expected).max())
        np.testing.assert_allclose(mine, expected, rtol=0, atol=allowed)
    own, other = timing.race([partial(x.run, None, feed) for x in (ours, theirs)], 5)
    assert not (report := metasched.explain(ours)).framework_calls, report
    outside = f"{len(ours.fallbacks)} ({sum(node.share for node in ours.fallbacks):.0%})"
    times = f"{1e3 * other:.2f} | {1e3 * own:.2f}"
    print(f"| {name} | {took:.0f} s | {outside} | {times} | {other / own:.2f} |")
    return other / own


def overhead_ratio() -> float:
    text = '<ir_version: 10, opset_import: ["": 17]> f (float[n] x) => (float[n] y) { y = Relu(x) }'
    model, feed = onnx.parser.parse_model(text).SerializeToString(), {"x": np.ones(4, "f")}
    sessions = (library.InferenceSession(model) for library in (metasched, onnxruntime))
    own, other = timing.race([partial(session.run, None, feed) for session in sessions])
    print(f"One node: {1e6 * own:.1f} us a call, and {1e6 * other:.1f} us in ONNX Runtime.")
    return other / own


def main() -> None:
    names = ["overhead", *PROGRAMS, *PACKAGED]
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
            if name != "overhead":
                ratios[name] = session_ratio(name, options.time, options.work or Path(folder))
            else:
                ratios[name] = overhead_ratio()
    short = [x for x, ratio in ratios.items() if ratio < LEAST]
    if sessions := [ratios[name] for name in PROGRAMS if name in ratios]:
        print(
            f"Geometric mean of the sessions: {(mean := statistics.geometric_mean(sessions)):.2f}"
        )
        short += ["the mean"] * (mean < MEAN)
    if short:
        sys.exit(f"short of a target: {', '.join(short)}")


if __name__ == "__main__":
    main()
