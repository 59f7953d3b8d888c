"""Checking what a user says of inputs, open sizes and precision."""

import numbers
import os
import zipfile
from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from metasched.errors import UsageError, unknown
from metasched.plugins.reader import ModelOptions, Precision, Weights
from metasched_runtime.dlpack import as_array
from metasched_runtime.signature import Array


def model_options(
    shapes: Mapping[str, Any],
    samples: str | os.PathLike[str] | Mapping[str, Any] | None,
    precision: Precision,
    dims: Mapping[str, Any],
    weights: Weights | None,
) -> ModelOptions:
    if precision not in get_args(Precision):
        raise UsageError(unknown("precision", str(precision), get_args(Precision)))
    if weights not in (None, *get_args(Weights)):
        raise UsageError(unknown("type of weights", str(weights), get_args(Weights)))
    if not isinstance(shapes, Mapping):
        raise UsageError("`inputs` maps names to shapes. Give tensors as `example_inputs`.")
    if isinstance(samples, Mapping):
        samples = {name: _sample(value) for name, value in samples.items()}
    elif samples is not None:
        samples = _read_samples(samples)
    checked = {name: _shapes(name, given) for name, given in shapes.items()}
    ranges = {name: _range(name, given) for name, given in dims.items()}
    return ModelOptions(checked, samples, precision, ranges, weights=weights)


def _range(name: str, given: Any) -> tuple[int, int]:
    match (given, given) if isinstance(given, numbers.Integral) else given:
        case [numbers.Integral() as low, numbers.Integral() as high] if 0 <= int(low) <= int(high):
            return int(low), int(high)
    raise UsageError(f"the dimension '{name}' needs a least and a greatest size, not {given!r}.")


def _sample(value: Any) -> Array:
    return as_array(value) if hasattr(value, "__dlpack__") else np.asarray(value)


def _shapes(name: str, given: Any) -> tuple[tuple[int, ...], ...]:
    def is_shape(value: Any) -> bool:
        return isinstance(value, tuple | list) and all(
            isinstance(extent, numbers.Integral) and int(extent) >= 0 for extent in value
        )

    shapes = [given] if is_shape(given) else given
    if not isinstance(shapes, tuple | list) or not all(map(is_shape, shapes)):
        raise UsageError(f"the input '{name}' needs a shape or a list of them, not {given!r}.")
    return tuple(tuple(map(int, shape)) for shape in shapes)


def _read_samples(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:  # noqa: PTH123
            return {name: np.asarray(value) for name, value in arrays.items()}
    except OSError as error:
        raise UsageError(f"--sample-inputs: cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise UsageError(
            f"--sample-inputs: {path} is not an .npz file of numeric arrays. "
            "Write one with numpy.savez(path, NAME=array, ...)."
        ) from None
