"""A seeded sample of PyTorch's own operator samples. opinfo.py runs them all."""

import random

import pytest

pytest.importorskip("torch")

import opinfo

OPERATORS = opinfo.operators()
COMMON = [
    *("gather", "scatter_add", "sgn", "sort", "as_strided_scatter", "searchsorted"),
    *(f"nn.functional.{name}" for name in ("conv2d", "conv_transpose2d", "max_pool2d", "silu")),
    *(f"nn.functional.{name}" for name in ("avg_pool2d", "adaptive_max_pool2d", "pad.reflect")),
    *(f"nn.functional.{name}" for name in ("interpolate.bicubic", "group_norm", "cross_entropy")),
]


def outcomes(name, *, interpret):
    op = OPERATORS[name]
    with opinfo.compiling_everything(interpret=interpret):
        found = (opinfo.outcome(op, sample) for sample in opinfo.samples(op, 1 + interpret))
        return dict(filter(None, found))


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(OPERATORS), 40))
def test_no_operator_is_misread(name):
    assert opinfo.WRONG not in outcomes(name, interpret=True)


@pytest.mark.parametrize("name", COMMON)
def test_common_operators_need_no_fallback(name):
    assert outcomes(name, interpret=True) == {opinfo.COMPILED: ""}


@pytest.mark.parametrize("name", random.Random(0).sample(COMMON, 3))
def test_kernels_agree_with_eager(name):
    assert outcomes(name, interpret=False) == {opinfo.COMPILED: ""}
