"""wgmma, TMA and mbarriers in the emulator: right kernels pass, and planted faults are named."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cuda_harness import random_integers
from cuda_hopper import Kernels, tensor, tma, wgmma
from metasched_cuda.library import DeviceFault
from metasched_cuda.toolchain import CompileError

# c = a @ b.T. A block has two warpgroups, a tile of 128 x 32, and two stages of depth 64.
M, N, K = 200, 24, 296
MATMUL = f"""{tma(2)} {wgmma("wgmma", 32, "k16.f32.f16.f16", "1, 1, 1, 0, 0")}
constexpr int STAGE = 160 * 128, STEPS = {math.ceil(K / 64)};

HELPER uint64_t rows_at(unsigned address) {{ return address / 16 | 64ull << 32 | 1ull << 62; }}

__global__ void kernel(PTX_MAP a, PTX_MAP b, PTX_MAP c) {{
  extern __shared__ __align__(1024) unsigned char memory[];
  __shared__ uint64_t barriers[4];
  unsigned base = __cvta_generic_to_shared(memory), full = __cvta_generic_to_shared(barriers);
  unsigned empty = full + 16;
  int t = threadIdx.x, group = t / 128, top = blockIdx.x * 128;
  auto fetch = [&](int k) {{
    expect(full + k % 2 * 8, STAGE);
    load2(base + k % 2 * STAGE, &a, {{k * 64, top}}, full + k % 2 * 8);
    load2(base + k % 2 * STAGE + 128 * 128, &b, {{k * 64, 0}}, full + k % 2 * 8);
  }};
  if (t == 0) for (int i = 0; i < 4; ++i) init(full + 8 * i, i < 2 ? 1 : 2);
  __syncthreads();  // initialised
  asm volatile("prefetch.tensormap [%0]; griddepcontrol.launch_dependents;" :: "l"(&a));
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (t == 0) fetch(0);
  float sums[16] = {{}};
  for (int k = 0; k < STEPS; ++k) {{
    unsigned stage = base + k % 2 * STAGE;
    await(full + k % 2 * 8, k / 2 % 2);
    wgmma_fence();
    for (int at = 0; at < 128; at += 32) {{
      wgmma(sums, rows_at(stage + group * 8192 + at), rows_at(stage + 16384 + at));
    }}
    wgmma_commit();
    wgmma_wait<1>();
    asm volatile("" : "+f"(sums[0]) :: "memory");
    __syncthreads();  // free
    if (t == 0 && k + 1 < STEPS) fetch(k + 1);
  }}
  wgmma_wait<0>();
  __syncthreads();  // summed
  unsigned result = base + group * 8192;
  for (int i = 0; i < 16; ++i) {{
    int row = t % 128 / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8;
    int column = i / 4 * 8 + t % 4 * 2 + i % 2;
    asm volatile("st.shared.b32 [%0], %1;"
        :: "r"(result + row * 128 + (column * 4 ^ row % 8 * 16)), "f"(sums[i]) : "memory");
  }}
  proxy_fence(); bar_sync(1 + group, 128);
  if (t % 128 == 0) {{
    store2(result, &c, {{0, top + group * 64}});
    store_commit();
    store_wait();
  }}
}}

