"""How whole models scale: a SIMULATION of more cores, and real timings on those that there are.

    python benchmarks/scaling.py [CASE...] [--kernels 8] [--work DIR]

Each model is built once, with no tuning. Its loops are then cut as for 8, 16 and 64 threads, each
chunk is timed on one core, and the pool's dealing and stealing are played out on those times. The
cost of a barrier is measured on this machine's cores, and is taken to grow with the logarithm of
the threads. Caches and memory bandwidth are not simulated, so real speed-ups will be lower.
"""

import argparse
import ctypes
import heapq
import itertools
import math
import shutil
import subprocess
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import decoder_zoo
import decoders
import metasched
import timing
from metasched.runtime import LIBRARY, Artifact, host
from metasched_runtime.native.functions import Library
from model_zoo import MODELS

SIMULATED = (2, 8, 16, 64)
RUNS = 7
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"

Run = Callable[[list[np.ndarray]], object]


@dataclass(frozen=True)
class Case:
    model: str
    shape: tuple[int, ...] | None = None
    """Of each input. None is a decoder's step."""
    goal: float | None = None
    """On 16 cores."""

    def file(self, work: Path) -> Path:
        path = work / f"{self.model}.onnx"
        if self.shape:
            return MODELS[self.model].onnx(path)
        return decoders.made(path, partial(decoder_zoo.export, DECODER))

    def call(self, run: Run, inputs: Sequence) -> Callable[[], object]:
        if self.shape:
            arrays = MODELS[self.model].arrays().values()
            return partial(run, [np.resize(x, self.shape) for x in arrays])
        feed = decoders.from_onnx(run, [x.shape for x in inputs])()
        feed([1] * decoders.SHORT)
        return partial(feed, [1])


CASES = {
    "minilm-8x128": Case("minilm", (8, 128), 12),
    "minilm-1x128": Case("minilm", (1, 128), 8),
    "resnet-50": Case("resnet-50", (1, 3, 224, 224), 12),
    "decoder": Case("decoder"),
}


def makespan(chunks: Sequence[float], threads: int) -> float:
    """As in the pool: each thread does its own share, and then takes from those after it."""
    ends = [seat * len(chunks) // threads for seat in range(threads + 1)]
    queues = [deque(chunks[start:end]) for start, end in itertools.pairwise(ends)]
    busy = [(0.0, seat, seat) for seat in range(threads)]
    for _ in chunks:
        time, seat, owner = heapq.heappop(busy)
        while not queues[owner]:
            owner = (owner + 1) % threads
        heapq.heappush(busy, (time + queues[owner].popleft(), seat, owner))
    return max(busy)[0]


class Recorder:
    def __init__(self, work: Path) -> None:
        path, self._cores = work / "scaling.so", max(2, host.cores())
        source = Path(__file__).with_name("scaling.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
        self._own = ctypes.CDLL(str(path))
        Library(path, 0, self._cores).function("calibrate")()
        self.barrier_ns, self._clock_ns = (
            ctypes.c_double.in_dll(self._own, name).value for name in ("barrier_ns", "clock_ns")
        )

    def intercept(self, artifact: Artifact) -> None:
        """For good. It must be loaded."""
        path = artifact.files[LIBRARY].resolve()
        rows = map(str.split, subprocess.check_output(["nm", path], text=True).splitlines())
        offsets = {row[2]: int(row[0], 16) for row in rows if row[2:]}
        slot = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "metasched_cut"))
        table, *slots = (
            ctypes.c_void_p(slot - offsets["metasched_cut"] + offsets[name])
            for name in ("kernels", "__TVMBackendParallelLaunch", "metasched_cut")
        )
        self._own.intercept(table, len(artifact.notes["tasks"]), *slots)

    def simulate(self, call: Callable[[], object], threads: int) -> tuple[Counter, dict]:
        """Each kernel's nanoseconds at best, and the chunks of each of its loops."""
        runs = [self._played(self._recorded(call), threads) for _ in range(RUNS)]
        times = Counter({n: min(run[n] for run, _ in runs) for n in runs[0][0]})
        return times, runs[0][1]

    def _recorded(self, call: Callable[[], object]) -> list[list[int]]:
        count = ctypes.c_int64.in_dll(self._own, "event_count")
        count.value = 0
        call()
        events = (ctypes.c_int64 * 3 * count.value).in_dll(self._own, "events")
        return np.ctypeslib.as_array(events).tolist()

    def _played(self, events: list[list[int]], threads: int) -> tuple[Counter, dict]:
        times, pieces, own = Counter(), {}, []
        for (kernel, loop), rows in itertools.groupby(events, lambda row: tuple(row[:2])):
            spans = [row[2] for row in rows]
            if loop < 0:
                times[kernel] += sum(spans)
                pieces[kernel], own = own, []
                continue
            used = min(threads, len(spans))
            barrier = self.barrier_ns * math.log(used, self._cores)
            work = [max(0.0, span - self._clock_ns) for span in spans]
            times[kernel] += makespan(work, used) + barrier - sum(spans)
            own.append(len(spans))
        return times, pieces


