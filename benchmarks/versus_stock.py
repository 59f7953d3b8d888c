"""Give metasched a fortieth of the time that TVM's MetaSchedule takes, and race their winners.

pip install '.[bench]' && python benchmarks/versus_stock.py --plot versus-stock.svg
"""

import argparse
import contextlib
import json
import multiprocessing
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

import metasched
import timing
import unseen_operators
from metasched.backends import Executable, Signature, stage

CASES = {
    "GMM": ("paper:GMM", ()),
    "C2D": ("paper:C2D", ("w",)),
    "DEP": ("paper:DEP", ("w",)),
    "TBG": ("paper:TBG", ()),
    "SFM": ("paper:SFM", ()),
    "matmul-1024": ("matmul:m=1024,n=1024,k=1024", ()),
}
UNSEEN = {
    name: (f"{unseen_operators.__file__}:{name}", unseen_operators.CONSTANTS.get(name, ()))
    for name in unseen_operators.KIN
}
STOCK_TRIALS, SEEDS = 256, 3
GOALS = "goals: ratio 0.97 or more; 5 trials/s under 1 ms; reported / fresh from 0.9 to 1.1"


@dataclass
class Run:
    wall: float
    history: list[tuple[float, float]]
    """Seconds since the start and the best latency by then, by the tuner's own timing."""
    latency: float = 0.0
    """In the race."""
    rate: float = 0.0
    reported_share: float = 0.0
    """The latency that `tune` reported, over what a fresh process measures."""


@dataclass
class StockExecutable(Executable):
    """So that both sides are called the same way, which is a microsecond of Python."""

    library: Any
    signature: Signature

    def prepare(self, constants: Sequence[np.ndarray]) -> Callable[..., object]:
        packed = [metasched.empty(each.shape, each.dtype) for each in self.signature.packed]
        if packed:
            self.library["prepare"](*constants, *packed)
        kept = [constants[position] for position in self.signature.kept]
        return partial(self.library["run"], *map(tvm_ffi.from_dlpack, [*kept, *packed]))


