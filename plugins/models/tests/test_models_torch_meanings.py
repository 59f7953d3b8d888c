"""Operators whose exact meaning is easily lost. .ci/check-torch runs these."""

import itertools
import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch_models import loaded, module  # noqa: E402

F = torch.nn.functional


def assert_agrees(model, net, *inputs, **tolerances):
    with torch.no_grad():
        expected = net(*inputs)
    for actual, (name, wanted) in zip(model(*inputs), expected.items(), strict=True):
        assert actual.dtype == wanted.numpy().dtype, name
        if wanted.is_floating_point():
            np.testing.assert_allclose(actual, wanted, err_msg=name, **tolerances)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


def test_rows_of_attention_that_are_wholly_masked(tmp_path):
    def forward(self, q, k, mask):
        attend, padding = F.scaled_dot_product_attention, ~mask[:, 0, :, 0]
        infinite, least = (torch.where(mask, 0, x) for x in (-math.inf, torch.finfo().min))
        x, shared = q[:, 0], k[:, :2]
        return {
            "bool": attend(q, k, k, mask),
            "float": attend(q, k, k, infinite),
            "least": attend(q, k, k, least),
            "causal": attend(q[:, :, :3], k, k, is_causal=True),
            "grouped": attend(q, shared, shared, mask, scale=0.7, enable_gqa=True),
            "rank 3": attend(x, x, x, mask[:, 0]),
            "safe softmax": torch._safe_softmax(infinite, -1),
            "heads": self.heads(x, k[:, 0], k[:, 1], padding, need_weights=False)[0],
            "layer": self.layer(x, src_key_padding_mask=padding),
        }

    torch.manual_seed(0)
    heads = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    net = module(forward, heads=heads, layer=layer).eval()
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 8)
    mask = torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()
    model = loaded(tmp_path, net, q, k, mask)
    mask[0, ..., :2] = mask[1] = False
    program = torch.export.load(tmp_path / "net.pt2").module()  # The layer's fast path gives NaN.
    assert_agrees(model, program, q, k, mask, atol=1e-5)
    assert not model(q, k, mask)[0][0, :, :2].any()


def test_nearest_picks_the_same_elements(tmp_path):
    def forward(self, x):
        cases = [
            (x, {"size": (56, 82)}),
            (x, {"size": (33, 46)}),
            (x, {"scale_factor": (1.01, 2.02)}),
            (x, {"scale_factor": 0.7, "recompute_scale_factor": True}),
            (x[:, 0], {"scale_factor": 1.3}),
            (x[:, None, :, :6], {"size": (3, 14, 22)}),
        ]
        return {
            f"{mode} {options}": F.interpolate(image, mode=mode, **options)
            for mode, (image, options) in itertools.product(("nearest", "nearest-exact"), cases)
        }

    net, x = module(forward), torch.randn(1, 2, 40, 26)
    dynamic = {"dynamic_shapes": ({2: torch.export.Dim.AUTO},), "inputs": {"x": x.shape}}
    assert_agrees(loaded(tmp_path, net, torch.randn(1, 2, 30, 26), **dynamic), net, x, rtol=0)


def pairs(values, dtype):
    values = torch.tensor(values, dtype=dtype)
    return [column.contiguous() for column in torch.cartesian_prod(values, values).T]


def test_integers_are_divided_and_promoted_alike(tmp_path):
    def forward(self, a, b):
        b, narrow = torch.where(b == 0, 3, b), a.to(torch.int32)
        return {
            "floor": a // b,
            "floor by mode": torch.div(a, b, rounding_mode="floor"),
            "trunc": torch.div(a, -7, rounding_mode="trunc"),
            "remainder": a % b,
            "remainder of a number": 100 % b,
            "by a float": narrow // 2.5,
            "true": a / b,
            "sum": narrow.abs().sum(),
            "count": (a > 0).sum(),
            "power": a**5,
            "varying power": a ** b.clamp(-2, 9),
            "clamped": F.hardtanh(a, -5, 2**24 + 1),
            "bytes": a.to(torch.uint8) + b.to(torch.int8),
        }

    net = module(forward)
    a, b = pairs([0, 1, -1, 7, -7, 3, 2**24 + 1, 2**31 - 1, -(2**40) - 1], torch.int64)
    assert_agrees(loaded(tmp_path, net, a, b), net, a, b, rtol=1e-6)


