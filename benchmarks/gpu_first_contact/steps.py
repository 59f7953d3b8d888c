"""What first contact does, the most telling first. Each step runs in a child process."""

import contextlib
import importlib
import itertools
import json
import multiprocessing
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import metasched
import programs
import versus
from kit import CHECKOUT
from metasched_runtime.quick_import import without_torch
from products import TABLE, TUNED, Product
from running import Found, Step

SPACES = sorted(path.stem for path in CHECKOUT.glob("spaces/cuda*.yaml"))
FASTEST = "cuda-tensorcore"
FUNCTIONS = [
    *("gaussian_sum", "harris", "blur", "lennard_jones", "causal_attention"),
    *("linear_cross_entropy", "manhattan", "swiglu"),
]
LIBRARIES = ("torch", "cupy")
DENSE, TINY = (1024, 4096, 1024), (16, 32, 16)
"""m, n and k of float16 matmuls. The first is BERT-large's."""
CHECKED = [
    "dense:m=200,n=136,k=264,act=relu,dtype=float16",
    "conv2d:h=14,w=14,ci=16,co=32,k=3,pad=1,dtype=float16",
    "conv2d:n=2,h=15,w=15,ci=64,co=72,k=3,stride=2,pad=1,dtype=float16",
    "dense:m=1..300,n=256,k=2048,act=gelu,dtype=float16",
    "matmul:m=96,n=160,k=208,dtype=int8",
    "batch_matmul:b=4,m=64,n=64,k=64,dtype=bfloat16",
    "softmax:m=20..40,n=100..300",
]
"""The first also runs under compute-sanitizer."""
MODEL = """<ir_version: 10, opset_import: ["": 17]>
    net (int64[64] ids) => (float16[64, 128] y) {
        x = Gather(table, ids)  h = MatMul(x, up)  r = Relu(h)
        d = MatMul(r, down)  s = Add(d, x)  y = LayerNormalization(s, scale)
    }"""
SMALL_MODEL = """<ir_version: 10, opset_import: ["": 17]>
    net (int64[64] ids) => (float16[64, 128] y) { y = Gather(table, ids) }"""
WEIGHTS = {"table": (100, 128), "up": (128, 512), "down": (512, 128), "scale": (128,)}
_BUILDS_AT_ONCE = 5


@dataclass(frozen=True)
class Setting:
    db: Path
    scratch: Path
    is_small: bool

    def count(self, usual: int) -> int:
        return 1 if self.is_small else usual

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))


def plan(setting: Setting) -> list[Step]:
    def step(name, seconds, function, *arguments, **options) -> Step:
        return Step(name, seconds, partial(_start, function, setting, *arguments), **options)

    spaces, first, checked, table, tuned_too = SPACES, _matmul(DENSE), CHECKED, TABLE, TUNED
    if setting.is_small:
        spaces, first, checked, table, tuned_too = [FASTEST], _matmul(TINY), [_matmul(TINY)], [], []
    on_torch = {"needs": "torch", "holds_gpu": True}
    return [
        step("machine", 30, machine),
        step("torch: replay", 90, programs.replay, **on_torch),
        step("torch: attention", 150, programs.attention, **on_torch),
        step("torch: bert 1x128", 240, programs.bert, 1, **on_torch),
        *(step(f"torch: function {x}", 80, programs.function, x, **on_torch) for x in FUNCTIONS),
        step("torch: training", 120, programs.training, **on_torch),
        step("torch: bert 8x128", 240, programs.bert, 8, **on_torch),
        *(
            step(f"torch: tune bert in {x}", 200, programs.tuned_bert, x, 120, needs="torch")
            for x in SPACES
        ),
        step("torch: scaling on the CPU", 120, programs.scaling, needs="torch"),
        step("model", 100, model, needs="onnxruntime", holds_gpu=True),
        *(step(f"check {w} in {s}", 50, check, w, s) for w in checked for s in spaces),
        step("table: build", 150, defaults, table),
        step("table: time what was built", 90, libraries, table, **on_torch),
        *(step(f"sanitize {s}", 80, bundle, checked[0], s, 6, "--sanitize") for s in spaces),
        *(step(f"arrays of {x}", 50, arrays, x, needs=x, holds_gpu=True) for x in LIBRARIES),
        *(step(f"sample {first} in {space}", 80, tune, first, space, 17) for space in spaces),
        *(step(f"table: tune {product}", 70, tuned, product, 40) for product in tuned_too),
        step("table: time what was tuned", 60, libraries, tuned_too, **on_torch),
    ]


