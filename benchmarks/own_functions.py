"""Functions that no library has, as PyTorch users write them. The first seven have TE twins."""

import math
from functools import partial

import torch
from torch.nn import functional as F


def manhattan(x, y):
    return (x[:, None] - y).abs().sum(-1)


def blur(x):
    across = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (across[:-2] + across[1:-1] + across[2:]) / 3


def harris(x):
    def shifted(a, u, v):
        return a[u : a.shape[0] - 2 + u, v : a.shape[1] - 2 + v]

    def windowed(a):
        return sum(shifted(a, u, v) for u in range(3) for v in range(3))

    gx, gy = sobel(partial(shifted, x)), sobel(lambda u, v: shifted(x, v, u))
    return response(windowed(gx * gx), windowed(gy * gy), windowed(gx * gy))


def sobel(at):
    return at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + at(2, 2) - at(2, 0)


def response(xx, yy, xy):
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def causal_attention(q, k, v):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    is_seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return scores.masked_fill(~is_seen, -math.inf).softmax(-1) @ v


def nchw_depthwise(x, w):
    return F.conv2d(x, w[:, None], groups=len(w))


def swiglu(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def gaussian_sum(x, y, heights):
    return (torch.exp(-((x[:, None] - y) ** 2).sum(-1)) * heights).sum(-1)


def linear_cross_entropy(features, weights, labels):
    return F.cross_entropy(F.linear(features, weights), labels)


def lennard_jones(points):
    gaps = points[:, None] - points[None]
    near = 1 / (gaps.square().sum(-1, keepdim=True) + 0.5)
    return (24 * (2 * near**7 - near**4) * gaps).sum(1)


def selective_scan(x, steps, decay, into, out_of):
    """Mamba's recurrence, with a state of a few numbers for each channel."""
    state, results = x.new_zeros(len(x), *decay.shape), []
    for t in range(x.shape[1]):
        step = F.softplus(steps[:, t, :, None])
        new = step * into[:, t, None] * x[:, t, :, None]
        state = torch.exp(-step * decay.abs()) * state + new
        results.append((state * out_of[:, t, None]).sum(-1))
    return torch.stack(results, 1)


def graph_convolution(x, weights, sources, targets):
    return torch.zeros_like(x).index_add(0, targets, weights[:, None] * x[sources])


def bags(table, ids, offsets):
    return F.embedding_bag(ids, table, offsets, mode="mean")


def _floats(*shapes):
    return [torch.randn(shape) for shape in shapes]


def _offsets(count, total):
    return F.pad(torch.randint(total, (count - 1,)).sort().values, (1, 0))


INPUTS = {
    manhattan: lambda: _floats((1000, 96), (1500, 96)),
    blur: lambda: _floats((1538, 2562)),
    harris: lambda: _floats((1540, 2564)),
    swiglu: lambda: _floats((64, 576), (576, 1536), (576, 1536)),
    causal_attention: lambda n=1024: _floats(*[(8, n, 64)] * 3),
    gaussian_sum: lambda n=4000: _floats((n, 3), (n * 5 // 4, 3), n * 5 // 4),
    nchw_depthwise: lambda: _floats((1, 144, 58, 58), (144, 3, 3)),
    linear_cross_entropy: lambda n=1024: [
        *_floats((n, 128), (n * 125 // 4, 128)),
        torch.randint(n * 125 // 4, (n,)),
    ],
    lennard_jones: lambda n=2500: [5 * torch.randn(n, 3)],
    selective_scan: lambda: _floats(*[(2, 256, 768)] * 2, (768, 16), *[(2, 256, 16)] * 2),
    graph_convolution: lambda: [*_floats((50000, 32), 400000), *torch.randint(50000, (2, 400000))],
    bags: lambda: [
        *_floats((200000, 64)),
        torch.randint(200000, (80000,)),
        _offsets(2048, 80000),
    ],
}
"""What makes each one's arguments. Those that sum over pairs take a number of points."""
FORMULAS = {function.__name__: function for function in INPUTS}
