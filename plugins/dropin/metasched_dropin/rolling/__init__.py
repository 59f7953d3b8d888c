"""Rolling unrolled Python loops up again. `loops` finds them, and `rows` reads their indexing."""

from typing import Any


def roll_loops(module: Any) -> bool:
    """Turn the unrolled Python loops of a `torch.fx.GraphModule` into PyTorch's `scan`, in place.

    Its nodes need the fake values that tracing gives them. Returns whether it had such a loop.
    """
    from . import loops

    return loops.roll_loops(module)
