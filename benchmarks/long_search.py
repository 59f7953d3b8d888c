"""Whether a trial costs more, in time or in memory, as a search goes on.

python benchmarks/long_search.py
"""

import tempfile
from pathlib import Path

import psutil

import metasched

WORKLOAD, TRIALS, EVERY = "paper:GMM", 5000, 500


def report(progress: metasched.Progress) -> None:
    if progress.trials and progress.trials % EVERY == 0:
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in tree)
        each = progress.elapsed_s / progress.trials
        print(f"| {progress.trials} | {each * 1e3:.0f} | {memory / 1e6:.0f} |", flush=True)


def main() -> None:
    print("| trials | ms for each so far | memory of all processes (MB) |\n|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        metasched.tune(WORKLOAD, trials=TRIALS, db=Path(folder, "records.db"), on_progress=report)
    print("\ngoal: at most 1.5 times the first row's time, and flat memory")


if __name__ == "__main__":
    main()
