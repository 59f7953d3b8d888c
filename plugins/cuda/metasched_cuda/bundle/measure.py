"""Compile, check and time the programs in this folder, and write results.json beside them.

    python3 measure.py [--sanitize]

It needs Python 3.10, nvcc and a GPU. Each program runs in a process of its own, so a fault spoils
no other. With --sanitize, those that pass also run under compute-sanitizer."""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import math
import operator
import os
import re
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from ..library import STRUCT_FORMATS, CudaError, Library, MachineFault
else:
    from library import STRUCT_FORMATS, CudaError, Library, MachineFault

FORMAT = 1
MANIFEST, CASES, RESULTS = "bundle.json", "cases.zip", "results.json"
REFERENCE, CUBLAS = "reference", "cublas"

_HERE = Path(__file__).absolute().parent
_PATIENCE_S = 300
_ROUNDS, _ROUND_S = 7, 0.02
_POISONS = (b"\xff", b"\x5a")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_MACHINE_FAULT = 3  # A child's exit code.

Outcome = dict[str, Any]
"""`latency_s`, or the `cause` and `detail` of a failure."""


def main(is_sanitized: bool) -> None:
    nvcc, sanitizer = _tool("nvcc"), is_sanitized and _tool("compute-sanitizer")
    text = (_HERE / MANIFEST).read_bytes()
    manifest = json.loads(text)
    names = list(manifest["programs"])
    with tempfile.TemporaryDirectory() as scratch:
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # All of it before any timing.
            refusals = list(pool.map(lambda x: _compile(nvcc, x, scratch), names))
        reference = refusals[0] or _in_child("trial", [REFERENCE], scratch)
        if "cause" in reference:
            sys.exit(f"the reference program failed. Is there a GPU?\n{reference['detail']}")
        if reference["arch"] != manifest["arch"]:
            sys.exit(f"this GPU is {reference['arch']}. Write the bundle again for that target.")
        results = {"format": FORMAT, "bundle": hashlib.sha256(text).hexdigest(), **reference}
        outcomes = results["outcomes"] = {}
        for name, refusal in zip(names[1:], refusals[1:], strict=True):
            outcomes[name] = refusal or _in_child("trial", [name], scratch)
            print(name, json.dumps(outcomes[name])[:200], flush=True)
            (_HERE / RESULTS).write_text(json.dumps(results, indent=1))
        for tool in _SANITIZERS if sanitizer else ():
            passed = [name for name in outcomes if name != CUBLAS and "cause" not in outcomes[name]]
            faults = _sanitize([str(sanitizer), f"--tool={tool}"], passed, scratch)
            print(f"{tool}: {len(faults)} of {len(passed)} programs have faults", flush=True)
            outcomes.update(faults)
            (_HERE / RESULTS).write_text(json.dumps(results, indent=1))
    print(f"Copy {RESULTS} back into the bundle, and run: metasched bundle --import DIR")


def _tool(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=f"{os.environ.get('CUDA_HOME')}/bin")
    return found or sys.exit(f"{name} is not on PATH or under CUDA_HOME.")


def _compile(nvcc: str, name: str, scratch: str) -> Outcome | None:
    # Each file's head says how to build it.
    architecture = (_HERE / f"{name}.cu").read_text().partition("//   nvcc ")[2].split()[0]
    command = [nvcc, architecture, "-shared", "-Xcompiler=-fPIC", "-Xptxas=-v"]
    if name == CUBLAS:  # The loader may not know where the toolkit is.
        command += ["-lcublas", f"-Xlinker=-rpath={Path(nvcc).resolve().parents[1] / 'lib64'}"]
    command += ["-o", f"{scratch}/{name}.so", f"{_HERE / name}.cu"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        return {"cause": "compile", "detail": done.stdout[-2000:]}
    if name != REFERENCE and re.search(r"\b[1-9]\d* bytes spill stores", done.stdout):
        return {"cause": "rejected", "detail": "nvcc: a kernel spills registers"}
    return None


def _sanitize(sanitizer: list[str], names: list[str], scratch: str) -> dict[str, Outcome]:
    """The failures. A sanitizer is slow to start, so programs run alone only if one has a fault."""
    prefix = [*sanitizer, "--error-exitcode=1"]
    if not names or not _in_child("run", names, scratch, prefix):
        return {}
    if failure := _in_child("run", [REFERENCE], scratch, prefix):
        sys.exit(f"compute-sanitizer fails on the reference program too.\n{failure['detail']}")
    outcomes = {name: _in_child("run", [name], scratch, prefix) for name in names}
    return {name: failure for name, failure in outcomes.items() if failure}


def _in_child(job: str, names: list[str], scratch: str, prefix: Sequence[str] = ()) -> Outcome:
    command = [*prefix, sys.executable, __file__, "--child", job, scratch, *names]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE_S)
    except subprocess.TimeoutExpired:
        return {"cause": "timeout", "detail": f"stopped after {_PATIENCE_S} s"}
    if done.returncode == _MACHINE_FAULT:
        sys.exit(f"the GPU or its driver failed, and no program is to blame.\n{done.stderr}")
    if done.returncode:
        detail = done.stdout[:2000] + done.stderr[-2000:]  # A sanitizer reports on stdout.
        return {"cause": "crash", "detail": detail or f"exit {done.returncode}"}
    return json.loads(done.stdout) if job == "trial" else {}


