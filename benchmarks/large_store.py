"""How long `build` takes with a million records, against none.

python benchmarks/large_store.py [RECORDS]

The records are copies of real ones, under other keys and with made-up latencies. A million take
4 GB, twice, in the temporary folder.
"""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import metasched
from metasched.searching import Store

WORKLOAD, RUNS, TRIALS_A_STUDY = "paper:GMM", 3, 100
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT ?)"


def grow(db: Path, records: int, *, is_own: bool) -> None:
    with contextlib.closing(Store(db)) as store, store.transaction():
        store.execute(
            f"{NUMBERS} INSERT INTO studies SELECT NULL, printf('%016x:', i), target, space, name, "
            "definition, used, family, extents FROM n, studies WHERE id = 1",
            (0 if is_own else records // TRIALS_A_STUDY,),
        )
        study = "1" if is_own else f"2 + i / {TRIALS_A_STUDY}"
        store.execute(
            f"{NUMBERS} INSERT INTO trials SELECT NULL, {study}, printf('%016x', i), trace, "
            "features, 2 - i / 1e9, NULL, NULL, 2 - i / 1e9, created FROM n, trials WHERE id = 1",
            (records,),
        )


def seconds_to_build(db: Path) -> float:
    command = sys.executable, "-m", "metasched", "build", WORKLOAD, "--db", db
    start = time.perf_counter()
    subprocess.run([*command, "-o", db.with_suffix("")], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(records: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        empty, others, own = (Path(folder, f"{name}.db") for name in ("empty", "others", "own"))
        Store(empty).close()
        metasched.tune(WORKLOAD, trials=1, db=others)
        shutil.copy(others, own)
        grow(others, records, is_own=False)
        grow(own, records, is_own=True)
        stores = {
            "empty": empty,
            f"{records:,} records of {records // TRIALS_A_STUDY:,} other workloads": others,
            f"{records:,} records of this workload": own,
        }
        rounds = [list(map(seconds_to_build, stores.values())) for _ in range(RUNS)]
        print("| store | size (MB) | `build` (s) |\n|---|--:|--:|")
        for (label, db), times in zip(stores.items(), zip(*rounds, strict=True), strict=True):
            print(f"| {label} | {db.stat().st_size / 1e6:.0f} | {statistics.median(times):.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
