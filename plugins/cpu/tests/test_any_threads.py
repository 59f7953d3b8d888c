"""A build's check sees one way to cut its loops. Every other must give the same bits."""

import dataclasses

import numpy as np
import pytest

import metasched
from metasched import testing
from metasched.commands import Registry, make_builder
from metasched.runtime import CpuExecutable, empty


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "constants"),
    [
        ("dense:m=150,n=200,k=96,act=gelu", []),
        ("dense:m=150,n=200,k=96,act=relu", ["w"]),
        ("conv2d:h=23,w=19,ci=16,co=48,k=3,pad=1", ["w"]),
    ],
)
def test_the_threads_do_not_change_a_result(spec, constants, tmp_path):
    workload, rng = testing.workload(spec, constants), np.random.default_rng(0)
    builder = make_builder(Registry.discover(), "host", None)
    drawn = [x.candidate for x in metasched.sample(workload, 3).samples if not x.failure]
    builds = [builder.build(workload, x, tmp_path / str(n)) for n, x in enumerate(drawn)]
    builds.append(builder.compile(workload, testing.draw(workload).func, tmp_path / "default"))
    for built in builds:
        signature, target, results = built.signature, dataclasses.asdict(builder.target), []
        fixed, inputs = (
            [rng.normal(size=x.shape).astype(x.dtype) for x in group]
            for group in (signature.constants, signature.inputs)
        )
        for threads in (1, 3, 7, 29):
            kernel = CpuExecutable(built.files, signature, target, threads)
            outputs = [empty(x.shape, x.dtype) for x in signature.outputs]
            for output in outputs:
                output.fill(77)
            kernel.prepare(fixed)(*map(kernel.adapt, (*inputs, *outputs)))
            results.append(outputs)
        np.testing.assert_equal(results[1:], results[:1] * 3)
