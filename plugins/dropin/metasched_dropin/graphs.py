"""Running one graph for `torch.compile`. It is built at its first call, on that call's inputs."""

import contextlib
import hashlib
import logging
import re
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from metasched import Kernel, UsageError
from metasched.backends import FallbackNode
from metasched.commands import progress_display
from metasched.runtime import OpenMp, as_array, as_tensor

from .boundary import Layout, Output, Split, computes, inverse
from .builds import BuildOrder, Note, kernel_for
from .callers import Ledger
from .devices import options_for, undisturbed
from .freezing import Frozen
from .report import GraphReport

_LEAST_ELEMENTS = 256
_JITTER = 0.1
_NEXT_GRAPH_SECONDS = 20
_TINY = f"its inputs and outputs have under {_LEAST_ELEMENTS} elements"
_FLAG = re.compile(r"(?<![\w-])--[a-z]")
_PYTORCHS_THREADS = OpenMp(torch._C.__file__)

_log = logging.getLogger("metasched.dynamo")


class _Declined(Exception):
    """PyTorch is to run this call, which says nothing about later ones."""


class UncompiledGraph:
    """One that PyTorch runs whole."""

    def __init__(
        self,
        name: str,
        module: Any,
        ledger: Callable[[], Ledger],
        options: Mapping[str, Any],
        reason: str,
    ) -> None:
        self._module, self._ledger, self._reason = module, ledger, reason
        self._may_fall_back, self._is_told = options.get("fallback", True), reason == _TINY
        self.report = GraphReport(fallbacks=[FallbackNode("graph", name, reason, 1.0)], name=name)

    def __call__(self, *args: Any) -> Any:
        results = self._module.forward(*args)  # Its own errors come first.
        message = f"PyTorch runs the graph '{self.report.name}': {self._reason}"
        if not self._may_fall_back:
            raise UsageError(message)
        self._ledger().count(self.report, is_compiled=False, is_new=True)
        if not self._is_told:
            self._is_told = True
            warnings.warn(f"metasched: {message}", stacklevel=2)
        return results


@dataclass
class _Build:
    kernel: Kernel
    passed: Sequence[int]
    """The core's inputs that are not packed."""
    strays: Sequence[int]
    """Those of `passed`, by their positions there, that are on the host in a graph for a GPU."""
    report: GraphReport
    is_new: bool = True


