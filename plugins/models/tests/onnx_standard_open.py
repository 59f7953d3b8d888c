"""The ONNX standard's node tests, with their inputs' dimensions open. Nothing is compiled.

Each has to be refused cleanly, or be right at its own sizes and at whichever others both it and
ONNX Runtime take. Only this script tries 0 as well, since ONNX Runtime is not safe there.
"""

import math
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import onnx_standard
import open_graphs
from metasched import UsageError
from metasched_models.graph.constraints import nearest_valid
from metasched_models.sizing import sizes_of
from onnx_standard import Outcome

UNSAFE_IF_EMPTY = ("instancenorm", "matmulinteger", "qlinearmatmul")
"""ONNX Runtime crashes, or gives uninitialised memory."""
MOST_ELEMENTS = 100_000
"""Its sums drift beyond that."""


def with_open_inputs(case, kept):
    """A dimension of 1 may broadcast, which an open one does not. So those stay."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value in (x for x in model.graph.input if x.name in case.inputs):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value > 1 and axis not in kept:
                dim.Clear()
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    return model


def other_inputs(graph, inputs, least):
    """With all the dimensions 1 or larger, and each in turn `least`, 1 or larger."""
    own = sizes_of(graph, inputs)
    wanted = [dict.fromkeys(own, 1), {name: 2 * n + 1 for name, n in own.items()}]
    wanted += [own | {name: new} for name, n in own.items() for new in {least, 1, n + 1}]
    for sizes in wanted:
        sizes = nearest_valid(sizes, [each.size for each in graph.requirements])
        if sizes not in (None, own) and math.prod(sizes.values()) < MOST_ELEMENTS:
            yield {a.name: np.resize(inputs[a.name], a.at(sizes).shape) for a in graph.inputs}


def verdict(case, path, least=1):
    """The outcome, and why. If it is refused, heads and then weights get to stay fixed."""
    *_, weighted = case.forms()
    for form, kept in (case, ()), (case, (1,)), (weighted, ()):
        onnx.save(with_open_inputs(form, kept), path)
        if (found := _verdict(form, path, least))[0] != Outcome.REFUSED:
            break
    return found


def _verdict(case, path, least):
    try:
        graph = open_graphs.opened(path)
    except UsageError as error:
        return Outcome.REFUSED, str(error).removeprefix(f"{path}: ").partition("\n")[0]
    if (results := open_graphs.run(graph, case.inputs)) is None:
        return Outcome.REFUSED, "its own sizes do not meet what was learnt"
    if (outcome := case.judge(results)) == Outcome.WRONG:
        return outcome, "at its own sizes"
    judge = open_graphs.session(path)
    for inputs in other_inputs(graph, case.inputs, least):
        if "causal" in case.name and _is_one_query_for_new_keys(inputs):
            continue
        try:
            expected = judge.run(None, inputs)
        except Exception:  # Its errors have no base class of their own.
            continue
        if not all(map(_is_close, open_graphs.run(graph, inputs), expected)):
            return Outcome.WRONG, f"at {[x.shape for x in inputs.values()]}"
    return outcome, ""


def _is_one_query_for_new_keys(inputs):
    """There ONNX Runtime drops the causal mask, which the standard and its reference keep."""
    return "past_key" in inputs and inputs["Q"].shape[-2] == 1 < inputs["K"].shape[-2]


def _is_close(actual, expected):
    if actual.shape != expected.shape:
        return False
    tolerance = 1e-2 if actual.itemsize == 2 else 1e-4
    return np.allclose(actual.astype("f8"), expected.astype("f8"), tolerance, tolerance, True)


def verdicts(cases):
    """For those that are right with fixed shapes, in the form in which they are."""
    with tempfile.TemporaryDirectory() as folder:
        for case in filter(onnx_standard.onnx_runtime_passes, cases):
            form, outcome, _ = onnx_standard.interpret(case)
            if outcome != Outcome.REFUSED:
                least = int(any(name in case.name for name in UNSAFE_IF_EMPTY))
                yield form, *verdict(form, Path(folder, "model.onnx"), least)


def main():
    parts, counts = sys.argv[1:] or [""], Counter()
    chosen = (case for case in onnx_standard.cases() if any(x in case.name for x in parts))
    for case, outcome, reason in verdicts(chosen):
        counts[outcome] += 1
        print(f"{case.name}: {outcome.value}. {reason}", flush=True)
    for outcome in Outcome:
        print(f"{counts[outcome]:6} {outcome.value}")
    return bool(counts[Outcome.WRONG])


if __name__ == "__main__":
    sys.exit(main())
