"""Fit the costs in tensorcore's model of waves and traffic, and see how well it then chooses.

    python benchmarks/gpu_waves.py [timings.csv]

The timings are of float16 matmuls, as the `sweep` step of gpu_first_contact writes them. Each shape
is left out of the fit in turn, and the configuration that the model then chooses for it is
compared with its fastest. This needs no GPU.
"""

import argparse
import csv
import statistics
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from metasched_cuda.architecture import describe
from metasched_tensorcore.waves import Config, Costs, Problem, microseconds

H100 = describe("sm_90")
Timings = dict[Problem, dict[Config, float]]


def read(path: Path) -> Timings:
    timings: Timings = {}
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            problem = Problem(1, *(int(row[side]) for side in "mnk"), itemsize=2)
            config = Config(*(int(row[field]) for field in Config._fields))
            own = timings.setdefault(problem, {})
            own[config] = min(float(row["us"]), own.get(config, np.inf))
    return timings


def fit(timings: Timings) -> Costs:
    """The faster a configuration is beside its shape's best, the more its error counts."""

    def errors(logarithms: np.ndarray) -> list[float]:
        costs = Costs(*np.exp(logarithms).tolist())
        return [
            np.log(microseconds(problem, config, H100, costs) / us) * (best / us) ** 2
            for problem, own in timings.items()
            for best in [min(own.values())]
            for config, us in own.items()
        ]

    return Costs(*np.exp(least_squares(errors, np.log(Costs()), ftol=1e-4).x).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("timings", type=Path, nargs="?", default=Path(__file__).with_suffix(".csv"))
    timings, ratios = read(parser.parse_args().timings), []
    print("| m, n, k | chosen | fastest | time beside the fastest's |\n|---|---|---|--:|")
    for problem, own in timings.items():
        costs = fit({other: x for other, x in timings.items() if other != problem})
        chosen = min(own, key=lambda config: microseconds(problem, config, H100, costs))
        fastest = min(own, key=own.__getitem__)
        ratios.append(own[chosen] / own[fastest])
        print(f"| {problem[1:4]} | {(*chosen,)} | {(*fastest,)} | {ratios[-1]:.2f} |")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}")
    print(", ".join(f"{name} {value:.3g}" for name, value in fit(timings)._asdict().items()))


if __name__ == "__main__":
    main()
