"""Lower a scheduled IRModule to a CudaModule. Needs neither a GPU nor a CUDA driver.

TVM's pipeline outlines each thread-bound loop nest as a kernel, and leaves a host function that
allocates and launches. We keep the kernels' source and read the host function as data.
"""

import contextlib
import functools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from metasched import UsageError
from metasched.backends import (
    Bound,
    Compiled,
    Entry,
    Step,
    as_extent,
    exact_arithmetic,
    size_params,
    without_barriers,
)
from metasched.rules import find, is_call
from metasched.sizes import Extent, Size

from . import overlap
from .architecture import compute_capability
from .arithmetic import finished
from .module import (
    INDEX_TYPES,
    CudaModule,
    Function,
    Launch,
    Parameter,
    TensorMap,
    Workspace,
    task_name,
)
from .on_chip import arranged
from .on_chip.boxes import is_tensor_map
from .open_buffers import ready_to_shrink

_GRID = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
_BLOCK = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
_DYNAMIC_SHARED = "tirx.use_dyn_shared_memory"

_SKIPPED_PASSES = [
    "tirx.VerifyMemory",  # _HostReader refuses the same programs, and says what is unbound.
    "tirx.MakePackedAPI",  # Without it, host functions keep their own parameters.
    "tirx.BF16StorageLegalize",  # These two reject a function that still has buffer parameters.
    "tirx.FP8StorageLegalize",
]
_LAST_PASS_ON_BLOCKS = "s_tir.LowerOpaqueBlock"
_LISTS_OF_PASSES = ("_pipeline", "sequential")
_EDITS = {
    # Unless told that one block at a time will do, ptxas spills a few registers to fit more.
    r"__launch_bounds__\((\d+)\)": r"__launch_bounds__(\1, 1)",
    # TMA and wgmma swizzle by the bits of an address, in a pattern that repeats after so long.
    r"extern __shared__ __align__\(\d+\)": "extern __shared__ __align__(1024)",
}


class LoweringError(Exception):
    """The module cannot be expressed as a sequence of CUDA kernel launches."""


class UnboundLoopError(LoweringError):
    """Some of the computation is bound to no GPU thread, and would run on the host."""


def lower(mod: tvm.IRModule, arch: str) -> CudaModule:
    """Lower `run`, and `prepare` if there is one, for an architecture such as "sm_90"."""
    compute_capability(arch)
    functions = {var.name_hint: func for var, func in mod.functions_items()}
    if set(functions) - {"prepare"} != {"run"}:
        raise LoweringError(f"expected `run` and optionally `prepare`, got {sorted(functions)}")
    return _lower_functions(dict(sorted(functions.items())), arch)


def lower_linked(kernels: Sequence[Compiled], entries: Sequence[Entry], arch: str) -> CudaModule:
    """Each function of a kernel that the entries call, once."""
    called = sorted({(step.kernel, entry.function) for entry in entries for step in entry.steps})
    functions = {task_name(n, name): kernels[n].staged.module[name] for n, name in called}
    signatures = tuple(kernel.signature for kernel in kernels)
    checked = tuple(x if x.weight_bytes else _with_bounds(x) for x in entries)
    return replace(_lower_functions(functions, arch), kernels=signatures, entries=checked)


def _with_bounds(entry: Entry) -> Entry:
    """An operator leaves its indices to the caller, who could not read them without waiting."""
    arguments = entry.signature.arguments
    sizes = {argument.name: Size.named(argument.name) for argument in entry.signature.sizes}

    def bounds(step: Step) -> Iterator[Bound]:
        for operand, place in enumerate(step.places):
            argument = arguments[int(place.at)]
            if argument.kind == "input" and argument.accepted and argument.dtype in INDEX_TYPES:
                yield Bound(operand, *argument.accepted, f"'{argument.name}'")

    steps = (replace(step, bounds=tuple(bounds(step)), sizes=sizes) for step in entry.steps)
    return replace(entry, steps=tuple(steps))


def _lower_functions(functions: dict[str, tirx.PrimFunc], arch: str) -> CudaModule:
    parameters = {name: _parameters(func) for name, func in functions.items()}
    host_mod, kernel_source = _compile(functions, arch)
    lowered = tuple(_HostReader(k, host_mod[k], parameters[k]).read() for k in functions)
    needed = f"{arch.rstrip('a')}a" if "wgmma." in kernel_source else arch
    return CudaModule(needed, kernel_source, lowered, overlap.is_offered(arch))


