"""What dotprod.py measures against: PyTorch, ONNX Runtime, and the instructions' own peak."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import metasched
import timing
from metasched.rules import CpuTarget
from metasched_dotprod.instructions import Instruction

Runs = dict[str, Callable[[], object]]


def bf16_matmul(a: np.ndarray, b: np.ndarray, threads: int) -> Runs:
    """PyTorch stores its result in bfloat16, which is half the bytes of metasched's."""
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    x, w = (torch.from_numpy(array.astype("f4")).bfloat16() for array in (a, b))
    out, transposed = x.new_empty((len(a), b.shape[1])), w.T.contiguous()
    runs: Runs = {
        "PyTorch, mm": partial(torch.mm, x, w, out=out),
        "PyTorch, linear": partial(torch.nn.functional.linear, x, transposed),
    }
    onednn = torch.ops.mkldnn
    if torch.backends.mkldnn.is_available() and onednn._is_mkldnn_bf16_supported():
        packed = onednn._reorder_linear_weight(transposed, len(a))
        runs["PyTorch, weights packed"] = partial(
            onednn._linear_pointwise, x, packed, None, "none", [], ""
        )
    return runs


def int8_matmul(a: np.ndarray, b: np.ndarray, threads: int) -> Runs:
    """With the weights an initializer, which it packs, and its arrays bound beforehand."""
    out = metasched.empty((len(a), b.shape[1]), "int32")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["y"])],
        "matmul",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, a.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, out.shape)],
        [numpy_helper.from_array(b, "b")],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    session = _session(proto.SerializeToString(), threads)
    binding = session.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(out))
    return {"ONNX Runtime": lambda: session.run_with_iobinding(binding) or out}


def model(path: Path, arrays: dict[str, np.ndarray], threads: int) -> Callable[[], np.ndarray]:
    session = _session(path, threads)
    return lambda: session.run(None, arrays)[0]


def as_array(result: object) -> np.ndarray:
    return np.asarray(result.float() if isinstance(result, torch.Tensor) else result)


def instruction_peak(row: Instruction, target: CpuTarget) -> float:
    """In GOP/s: the instruction alone, on independent registers, on all threads at once."""
    if row.machine == "aarch64":
        numbers = f"{row.lanes * row.width}{'b' if row.width == 4 else 'h'}"
        step = f"{row.mnemonic} %0.4s, %2.{numbers}, %3.{numbers}"
    elif row.accumulates:
        step = f"{'%{vex%} ' * (row.feature == 'avxvnni')}{row.mnemonic} %3, %2, %0"
    else:
        step = f"{row.mnemonic} %3, %2, %1; vpaddd %1, %0, %0"
    flags = [f'-DINSTRUCTION="{step}"', f"-DCHAINS={target.vector_registers * 3 // 4}"]
    measure = partial(timing.peak_gflops, "native", target.vector_bits, target.threads, *flags)
    return row.width * max(measure() for _ in range(3))


def _session(source: Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(source, options)
