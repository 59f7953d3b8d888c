"""Whether the latency that `tune` reports is biased, apart from the host's swings.

python benchmarks/reported.py
"""

import statistics
import tempfile
from pathlib import Path

import metasched
from metasched.searching import open_session
from versus_stock import CASES, fresh_latency, random_constants

ROUNDS, FINAL_SECONDS = 11, 0.3


def shares(spec: str, constants: tuple[str, ...], folder: Path) -> list[float]:
    """A final's timing over a fresh process's, round after round, in rising order."""
    from metasched_report.ablation import retime

    result = metasched.tune(spec, constants=constants, trials=16, output=folder, db=folder / "db")
    found = []
    with open_session(spec, {"constants": constants}) as session:
        weights = random_constants(session.program.tasks[0].workload)
        for _ in range(ROUNDS):
            [final] = retime(session, result.traces, FINAL_SECONDS)
            found.append(final / fresh_latency(folder, weights))
    return sorted(found)


def main() -> None:
    print("| | median | least | most |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            found = shares(*case, Path(folder))
        cells = " | ".join(f"{x:.2f}" for x in (statistics.median(found), found[0], found[-1]))
        print(f"| {name} | {cells} |", flush=True)
    print("\ngoal: a median from 0.9 to 1.1")


if __name__ == "__main__":
    main()
