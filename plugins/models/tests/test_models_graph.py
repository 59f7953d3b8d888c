"""What the graph pipeline makes of a model. Nothing is compiled here."""

import numpy as np
import pytest

import small_models
from metasched.backends import ModelOptions
from metasched_models.graph import interpreter, tensors
from metasched_models.graph.nodes import Input, node
from metasched_models.passes.sinking import sink_views
from metasched_models.readers import OnnxReader


def read(path, **shapes):
    return OnnxReader().read_model(path, ModelOptions(shapes))


def steps(program):
    calls = program.model.variants[0].calls
    return [program.tasks[call.task].workload.name.split()[0] for call in calls]


def test_a_transformer_layer_is_nine_kernels_and_no_copy(tmp_path):
    one, three = (
        read(small_models.transformer(tmp_path / f"{n}.onnx", layers=n), ids=((1, 8),))
        for n in (1, 3)
    )
    assert len(steps(three)) - len(steps(one)) == 2 * 9
    assert "copy" not in steps(three)
    assert [t.workload.key for t in one.tasks] == [t.workload.key for t in three.tasks]
    assert sum(task.weight for task in three.tasks) == len(steps(three))
    assert max(task.weight for task in three.tasks) == 3 * 3  # Queries, keys and values.


def test_a_convolutional_network_is_channels_last_with_its_batch_norms_folded(tmp_path):
    program = read(small_models.convolutional(tmp_path / "model.onnx"))
    assert steps(program)[:5] == [
        "conv+add+max",
        "pool_max",
        "conv+add+max",
        "matmul+add+max",
        "conv+add+max+min",
    ]
    assert "copy" not in steps(program)
    assert program.tasks[0].workload.arguments[-1].shape == (1, 20, 20, 16)


def test_a_reshaped_input_is_transposed_in_the_kernel_that_reads_it(tmp_path):
    g = small_models.Graph()
    patches = g.Transpose(g.Reshape(g.input("x", [2, 8, 3, 3]), [2, 8, 9]), perm=[0, 2, 1])
    path = g.save(tmp_path / "model.onnx", g.Add(patches, g.input("positions", [9, 8])))
    assert steps(read(path)) == ["add"]


def test_a_scale_is_not_folded_into_a_layer_that_is_also_used_unscaled(tmp_path):
    g = small_models.Graph()
    product = g.MatMul(g.input("x", [4, 8]), g.random(8, 8))
    program = read(g.save(tmp_path / "model.onnx", product, g.Mul(product, 2.0)))
    assert steps(program) == ["matmul", "mul"]


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_of_views_keeps_its_meaning(seed):
    rng = np.random.default_rng(seed)
    for _ in range(150):
        start = array = rng.integers(100, size=(2, 6, 1, 4))
        x = node(Input("x"), [], array.shape, "int64")
        for step in rng.integers(5, size=7):
            axis = int(rng.integers(array.ndim))
            if step == 0:
                order = rng.permutation(array.ndim).tolist()
                array, x = array.transpose(order), tensors.transpose(x, order)
            elif step == 1:
                shape = [array.size]
                for factor in rng.integers(1, 5, size=3).tolist():
                    shape[-1:] = (
                        [factor, shape[-1] // factor] if shape[-1] % factor == 0 else shape[-1:]
                    )
                array, x = array.reshape(shape), tensors.reshape(x, shape)
            elif step == 2:
                part = slice(array.shape[axis] // 2, None)
                array, x = array[(*[slice(None)] * axis, part)], tensors.along(x, axis, part)
            elif step == 3:
                total = tensors.reduce("sum", x, [axis])
                array, x = array + array.sum(axis, keepdims=True), tensors.apply("add", x, total)
            else:
                other = rng.integers(100, size=[rng.choice([1, n]) for n in array.shape])
                array, x = array + other, tensors.apply("add", x, tensors.constant(other))
        np.testing.assert_array_equal(interpreter.run(sink_views([x]), {"x": start})[0], array)
