"""PyTorch's own samples of its operators, through `torch.compile`, forward and backward.

    python plugins/dropin/tests/opinfo.py [--samples N] [--interpret] [OPERATOR ...]

It fails if any sample is wrong, or raises where eager does not. A build takes seconds, so all the
samples take a day. With --interpret, NumPy runs the graph that metasched has read in place of
kernels. That takes an hour, and no check hides a misreading behind a fallback.
"""

import argparse
import contextlib
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import metasched
import metasched_dropin.graphs
from metasched.backends import ModelOptions
from metasched_dropin.builds import Note
from metasched_models.graph import interpreter
from metasched_models.graph.specialising import specialised
from metasched_models.importing import imported
from metasched_models.shapes import choose_shapes
from metasched_models.sizing import sizes_of
from metasched_models.torch.program import AtenProgram, to_numpy
from metasched_models.torch.source import AtenSource
from metasched_runtime.tensors import as_tensor

COMPILED, FALLBACK, WRONG = "compiled", "fallback", "WRONG"
NO_KERNEL = "needs no kernel, or Dynamo captures no graph"
PYTORCHS = "fails under AOTAutograd alone too"


class Interpreted:
    """In a kernel's place."""

    def __init__(self, module):
        source = AtenSource.whole(AtenProgram.traced(module))
        self.graph = imported(source, *choose_shapes(source, ModelOptions()))
        self.notes = {"tasks": ["interpreted"]}

    def fill(self, inputs, outputs):
        given = {a.name: to_numpy(x) for a, x in zip(self.graph.inputs, inputs, strict=True)}
        if (sizes := sizes_of(self.graph, given)) is None:
            raise metasched.UsageError(f"it requires {self.graph.requirements}")
        fixed = specialised(self.graph.outputs.values(), sizes)
        results = interpreter.run([fixed[x] for x in self.graph.outputs.values()], given)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(as_tensor(result.copy()).reshape(output.shape))


def interpreted_kernel(identity, build_order, options):
    return Interpreted(build_order().workload), Note(None, {})


@contextlib.contextmanager
def compiling_everything(*, interpret):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(metasched_dropin.graphs, "_LEAST_ELEMENTS", 0))
        if interpret:
            stack.enter_context(
                mock.patch.object(metasched_dropin.graphs, "kernel_for", interpreted_kernel)
            )
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def operators(dtype=torch.float32):
    """By name. Those whose results are left uninitialised cannot be compared."""
    usable = (x for x in op_db if dtype in x.supported_dtypes("cpu"))
    return {
        x.full_name: x
        for x in usable
        if not x.has_nondeterministic_output and "empty" not in x.name
    }


def samples(op, count, dtype=torch.float32):
    torch.manual_seed(0)
    needs_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(op.sample_inputs("cpu", dtype, requires_grad=needs_gradients))
    return random.Random(op.full_name).sample(found, min(count or len(found), len(found)))


def results(function, sample):
    """The outputs, and the gradients of the inputs."""
    torch.manual_seed(0)
    outputs = pytree.tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
    given = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
    leaves, roots = (
        [x for x in xs if getattr(x, "requires_grad", False)] for xs in (given, outputs)
    )
    if not leaves or not roots:
        return outputs, ()
    weights = [torch.randn(x.shape, dtype=x.dtype) for x in roots]
    found = torch.autograd.grad(roots, leaves, weights, allow_unused=True, materialize_grads=True)
    return outputs, found


def outcome(op, sample, dynamic=False):
    """One of the kinds above, and what lies behind it. None if eager raises."""

    def compared(backend):
        torch.compiler.reset()
        fast = torch.compile(
            lambda *args, **kwargs: op.op(*args, **kwargs), backend=backend, dynamic=dynamic
        )
        actual = results(fast, sample)
        is_narrow = any(getattr(x, "itemsize", 4) == 2 for x in actual[0])
        share = 5e-2 if is_narrow else 5e-4
        torch.testing.assert_close(actual, expected, atol=share, rtol=share, equal_nan=True)
        return metasched.explain(fast)

    try:
        expected = results(op.op, sample)
    except Exception:
        return None
    try:
        report = compared("metasched")
    except Exception as error:
        problem = " ".join(f"{error!r} for {sample.summary()}".split())
        try:
            compared("aot_eager")
        except Exception:
            return PYTORCHS, problem
        return WRONG, problem
    reasons = [node.reason for graph in report.graphs for node in graph.fallbacks]
    return (
        (FALLBACK, reasons[0])
        if reasons
        else (COMPILED if report.compiled_calls else NO_KERNEL, "")
    )


def inductor_generates(op, sample):
    """Whether Inductor lowers all of its forward pass, with no call back into eager."""
    from torch._inductor import decomposition, lowering

    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def call(tensors):
        given = iter(tensors)
        own = [next(given) if torch.is_tensor(x) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(own, structure)
        return op.op(*args, **kwargs)

    try:
        trace = make_fx(torch.func.functionalize(call), decomposition.select_decomp_table(), "fake")
        graph = trace([x.detach() for x in leaves if torch.is_tensor(x)]).graph
    except Exception:
        return False
    targets = [x.target for x in graph.nodes if isinstance(x.target, torch._ops.OpOverload)]
    return all(x in lowering.lowerings and x not in lowering.fallbacks for x in targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR")
    parser.add_argument("--samples", type=int, help="for each operator; by default, all")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--interpret", action="store_true")
    parser.add_argument("--dynamic", action="store_true", help="leave the sizes open")
    given = parser.parse_args()
    dtype, tally = getattr(torch, given.dtype), Counter()
    with compiling_everything(interpret=given.interpret):
        for name, op in operators(dtype).items():
            chosen = samples(op, given.samples, dtype) if name in (given.names or [name]) else []
            found = dict(filter(None, (outcome(op, sample, given.dynamic) for sample in chosen)))
            if kind := next(
                (x for x in (WRONG, PYTORCHS, FALLBACK, COMPILED, NO_KERNEL) if x in found), None
            ):
                is_inductors = inductor_generates(op, chosen[0])
                tally[kind, is_inductors] += 1
                print(f"{name}{'*' * is_inductors}: {kind} {found[kind][:400]}", flush=True)
    print("\noperators, and of them those that Inductor generates code for (*):")
    for kind in (COMPILED, NO_KERNEL, FALLBACK, PYTORCHS, WRONG):
        print(f"{tally[kind, False] + tally[kind, True]:5} {tally[kind, True]:5}  {kind}")
    return any(kind == WRONG for kind, _ in +tally)


if __name__ == "__main__":
    sys.exit(main())
