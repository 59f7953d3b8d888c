"""A dimension whose name is a sum of other dimensions' names, as in Optimum's decoders."""

from open_graphs import opened
from small_models import Graph


def mask_names(tmp_path, name):
    g = Graph()
    g.input("new", ["n"]), g.input("past", ["p"])
    graph = opened(g.save(tmp_path / "m.onnx", g.Relu(g.input("mask", [name]))))
    return sorted(graph.inputs[-1].extents[0].names)


def test_it_is_that_sum(tmp_path):
    assert mask_names(tmp_path, "p + n") == ["n", "p"]


def test_a_number_in_it_is_not_believed(tmp_path):
    """Older exports call the same dimension so, and take prompts of any length."""
    assert mask_names(tmp_path, "p + 1") == ["p + 1"]
