"""The call table as C, which every back end compiles with its kernels. table.h has its types."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import numpy as np
import tvm_ffi

from metasched.ir.calls import Bound, Entry, Place, Step
from metasched_runtime.signature import Argument, Signature
from metasched_runtime.sizes import Extent, Size, as_tree, from_tree, value_of

_IN_C = {
    "+": "({} + {})".format,
    "*": "({} * {})".format,
    "//": "quotient({}, {})".format,
    "min": "minimum({}, {})".format,
    "max": "maximum({}, {})".format,
}


def call_table(kernels: Sequence[Signature], entries: Sequence[Entry]) -> str:
    """C that defines the array `entries`, and the function `walk` that takes an entry's steps.

    Its first comment says what a back end has to add.
    """
    steps = [step for entry in entries for step in entry.steps]
    offsets = sorted({int(x.at) for step in steps for x in step.places if x.pool == "weights"})
    weights: dict[Extent, int] = {offset: n for n, offset in enumerate(offsets)}
    tables = [_Table(entry, kernels, weights, n) for n, entry in enumerate(entries)]
    values = max((len(table.values) for table in tables), default=1)
    operands = max((len(step.places) for step in steps), default=1)
    lines = [
        f"enum {{ MOST_VALUES = {values}, MOST_OPERANDS = {operands} }};",
        resources.files(__package__).joinpath("table.h").read_text(),
        *(table.definitions() for table in tables),
    ]
    if tables:
        lines.append(f"static const Entry entries[] = {_braced(*(x.row for x in tables))};")
    return "\n".join(lines) + "\n"


def in_c(extent: Extent, sizes: Mapping[str, str]) -> str:
    """An expression for it, given one for each open size. It may call `call_table`'s functions."""
    return str(from_tree(as_tree(extent), sizes.__getitem__, _IN_C))


class _Table:
    """One entry's rows, and the function that computes its values from a call's open sizes."""

    def __init__(
        self, entry: Entry, kernels: Sequence[Signature], weights: Mapping[Extent, int], number: int
    ) -> None:
        """`weights` has the position of each among all, by its offset."""
        self._kernels, self._weights, self._number = kernels, weights, number
        self._arguments = entry.signature.arguments
        self._rows: defaultdict[str, list[str]] = defaultdict(list)
        """By type. The compiler takes many times longer over an array for each list."""
        self.values: dict[Extent, int] = {}
        self.row = _braced(
            f"evaluate{number}",
            int(entry.function == "prepare"),
            int(entry.weight_bytes > 0),
            self._at(entry.scratch_bytes),
            self._listed("Argument", map(self._argument, self._arguments)),
            self._listed("Step", map(self._step, entry.steps)),
        )

    def definitions(self) -> str:
        arguments = enumerate(self._arguments)
        sizes = {a.name: f"(int64_t)arguments[{n}]" for n, a in arguments if a.is_size}
        fixed = (0 if isinstance(extent, Size) else extent for extent in self.values)
        lines = [
            *(
                f"static const {kind} {kind.lower()}s{self._number}[] = {_braced(*rows)};"
                for kind in ("Value", "Argument", "Place", "Bound", "Step")
                if (rows := self._rows[kind])
            ),
            f"static void evaluate{self._number}(const uint64_t *arguments, int64_t *values) {{",
            f"  static const int64_t fixed[] = {_braced(*fixed)};",
            "  memcpy(values, fixed, sizeof fixed);",
            *(
                f"  values[{n}] = {in_c(extent, sizes)};"
                for extent, n in self.values.items()
                if isinstance(extent, Size)
            ),
            "}",
        ]
        return "\n".join(lines)

    def _at(self, extent: Extent) -> str:
        return str(self.values.setdefault(extent, len(self.values)))

    def _listed(self, kind: str, rows: Iterable[str]) -> str:
        """How many they are, and the address of the first."""
        listed, start = list(rows), len(self._rows[kind])
        self._rows[kind] += listed
        return f"{len(listed)}, {kind.lower()}s{self._number} + {start}" if listed else "0, NULL"

    def _argument(self, argument: Argument) -> str:
        dtype, names = tvm_ffi.dtype(argument.dtype), [a.name for a in self._arguments]
        shape = self._listed("Value", map(self._at, argument.extents))
        past = names.index(argument.extends) if argument.extends else -1
        return _braced(
            int(dtype.type_code), dtype.bits, "-1, NULL" if argument.is_scalar else shape, past
        )

    def _step(self, step: Step) -> str:
        places = self._listed("Place", map(self._place, step.places))
        bounds = self._listed("Bound", (self._bound(step, bound) for bound in step.bounds))
        return "\n  " + _braced(step.kernel, self._at(step.when), places, bounds)

    def _place(self, place: Place) -> str:
        offset = self._weights[place.at] if place.pool == "weights" else self._at(place.offset)
        return _braced(place.pool.upper(), self._at(place.at), offset)

    def _bound(self, step: Step, bound: Bound) -> str:
        tensor = self._kernels[step.kernel].parameters[bound.operand]
        count = value_of(math.prod(tensor.extents), step.sizes)
        # Names come from the model's file, so every byte is escaped.
        user = "".join(f"\\{byte:03o}" for byte in bound.user.encode())
        numbers = map(self._at, (count, bound.floor, bound.limit))
        return _braced(bound.operand, 8 * np.dtype(tensor.dtype).itemsize, *numbers, f'"{user}"')


def _braced(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"
