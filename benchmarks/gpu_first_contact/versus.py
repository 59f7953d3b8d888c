"""Timing built products beside PyTorch's libraries, all in the same way.

Calls are replayed from a CUDA graph, and take turns over enough copies of the weights to overflow
the L2, as a model's weights do. The contenders take turns too, since the GPU's clock drifts.
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import metasched
from products import Product

_BEYOND_L2_BYTES = 100 << 20
_MOST_COPIES = 50
_LEAST_CALLS = 20
_ROUNDS = 9
_MOST_ERROR = 1e-3


def compare(product: Product, artifacts: Sequence[Path]) -> list[float]:
    """The microseconds of each artifact, and last those of the fastest peer."""
    import torch

    torch.backends.cudnn.benchmark = True
    *inputs, result = product.tensors()
    x, w, *bias = (torch.randn([*map(int, t.shape)], device="cuda").half() for t in inputs)
    copies = [w.clone() for _ in range(min(_MOST_COPIES, 1 + _BEYOND_L2_BYTES // w.nbytes))]
    y, contenders = torch.empty([*map(int, result.shape)], device="cuda").half(), []
    exact = product.exact(torch, x, w, *bias)
    for artifact in artifacts:
        kernels = [metasched.load(artifact, constants={"w": own}) for own in copies]
        if not (error := (kernels[0](x, *bias) - exact).norm() / exact.norm()) < _MOST_ERROR:
            raise metasched.WrongResult(f"{product} has a relative error of {error}")
        contenders.append([partial(kernel, x, *bias, out=y) for kernel in kernels])
    contenders += zip(*(product.peers(torch, x, own, *bias) for own in copies), strict=True)
    timers = [timer(torch, calls) for calls in contenders]
    rounds = [[each() for each in timers] for _ in range(_ROUNDS)]
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    return [*times[: len(artifacts)], min(times[len(artifacts) :])]


def timer(torch, calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    count, graph, stream = (
        max(len(calls), _LEAST_CALLS),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
    with torch.cuda.graph(graph, stream=stream):
        for call in itertools.islice(itertools.cycle(calls), count):
            call()

    def microseconds() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # It keeps the GPU busy while the timed one is launched.
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) * 1e3 / count

    return microseconds
