"""Several shapes share their weights, and only a kernel that was measured is called a record."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import metasched
from metasched.rules import Choice, Rule, Space
from metasched.searching import Store

SMALL, LARGE = (2, 16), (8, 16)


class Panels(Rule):
    """Packs the weight in panels, whose width by default depends on the number of rows."""

    name = "panels"
    widths: tuple[int, ...] = (2, 8)

    def place(self, sch, block):
        info = sch.info(block)
        if info and info.is_reduction:
            width = sch.sample("width", Choice(self.widths, default=info.axes[0].extent))
            copy = sch.cache_read(block, 1, "global")
            sch.transform_layout(copy, ("write", 0), lambda k, n: (n // width, k, n % width))


@pytest.fixture
def job(tmp_path):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ("n", 16)) for n in "xy")
    weight = numpy_helper.from_array(np.random.default_rng(0).random((16, 16), "float32"), "w")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, path := tmp_path / "model.onnx")
    space, output = Space("panels", "cpu", (Panels(),)), tmp_path / "out"
    inputs = {"x": [SMALL, LARGE]}
    return lambda run, **more: run(path, space=space, output=output, inputs=inputs, **more)


@pytest.mark.slow
def test_a_kernel_that_takes_a_records_place_is_measured_or_is_no_record(job):
    tuned = job(metasched.tune, trials=2)
    assert [trace.decisions[0].value for trace in tuned.traces] == [8, 8] and not tuned.warnings
    built = job(metasched.build)
    assert (built.sources, built.warnings) == (["records", "records"], [])

    with contextlib.closing(Store()) as store:
        assert store.execute("SELECT count(latency) FROM trials") == [(3,)]
        store.execute("DELETE FROM trials WHERE standing IS NULL")
    built = job(metasched.build)
    assert built.sources == ["defaults", "records"]
    assert "none packs its weights as the largest shape does" in built.warnings[0]
