"""Block-quantised weights and ONNX Runtime's operators for decoders, beside ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import metasched
from metasched_models.graph import interpreter
from metasched_models.graph.nodes import Dequantise
from metasched_models.passes import blockwise
from open_graphs import assert_right, session
from small_decoders import CONTRIB, pack, quantised
from small_models import Graph


def is_packed(graph):
    return any(isinstance(x.op, Dequantise) for x in graph.nodes)


def n_bits(path, k, bits, block, zeros, *, dtype="float32", **attributes):
    g = Graph(dtype)
    operands, sizes = quantised(g, k, 21, bits, block, zeros)
    operands += [""] * (4 - len(operands))
    y = g.MatMulNBits(g.input("x", ["rows", k]), *operands, g.random(21), **sizes, **attributes)
    return g.save(path, y), {"x": g.random(5, k)}


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("k", "block", "zeros"),
    [(96, 32, None), (48, 16, "packed"), (300, 128, "packed"), (7, 16, None)],
)
def test_matmul_n_bits(bits, k, block, zeros, tmp_path):
    assert is_packed(assert_right(*n_bits(tmp_path / "m.onnx", k, bits, block, zeros)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "bits", "block", "zeros", "dtype", "level"),
    [
        (300, 4, 128, "packed", "float32", 4),
        (48, 4, 16, "floats", "float32", 4),
        (64, 8, 32, "packed", "float16", 4),
        (96, 4, 32, "floats", "float32", 0),
    ],
)
def test_activations_are_rounded_only_where_the_file_allows(
    k, bits, block, zeros, dtype, level, tmp_path
):
    path, inputs = n_bits(
        tmp_path / "m.onnx", k, bits, block, zeros, dtype=dtype, accuracy_level=level
    )
    result = metasched.build(path, output=tmp_path / "out", fallback=False, dims={"rows": (2, 16)})
    assert result.warnings == []
    assert 1e-4 < result.relative_error < 1e-2 if level else result.relative_error < 1e-6
    (expected,) = session(path).run(None, inputs)
    actual = metasched.load(tmp_path / "out")(**inputs)
    np.testing.assert_allclose(actual, expected, 0, 0.02 * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(("axis", "block"), [(0, 16), (1, 16), (0, 5), (1, 0)])
def test_dequantize_linear(dtype, axis, block, tmp_path):
    g, limits, shape = Graph(opset=21), ml_dtypes.iinfo(dtype), [40, 24]

    def integers(shape):
        return g.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    blocks = (
        [-(-n // block) if dim == axis else n for dim, n in enumerate(shape)] if block else [24]
    )
    operands = integers(shape), g.random(*blocks, scale=0.02), integers(blocks)
    w = g.DequantizeLinear(*operands, axis=axis, block_size=block)
    x, y = g.input("x", ["rows", 40]), g.input("y", ["rows", 24])
    outputs = g.MatMul(x, w), g.Gemm(y, w, transB=1), g.Mul(g.Reshape(w, [-1, 1, 24]), y)
    inputs = {"x": g.random(3, 40), "y": g.random(3, 24)}
    graph = assert_right(g.save(tmp_path / "m.onnx", *outputs), inputs)
    assert is_packed(graph) == bool(block or limits.bits == 4)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("kind", ["int4", "uint4", 2, 4, 8])
def test_gather_block_quantized(kind, has_zeros, tmp_path):
    g = Graph(opset=21)

    def codes(*shape):
        if isinstance(kind, int):
            return pack(g.rng.integers(2**kind, size=shape), kind)
        return g.rng.integers(16, size=shape).astype(getattr(ml_dtypes, kind))

    operands = [codes(9, 48), g.input("ids", ["n", 2], "int64"), g.random(9, 3)]
    operands += [codes(9, 3)] * has_zeros
    bits = kind if isinstance(kind, int) else 4
    y = g.GatherBlockQuantized(*operands, bits=bits, block_size=16, **CONTRIB)
    inputs = {"ids": np.array([[0, 8], [-1, 3]])}
    assert is_packed(assert_right(g.save(tmp_path / "m.onnx", y), inputs))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [[4, 5, 6], [0, 9, 2]], {}),
        ((2, 2, 3, 16), [[4, 5, 6], [0, 9, 2]], {"scale": 2.0}),
        ((2, 3, 32), [4], {"num_heads": 2, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(interleaved, shape, positions, attributes, tmp_path):
    g, pairs = Graph(), attributes.get("rotary_embedding_dim", 16) // 2
    operands = g.input("x", shape), g.input("at", np.shape(positions), "int64")
    tables = g.random(12, pairs), g.random(12, pairs)
    y = g.RotaryEmbedding(*operands, *tables, interleaved=interleaved, **attributes, **CONTRIB)
    inputs = {"x": g.random(*shape), "at": np.array(positions)}
    assert_right(g.save(tmp_path / "m.onnx", y), inputs)


def grouped_attention(path, *, is_packed=False, has_bias=False, **attributes):
    """As ONNX Runtime's model builder writes it. Also gives what makes the inputs of a call."""
    g = Graph()
    widths = {"q": 128} if is_packed else {"q": 64, "k": 32, "v": 32}
    new = [g.input(name, ["batch", "length", n]) for name, n in widths.items()] + [
        "",
        "",
    ] * is_packed
    pasts = [g.input(name, ["batch", 2, "past", 16]) for name in ("past_k", "past_v")]
    mask = g.input("mask", ["batch", "total"], "int64")
    last = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), 1), to=6)
    operands = [*new, *pasts, last, g.Cast(g.Gather(g.Shape(mask), 1), to=6)]
    operands += [g.random(600, 8) if attributes.get("do_rotary") else "" for _ in range(2)]
    operands += ["", g.input("bias", [1, 4, "length", "total"])] if has_bias else []
    attributes |= {"num_heads": 4, "kv_num_heads": 2, **CONTRIB}

    def call(length, past, total, *real):
        batch = len(real)
        inputs = {name: g.random(batch, length, n) for name, n in widths.items()}
        inputs |= {name: g.random(batch, 2, past, 16) for name in pasts}
        inputs |= {"bias": g.random(1, 4, length, total)} if has_bias else {}
        return inputs | {"mask": (np.arange(total) < np.c_[list(real)]).astype("int64")}

    return g.save(path, *g.GroupQueryAttention(*operands, outputs=3, **attributes)), call


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_packed": True, "do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1},
        {"local_window_size": 3, "softcap": 2.0},
        {"has_bias": True},
    ],
)
def test_group_query_attention(options, tmp_path):
    path, call = grouped_attention(tmp_path / "m.onnx", **options)
    prompt, later_prompt, step = call(5, 0, 5, 5, 5), call(3, 4, 7, 7), call(1, 6, 7, 7, 7)
    ragged_step, spare_room = call(1, 6, 7, 7, 4), call(1, 12, 7, 7, 5)
    assert_right(path, prompt, later_prompt, step, ragged_step, spare_room)


