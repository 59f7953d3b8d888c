"""C programs that call artifacts."""

import os
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from tvm_ffi import libinfo

from metasched_runtime import host

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]

on_x86 = pytest.mark.skipif(host.machine() != "x86_64", reason="needs an x86-64 machine")


def compiled(source, headers, folder):
    command = ["cc", "-Wall", "-Werror", "-I", headers, source, "-o", folder / "program"]
    subprocess.run([*command, "-ldl", "-pthread"], check=True)
    return folder / "program"


def output(*command, **environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode in (0, 1), done
    return done.stdout + done.stderr


def test_copied_artifacts_share_one_pool(artifacts, tmp_path):
    copies = [shutil.copytree(artifacts / "matmul", tmp_path / name) for name in "ab"]
    server = compiled(HERE / "server.c", copies[0], tmp_path)
    expected = "2 workers; an output overlaps another argument\n"
    assert output(server, *copies, TVM_NUM_THREADS="3") == expected
    assert "libtvm" not in output(server, *copies, LD_DEBUG="files")


def test_a_model(artifacts, tmp_path):
    call = compiled(CHECKOUT / "examples" / "call.c", artifacts / "model", tmp_path)
    example = np.load(artifacts / "model.npz")
    example["x"].tofile(tmp_path / "x")
    output(call, artifacts / "model", "--", tmp_path / "x", tmp_path / "y")
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y", "f"), example["y"].ravel())


@on_x86
def test_the_header_calls_an_artifact_of_format_1(artifacts, tmp_path):
    folder = shutil.copytree(CHECKOUT / "tests/fixtures/format-1/model", tmp_path / "old")
    library, weights = (next(folder.glob(pattern)).name for pattern in ("*.so", "*.bin"))
    (folder / "metasched.txt").write_text(f"""format 1
feature sse2
threads 1
ffi {libinfo.find_libtvm_ffi()}
runtime {metadata.distribution("apache-tvm").locate_file("tvm/lib/libtvm_runtime.so")}
library {library}
weights 0 w uint8 1 8 0 0 0 0 512 1 512 {weights}
argument 0 i float32 2 32 0 0 0 0 32 2 2 4 x
argument 0 o float32 2 32 0 0 0 0 24 2 2 3 y
""")
    np.ones((2, 4), "f").tofile(tmp_path / "x")
    call = compiled(CHECKOUT / "examples" / "call.c", artifacts / "model", tmp_path)
    output(call, folder, "--", tmp_path / "x", tmp_path / "y")
    assert np.fromfile(tmp_path / "y", "f").tolist() == [18, 22, 26] * 2


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.skipif("avx" not in host.features(), reason="the emulated processor lacks nothing")
def test_an_older_processor_refuses_it_by_name(artifacts, tmp_path):
    server = compiled(HERE / "server.c", artifacts / "matmul", tmp_path)
    command = ["qemu-x86_64", "-cpu", "Nehalem", server, artifacts / "matmul"]
    assert "this processor lacks a" in output(*command, PATH=os.environ["PATH"])
