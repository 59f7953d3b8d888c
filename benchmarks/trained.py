"""What the trained cost model gains, on operators whose family it has not been trained on.

python benchmarks/trained.py --keep runs
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import finals
import metasched
import own_operators
import unseen_operators
from metasched.commands import running_workers, schedules_of
from metasched_runtime.artifact import Artifact
from metasched_trained import files
from metasched_trained.trees import FROM_NOTHING, Trees

DATA = Path(__file__).parents[1] / "plugins" / "trained" / "data"
OWN_KIN = {
    "manhattan": "pairwise",
    "blur": "stencil",
    "swiglu": "contraction",
    "gaussian_sum": "pairwise",
    "nchw_depthwise": "convolution",
}
CASES = {
    name: (f"{module.__file__}:{name}", module.CONSTANTS.get(name, ()), family)
    for module, kin in ((unseen_operators, unseen_operators.KIN), (own_operators, OWN_KIN))
    for name, family in kin.items()
}
WIDE = {"trials": 64, "wide": True}
RUNS = {
    "defaults": {"disable_plugins": ["trained"]},
    "build": {},
    "24": {"trials": 24},
    "24-untrained": {"trials": 24, "cost_model": "xgboost"},
    "400": {"trials": 400},
    "wide": WIDE,
    "random": WIDE | {"strategy": "random"},
}
ONCE = ("defaults", "400")
RATIOS = {
    ("24", "400"): 0.93,
    ("build", "defaults"): 1.15,
    ("wide", "random"): 1.5,
    ("24", "24-untrained"): None,
    ("24", "defaults"): None,
    ("400", "defaults"): None,
}
"""How much faster the first is than the second, and the goal."""


def use_model_without(family: str, folder: Path) -> None:
    path = folder / f"without-{family}.ubj.xz"
    if not path.exists():
        known = [sample for sample in files.read_all(DATA) if sample.family != family]
        path.write_bytes(Trees().trained(known, FROM_NOTHING).dumps())
    os.environ["METASCHED_TRAINED"] = str(path)


def winner(name: str, run: str, seed: int, folder: Path) -> "metasched.Trace":
    workload, constants, _ = CASES[name]
    output = folder / f"{name}-{run}-{seed}"
    if not output.exists():
        options = RUNS[run]
        make = partial(metasched.tune, seed=seed) if "trials" in options else metasched.build
        make(workload, constants=constants, output=output, db=f"{output}.db", **options)
    [(_, trace)] = schedules_of(Artifact.read(output))
    return trace


def latencies(name: str, runs: list[str], seeds: int, folder: Path) -> dict[str, list[float]]:
    """Of each run's winners, all timed again together."""
    workload, constants, family = CASES[name]
    use_model_without(family, folder)
    jobs = [(run, seed) for run in runs for seed in range(1 if run in ONCE else seeds)]
    traces = [winner(name, *job, folder) for job in jobs]
    timed = list(zip(jobs, finals.race(workload, constants, traces), strict=True))
    return {run: [latency for (own, _), latency in timed if own == run] for run in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of: {' '.join(CASES)}")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the winners here, and reuse those it holds")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    pairs = [pair for pair in RATIOS if set(pair) <= set(args.runs)]
    print(f"| | fastest (us) | {' | '.join(' over '.join(pair) for pair in pairs)} |")
    print("|---|--:|" + "--:|" * len(pairs))
    rows, mean = [], statistics.geometric_mean
    with tempfile.TemporaryDirectory() as scratch, running_workers(0):
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        for name in args.cases or unseen_operators.KIN:
            timed = latencies(name, args.runs, args.seeds, folder)
            rows.append([mean(timed[other]) / mean(timed[own]) for own, other in pairs])
            cells = " | ".join(f"{ratio:.2f}" for ratio in rows[-1])
            print(f"| {name} | {min(map(min, timed.values())) * 1e6:,.0f} | {cells} |", flush=True)
    means = (f"{mean(column):.2f}" for column in zip(*rows, strict=True))
    print(f"| geometric mean | | {' | '.join(means)} |")
    print(f"| goal | | {' | '.join(str(RATIOS[pair] or '') for pair in pairs)} |")


if __name__ == "__main__":
    main()
