"""The back end of `torch.compile`. Each test makes few graphs, since each takes seconds."""

import copy
import subprocess
import sys

import numpy as np
import pytest

import metasched

torch = pytest.importorskip("torch")

from metasched_dropin.graphs import first_line  # noqa: E402

F, nn = torch.nn.functional, torch.nn
pytestmark = pytest.mark.filterwarnings("error:metasched")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="metasched", dynamic=dynamic, options=options)


def assert_compiled(fast, *, graphs, calls):
    report = metasched.explain(fast)
    assert (len(report.graphs), report.compiled_calls) == (graphs, calls), str(report)
    assert not report.framework_calls, str(report)
    assert all(graph.tasks and not graph.fallbacks for graph in report.graphs), str(report)


def assert_close(actual, expected, **others):
    torch.testing.assert_close(actual, expected, **{"atol": 1e-4, "rtol": 1e-4, **others})


@torch.no_grad()
def assert_same(fast, function, *args):
    assert_close(fast(*args), function(*args), check_stride=True)


def network():
    return nn.Sequential(nn.Linear(32, 16), nn.BatchNorm1d(16)).eval()


def test_weights_are_never_stale_and_new_ones_cost_no_build():
    net, other, x = network().share_memory(), network(), torch.randn(4, 32)
    fast, shared = compiled(net), np.from_dlpack(net[0].weight.detach())
    changes = [
        lambda: None,
        lambda: net[0].weight.data[3, 4].add_(1),
        lambda: np.multiply(shared, 2, out=shared),
        lambda: net.load_state_dict(other.state_dict()),
        lambda: net[1].running_mean.add_(1),
        lambda: setattr(net[0].bias, "data", torch.ones(16)),
    ]
    for change in changes:
        change()
        assert_same(fast, net, x)
    assert_compiled(fast, graphs=1, calls=6)
    assert not metasched.explain(fast).graphs[0].is_cached
    for _ in range(2):  # Dynamo shares the graph, and then the cache does.
        assert_same(second := compiled(other), other, x)
        assert_compiled(second, graphs=1, calls=1)
        assert metasched.explain(second).graphs[0].is_cached
        torch.compiler.reset()


@torch.no_grad()
def test_freeze_packs_each_modules_parameters_and_follows_its_buffers():
    net, other, x = network(), network(), torch.randn(4, 32)
    fast, before = compiled(net, freeze=True), copy.deepcopy(net)
    assert_same(fast, net, x)
    net[0].weight.mul_(2)
    assert_same(fast, before, x)
    assert metasched.explain(fast).graphs[0].tasks == ["matmul+add 4x16 k=32"]
    with torch._inductor.config.patch(freezing=True):
        second = compiled(other)
        assert_same(second, other, x)
        assert metasched.explain(second).graphs[0].tasks == ["matmul+add 4x16 k=32"]
        other[1].running_mean.add_(1)
        assert_same(second, other, x)
    assert_compiled(second, graphs=2, calls=2)


def test_graph_breaks_dynamic_shapes_and_updates():
    layer = nn.Linear(32, 32)

    def function(x, total, count):
        hidden = layer(x).relu()
        total += hidden.sum(0)
        torch._dynamo.graph_break()
        return layer(hidden).view(x.shape[0], 2, 16) * x.shape[0] + count, x.shape[0] + 1

    fast, ours, theirs = compiled(function, dynamic=True), torch.zeros(32), torch.zeros(32)
    with torch.no_grad():
        for rows, count in ((9, -4), (70, -1000), (3, -2)):
            x = torch.randn(rows, 32)
            assert_close(fast(x, ours, count), function(x, theirs, count), atol=1e-3)
    assert_close(ours, theirs)
    assert_compiled(fast, graphs=2, calls=6)


def test_floats_that_change_do_not_rebuild():
    fast, x = compiled(lambda x, rate: x - rate * x.sin(), dynamic=True), torch.randn(300)
    for rate in (0.1, 0.25, 3.0):
        assert_close(fast(x, rate), x - rate * x.sin())
    assert_compiled(fast, graphs=1, calls=3)


@torch.no_grad()
def test_strides_aliases_and_versions_are_as_in_eager():
    conv = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)

    def function(image, strided, negated, updated):
        y, own = conv(image), strided.contiguous()
        own.add_(1)
        updated.mul_(2)
        return y, y[:, 1], (own * 2).T, strided[1:], negated + 1, strided.T.sin(), image.clone()

    def arguments():
        torch.manual_seed(0)
        image = torch.randn(1, 8, 10, 10).to(memory_format=torch.channels_last)
        negated = torch.full((30,), 3j).conj().imag
        return image, torch.randn(8, 8)[:, :4], negated, torch.ones(6, 4)[1:, ::2]

    def sharing(tensors):
        starts = [x.untyped_storage().data_ptr() for x in tensors]
        return [
            (starts.index(start), x.storage_offset())
            for start, x in zip(starts, tensors, strict=True)
        ]

    fast, ours, theirs = compiled(function), arguments(), arguments()
    actual, expected = (*ours, *fast(*ours)), (*theirs, *function(*theirs))
    assert_close(actual, expected, check_stride=True)
    assert sharing(actual) == sharing(expected)
    assert [x._version > 0 for x in ours] == [x._version > 0 for x in theirs]
    assert actual[-1].resize_(5000).numel() == 5000
    assert_compiled(fast, graphs=1, calls=1)


