"""A workload: one loop program to be tuned, and which of its inputs are constant."""

import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, te, tirx

from metasched.errors import UsageError, unknown
from metasched.ir import limits
from metasched.ir.exprs import find
from metasched.ir.from_te import create_prim_func
from metasched.ir.gathers import Gathers
from metasched.ir.nan_flow import may_drop_nan
from metasched.ir.open_sizes import (
    Sizes,
    as_extent,
    size_params,
    specialised,
    with_size_params,
    with_sizes,
)
from metasched.ir.recurrence import with_scans_as_recurrences
from metasched.ir.saved import load_func
from metasched_runtime.signature import Argument
from metasched_runtime.sizes import Size, value_of

_TYPICAL_SIZE = 67


@dataclass(frozen=True, eq=False)
class Workload:
    """One operator to tune: a function and its arguments. Make one with `Workload.of`."""

    name: str
    func: tirx.PrimFunc
    arguments: tuple[Argument, ...]
    is_cold: bool = False
    """Its constants come from memory at every call, as a large model's do. It is timed that way."""
    feeds_a_step: bool = False
    """A later kernel rounds or compares its results, so their last bit can be a whole step."""
    timed_on: tuple[Sizes, ...] = ({},)
    """Values of its open sizes. Its latency is the mean over them, and the first are typical."""
    checked_on: tuple[Sizes, ...] = ()
    """Further values, on which each candidate is only checked."""

    @classmethod
    def of(
        cls,
        definition: tirx.PrimFunc | Sequence[te.Tensor],
        *,
        name: str = "kernel",
        constants: Iterable[str] = (),
        sizes: Collection[str] = (),
        trusts_indices: bool = False,
    ) -> "Workload":
        """From a PrimFunc, a list of TE tensors with the inputs first, or their maker.

        Variables in the tensors' shapes are open sizes, as are the scalar inputs named in `sizes`.
        They become the first arguments. An index that comes from data is clamped to its tensor,
        unless calls check it beforehand or `trusts_indices` says that it is always in range.
        """
        func = with_size_params(_normalise(_prim_func(definition, name, sizes)), sizes)
        limits.require_few_blocks(len(find(func.body, s_tir.SBlock)) - 1, name)
        for buffer in filter(tirx.is_buffer_var, (*func.params, *func.body.block.alloc_buffers)):
            _require_elements(buffer, name)
            _require_numpy_type(buffer, name)
        typical = {str(var.name): _TYPICAL_SIZE for var in size_params(func)}
        func = func if trusts_indices else Gathers(func, typical).clamped()
        workload = cls(name, func, _arguments(func, name, typical), timed_on=(typical,))
        if not typical:
            limits.require_modest_tensors(workload.nbytes, name)
        return workload.with_constants(constants)

    def for_sizes(self, timed_on: Iterable[Sizes], checked_on: Iterable[Sizes] = ()) -> "Workload":
        """This workload, to be timed and checked on these values of its open sizes."""
        names = self.size_names
        timed = dict.fromkeys(tuple(sizes[name] for name in names) for sizes in timed_on)
        checked = dict.fromkeys(tuple(sizes[name] for name in names) for sizes in checked_on)
        timed_on, checked_on = (
            tuple(dict(zip(names, map(int, values), strict=True)) for values in group)
            for group in (timed, [values for values in checked if values not in timed])
        )
        arguments = _arguments(self.func, self.name, timed_on[0])
        sized = dataclasses.replace(
            self, arguments=arguments, timed_on=timed_on, checked_on=checked_on
        )
        limits.require_modest_tensors(sized.nbytes, self.name)
        return sized.with_constants(a.name for a in self.arguments if a.kind == "constant")

    @property
    def typical(self) -> Sizes:
        """The values of the open sizes that the rules plan for."""
        return self.timed_on[0]

    @property
    def size_names(self) -> tuple[str, ...]:
        """Of the open sizes, in the order of the arguments."""
        return tuple(self.typical)

    def with_constants(self, names: Iterable[str]) -> "Workload":
        """This workload with the named inputs constant, so that they may be packed once."""
        names = set(names)
        tensors = [a.name for a in self.arguments if a.kind != "output" and not a.is_scalar]
        for name in sorted(names.difference(tensors)):
            raise UsageError(
                f"{self.name}: cannot make constant: {unknown('input', name, tensors)}"
            )
        for argument in (a for a in self.arguments if a.name in names and a.dims):
            raise UsageError(f"{self.name}: {argument} has an open size, so it cannot be constant.")
        arguments = tuple(
            dataclasses.replace(a, kind="constant") if a.name in names and not a.is_size else a
            for a in self.arguments
        )
        return dataclasses.replace(self, arguments=arguments)

    def cold(self) -> "Workload":
        """This workload as a large model calls it. Without constants, that is no different."""
        has_constants = any(argument.kind == "constant" for argument in self.arguments)
        return dataclasses.replace(self, is_cold=has_constants)

    @cached_property
    def key(self) -> str:
        """The program's structure and which inputs are constant. Names play no part."""
        constants = [str(i) for i, a in enumerate(self.arguments) if a.kind == "constant"]
        marks = ":cold" * self.is_cold + ":step" * self.feeds_a_step
        marks += "".join(f":{'x'.join(map(str, s.values()))}" for s in self.timed_on if s)
        return f"{fingerprint(self.func)}:{','.join(constants)}{marks}"

    @cached_property
    def may_drop_nan(self) -> bool:
        """Whether no result would change if its reductions to a maximum or minimum ignored NaN."""
        return may_drop_nan(self.func)

    @cached_property
    def flops(self) -> float:
        modules = (ir.IRModule({"main": specialised(self.func, s)}) for s in self.timed_on)
        return statistics.fmean(max(0.0, s_tir.analysis.estimate_tir_flops(m)) for m in modules)

    @cached_property
    def tensors(self) -> tuple[Argument, ...]:
        """The arguments and the intermediate tensors."""
        inner = (describe_buffer(b, self.typical) for b in self.func.body.block.alloc_buffers)
        return (*self.arguments, *inner)

    @cached_property
    def nbytes(self) -> int:
        """The size of those together, at the largest sizes that it is timed or checked on."""
        everywhere = (*self.timed_on, *self.checked_on)
        return max(sum(tensor.at(sizes).nbytes for tensor in self.tensors) for sizes in everywhere)

    def to_json(self) -> dict[str, Any]:
        constants = [a.name for a in self.arguments if a.kind == "constant"]
        data: dict[str, Any] = {"name": self.name, "func": self._func_json, "constants": constants}
        data |= {"is_cold": self.is_cold, "feeds_a_step": self.feeds_a_step}
        if self.size_names:
            data |= {"timed_on": list(self.timed_on), "checked_on": list(self.checked_on)}
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Workload":
        marks = data.get("is_cold", False), data.get("feeds_a_step", False)
        sizes = json.dumps([data.get("timed_on"), data.get("checked_on")])
        return _restore(data["name"], data["func"], tuple(data["constants"]), *marks, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workload.from_json, (self.to_json(),)

    @cached_property
    def _func_json(self) -> str:
        return str(ir.save_json(self.func))


# A worker gets the same workload with every job. Sharing one object shares what is cached on it.
@functools.lru_cache(maxsize=256)
def _restore(
    name: str,
    func_json: str,
    constants: tuple[str, ...],
    is_cold: bool,
    feeds_a_step: bool,
    sizes: str,
) -> Workload:
    func = load_func(func_json)  # It has its clamps, and further ones would change its key.
    workload = Workload.of(func, name=name, constants=constants, trusts_indices=True)
    if workload.size_names:
        workload = workload.for_sizes(*json.loads(sizes))
    workload = dataclasses.replace(workload, feeds_a_step=bool(feeds_a_step))
    return workload.cold() if is_cold else workload


def fingerprint(func: tirx.PrimFunc) -> str:
    """A digest that is equal for programs of equal structure, in any process."""
    return f"{tvm_ffi.structural_hash(func):016x}"


def describe_buffer(buffer: ir.Var, sizes: Sizes) -> Argument:
    extents = tuple(map(as_extent, buffer.shape))
    dims = extents if any(isinstance(extent, Size) for extent in extents) else None
    shape = tuple(value_of(extent, sizes) for extent in extents)
    return Argument(str(buffer.name), str(buffer.dtype), shape, dims=dims)


def written_buffers(statement: tirx.Stmt) -> set[ir.Var]:
    stored = {store.buffer for store in find(statement, tirx.BufferStore)}
    blocks = find(statement, s_tir.SBlock)
    return stored | {region.source for block in blocks for region in block.writes}


def unique_name(wanted: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    numbered = (f"{wanted}_{n}" for n in itertools.count(1))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def _prim_func(definition: Any, name: str, sizes: Collection[str]) -> tirx.PrimFunc:
    if callable(definition) and not isinstance(definition, tvm_ffi.Object):
        definition = definition()
    if isinstance(definition, ir.IRModule) and len(definition.functions) == 1:
        (definition,) = definition.functions.values()
    if isinstance(definition, tirx.PrimFunc):
        return definition
    is_list = isinstance(definition, list | tuple) and len(definition) > 0
    if not is_list or not all(isinstance(item, te.Tensor | ir.Var) for item in definition):
        raise UsageError(
            f"{name} gives a {type(definition).__name__}. A workload is a PrimFunc, "
            "or a list of TE tensors with the inputs first and then the outputs."
        )
    try:
        return create_prim_func(with_scans_as_recurrences(definition, name), name, sizes)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{name}: the tensors do not make a function. Is every input in the list? ({error})"
        ) from error


def _normalise(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Drop the attributes that carry names, and make sure of a root block."""
    body = func.body
    if not isinstance(body, s_tir.SBlockRealize) or len(body.block.iter_vars) > 0:
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attrs = {"global_symbol": "main", "tirx.noalias": True, "s_tir": True}
    return with_sizes(tirx.PrimFunc(func.params, body).with_attr(attrs), size_params(func))


def _arguments(func: tirx.PrimFunc, name: str, sizes: Sizes) -> tuple[Argument, ...]:
    written, gathers = written_buffers(func.body), Gathers(func, sizes)
    arguments = [
        Argument(str(var.name), str(var.ty.dtype), (), is_scalar=True, is_size=True)
        for var in size_params(func)
    ]
    for param in func.params[len(sizes) :]:
        label = unique_name(str(param.name), (a.name for a in arguments if not a.is_size))
        if param in written:
            _require_fresh_output(func, param, name)
            arguments.append(
                dataclasses.replace(describe_buffer(param, sizes), name=label, kind="output")
            )
            continue
        if tirx.is_buffer_var(param):
            argument = dataclasses.replace(describe_buffer(param, sizes), name=label)
        elif isinstance(param.ty, ir.PrimType):
            argument = Argument(label, str(param.ty.dtype), (), is_scalar=True)
        else:
            raise UsageError(f"{name}: parameter '{label}' is neither a tensor nor a number.")
        arguments.append(gathers.marked(argument, param))
    if not any(argument.kind == "output" for argument in arguments):
        raise UsageError(f"{name} has no output. List the result after the inputs.")
    return tuple(arguments)


def _require_numpy_type(buffer: ir.Var, name: str) -> None:
    try:
        np.dtype(str(buffer.dtype))
    except TypeError:
        raise UsageError(
            f"{name}: tensor '{buffer.name}' has the dtype {buffer.dtype}, which NumPy lacks. "
            "Use a plain scalar type."
        ) from None


def _require_elements(buffer: ir.Var, name: str) -> None:
    for size in map(as_extent, buffer.shape):
        if isinstance(size, int) and size < 1:
            raise UsageError(
                f"{name}: tensor '{buffer.name}' has a dimension of {size}. Each must be 1 or more."
            )


def _require_fresh_output(func: tirx.PrimFunc, output: ir.Var, name: str) -> None:
    initialised = {
        store.buffer
        for block in find(func.body, s_tir.SBlock)
        if block.init is not None
        for store in find(block.init, tirx.BufferStore)
    }
    for node in find(func.body, (ir.TensorLoad, tirx.BufferStore)):
        if output in initialised or (isinstance(node, tirx.BufferStore) and node.buffer == output):
            return
        if isinstance(node, ir.TensorLoad) and node.source.same_as(output):
            raise UsageError(
                f"{name}: '{output.name}' is read before it is written. "
                "Updates in place are not supported: use one tensor in and another out."
            )