def machine(_: Setting) -> Found:
    from metasched_cuda import driver, nvcc

    gpu, version = driver.local_gpu(), subprocess.check_output([nvcc.require_nvcc(), "--version"])
    figures = {"GPU": str(gpu), "nvcc": version.decode().splitlines()[-1]}
    figures["Python"] = platform.python_version()
    return Found(figures, [] if gpu else [f"this machine has {driver.absence()}"])


def tune(setting: Setting, workload: str, space: str, trials: int) -> Found:
    """The default and random samples, through the measurer, the final and the export."""
    from metasched.searching import Store, Study, stored_trials, study_summaries

    options = {"space": space, "target": "cuda", "db": setting.db, "output": setting.folder()}
    result = metasched.tune(workload, trials=setting.count(trials), strategy="random", **options)
    with contextlib.closing(Store(setting.db)) as store:
        latest = study_summaries(store)[0]
        found = [t for t in stored_trials(Study(store, latest.id)) if t.fingerprint != "untuned"]
    default, *samples = (t.cause or _microseconds(t.latency_s) for t in found)
    figures = {"default_us": default, "samples_us": samples}
    figures |= {"best_us": _microseconds(result.latency_s), "warnings": result.warnings}
    return Found(figures, [f"{t.cause}: {t.detail}" for t in found if _is_fault(t.cause)])


def check(setting: Setting, workload: str, space: str) -> Found:
    """Seeded samples, compared on the GPU with what the processor makes of the workload."""
    result = metasched.sample(workload, setting.count(8), check=True, space=space, target="cuda")
    failures = [(n, sample.failure) for n, sample in enumerate(result.samples) if sample.failure]
    errors = [f"sample {n}: {failure}" for n, failure in failures if _is_fault(failure.cause)]
    figures = {"sampled": result.sampled, "correct": result.correct, "on": result.checked_on}
    return Found(figures, errors if errors or result.correct else ["every sample was rejected"])


def bundle(setting: Setting, workload: str, space: str, count: int, *flags: str) -> Found:
    """The default, samples and, for a matmul, cuBLAS: on the same inputs, with the same timer."""
    from metasched_cuda.bundle.results import import_results
    from metasched_cuda.bundle.write import write_bundle

    folder = setting.folder()
    write_bundle(workload, folder, setting.count(count), seed=0, space=space, target="cuda")
    command = [sys.executable, folder / "measure.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    errors = [done.stderr] if done.returncode else []
    if not (folder / "results.json").exists():
        return Found({}, errors)
    import_results(folder, setting.db)
    figures = {}
    for name, outcome in json.loads((folder / "results.json").read_text())["outcomes"].items():
        figures[f"{name}_us"] = outcome.get("cause") or _microseconds(outcome["latency_s"])
        if _is_fault(outcome.get("cause")):
            errors.append(f"{name}: {outcome['detail']}")
    return Found(figures, errors)


def model(setting: Setting) -> Found:
    """Tuning compares the model with ONNX Runtime. So does this, after loading it."""
    import onnx
    import onnxruntime

    rng, folder, path = np.random.default_rng(0), setting.folder(), setting.folder() / "net.onnx"
    net = onnx.parser.parse_model(text := SMALL_MODEL if setting.is_small else MODEL)
    for name in (name for name in WEIGHTS if name in text):
        weight = rng.normal(0, 0.1, WEIGHTS[name]).astype("float16")
        net.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(net, path)
    options = {"space": FASTEST, "target": "cuda", "db": setting.db, "output": folder}
    result = metasched.tune(path, trials=setting.count(12), **options)
    errors = [f"{n} trials: {cause}" for cause, n in result.failures.items() if _is_fault(cause)]
    ids = rng.integers(100, size=64)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"ids": ids})
    if not np.allclose(metasched.load(folder)(ids), expected, atol=0.01 * np.ptp(expected)):
        errors.append("the loaded model differs from ONNX Runtime")
    figures = {"latency_us": _microseconds(result.latency_s), "error": result.relative_error}
    return Found(figures | {"warnings": result.warnings}, errors)


