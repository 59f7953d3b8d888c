"""BERT-large's dense layer on a GPU: the space cuda, against cuda-tensorcore, against cuBLAS.

    python benchmarks/gpu_dense.py [--trials 500]

NEVER RUN: it needs a GPU, and has not had one. cuBLAS is timed in a bundle, with the same events.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import metasched
from metasched_cuda.bundle.results import import_results
from metasched_cuda.bundle.write import write_bundle

M, N, K = 1024, 4096, 1024
WORKLOAD = f"matmul:m={M},n={N},k={K},dtype=float16"
SPACES = ("cuda", "cuda-tensorcore")


def measure(trials: int, scratch: Path) -> dict[str, float | None]:
    db, bundle = scratch / "records.db", scratch / "bundle"
    latencies: dict[str, float | None] = {
        space: metasched.tune(WORKLOAD, space=space, trials=trials, db=db).latency_s
        for space in SPACES
    }
    write_bundle(WORKLOAD, bundle, n=1, seed=0, space="cuda")
    subprocess.run([sys.executable, bundle / "measure.py"], check=True, stdout=sys.stderr)
    return latencies | {"cuBLAS": import_results(bundle, db).cublas_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=500, help="for each space")
    trials = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as scratch:
        try:
            latencies = measure(trials, Path(scratch))
        except metasched.UsageError as error:
            sys.exit(f"error: {error}")
    print("| | us | TFLOP/s | speed-up over cuda |\n|---|---|---|---|")
    for name, seconds in latencies.items():
        if seconds is None:
            print(f"| {name} | not available | | |")
            continue
        rate, gain = 2 * M * N * K / seconds / 1e12, latencies["cuda"] / seconds
        print(f"| {name} | {seconds * 1e6:.1f} | {rate:.1f} | {gain:.2f}x |")


if __name__ == "__main__":
    main()
