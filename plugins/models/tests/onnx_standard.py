"""The ONNX standard's node tests, from the installed `onnx` package.

This builds each test that ONNX Runtime passes, and fails if one is wrong or too few are right.
"""

import argparse
import enum
import functools
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import metasched
from metasched.backends import ModelOptions
from metasched.workers.forkserver import ForkServer
from metasched_models.graph import interpreter
from metasched_models.onnx.file import OnnxFile
from metasched_models.onnx.importer import import_graph
from metasched_models.shapes import choose_shapes

LEAST_SHARE = 0.9
TOGETHER = 32


class Outcome(enum.Enum):
    RIGHT = "right"
    RIGHT_WITH_CONSTANTS = "right, once its sizes, axes or weights are constants"
    ROUNDED = "right to 1e-2 of the range: it expects no rounding between its float16 nodes"
    REFUSED = "refused"
    WRONG = "WRONG"


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list
    rtol: float
    atol: float
    has_constants: bool = False

    def with_constant(self, names):
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        model.graph.initializer.extend(numpy_helper.from_array(self.inputs[x], x) for x in names)
        inputs = {name: x for name, x in self.inputs.items() if name not in names}
        return replace(self, model=model, inputs=inputs, has_constants=bool(names))

    def forms(self):
        """The tests make everything an input. In a model, sizes, axes and weights are constants.

        The first input always stays one, so that no test passes by being folded away.
        """
        others = {n: x for n, x in list(self.inputs.items())[1:] if isinstance(x, np.ndarray)}
        integers = [name for name, x in others.items() if x.dtype == "int64"]
        return map(self.with_constant, dict.fromkeys([(), tuple(integers), tuple(others)]))

    def judge(self, results):
        if _is_close(list(results), self.expected, self.rtol, self.atol):
            return Outcome.RIGHT_WITH_CONSTANTS if self.has_constants else Outcome.RIGHT
        # The test of an operator's expansion expects just what the operator itself gives.
        if "expanded" in self.name and self.expected[0].dtype == "float16":
            spread = np.ptp(np.append(self.expected[0], 0))
            if _is_close(list(results), self.expected, 0, 1e-2 * spread):
                return Outcome.ROUNDED
        return Outcome.WRONG


def _is_close(actual, expected, rtol, atol):
    if isinstance(expected, list):
        pairs = zip(actual, expected, strict=False)
        return len(actual) == len(expected) and all(_is_close(*p, rtol, atol) for p in pairs)
    if expected is None or expected.dtype.kind in "OU":
        return np.array_equal(actual, expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if "float" not in expected.dtype.name:
        return np.array_equal(actual, expected)
    return np.allclose(actual.astype("f8"), expected.astype("f8"), rtol, atol, equal_nan=True)


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = sorted(collect_testcases(), key=lambda test: test.name)
    found = []
    for test in tests:
        inputs, expected = (list(map(_plain, values)) for values in test.data_sets[0])
        named = dict(zip((x.name for x in test.model.graph.input), inputs, strict=True))
        found.append(Case(test.name, test.model, named, expected, test.rtol, test.atol))
    return found


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def onnx_runtime_passes(case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
        return case.judge(session.run(None, case.inputs)) == Outcome.RIGHT
    except Exception:  # Its errors have no base class of their own.
        return False


def interpreted(path, inputs):
    """What NumPy makes of the imported graph."""
    source = OnnxFile.read(Path(path))
    options = ModelOptions({}, samples=inputs)
    (arguments,) = choose_shapes(source, options)
    outputs, _ = import_graph(source, arguments)
    return interpreter.run(list(outputs.values()), inputs)


def compiled(path, inputs):
    out, db = path.with_name("out"), path.with_name("records.db")
    metasched.build(path, sample_inputs=inputs, output=out, db=db, fallback=False)
    results = metasched.load(out)(**inputs)
    return results if isinstance(results, tuple) else [results]


def interpret(case):
    """The form that is not refused, its outcome, and why."""
    for form in case.forms():
        (verdict,) = _verdicts([form], interpreted)
        if verdict[1] != Outcome.REFUSED:
            break
    return verdict


def build(chosen, together=TOGETHER):
    """As `interpret`, for each. A build takes seconds, so tests of one opset share a model."""
    groups = defaultdict(list)
    for form, outcome, reason in map(interpret, chosen):
        if outcome == Outcome.REFUSED:
            yield form, outcome, reason
        else:
            groups[str(form.model.opset_import)].append(form)
    for group in groups.values():
        for start in range(0, len(group), together):
            yield from _verdicts(group[start : start + together], compiled)


def through_backend(case):
    """As given, with ONNX Runtime for the nodes that cannot be compiled."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepared = metasched.OnnxBackend.prepare(case.model)
    outside = " ".join(node.op_type for node in prepared.session.fallbacks)
    return case, case.judge(prepared.run(case.inputs)), outside


def _verdicts(group, run):
    """Only a `UsageError` is a refusal. A group that fails is halved to find the test at fault."""
    model, inputs = _merged(group) if group[1:] else (group[0].model, group[0].inputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(model, path)
        try:
            results = iter(run(path, inputs))
        except Exception as error:
            if half := len(group) // 2:
                return _verdicts(group[:half], run) + _verdicts(group[half:], run)
            outcome = Outcome.REFUSED if isinstance(error, metasched.UsageError) else Outcome.WRONG
            return [(*group, outcome, " ".join(str(error).replace(folder, "").split()))]
    return [(case, case.judge([next(results) for _ in case.expected]), "") for case in group]


def _merged(group):
    graph, inputs = helper.make_graph([], "merged", [], []), {}
    for case in group:
        graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
        inputs |= {f"{case.name}/{name}": x for name, x in case.inputs.items()}
    version = max(case.model.ir_version for case in group)
    opsets = group[0].model.opset_import
    return helper.make_model(graph, opset_imports=opsets, ir_version=version), inputs


def is_enough(counts):
    right = counts[Outcome.RIGHT] + counts[Outcome.RIGHT_WITH_CONSTANTS]
    return not counts[Outcome.WRONG] and right >= LEAST_SHARE * counts.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[""], help="of the names of the tests to run")
    parser.add_argument("--interpret", action="store_true", help="with NumPy, and build nothing")
    parser.add_argument("--together", type=int, default=TOGETHER, help="tests in one model")
    parser.add_argument("--backend", action="store_true", help="one by one, through OnnxBackend")
    options = parser.parse_args()
    named = (case for case in cases() if any(part in case.name for part in options.parts))
    chosen, counts = filter(onnx_runtime_passes, named), Counter()
    verdicts = map(interpret, chosen) if options.interpret else build(chosen, options.together)
    verdicts = map(through_backend, chosen) if options.backend else verdicts
    with ForkServer.shared():
        for case, outcome, reason in verdicts:
            counts[outcome] += 1
            print(f"{case.name}: {outcome.value}. {reason}", flush=True)
    print(f"\nONNX Runtime passes {counts.total()}. Of those:")
    for outcome in Outcome:
        print(f"{counts[outcome]:6} {outcome.value}")
    return not is_enough(counts)


if __name__ == "__main__":
    sys.exit(main())