class CompiledGraph:
    def __init__(
        self,
        name: str,
        module: Any,
        ledger: Callable[[], Ledger],
        options: Mapping[str, Any],
        weights: Collection[int],
        *,
        freezes: bool,
        is_backward: bool,
    ) -> None:
        """`weights` are the positions of the parameters and buffers among its inputs."""
        self._name, self._module, self._ledger, self._options = name, module, ledger, options
        self._lock, self._is_backward = threading.Lock(), is_backward
        self._weights = set(weights)
        self._uncompiled: dict[str, UncompiledGraph] = {}
        self._is_worth_it = not options.get("fallback", True)
        self._obstacle: str | None = None
        try:
            self._split = Split(module)
        except UsageError as error:
            self._obstacle = str(error)
        else:
            self._options = {**options_for(self._split.device), **options}
            frozen = self._weights.intersection(self._split.positions) if freezes else ()
            self._builds = Frozen[_Build | str](frozen)

    def __call__(self, *args: Any) -> Any:
        if self._obstacle:
            return self._in_pytorch(self._obstacle if self._has_work(args) else _TINY, args)
        if not self._split.outputs:  # It only takes views.
            return self._module.forward(*args)
        try:
            if any(args[n].storage_offset() != at for n, at in self._split.offsets.items()):
                raise _Declined("an input starts elsewhere in its memory than when it was traced.")
            return self._split.outer(lambda *given: self._core(args, *given), *args)
        except (_Declined, UsageError) as refusal:  # PyTorch takes the call, or says why not.
            reason = first_line(refusal)
        return self._in_pytorch(reason, args)

    def _in_pytorch(self, reason: str, args: Sequence[Any]) -> Any:
        kind = re.sub(r"-?\d+", "", reason)  # Other sizes are no other reason.
        if kind not in self._uncompiled:
            made = UncompiledGraph(self._name, self._module, self._ledger, self._options, reason)
            self._uncompiled[kind] = made
        return self._uncompiled[kind](*args)

    def _has_work(self, args: Sequence[Any], layouts: Sequence[Layout] = ()) -> bool:
        if not self._is_worth_it:
            read = sum(x.numel() for x in args if torch.is_tensor(x))
            written = sum(torch.Size(layout[0]).numel() for layout in layouts if layout)
            self._is_worth_it = max(read, written) >= _LEAST_ELEMENTS
        return self._is_worth_it

    def _core(self, args: Sequence[Any], inputs: Sequence[Any], layouts: Sequence[Layout]) -> Any:
        if not self._has_work(args, layouts):
            raise _Declined(_TINY)
        with self._lock:
            build = self._builds.build_for(args, lambda packed: self._built(inputs, packed))
        if isinstance(build, str):
            raise _Declined(build)
        passed, outputs = [inputs[n].contiguous() for n in build.passed], self._split.outputs
        with _PYTORCHS_THREADS:
            if build.report.fallbacks or None in layouts:
                results = list(map(_adopted, outputs, layouts, build.kernel.run(passed)))
            else:
                for n in build.strays:  # A kernel would wait for the GPU. A clone is never pinned.
                    passed[n] = passed[n].clone().to(self._split.device, non_blocking=True)
                results = _filled(build.kernel, passed, outputs, layouts)
        self._ledger().count(build.report, is_compiled=True, is_new=build.is_new)
        build.is_new = False
        return results

    def _built(self, inputs: Sequence[Any], packed: Collection[int]) -> _Build | str:
        """Or else why it cannot be built."""
        if odd := {type(x) for x in inputs} - {torch.Tensor, torch.nn.Parameter}:
            return f"it takes a {odd.pop().__name__}."
        started, positions = time.monotonic(), self._split.positions
        weights = {n: x for n, x in enumerate(inputs) if positions[n] in packed}
        passed = [n for n in range(len(inputs)) if n not in weights]
        core = _with_weights(self._split.core, weights)
        given = [inputs[n] for n in passed]
        for node, n in zip(core.graph.find_nodes(op="placeholder"), passed, strict=True):
            node.meta["is_parameter"] = positions[n] in self._weights
        try:
            with undisturbed(self._split.device):
                for sample in (*[_jittered] * self._is_backward, _as_given, _drawn):
                    kernel, note, is_cached = self._kernel_for(core, given, sample)
                    if "--sample-inputs" not in (note.error or ""):  # As when all give NaN.
                        break
        except _Declined:
            raise
        except Exception as error:  # Any fault of ours must leave the program running.
            _log.debug("cannot build %s", self._name, exc_info=True)
            return first_line(error)
        if kernel is None:
            return first_line(note.error)
        fallbacks = [
            FallbackNode(x.op_type, x.name, first_line(x.reason), x.share) for x in note.fallbacks
        ]
        work = {x.name for x in core.graph.nodes if computes(x)}
        if fallbacks and work <= {x.name for x in fallbacks}:
            worst = max(fallbacks, key=lambda x: ("too small" not in x.reason, x.share))
            return f"none of it is worth compiling without {worst.op_type}: {worst.reason}."
        for warning in note.warnings:
            _log.info("%s: %s", self._name, first_line(warning))
        waited = time.monotonic() - started
        tasks = list(kernel.notes["tasks"])
        strays = [n for n, x in enumerate(given) if x.device != self._split.device]
        report = GraphReport(tasks, fallbacks, waited, is_cached, self._name)
        return _Build(kernel, passed, strays, report)

    def _kernel_for(
        self, core: Any, inputs: Sequence[Any], sample: Callable[[Any], Any]
    ) -> tuple[Kernel | None, Note, bool]:
        """`sample` makes the check's floats. Also gives whether the cache had the kernel."""
        shown: list[Callable[[Any], None]] = []
        with contextlib.ExitStack() as stack:

            def build_order() -> BuildOrder:
                plain = (x.detach().contiguous() for x in inputs)
                samples = [sample(x) if x.is_floating_point() else x for x in plain]
                try:
                    core.forward(*samples)
                except Exception as error:  # The cache must not blame the graph for these inputs.
                    raise _Declined(first_line(error)) from None
                is_watched = sys.stderr is not None and sys.stderr.isatty()
                shown.append(stack.enter_context(progress_display()) if is_watched else _log.debug)
                _log.info("building the graph '%s'", self._name)
                core.meta.update(example_inputs=samples)
                return BuildOrder(core, linger_s=_NEXT_GRAPH_SECONDS)

            options = {"on_progress": lambda progress: shown[0](progress), **self._options}
            kernel, note = kernel_for((_identity(core), sample.__name__), build_order, options)
        return kernel, note, not shown