def simulate(case: Case, folder: Path, recorder: Recorder, kernels: int) -> None:
    artifact = Artifact.read(folder)
    models = {n: metasched.load(folder, threads=n) for n in (1, *SIMULATED)}
    recorder.intercept(artifact)
    results = {n: recorder.simulate(case.call(x.run, x.inputs), n) for n, x in models.items()}
    alone, (on_16, pieces) = results[1][0], results[16]

    def row(name: str, numbers: Sequence[int], last: str) -> None:
        one, *many = (sum(times[n] for n in numbers) for times, _ in results.values())
        ratios = " | ".join(f"{one / each:.1f}" for each in many)
        print(f"| {name} | {one / 1e3:,.0f} | {ratios} | {last} |")

    print(f"| simulated | us on 1 | {' | '.join(map(str, SIMULATED))} | chunks on 16 |")
    row("all", list(alone), f"goal {case.goal}" if case.goal else "")
    for n in sorted(alone, key=lambda n: alone[n] / 16 - on_16[n])[:kernels]:
        row(artifact.notes["tasks"][n], [n], " ".join(map(str, pieces[n])) or "serial")


def time_really(case: Case, folder: Path, file: Path) -> None:
    print("| threads | ms | speed-up | ONNX Runtime's ms | its speed-up |")
    counts, first = sorted({1, *(n for n in SIMULATED if n < host.cores()), host.cores()}), None
    for threads in counts:
        model, options = metasched.load(folder, threads=threads), onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        peer = onnxruntime.InferenceSession(file, options)

        def run_peer(arrays: list[np.ndarray], peer=peer) -> object:
            return peer.run(
                None, dict(zip((x.name for x in peer.get_inputs()), arrays, strict=True))
            )

        times = timing.race([case.call(run, model.inputs) for run in (model.run, run_peer)], 3)
        first = first or times
        cells = (f"{1e3 * x:.2f} | {one / x:.2f}" for one, x in zip(first, times, strict=True))
        print(f"| {threads} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--kernels", type=int, default=8, help="how many of the worst to list")
    parser.add_argument("--work", type=Path, help="keep the models' files here, and reuse them")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, work = Path(name), args.work or Path(name)
        recorder = Recorder(scratch)
        print(f"A barrier of {host.cores()} threads takes {recorder.barrier_ns:.0f} ns.")
        for label in args.cases or CASES:
            case, folder = CASES[label], scratch / label
            shapes = dict.fromkeys(MODELS[case.model].inputs, case.shape) if case.shape else {}
            file = case.file(work)
            metasched.build(file, output=folder, db=scratch / "db", inputs=shapes, timing_s=0.02)
            print(f"\n{label}")
            time_really(case, folder, file)
            simulate(
                case, shutil.copytree(folder, scratch / f"{label}-copy"), recorder, args.kernels
            )


if __name__ == "__main__":
    main()
