"""The machine code for AMX, on a C model of its instructions. That shows nothing of speed."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metasched
from dotprod_cases import dense
from metasched import testing
from metasched.backends import stage
from metasched.commands import Registry, make_builder
from metasched.runtime import host
from metasched_cpu.backend import CpuBackend

XEON = "sapphirerapids"
CALLING = """
import ctypes, json, pathlib, pickle
from metasched.runtime import CpuExecutable, empty
signature, target, inputs = pickle.loads(pathlib.Path("call").read_bytes())
kernel = CpuExecutable({"kernel.so": pathlib.Path("kernel.so")}, signature, target)
y = empty(signature.outputs[0].shape, signature.outputs[0].dtype)
kernel.prepare([])(*map(kernel.adapt, (*inputs, y)))
y.tofile("y")
counts = (ctypes.c_long.in_dll(ctypes.CDLL(None), x) for x in ("products", "configurations"))
print(json.dumps([count.value for count in counts]))
"""

on_the_model = pytest.mark.skipif(
    "avx512bf16" not in host.features() or testing.target().granted_features != (),
    reason="needs a processor that has AVX-512 with BF16, and traps AMX",
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, source = (
        tmp_path_factory.mktemp("amx") / "model.so",
        Path(__file__).with_name("amx_model.c"),
    )
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_on_tiles(definition, model, pinned=None, **environment):
    """Its inputs and its result, and how many products and configurations there were."""
    xeon = testing.processor(XEON)
    features = tuple(sorted(host.features().intersection(xeon.features)))
    target = dataclasses.replace(xeon, features=features)
    sch = testing.draw(definition, "cpu-dotprod", target, {"amx": True, **(pinned or {})})
    lowerings = make_builder(Registry.discover(), "host", None).lowerings
    staged = dataclasses.replace(stage(sch.workload, sch.func), lowerings=lowerings)
    CpuBackend().build(staged, target, Path())
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-128, 128, x.shape).astype(x.dtype) for x in staged.signature.inputs]
    Path("call").write_bytes(pickle.dumps((staged.signature, dataclasses.asdict(target), inputs)))
    environment |= os.environ | {"LD_PRELOAD": str(model)}
    counts = json.loads(subprocess.check_output([sys.executable, "-c", CALLING], env=environment))
    (y,) = staged.signature.outputs
    return [x.astype("f8") for x in inputs], np.fromfile("y", y.dtype).reshape(y.shape), counts


@on_the_model
@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "right", "sizes", "pinned"),
    [
        ("bfloat16", "bfloat16", (64, 64, 128), {}),
        ("bfloat16", "bfloat16", (13, 37, 53), {}),
        ("uint8", "int8", (50, 70, 200), {"steps": 2}),
        ("int8", "uint8", (32, 16, 64), {}),
        ("int8", "int8", (3, 48, 128), {}),
    ],
)
def test_it_agrees_with_numpy(left, right, sizes, pinned, model):
    (a, b, bias), y, (products, configurations) = run_on_tiles(
        dense(left, right, *sizes), model, pinned
    )
    np.testing.assert_array_equal(y, a @ b + bias)
    assert products > 0 and 1 <= configurations <= 2


@on_the_model
@pytest.mark.slow
def test_a_convolution_takes_tiles_too(model):
    (x, w), y, (products, _) = run_on_tiles("conv2d:h=6,w=18,ci=32,co=32,k=3,dtype=bfloat16", model)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    np.testing.assert_array_equal(y, np.einsum("nhwcrs,rsco->nhwo", windows, w))
    assert products > 0


@on_the_model
@pytest.mark.slow
def test_without_the_systems_permission_it_uses_vectors(model):
    (a, b, bias), y, counts = run_on_tiles(dense("uint8", "int8"), model, REFUSE_TILES="1")
    np.testing.assert_array_equal(y, a @ b + bias)
    assert counts == [0, 0]


@pytest.mark.slow
def test_no_default_has_it(cli):
    spec = "matmul:m=64,n=64,k=64,dtype=int8"
    metasched.build(spec, output="out", space="cpu-dotprod", target=f"cpu:{XEON}")
    assembly = cli("show", "out", "--asm").out
    assert "vpdpbusd" in assembly and "tmm" not in assembly
