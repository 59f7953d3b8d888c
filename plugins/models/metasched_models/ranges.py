"""The sizes that a model's open dimensions are tuned for, where the user gives none."""

from collections.abc import Iterable, Mapping, Sequence

from metasched.backends import DEFAULT_RANGE, Argument
from metasched.sizes import names_in

_BATCH = (1, 32)
_IMAGE_BATCH = (1, 8)
_DECODER_BATCH = (1, 1)
_IMAGE_SIDE = (160, 384)
_VOLUME_SIDE = (24, 96)


def default_ranges(
    names: Iterable[str],
    batches: Iterable[str],
    sides: Mapping[str, int],
    *,
    has_images: bool,
    is_decoder: bool = False,
) -> dict[str, tuple[int, int]]:
    """`sides` has the dimensions that windows slide along, and how many such each window has."""
    batch = _DECODER_BATCH if is_decoder else _IMAGE_BATCH if has_images else _BATCH
    ranges = dict.fromkeys(names, DEFAULT_RANGE) | dict.fromkeys(batches, batch)
    return ranges | {name: _VOLUME_SIDE if n > 2 else _IMAGE_SIDE for name, n in sides.items()}


def range_around(size: int) -> tuple[int, int]:
    """For a dimension of which one size has been seen."""
    return max(1, size // 2), 2 * size


def batches_of(inputs: Sequence[Argument]) -> list[str]:
    """The dimensions that lead an input of several, and come nowhere else in one."""
    shapes = [argument.extents for argument in inputs if len(argument.shape) > 1]
    later = names_in(*(extent for shape in shapes for extent in shape[1:]))
    return [name for name in names_in(*(shape[0] for shape in shapes)) if name not in later]
