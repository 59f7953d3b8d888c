"""The values of a model's open dimensions that it is tuned for, and those that it is checked on."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from metasched import Array
from metasched.backends import Ranges, Signature, Sizes, sub_ranges
from metasched.sizes import Extent, Size, bounds, names_in, value_of

from .graph.constraints import nearest_valid
from .graph.nodes import Conv, MatMul, Node, Pool, Take, is_fixed, open_sizes
from .importing import Imported
from .ranges import batches_of, default_ranges
from .shapes import fits

_LEAST = (1, 1, 1)
_SMALL = (3, 7, 5)
_AWKWARD = (_LEAST, _SMALL, (2, 17, 15), (1, 67, 63))
"""A batch, and then sizes for the other dimensions to take in turn."""
_IMAGE_MARGIN = 30
"""Strides would leave a single pixel of a small image."""
_MOST_CHECKED = 1 << 14
_MOST_ZEROS = 3
_PROMPT = 48


@dataclass(frozen=True)
class Band:
    """A sub-range that gets kernels."""

    sizes: Sizes
    """Typical of it."""
    serves: Size | None = None


def bands(model: Imported, given: Ranges) -> list[Band]:
    """From the least work to the most. None, if no sizes meet the model's requirements."""
    if not model.names:
        return [Band({})]
    ranges = _ranges(model, given)
    rows = _heaviest_rows(model, ranges)
    # An empty tensor would leave its kernels nothing to be timed on.
    extents = [extent - 1 for extent in model.extents]
    found: list[Band] = []
    for sub_range in sub_ranges(rows, ranges):
        # The last has no end, and its large sizes would make the check slow.
        wanted = sub_range.at(0.25 if sub_range.serves is None and found else 0.5)
        sizes = _valid(model, wanted, extents) or _valid(model, wanted)
        if sizes is None or any(_serves(earlier, sizes) for earlier in found):
            continue
        if _serves(band := Band(sizes, sub_range.serves), sizes) or sub_range.serves is None:
            found.append(band)
    # One with nearly the work of the next would get the same kernels.
    work = [*(value_of(rows, band.sizes) for band in found), math.inf]
    found = [band for n, band in enumerate(found) if 2 * work[n] <= work[n + 1]]
    if model.is_step:  # Only the length of its caches varies.
        return found[-1:]
    has_step = bool(row_names(model, given)) and len(found) > 1
    return [band for band in found if not has_step or value_of(rows, band.sizes) > 1]


def row_names(model: Imported, given: Ranges) -> list[str]:
    """The dimensions that are all 1 in a decoder's step, or none if its ranges rule that out."""
    ranges = _ranges(model, given)
    names = names_in(_heaviest_rows(model, ranges))
    lengths = names_in(*(model.outputs[cache.present].inputs[0].shape[0] for cache in model.caches))
    is_apart = model.caches and set(names).isdisjoint(lengths)
    return (
        names if is_apart and all(ranges[name][0] <= 1 <= ranges[name][1] for name in names) else []
    )


def prompt_sizes(model: Imported) -> Sizes | None:
    """For a decoder: of a short first call, with empty caches."""
    if not model.caches:
        return None
    pasts, tails = zip(*(model.outputs[x.present].inputs for x in model.caches), strict=True)
    wanted = dict.fromkeys(model.names, _PROMPT) | dict.fromkeys(_batches(model), 1)
    sizes = _valid(model, wanted | dict.fromkeys(names_in(*(x.shape[0] for x in pasts)), 0))
    return sizes if sizes and all(value_of(x.size, sizes) for x in tails) else None


def serving(shipped: list[Band], sizes: Sizes) -> int:
    """The position of the band that a call of these sizes takes."""
    return next((n for n, band in enumerate(shipped) if _serves(band, sizes)), len(shipped) - 1)


def _serves(band: Band, sizes: Sizes) -> bool:
    return band.serves is None or value_of(band.serves, sizes) >= 0


def awkward_sizes(model: Imported, *, few: bool = False) -> list[Sizes]:
    """Small ones that tiles do not suit, and then some with a zero."""
    batches, sides = _batches(model), _image_sides(model)
    others = [name for name in model.names if name not in batches]

    def following(pattern: tuple[int, ...]) -> dict[str, int]:
        sizes = dict.fromkeys(model.names, pattern[0])
        for turn, name in enumerate(others):
            margin = _IMAGE_MARGIN * (name in sides and pattern == _SMALL)
            sizes[name] = pattern[1 + turn % 2] + margin
        while math.prod(sizes.values()) > _MOST_CHECKED:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        return sizes

    found = [_valid(model, following(x)) for x in ((_LEAST, _SMALL) if few else _AWKWARD)]
    zeros = (_valid(model, following(_SMALL) | {name: 0}) for name in model.names)
    found += [sizes for sizes in zeros if sizes and 0 in sizes.values()][:_MOST_ZEROS]
    distinct = {tuple(sizes.values()): sizes for sizes in found if sizes}
    return [sizes for sizes in distinct.values() if not _looks_up_nothing(model, sizes)]


