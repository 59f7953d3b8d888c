"""When a tensor is better computed than stored. Sizes are in elements."""

GROWTH = 8
"""A tensor of pairs is this many times as large as what it is made of."""
_CHEAP_DEPTH = 256
"""A product with longer sums runs at the peak by itself."""
_CACHED, _UNCACHED, _HUGE = 1 << 20, 1 << 23, 1 << 28


def is_cheap(size: int, depth: int) -> bool:
    return depth <= _CHEAP_DEPTH or size >= _HUGE


def is_worth_repeating(size: int, source: int, depth: int = 1) -> bool:
    """Whether to compute a tensor again, from ones of at most `source`, by sums of `depth` terms."""
    has_grown = size >= source * (2 if size >= _UNCACHED else GROWTH)
    return size >= _CACHED and has_grown and is_cheap(size, depth)