@torch.no_grad()
def test_state_in_buffers_that_share_memory():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.both, self.norm = nn.Buffer(torch.zeros(2, 16, 16)), nn.BatchNorm1d(16)
            self.second = nn.Buffer(self.both[1])

        def forward(self, x):
            self.second.add_(x)
            return self.norm(self.both.sum(0))

    ours, theirs = Cache(), Cache()
    fast = compiled(ours)
    for x in (torch.zeros(16, 16), torch.randn(16, 16) + 5, torch.randn(16, 16)):
        assert_close(fast(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_compiled(fast, graphs=1, calls=3)


@torch.no_grad()
def test_errors_are_eagers_and_do_not_spoil_the_build():
    table = nn.Embedding(50, 32)

    def function(ids, divisors):
        return table(ids).log(), ids // divisors

    fast, ones = compiled(function), torch.ones(2, dtype=torch.int64)
    table.weight.copy_(-table.weight.abs())  # At first it gives only NaN.
    for _ in range(2):
        for ids in ([-1, 2], [1, 50]):
            with pytest.raises(IndexError):
                fast(torch.tensor(ids), ones)
        with pytest.raises(RuntimeError, match="ZeroDivision"):
            fast(ones.clone(), ones * 0)
        assert_close(fast(ones * 3, ones), function(ones * 3, ones), equal_nan=True)
        table.weight.abs_()
    assert_compiled(fast, graphs=1, calls=2)


def assert_trains_alike(net, loss, batches):
    twin = copy.deepcopy(net)
    fast, curves = compiled(lambda *batch: loss(net, *batch)), []
    for model, step in ((net, fast), (twin, lambda *batch: loss(twin, *batch))):
        torch.manual_seed(1)
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for batch in batches:
            optimiser.zero_grad()
            losses.append(step(*batch))
            losses[-1].backward(retain_graph=True)
            optimiser.step()
        curves.append(losses)
    assert_close(*curves)
    assert_close(net.state_dict(), twin.state_dict())
    return fast


def test_a_convolutional_network_trains():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, groups=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )
    batches = [(torch.randn(4, 3, 14, 14), torch.randint(5, (4,))) for _ in range(3)]
    fast = assert_trains_alike(net, lambda net, x, y: F.cross_entropy(net(x), y), batches)
    assert_compiled(fast, graphs=2, calls=6)


def test_an_encoder_trains_with_the_dropout_that_eager_draws():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True)
    net = nn.Sequential(nn.Embedding(20, 32), layer, nn.Dropout(0.2), nn.Tanh(), nn.Dropout(0.3))
    batches = [(torch.randint(20, (4, 32)),) for _ in range(3)]
    report = metasched.explain(
        assert_trains_alike(net, lambda net, x: net(x).sin().mean(), batches)
    )
    assert (report.compiled_calls, report.framework_calls) == (6, 0)
    assert [[x.op_type for x in graph.fallbacks] for graph in report.graphs] == [
        ["aten.bernoulli.p"] * 2,
        [],
    ]


def test_a_gradient_flows_through_an_updated_input_under_autocast():
    layer = nn.Linear(16, 16)

    def fill(out, x):
        with torch.autocast("cpu"):
            out[:] = layer(x).sigmoid()

    fast, x, gradients = compiled(fill), torch.randn(32, 16), []
    for function in (fast, fill):
        function(out := torch.zeros(32, 16), x)
        gradients.append((out, torch.autograd.grad(out.sum(), layer.weight)))
    assert_close(*gradients, atol=0.03, rtol=0.02)
    assert_compiled(fast, graphs=2, calls=2)


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)

PLUGIN = """
import metasched

@metasched.hookimpl
def metasched_operators():
    return {"tests.twice": lambda ops, x: ops.apply("add", x, x)}
"""


@torch.no_grad()
def test_a_lacking_operator_costs_its_node_until_a_plugin_adds_it(tmp_path):
    first, second = nn.Linear(128, 128), nn.Linear(128, 128)

    def function(x):
        return second(twice(first(x))).T

    x = torch.randn(100, 128)
    assert_same(fast := compiled(function), function, x)
    report = metasched.explain(fast)
    assert [x.op_type for x in report.graphs[0].fallbacks] == ["tests.twice.default"]
    assert report.compiled_calls == 1 and "the operator is not supported" in str(report)
    (tmp_path / "twice.py").write_text(PLUGIN)
    assert_same(fast := compiled(function, plugins=[tmp_path / "twice.py"]), function, x)
    assert_compiled(fast, graphs=1, calls=1)


