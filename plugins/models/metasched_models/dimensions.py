"""How the dimensions on the two sides of a reshape correspond."""

from collections.abc import Collection, Sequence

from .graph import Shape

Group = tuple[list[int], list[int]]


def groups(old: Shape, new: Shape) -> list[Group]:
    """The shortest runs of dimensions that hold the same elements. Those of 1 are in none.

    (6, 1, 20) and (2, 3, 20) give ([0], [0, 1]) and ([2], [2]).
    """
    left, right = ([dim for dim, n in enumerate(shape) if n > 1] for shape in (old, new))
    found: list[Group] = []
    left_size = right_size = 1
    while left or right:
        if left_size == right_size:
            found.append(([], []))
        if left_size <= right_size:
            found[-1][0].append(left.pop(0))
            left_size *= old[found[-1][0][-1]]
        else:
            found[-1][1].append(right.pop(0))
            right_size *= new[found[-1][1][-1]]
    return found


def counterparts(dims: Collection[int], old: Shape, new: Shape) -> list[int] | None:
    """The dimensions of `new` that hold just what `dims` of `old` hold, if there are such."""
    touched = [(a, b) for a, b in groups(old, new) if any(dim in dims for dim in a)]
    is_whole = all(dim in dims for a, _ in touched for dim in a)
    return [dim for _, b in touched for dim in b] if is_whole else None


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(values: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(values[dim] for dim in order)