@pytest.mark.slow
def test_group_query_attention_builds(tmp_path):
    path, call = grouped_attention(tmp_path / "m.onnx", do_rotary=1)
    metasched.build(path, output=tmp_path / "out", fallback=False)
    model = metasched.load(tmp_path / "out")
    for inputs in (call(5, 0, 5, 5, 5), call(1, 6, 7, 7, 4)):
        for actual, expected in zip(model(**inputs), session(path).run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)


def test_weights_are_narrowed_only_when_asked(cli):
    g = Graph()
    path = g.save("m.onnx", g.MatMul(g.input("x", [3, 70]), g.random(70, 40)))
    errors = [
        cli("build", path, "-o", "out", "--json", *flags).json["relative_error"]
        for flags in ((), ("--weights", "int8"), ("--weights", "int4"))
    ]
    assert errors[0] < 1e-6 and 1e-4 < errors[1] < 0.01 < errors[2] < 0.15
    g = Graph()
    refusal = cli(
        "build", g.save("r.onnx", g.Relu(g.input("x", [3]))), "-o", "r", "--weights", "int4"
    )
    assert "would change nothing" in refusal.err
    assert "is for model files" in cli("build", "paper:GMM", "-o", "r", "--weights", "int4").err


def test_weights_that_are_the_same_single_word_keep_their_own_scales():
    codes, zeros = np.arange(16, dtype="uint8")[None] % 4, np.zeros((1, 1), "uint8")
    for node in [blockwise.weights(codes, 2, 16, np.float32([[n]]), zeros) for n in (1, 2)]:
        operands = [x.value for x in node.inputs]
        np.testing.assert_array_equal(interpreter.evaluate(node, operands), codes * operands[1])
