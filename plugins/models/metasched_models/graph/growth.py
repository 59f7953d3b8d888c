"""When a tensor is better computed than stored. Sizes are in elements."""

GROWTH = 8
"""A tensor of pairs is this many times as large as what it is made of."""
_CHEAP_DEPTH = 256
"""A product with longer sums runs at the peak by itself."""
_CACHED, _HUGE = 1 << 20, 1 << 28


def is_cheap(size: float, depth: int) -> bool:
    return depth <= _CHEAP_DEPTH or size >= _HUGE


def is_worth_repeating(size: int, source: int, depth: int = 1) -> bool:
    """Whether to compute a tensor again, from none larger than `source`, in `depth` steps."""
    return size >= max(_CACHED, GROWTH * source) and is_cheap(size, depth)
