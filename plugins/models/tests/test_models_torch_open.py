"""The dimensions that torch.export leaves open. Nothing is compiled here."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import open_graphs  # noqa: E402
from metasched import ModelOptions  # noqa: E402
from metasched_models.importing import imported  # noqa: E402
from metasched_models.pipeline import to_program  # noqa: E402
from metasched_models.shapes import choose_shapes  # noqa: E402
from metasched_models.torch.exports import functional, load  # noqa: E402
from metasched_models.torch.source import AtenSource  # noqa: E402
from torch_models import module  # noqa: E402

Dim, F = torch.export.Dim, torch.nn.functional


def opened(folder, net, *args, dynamic_shapes):
    exported = torch.export.export(net, args, dynamic_shapes=dynamic_shapes)
    torch.export.save(exported, folder / "net.pt2")
    source = AtenSource.whole(functional(folder / "net.pt2", load(folder / "net.pt2")))
    return source, imported(source, *choose_shapes(source, ModelOptions()))


def run(graph, *args):
    return open_graphs.run(
        graph, {a.name: x.numpy() for a, x in zip(graph.inputs, args, strict=True)}
    )


def assert_right(graph, net, *args):
    for mine, theirs in zip(run(graph, *args), net(*args), strict=True):
        np.testing.assert_allclose(mine, theirs.detach().numpy(), 1e-4, 1e-4, strict=True)


def test_causal_attention_takes_a_batch_of_one_and_keeps_its_declared_limits(tmp_path):
    def forward(self, x):
        batch, length, _ = x.shape
        x = x + self.places(torch.arange(length))
        heads = x.view(batch, length, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        y = y.transpose(1, 2).reshape(batch, length, 8).clone()
        y[:, 1:] += x[:, :-1]
        return y, y[:, -1]

    net = module(forward, places=torch.nn.Embedding(64, 8))
    dynamic = ({0: Dim.AUTO, 1: Dim("length", min=3, max=50)},)
    _, graph = opened(tmp_path, net, torch.randn(2, 5, 8), dynamic_shapes=dynamic)
    for shape in (1, 3, 8), (3, 50, 8):
        assert_right(graph, net, torch.randn(shape))
    assert run(graph, torch.randn(1, 51, 8)) is None and run(graph, torch.randn(1, 2, 8)) is None


def test_a_derived_dimension_follows_its_root(tmp_path):
    def forward(self, x, y):
        return (y.repeat(1, 1, 2), x.sum(2))

    net, half = module(forward), Dim("half")
    dynamic = {2: 2 * half}, {2: half + 1}
    example = torch.randn(1, 2, 8), torch.randn(1, 2, 5)
    # Not from a file: once it has loaded such a program, PyTorch 2.13 cannot decompose it.
    exported = torch.export.export(net, example, dynamic_shapes=dynamic)
    source = AtenSource.whole(functional(tmp_path / "net", exported))
    graph = imported(source, *choose_shapes(source, ModelOptions()))
    assert len(graph.names) == 1
    assert_right(graph, net, torch.randn(1, 2, 2), torch.randn(1, 2, 2))
    assert run(graph, torch.randn(1, 2, 4), torch.randn(1, 2, 2)) is None
    (fixed,) = to_program(source, ModelOptions({"x": ((1, 2, 6),)})).model.variants
    assert fixed.arguments[1].extents == (1, 2, 4)
