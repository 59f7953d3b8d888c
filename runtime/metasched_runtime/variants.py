"""A loaded model that has kernels for several shapes, or for several ranges of them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from metasched_runtime.decoder import Decoder
from metasched_runtime.errors import UsageError
from metasched_runtime.kernel import REMEMBERED_SHAPES, Kernel, by_name
from metasched_runtime.resolving import Resolved, Shape


class Variants(Kernel):
    """Calls the variant that the inputs' shapes fit.

    `inputs` and `outputs` are those of the first with the most open sizes.
    """

    def __init__(self, variants: Sequence[Kernel]) -> None:
        self.variants = tuple(variants)
        first = self._general = max(variants, key=lambda variant: len(variant._signature.sizes))
        self.name, self.inputs, self.outputs = first.name, first.inputs, first.outputs
        self._state = first._state
        choose = functools.lru_cache(REMEMBERED_SHAPES)(functools.partial(_choose, variants, first))
        self._choose = choose
        self._shortcut = functools.lru_cache(REMEMBERED_SHAPES)(
            lambda *shapes: choose(shapes)._shortcut(*shapes)
        )

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        shapes = self._general._shapes(by_name(self.name, self.inputs, args, named))
        return self._choose(shapes)(*args, out=out, **named)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        if isinstance(self._general, Decoder) and self._general.takes_as_they_are(inputs):
            return self._choose(tuple([x.shape for x in inputs])).run(inputs)
        return super().run(inputs)

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._choose(tuple([x.shape for x in inputs])).fill(inputs, outputs)

    def direct(self, shapes: tuple[Shape, ...]) -> tuple[Callable[..., object], Resolved] | None:
        is_whole = len(shapes) == len(self._general._parameters)
        return self._choose(shapes).direct(shapes) if is_whole else None

    def __repr__(self) -> str:
        return "\n".join(dict.fromkeys(map(repr, self.variants)))


def _choose(variants: Sequence[Kernel], general: Kernel, shapes: tuple[Shape, ...]) -> Kernel:
    for variant in variants:
        with contextlib.suppress(UsageError):
            if variant._resolve(shapes).is_served:
                return variant
    parameters = variants[0]._parameters

    def describe(each: Sequence[Sequence[object]]) -> str:
        pairs = zip(parameters, each, strict=True)
        return ", ".join(f"{a.name}={'x'.join(map(str, shape))}" for a, shape in pairs)

    built = dict.fromkeys(describe([a.extents for a in v._parameters]) for v in variants)
    if len(built) == 1 or isinstance(general, Decoder):
        return general  # It says what is wrong.
    raise UsageError(
        f"{variants[0].name} got {describe(shapes)}, and was built for {'; or '.join(built)}. "
        "Pad the inputs, or build it for these shapes too."
    )