def _compile(functions: dict[str, tirx.PrimFunc], arch: str) -> tuple[tvm.IRModule, str]:
    """Return the lowered module, with its host functions, and the source of its kernels."""
    # Kernels are named after the global symbol, which TE sets to "main" in every function.
    mod = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})
    target = tvm.target.Target({"kind": "cuda", "arch": arch}, host="llvm")
    pipeline, _, finalize_device = tirx.get_tir_pipeline("s_tir")
    try:
        mod = tirx.transform.Apply(lambda f: ready_to_shrink(exact_arithmetic(f)))(mod)
        mod = tirx.transform.BindTarget(target)(mod)
        with _context(mod, _HalfOfPipeline(is_first=True)):
            mod = pipeline(mod)
        mod = tirx.transform.Apply(arranged)(mod)
        with _context(mod, _HalfOfPipeline(is_first=False)):
            mod = pipeline(mod)
        with _context(mod):
            kernels = tirx.transform.Filter(lambda f: "tirx.kernel_launch_params" in f.attrs)(mod)
            kernels = _knowing_signs(kernels, mod)
            # Called outside a Sequential, a pass runs even though it is disabled.
            kernels = tirx.transform.BF16StorageLegalize()(kernels)
            kernels = tirx.transform.Apply(without_barriers)(finalize_device()(kernels))
            kernels = tirx.transform.Apply(functools.partial(finished, arch))(kernels)
            source = str(codegen_build(kernels, target).inspect_source())
    except (RuntimeError, ValueError, TypeError) as error:
        raise LoweringError(f"TVM cannot generate CUDA for this schedule: {error}") from error
    for old, new in _EDITS.items():
        source = re.sub(old, new, source)
    return mod, overlap.with_waits(source) if overlap.is_offered(arch) else source


@tvm.instrument.pass_instrument
class _HalfOfPipeline:
    """Lets TVM's passes run only until the blocks are gone, or only from then on."""

    def __init__(self, *, is_first: bool) -> None:
        self._is_running = is_first

    def should_run(self, mod: tvm.IRModule, info: Any) -> bool:
        runs = self._is_running or info.name in _LISTS_OF_PASSES
        self._is_running ^= info.name == _LAST_PASS_ON_BLOCKS
        return runs


def _context(mod: tvm.IRModule, *instruments: Any) -> Any:
    config = {
        # It retypes buffers that are copied in vectors, and then rejects WMMA's pointers to them.
        "tirx.disable_storage_rewrite": any(map(_takes_pointers, mod.functions.values())),
        # It can hoist scalar arithmetic out of the kernels, and nvcc does the same job anyway.
        "tirx.disable_cse_tir": True,
    }
    return tvm.transform.PassContext(
        config=config, disabled_pass=_SKIPPED_PASSES, instruments=instruments
    )


def _knowing_signs(kernels: tvm.IRModule, host: tvm.IRModule) -> tvm.IRModule:
    """Unless it sees that no size is negative, TVM corrects each division of an index."""
    for func in host.functions.values():
        sizes = set(size_params(func))
        for call in find(func.body, tvm.ir.Call) if sizes else ():
            if is_call(call, "call_ffi_kernel"):
                var = kernels.get_global_var(str(call.args[0].value))
                kernel = kernels[var]
                pairs = zip(kernel.params, call.args[1:], strict=False)
                if tests := [param >= 0 for param, argument in pairs if argument in sizes]:
                    body = tirx.IfThenElse(tirx.all(*tests), kernel.body, None)
                    kernels.update_func(var, kernel.with_body(body))
    return kernels


def _takes_pointers(func: tirx.PrimFunc) -> bool:
    return any(is_call(call, "tvm_access_ptr") for call in find(func.body, tvm.ir.Call))


def _constant(value: Any, what: str) -> int:
    if not isinstance(value, tirx.IntImm):
        raise LoweringError(f"{what} must be a constant, but is {value}")
    return int(value)


def _extent(value: Any, sizes: Collection[Any], what: str) -> Extent:
    if set(find(value, tvm.ir.Var)).issubset(sizes):
        with contextlib.suppress(UsageError):
            return as_extent(value)
    raise LoweringError(f"{what} must be a constant or follow from the open sizes, but is {value}")


def _shape(buffer: Any, sizes: Collection[Any]) -> tuple[Extent, ...]:
    return tuple(_extent(each, sizes, f"the shape of `{buffer.name}`") for each in buffer.shape)


def _nbytes(dtype: Any, shape: tuple[Extent, ...]) -> Extent:
    element = tvm.DataType(str(dtype))
    return math.prod(shape) * math.ceil(int(element.bits) * int(element.lanes) / 8)


