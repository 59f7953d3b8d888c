"""Modules and exported programs in memory, and those of which PyTorch has to run some nodes."""

import pytest

torch = pytest.importorskip("torch")

import metasched  # noqa: E402
from torch_models import loaded, module  # noqa: E402


def built(model, folder, **settings):
    result = metasched.build(model, output=folder / "out", **settings)
    return metasched.load(result.artifact), {node.op_type for node in result.fallbacks}


def test_a_module_with_example_inputs_gives_tensors_and_is_left_unchanged(tmp_path):
    def forward(self, x):
        self.calls.add_(1)
        return self.layer(x) * self.calls

    net, x = module(forward, layer=torch.nn.Linear(8, 4), calls=torch.zeros(())), torch.randn(3, 8)
    model, _ = built(net, tmp_path, example_inputs=(x,))
    assert net.calls == 0
    torch.testing.assert_close(model(x), net(x).detach())
    assert not torch.is_tensor(model(x.numpy()))
    with pytest.raises(metasched.UsageError, match="computes no gradients"):
        model(x.clone().requires_grad_())
    with pytest.raises(metasched.UsageError, match="example_inputs"):
        built(net, tmp_path)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_need_no_fallback(kind, tmp_path):
    net = module(lambda self, x: self.layers(x)[0], layers=kind(8, 16, 2, batch_first=True))
    x = torch.randn(2, 9, 8)
    model = loaded(tmp_path, net, x)
    torch.testing.assert_close(torch.from_numpy(model(x)), net(x).detach())


def test_pytorch_runs_what_cannot_be_compiled(tmp_path):
    def forward(self, x):
        peaks, _ = torch.cummax(self.first(x), 1)
        kept = peaks[x[:, 0] > -1]
        return self.second(kept).relu(), torch.cond(x.sum() > 0, torch.sin, torch.cos, [peaks])

    net = module(forward, first=torch.nn.Linear(128, 128), second=torch.nn.Linear(128, 256))
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(net, (torch.randn(300, 128),), dynamic_shapes=dynamic)
    model, fallbacks = built(exported, tmp_path)
    assert {"aten.cummax.default", "cond"} <= fallbacks and "aten.linear.default" not in fallbacks
    for x in (torch.randn(40, 128) + 1, torch.randn(7, 128) - 1):
        with torch.no_grad():
            torch.testing.assert_close(model(x), net(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(metasched.UsageError, match=r"(?s)nodes cannot be compiled.*cummax.*cond"):
        built(exported, tmp_path, fallback=False)
