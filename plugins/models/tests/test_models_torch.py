"""torch.export's files. PyTorch is not in the test environment, so .ci/check-torch runs these."""

import numpy as np
import pytest

import metasched

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16))
        self.encoder = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, image, *, shift):
        tokens = self.encoder(self.stem(image).flatten(2).transpose(1, 2))
        return {"tokens": tokens, "pooled": tokens.mean(1) + shift}


def save(module, path, *args, **options):
    torch.export.save(torch.export.export(module.eval(), args, **options), path)
    return path


def test_it_agrees_with_pytorch(tmp_path):
    net, dynamic = Net(), {"image": {0: torch.export.Dim("batch")}, "shift": None}
    options = {"kwargs": {"shift": torch.randn(16)}, "dynamic_shapes": dynamic}
    path = save(net, tmp_path / "net.pt2", torch.randn(2, 3, 6, 6), **options)
    metasched.build(path, output=tmp_path / "out")
    for batch in (1, 3):
        image, shift = torch.randn(batch, 3, 6, 6), torch.randn(16)
        actual = metasched.load(tmp_path / "out")(image, shift=shift)
        for mine, theirs in zip(actual, net(image, shift=shift).values(), strict=True):
            np.testing.assert_allclose(mine, theirs.detach(), atol=1e-4)


def test_a_bfloat16_model(tmp_path):
    net, x = torch.nn.Linear(16, 8).bfloat16(), torch.randn(4, 16).bfloat16()
    metasched.build(save(net, tmp_path / "net.pt2", x), output=tmp_path / "out")
    actual = metasched.load(tmp_path / "out")(x.float().numpy().astype("bfloat16"))
    np.testing.assert_allclose(actual.astype("f"), net(x).detach().float(), atol=0.03)


def test_bad_files(tmp_path):
    class Inverse(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.inv(x)

    path = save(Inverse(), tmp_path / "inverse.pt2", torch.eye(3))
    with pytest.raises(metasched.UsageError, match="linalg_inv"):
        metasched.build(path, output=tmp_path / "out", fallback=False)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(metasched.UsageError, match="truncated"):
        metasched.build(path, output=tmp_path / "out")
