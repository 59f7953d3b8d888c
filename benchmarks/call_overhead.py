"""What one call from Python costs, on a kernel that itself takes a few nanoseconds."""

import tempfile
import timeit
from pathlib import Path

import metasched

GOAL_SECONDS = 2e-6
CALLS = 20_000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        metasched.build("matmul:m=1,n=16,k=1", output=folder, db=Path(folder, "records.db"))
        kernel = metasched.load(folder)
    a, b, c = (metasched.empty(argument.shape) for argument in (*kernel.inputs, *kernel.outputs))
    a[...] = b[...] = 1
    for call in ("kernel(a, b, out=c)", "kernel(a, b)"):
        names = {"kernel": kernel, "a": a, "b": b, "c": c}
        seconds = min(timeit.repeat(call, globals=names, number=CALLS, repeat=25)) / CALLS
        print(f"{call:22}{seconds * 1e6:.2f} us")
    print(f"goal with out=: under {GOAL_SECONDS * 1e6:.0f} us")


if __name__ == "__main__":
    main()
