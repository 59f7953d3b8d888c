"""The operators of own_operators.py, as users of other tools would write them."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import halide as hl
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from torch.nn import functional as F

from metasched_runtime import host
from own_functions import FORMULAS, sobel

Peers = list[tuple[str, Callable[[], object]]]


_LIBRARY_CALLS = {
    "manhattan": partial(torch.cdist, p=1),
    "causal_attention": lambda *x: F.scaled_dot_product_attention(
        *(each[None] for each in x), is_causal=True
    )[0],
    "gaussian_sum": lambda x, y, b: torch.exp(-(torch.cdist(x, y) ** 2)) @ b,
}


def torch_peers(name: str, arrays: list[np.ndarray]) -> Peers:
    torch.set_num_threads(host.cores())
    tensors, formula = list(map(torch.from_numpy, arrays)), FORMULAS[name]
    return [
        ("PyTorch", partial(_LIBRARY_CALLS.get(name, formula), *tensors)),
        ("torch.compile", partial(torch.compile(formula), *tensors)),
    ]


def halide_peers(name: str, arrays: list[np.ndarray], shape: tuple[int, ...]) -> Peers:
    """One for each of its autoschedulers for processors."""
    if name not in ("blur", "harris"):
        return []
    schedulers = "Adams2019", "Mullapudi2016", "Li2018"
    peers: Peers = []
    for scheduler in schedulers:
        try:
            run = _halide(name, arrays[0], shape, scheduler)
            run()
            peers.append(("Halide", run))
        except hl.HalideError as error:
            print(f"{name}: Halide's {scheduler} fails: {error}", file=sys.stderr)
    return peers


def _halide(name: str, array: np.ndarray, shape: tuple[int, ...], scheduler: str) -> Callable:
    image, i, j = hl.ImageParam(hl.Float(32), 2), hl.Var(), hl.Var()

    def stage(value):
        func = hl.Func()
        func[j, i] = value
        return func

    def windowed(value):
        product = stage(value)
        return stage(sum(product[j + v, i + u] for u in range(3) for v in range(3)))[j, i]

    if name == "blur":
        across = stage((image[j, i] + image[j + 1, i] + image[j + 2, i]) / 3)
        result = stage((across[j, i] + across[j, i + 1] + across[j, i + 2]) / 3)
    else:
        gx = stage(sobel(lambda u, v: image[j + v, i + u]))[j, i]
        gy = stage(sobel(lambda u, v: image[j + u, i + v]))[j, i]
        xx, yy, xy = windowed(gx * gx), windowed(gy * gy), windowed(gx * gy)
        result = stage(xx * yy - xy * xy - hl.f32(0.04) * (xx + yy) * (xx + yy))
    image.set_estimates([hl.Range(0, n) for n in array.shape[::-1]])
    result.bound(j, 0, shape[1]).bound(i, 0, shape[0])
    result.set_estimates([hl.Range(0, n) for n in shape[::-1]])
    (library,) = Path(hl.__file__).parent.glob(f"lib*/libautoschedule_{scheduler.lower()}.*")
    hl.load_plugin(str(library))
    pipeline, target = hl.Pipeline(result), hl.get_host_target()
    options = hl.AutoschedulerParams(scheduler, {"parallelism": str(host.cores())})
    pipeline.apply_autoscheduler(target, options)
    compiled, out = pipeline.compile_to_callable([image], target), np.empty(shape, np.float32)
    buffers = hl.Buffer(array), hl.Buffer(out)
    return lambda: (compiled(*buffers), out)[1]


def attention_peers(arrays: list[np.ndarray], *, is_causal: bool) -> Peers:
    """Each runtime's fused operator."""
    torch.set_num_threads(host.cores())
    batched = [array[None] for array in arrays]
    fused = partial(F.scaled_dot_product_attention, *map(torch.from_numpy, batched))
    peers: Peers = [("PyTorch", lambda: fused(is_causal=is_causal)[0])]

    _, heads, length, width = batched[0].shape
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.cores()

    def session(body: str, shape: tuple[int, ...], values: list[np.ndarray]) -> Callable:
        kind = f"float{list(shape)}"
        header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
        model = onnx.parser.parse_model(
            f"{header} f ({kind} q, {kind} k, {kind} v) => ({kind} y) {{ {body} }}"
        )
        run = onnxruntime.InferenceSession(model.SerializeToString(), options).run
        return lambda: run(None, dict(zip("qkv", values, strict=True)))[0]

    standard = f"y = Attention <is_causal = {int(is_causal)}> (q, k, v)"
    peers.append(("ONNX Runtime", session(standard, batched[0].shape, batched)))
    by_token = [x.transpose(0, 2, 1, 3).reshape(1, length, -1).copy() for x in batched]
    attributes = f"<num_heads = {heads}, unidirectional = {int(is_causal)}>"
    own = session(
        f"y = com.microsoft.MultiHeadAttention {attributes} (q, k, v)", by_token[0].shape, by_token
    )
    peers.append(("ONNX Runtime", lambda: own().reshape(length, heads, width).swapaxes(0, 1)))

    ops = openvino.opset13
    inputs = [ops.parameter(x.shape, np.float32) for x in batched]
    model = openvino.Model([ops.scaled_dot_product_attention(*inputs, causal=is_causal)], inputs)
    hints = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": host.cores()}
    request = openvino.Core().compile_model(model, "CPU", hints).create_infer_request()
    infer = partial(request.infer, batched, share_inputs=True, share_outputs=True)
    return [*peers, ("OpenVINO", lambda: infer()[0])]
