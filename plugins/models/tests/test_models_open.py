"""Models whose dimensions stay open: their graphs, tasks and variants. Nothing is compiled here."""

import numpy as np
import pytest

import open_graphs
import small_models
from metasched import UsageError
from metasched.backends import ModelOptions
from metasched_models.readers import OnnxReader
from metasched_runtime.sizes import value_of
from open_graphs import assert_right
from small_models import Graph, step, tokens

IMAGES = ("batch", 3, "height", "width")


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


def read(path, **options):
    return OnnxReader().read_model(path, ModelOptions(**options))


def shapes(graph):
    return {argument.name: str(list(argument.extents)) for argument in graph.inputs}


def refusals(graph, **sizes):
    return [each.reason for each in graph.requirements if value_of(each.size, sizes) < 0]


def test_a_transformer_takes_any_batch_and_any_length_within_its_positions(path):
    small_models.transformer(path)
    graph = assert_right(path, tokens(1), tokens(7, 3), tokens(64, 2), tokens(1, 5))
    assert refusals(graph, batch=1, length=65) == [
        "Add in node 'Add_v9' needs length to be at most 64"
    ]


def test_it_has_the_kernels_that_it_has_for_a_fixed_batch(path):
    def kernels(**options):
        program = read(small_models.transformer(path), **options)
        calls = program.model.variants[0].calls
        return [program.tasks[call.task].workload.name.split()[0] for call in calls]

    assert kernels() == kernels(shapes={"ids": ((3, 7),)})


def test_only_products_have_a_task_for_each_sub_range(path):
    program = read(small_models.transformer(path), ranges={"batch": (1, 4), "length": (1, 999)})
    shipped = program.model.shipped
    assert [str(v.serves) for v in shipped] == [
        *(f"{rows} - batch*length" for rows in (1, 16, 128)),
        "None",
    ]
    assert max(variant.sizes["length"] for variant in shipped) <= 64
    for calls in zip(*(variant.calls for variant in shipped), strict=True):
        is_product = program.tasks[calls[0].task].workload.name.startswith("matmul")
        assert (len({call.task for call in calls}) > 1) == is_product
    assert sum(task.weight for task in program.tasks) == sum(len(v.calls) for v in shipped)
    others = program.model.variants[len(shipped) :]
    assert others and all(any(v.calls == s.calls for s in shipped) for v in others)
    assert sum(bool(variant.specials) for variant in program.model.variants) == 1


def test_a_decoder_learns_the_length_of_its_mask(path):
    small_models.decoder(path)
    graph = assert_right(path, step(1, 1, 0), step(2, 5, 0), step(1, 1, 9), step(3, 4, 36))
    assert shapes(graph)["mask"] == "[batch, length + past]"
    (reason,) = refusals(graph, batch=1, length=2, past=39)
    assert reason.endswith("needs length + past to be at most 40")
    variants = read(path).model.variants
    assert any(variant.sizes["past"] == 0 for variant in variants)
    assert not any(refusals(graph, **variant.sizes) for variant in variants)


def test_a_quantised_model_has_guides_at_every_size_even_where_it_is_empty(path):
    g = Graph()
    steps, scale, zero = g.DynamicQuantizeLinear(g.input("x", ["m", "n", 8]), outputs=3)
    total = g.MatMulInteger(steps, g.random(8, 4, scale=30).astype("int8"), zero)
    variants = read(g.save(path, g.Mul(g.Cast(total, to=1), scale))).model.variants
    assert any(0 in variant.sizes.values() for variant in variants)
    for variant in variants:
        operands = {name for call in variant.calls for name in call.operands}
        assert len(variant.guides) == len(variant.examples)
        assert all(guide.rounded and set(guide.rounded) <= operands for guide in variant.guides)


def test_a_convolutional_network_takes_any_image(path):
    small_models.convolutional(path, ("batch", "channels", "height", "width"))
    sizes = (1, 3, 1, 1), (2, 3, 9, 20), (1, 3, 16, 2), (3, 3, 7, 7)
    graph = assert_right(path, *({"image": Graph().random(*shape)} for shape in sizes))
    assert shapes(graph) == {"image": "[batch, 3, height, width]"}
    (typical,) = (variant.sizes for variant in read(path).model.shipped)
    assert typical["batch"] <= 8 and 160 <= typical["height"] <= 384


def test_a_skip_connection_needs_even_sides_and_its_examples_have_them(path):
    g = Graph()
    x = g.input("image", IMAGES)
    small = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    g.save(path, g.Concat(x, g.Resize(small, "", np.float32([1, 1, 2, 2])), axis=1))
    graph = assert_right(path, {"image": g.random(2, 3, 2, 6)})
    assert refusals(graph, batch=1, height=4, width=5)
    assert all(variant.sizes["height"] % 2 == 0 for variant in read(path).model.variants)


def test_dimensions_with_no_name_get_one_and_those_that_meet_become_one(path):
    g = Graph()
    g.save(path, g.Add(g.input("a.b", [None, None]), g.input("c", ["rows", None])))
    assert shapes(open_graphs.opened(path)) == dict.fromkeys(["a.b", "c"], "[rows, a_b_1]")
    (*_, variant) = read(path, ranges={"rows": (3, 3), "c_1": (5, 5)}).model.shipped
    assert variant.sizes == {"rows": 3, "a_b_1": 5}


def test_input_fixes_only_what_it_names(path):
    small_models.decoder(path)
    shipped = read(path, shapes={"ids": ((1, 1), (1, 8))}).model.shipped
    assert {variant.arguments[0].extents for variant in shipped} == {(1, 1), (1, 8)}
    assert all(list(variant.sizes) == ["past"] for variant in shipped)


