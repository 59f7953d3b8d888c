"""Fit the costs in tensorcore's model of waves and traffic, and see how well it then chooses.

    python benchmarks/gpu_waves.py [timings.csv]

Each shape is left out of the fit in turn, and the configuration that the model then chooses for it
is compared with its fastest. This needs no GPU. README.md says where the timings are from.
"""

import argparse
import csv
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from metasched_cuda.architecture import describe
from metasched_tensorcore.waves import Config, Costs, Problem, microseconds

H100 = describe("sm_90")


class Timing(NamedTuple):
    problem: Problem
    config: Config
    is_persistent: bool
    """Its blocks loop over the tiles, and so fill their pipelines only once."""
    us: float

    def predicted(self, costs: Costs) -> float:
        if self.is_persistent:
            costs = costs._replace(launch=costs.launch + costs.block, block=0)
        return microseconds(self.problem, self.config, H100, costs)


def read(path: Path) -> list[Timing]:
    with path.open(newline="") as file:
        return [
            Timing(
                Problem(1, *(int(row[side]) for side in "mnk"), itemsize=2),
                Config(*(int(row[field]) for field in Config._fields)),
                row["persistent"] == "1",
                float(row["us"]),
            )
            for row in csv.DictReader(file)
        ]


def fit(timings: list[Timing]) -> Costs:
    """The closer a timing is to its shape's best, the more its error counts."""
    best = {x.problem: x.us for x in sorted(timings, key=lambda x: -x.us)}

    def errors(logarithms: np.ndarray) -> list[float]:
        costs = Costs(*np.exp(logarithms).tolist())
        return [np.log(x.predicted(costs) / x.us) * (best[x.problem] / x.us) ** 2 for x in timings]

    return Costs(*np.exp(least_squares(errors, np.log(Costs()), ftol=1e-4).x).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("timings", type=Path, nargs="?", default=Path(__file__).with_suffix(".csv"))
    timings, ratios = read(parser.parse_args().timings), []
    print("| m, n, k | chosen | fastest | time beside the fastest's |\n|---|---|---|--:|")
    for problem in dict.fromkeys(x.problem for x in timings):
        costs = fit([x for x in timings if x.problem != problem])
        own = sorted((x for x in timings if x.problem == problem), key=lambda x: (x.config, x.us))
        chosen = min(own, key=lambda x: microseconds(problem, x.config, H100, costs))
        fastest = min(own, key=lambda x: x.us)
        ratios.append(chosen.us / fastest.us)
        print(f"| {problem[1:4]} | {chosen.config[:]} | {fastest.config[:]} | {ratios[-1]:.2f} |")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}")
    print(", ".join(f"{name} {value:.3g}" for name, value in fit(timings)._asdict().items()))


if __name__ == "__main__":
    main()
