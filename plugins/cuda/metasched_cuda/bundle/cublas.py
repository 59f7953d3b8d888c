"""A plain matmul as a cuBLAS call, behind the same C API as a candidate."""

from tvm import ir

from metasched import Workload
from metasched.rules import Contraction, Schedule

from ..architecture import describe
from ..host import render
from ..module import CudaModule, Function, Parameter

_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F"}

# cuBLAS is column-major, so it is asked for the transpose: the right operand comes first.
_GEMM = """
#include <cublas_v2.h>

static cudaError_t gemm(uint64_t a, uint64_t b, uint64_t c, cudaStream_t stream) {{
  static cublasHandle_t handle = nullptr;
  if (!handle && cublasCreate(&handle) != CUBLAS_STATUS_SUCCESS) return cudaErrorUnknown;
  if (cublasSetStream(handle, stream) != CUBLAS_STATUS_SUCCESS) return cudaErrorUnknown;
  const float one = 1, zero = 0;
  cublasStatus_t status = cublasGemmStridedBatchedEx(
      handle, {op_b}, {op_a}, {n}, {m}, {k}, &one,
      (const void*)b, {type}, {ldb}, {k}LL * {n}, (const void*)a, {type}, {lda}, {m}LL * {k},
      &zero, (void*)c, CUDA_R_32F, {n}, {m}LL * {n}, {batch},
      CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  return status == CUBLAS_STATUS_SUCCESS ? cudaSuccess : cudaErrorUnknown;
}}
"""


def source(workload: Workload, arch: str) -> str | None:
    """None unless the workload is one product into float32, perhaps batched or transposed."""
    sch = Schedule(workload, describe(arch))
    product = Contraction.of(sch.info(sch.blocks()[0])) if len(sch.blocks()) == 1 else None
    if not product or product.info.write.dtype != "float32":
        return None
    left, right = product.left, product.right
    if left.dtype != right.dtype or left.dtype not in _TYPES:
        return None
    if not isinstance(left.value, ir.TensorLoad) or not isinstance(right.value, ir.TensorLoad):
        return None
    accesses = (left.reads[0], right.reads[0], product.info.write)
    batch, rows, columns, depth = product.groups
    forms = [
        {batch + rows + depth: False, batch + depth + rows: True},
        {batch + depth + columns: False, batch + columns + depth: True},
        {batch + rows + columns: False},
    ]
    transposed = []
    for access, known in zip(accesses, forms, strict=True):
        order = tuple(axis for axes in access.dim_axes for axis in sorted(axes))
        extents = tuple(product.info.axes[axis].extent for axis in order)
        if order not in known or extents != access.shape or None in map(access.dim_of, order):
            return None
        transposed.append(known[order])

    count, m, n, k = product.sizes
    op_a, op_b, _ = ("CUBLAS_OP_T" if flag else "CUBLAS_OP_N" for flag in transposed)
    lda, ldb = m if transposed[0] else k, k if transposed[1] else n
    gemm = _GEMM.format(
        op_a=op_a, op_b=op_b, lda=lda, ldb=ldb, m=m, n=n, k=k, batch=count, type=_TYPES[left.dtype]
    )
    pairs = list(zip(workload.func.params, workload.arguments, strict=True))
    pairs.sort(key=lambda pair: ("constant", "input", "output").index(pair[1].kind))
    slots = {param: f"parameter[{position}]" for position, (param, _) in enumerate(pairs)}
    tensors = ", ".join(slots[x.buffer] for x in accesses)
    call = f'TRY(check("cuBLAS", gemm({tensors}, stream)));'
    parameters = tuple(Parameter(a.name, a.dtype, a.shape, a.nbytes) for _, a in pairs)
    return render(CudaModule(arch, gemm, (Function("run", parameters, (), (), (call,)),)))
