"""With the priors off, how much the learned search adds to random sampling.

python benchmarks/learning.py
"""

import argparse
import contextlib
import itertools
import math
import statistics
import tempfile
from functools import partial
from pathlib import Path

from scipy.stats import spearmanr

import finals
import metasched
import own_operators
from metasched import testing
from metasched.cost.boosted import BoostedTrees
from metasched.searching import Store, Trial

CASES = {
    "matmul-1024": ("matmul:m=1024,n=1024,k=1024", ()),
    "C2D": ("paper:C2D", ("w",)),
} | {
    name: (f"{own_operators.__file__}:{name}", own_operators.CONSTANTS.get(name, ()))
    for name in own_operators.SEVEN
}
STRATEGIES = ("random", "evolution")
TRIALS = 200


def compare(name: str, seeds: int, folder: Path) -> list[float]:
    """For each strategy, the geometric mean of its winners' latencies."""
    workload, constants = CASES[name]
    results = [
        metasched.tune(
            workload,
            constants=constants,
            trials=TRIALS,
            wide=True,
            strategy=strategy,
            seed=seed,
            db=folder / f"{strategy}-{seed}.db",
            replay=folder / "timings.db",  # So a program that two searches meet has one timing.
        )
        for strategy, seed in itertools.product(STRATEGIES, range(seeds))
    ]
    latencies = finals.race(workload, constants, [result.traces[0] for result in results])
    starts = range(0, len(latencies), seeds)
    return [statistics.geometric_mean(latencies[start : start + seeds]) for start in starts]


def trials_of(name: str, strategy: str, seed: int, folder: Path) -> list[Trial]:
    workload, target = testing.workload(*CASES[name]), testing.target()
    with contextlib.closing(Store(folder / f"{strategy}-{seed}.db")) as store:
        study = store.study(workload, target, testing.load_space("cpu").key + "+wide")
        return [trial for trial in study.trials() if isinstance(trial.outcome, float)]


def trials_to_match(name: str, seed: int, folder: Path) -> float:
    """Until the learned search is as fast as the best that random sampling ever finds."""
    random, learned = (trials_of(name, strategy, seed, folder) for strategy in STRATEGIES)
    bar = min(trial.latency for trial in random)
    return next((n for n, trial in enumerate(learned, 1) if trial.latency <= bar), math.inf)


def rank_correlation(name: str, teacher: str, seeds: int, folder: Path) -> float:
    """Trained on one search by the strategy `teacher`, and tested on unseen random draws."""
    workload, trials = testing.workload(*CASES[name]), partial(trials_of, name, folder=folder)
    correlations = []
    for seed in range(seeds):
        model, taught = BoostedTrees(), trials(teacher, seed)
        model.update(workload, taught)
        seen = {trial.candidate.fingerprint for trial in taught}
        drawn = trials("random", (seed + 1) % seeds)
        unseen = [trial for trial in drawn if trial.candidate.fingerprint not in seen]
        predicted = model.predict(workload, [trial.candidate for trial in unseen])
        correlations.append(spearmanr(predicted, [-trial.latency for trial in unseen]).statistic)
    return statistics.median(correlations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep the stores here, and resume from them")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")

    print("| | random (us) | evolution | trials to match | rank correlation |")
    print("|---|--:|--:|--:|--:|")
    gains = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        for name in args.cases or CASES:
            random, *others = compare(name, args.seeds, folder)
            gains.append([random / latency for latency in others])
            cells = " | ".join(f"{t * 1e6:,.0f} ({random / t:.2f}x)" for t in others)
            counts = (trials_to_match(name, seed, folder) for seed in range(args.seeds))
            cells += f" | {', '.join(f'{n:.0f}' for n in counts)}"
            ranks = [rank_correlation(name, s, args.seeds, folder) for s in STRATEGIES]
            cells += f" | {ranks[0]:.2f}, {ranks[1]:.2f}"
            print(f"| {name} | {random * 1e6:,.0f} | {cells} |", flush=True)
    means = " | ".join(f"{statistics.geometric_mean(g):.2f}x" for g in zip(*gains, strict=True))
    print(f"| geometric mean | | {means} | | |\n\ngoals: 1.25x, and a match within 60 trials")


if __name__ == "__main__":
    main()