def _child(job: str, scratch: str, *names: str) -> None:
    manifest = json.loads((_HERE / MANIFEST).read_bytes())
    try:
        for name in names:
            library = Library(Path(scratch, f"{name}.so"))
            if job == "trial":
                print(json.dumps(_trial(library, manifest, name, Path(scratch))))
            else:
                library.call("run", _arguments(library, manifest, manifest["programs"][name], 0)[0])
    except CudaError as fault:
        print(fault, file=sys.stderr)
        sys.exit(_MACHINE_FAULT if isinstance(fault, MachineFault) else 1)


def _trial(library: Library, manifest: Any, name: str, scratch: Path) -> Outcome:
    """The reference only shows that the machine works. Another program is checked and timed."""
    program, latency = manifest["programs"][name], None
    outputs = [(n, a) for n, a in enumerate(manifest["arguments"]) if a["kind"] == "output"]
    for case in reversed(range(len(manifest["cases"]))):  # Real numbers last, for the timing.
        arguments, inputs = _arguments(library, manifest, program, case)
        library.call("run", arguments)
        for label, buffer, before in inputs:
            library.download(buffer, now := bytearray(len(before)))
            if now != before:
                return {"cause": "wrong", "detail": f"the kernel wrote to its input '{label}'"}
        if name == REFERENCE:
            device = library.device()
            return {"device": device.name, "arch": "sm_{}{}".format(*device.compute_capability)}
        for is_timed in (False, True) if case == 0 else (False,):
            latency = _time(library, arguments) if is_timed else None
            for (n, output), buffer in zip(outputs, arguments[-len(outputs) :], strict=True):
                library.download(buffer, actual := bytearray(output["nbytes"]))
                member = f"{case}/{n}/{float(program['error'])}"
                passed = scratch / hashlib.sha256(member.encode() + actual).hexdigest()
                if passed.exists():  # Programs that sum in the same order give the same bits.
                    continue
                limits = numbers(_member(member), manifest["cases"][case][n])
                if wrong := count_outside(numbers(bytes(actual), output["dtype"]), limits):
                    detail = f"{wrong} elements of '{output['name']}' differ from the reference's"
                    return {"cause": "wrong", "detail": detail}
                passed.touch()
    return {"latency_s": latency}


def _member(name: str) -> bytes:
    with zipfile.ZipFile(_HERE / CASES) as archive:
        return archive.read(name)


def _arguments(
    library: Library, manifest: Any, program: Any, case: int
) -> tuple[list[Any], list[tuple[str, Any, bytes]]]:
    """What `run` takes, with the constants prepared. And each input's name, buffer and content."""
    inputs = []
    values: dict[str, list[Any]] = {"constant": [], "input": [], "output": []}
    for n, argument in enumerate(manifest["arguments"]):
        kind = argument["kind"]
        if argument["is_scalar"]:
            values[kind].append(manifest["cases"][case][n])
            continue
        content = (
            _POISONS[case] * argument["nbytes"] if kind == "output" else _member(f"{case}/{n}")
        )
        values[kind].append(buffer := library.upload(content))
        if kind != "output":
            inputs.append((argument["name"], buffer, content))
    if packed := [library.allocate(nbytes) for nbytes in program["packed"]]:
        library.call("prepare", values["constant"] + packed)
    kept = [values["constant"][position] for position in program["kept"]]
    return kept + packed + values["input"] + values["output"], inputs


def _time(library: Library, arguments: list[Any]) -> float:
    calls = min(10_000, math.ceil(_ROUND_S / max(library.time("run", arguments, 3), 1e-9)))
    return statistics.median(library.time("run", arguments, calls) for _ in range(_ROUNDS))


def count_outside(actual: Sequence[float], limits: Sequence[float]) -> int:
    """`limits` has each element's least value, and then each one's greatest. NaN demands NaN."""
    lows, highs = limits[: len(actual)], limits[len(actual) :]
    # Without a loop in Python, this passes over those that lie within.
    is_within = map(operator.and_, map(operator.le, lows, actual), map(operator.le, actual, highs))
    outside = itertools.compress(zip(actual, lows, strict=True), map(operator.not_, is_within))
    return sum(not (math.isnan(x) and math.isnan(low)) for x, low in outside)


def numbers(data: bytes, dtype: str) -> Sequence[float]:
    if dtype == "bfloat16":  # The upper half of a float32.
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[0::2], data[1::2]
        data, dtype = bytes(wide), "float32"
    code = STRUCT_FORMATS[dtype]
    return struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check and time this folder's programs.")
    parser.add_argument("--sanitize", action="store_true", help="also use compute-sanitizer")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _child(*options.child)
    else:
        main(options.sanitize)
