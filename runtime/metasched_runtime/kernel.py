"""A loaded kernel, which is called like a function."""

import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from metasched_runtime.arrays import DeviceArray, aligned, empty, empty_beside
from metasched_runtime.dlpack import as_array
from metasched_runtime.errors import UsageError, unknown
from metasched_runtime.executable import Executable
from metasched_runtime.resolving import Resolved, Shape, resolve
from metasched_runtime.signature import Argument, Array, Signature
from metasched_runtime.state import State

REMEMBERED_SHAPES = 1024

Shortcut = tuple[Callable[..., object], Sequence[Callable[[], Array]]]
"""For inputs of some shapes: the compiled code, and what allocates each output."""

_SMALL = 64 << 10
_ARRAYS: Any = (np.ndarray, DeviceArray)
_REFUSALS = (TypeError, ValueError, IndexError, BufferError, AttributeError, RuntimeError)


class Kernel:
    """Takes the inputs that were not given to `load`, in order or by name.

    One output comes back as an array, several as a tuple. With `out`, an array or a tuple of
    them, the results are written there. Open sizes are taken from the inputs' shapes.

    A model that updates an input in place writes to the array that it is given. One that updates
    its own buffers keeps them from call to call. A call that fails changes neither.
    """

    notes: Mapping[str, Any] = {}
    """How its artifact was made."""
    _may_skip_checks = False

    def __init__(
        self,
        name: str,
        executable: Executable,
        signature: Signature,
        constants: Mapping[str, Any],
        state: State | None = None,
    ) -> None:
        self.name, self._signature = name, signature
        inputs = signature.passed
        given = by_name(name, (*signature.constants, *inputs), (), constants)
        for argument in signature.updated:
            if argument.name in given:
                raise UsageError(
                    f"{name} updates '{argument.name}' in place, so it cannot be a constant. "
                    "Pass it to each call."
                )
        for argument in signature.constants:
            if argument.name not in given:
                raise UsageError(
                    f"{name} was tuned with '{argument.name}' constant. "
                    f"Pass it to load: constants={{'{argument.name}': ...}}"
                )
        self._executable = executable
        self._run = executable.prepare(
            [checked_input(a, given[a.name]) for a in signature.constants]
        )
        self._state = state
        if state is not None:
            self._run = state.bind(self._run, executable.adapt, len(signature.sizes + inputs))
        self._parameters = inputs
        self._resolve = functools.lru_cache(REMEMBERED_SHAPES)(
            functools.partial(resolve, name, signature)
        )
        self._updated = signature.updated
        self._bound = {a.name: _snapshot(a, given[a.name]) for a in inputs if a.name in given}
        for array in (x for x in self._bound.values() if isinstance(x, np.ndarray)):
            executable.keep(array)
        self.inputs = tuple(a for a in inputs if a.name not in given)
        self.outputs = signature.results
        self._needs_care = bool(self._bound or self._updated) or any(
            a.limit_is_strict or (a.is_scalar and "int" in a.dtype) for a in self.inputs
        )
        needs_python = self._bound or self._updated or type(self) is not Kernel
        self._may_skip_checks = executable.checks_indices and not needs_python
        self._is_direct = not (self._needs_care or signature.sizes)
        # Not a method: a reference cycle would keep the weights mapped after the kernel is gone.
        self._shortcut: Callable[..., Shortcut | None] = functools.lru_cache(REMEMBERED_SHAPES)(
            functools.partial(_shortcut, None if self._needs_care else self._run, self._resolve)
        )
        self._has_one_output = len(self.outputs) == 1

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if "torch" in sys.modules:
            refuse_gradients(self.name, args, named)
        if self._is_direct and self._has_one_output and not named:
            # The compiled code checks its arguments, so the usual call needs no checks here.
            result = empty(self.outputs[0].shape, self.outputs[0].dtype) if out is None else out
            try:
                if result.flags.writeable:
                    self._run(*args, result)
                    return result
            except _REFUSALS:
                pass
        return self._call_with_care(args, out, named)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The call with the least overhead: all inputs in order, and a list of the outputs."""
        try:
            if shortcut := self._shortcut(*[x.shape for x in inputs]):
                results = [allocate() for allocate in shortcut[1]]
                shortcut[0](*inputs, *results)
                return results
        except _REFUSALS:
            pass
        given = self(*inputs)
        return [given] if len(self.outputs) == 1 else list(given or ())

    def fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """As `run`, for a caller who has allocated the outputs."""
        if not self._may_skip_checks or not self._took(inputs, outputs):
            self(*inputs, out=tuple(outputs))

    def direct(self, shapes: tuple[Shape, ...]) -> tuple[Callable[..., object], Resolved] | None:
        """For a back end's own shortcut: the compiled code for such inputs, and what it takes.

        None if a call needs more of Python than checks.
        """
        is_plain = type(self) is Kernel and not self._bound and not self._updated
        if not is_plain or len(shapes) != len(self.inputs):
            return None
        return self._run, self._resolve(shapes)

    def _took(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
        try:
            self._run(*self._resolve(tuple([x.shape for x in inputs])).sizes, *inputs, *outputs)
        except _REFUSALS:
            return False
        return True

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the buffers that the model keeps between calls, by name."""
        return {} if self._state is None else self._state.values()

    def reset(self) -> None:
        """Put the model's state back to what it was when loaded."""
        if self._state is not None:
            self._state.reset()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<Kernel {self.name}({inputs}) -> {outputs or None}>"

    def _call_with_care(self, args: Sequence[Any], out: Any, named: Mapping[str, Any]) -> Any:
        """Name what is wrong with the arguments, or else copy those that cannot be used as is."""
        given = by_name(self.name, self.inputs, args, named)
        call = self._resolve(self._shapes(given))
        given.update(self._bound)
        values = [checked_input(argument, given[argument.name]) for argument in call.inputs]
        results = self._destinations(out, call.results, values)
        views = [checked_output(a, result) for a, result in zip(call.results, results, strict=True)]
        updated = self._updated_views(given, views) if self._updated else []
        buffers: list[Array] = []
        for view in views:
            overlaps = any(np.may_share_memory(view, other) for other in (*values, *buffers))
            buffers.append(view if _is_plain(view) and not overlaps else _like(view))
        views += updated
        buffers += map(_like, updated)
        adapt = self._executable.adapt
        self._launch(call, [adapt(v) if isinstance(v, _ARRAYS) else v for v in values + buffers])
        for view, buffer in zip(views, buffers, strict=True):
            if buffer is not view:
                view[...] = buffer
        return results[0] if self._has_one_output else results or None

    def _launch(self, call: Resolved, values: Sequence[Any]) -> None:
        try:
            self._run(*call.sizes, *values)
        except IndexError as error:  # A model checks the indices that it computes.
            raise UsageError(f"{self.name}: {error}") from None

    def _shapes(self, given: Mapping[str, Any]) -> tuple[Shape, ...]:
        """Of all the inputs, those that were given to `load` included."""
        if missing := [str(a) for a in self.inputs if a.name not in given]:
            raise UsageError(f"{self.name} is missing the input {', '.join(missing)}.")
        values = {**given, **self._bound}
        return tuple(
            () if a.is_scalar else viewed(a, values[a.name]).shape for a in self._parameters
        )

    def _updated_views(self, given: Mapping[str, Any], outputs: Sequence[Array]) -> list[Array]:
        """The caller's own memory, for each input that is updated in place."""
        arrays = {a.name: as_array(given[a.name]) for a in self._parameters if not a.is_scalar}
        for name in (argument.name for argument in self._updated):
            array, start = arrays[name], f"{self.name} updates '{name}' in place"
            if not array.flags.writeable or isinstance(given[name], np.generic):
                raise UsageError(f"{start}, and it is read-only. Pass a writable array.")
            steps = zip(array.strides, array.shape, strict=True)
            if array.size and any(extent > 1 and not stride for stride, extent in steps):
                raise UsageError(f"{start}, and it is a broadcast view. Pass a copy.")
            # The model was compiled for separate arrays, and would not see the update in the other.
            for other, memory in (*arrays.items(), *(("out", view) for view in outputs)):
                if other != name and np.shares_memory(array, memory):
                    raise UsageError(f"{start}, and it overlaps '{other}'. Pass a copy.")
        return [arrays[argument.name] for argument in self._updated]

    def _destinations(
        self, out: Any, outputs: Sequence[Argument], inputs: Sequence[Any] = ()
    ) -> tuple[Any, ...]:
        if out is None:
            return tuple(empty_beside(inputs, a.shape, a.dtype) for a in outputs)
        results = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(results) != len(self.outputs):
            raise UsageError(
                f"{self.name} has {len(self.outputs)} outputs, and 'out' holds {len(results)}."
            )
        return results


