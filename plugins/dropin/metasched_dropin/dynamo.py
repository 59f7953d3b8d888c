"""`torch.compile(module, backend="metasched")`.

AOTAutograd deals with updates in place, aliasing, autocast and gradients. It hands over pure graphs
of ATen's operators, forward and backward, and we owe it their values and strides.
"""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._guards import CompileContext, TracingContext

from metasched import UsageError, unknown

from .callers import Caller
from .decompositions import DECOMPOSITIONS
from .graphs import CompiledGraph, UncompiledGraph, first_line
from .rolling.loops import rolled_copy
from .saving import partition

_UNTIL_IT_CONVERGES = {"time": 3600}
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},
    "max-autotune": _UNTIL_IT_CONVERGES,
    "max-autotune-no-cudagraphs": _UNTIL_IT_CONVERGES,
}

_log = logging.getLogger("metasched.dynamo")


def torch_backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end that `torch.compile` finds by name. `options` are `freeze` and `tune`'s."""
    if (mode := mode or "default") not in _MODES:
        raise UsageError(unknown("mode", mode, _MODES))
    options = {**_MODES[mode], **(options or {})}
    freezes = options.pop("freeze", options.pop("freezing", torch._inductor.config.freezing))
    name, caller = _name(), Caller()
    weights: set[str] = set()  # By the names of their inputs, which the backward graph shares.

    def compiler(kind: str, module: Any, example: Sequence[Any]) -> Any:
        is_backward, is_frozen = kind == "backward", freezes and kind == "inference"
        ledger = functools.partial(caller.ledger, is_backward=is_backward)
        own = f"{name} backward" if is_backward else name
        inputs = [x.name for x in module.graph.find_nodes(op="placeholder")]
        if not is_backward:
            weights.update(inputs[n] for n in _weights())
        positions = [n for n, each in enumerate(inputs) if each in weights]
        compiled = CompiledGraph(
            own, module, ledger, options, positions, freezes=is_frozen, is_backward=is_backward
        )

        def boxed(args: list[Any]) -> Any:
            return compiled(*args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    settings = torch._functorch.config
    backend = aot_autograd(
        inference_compiler=functools.partial(compiler, "inference"),
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        partition_fn=functools.partial(partition, budget=settings.activation_memory_budget),
        decompositions=DECOMPOSITIONS,
    )
    try:
        # Donating saved tensors gains us nothing, and would forbid `retain_graph`.
        # With no budget, a scan saves its states alone, and no view of its weights for each step.
        with settings.patch(donated_buffer=False, activation_memory_budget=0.0):
            try:
                if rolled := rolled_copy(graph):
                    return backend(rolled, example_inputs)
            except Exception:  # PyTorch's scan takes less than its loops do.
                _log.debug("cannot trace the loops of %s as scans", name, exc_info=True)
            return backend(graph, example_inputs)
    except (RestartAnalysis, SkipFrame):
        raise
    except Exception as error:
        _log.debug("AOTAutograd cannot trace %s", name, exc_info=True)
        reason = f"AOTAutograd cannot trace it: {first_line(error)}"
        return UncompiledGraph(name, graph, caller.ledger, options, reason)


def _name() -> str:
    """The function's, and the number that PyTorch's logs give this graph."""
    code = TracingContext.get_traced_code() or ()
    return " ".join(
        [*(each.co_name for each in code[:1]), str(CompileContext.current_compile_id())]
    )


def _weights() -> set[int]:
    """The positions of the parameters and buffers that the graph does not update."""
    facts = TracingContext.get().fw_metadata
    return set(facts.static_input_indices).difference(facts.mutated_inp_runtime_indices)
