"""A model with block-quantised products beside narrow ones gets the rules for both."""

import numpy as np
import pytest

import metasched
from metasched.commands import schedules_of
from metasched_runtime.artifact import Artifact
from open_graphs import session
from small_decoders import quantised
from small_models import Graph


@pytest.mark.slow
def test_four_bit_and_eight_bit_products_in_one_model(tmp_path):
    g = Graph()
    operands, sizes = quantised(g, 64, 32, 4, 32, None)
    low = g.MatMulNBits(g.input("x", [8, 64]), *operands, **sizes, accuracy_level=4)
    weights = g.rng.integers(-128, 128, (64, 32), "int8")
    path = g.save(
        tmp_path / "m.onnx", low, g.MatMulInteger(g.input("q", [8, 64], "uint8"), weights)
    )

    def rules(**settings):
        result = metasched.build(path, output=tmp_path / "out", fallback=False, **settings)
        assert result.warnings == [] or settings
        traces = (trace for _, trace in schedules_of(Artifact.read(tmp_path / "out")))
        return {step.rule for trace in traces for step in trace.steps}

    assert "use-dot-product" not in rules(space="cpu-lowbit")
    assert {"use-low-bit", "use-dot-product"} <= rules()
    inputs = {"x": g.random(8, 64), "q": g.rng.integers(0, 256, (8, 64), "uint8")}
    low, sums = metasched.load(tmp_path / "out")(**inputs)
    np.testing.assert_array_equal(sums, inputs["q"].astype("int32") @ weights)
    expected = session(path).run(None, inputs)[0]
    np.testing.assert_allclose(low, expected, 0, 0.02 * np.abs(expected).max())
