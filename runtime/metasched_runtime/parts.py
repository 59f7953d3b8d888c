"""A loaded model whose compiled parts take turns with its framework's, or that has branches."""

import contextlib
import functools
import json
import mmap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from metasched_runtime import frameworks, native
from metasched_runtime.artifact import Artifact
from metasched_runtime.dlpack import as_array
from metasched_runtime.errors import UsageError
from metasched_runtime.kernel import Kernel, by_name, refuse_gradients, viewed
from metasched_runtime.signature import Argument

PLAN = "parts.json"
"""Among an artifact's files: the model's arguments, the package that it needs, and its steps.

A step names its inputs and outputs. It has the numbers of some signatures, or a file for the
framework, or both. Then the framework takes the calls that the compiled code refuses.
Or it has two `branches`, each a list of steps. It takes the second if its first input is true.
"""


@dataclass(frozen=True)
class _Step:
    run: frameworks.Run
    inputs: Sequence[str]
    outputs: Sequence[str]
    spent: Sequence[str]
    """The values that nothing needs after it."""


class Parts(Kernel):
    """The shapes in `outputs` are only typical, since they may depend on the inputs' values."""

    def __init__(
        self,
        artifact: Artifact,
        compiled: Callable[[Sequence[int]], Kernel],
        constants: Mapping[str, Any] | None,
        threads: int,
    ) -> None:
        plan = json.loads(artifact.files[PLAN].read_bytes())
        self.name, self._package, self._state = artifact.name, plan["needs"], None
        inputs, self.outputs = (tuple(map(Argument.from_json, plan[k])) for k in ("in", "out"))
        given = by_name(self.name, inputs, (), constants or {})
        self._bound = {name: as_array(value).copy() for name, value in given.items()}
        self.inputs = tuple(argument for argument in inputs if argument.name not in given)

        def planned(steps: Sequence[Any], outputs: Sequence[str]) -> list[_Step]:
            found, needed = list[_Step](), set(outputs)
            for step in reversed(steps):
                if "branches" in step:
                    branches = [planned(each, step["outputs"]) for each in step["branches"]]
                    run = _choosing(branches, step["inputs"], step["outputs"])
                else:
                    kernel = compiled(step["signatures"]) if "signatures" in step else None
                    run = self._runner(kernel, artifact.files.get(step.get("file")), threads)
                spent = list(set(step["inputs"]) - needed)
                found.insert(0, _Step(run, step["inputs"], step["outputs"], spent))
                needed.update(spent)
            return found

        self._steps = planned(plan["steps"], [argument.name for argument in self.outputs])

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        refuse_gradients(self.name, args, named)
        given = by_name(self.name, self.inputs, args, named)
        if missing := [str(a) for a in self.inputs if a.name not in given]:
            raise UsageError(f"{self.name} is missing the input {', '.join(missing)}.")
        results = self.run([given[argument.name] for argument in self.inputs])
        if out is not None:
            results = list(map(_copied, self.outputs, results, self._destinations(out, ())))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(self.inputs, inputs, strict=True)
        values = self._bound | {a.name: x if self._takes(x) else viewed(a, x) for a, x in pairs}
        _follow(self._steps, values)
        return [values[argument.name] for argument in self.outputs]

    def _takes(self, value: Any) -> bool:
        """As it is: PyTorch's parts, and the kernels between them, can keep it on the GPU."""
        return self._package == "torch" and getattr(value, "is_cuda", False)

    def _runner(self, kernel: Kernel | None, path: Path | None, threads: int) -> frameworks.Run:
        if path is None:
            assert kernel is not None
            return kernel.run
        with path.open("rb") as file:  # The folder may be gone by the time that it is needed.
            content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        outside = functools.cache(lambda: self._outside(content[:], threads))
        if kernel is None:
            return outside()

        def either(inputs: Sequence[Any]) -> Sequence[Any]:
            with contextlib.suppress(UsageError):
                return kernel.run(inputs)
            return outside()(inputs)

        return either

    def _outside(self, content: bytes, threads: int) -> frameworks.Run:
        run = frameworks.open_part(self._package, content, threads)
        rest = native.library().metasched_native_rest

        def outside(inputs: Sequence[Any]) -> Sequence[Any]:
            rest()
            try:
                return run(inputs)
            except Exception as error:  # Its errors have no base class of their own.
                raise UsageError(f"{self.name}: {self._package} says: {error}") from error

        return outside


def _follow(steps: Sequence[_Step], values: dict[str, Any]) -> None:
    for step in steps:
        results = step.run([values[name] for name in step.inputs])
        values.update(zip(step.outputs, results, strict=True))
        for name in step.spent:
            del values[name]


def _choosing(
    branches: Sequence[Sequence[_Step]], inputs: Sequence[str], outputs: Sequence[str]
) -> frameworks.Run:
    def run(given: Sequence[Any]) -> Sequence[Any]:
        if given[0].size != 1:
            raise UsageError(f"the condition '{inputs[0]}' has {given[0].size} elements, not one.")
        values = dict(zip(inputs, given, strict=True))
        _follow(branches[bool(given[0].item())], values)
        return [values[name] for name in outputs]

    return run


def _copied(argument: Argument, result: Any, destination: Any) -> Any:
    view = as_array(destination)
    if (view.shape, view.dtype) != (result.shape, result.dtype):
        raise UsageError(
            f"the output '{argument.name}' is {result.dtype}{list(result.shape)}, and the array "
            f"given for it is {view.dtype}{list(view.shape)}."
        )
    np.copyto(view, result)
    return destination
