"""A model's calls as tables in C, for entry.h to run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm_ffi

from metasched.backends import Argument, Bound, Entry, Place, Signature, Step
from metasched_runtime.sizes import Extent, Size, as_tree, from_tree, value_of

_IN_C = {
    "+": "({} + {})".format,
    "*": "({} * {})".format,
    "//": "quotient({}, {})".format,
    "min": "minimum({}, {})".format,
    "max": "maximum({}, {})".format,
}


def as_kernel(code: bytes, number: int) -> bytes:
    """An object's `run` under a symbol of its own. That is as long, so nothing moves."""
    return code.replace(b"__tvm_ffi_run\0", f"{_symbol(number)}\0".encode())


def _symbol(number: int) -> str:
    return f"task{number:05}_run"


def render(kernels: Sequence[Signature], entries: Sequence[Entry]) -> str:
    lines = [Path(__file__).with_name("entry.h").read_text()]
    for number, signature in enumerate(kernels):
        name, parameters = f"kernel{number}", map(_type, signature.parameters)
        lines += [
            f"__typeof__(__tvm_ffi_run) {_symbol(number)};",
            f"static const Kernel {name} = {{{_symbol(number)}, {_counted('Type', parameters)}}};",
        ]
    places = (place for entry in entries for step in entry.steps for place in step.places)
    offsets = sorted({int(place.at) for place in places if place.pool == "weights"})
    weights: dict[Extent, int] = {offset: n for n, offset in enumerate(offsets)}
    tables = [_Table(entry, kernels, weights, n) for n, entry in enumerate(entries)]
    lines += [
        *(table.definitions for table in tables),
        f"static const Entry entries[] = {{{', '.join(table.text for table in tables)}}};",
        "int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {",
        "  return run_model(entries, args, count);",
        "}",
        "int metasched_extends(const TVMFFIAny *args, int output, int input) {",
        "  const Entry *entry = &entries[args[0].v_int64];",
        "  if (input < 2 || output - 2 >= entry->count) return 0;",
        "  return entry->arguments[output - 2].past == input - 2;",
        "}",
    ]
    return "\n".join(lines) + "\n"


class _Table:
    """One entry, and the function that computes its values from a call's open sizes."""

    def __init__(
        self, entry: Entry, kernels: Sequence[Signature], weights: Mapping[Extent, int], number: int
    ) -> None:
        self._weights = weights
        """The position of each among all, by its offset."""
        self._kernels, self._number, function = kernels, number, f"evaluate{number}"
        self._places: list[str] = []
        """Of all its steps. The compiler takes many times longer over an array for each."""
        self._values: dict[Extent, int] = {}
        self._positions = {a.name: n for n, a in enumerate(entry.signature.arguments)}
        arguments = _counted("Argument", map(self._argument, entry.signature.arguments))
        steps, scratch = (
            _counted("Step", map(self._step, entry.steps)),
            self._at(entry.scratch_bytes),
        )
        sizes = {a.name: f"sizes[{n}].v_int64" for n, a in enumerate(entry.signature.sizes)}
        counts = f"{len(sizes)}, {len(self._values)}"
        self.text = f"{{{function}, {counts}, {scratch}, {arguments}, {steps}}}"
        fixed = ", ".join("0" if isinstance(x, Size) else str(x) for x in self._values)
        body = f"  static const int64_t fixed[] = {{{fixed}}};\n"
        body += "  memcpy(values, fixed, sizeof fixed);\n"
        body += "".join(
            f"  values[{n}] = {from_tree(as_tree(extent), sizes.__getitem__, _IN_C)};\n"
            for extent, n in self._values.items()
            if isinstance(extent, Size)
        )
        self.definitions = (
            f"static const Place places{number}[] = {{{', '.join(self._places)}}};\n"
            f"static void {function}(const TVMFFIAny *sizes, int64_t *values) {{\n{body}}}"
        )

    def _at(self, extent: Extent) -> str:
        return str(self._values.setdefault(extent, len(self._values)))

    def _argument(self, argument: Argument) -> str:
        shape = _counted("Value", map(self._at, argument.extents))
        past = self._positions[argument.extends] if argument.extends else -1
        return f"{{{_dtype(argument)}, {shape}, {past}}}"

    def _place(self, place: Place) -> str:
        offset = self._weights[place.at] if place.pool == "weights" else self._at(place.offset)
        return f"{{{place.pool.upper()}, {self._at(place.at)}, {offset}}}"

    def _step(self, step: Step) -> str:
        places = f"places{self._number} + {len(self._places)}"
        self._places += map(self._place, step.places)
        bounds = _counted("Bound", (self._bound(step, bound) for bound in step.bounds))
        return f"\n  {{&kernel{step.kernel}, {places}, {bounds}{self._repeat(step)}}}"

    def _repeat(self, step: Step) -> str:
        if (repeat := step.repeat) is None:
            return ""
        parameters = self._kernels[step.kernel].parameters
        strides: list[Extent] = [0] * len(parameters)
        for position in (*repeat.sliced, -1):
            count = value_of(math.prod(parameters[position].extents), step.sizes)
            strides[position] = count * np.dtype(parameters[position].dtype).itemsize
        listed = _array("Value", list(map(self._at, strides)))
        return f", {listed}, {self._at(repeat.count)}, {repeat.carried}"

    def _bound(self, step: Step, bound: Bound) -> str:
        indices = self._kernels[step.kernel].parameters[bound.operand]
        count = value_of(math.prod(indices.extents), step.sizes)
        numbers = ", ".join(map(self._at, (count, bound.floor, bound.limit)))
        return f"{{{bound.operand}, {numbers}, {_string(bound.user)}}}"


def _type(argument: Argument) -> str:
    return f"{{{_dtype(argument)}, {_counted('int64_t', map(str, argument.shape))}}}"


def _dtype(argument: Argument) -> str:
    dtype = tvm_ffi.dtype(argument.dtype)
    return f"{{{dtype.type_code}, {dtype.bits}, 1}}"


def _counted(element: str, items: Iterable[str]) -> str:
    listed = list(items)
    return f"{len(listed)}, {_array(element, listed)}"


def _array(element: str, items: Sequence[str]) -> str:
    return f"({element}[]){{{', '.join(items)}}}" if items else "NULL"


def _string(text: str) -> str:
    """Names come from the model's file, so every byte is escaped."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'