def _with_weights(core: Any, weights: Mapping[int, Any]) -> Any:
    """A copy of the graph, which holds these of its inputs."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(core.graph, {}))
    module = torch.fx.GraphModule(core, graph)
    nodes = graph.find_nodes(op="placeholder")
    for number, weight in weights.items():
        module.register_buffer(f"weight{number}", weight.detach())
        with graph.inserting_after(nodes[-1]):
            held = graph.get_attr(f"weight{number}")
        nodes[number].replace_all_uses_with(held, propagate_meta=True)
    for number in weights:
        graph.erase_node(nodes[number])
    module.recompile()
    return module


def _identity(core: Any) -> object:
    """The graph with its types, the limits of its open sizes, and what it holds."""
    shapes = (x.meta["val"].shape for x in core.graph.find_nodes(op="placeholder"))
    sizes = [n.node for shape in shapes for n in shape if isinstance(n, torch.SymInt)]
    limits = {f"{s} {n.shape_env.var_to_range[s]}" for n in sizes for s in n.expr.free_symbols}
    held = [(name, _digest(x)) for name, x in core.named_buffers(remove_duplicate=False)]
    text = core.print_readable(print_output=False, include_stride=True, include_device=True)
    return torch.__version__, text, sorted(limits), held


def _digest(tensor: Any) -> str:
    content = np.ascontiguousarray(as_array(tensor.resolve_conj().resolve_neg().cpu()))
    return hashlib.sha256(content.reshape(-1).view(np.uint8).data).hexdigest()


def _as_given(x: Any) -> Any:
    return x


def _jittered(x: Any) -> Any:
    """Some gradients are nothing but rounding error, such as that of a bias before a norm.

    No check could judge them, unless the saved tensors cease to match each other exactly.
    """
    return x * (1 - _JITTER * torch.rand_like(x))


def _drawn(x: Any) -> Any:
    """Small positive floats suit most graphs."""
    return 0.01 + 0.1 * torch.rand_like(x)


def _filled(
    kernel: Kernel, inputs: Sequence[Any], outputs: Sequence[Output], layouts: Sequence[Any]
) -> list[Any]:
    results = list(map(_allocated, outputs, layouts))
    views = list(map(_in_memory_order, outputs, results))
    places = [x.contiguous() for x in views]
    kernel.fill(inputs, places)
    for view, place in zip(views, places, strict=True):
        if place is not view:  # It has gaps.
            view.copy_(place)
    return results


def _adopted(output: Output, layout: Layout, array: Any) -> Any:
    """A copy, since a framework's part may give a view."""
    value = array if torch.is_tensor(array) else as_tensor(array).reshape(array.shape)
    if layout is None:
        value = value.permute(inverse(output.order)) if output.order else value
        return value.to(output.device, copy=True)
    result = _allocated(output, layout)
    _in_memory_order(output, result).copy_(value)
    return result


def _allocated(output: Output, layout: Any) -> Any:
    return torch.empty_strided(*layout, dtype=output.dtype, device=output.device)


def _in_memory_order(output: Output, x: Any) -> Any:
    return x if output.order is None else x.permute(output.order)


def first_line(problem: object) -> str:
    """Without advice that only a user of the command line can follow."""
    sentences = re.split(r"(?<=\.) ", str(problem).strip().partition("\n")[0])
    return " ".join(each for each in sentences if not _FLAG.search(each))
