"""`onnxruntime.IOBinding` for a compiled session.

That class keeps its bindings in a native object, which takes only a native session and never
gives the inputs back. So for a compiled session it gets a `Binding` in that object's place.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from metasched_runtime.errors import UsageError
from metasched_runtime.onnx.values import as_array, as_value, view
from metasched_runtime.signature import Array


class BindingError(UsageError, RuntimeError):
    """ONNX Runtime's are of the second class."""


class Binding:
    """It has the methods of the native `SessionIOBinding`."""

    def __init__(self, session: Any) -> None:
        self.session = session
        taken = *session.get_inputs(), *session.get_overridable_initializers()
        self._known = {x.name for x in taken}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        """For each, an array or an `OrtValue` to write to, or else None."""
        self._given: set[str] = set()
        """The outputs whose memory is the caller's."""

    def bind_input(self, name: str, *args: Any) -> None:
        """Takes an array, or else a device, a type, a shape and an address."""
        if name not in self._known:
            raise BindingError(f"the model has no input '{name}'.")
        self._inputs[name] = args[0] if len(args) == 1 else _memory(*args)

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self.bind_input(name, _wrapped(value))

    def bind_output(self, name: str, device: Any, *args: Any) -> None:
        """The device is followed by a type, a shape and an address, or by nothing."""
        _require_host(device)
        self._outputs[name] = _memory(device, *args) if args else None
        (self._given.add if args else self._given.discard)(name)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self._outputs[name] = _wrapped(value)
        self._given.add(name)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Host memory needs none."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> Any:
        from onnxruntime.capi import _pybind_state as native

        vector = native.OrtValueVector()
        for output in self._results():
            vector.push_back(_over(output)._ortvalue)
        return vector

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(as_array(output)) for output in self._results()]

    def run(self, call: Callable[[Sequence[str], Mapping[str, Any]], Sequence[Any]]) -> None:
        """`call` takes the outputs' names and the inputs, and gives arrays or `OrtValue`s."""
        if not self._outputs:
            raise BindingError("no output is bound.")
        names = list(self._outputs)
        for name, result in zip(names, call(names, self._inputs), strict=True):
            place = self._outputs[name]
            # As in ONNX Runtime, a run writes over what the one before it has allocated.
            if place is not None and _form(place) == _form(result):
                as_array(place)[...] = as_array(result)
            elif name in self._given:
                raise BindingError(
                    f"the output '{name}' is {_form(result)}, and is bound to {_form(place)}."
                )
            else:
                self._outputs[name] = as_value(result)

    def _results(self) -> list[Any]:
        if missing := [name for name, output in self._outputs.items() if output is None]:
            raise BindingError(f"the output '{missing[0]}' has no value yet. Run the session.")
        return list(self._outputs.values())


@functools.cache
def install(session_class: type) -> None:
    """From now on, `IOBinding(session)` takes such sessions too."""
    from onnxruntime.capi import _pybind_state as native

    original = native.SessionIOBinding

    def either(session: Any) -> Any:
        return Binding(session) if isinstance(session, session_class) else original(session)

    native.SessionIOBinding = either


def _require_host(device: Any) -> None:
    if device.device_type() != device.cpu():
        raise BindingError("this session runs on the CPU, and binds only host memory.")


def _memory(device: Any, element_type: Any, shape: Sequence[int], address: int) -> Array:
    _require_host(device)
    return view(address, shape, element_type)


def _wrapped(value: Any) -> Any:
    from onnxruntime import OrtValue

    return OrtValue(value)


def _over(output: Any) -> Any:
    """An `OrtValue` on the same memory."""
    from onnxruntime import OrtValue

    if isinstance(output, np.ndarray) and output.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(output)
    return as_value(output)


def _form(value: Any) -> object:
    """Equal for tensors of which one can be copied to the other."""
    try:
        array = as_array(value)
    except UsageError:
        return value
    return f"{array.dtype}{list(array.shape)}"