@torch.no_grad()
def test_a_shape_that_depends_on_values_costs_its_node():
    layer = nn.Linear(128, 128)

    def function(x):
        return layer(x[x[:, 0] > 0])

    fast = compiled(function)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for shift in (0, 1):
            assert_same(fast, function, torch.randn(300, 128) + shift)
    report = metasched.explain(fast)
    assert report.compiled_calls == 2 and "matmul" in str(report.graphs[0].tasks)


def test_a_graph_that_pytorch_runs_whole_warns_once_unless_it_is_tiny():
    fast = compiled(lambda x: torch.cummax(x, 0).values, dynamic=False)
    with pytest.warns(UserWarning, match="PyTorch runs the graph.*cummax") as seen:
        for x in (torch.randn(300), torch.randn(300), torch.randn(3)):
            assert_close(fast(x), x.cummax(0).values)
    report = metasched.explain(fast)
    assert len(seen) == 1 and (report.compiled_calls, report.framework_calls) == (0, 3)
    assert [len(graph.fallbacks) for graph in report.graphs] == [1, 1]
    with pytest.warns(UserWarning, match="it has tensors on meta"):
        assert compiled(lambda x: x + 1)(torch.ones(300, device="meta")).is_meta
    with pytest.raises(metasched.UsageError, match="cummax"):
        compiled(lambda x: x.cummax(0), fallback=False)(torch.randn(300))


def test_no_message_advises_a_flag():
    message = "It cannot run graph. If a is 0.5, give valid ones with --sample-inputs. It says: no"
    assert "--" not in first_line(message) and first_line(message).endswith("It says: no")
    assert (
        first_line("It gives only NaN. Give inputs with --sample-inputs.") == "It gives only NaN."
    )


PROGRAM = """
import sys
from pathlib import Path
import torch
sys.modules.update(onnx=None, onnxscript=None, onnxruntime=None)
import metasched

@torch.compiler.allow_in_graph
def helper(x):
    return x * int(sys.argv[1])

torch.set_num_threads(1)
fast = torch.compile(lambda x: helper(x) @ x, backend="metasched")
value = fast(torch.ones(128, 128))[0, 0].item()
threads = sum(x.read_text() == "metasched\\n" for x in Path("/proc/self/task").glob("*/comm"))
report = metasched.explain(fast)
print(value, threads, report.compiled_calls, report.graphs[0].is_cached, "tvm" in sys.modules)
"""


def test_the_cache_follows_the_aten_graph_and_nothing_needs_onnx():
    outputs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM, n], text=True) for n in "252"
    ]
    assert outputs == ["256.0 0 1 False True\n", "640.0 0 1 False True\n", "256.0 0 1 True False\n"]


@torch.no_grad()
def test_an_artifact_is_explained(tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).cummax(0).values

    metasched.build(Net(128, 128), example_inputs=(torch.randn(100, 128),), output=tmp_path)
    (graph,) = metasched.explain(metasched.load(tmp_path)).graphs
    assert graph.tasks == ["matmul+add 100x128 k=128"]
    assert [x.op_type for x in graph.fallbacks] == ["aten.cummax.default"]
    with pytest.raises(metasched.UsageError, match="not a Net"):
        metasched.explain(Net(1, 1))


ON_PYTORCHS_THREADS = """
import os, pathlib, torch, metasched

def threads():
    return [x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")]

torch.set_num_threads(2)
torch.set_grad_enabled(False)
x = torch.randn(256, 256)
fast, expected = torch.compile(lambda x: x @ x, backend="metasched"), (x @ x).numpy()
assert abs(fast(x).numpy() - expected).max() < 1e-3
assert metasched.explain(fast).compiled_calls and "metasched\\n" not in threads()
if not (child := os.fork()):  # OpenMP would hang here.
    os._exit(int(abs(fast(x).numpy() - expected).max() > 1e-3))
assert os.waitpid(child, 0)[1] == 0
"""


def test_kernels_run_on_pytorchs_threads_except_after_a_fork():
    subprocess.run([sys.executable, "-c", ON_PYTORCHS_THREADS], check=True, timeout=120)


def test_weights_at_odd_addresses_are_read_in_place(monkeypatch):
    """As those of a checkpoint that is mapped from its file may be."""
    layer, x = nn.Linear(64, 64), torch.randn(8, 64)
    odd = torch.frombuffer(bytearray(1 + 4 * 64 * 64), dtype=torch.float32, offset=1)
    layer.weight.data = odd.view(64, 64).copy_(layer.weight.detach())
    monkeypatch.delattr(metasched.Kernel, "_call_with_care")
    assert_same(fast := compiled(layer), layer, x)
    assert_compiled(fast, graphs=1, calls=1)


def test_a_saved_image_may_be_viewed():
    def loss(net, x):
        image = net(x)
        flat = torch.tanh(image).view(len(x), -1)
        return (flat * flat).mean() + image.sigmoid().mean()

    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 6, 1))
    fast = assert_trains_alike(net, loss, [(torch.randn(2, 4, 9, 9),) for _ in range(2)])
    assert_compiled(fast, graphs=2, calls=4)
