"""The steps for whole programs. Each times `torch.compile` with metasched beside its peer."""

import statistics
import sys
import time
from functools import partial

import metasched
import versus
from kit import CHECKOUT
from running import Found

GOALS = {"attention": 1.0, "bert": 1.2, "function": 1.5, "call_us": 10}
"""Ratios to the peers. For the functions it is a geometric mean, with none under 0.9."""
DEVICE = "cuda"
_ROUNDS, _CALLS = 7, 20


def attention(_) -> Found:
    function, inputs = _on_device(*_cases().attention())
    return _beside(function, inputs, function, GOALS["attention"])


def function(_, name: str) -> Found:
    import torch

    formula, inputs = _on_device(*_cases().FUNCTIONS[name]())
    return _beside(formula, inputs, torch.compile(formula), GOALS["function"])


def bert(_, batch: int) -> Found:
    """The peer has CUDA graphs, and so cannot be captured: these are times on the host's clock."""
    import torch

    model, inputs = _on_device(*_cases().bert(batch))
    peer = torch.compile(model, mode="reduce-overhead")
    return _beside(model, inputs, peer, GOALS["bert"], is_captured=False)


def tuned_bert(setting, space: str, seconds: float) -> Found:
    """One layer, whose tasks are the whole model's. The two spaces are the paper's experiment."""
    model, inputs = _cases().bert(1, layers=1)
    options = {"space": space, "target": "cuda", "db": setting.db, "output": setting.folder()}
    result = metasched.tune(model, example_inputs=tuple(inputs), time=seconds, **options)
    return Found({"layer_us": round(result.latency_s * 1e6, 1), "trials": result.trials})


def training(_) -> Found:
    """Gradients, with dropout for PyTorch to draw on the GPU."""
    import torch

    model = _cases().encoder(1, 256, 4).requires_grad_().to(DEVICE)
    x = torch.randn(4, 96, 256, device=DEVICE)

    def loss(x):
        return model(x + 0 * torch.nn.functional.dropout(x, 0.5)).sin().mean()

    fast = torch.compile(loss, backend="metasched")
    ours, theirs = (torch.autograd.grad(f(x), list(model.parameters())) for f in (fast, loss))
    error = _error(*(torch.cat([each.flatten() for each in side]) for side in (ours, theirs)))
    report = metasched.explain(fast)
    errors = [str(report)] * bool(report.framework_calls) + ["wrong gradients"] * (not error < 1e-3)
    return Found({"error": error, "graphs": len(report.graphs)}, errors)


def replay(setting) -> Found:
    """An artifact's calls on new arrays, on two streams, and inside the caller's own graph."""
    import torch

    model, folder = _cases().encoder(1, 128, 2).half(), setting.folder()
    xs = [torch.randn(1, 64, 128).half() for _ in range(6)]
    metasched.build(model, example_inputs=(xs[0],), target="cuda", output=folder, db=setting.db)
    kernel, model, xs = metasched.load(folder), model.to(DEVICE), [x.to(DEVICE) for x in xs]
    torch.cuda.synchronize()
    results, stream, graph = [], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for number, x in enumerate(xs):
        with torch.cuda.stream(stream if number % 2 else None):
            results.append(kernel(x))
    given = torch.zeros_like(xs[0])
    with torch.cuda.graph(graph):
        results.append(kernel(given))
    given.copy_(xs[0])
    graph.replay()
    torch.cuda.synchronize()
    error = max(_error(y, model(x)) for y, x in zip(results, [*xs, xs[0]], strict=True))
    start = time.perf_counter()
    for _ in range(_CALLS):
        kernel(given)
    figures = {"error": error, "replays": kernel.replays}
    figures["call_us"] = round((time.perf_counter() - start) / _CALLS * 1e6, 1)
    errors = ["a result is wrong"] * (not error < 1e-2) + ["no call was replayed"] * (
        not kernel.replays
    )
    return Found(figures, errors)


def scaling(setting) -> Found:
    """On the host's processor: MiniLM's shape on each number of cores, beside ONNX Runtime."""
    import onnxruntime
    import torch

    from metasched.runtime import host

    path, x, figures = setting.folder() / "model.onnx", torch.randn(8, 128, 384), {}
    torch.onnx.export(_cases().encoder(6, 384, 12), (x,), path, input_names=["x"], dynamo=False)
    for threads in (n for n in (16, 4, 1) if n <= host.cores()):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        sessions = [
            kind(path, options)
            for kind in (metasched.InferenceSession, onnxruntime.InferenceSession)
        ]
        times = [_wall(partial(each.run, None, {"x": x.numpy()})) for each in sessions]
        figures[f"{threads} threads"] = dict(zip(("us", "peer_us"), times, strict=True))
    return Found(figures)


def _beside(function, inputs, peer, goal: float, *, is_captured: bool = True) -> Found:
    import torch

    fast, start = torch.compile(function, backend="metasched"), time.perf_counter()
    with torch.no_grad():
        error = _error(fast(*inputs), function(*inputs))
        figures = {"build_s": round(time.perf_counter() - start), "error": error}
        calls = [partial(each, *inputs) for each in (fast, peer)]
        if is_captured:
            timers = [versus.timer(torch, [call]) for call in calls]
        else:
            timers = [partial(_wall, call) for call in calls]
        rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    figures |= {"us": round(ours, 1), "peer_us": round(theirs, 1), "ratio": round(theirs / ours, 2)}
    report, most = metasched.explain(fast), 1e-2 if inputs[0].dtype == torch.float16 else 1e-4
    is_compiled = not report.framework_calls and not any(x.fallbacks for x in report.graphs)
    errors = [str(report)] * (not is_compiled) + [f"an error of {error}"] * (not error < most)
    return Found(figures | {"goal": goal}, errors)


def _wall(call) -> float:
    """Microseconds, once all the work has ended."""
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else bool
    for _ in range(2):  # The first round warms up.
        wait()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        wait()
    return round((time.perf_counter() - start) / _CALLS * 1e6, 1)


def _error(actual, expected) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def _on_device(function, inputs):
    return getattr(function, "to", lambda _: function)(DEVICE), [x.to(DEVICE) for x in inputs]


def _cases():
    sys.path.append(str(CHECKOUT / "benchmarks"))
    import gpu_cases

    return gpu_cases