extern "C" int matmul(void* a, void* b, void* c, Tensor* a_is, Tensor* b_is, Tensor* c_is) {{
  CUtensorMap maps[3];
  encode(maps, a, *a_is), encode(maps + 1, b, *b_is), encode(maps + 2, c, *c_is);
  return launch(kernel, {math.ceil(M / 128)}, 256, 2 * STAGE, maps[0], maps[1], maps[2]);
}}"""

FREE, FENCE = "__syncthreads();  // free", "proxy_fence(); bar_sync(1 + group, 128);"
AWAIT = "await(full + k % 2 * 8, k / 2 % 2);"
RELEASE = "if (t % 128 == 0 && k) arrive(empty + (k - 1) % 2 * 8);"
RECLAIM = "if (t == 0 && k) await(empty + (k - 1) % 2 * 8, (k - 1) / 2 % 2);"


def assert_multiplies(old="", new="", arch="sm_90a"):
    assert not old or MATMUL.count(old) == 1
    a, b = random_integers((M, K), "float16", 1), random_integers((N, K), "float16", 2)
    c = np.zeros((M, N), "float32")
    tensors = [
        tensor("float16", (K, M), (64, 128), width=128),
        tensor("float16", (K, N), (64, 32), width=128),
        tensor("float32", (N, M), (32, 64), width=128),
    ]
    Kernels(MATMUL.replace(old, new), arch).call("matmul", a, b, c, *tensors)
    assert_array_equal(c, a.astype("f8") @ b.astype("f8").T)


def test_matmul_with_ragged_edges():
    assert_multiplies()


REWRITES = {
    "stages freed by mbarriers": (FREE, RELEASE + RECLAIM),
    "stages freed by bar.sync": (FREE, "bar_sync(3, 256);"),
    "one thread waits for all": (AWAIT, f"if (t == 255) {AWAIT} __syncthreads();"),
    "one lane waits for its warp": (AWAIT, f"if (t % 32 == 7) {AWAIT} __syncwarp();"),
    "the storing thread fences": (
        FENCE,
        "bar_sync(1 + group, 128); if (t % 128 == 0) proxy_fence();",
    ),
    "a fence after __syncthreads": (FENCE, "__syncthreads(); if (t % 128 == 0) proxy_fence();"),
    "threads read the stages too": (AWAIT, f"{AWAIT} if (k % 2 && memory[STAGE] == 1) __trap(); "),
    "the result is reused": ("store_wait();", "store_wait(); memory[group * 8192] = 0;"),
}
FAULTS = {
    "sums read early": ("unawaited-sum", "wgmma_wait<0>();", ""),
    "sums never committed": ("buffer-in-use", "wgmma_commit();", ""),
    "sums written in flight": ("unawaited-sum", FREE, "sums[3] = 0;" + FREE),
    "stage refilled under its own wgmma": ("buffer-in-use", "wgmma_wait<1>();", "wgmma_wait<2>();"),
    "stage refilled under another's wgmma": ("buffer-in-use", FREE, "bar_sync(1 + group, 128);"),
    "stage never reclaimed": ("buffer-in-use", FREE, RELEASE),
    "result over a stage in use": ("buffer-in-use", "__syncthreads();  // summed", "base += 8192;"),
    "result reused in flight": ("buffer-in-use", "store_commit();", "memory[group * 8192] = 0;"),
    "store never committed": ("unawaited-copy", "store_commit();", ""),
    "store never awaited": ("unawaited-copy", "store_wait();", ""),
    "load never awaited": ("unawaited-copy", "k + 1 < STEPS) fetch", "k < STEPS) fetch"),
    "no wait for a stage": ("unawaited-copy", AWAIT, ""),
    "one warp does not wait": ("unawaited-copy", AWAIT, f"if (t / 32 != 5) {AWAIT}"),
    "a thread reads early": ("unawaited-copy", AWAIT, f"if (memory[0] == 1) __trap(); {AWAIT}"),
    "too few bytes": ("unawaited-copy", "8, STAGE);", "8, 128 * 128);"),
    "too many bytes": ("deadlock", "8, STAGE);", "8, STAGE + 16);"),
    "wrong parity": ("deadlock", "k / 2 % 2", "0"),
    "too few arrivals": ("deadlock", "i < 2 ? 1 : 2", "2"),
    "too many arrivals": ("deadlock", "expect(full +", "expect(full, 16); expect(full +"),
    "no barrier after init": ("data-race", "__syncthreads();  // initialised", ""),
    "no init": ("uninitialised-read", "int i = 0; i < 4;", "int i = 1; i < 4;"),
    "no proxy fence": ("missing-fence", FENCE, "bar_sync(1 + group, 128);"),
    "fence too late": (
        "missing-fence",
        FENCE,
        "bar_sync(1 + group, 128); if (t % 2) proxy_fence();",
    ),
    "no wgmma.fence": ("missing-fence", "wgmma_fence();", ""),
    "no bar.sync": ("buffer-in-use", FENCE, "proxy_fence(); __syncwarp();"),
    "bar.sync for too many": ("divergence", FENCE, "proxy_fence(); bar_sync(1 + group, 256);"),
    "descriptors differ": ("divergence", "group * 8192 + at", "t / 64 * 4096 + at"),
    "descriptor": ("misaligned", "16384 + at", "16384 + at + 16"),
    "descriptor's stride": ("misaligned", "64ull", "63ull"),
    "descriptor outside": ("out-of-bounds", "16384 + at", "65536 + at"),
    "box in shared memory": ("misaligned", "+ 128 * 128, &b", "+ 128 * 128 + 64, &b"),
    "box in global memory": ("misaligned", "k * 64, top", "k * 64 + 4, top"),
    "mbarrier": ("misaligned", "init(full + 8 * i", "init(full + 4 * i"),
    "store before the tensor": ("out-of-bounds", "top + group * 64", "top + group * 64 - 1"),
    "stores overlap": ("data-race", "top + group * 64", "group * 64"),
    "map never encoded": ("invalid-tensor-map", ", encode(maps + 2, c, *c_is)", ""),
    "trap": ("trap", FREE, "__trap();"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), REWRITES.values(), ids=REWRITES)
def test_other_right_kernels_raise_no_fault(old, new):
    assert_multiplies(old, new)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "old", "new"), FAULTS.values(), ids=FAULTS)
def test_fault(kind, old, new):
    with pytest.raises(DeviceFault) as caught:
        assert_multiplies(old, new)
    assert caught.value.kind == kind, caught.value


@pytest.mark.parametrize(("arch", "needed"), [("sm_90", "sm_90a"), ("sm_80", "sm_90 or later")])
def test_other_architectures_lack_the_instructions(arch, needed):
    with pytest.raises(DeviceFault, match=f"illegal-instruction: .* needs {needed}"):
        assert_multiplies(arch=arch)


def test_unknown_ptx_is_named():
    with pytest.raises(CompileError, match=r"barrier\.cluster\.arrive"):
        assert_multiplies(FREE, 'asm volatile("barrier.cluster.arrive;");')


# Threads fetch B into a static array. A is in registers, and all its elements are 255.
BY_THREADS = f"""{wgmma("wgmma", 8, "k32.s32.u8.s8", "1", in_registers=True)}
__global__ void kernel(const char* b, int* out) {{
  __shared__ __align__(128) char tile[256];
  unsigned base = __cvta_generic_to_shared(tile), t = threadIdx.x;
  if (t < 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 16;"
      :: "r"(base + t % 2 * 128 + t / 2 * 16), "l"(b + t * 16));
  asm volatile("cp.async.commit_group;");
  LAND
  int sums[4] = {{}};
  for (int i = 0; i < 2; ++i) {{
    FENCE
    wgmma(sums, {{~0u, ~0u, ~0u, ~0u}}, (base & 0x3ffff) / 16 | 8 << 16);
    wgmma_commit();
    wgmma_wait<0>();
    sums[0] += i, sums[1] += i;
  }}
  if (t < 4) out[2 * t] = sums[0], out[2 * t + 1] = sums[1];
}}
extern "C" int row_sums(char* b, int* out) {{ return launch(kernel, 1, 128, 0, b, out); }}"""
WAIT = 'asm volatile("cp.async.wait_group 0;");'
LAND = f"{WAIT} proxy_fence(); __syncthreads();"


def assert_sums_rows(land, fence="wgmma_fence();"):
    b, sums = random_integers((8, 32), "int8"), np.zeros(8, "int32")
    Kernels(BY_THREADS.replace("LAND", land).replace("FENCE", fence)).call("row_sums", b, sums)
    assert_array_equal(sums, 2 * 255 * b.sum(axis=1) + 1)


@pytest.mark.parametrize("land", [LAND, f"{WAIT} __syncthreads(); proxy_fence();"])
def test_wgmma_fed_by_cp_async(land):
    assert_sums_rows(land)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "edits"),
    [
        ("missing-fence", [f"{WAIT} __syncthreads();"]),
        ("missing-fence", [f"proxy_fence(); {WAIT} __syncthreads();"]),
        ("missing-fence", [f"{WAIT} __syncthreads(); if (t < 64) proxy_fence();"]),
        ("missing-fence", [LAND, "if (i == 0) wgmma_fence();"]),
        ("data-race", [f"{WAIT} proxy_fence();"]),
        ("unawaited-copy", ["proxy_fence(); __syncthreads();"]),
        ("divergence", [f"{LAND} if (t >= 96) return;"]),
    ],
)
def test_fault_in_wgmma_fed_by_cp_async(kind, edits):
    with pytest.raises(DeviceFault) as caught:
        assert_sums_rows(*edits)
    assert caught.value.kind == kind, caught.value


RANKS = range(1, 6)


@pytest.fixture(scope="module")
def mover():
    """`move` loads a box and stores it in another tensor. `check` only encodes a map."""

    def by_rank(call):
        return "".join(f"if (rank == {rank}) {call.format(rank)};" for rank in RANKS)

    return Kernels(f"""{"".join(map(tma, RANKS))}
    __global__ void kernel(PTX_MAP from, PTX_MAP to, int rank, int corner, int bytes) {{
      extern __shared__ __align__(1024) char memory[];
      unsigned base = __cvta_generic_to_shared(memory), full = base + 32768;
      int at[5] = {{corner, 1, 1, 1, 1}};
      init(full, 1);
      {by_rank("load{}(base, &from, at, full)")}
      expect(full, bytes);
      await(full, 0);
      {by_rank("store{}(base, &to, at)")}
      asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
    }}
    extern "C" int check(char* data, int offset, Tensor* tensor) {{
      CUtensorMap map;
      return encode(&map, data + offset, *tensor);
    }}
    extern "C" int move(void* x, void* y, Tensor* tensor, int rank, int corner, int bytes) {{
      CUtensorMap from, to;
      encode(&from, x, *tensor), encode(&to, y, *tensor);
      return launch(kernel, 1, 1, 32776, from, to, rank, corner, bytes);
    }}""")


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize(("dtype", "width"), [("uint8", 32), ("uint16", 64), ("uint32", 128)])
def test_a_store_undoes_a_load_within_the_tensor(mover, rank, dtype, width):
    sizes, box, steps = (48, 6, 3, 2, 4)[:rank], (32, 4, 3, 2, 2)[:rank], (1, 2, 1, 1, 1)[:rank]
    x = random_integers(sizes[::-1], dtype)
    y, expected = np.zeros_like(x), np.zeros_like(x)
    described = tensor(dtype, sizes, box, steps=steps, width=width)
    mover.call("move", x, y, described, rank, 32, math.prod(box) // math.prod(steps) * x.itemsize)
    window = np.s_[1:3, 1:, 1:, 1:5:2, 32:][-rank:]
    expected[window] = x[window]
    assert_array_equal(y, expected)


PLAIN = {"dtype": "uint16", "sizes": (64, 8), "box": (32, 4)}


@pytest.mark.parametrize(
    ("reason", "changes"),
    [
        ("rank is not from", {"sizes": (8,) * 6}),
        ("a size", {"sizes": (64, 0)}),
        ("stride is not a multiple", {"sizes": (60, 8)}),
        ("stride is not below", {"strides": (1 << 40,)}),
        ("extent of its box", {"box": (32, 257)}),
        ("element stride", {"steps": (1, 9)}),
        ("row of its box is not a multiple", {"box": (4, 4)}),
        ("wider than its swizzle", {"width": 32}),
    ],
)
def test_maps_that_the_driver_refuses(mover, reason, changes):
    x, described = np.zeros(512, "uint16"), tensor(**PLAIN | changes)
    assert mover.call("check", x, 0, described) == 1
    with pytest.raises(DeviceFault, match=f"invalid-tensor-map: .*{reason}"):
        mover.call("move", x, x.copy(), described, 2, 0, 256)


def test_a_tensor_starts_at_a_multiple_of_16_bytes(mover):
    x = np.zeros(1024, "uint16")
    assert [mover.call("check", x, offset, tensor(**PLAIN)) for offset in (8, 16)] == [1, 0]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("invalid-tensor-map", {"sizes": (64,)}),
        ("out-of-bounds", {"strides": (512,)}),
        ("not-emulated", {"width": 128}),
        ("not-emulated", {"steps": (2, 1)}),
    ],
)
def test_maps_that_fail_in_a_copy(mover, kind, changes):
    x = np.zeros(512, "uint16")
    with pytest.raises(DeviceFault, match=kind):
        mover.call("move", x, x.copy(), tensor(**PLAIN | changes), 2, 0, 256)
