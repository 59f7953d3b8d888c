"""The emulator's wgmma and TMA give what an H100 gave.

fixtures/h100-wgmma-tma.npz was recorded on an H100 80GB HBM3, with nvcc 13.0. It holds:

    cases     JSON: a list of products, and a list of copies
    values    what shared memory held for a product: its first 32 KiB, in the operands' type
    sums      for each product, the 40 sums of each of 128 threads
    memories  for each copy, 32 KiB of shared memory that was all ones before it

A product's `form` is its type, whether A and B are transposed, and whether A is in registers, where
thread t holds the 16 bytes from 16 t on. `a` and `b` are a start, a leading offset, a stride and
the swizzle's width. A copy loads a box from a dense tensor of uint16 that holds 1, 2, 3 and so on.
"""

import ctypes
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cuda_hopper import Kernels, tensor, tma, wgmma

BYTES, COLUMNS = 32768, 80
DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "s8": np.int8,
}
FILL = f"""
    extern __shared__ __align__(1024) uint4 memory[];
    unsigned base = __cvta_generic_to_shared(memory), t = threadIdx.x;
    for (int i = t; i < {BYTES // 16}; i += 128) memory[i] = image[i];
    proxy_fence();"""


@pytest.fixture(scope="module")
def recording():
    with np.load(Path(__file__).with_name("fixtures") / "h100-wgmma-tma.npz") as file:
        products, copies = json.loads(str(file["cases"]))
        return {**file, "products": products, "copies": copies}


def name_of(form):
    return "_".join(map(str, form))


def product_source(form):
    kind, transposes_a, transposes_b, in_registers = form
    name, size = name_of(form), np.dtype(DTYPES[kind]).itemsize
    total, ctype = ("s32", "int") if kind == "s8" else ("f32", "float")
    immediates = [1] if kind == "s8" else [1, 1, 1]
    if size == 2:
        immediates += [transposes_b] if in_registers else [transposes_a, transposes_b]
    types, rest = f"k{32 // size}.{total}.{kind}.{kind}", ", ".join(map(str, immediates))
    return f"""{wgmma(f"wgmma_{name}", COLUMNS, types, rest, in_registers=in_registers)}
    __global__ void kernel_{name}(const uint4* image, uint64_t a, uint64_t b, float* out) {{
      {FILL}
      __syncthreads();
      {ctype} sums[{COLUMNS // 2}] = {{}};
      wgmma_fence();
      wgmma_{name}(sums, {"image[t]" if in_registers else "a + base / 16"}, b + base / 16);
      wgmma_commit();
      wgmma_wait<0>();
      for (int i = 0; i < {COLUMNS // 2}; ++i) out[t * {COLUMNS // 2} + i] = sums[i];
    }}
    extern "C" int {name}(uint4* image, uint64_t a, uint64_t b, float* out) {{
      return launch(kernel_{name}, 1, 128, {BYTES}, image, a, b, out);
    }}"""


def descriptor(start, leading, stride, width):
    mode = [16, 128, 64, 32].index(width)
    return ctypes.c_uint64(
        start // 16 + (leading // 16 << 16) + (stride // 16 << 32) + (mode << 62)
    )


def test_every_recorded_product(recording):
    products = recording["products"]
    assert len(products) == 88
    kernels = Kernels("".join(map(product_source, {tuple(case["form"]) for case in products})))
    for case, expected in zip(products, recording["sums"], strict=True):
        image = recording["values"].astype("f4").astype(DTYPES[case["form"][0]])
        sums = np.zeros(expected.shape, "f4")
        kernels.call(name_of(case["form"]), image, *(descriptor(*case[x]) for x in "ab"), sums)
        assert_array_equal(sums, expected, err_msg=str(case))


COPY = f"""{tma(2)} {tma(4)}
    __global__ void kernel(PTX_MAP map, int rank, const int* at, int to, int bytes, uint4* image) {{
      {FILL}
      unsigned full = base + {BYTES};
      if (t == 0) init(full, 1);
      __syncthreads();
      if (t == 0) {{
        expect(full, bytes);
        if (rank == 2) load2(base + to, &map, {{at[0], at[1]}}, full);
        else load4(base + to, &map, {{at[0], at[1], at[2], at[3]}}, full);
      }}
      await(full, 0);
      for (int i = t; i < {BYTES // 16}; i += 128) image[i] = memory[i];
    }}
    extern "C" int copy(void* data, Tensor* tensor, int* at, int to, int bytes, uint4* image) {{
      CUtensorMap map;
      encode(&map, data, *tensor);
      return launch(kernel, 1, 128, {BYTES + 8}, map, tensor->rank, at, to, bytes, image);
    }}"""


def test_every_recorded_copy(recording):
    assert len(recording["copies"]) == 24
    kernels = Kernels(COPY)
    for case, expected in zip(recording["copies"], recording["memories"], strict=True):
        sizes, box, steps = case["sizes"], case["box"], case["steps"]
        data = np.arange(1, math.prod(sizes) + 1).astype("uint16")
        described = tensor("uint16", sizes, box, steps=steps, width=case["width"])
        size = 2 * int(np.prod(np.ceil(np.divide(box, steps))))
        memory = np.full(BYTES // 2, 0xFFFF, "uint16")
        kernels.call("copy", data, described, np.int32(case["at"]), case["to"], size, memory)
        assert_array_equal(memory, expected, err_msg=str(case))
