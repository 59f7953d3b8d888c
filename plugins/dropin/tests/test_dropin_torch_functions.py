"""Loops, sums over pairs, scatters and experts through `torch.compile`, with their gradients."""

import math

import pytest

import metasched
from metasched import backends

torch = pytest.importorskip("torch")

from torch._higher_order_ops import associative_scan, scan  # noqa: E402

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error:metasched")


@pytest.fixture(autouse=True)
def fresh(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    with caplog.at_level("INFO", "metasched.dynamo"):
        yield
    assert not [x for x in caplog.get_records("call") if "passed over" in x.getMessage()]


def floats(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def results(function, inputs):
    """Also gives the size of the largest tensor that was saved for the gradients."""
    saved, wanted = [0], [x for x in inputs if x.requires_grad]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        y = function(*inputs)
    gradients = torch.autograd.grad(y, wanted, y.detach().cos()) if y.requires_grad else ()
    return (y, *gradients), max(saved)


def compiled_right(function, *inputs, dynamic=None):
    """The names of its tasks, and the size of the largest tensor that it saves."""
    fast = torch.compile(
        function, backend="metasched", dynamic=dynamic, options={"fallback": False}
    )
    (found, saved), (expected, _) = results(fast, inputs), results(function, inputs)
    for actual, right in zip(found, expected, strict=True):
        torch.testing.assert_close(actual, right, rtol=0, atol=1e-4 * right.abs().max().item())
    report = metasched.explain(fast)
    assert report.compiled_calls and not report.framework_calls, str(report)
    return [task for graph in report.graphs for task in graph.tasks], saved


def kernel_sum(x, y, b):
    return torch.exp(-((x[:, None] - y) ** 2).sum(-1)) @ b


def attention(q, k, v):
    is_hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 4).masked_fill(is_hidden, -math.inf).softmax(-1) @ v


def loss(x, w, labels):
    return F.cross_entropy(x @ w.T, labels, ignore_index=3)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (kernel_sum, lambda: floats((1100, 3), (1000, 3), 1000)),
        (attention, lambda: floats(*[(2, 2, 520, 16)] * 3)),
        (loss, lambda: [*floats((200, 16), (9000, 16)), torch.randint(9, (200,))]),
    ],
)
def test_gradients_compute_the_pairs_again(function, inputs):
    inputs = inputs()
    tasks, saved = compiled_right(function, *inputs)
    assert saved <= max(x.numel() for x in inputs)
    shapes = (task.split()[1].split("x") for task in tasks)
    assert max(math.prod(map(int, shape)) for shape in shapes) <= max(x.numel() for x in inputs)


def test_the_nearest_point_has_a_gradient_whichever_way_it_is_found():
    def chamfer(x, y):
        far = ((x[:, None] - y) ** 2).sum(-1)
        return far.amin(1).sum() + far.min(0).values.sum()

    compiled_right(chamfer, *floats((1100, 3), (1000, 3)))


def test_the_position_of_the_nearest_is_one_pass():
    x, y = torch.randn(1100, 3), torch.randn(500, 3).repeat(2, 1)
    x[5, 0] = math.nan
    tasks, _ = compiled_right(lambda x, y: (x[:, None] - y).abs().sum(-1).argmin(1), x, y)
    assert len(tasks) == 1


def state_space(x, decay, mix):
    state, rows = x.new_zeros(len(x), *decay.shape), []
    for t in range(x.shape[1]):
        state = decay.sigmoid() * state + F.softplus(x[:, t, :, None])
        rows.append((state * mix[t]).sum(-1))
    return torch.stack(rows, 1)


def rnn(x, w, u):
    state, rows = x.new_zeros(x.shape[1:]), []
    for row in x.unbind():
        state = torch.tanh((row @ u + state @ w) / 10)
        rows.append(state[None])
    return torch.cat(rows) + state


def returns(rewards, discount):
    totals, total = torch.empty_like(rewards), rewards.new_zeros(1)
    for t in reversed(range(rewards.shape[-1])):
        total = rewards[..., t] + discount.sigmoid() * total
        totals[..., t] = total
    return totals


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (state_space, [(2, 40, 48), (48, 4), (40, 4)]),
        (rnn, [(30, 3, 24), (24, 24), (24, 24)]),
        (returns, [(50, 20), 50]),
    ],
)
def test_a_python_loop_stays_a_loop(function, shapes):
    tasks, _ = compiled_right(function, *floats(*shapes))
    assert sum("scan" in task for task in tasks) == 2 and len(tasks) < 30