def tune_stock(workload: "metasched.Workload", folder: Path) -> tuple[Run, metasched.Kernel]:
    import tvm

    from metasched import testing

    host = testing.target()
    target = {"kind": "llvm", "mcpu": host.arch, "num-cores": host.threads}
    if not (folder / "result.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        constants = [i for i, a in enumerate(workload.arguments) if a.kind == "constant"]
        job = {"func": tvm.ir.save_json(workload.func), "constants": constants, "target": target}
        job |= {"trials": STOCK_TRIALS, "started": time.time()}
        (folder / "job.json").write_text(json.dumps(job))
        with (folder / "log").open("w") as log:
            script = Path(__file__).with_name("stock.py")
            subprocess.run([sys.executable, script, folder], stdout=log, stderr=log, check=True)
    result = json.loads((folder / "result.json").read_text())
    seconds, latencies = zip(*(trial for trial in result["trials"] if trial[1]), strict=True)
    history = list(zip(seconds, np.minimum.accumulate(latencies).tolist(), strict=True))

    # TVM's own pipeline builds its winner, and its packing of constants is left out of the timing.
    staged = stage(workload, tvm.ir.load_json(result["winner"]))
    executable = StockExecutable(tvm.tirx.build(staged.module, target=target), staged.signature)
    kernel = metasched.Kernel("stock", executable, staged.signature, random_constants(workload))
    return Run(result["wall"], history), kernel


def tune_ours(workload: "metasched.Workload", folder: Path, seconds: float, seed: int) -> Run:
    constants = random_constants(workload)
    command = [sys.executable, "-m", "metasched", "tune", workload.name, "-o", folder, "--json"]
    command += ["--time", f"{seconds}s", "--seed", str(seed), "--db", folder / "records.db"]
    command += [f"--const={constant}" for constant in constants]
    start = time.monotonic()
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    run = Run(time.monotonic() - start, report["history"])
    with contextlib.closing(sqlite3.connect(folder / "records.db")) as store:
        query = "SELECT coalesce((count(*) - 1) / (max(created) - min(created)), 0) FROM trials"
        [(run.rate,)] = store.execute(f"{query} WHERE fingerprint != 'untuned'")
    run.reported_share = report["latency_s"] / fresh_latency(folder, constants)
    return run


def random_input(argument: "metasched.backends.Argument") -> np.ndarray:
    rng = np.random.default_rng(list(argument.name.encode()))
    return metasched.aligned(rng.standard_normal(argument.shape, np.float32))


def random_constants(workload: "metasched.Workload") -> dict[str, np.ndarray]:
    return {a.name: random_input(a) for a in workload.arguments if a.kind == "constant"}


def fresh_latency(folder: Path, constants: dict[str, np.ndarray]) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(latency_of, folder, constants).result()


def latency_of(folder: Path, constants: dict[str, np.ndarray]) -> float:
    kernel = metasched.load(folder, constants)
    out = metasched.empty(kernel.outputs[0].shape)
    return timing.interleave([partial(kernel, *map(random_input, kernel.inputs), out=out)], 1)[0]


def compare(name: str, folder: Path, scratch: Path, share: float) -> list[Run]:
    """Stock's run, and then ours."""
    import trained
    from metasched import testing

    workload = testing.workload(*(CASES | UNSEEN)[name])
    if name in UNSEEN:
        trained.use_model_without(unseen_operators.KIN[name], scratch)
    stock, stock_kernel = tune_stock(workload, folder / "stock")
    folders = [scratch / f"{name}-{seed}" for seed in range(SEEDS)]
    ours = [tune_ours(workload, path, share * stock.wall, n) for n, path in enumerate(folders)]
    kernels = [metasched.load(path, random_constants(workload)) for path in folders]
    inputs = list(map(random_input, kernels[0].inputs))
    out = metasched.empty(kernels[0].outputs[0].shape)
    stock_kernel(*inputs, out=out)
    for kernel in kernels:
        np.testing.assert_allclose(kernel(*inputs), out, atol=1e-4 * np.abs(out).max())
    calls = [partial(kernel, *inputs, out=out) for kernel in (stock_kernel, *kernels)]
    for run, latency in zip((stock, *ours), timing.interleave(calls, 5), strict=True):
        run.latency = latency
    return [stock, *ours]


def table_line(name: str, stock: Run, *ours: Run) -> str:
    wall, latency, rate, share = (
        statistics.median(getattr(run, field) for run in ours)
        for field in ("wall", "latency", "rate", "reported_share")
    )
    return (
        f"| {name} | {stock.wall:.0f} | {stock.latency * 1e6:,.1f} | {wall:.1f} "
        f"| {latency * 1e6:,.1f} | {stock.latency / latency:.2f} | {rate:.1f} | {share:.2f} |"
    )


def plot(results: dict[str, list[Run]], path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, grid = plt.subplots(-(-len(results) // 3), 3, figsize=(10, 5.4), layout="constrained")
    for axes, (name, (stock, *ours)) in zip(grid.flat, results.items(), strict=False):
        for run in (*ours, stock):
            seconds, latencies = np.array([*run.history, (run.wall, run.history[-1][1])]).T
            colour, label = ("#c2410c", "stock") if run is stock else ("#1d4ed8", "metasched")
            label = label if run is stock or run is ours[0] else None
            axes.step(seconds, latencies * 1e6, where="post", color=colour, label=label)
        top = 1.1e6 * max(run.history[0][1] if run is not stock else 0 for run in ours)
        axes.set(title=name, xscale="log", xlim=(1, 600))
        axes.set_ylim(0, max(top, 1.6e6 * stock.history[-1][1]))
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    grid.flat[0].legend(frameon=False, loc="lower left")
    figure.supxlabel("wall time, start-up included (s)")
    figure.supylabel("best latency (us)")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--share", type=float, default=1 / 40, help="of its time, to give ours")
    parser.add_argument("--keep", type=Path, help="keep results here, and reuse those it holds")
    parser.add_argument("--plot", type=Path, help="draw best latency against wall time here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES | UNSEEN):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    print("| | stock (s) | (us) | metasched (s) | (us) | ratio | trials/s | reported / fresh |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.cases or CASES:
            kept = (args.keep or Path(scratch)) / name / "runs.json"
            if not kept.exists():
                runs = compare(name, kept.parent, Path(scratch), args.share)
                kept.write_text(json.dumps(list(map(asdict, runs))))
            results[name] = [Run(**run) for run in json.loads(kept.read_text())]
            print(table_line(name, *results[name]), flush=True)
    print(f"\n{GOALS}")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
