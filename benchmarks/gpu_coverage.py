"""How much of the GPU spaces is valid, compiles and is correct. It needs nvcc and g++, but no GPU.

    python benchmarks/gpu_coverage.py FOLDER [ROW ...]

Each finished row is kept in FOLDER and is not run again. Programs are drawn for sm_80, which has
the lower limits, compiled for both architectures, and run once, in the emulator.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

from metasched import Workload
from metasched.driver.session import open_session
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder
from metasched.rules import Reject
from metasched.search.proposer import Proposer
from metasched.searching import Bench, Candidate, Deadline, Failure, Recipe
from metasched_cuda import nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.backend import require_fit
from metasched_cuda.lowering import lower
from metasched_cuda.module import CudaModule
from metasched_cuda.toolchain import run_compiler

SAMPLES = 50
KERNEL = 'extern "C" __global__'
ARCHITECTURES = ("sm_80", "sm_90")
TENSOR_CORE_ROWS = {
    "matmul": "matmul:m=256,n=256,k=256,dtype=float16",
    "dense": "dense:m=64,n=192,k=96,act=gelu,dtype=float16",
    "batched": "batch_matmul:b=4,m=64,n=64,k=64,dtype=float16",
    "conv": "conv2d:h=14,w=14,ci=16,co=32,k=3,pad=1,dtype=float16",
    "ragged": "matmul:m=1,n=1000,k=512,dtype=float16",
}
PAPER_ROWS = {
    "C1D": "conv1d:l=64,ci=16,co=32,k=3,stride=2,pad=1",
    "C2D": "conv2d:h=32,w=32,ci=3,co=16,k=7,stride=2,pad=3",
    "C3D": "conv3d:d=4,h=12,w=12,ci=3,co=8,k=7,stride=2,pad=3",
    "DEP": "depthwise_conv2d:h=28,w=28,c=16,k=3,pad=1",
    "DIL": "conv2d:h=40,w=40,ci=3,co=8,k=7,stride=2,pad=3,dilation=2",
    "GMM": "matmul:m=64,n=64,k=64",
    "GRP": "conv2d:h=14,w=14,ci=16,co=32,k=3,stride=2,pad=1,groups=4",
    "T2D": "conv2d_transpose:h=4,w=4,ci=32,co=16,k=4,stride=2,pad=1",
    "CBR": "conv2d_bn_relu:h=32,w=32,ci=3,co=16,k=7,stride=2,pad=3",
    "TBG": "attention_scores:s=32,h=4,d=16",
    "NRM": "norm:m=64,n=64",
    "SFM": "softmax:m=32,n=256",
}
ROWS = TENSOR_CORE_ROWS | PAPER_ROWS
COLUMNS = ("valid", "distinct", *ARCHITECTURES, "spill", "correct", "tensor core", "mma")


def compile_everywhere(programs: list[CudaModule]) -> list[set[str]]:
    """For each program, the columns that nvcc decides. They share a prelude, and one run of it.

    Most of nvcc's time on a small kernel goes into reading headers.
    """
    source = programs[0].kernel_source.partition(KERNEL)[0]
    for n, program in enumerate(programs):
        kernels = KERNEL + program.kernel_source.partition(KERNEL)[2]
        source += kernels.replace(" run_kernel", f" p{n}_run_kernel")
    earned = [{*ARCHITECTURES, "mma"} for _ in programs]
    for arch in ARCHITECTURES:
        with tempfile.TemporaryDirectory() as name:
            folder, command = Path(name), [nvcc.require_nvcc(), f"-arch={arch}"]
            (folder / "all.cu").write_text(source)
            run_compiler([*command, "-ptx", "all.cu"], folder)
            log = run_compiler([*command, "-cubin", "-Xptxas=-v", "all.ptx"], folder)
            entries = (folder / "all.ptx").read_text().split(".entry ")
        resources = nvcc.parse_resources(log)
        for n, program in enumerate(programs):
            own = {name.removeprefix(f"p{n}_"): used for name, used in resources.items()}
            try:
                require_fit(program, own, describe(arch))
            except Reject:
                earned[n].add("spill")
            if not any(ptx.startswith(f"p{n}_") and "mma.sync" in ptx for ptx in entries):
                earned[n].discard("mma")
    return earned


def lowered(builder: Builder, workload: Workload, candidate: Candidate) -> CudaModule:
    return lower(builder.stage(workload, candidate).module, ARCHITECTURES[0])


def nvcc_columns(
    row: str, bench: Bench, workload: Workload, candidates: list[Candidate]
) -> dict[Candidate, set[str]]:
    jobs = [partial(lowered, bench.builder, workload, candidate) for candidate in candidates]
    programs = dict(zip(candidates, bench.workers.map(jobs, COMPILING), strict=True))
    batches = defaultdict(list)
    for n, (candidate, program) in enumerate(programs.items()):
        if passed(row, program):
            prelude = program.kernel_source.partition(KERNEL)[0]
            batches[prelude, n % bench.workers.size].append(candidate)
    jobs = [partial(compile_everywhere, [programs[c] for c in b]) for b in batches.values()]
    outcomes = bench.workers.map(jobs, dataclasses.replace(COMPILING, seconds=600))
    columns = {}
    for batch, outcome in zip(batches.values(), outcomes, strict=True):
        columns.update(zip(batch, outcome, strict=True) if passed(row, outcome) else ())
    return columns


def measure(row: str) -> Counter[str]:
    space = "cuda-tensorcore" if row in TENSOR_CORE_ROWS else "cuda"
    with open_session(ROWS[row], {"space": space, "target": f"cuda:{ARCHITECTURES[0]}"}) as session:
        bench, workload = session.bench, session.program.tasks[0].workload
        proposer = Proposer(session.space, workload, session.target, bench.workers)
        recipes = [Recipe(seed, explore=1.0) for seed in range(SAMPLES)]
        valid = [c for c in proposer.attempt(recipes, Deadline()).values() if passed(row, c)]
        copies = Counter(candidate.fingerprint for candidate in valid)
        distinct = list({candidate.fingerprint: candidate for candidate in valid}.values())
        compiled = nvcc_columns(row, bench, workload, distinct)
        emulated = bench.builder.backend.check_target(session.target)
        emulator = dataclasses.replace(bench.builder, target=emulated)
        builds = bench.build([(workload, c) for c in distinct], Deadline(), emulator).values()

        counts = Counter(valid=len(valid), distinct=len(distinct))
        for candidate, built in zip(distinct, builds, strict=True):
            earned = list(compiled.get(candidate, ()))
            if any(step.op == "tensorize" for step in candidate.trace.steps):
                earned.append("tensor core")
            if passed(row, built) and passed(row, bench.check(workload, built)):
                earned.append("correct")
            counts.update(dict.fromkeys(earned, copies[candidate.fingerprint]))
        return counts


def passed(row: str, outcome: object) -> bool:
    if isinstance(outcome, Failure):
        print(f"{row}: {outcome}", file=sys.stderr)
    return not isinstance(outcome, Failure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows: {', '.join(sorted(unknown))}")
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| " + " | ".join(["row", "workload", *COLUMNS]) + " |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for row in options.rows or ROWS:
        path = options.folder / f"{row}.json"
        if not path.exists():
            path.write_text(json.dumps(measure(row)))
        counts = json.loads(path.read_text())
        cells = [row, f"`{ROWS[row]}`", *(str(counts.get(column, 0)) for column in COLUMNS)]
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