def refuse_gradients(kernel: str, args: Sequence[Any], named: Mapping[str, Any]) -> None:
    """Autograd would take the results for constants, and go on to a wrong gradient."""
    for value in (*args, *named.values()):
        if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
            raise UsageError(
                f"{kernel} computes no gradients, and got a tensor that needs one. Call it under "
                'torch.no_grad(), or use torch.compile(..., backend="metasched") to train.'
            )


def by_name(
    kernel: str, arguments: Sequence[Argument], args: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    names = [argument.name for argument in arguments]
    if len(args) > len(names):
        raise UsageError(
            f"{kernel} takes {len(names)} inputs ({', '.join(names)}), and got {len(args)}. "
            "Constants go to load, and a place for the result to 'out='."
        )
    given = dict(zip(names, args, strict=False))
    for name in named:
        if name not in names:
            raise UsageError(f"{kernel}: {unknown('input', name, names)}")
        if name in given:
            raise UsageError(f"{kernel} got the input '{name}' twice.")
    return given | dict(named)


def checked_input(argument: Argument, value: Any) -> Any:
    if argument.is_scalar:
        is_integer = np.dtype(argument.dtype).kind in "iub"
        if not isinstance(value, numbers.Integral if is_integer else numbers.Real):
            raise UsageError(f"'{argument.name}' must be one {argument.dtype}, not {value!r}.")
        try:
            value = np.dtype(argument.dtype).type(np.asarray(value).item()).item()
        except OverflowError:
            raise UsageError(
                f"'{argument.name}' is {value}, which no {argument.dtype} holds."
            ) from None
    else:
        value = _array(argument, value)
        value = value if _is_plain(value) else aligned(value)
    is_checked = getattr(value, "is_checked_there", False)
    if (accepted := argument.accepted) and not is_checked and np.size(value):
        (floor, limit), low, high = accepted, int(np.min(value)), int(np.max(value))
        if low < floor or high >= limit:
            wanted = {"below": f"below {limit}", "above": f"at least {floor}", None: ""}
            raise UsageError(
                f"'{argument.name}' holds the index {low if low < floor else high}. Its values "
                f"must be {wanted[argument.skipped_side] or f'from {floor} to {limit - 1}'}."
            )
    return value


def checked_output(argument: Argument, value: Any) -> Array:
    array = _array(argument, value)
    if not array.flags.writeable or isinstance(value, np.generic):
        raise UsageError(f"the array given for the output '{argument.name}' is read-only.")
    return array


def viewed(argument: Argument, value: Any) -> Array:
    try:
        return as_array(value)
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError) as error:
        raise UsageError(
            f"'{argument.name}' must be a NumPy or DLPack array in host memory, "
            f"and a {type(value).__name__} is not usable as one ({error})."
        ) from None


