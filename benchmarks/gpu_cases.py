"""Whole programs for a GPU, as PyTorch users write them. Each gives a function and its inputs."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import own_functions

_OTHERS = ("nchw_depthwise", "selective_scan", "graph_convolution", "bags")


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first(self.out(mixed) + x)
        return self.second(self.down(F.gelu(self.up(x))) + x)


def encoder(layers=24, width=1024, heads=16):
    """BERT's layers, with random weights. By default they are BERT-large's."""
    return nn.Sequential(*(Layer(width, heads) for _ in range(layers))).eval().requires_grad_(False)


def bert(batch, layers=24):
    return encoder(layers).half(), [torch.randn(batch, 128, 1024).half()]


def attention(length=2048):
    def causal(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return causal, [torch.randn(1, 32, length, 64).half() for _ in range(3)]


def _own(name):
    function = own_functions.FORMULAS[name]
    return function, own_functions.INPUTS[function]()


FUNCTIONS = {name: partial(_own, name) for name in own_functions.FORMULAS if name not in _OTHERS}
"""The pairwise ones and the stencils."""