def arrays(setting: Setting, name: str) -> Found:
    """A chain of calls on that library's arrays and on its own stream, against calls on NumPy's."""
    folder, size = setting.folder(), 16 if setting.is_small else 512
    spec = f"matmul:m={size},n={size},k={size}"
    metasched.build(spec, output=folder, target="cuda", constants=["b"], db=setting.db)
    library, rng = importlib.import_module(name), np.random.default_rng(0)
    if name == "torch":
        stream = library.cuda.stream(library.cuda.Stream())
        to_gpu, to_host = partial(library.tensor, device="cuda"), lambda x: x.cpu().numpy()
    else:
        stream = library.cuda.Stream(non_blocking=True)
        to_gpu, to_host = library.asarray, lambda x: x.get()
    # Each call permutes the columns, so one that is lost or out of order shows.
    a, order = rng.standard_normal((size, size), "float32"), rng.permutation(size)
    expected, calls = a, setting.count(200)
    for _ in range(calls + 1):
        expected = expected[:, order]
    figures, errors = {}, []
    with stream:
        b = to_gpu(np.eye(size, dtype="float32")[:, order].copy())
        kernel = metasched.load(folder, constants={"b": b})
        for place, x, fetch in (("gpu", to_gpu(a), to_host), ("host", a, np.asarray)):
            fetch(x := kernel(x))
            start = time.perf_counter()
            for _ in range(calls):
                x = kernel(x)
            x = fetch(x)
            figures[f"{place}_call_us"] = _microseconds((time.perf_counter() - start) / calls)
            errors += [] if np.array_equal(x, expected) else [f"wrong, with arrays on the {place}"]
    return Found(figures, errors)


def defaults(setting: Setting, chosen: list[Product]) -> Found:
    """What `build` makes of each with no records, for `libraries`."""
    with ProcessPoolExecutor(_BUILDS_AT_ONCE, multiprocessing.get_context("spawn")) as pool:
        warnings = pool.map(partial(_start, _build, setting), chosen)
        return Found({"built": len(chosen)}, [*itertools.chain.from_iterable(warnings)])


def _build(setting: Setting, product: Product) -> list[str]:
    options = {"space": FASTEST, "target": "cuda", "db": setting.folder() / "empty.db"}
    output = setting.scratch / f"build {product}"
    return metasched.build(_workload(product), output=output, **options).warnings


def _workload(product: Product) -> metasched.Workload:
    """With its weights out of the L2, as in a model."""
    return metasched.Workload.of(product.tensors(), name=str(product), constants=["w"]).cold()


def tuned(setting: Setting, product: Product, seconds: float) -> Found:
    """For `libraries` too."""
    options = {"space": FASTEST, "target": "cuda", "db": setting.db, "time": seconds}
    output = setting.scratch / f"tune {product}"
    result = metasched.tune(_workload(product), output=output, **options)
    errors = [f"{n} trials: {cause}" for cause, n in result.failures.items() if _is_fault(cause)]
    return Found({"trials": result.trials, "us": _microseconds(result.latency_s)}, errors)


def libraries(setting: Setting, chosen: list[Product]) -> Found:
    """Whatever the earlier steps have built or tuned, beside cuBLAS or cuDNN."""
    figures = {}
    for product in chosen:
        found = {way: setting.scratch / f"{way} {product}" for way in ("build", "tune")}
        if found := {way: folder for way, folder in found.items() if folder.exists()}:
            times = versus.compare(product, list(found.values()))
            figures[str(product)] = dict(
                zip([*found, "peer"], np.round(times, 2).tolist(), strict=True)
            )
    return Found(figures)


def _start(function, *arguments) -> Found:
    with without_torch():
        importlib.import_module("tvm")
    return function(*arguments)


def _matmul(shape: tuple[int, int, int]) -> str:
    return "matmul:m={},n={},k={},dtype=float16".format(*shape)


def _is_fault(cause: str | None) -> bool:
    """A sample that is over a limit is in order."""
    return cause not in (None, "rejected")


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 1)