def _array(argument: Argument, value: Any) -> Array:
    array = viewed(argument, value)
    if array.shape != argument.shape:
        whose = "this call" if argument.dims else "this kernel"
        raise UsageError(
            f"'{argument.name}' has the shape {array.shape}, and {whose} is for {argument.shape}."
        )
    if array.dtype != np.dtype(argument.dtype):
        raise UsageError(
            f"'{argument.name}' has the dtype {array.dtype}, and this kernel is for "
            f"{argument.dtype}. Convert it with .astype('{argument.dtype}')."
        )
    return array


def _is_plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.flags.aligned)


def _like(array: Array) -> Array:
    return empty_beside([array], array.shape, array.dtype)


def _snapshot(argument: Argument, value: Any) -> Any:
    if argument.dims:  # Each call checks it against the other inputs.
        argument = dataclasses.replace(argument, shape=viewed(argument, value).shape)
    value = checked_input(argument, value)
    return aligned(value) if isinstance(value, np.ndarray) else value


def _shortcut(
    run: Callable[..., object] | None, call_for: Callable[..., Any], *shapes: Shape
) -> Shortcut | None:
    if run is None:
        return None
    call = call_for(shapes)
    # Aligning costs microseconds, which a small output does not earn back.
    allocators = [
        functools.partial(empty if a.nbytes > _SMALL else np.empty, a.shape, np.dtype(a.dtype))
        for a in call.results
    ]
    return functools.partial(run, *call.sizes), allocators
