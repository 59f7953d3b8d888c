"""The trials a second that a search keeps up for half a minute, on kernels under 1 ms.

python benchmarks/trial_rate.py
"""

import tempfile
from pathlib import Path

import metasched

CASES = {
    "GMM": ("paper:GMM", ()),
    "TBG": ("paper:TBG", ()),
    "SFM": ("paper:SFM", ()),
    "C1D": ("paper:C1D", ("w",)),
    "DEP": ("paper:DEP", ("w",)),
    "T2D": ("paper:T2D", ("w",)),
    "matmul-prime": ("matmul:m=127,n=1009,k=509", ()),
    "conv-56": ("conv2d:h=56,w=56,ci=64,co=64,k=3,pad=1", ("w",)),
}
SECONDS = 30


def rate(workload: str, constants: tuple[str, ...]) -> float:
    """From the first trial to the last, so without start-up and the final."""
    reports: list[metasched.Progress] = []
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "records.db")
        metasched.tune(
            workload, constants=constants, time=SECONDS, db=db, on_progress=reports.append
        )
    first, *_, last = (report for report in reports if report.trials)
    return (last.trials - first.trials) / (last.elapsed_s - first.elapsed_s)


def main() -> None:
    print("| | trials/s |\n|---|--:|")
    for name, case in CASES.items():
        print(f"| {name} | {rate(*case):.1f} |", flush=True)


if __name__ == "__main__":
    main()