def test_loops_that_differ_only_in_their_step_share_no_build():
    for bend in (torch.tanh, torch.sigmoid):

        def smooth(x, bend=bend):
            state = x[0]
            for t in range(1, 20):
                state = bend(state + x[t])
            return state

        assert "scan" in str(compiled_right(smooth, torch.randn(20, 300)))


def noisy(x):
    state = x[0]
    for t in range(20):
        state = F.dropout(state, 0.5) + x[t]
    return state


def in_place(x):
    state = x[0]
    for t in range(1, 20):
        state += x[t]
    return state


def reads_its_results(x):
    y = torch.zeros_like(x)
    state = x[0]
    for t in range(1, 20):
        state = state * y[t - 1] + x[t]
        y[t] = state
    return y


def by_its_counter(x):
    state = x[0]
    for t in range(20):
        state = state * t + x[t]
    return state


@pytest.mark.parametrize("function", [noisy, in_place, reads_its_results, by_its_counter])
def test_a_loop_that_is_no_scan_is_left_alone(function):
    rolled = []

    def backend(graph, inputs):
        rolled.append(backends.roll_loops(graph))
        return graph

    torch.compile(function, backend=backend)(torch.randn(20, 8))
    assert rolled == [False]


def test_a_scan_takes_any_length_and_batch():
    def smooth(x, a):
        return scan(lambda h, row: (torch.tanh(h * a / 2 + row), h * 2), torch.zeros_like(x[0]), x)[
            1
        ]

    tasks, _ = compiled_right(smooth, *floats((70, 5, 32), 32), dynamic=True)
    assert sum("scan" in task for task in tasks) == 2


@pytest.mark.parametrize("length", [16, 21])
def test_an_associative_scan_of_a_linear_recurrence_is_its_loop(length):
    def states(a, b):
        def combine(early, late):
            return early[0] * late[0], late[0] * early[1] + late[1]

        return associative_scan(combine, (a.sigmoid(), b), dim=1, combine_mode="generic")[1] + 1

    tasks, _ = compiled_right(states, torch.randn(2, length, 40), torch.randn(2, length, 40))
    assert len(tasks) == 2 and "scan" in tasks[0]


@pytest.mark.parametrize(
    ("mode", "options"), [("mean", {"padding_idx": 2}), ("sum", {"include_last_offset": True})]
)
def test_embedding_bags(mode, options):
    def bags(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode=mode, **options)

    ids, offsets = torch.randint(9, (300,)), torch.tensor([0, 0, 7, 100, 100, 300])
    compiled_right(bags, *floats((5000, 24)), ids, offsets)


def test_a_bad_offset_is_pytorchs_error():
    fast = torch.compile(lambda *x: F.embedding_bag(*x, mode="max"), backend="metasched")
    ids, table = torch.randint(50, (300,)), torch.randn(50, 24)
    offsets = torch.tensor([0, 9, 9])
    assert torch.equal(fast(ids, table, offsets), F.embedding_bag(ids, table, offsets, mode="max"))
    assert metasched.explain(fast).compiled_calls == 1
    with pytest.raises(RuntimeError, match="offsets"):
        fast(ids, table, offsets + 1)


def test_message_passing_and_a_large_embedding():
    def messages(table, weights, sources, targets):
        rows = F.embedding(sources, table) * weights[:, None]
        return table.new_zeros(300, 16).index_add(0, targets, rows)

    edges = torch.randint(100_000, (9000,)), torch.randint(300, (9000,))
    tasks, _ = compiled_right(messages, *floats((100_000, 16), 9000), *edges)
    assert sum("scatter" in task or "..." in task for task in tasks) >= 2


@torch.library.custom_op("transformers::grouped_mm_fallback", mutates_args=())
def grouped(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    runs = x.tensor_split(ends.long())
    return torch.cat([*map(torch.mm, runs, weights), x.new_zeros(len(runs[-1]), weights.shape[2])])


grouped.register_fake(lambda x, weights, ends: x.new_empty(len(x), weights.shape[2]))


@pytest.mark.parametrize("tokens", [2, 90])
def test_a_mixture_of_experts_compiles_whole(tokens):
    def mixture(x, router, experts):
        shares, chosen = (x @ router).softmax(-1).topk(2)
        ids, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(ids.float(), 8, 0, 7).cumsum(0, dtype=torch.int32)
        rows = grouped(x[order // 2], experts.mT, ends) * shares.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, rows)

    compiled_right(mixture, torch.randn(tokens, 32), torch.randn(32, 8), torch.randn(8, 32, 32))
