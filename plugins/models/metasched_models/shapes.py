"""The shapes to build a model for: from its file, from `--input`, and from the sample inputs."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from metasched import Array, UsageError, unknown
from metasched.backends import Argument, ModelOptions, Ranges
from metasched.sizes import Extent, Requirement, Size, names_in, value_of

from .graph.constraints import nearest_valid
from .graph.nodes import Shape, is_fixed
from .source import DeclaredInput, Source

_USUAL_LENGTH = 128
_USUAL_IMAGE = (1, 3, 224, 224)
_NO_NAME = re.compile(r"[\W\d]*|none|null|unk|unknown|dynamic", re.IGNORECASE)
"""What exporters call every dimension that they do not know, such as Paddle's `?`."""


def choose_shapes(source: Source, options: ModelOptions) -> list[list[Argument]]:
    """The inputs of each graph. Inputs with several shapes go through them in step.

    A dimension that `--input` does not fix stays open. Samples fix it, unless ranges are given.
    """
    names = [declared.name for declared in source.inputs]
    for flag, given in (("--input", options.shapes), ("--sample-inputs", options.samples or {})):
        for name in sorted(given.keys() - names):
            raise UsageError(f"{flag}: {unknown('input', name, names)}")
    count = max(map(len, options.shapes.values()), default=1)
    for name, shapes in options.shapes.items():
        if len(shapes) not in (1, count):
            raise UsageError(
                f"--input: '{name}' has {len(shapes)} shapes, and another input has {count}. "
                f"Give each input one shape or {count}."
            )
    rows = (
        {name: shapes[number % len(shapes)] for name, shapes in options.shapes.items()}
        for number in range(count)
    )
    samples, as_sampled = options.samples or {}, not options.ranges
    variants = list(dict.fromkeys(_inputs(source, row, samples, as_sampled) for row in rows))
    _require_known(
        own_ranges(source, options.ranges),
        source,
        [argument for each in variants for argument in each],
    )
    return list(map(list, variants))


def own_ranges(source: Source, ranges: Ranges) -> Ranges:
    """By our names. A dimension gets another than the model's, if an input has that name too."""
    renamed = {
        dim: names_in(extent)[0]
        for declared in source.inputs
        for dim, extent in zip(declared.dims or (), _extents(source, declared), strict=True)
        if any(dim == each.name for each in source.inputs) and dim not in source.derived
    }
    return {renamed.get(name, name): limits for name, limits in ranges.items()}


def misfit(samples: Mapping[str, Array], inputs: Sequence[Argument]) -> UsageError:
    found = ", ".join(f"{name}={_text(x.shape)}" for name, x in samples.items())
    wanted = ", ".join(f"{argument.name}={_text(argument.extents)}" for argument in inputs)
    return UsageError(f"--sample-inputs holds {found}, and the model takes {wanted}.")


def fits(inputs: Sequence[Argument], samples: Mapping[str, Array]) -> bool:
    return all(a.name in samples and samples[a.name].shape == a.shape for a in inputs)


def with_extents(argument: Argument, extents: Shape) -> Argument:
    """An open one has its `shape` once `Argument.at` has given it one."""
    shape = tuple(n if isinstance(n, int) else 0 for n in extents)
    return dataclasses.replace(argument, shape=shape, dims=None if is_fixed(extents) else extents)


def dimension_names(source: Source, inputs: Sequence[Argument]) -> list[str]:
    """Of the open dimensions. Those that the model itself names well come first."""
    own = {dim for declared in source.inputs for dim in declared.dims or ()}
    names = names_in(*(extent for argument in inputs for extent in argument.extents))
    return sorted(names, key=lambda name: name not in own or not name.isidentifier())


def flags_that_fix(
    source: Source,
    inputs: Sequence[Argument],
    names: Collection[str],
    requirements: Sequence[Requirement] = (),
) -> str:
    """Advice on how to fix the dimensions of these `names`."""
    usual: dict[str, int] = {}
    for argument in inputs:
        for extent, size in zip(argument.extents, _usual(len(argument.shape)), strict=True):
            usual = dict.fromkeys(names_in(extent), size) | usual
    sizes = nearest_valid(usual, [each.size for each in requirements]) or usual
    chosen = [a for a in inputs if not set(names).isdisjoint(names_in(*a.extents))]
    shapes = {argument.name: argument.at(sizes).shape for argument in chosen}
    described = (_describe(declared) for declared in source.inputs if declared.name in shapes)
    return _advice(f"The open dimensions are in {', '.join(described)}.", shapes)


