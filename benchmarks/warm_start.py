"""How near a shape gets to its own best in a third of the trials, once a neighbour is tuned.

python benchmarks/warm_start.py
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import finals
import metasched

CASES = [
    ("matmul:m=127,n=1009,k=509", "matmul:m=127,n=769,k=509", ()),
    ("conv2d:h=56,w=56,ci=64,co=64,k=3,pad=1", "conv2d:h=48,w=48,ci=64,co=64,k=3,pad=1", ("w",)),
]
SEEDS = 3


def compare(tuned: str, neighbour: str, constants: tuple[str, ...], folder: Path) -> list[float]:
    """A full search's trials, and how much slower a third of them leaves it: cold, and warm."""
    metasched.tune(tuned, constants=constants, db=folder / "tuned.db")
    rows = []
    for seed in range(SEEDS):
        options = {"constants": constants, "seed": seed}
        full = metasched.tune(neighbour, db=folder / f"full{seed}.db", **options)
        shutil.copy(folder / "tuned.db", folder / f"warm{seed}.db")
        thirds = [
            metasched.tune(neighbour, trials=full.trials // 3, db=folder / store, **options)
            for store in (f"cold{seed}.db", f"warm{seed}.db")
        ]
        winners = [result.traces[0] for result in (full, *thirds)]
        best, cold, warm = finals.race(neighbour, constants, winners)
        rows.append((full.trials, cold / best - 1, warm / best - 1))
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def main() -> None:
    print("| tuned | then | trials to converge | a third, cold | a third, warm |")
    print("|---|---|--:|--:|--:|")
    for tuned, neighbour, constants in CASES:
        with tempfile.TemporaryDirectory() as folder:
            trials, cold, warm = compare(tuned, neighbour, constants, Path(folder))
        print(f"| {tuned} | {neighbour} | {trials} | {cold:+.1%} | {warm:+.1%} |", flush=True)
    print("\ngoal: within 5%, warm")


if __name__ == "__main__":
    main()