def _parameters(func: tirx.PrimFunc) -> tuple[Parameter, ...]:
    sizes = set(size_params(func))

    def parameter(var: Any) -> Parameter:
        if isinstance(var.ty, tirx.BufferType):
            shape = _shape(var, sizes)
            return Parameter(var.name, str(var.dtype), shape, _nbytes(var.dtype, shape))
        if isinstance(var.ty, tvm.ir.PrimType):
            dtype = str(var.ty.dtype)
            return Parameter(var.name, dtype, None, _nbytes(dtype, ()), var in sizes)
        raise LoweringError(f"parameter `{var.name}` is neither a buffer nor a scalar")

    return tuple(map(parameter, func.params))


class _HostReader:
    """Reads a host function, refusing all but allocations, views of buffers and launches."""

    def __init__(self, name: str, func: tirx.PrimFunc, parameters: tuple[Parameter, ...]) -> None:
        """Any further parameters of `func` are workspaces."""
        self._name = name
        self._func = func
        self._parameters = parameters
        self._positions = {var: n for n, var in enumerate(func.params[: len(parameters)])}
        self._sizes = set(size_params(func))
        self._workspaces: list[Workspace] = []
        self._launches: list[Launch] = []
        self._maps: dict[Any, Any] = {}

    def read(self) -> Function:
        for buffer in self._func.params[len(self._parameters) :]:
            self._allocate(buffer)
        self._visit(self._func.body)
        return Function(
            self._name, self._parameters, tuple(self._workspaces), tuple(self._launches)
        )

    def _visit(self, stmt: Any) -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for child in stmt.seq:
                self._visit(child)
        elif isinstance(stmt, tirx.AttrStmt):
            self._visit(stmt.body)
        elif isinstance(stmt, tirx.DeclBuffer):
            self._positions[stmt.buffer] = self._position(stmt.data)
        elif isinstance(stmt, tirx.AllocBuffer):
            self._allocate(stmt.buffer)
        elif isinstance(stmt, tirx.Bind) and is_tensor_map(stmt.value):
            self._maps[stmt.var] = stmt.value.args[1:]
        elif isinstance(stmt, tirx.Evaluate) and is_call(stmt.value, "call_ffi_kernel"):
            self._launches.append(self._launch(stmt.value))
        elif not (isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)):
            raise UnboundLoopError(
                f"part of `{self._name}` is bound to no GPU thread:\n{stmt.script()}"
            )

    def _allocate(self, buffer: Any) -> None:
        if buffer.scope() != "global":
            raise UnboundLoopError(
                f"`{buffer.name}` has scope {buffer.scope()}, but lives outside every kernel"
            )
        self._positions[buffer] = len(self._parameters) + len(self._workspaces)
        nbytes = _nbytes(buffer.dtype, _shape(buffer, self._sizes))
        self._workspaces.append(Workspace(buffer.name, nbytes))

    def _position(self, argument: Any) -> int:
        var = argument.args[0] if is_call(argument, "buffer_data") else argument
        if var not in self._positions:
            raise LoweringError(f"`{argument}` is neither a parameter nor a workspace")
        return self._positions[var]

    def _launch(self, call: Any) -> Launch:
        kernel, *operands = call.args
        tags = [str(tag) for tag in call.attrs.launch_params]
        if unknown := set(tags) - {*_GRID, *_BLOCK, _DYNAMIC_SHARED}:
            raise LoweringError(f"unsupported launch parameters: {sorted(unknown)}")
        count = len(operands) - len(tags)
        given = dict(zip(tags, operands[count:], strict=True))
        x, y, z = (_extent(given[t], self._sizes, t) if t in given else 1 for t in _GRID)
        fixed = {tag: _constant(value, tag) for tag, value in given.items() if tag not in _GRID}
        width, height, depth = (fixed.get(tag, 1) for tag in _BLOCK)
        maps = {n: self._maps[x] for n, x in enumerate(operands[:count]) if x in self._maps}
        arguments = (maps[n][0] if n in maps else x for n, x in enumerate(operands[:count]))
        return Launch(
            kernel=str(kernel.value),
            grid=(x, y, z),
            block=(width, height, depth),
            dynamic_shared_bytes=fixed.get(_DYNAMIC_SHARED, 0),
            arguments=tuple(map(self._position, arguments)),
            tensor_maps=tuple(self._tensor_map(n, *each[1:]) for n, each in maps.items()),
        )

    def _tensor_map(self, argument: int, itemsize: Any, *dims: Any) -> TensorMap:
        shape = tuple(_extent(size, self._sizes, "a tensor's shape") for size in dims[::3])
        box, steps = (tuple(map(int, dims[start::3])) for start in (1, 2))
        return TensorMap(argument, int(itemsize), shape, box, steps)