def _advice(problem: str, shapes: Mapping[str, Shape]) -> str:
    flags = (f"--input {shlex.quote(f'{name}={_text(shape)}')}" for name, shape in shapes.items())
    return f"{problem} Fix them to the sizes that you will use, as in:\n  {' '.join(flags)}"


def _usual(rank: int) -> tuple[int, ...]:
    return _USUAL_IMAGE if rank == 4 else (1, *[_USUAL_LENGTH] * (rank - 1))[:rank]


def _inputs(
    source: Source, given: Mapping[str, Shape], samples: Mapping[str, Array], as_sampled: bool
) -> tuple[Argument, ...]:
    named: dict[str, Extent] = {}  # A dimension's name stands for one size in every input.
    for declared in source.inputs:
        if declared.name in given:
            _require_match(declared, given[declared.name])
            for extent, n in zip(_extents(source, declared), given[declared.name], strict=False):
                if isinstance(extent, Size) and (line := extent.linear()):
                    named[line[0]] = (n - line[2]) // line[1]
    inputs, unranked = [], []
    for declared in source.inputs:
        extents = _extents(source, declared)
        sizes = {name: named.get(name, Size.named(name)) for name in names_in(*extents)}
        shape = given.get(declared.name, tuple(value_of(extent, sizes) for extent in extents))
        is_unranked = declared.dims is None and declared.name not in given
        if declared.name in samples and (is_unranked or (as_sampled and not is_fixed(shape))):
            shape = samples[declared.name].shape
            _require_match(declared, shape)
        elif is_unranked:
            unranked.append(declared.name)
        inputs.append(with_extents(Argument(declared.name, declared.dtype, ()), shape))
    if unranked:
        problem = f"{source.path} does not say which dimensions {', '.join(unranked)} has."
        raise UsageError(_advice(problem, dict.fromkeys(unranked, _usual(2))))
    return tuple(inputs)


def _extents(source: Source, declared: DeclaredInput) -> Shape:
    """A dimension with no name is named after its place, as in `input_0`."""
    inputs = {x.name for x in source.inputs}
    dims = {dim for x in source.inputs for dim in x.dims or ()}

    def extent(axis: int, dim: int | str) -> Extent:
        if len(terms := str(dim).split(" + ")) > 1 and dims.issuperset(terms):
            return sum(extent(axis, term) for term in terms)  # Optimum names a mask's length so.
        if isinstance(dim, int) or dim in source.derived:
            return dim if isinstance(dim, int) else source.derived[dim]
        name = f"{_word(declared.name, inputs)}_{axis}" if _NO_NAME.fullmatch(dim) else dim
        while name in inputs or (name != dim and name in dims):
            name += "_"
        return Size.named(name)

    return tuple(extent(axis, dim) for axis, dim in enumerate(declared.dims or ()))


def _word(name: str, names: Collection[str]) -> str:
    """Fit for a command line, unless that would make it the same as another of the `names`."""
    word, *others = (re.sub(r"\W", "_", each) for each in (name, *names))
    return word if others.count(word) == 1 else name


def _require_known(ranges: Collection[str], source: Source, inputs: Sequence[Argument]) -> None:
    names = dimension_names(source, inputs)
    for name in sorted(set(ranges).difference(names)):
        if any(name in names_in(*_extents(source, declared)) for declared in source.inputs):
            raise UsageError(
                f"--dim {name}: --input has fixed that dimension. Give one of the two."
            )
        if not names:
            raise UsageError(f"--dim {name}: {source.path} has no open dimension.")
        raise UsageError(f"--dim: {unknown('dimension', name, names)}")


def _require_match(declared: DeclaredInput, shape: Shape) -> None:
    dims = shape if declared.dims is None else declared.dims
    pairs = zip(dims, shape, strict=False)
    if len(dims) != len(shape) or any(isinstance(dim, int) and dim != n for dim, n in pairs):
        raise UsageError(f"the shape {_text(shape)} does not fit the input {_describe(declared)}.")


def _describe(declared: DeclaredInput) -> str:
    dims = ("...",) if declared.dims is None else declared.dims
    return f"{declared.name}[{', '.join(str(dim) or '?' for dim in dims)}]"


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
