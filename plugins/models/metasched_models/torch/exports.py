"""The programs of torch.export: making one, loading one, and making one a pure function."""

import contextlib
import copy
import dataclasses
import importlib
import inspect
import logging
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from metasched import UsageError, backends

from .aliases import aliases_to_views, constants_to_buffers, separate_overlaps
from .program import AtenProgram, limits_of, to_numpy

_OF_STATE = ("BUFFER_MUTATION", "PARAMETER_MUTATION")
_LEAST_TRACED = 2
"""Export assumes that an open size is at least this, though the program takes 0 and 1 as well."""


def export(name: Path, module: Any, example_inputs: Any) -> Any:
    """Of a copy, since tracing may update the module's buffers. It may be a plain function."""
    if example_inputs is None:
        raise UsageError(f"{name} needs example_inputs=(x, ...), the arguments of one call.")
    if not isinstance(module, torch.nn.Module):
        function, module = module, torch.nn.Module()
        # Built-in functions have no signature for export to name the inputs by.
        module.forward = (
            (lambda *args: function(*args)) if inspect.isbuiltin(function) else function
        )
    is_named = isinstance(example_inputs, Mapping)
    args = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    args, kwargs = ((), dict(example_inputs)) if is_named else (tuple(args), {})
    try:
        with silenced():
            return torch.export.export(*copy.deepcopy((module, args, kwargs)))
    except Exception as error:
        raise UsageError(
            f"torch.export cannot trace {name}: {cause(error)}\n"
            'torch.compile(module, backend="metasched") takes any module.'
        ) from error


def load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise UsageError(f"{path} is truncated, or was not written by torch.export.save.")
    with silenced() as logged:
        try:
            return torch.export.load(path)
        except Exception as error:  # It only logs the cause.
            reason = cause(next((r.exc_info[1] for r in logged if r.exc_info), None) or error)
    # A class that the model takes or gives, as those of transformers do, registers on import.
    wanted = re.search(r"Deserializing ([\w.]+)\.\w+ in pytree is not registered", reason)
    if wanted and wanted[1] not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(wanted[1])
            return load(path)
    raise UsageError(f"PyTorch cannot load {path}: {reason}")


def functional(path: Path, exported: Any) -> AtenProgram:
    """Its updates in place become further outputs. It changes `exported`."""
    samples = _examples(exported)
    try:
        with silenced():
            constants_to_buffers(exported)
            aliases_to_views(exported)
            overlaps = separate_overlaps(exported)
            pure = exported.run_decompositions({})
    except Exception as error:
        raise UsageError(f"{path} holds what is not supported. {cause(error)}") from None
    backends.roll_loops(pure.graph_module)
    results = _outputs(pure, "USER_OUTPUT")
    written, kept = _outputs(pure, "USER_INPUT_MUTATION"), _outputs(pure, *_OF_STATE)
    for name, other in overlaps:
        if name in (target for target, _ in kept):
            raise UsageError(
                f"{path} updates '{name}' in place, and that shares memory with '{other}'. Keep "
                "one buffer for both, and take views of it in `forward`."
            )
    inputs, stored, constants = _inputs(path, pure)
    taken = {*inputs, *(x.name for _, x in (*results, *written, *kept))}
    state = {f"self.{name}" if name in taken else name: stored[name] for name, _ in kept}
    values = {name: to_numpy(constants.pop(x)).copy() for name, x in state.items()}
    limits = limits_of(exported.range_constraints)
    program = AtenProgram.of(
        path,
        pure.graph_module,
        [x for _, x in (*results, *written, *kept)],
        constants,
        inputs=inputs | state,
        samples=samples,
        limits={name: (low * (low > _LEAST_TRACED), high) for name, (low, high) in limits.items()},
        state=values,
    )
    targets = [*(target for target, _ in written), *state]
    names = (x.name for x in program.outputs[len(results) :])
    return dataclasses.replace(program, updates=dict(zip(names, targets, strict=True)))


def _inputs(path: Path, pure: Any) -> tuple[dict[str, Any], dict[str, Any], dict[Any, Any]]:
    """The nodes of the caller's inputs and of the module's tensors, and the constants' values."""
    inputs, stored, constants, tensors = {}, {}, {}, pure.state_dict | pure.constants
    nodes = pure.graph.find_nodes(op="placeholder")
    for spec, node in zip(pure.graph_signature.input_specs, nodes, strict=True):
        if spec.kind.name in ("TOKEN", "CUSTOM_OBJ"):
            raise UsageError(f"{path} has side effects or script objects, which are not supported.")
        if spec.target:
            stored[spec.target], constants[node] = node, tensors[spec.target].detach()
        elif hasattr(spec.arg, "value"):
            constants[node] = spec.arg.value
        else:
            inputs[node.name] = node
    return inputs, stored, constants


def _outputs(pure: Any, *kinds: str) -> list[tuple[str, Any]]:
    """What each updates, and its node. A plain number or a None is no output of an artifact."""
    pairs = zip(pure.graph_signature.output_specs, pure.graph.output_node().args[0], strict=True)
    return [
        (s.target, x) for s, x in pairs if s.kind.name in kinds and isinstance(x, torch.fx.Node)
    ]


def _examples(exported: Any) -> dict[str, Any]:
    specs = (x for x in exported.graph_signature.input_specs if x.kind.name == "USER_INPUT")
    pairs = zip(specs, pytree.tree_leaves(exported.example_inputs), strict=False)
    return {spec.arg.name: to_numpy(x) for spec, x in pairs if torch.is_tensor(x)}


def cause(error: BaseException) -> str:
    """PyTorch wraps the message that names the operator and its node in pages of advice."""
    lines = []
    while error.__cause__ is not None:
        error = error.__cause__
        lines.append(str(error).strip().partition("\n")[0])
    return " ".join(lines) or str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def silenced() -> Iterator[list[logging.LogRecord]]:
    """Gives what PyTorch logs meanwhile, in place of printing it."""
    logged: list[logging.LogRecord] = []
    names = [name for name in logging.root.manager.loggerDict if name.startswith("torch")]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    for handler in handlers:
        handler.addFilter(logged.append)  # type: ignore[arg-type]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield logged
    finally:
        for handler in handlers:
            handler.removeFilter(logged.append)  # type: ignore[arg-type]
