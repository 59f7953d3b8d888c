"""One artifact for several processors. Under qemu, an instruction that it lacks ends a process."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import metasched
from metasched_runtime import host
from metasched_runtime.artifact import Artifact

onnx = pytest.importorskip("onnx")
TOOLS = ("qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        host.machine() != "x86_64" or not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}"
    ),
]

EXAMPLE = Path(__file__).parents[3] / "examples" / "call.c"
TARGETS = "cpu:x86-64-v2,cpu:neoverse-n1,cpu:x86-64-v4, cpu:x86-64-v3"
RNG = np.random.default_rng(0)
TABLE, W = (RNG.integers(-3, 4, shape).astype("f") for shape in ((4000, 64), (64, 96)))
IDS = RNG.integers(0, 4000, 24)
EXPECTED = TABLE[IDS] @ W


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17]>
        embed (int64[24] ids) => (float[24, 96] y) {
            rows = Gather(table, ids)
            y = MatMul(rows, w)
        }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (TABLE, W), ("table", "w")))
    result = metasched.build(model, output=folder / "out", db=folder / "db", target=TARGETS)
    assert not result.warnings
    IDS.tofile(folder / "ids")
    return folder


def test_weights_that_are_laid_out_alike_are_stored_once(folder):
    (weights,) = (folder / "out").glob("weights-*")
    assert TABLE.nbytes < weights.stat().st_size < 1.2 * TABLE.nbytes
    np.testing.assert_array_equal(metasched.load(folder / "out")(IDS), EXPECTED)


@pytest.mark.parametrize(
    ("cpu", "best"), [("Haswell", "x86-64-v3"), ("Haswell,-movbe", "x86-64-v2")]
)
def test_python_takes_the_best_that_runs(folder, cpu, best):
    script = """
import numpy as np, pathlib, metasched_runtime as runtime
runtime.load("out")(np.fromfile("ids", "int64")).tofile("y")
print(runtime.artifact.Artifact.read(pathlib.Path("out")).target["arch"])
"""
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=folder, text=True).strip() == best
    np.testing.assert_array_equal(np.fromfile(folder / "y", "f"), EXPECTED.ravel())


@pytest.mark.parametrize(
    ("machine", "cpu", "best"),
    [("x86_64", "Haswell", "2-"), ("x86_64", "Nehalem", "3-"), ("aarch64", "neoverse-n1", "4-")],
)
def test_c_takes_the_best_that_runs(folder, machine, cpu, best):
    is_arm = machine == "aarch64"
    compiler = TOOLS[2] if is_arm else "cc"
    subprocess.run([compiler, "-I", "out", EXAMPLE, "-o", "call", "-ldl"], cwd=folder, check=True)
    emulator = [f"qemu-{machine}", "-cpu", cpu, *["-L", "/usr/aarch64-linux-gnu"] * is_arm]
    command = [*emulator, "-strace", "./call", "out", "--", "ids", "y"]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    np.testing.assert_array_equal(np.fromfile(folder / "y", "f"), EXPECTED.ravel())
    assert done.stderr.rpartition("metasched.txt")[0].endswith(best)


def test_c_passes_over_a_build_that_has_no_files_of_its_own(folder, tmp_path):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    (out / "2-metasched.txt").unlink()
    subprocess.run(["cc", "-I", out, EXAMPLE, "-o", tmp_path / "call", "-ldl"], check=True)
    command = ["qemu-x86_64", "-cpu", "Haswell", "./call", out, "--", folder / "ids", "y"]
    subprocess.run(command, cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y", "f"), EXPECTED.ravel())


def test_an_export_over_it_leaves_nothing_of_the_other_builds(folder, tmp_path):
    shutil.copytree(folder / "out", tmp_path / "out")
    metasched.build("softmax:m=4,n=32", output=tmp_path / "out")
    own = {path.name for path in Artifact.read(tmp_path / "out").files.values()}
    others = {path.name for path in (tmp_path / "out").iterdir()} - own
    assert others == {"libmetasched.so.1", "metasched.h", "metasched.json", "metasched.txt"}


def test_what_cannot_have_several_says_so(tmp_path):
    with pytest.raises(metasched.UsageError, match="only processors"):
        metasched.build("softmax:m=4,n=32", output=tmp_path, target="host,cuda:sm_90")
    with pytest.raises(metasched.UsageError, match="Tune for each"):
        metasched.tune("softmax:m=4,n=32", trials=1, target=TARGETS)
