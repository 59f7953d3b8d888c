"""Dot-product instructions: against their peak, against libraries, and on whole models, in one run.

    pip install '.[bench]' ./plugins/dotprod && python benchmarks/dotprod.py [PART...]

A part that needs an instruction which this processor lacks is reported as not taken.
"""

import argparse
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import transformers
from huggingface_hub import hf_hub_download

import dotprod_peers as peers
import metasched
import timing
from metasched import testing
from metasched.rules import CpuTarget, Space
from metasched_dotprod.instructions import INSTRUCTIONS, Instruction, runs_on
from model_zoo import MODELS, Entry

PEAK_SHARE, MODEL_GAIN, COSINE = 0.85, 1.48, 0.999  # The gain is that of the paper's tensor cores.
LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
SMALL = dict(zip(LARGE, (64, 1, 2, 128), strict=True))


@dataclasses.dataclass
class Run:
    options: argparse.Namespace
    work: Path
    target: CpuTarget
    short: list[str] = dataclasses.field(default_factory=list)
    part: str = ""
    row: Instruction | None = None
    """The instruction at work. Only a stand-in for bfloat16 has none."""
    is_stand_in: bool = False

    def kernel(self, workload: str, name: str, share: float = 1, **settings: object) -> Path:
        """Tuned from an empty store for its share of `--time`, or with none, only built."""
        folder, seconds = self.work / f"{self.part}-{name}", share * self.options.time
        make = partial(metasched.tune, time=seconds) if seconds else metasched.build
        with tempfile.TemporaryDirectory() as scratch:
            result = make(workload, output=folder, db=Path(scratch, "records.db"), **settings)
        for warning in result.warnings:
            print(f"  warning: {warning}")
        return folder

    @property
    def space(self) -> Space:
        space = testing.load_space("cpu-dotprod")
        *others, rule = space.rules
        rule = rule.configure({"widen": self.is_stand_in})
        return dataclasses.replace(space, rules=(*others, rule))

    def race(self, runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        latencies = dict(zip(runs, timing.race([*runs.values()], self.options.rounds), strict=True))
        for name, seconds in latencies.items():
            print(f"  {name:44}{seconds * 1e3:.3f} ms")
        return latencies

    def judge(self, what: str, value: float, goal: float, digits: int = 2) -> None:
        verdict = "met" if value >= goal else "SHORT"
        if self.is_stand_in or self.options.small:
            verdict = "not judged"
        print(f"  {what:44}{value:.{digits}f} (goal {goal}: {verdict})", flush=True)
        self.short += [f"{self.part}: {what}"] * (verdict == "SHORT")


def matmul(run: Run, dtype: str) -> None:
    n, rng = 128 if run.options.small else 1024, np.random.default_rng(0)
    if dtype == "int8":  # Weights of seven bits, or ONNX Runtime saturates where there is no VNNI.
        a, b = rng.integers(0, 256, (n, n), "uint8"), rng.integers(-64, 64, (n, n), "int8")
    else:
        a, b = rng.standard_normal((2, n, n)).astype(ml_dtypes.bfloat16)
    a, expected = metasched.aligned(a), a.astype("f8") @ b.astype("f8")
    workload = f"matmul:m={n},n={n},k={n},dtype={dtype}"
    folder = run.kernel(workload, "kernel", 0.2, constants=["b"], space=run.space)
    kernel, out = metasched.load(folder, {"b": b}), "int32" if dtype == "int8" else "float32"
    runs = {"metasched": partial(kernel, a, out=metasched.empty((n, n), out))}
    runs |= (peers.int8_matmul if dtype == "int8" else peers.bf16_matmul)(a, b, run.target.threads)
    for name, call in runs.items():
        error = np.abs(peers.as_array(call()) - expected).max() / np.abs(expected).max()
        allowed = 0 if dtype == "int8" else 1e-5 if name == "metasched" else 2**-7  # In bfloat16.
        if not error <= allowed:
            sys.exit(f"{run.part}: {name} is wrong by {error:.1e} of the range")

    ours, *theirs = run.race(runs).values()
    run.judge("speed, over the fastest library's", min(theirs) / ours, 1.0)
    if run.row:
        rate, peak = 2 * n**3 / ours / 1e9, peers.instruction_peak(run.row, run.target)
        run.judge(f"{rate:.0f} GOP/s, of a peak of {peak:.0f}", rate / peak, PEAK_SHARE)


def bert(run: Run, sizes: dict[str, int] | None) -> None:
    """With `sizes`, its weights are random."""
    entry, sizes = MODELS["bert-base"], SMALL if run.options.small else sizes
    if sizes:
        transformers.set_seed(0)
        folder = run.work / f"{run.part}-checkpoint"
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
        entry = dataclasses.replace(entry, checkpoint=str(folder))
    path = entry.onnx(run.work / f"{run.part}{'-small' * run.options.small}.onnx")
    both, alone, fp32 = "bf16, with the plugin", "bf16, without it", "fp32"
    runs = {
        both: _model(run, entry, path, "plugin", precision="bf16", space=run.space),
        alone: _model(run, entry, path, "bf16", precision="bf16", disable_plugins=["dotprod"]),
        fp32: _model(run, entry, path, "fp32", disable_plugins=["dotprod"]),
    }
    latencies = run.race(runs)
    print(f"  {'gain over fp32, without the plugin':44}{latencies[fp32] / latencies[alone]:.2f}")
    run.judge("gain over fp32, with it", latencies[fp32] / latencies[both], MODEL_GAIN)
    similarity = _cosine(runs[both](), runs[fp32]())
    if sizes:
        print(f"  {'cosine similarity to fp32 (random weights)':44}{similarity:.5f}")
    else:
        run.judge("cosine similarity to fp32", similarity, COSINE, 5)


def minilm(run: Run) -> None:
    entry = MODELS["minilm"]
    path = Path(hf_hub_download(entry.published, "onnx/model_quantized.onnx"))
    runs = {
        "metasched": _model(run, entry, path, "int8", space=run.space),
        "ONNX Runtime": peers.model(path, entry.arrays(), run.target.threads),
    }
    ours, theirs = run.race(runs).values()
    similarity = _cosine(*(call() for call in runs.values()))
    print(f"  {'cosine similarity of the two':44}{similarity:.5f}")
    run.judge("speed, over ONNX Runtime's", theirs / ours, 1.0)


def _model(run: Run, entry: Entry, path: Path, name: str, **settings: object) -> partial:
    arrays = entry.arrays()
    shapes = {key: array.shape for key, array in arrays.items()}
    return partial(metasched.load(run.kernel(str(path), name, inputs=shapes, **settings)), **arrays)


def _cosine(*outputs: object) -> float:
    a, b = (np.asarray(x[0] if isinstance(x, tuple) else x, "f8").ravel() for x in outputs)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


PARTS = {
    "matmul-bf16": ("bfloat16", partial(matmul, dtype="bfloat16")),
    "matmul-int8": ("int8", partial(matmul, dtype="int8")),
    "bert-base": ("bfloat16", partial(bert, sizes=None)),
    "bert-large": ("bfloat16", partial(bert, sizes=LARGE)),
    "minilm-int8": ("int8", minilm),
}


def take(run: Run, part: str) -> bool:
    """Prints the part's figures, or why they cannot be taken."""
    dtype, measure = PARTS[part]
    rows = [row for row in INSTRUCTIONS if row.machine == run.target.machine and not row.saturates]
    usable = [row for row in rows if runs_on(row, run.target)]
    run.part, run.row = part, next((row for row in usable if row.right == dtype), None)
    run.is_stand_in = run.row is None
    if run.row:
        print(f"\n{part}, on {run.row.mnemonic}", flush=True)
    else:
        needed = " or ".join(dict.fromkeys(row.feature for row in rows if row.right == dtype))
        print(f"\n{part}: NOT TAKEN. It needs {needed}, which this processor lacks.", flush=True)
        if not run.options.stand_in:
            return False
        run.row = next((row for row in usable if (dtype, row.right) == ("int8", "int16")), None)
        print(f"  A stand-in follows, on {run.row.mnemonic if run.row else 'ordinary arithmetic'}.")
    measure(run)
    return not run.is_stand_in


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    add("--time", type=float, default=300, help="seconds to tune a model; 0 only builds")
    add("--rounds", type=int, default=20, help="of timing, in turns")
    add("--work", type=Path, help="keep the models and the artifacts here")
    add("--stand-in", action="store_true", help="run the parts that lack an instruction, unjudged")
    add("--small", action="store_true", help="try the script out on tiny matmuls and BERTs")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    target = testing.target()
    print(f"{target.device}, {target}, {target.threads} threads, {options.time:.0f} s of tuning")
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options, options.work or Path(scratch), target)
        missing = [part for part in options.parts or PARTS if not take(run, part)]
    print(f"\nnot taken: {', '.join(missing) or 'none'}")
    if run.short:
        sys.exit(f"short of a goal: {'; '.join(run.short)}")


if __name__ == "__main__":
    main()
