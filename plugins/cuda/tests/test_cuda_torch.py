"""PyTorch with a MOCK of a GPU.

Calls take its tensors on the processor for ones on the GPU, which is the emulator. Graphs for a GPU
are traced with its fake tensors, and so have no values until the build's check gives them some.
"""

import functools
import io

import pytest

import metasched
from cuda_machine import Machine
from metasched.runtime import Artifact
from metasched_cuda import emulator, frameworks

torch = pytest.importorskip("torch")
aten, functional = torch.ops.aten, torch.nn.functional

pytestmark = pytest.mark.slow


class Emulated(frameworks._PyTorch):
    def is_on_gpu(self, array):
        return True

    def address(self, array):
        storage = array.untyped_storage()
        emulator.borrow(storage.data_ptr(), storage.nbytes())
        return array.data_ptr()

    def describe(self, array):
        return super().describe(array)._replace(device=0)

    def stream(self, device):
        return 16

    def is_capturing(self, device):
        return False

    def allocator(self, shape, dtype, device):
        return functools.partial(torch.empty, shape, dtype=getattr(torch, dtype))


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The streams of the calls that have been queued."""
    Machine(tmp_path / "machine", is_exclusive=False).enter(monkeypatch)
    monkeypatch.setitem(frameworks.FRAMEWORKS, ("torch", "Tensor"), Emulated)
    monkeypatch.setattr("metasched_dropin.graphs.options_for", lambda _: {"target": "cuda"})
    streams = []
    monkeypatch.setattr(Emulated, "stream", lambda *_: streams.append(16) or 16)
    frameworks.owner_of.cache_clear()
    torch._dynamo.reset()
    yield streams
    frameworks.owner_of.cache_clear()


def test_tensors_stay_on_the_gpu(calls, tmp_path):
    spec = "matmul:m=16,n=32,k=16,dtype=bfloat16"
    metasched.build(spec, output=tmp_path / "out", target="cuda", constants=["b"])
    a, b = (torch.arange(16 * n).reshape(16, n).remainder(7).bfloat16() for n in (16, 32))
    kernel = metasched.load(tmp_path / "out", constants={"b": b.requires_grad_()})
    product = kernel(a)
    assert torch.equal(product, a.float() @ b.float())
    assert kernel(a.T, out=product) is product and len(calls) == 2
    assert torch.equal(product, a.T.float() @ b.float())
    with pytest.raises(metasched.UsageError, match="computes no gradients"):
        kernel(a.requires_grad_())


def test_torch_compile_trains_on_them(calls):
    layer = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.LayerNorm(16), torch.nn.Tanh())
    fast = torch.compile(layer, backend="metasched", options={"fallback": False})
    for _ in range(3):
        x = torch.randn(24, 32, requires_grad=True)
        results = [
            (y := each(x), *torch.autograd.grad(y.square().sum(), (x, *layer.parameters())))
            for each in (fast, layer)
        ]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert metasched.explain(fast).compiled_calls == len(calls) == 6


def traced_for_a_gpu(function, *inputs):
    """As the back end of `torch.compile` hands it to a build."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from metasched_dropin.boundary import Split

    with torch._subclasses.FakeTensorMode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda:1") for x in inputs]
        split = Split(make_fx(function)(*fakes))
    assert {x.device for x in split.outputs} == {split.device} == {torch.device("cuda:1")}
    split.core.meta["example_inputs"] = [inputs[n] for n in split.positions]
    return split


def flash(q, k, v, gradient):
    y, totals, *rest, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    backward = aten._scaled_dot_product_flash_attention_backward
    return y, *backward(gradient, q, k, v, y, totals, *rest[:4], 0.0, True, *rest[4:])


def cudnn(q, k, v, gradient):
    y, totals, *rest, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return y, *backward(gradient, q, k, v, y, totals, *rest[4:], None, *rest[:4], 0.0, True)


def efficient(q, k, v, gradient):
    y, *rest = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True)
    backward, wanted = aten._scaled_dot_product_efficient_attention_backward, [True] * 3 + [False]
    return y, *backward(gradient, q, k, v, None, y, *rest, 0.0, wanted, True)[:3]


@pytest.mark.parametrize("function", [flash, cudnn, efficient])
def test_the_gpus_own_attention_is_read(function, tmp_path):
    *operands, gradient = inputs = [torch.randn(1, 2, 40, 16) for _ in range(4)]
    split = traced_for_a_gpu(function, *inputs)
    metasched.build(split.core, output=tmp_path / "out", fallback=False)
    results = metasched.load(tmp_path / "out").run(split.core.meta["example_inputs"])
    operands = [x.requires_grad_() for x in operands]
    y = functional.scaled_dot_product_attention(*operands, is_causal=True)
    expected = y, *torch.autograd.grad(y, operands, gradient)
    for result, output, wanted in zip(results, split.outputs, expected, strict=True):
        wanted = wanted.permute(output.order or (0, 1, 2, 3))
        torch.testing.assert_close(torch.from_numpy(result), wanted, atol=1e-4, rtol=1e-4)


def test_a_fallback_node_is_told_its_gpu(tmp_path):
    def function(x, w):
        ones = torch.ones(300, 300, device=x.device)
        return aten.linalg_matrix_exp((x @ w).tanh() / 300 + ones / 1e3) @ w

    split = traced_for_a_gpu(function, *torch.randn(2, 300, 300))
    result = metasched.build(split.core, output=tmp_path / "out")
    assert [x.op_type for x in result.fallbacks] == ["aten.linalg_matrix_exp.default"]
    files = [path.read_bytes() for path in Artifact.read(result.artifact).files.values()]
    parts = [torch.load(io.BytesIO(content)) for content in files if content.startswith(b"PK")]
    assert {part["devices"][name] for part in parts for name in part["inputs"]} == {"cuda:1"}


def test_a_layer_in_float16_is_seven_launches(calls, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True).half()
    q, k, v = (torch.nn.Linear(64, 64).half() for _ in range(3))

    def bert(x):
        heads = (each(x).unflatten(2, (2, -1)).transpose(1, 2) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = layer.norm1(layer.self_attn.out_proj(mixed) + x)
        return layer.norm2(layer.linear2(functional.gelu(layer.linear1(x))) + x)

    x, fast = torch.randn(2, 40, 64).half(), torch.compile(bert, backend="metasched")
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(fast(x), bert(x), atol=2e-2, rtol=0)
    (source,) = (path.read_text() for path in tmp_path.glob("cache/builds/*/artifact/*.cu"))
    assert len(calls) == 3 and "softmax_weight" in source
    assert source.count('TRY(launch("') == 6  # The two norms are one task.
