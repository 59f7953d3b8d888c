"""Random workloads to learn from, in families. One family can be left out, to judge a model on."""

import random
from collections.abc import Callable

from tvm import te

from metasched import Workload
from metasched.backends import Task
from metasched.searching import estimated_cost

from .draws import Draws
from .pipelines import pairwise, rowwise, scan, stencil
from .products import chain, contraction, convolution, gradient

FAMILIES: dict[str, Callable[[Draws], list[te.Tensor]]] = {
    family.__name__: family
    for family in (contraction, convolution, stencil, pairwise, scan, gradient, rowwise, chain)
}
_MOST_FLOPS, _MOST_BYTES = 1e9, 48e6
"""Larger ones take too long to check."""
_LEAST_COST = 1e7
"""The time of a smaller one is mostly that of the call."""
_COLD_SHARE = 0.3


def generate(family: str, seed: int) -> Workload:
    """The same for the same seed. Its name is the family's and the seed."""
    rng = random.Random(f"{family}/{seed}")
    while True:
        draws = Draws(rng)
        tensors = FAMILIES[family](draws)
        workload = Workload.of(tensors, name=f"{family}/{seed}", constants=draws.constants)
        if draws.typical:
            workload = workload.for_sizes([draws.typical])
        is_modest = workload.flops <= _MOST_FLOPS and workload.nbytes <= _MOST_BYTES
        if is_modest and estimated_cost(Task(workload)) >= _LEAST_COST:
            return workload.cold() if rng.random() < _COLD_SHARE else workload
