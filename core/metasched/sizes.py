"""For authors of plugins: arithmetic on the sizes that are known only at run time."""

from metasched_runtime.sizes import (
    Extent,
    Requirement,
    Size,
    Undecided,
    as_tree,
    bounds,
    from_tree,
    maximum,
    minimum,
    names_in,
    value_of,
)

__all__ = [
    "Extent",
    "Requirement",
    "Size",
    "Undecided",
    "as_tree",
    "bounds",
    "from_tree",
    "maximum",
    "minimum",
    "names_in",
    "value_of",
]