def test_floats_keep_their_accuracy_and_their_special_values(tmp_path):
    def forward(self, a, b):
        row, column = b[:1].clamp(0, 1)[None], torch.ones(1, 1)
        return {
            "floor": a // b,
            "remainder": a % b,
            "log1p": a.log1p(),
            "expm1": a.expm1(),
            "log2": a.log2().floor(),
            "logsigmoid": F.logsigmoid(a),
            "logaddexp": torch.logaddexp(a, b),
            "logit": a.logit(0.01),
            "atan2": torch.atan2(a, b),
            "sign": a.sign(),
            "signbit": a.signbit(),
            "heaviside": torch.heaviside(a, b),
            "round": a.round(decimals=-2),
            "trunc": 1 / a.trunc(),
            "elu": F.elu(a),
            "selu": F.selu(a),
            "erfc": a.erfc(),
            "log_ndtr": torch.special.log_ndtr(a),
            "xlogy": torch.xlogy(a, b),
            "root": a**0.5,
            "inverse root": a**-0.5,
            "isinf": (a.double() * 1e200).isinf(),
            "unread": torch.addmm(a[:1], row, column, beta=0),
        }

    net = module(forward)
    a, b = pairs(
        [math.inf, -math.inf, math.nan, 0, -0.0, 1, -1, 0.1, -1e-9, 5, -150, 8192], torch.float
    )
    model = loaded(tmp_path, net, a, b)
    assert_agrees(model, net, a, b, rtol=1e-5, atol=1e-30)


def test_numbers_keep_their_value(tmp_path):
    def forward(self, x):
        return {
            "double": (x * 0.1 + torch.full_like(x, 0.7)).masked_fill(x > 0, 0.3),
            "log10": (x.abs() * 1000).log10().floor(),
            "half": x.half() * 1024 / 1e5,
            "size": x + (3 - x.shape[0]) // 2,
        }

    net, x = module(forward), torch.tensor([-1, 1, 10, -0.5, 2, 3], dtype=torch.float64)
    dynamic = {"dynamic_shapes": ({0: torch.export.Dim.AUTO},), "inputs": {"x": x.shape}}
    assert_agrees(loaded(tmp_path, net, x, **dynamic), net, x, rtol=1e-14)


def test_reductions_keep_their_special_values(tmp_path):
    def forward(self, x):
        return {
            "argmax": x.argmax(1),
            "argmin of all": x.argmin(keepdim=True),
            "position": x.min(0, keepdim=True).indices,
            "diagonal": x.diagonal(1),
            "logsumexp": x.logsumexp(1),
            "logcumsumexp": x.logcumsumexp(1),
        }

    torch.manual_seed(0)
    net, x = module(forward), torch.randn(5, 40) * 100
    x[0, 3] = x[0, 7] = math.nan
    x[1], x[2, 9], x[3, 4:6] = -math.inf, math.inf, 999
    assert_agrees(loaded(tmp_path, net, x), net, x, rtol=1e-5, atol=1e-5)


def test_no_argument_is_overlooked(tmp_path):
    def forward(self, x):
        rows, classes = x[0, 0, :4], torch.tensor([3, 1, 1, 0])
        places = 0, classes[:, None].expand(rows.shape)
        resize = F.interpolate
        return {
            "smoothing": F.cross_entropy(rows, classes, label_smoothing=0.1),
            "divisor": F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
            "mean": rows.scatter_reduce(*places, rows * 2, "mean"),
            "larger source": rows.scatter(0, classes[:2, None], rows * 2),
            "no running mean": F.batch_norm(x, None, None, training=True),
            "kept dimension": x.var(2, keepdim=True),
            "cubic": resize(x, scale_factor=1.05, mode="bicubic"),
            "volume": resize(x[None], scale_factor=1.3, mode="trilinear"),
            "antialias": resize(x, scale_factor=0.45, mode="bilinear", antialias=True),
            "corners": resize(x, (4, 5), mode="bicubic", antialias=True, align_corners=True),
        }

    net, x = module(forward), torch.randn(1, 2, 9, 11)
    assert_agrees(loaded(tmp_path, net, x), net, x, atol=1e-5)