def telling_sizes(model: Imported, checked: Sequence[Sizes]) -> list[Sizes]:
    """Small ones that show what `checked` do not, such as the edge of a window."""
    found: list[Sizes] = []
    for margin in model.advice.margins:
        if all(value_of(margin, sizes) < 0 for sizes in (*checked, *found)):
            found += filter(None, [_valid(model, dict.fromkeys(model.names, 1), [margin])])
    return found


def _looks_up_nothing(model: Imported, sizes: Sizes) -> bool:
    """No index is valid for an empty table."""
    return any(
        value_of(x.inputs[0].shape[x.op.axis], sizes) == 0 and value_of(x.inputs[1].size, sizes)
        for x in model.nodes
        if isinstance(x.op, Take)
    )


def sizes_of(model: Imported, samples: Mapping[str, Array]) -> Sizes | None:
    """None unless the model takes these inputs."""
    shapes = {name: x.shape for name, x in samples.items()}
    if any(a.name not in shapes or len(shapes[a.name]) != len(a.shape) for a in model.inputs):
        return None
    origins = Signature(tuple(model.inputs)).origins
    sizes = {
        name: (shapes[at.argument.name][at.axis] - at.offset) // at.scale
        for name, at in ((name, origins[name]) for name in model.names)
    }
    margins = (value_of(each.size, sizes) for each in model.requirements)
    is_valid = min((*sizes.values(), *margins), default=0) >= 0
    return sizes if is_valid and fits([a.at(sizes) for a in model.inputs], samples) else None


def rows_of(product: Node) -> Extent:
    """Of a matmul or a convolution."""
    return math.prod(product.shape[:-1])


def _valid(model: Imported, wanted: Sizes, margins: Iterable[Extent] = ()) -> Sizes | None:
    return nearest_valid(wanted, [*(each.size for each in model.requirements), *margins])


def _ranges(model: Imported, given: Ranges) -> Ranges:
    ranges = default_ranges(
        model.names,
        _batches(model),
        _image_sides(model),
        has_images=any(_windows(model)),
        is_decoder=bool(model.caches),
    )
    for name, (low, high) in ranges.items():
        least, most = bounds(model.dimensions[name])
        if least > high or most < low:  # The usual sizes are all impossible.
            ranges[name] = (int(least), 4 * int(least)) if least > high else (1, int(most))
    # A dimension that is pinned to another passes its range on, unless that has one too.
    for name in sorted(given.keys() & model.dimensions.keys(), key=model.names.__contains__):
        if isinstance(size := model.dimensions[name], Size) and (line := size.linear()):
            other, scale, offset = line
            low, high = sorted((end - offset) // scale for end in given[name])
            ranges[other] = low, high

    def clipped(name: str, end: int) -> int:
        least, most = bounds(model.dimensions[name])
        return int(min(max(end, least), most))

    return {name: (clipped(name, low), clipped(name, high)) for name, (low, high) in ranges.items()}


def _batches(model: Imported) -> list[str]:
    pasts = {cache.past for cache in model.caches}
    return batches_of([argument for argument in model.inputs if argument.name not in pasts])


def _windows(model: Imported) -> Iterator[Node]:
    return (x for x in model.nodes if isinstance(x.op, Conv | Pool) and x.rank > 3)


def _image_sides(model: Imported) -> dict[str, int]:
    """The dimensions that windows slide along, and the number of such that each window has."""
    return {name: x.rank - 2 for x in _windows(model) for name in names_in(*x.shape[1:-1])}


def _heaviest_rows(model: Imported, ranges: Ranges) -> Extent:
    middle = {name: max(1, math.isqrt(max(low, 1) * high)) for name, (low, high) in ranges.items()}

    def work(x: Node) -> int:
        weights = x.inputs[1].shape
        depth = math.prod(weights[:-1] if isinstance(x.op, Conv) else weights[-2:-1])
        return int(value_of(x.size * depth, middle))

    products = [x for x in model.nodes if isinstance(x.op, MatMul | Conv) and open_sizes(x)]
    # One with weights streams them from memory for few rows, which is what sub-ranges are for.
    heaviest = max(
        (x for x in products if not is_fixed([rows_of(x)])),
        key=lambda x: (x.inputs[1].is_parameter, work(x)),
        default=None,
    )
    return rows_of(heaviest) if heaviest else math.prod(map(Size.named, model.names))
