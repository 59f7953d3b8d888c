"""LSTM, GRU, RNN, TopK and loops, which are scans."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import metasched
from metasched_models.graph.nodes import Scan
from open_graphs import assert_right, opened, run
from small_models import Graph, assert_agrees

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
WIDTH, UNITS = 6, 16


def layer(g, operator, *, has_lengths=False, has_first=False, peepholes=False, **attributes):
    ways, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * UNITS
    states = 1 + (operator == "LSTM")
    weights = [g.random(ways, gates, n, scale=0.4) for n in (WIDTH, UNITS)]
    operands = ["x", *weights, g.random(ways, 2 * gates), "lengths" * has_lengths]
    operands += ["first" * has_first] * states + [g.random(ways, 3 * UNITS)] * peepholes
    return getattr(g, operator)(*operands, outputs=1 + states, hidden_size=UNITS, **attributes)


def inputs_of(g, ways=1, has_lengths=False, has_first=False):
    g.input("x", ["steps", "batch", WIDTH])
    has_lengths and g.input("lengths", ["batch"], "int32")
    has_first and g.input("first", [ways, "batch", UNITS])
    for steps, batch in (1, 1), (7, 3), (20, 2):
        feed = {"x": g.random(steps, batch, WIDTH), "first": g.random(ways, batch, UNITS)}
        feed["lengths"] = np.int32([steps, 0, 3][:batch])
        yield {x.name: feed[x.name] for x in g.inputs}


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("LSTM", {}),
        ("LSTM", {"direction": "reverse", "peepholes": True, "has_first": True}),
        ("LSTM", {"direction": "bidirectional", "has_lengths": True, "has_first": True}),
        ("LSTM", {"clip": 0.5, "input_forget": 1}),
        ("GRU", {"has_first": True}),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional", "has_lengths": True}),
        ("RNN", {"direction": "bidirectional", "has_lengths": True, "has_first": True}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "clip": 2.0}),
    ],
)
def test_each_form_means_what_it_does_in_onnx_runtime(operator, attributes, tmp_path):
    g, ways = Graph(), 1 + (attributes.get("direction") == "bidirectional")
    feeds = list(inputs_of(g, ways, attributes.get("has_lengths"), attributes.get("has_first")))
    assert_right(g.save(tmp_path / "m.onnx", *layer(g, operator, **attributes)), *feeds)


@pytest.mark.slow
def test_they_are_compiled_for_any_length_and_batch(tmp_path):
    g = Graph()
    feeds = list(inputs_of(g, has_lengths=True))
    outputs = layer(g, "LSTM", direction="bidirectional") + layer(g, "GRU", has_lengths=True)
    path = g.save(tmp_path / "m.onnx", *outputs, *layer(g, "RNN"))
    dims = {"steps": (16, 32), "batch": (2, 4)}
    result = metasched.build(path, output=tmp_path / "out", dims=dims, fallback=False)
    assert set(result.sources) == {"defaults"}, result.warnings
    for feed in feeds:
        assert_agrees(metasched.load(result.artifact), path, feed)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int64"])
@pytest.mark.parametrize(("axis", "largest"), [(-1, 1), (0, 0)])
def test_top_k_takes_ties_in_order(dtype, axis, largest, tmp_path):
    g = Graph(dtype)
    outputs = g.TopK(g.input("x", ["m", "n"]), [3], outputs=2, axis=axis, largest=largest)
    feeds = ({"x": g.rng.integers(-3, 3, shape).astype(dtype)} for shape in ((3, 3), (9, 40)))
    assert_right(g.save(tmp_path / "m.onnx", *outputs), *feeds)


def test_top_k_orders_special_values_as_pytorch_does(tmp_path):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", *g.TopK(g.input("x", [6]), [6], outputs=2))
    _, indices = run(opened(path), {"x": np.float32([-0.0, -np.inf, np.nan, 0.0, np.inf, -1e-45])})
    assert list(indices) == [2, 4, 0, 3, 5, 1]


@pytest.mark.slow
def test_a_top_k_head_is_compiled(tmp_path):
    g = Graph()
    scores = g.linear(g.input("x", ["batch", 32]), 32, 1000)
    path = g.save(tmp_path / "m.onnx", *g.TopK(scores, [5], outputs=2))
    result = metasched.build(path, output=tmp_path / "out", dims={"batch": (2, 8)}, fallback=False)
    for batch in (1, 7):
        assert_agrees(metasched.load(result.artifact), path, {"x": g.random(batch, 32)})


def body_of(inputs, nodes, outputs):
    def described(names):
        types = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}
        kinds = ((types[x], []) if x in types else (TensorProto.FLOAT, [40]) for x in names)
        return [
            helper.make_tensor_value_info(x, *kind) for x, kind in zip(names, kinds, strict=True)
        ]

    made = [helper.make_node(op, given, [result]) for op, *given, result in map(str.split, nodes)]
    return helper.make_graph(made, "body", described(inputs), described(outputs))


def scan_and_loop(path):
    g = Graph()
    x, first = g.input("x", ["steps", 40]), g.input("first", [40])
    nodes = ["Tanh h bent", "Add bent row new", "Mul new new shown"]
    body = body_of(["h", "row"], nodes, ["new", "shown"])
    scanned = g.Scan(
        first,
        x,
        outputs=2,
        body=body,
        num_scan_inputs=1,
        scan_input_directions=[1],
        scan_output_axes=[1],
    )
    nodes = ["Identity go again", "Gather x i row", *nodes]
    body = body_of(["i", "go", "h"], nodes, ["again", "new", "shown"])
    count = g.Gather(g.Shape(x), np.int64(0))
    looped = g.Loop(count, np.bool_(True), first, outputs=2, body=body)
    feeds = [{"x": g.random(n, 40), "first": g.random(40)} for n in (1, 7, 300)]
    return g.save(path, *scanned, *looped), feeds


def test_a_scan_and_a_loop_of_any_length_stay_loops(tmp_path):
    path, feeds = scan_and_loop(tmp_path / "m.onnx")
    assert_right(path, *feeds)
    assert sum(isinstance(x.op, Scan) for x in opened(path).nodes) == 4


@pytest.mark.slow
def test_a_scan_and_a_loop_are_compiled(tmp_path):
    path, feeds = scan_and_loop(tmp_path / "m.onnx")
    result = metasched.build(path, output=tmp_path / "out", fallback=False)
    assert (set(result.sources), result.warnings) == ({"defaults"}, [])
    for feed in feeds:
        assert_agrees(metasched.load(result.artifact), path, feed)
