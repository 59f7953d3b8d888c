"""Operators of several stages, against PyTorch, torch.compile, Halide, ONNX Runtime and OpenVINO.

    python benchmarks/fusion.py [CASE...] [--time 60] [--keep DIR]

Each is built with no tuning, and tuned from an empty store. Its formula in PyTorch also goes
through metasched's back end for `torch.compile`, with no options. A case named `attention-512` or
`causal-512` has 12 heads of that length.
"""

import argparse
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import metasched
import own_operators
import timing
from fusion_peers import attention_peers, halide_peers, torch_peers
from metasched import testing
from own_functions import FORMULAS

MEAN, LEAST, HALIDE, ATTENTION = 2.2, 1.1, 1.0, 1.2
TWIN = 1.1  # A function's time over that of its TE, both untuned.
TOLERANCE = 1e-4  # Of the largest result.
TWINS = [name for name in FORMULAS if hasattr(own_operators, name)]
ATTENTIONS = [f"{kind}-{n}" for kind in ("attention", "causal") for n in (128, 512, 2048)]


def measure(name: str, seconds: float, folder: Path) -> dict[str, float]:
    """Latencies by contender. Of several with one name, the least."""
    kind, _, length = name.partition("-")
    constants = own_operators.CONSTANTS.get(name, ())
    if length:
        tensors = own_operators.attention(int(length), heads=12, is_causal=kind == "causal")
    else:
        tensors = getattr(own_operators, name)()
    workload, rng = testing.workload(tensors, constants), np.random.default_rng(0)
    *inputs, output = workload.arguments
    arrays = {a.name: metasched.aligned(rng.standard_normal(a.shape, np.float32)) for a in inputs}
    if not (folder / "tune").exists():
        metasched.build(workload, output=folder / "build", db=folder / "records.db")
        job = partial(metasched.tune, time=seconds) if seconds else metasched.build
        job(workload, output=folder / "tune", db=folder / "records.db")
    contenders = []
    for job_name in ("tune", "build"):
        kernel = metasched.load(folder / job_name, {x: arrays[x] for x in constants})
        given = (arrays[argument.name] for argument in kernel.inputs)
        contenders.append((job_name, partial(kernel, *given, out=metasched.empty(output.shape))))
    values = list(arrays.values())
    if not length:
        function = torch.compile(FORMULAS[name], backend="metasched", options={"fallback": False})
        contenders.append(("function", partial(function, *map(torch.from_numpy, values))))
    own = len(contenders)
    if length:
        contenders += attention_peers(values, is_causal=kind == "causal")
    else:
        contenders += torch_peers(name, values) + halide_peers(name, values, output.shape)
    expected = np.asarray(contenders[own][1]()).copy()
    for contender, run in contenders:
        error = np.abs(np.asarray(run()).reshape(expected.shape) - expected).max()
        if not error <= TOLERANCE * np.abs(expected).max():
            sys.exit(f"{name}: {contender} is wrong by {error:.1e}")
    latencies = timing.race([run for _, run in contenders], 5, own=own)
    found: dict[str, float] = {}
    for (contender, _), latency in zip(contenders, latencies, strict=True):
        found[contender] = min(latency, found.get(contender, latency))
    return found


def main() -> None:
    names = [*TWINS, *ATTENTIONS]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(names))
    parser.add_argument("--time", type=float, default=60, help="seconds of tuning; 0 only builds")
    parser.add_argument("--keep", type=Path, help="artifacts already here are only raced again")
    options, ratios, short = parser.parse_args(), {}, []
    print("| operator | build (ms) | tune | from PyTorch | peers | ratio |")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["METASCHED_CACHE"] = scratch
        for name in options.cases or names:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            peers = measure(name, options.time, folder)
            built, tuned = peers.pop("build"), peers.pop("tune")
            function = peers.pop("function", np.nan)
            short += [f"{name} from PyTorch"] * (function > TWIN * built)
            listed = ", ".join(f"{peer} {1e3 * latency:.3g}" for peer, latency in peers.items())
            if peers.pop("Halide", np.inf) < HALIDE * tuned:
                short.append(f"{name} against Halide")
            ratios[name] = min(peers.values()) / tuned
            short += [name] * (ratios[name] < (LEAST if name in TWINS else ATTENTION))
            times = f"{1e3 * built:.3g} | {1e3 * tuned:.3g} | {1e3 * function:.3g} | {listed}"
            print(f"| {name} | {times} | {ratios[name]:.2f} |", flush=True)
    if own := [ratios[name] for name in TWINS if name in ratios]:
        print(f"Geometric mean of {len(own)}: {(mean := statistics.geometric_mean(own)):.2f}")
        short += ["the mean"] * (mean < MEAN)
    if short:
        sys.exit(f"short of a target: {', '.join(short)}")


if __name__ == "__main__":
    main()