def size(g, x, axis):
    return g.Gather(g.Shape(x), [axis])


def counted(g, x):
    return g.Cast(g.Range(0, g.Gather(g.Shape(x), 1), 1), to=1)


def halved(g, x):
    return g.Cast(g.Floor(g.Mul(g.Cast(size(g, x, 1), to=1), 0.5)), to=7)


def assigned(g, x):
    rows, columns = (g.Range(n, g.Gather(g.Shape(x), n), n + 1) for n in (0, 1))
    rows = g.Unsqueeze(rows, [1])
    shape = g.Shape(g.Add(rows, columns))
    indices = g.Concat(*(g.Unsqueeze(g.Expand(i, shape), [-1]) for i in (rows, columns)), axis=-1)
    return g.ScatterND(x, indices, g.Exp(g.Slice(x, [1], [2**62], [1], [2])))


EXPRESSIONS = {
    "last": lambda g, x: g.Add(x, g.Slice(x, [-1], [2**63 - 1], [1])),
    "differences": lambda g, x: g.Sub(g.Slice(x, [1], [2**62], [1]), g.Slice(x, [0], [-1], [1])),
    "clipped": lambda g, x: g.Slice(x, [1], [4], [1]),
    "reversed": lambda g, x: g.Slice(x, [-1], [-(2**63)], [1], [-2]),
    "half": lambda g, x: g.Slice(x, [0], halved(g, x), [1]),
    "counted": lambda g, x: g.Add(x, counted(g, x)),
    "sizes": lambda g, x: g.Mod(g.Sub(g.Shape(x), 3), 2),
    "scaled": lambda g, x: g.Div(x, g.Sqrt(g.Cast(size(g, x, 1), to=1))),
    "compared": lambda g, x: g.Where(g.Equal(size(g, x, 1), 1), x, g.Neg(x)),
    "mean": lambda g, x: g.ReduceMean(x, axes=[1]),
    "tiled": lambda g, x: g.Tile(x, g.Shape(x)),
    "causal": lambda g, x: g.Trilu(x, g.Sub(g.Gather(g.Shape(x), 1), 3), upper=0),
    "padded": lambda g, x: g.Pad(x, g.Concat([0, 1, 0], g.Mod(g.Neg(size(g, x, 1)), 4), axis=0)),
    "running": lambda g, x: g.CumSum(x, 1),
    "best": lambda g, x: g.GatherElements(x, g.ArgMax(x, axis=1), axis=1),
    "gram": lambda g, x: g.MatMul(x, g.Transpose(x)),
    "assigned": assigned,
}
SHAPES = [(1, 1), (3, 1), (1, 2), (2, 7), (3, 300)]


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_shape_arithmetic_is_right_at_every_size(path, name):
    g = Graph()
    g.save(path, EXPRESSIONS[name](g, g.input("x", ["m", "n"])))
    assert_right(path, *({"x": g.random(*shape)} for shape in SHAPES))


def test_onnx_runtime_is_never_given_an_empty_tensor_which_could_crash_it(path):
    g = Graph()
    g.save(path, g.InstanceNormalization(g.input("x", ["m", 2, "n"]), g.random(2), g.random(2)))
    (empty,) = (variant for variant in read(path).model.variants if variant.sizes["n"] == 0)
    assert empty.referee.framework == "NumPy"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g, x: g.Squeeze(x), "Squeeze in node 'Squeeze_v0': .* where it has n"),
        (lambda g, x: g.Add(x, g.Concat(x, x, axis=0)), "Add in node"),
        (lambda g, x: g.Resize(x, "", np.float32([1.3, 1])), "Resize in node"),
        (lambda g, x: g.ReduceSum(x, g.Mod(size(g, x, 0), 2)), "ReduceSum in node"),
    ],
)
def test_what_needs_a_fixed_size_says_so_and_samples_give_one(path, make, message):
    g = Graph()
    g.save(path, make(g, g.input("x", ["n", 4])))
    with pytest.raises(UsageError, match=rf"(?s){message}.*x\[n, 4\].*--input x=1x4"):
        read(path)
    (variant,) = read(path, samples={"x": g.random(1, 4)}).model.variants
    assert not variant.sizes and variant.arguments[0].extents == (1, 4)


def test_samples_that_broadcast_fix_the_shapes(path):
    g = Graph()
    g.save(path, g.Add(g.input("a", ["m"]), g.input("b", ["n"])))
    (variant,) = read(path, samples={"a": g.random(1), "b": g.random(5)}).model.variants
    assert not variant.sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"lenght": (1, 9)}}, "Did you mean 'length'"),
        ({"ranges": {"length": (1, 9)}, "shapes": {"ids": ((1, 4),)}}, "--input has fixed"),
    ],
)
def test_a_range_needs_an_open_dimension(path, options, message):
    with pytest.raises(UsageError, match=message):
        read(small_models.transformer(path, layers=0), **options)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 1, 2]},
        {"strides": [4, 1], "pads": [0, 1, 2, 1], "output_padding": [2, 0]},
        {"strides": [2, 2], "output_padding": [1, 1]},
    ],
)
def test_a_transposed_convolution_takes_any_image(path, attributes):
    g = Graph()
    x = g.input("x", ["batch", 3, "height", "width"])
    g.save(path, g.ConvTranspose(x, g.random(3, 5, 4, 6), g.random(5), **attributes))
    assert_right(path, {"x": g.random(1, 3, 1, 1)}, {"x": g.random(2, 3, 4, 7)})
