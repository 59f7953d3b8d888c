"""Further entries of a linked model that rounds, through which its check sees the roundings.

They call the same machine code on the same weights, and differ only in where values are kept.
"""

import dataclasses
from collections.abc import Mapping

from metasched import Array
from metasched.backends import Argument

from ..variants import Call, ModelData, Variant


def entries(model: ModelData) -> list[Variant]:
    """All that is linked, with no data: the variants, and then the probes of each that has any."""
    own = [_bare(variant, variant.arguments, variant.calls) for variant in model.variants]
    return own + [probe(v) for v in model.variants if v.guides for probe in (_exposed, _guided)]


def given(variant: Variant, example: int) -> Mapping[str, Array]:
    """The inputs of the guided probe."""
    rounded = variant.guides[example].rounded
    return {**variant.examples[example], **{_given(name): x.value for name, x in rounded.items()}}


def _bare(variant: Variant, arguments: tuple[Argument, ...], calls: tuple[Call, ...]) -> Variant:
    return Variant(arguments, calls, (), sizes=variant.sizes, parameters=variant.parameters)


def _exposed(variant: Variant) -> Variant:
    """Each rounded value is an output, and so shares its memory with no other."""
    own = {argument.name for argument in variant.arguments}
    rounded = (argument for argument in _rounded(variant) if argument.name not in own)
    return _bare(variant, (*variant.arguments, *rounded), variant.calls)


def _guided(variant: Variant) -> Variant:
    """As well, the kernels that read a rounded value get an input in its place."""
    inputs = {
        a.name: dataclasses.replace(a, name=_given(a.name), kind="input") for a in _rounded(variant)
    }
    written: dict[str, str] = {}
    calls = []
    for call in variant.calls:
        operands = tuple(written.get(name, name) for name in call.operands)
        calls.append(dataclasses.replace(call, operands=operands))
        written |= {name: inputs[name].name for name in call.operands if name in inputs}
    return _bare(variant, (*inputs.values(), *_exposed(variant).arguments), tuple(calls))


def _rounded(variant: Variant) -> list[Argument]:
    rounded = variant.guides[0].rounded
    return [
        Argument(name, x.value.dtype.name, x.value.shape, "output") for name, x in rounded.items()
    ]


def _given(name: str) -> str:
    return f"\0given {name}"
