"""Artifacts, and calling what `load` gives."""

import dataclasses
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tvm import te, tirx

import metasched
from metasched import ArtifactError, UsageError, testing
from metasched.link.folder import write
from metasched_runtime.artifact import Artifact

rng = np.random.default_rng(0)
A, B = rng.integers(-4, 5, (2, 32, 32)).astype("f")
SQUARE = "matmul:m=32,n=32,k=32"


def built(folder, workload, **settings):
    result = metasched.build(workload, output=folder, db=folder.with_suffix(".db"), **settings)
    assert result.sources == ["defaults"], result.warnings
    return folder


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return built(tmp_path_factory.mktemp("load") / "out", SQUARE)


@pytest.fixture(scope="module")
def kernel(artifact):
    return metasched.load(artifact)


def offset_by(array, offset):
    moved = np.ndarray(array.shape, array.dtype, metasched.empty(array.nbytes + 64, "u1"), offset)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class ForeignArray:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


LAYOUTS = {
    "aligned": metasched.aligned,
    "off by an element": lambda x: offset_by(x, 4),
    "off by a byte": lambda x: offset_by(x, 1),
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
}


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), read_only, ForeignArray])
def test_inputs_in_any_layout(kernel, layout):
    np.testing.assert_array_equal(kernel(layout(A), layout(B)), A @ B)


@pytest.mark.parametrize("layout", LAYOUTS.values())
def test_outputs_in_any_layout(kernel, layout):
    out = layout(np.zeros_like(A))
    assert kernel(A, B, out=out) is out
    np.testing.assert_array_equal(out, A @ B)


def test_a_foreign_output_is_written_in_place(kernel):
    out = ForeignArray(np.zeros_like(A))
    assert kernel(A, B, out=out) is out
    np.testing.assert_array_equal(out.array, A @ B)


def test_a_broadcast_input(kernel):
    row = np.broadcast_to(A[0], A.shape)
    np.testing.assert_array_equal(kernel(row, B), row @ B)


@pytest.mark.parametrize("shift", [0, 48])
def test_an_output_that_overlaps_an_input(kernel, shift):
    memory = np.zeros(2 * A.size, "f")
    a, out = (memory[start : start + A.size].reshape(A.shape) for start in (0, shift))
    a[...] = A
    np.testing.assert_array_equal(kernel(a, B, out=out), A @ B)


def test_inputs_by_name(kernel):
    np.testing.assert_array_equal(kernel(b=B, a=A), A @ B)
    np.testing.assert_array_equal(kernel(A, b=B), A @ B)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k(A[:16], B), r"'a' has the shape \(16, 32\).*\(32, 32\)"),
        (lambda k: k(A.ravel(), B), "'a' has the shape"),
        (lambda k: k(A, B.astype("f8")), "'b' has the dtype float64.*float32"),
        (lambda k: k(A, B.astype(">f4")), "'b' has the dtype"),
        (lambda k: k(A), "missing the input b"),
        (lambda k: k(A, B, A.copy()), "takes 2 inputs"),
        (lambda k: k(A, a=A), "twice"),
        (lambda k: k(A, bb=B), "Did you mean 'b'"),
        (lambda k: k(A, None), "'b' must be a NumPy or DLPack array"),
        (lambda k: k(A, 3), "'b' must be a NumPy or DLPack array"),
        (lambda k: k(A, B.tolist()), "'b' must be a NumPy or DLPack array"),
        (lambda k: k(A, B, out=np.zeros((4, 4), "f")), "'c' has the shape"),
        (lambda k: k(A, B, out=read_only(A)), "read-only"),
        (lambda k: k(A, B, out=(A.copy(), A.copy())), "1 outputs"),
    ],
)
def test_bad_arguments_are_named(kernel, call, message):
    with pytest.raises(UsageError, match=message):
        call(kernel)


def test_constants_are_packed_once_from_a_copy(tmp_path):
    folder = built(tmp_path / "out", "matmul:m=32,n=512,k=32", constants=["b"])
    weights = np.tile(B, 16)
    expected = A @ weights
    kernel = metasched.load(folder, constants={"b": weights})
    weights[...] = 0
    np.testing.assert_array_equal(kernel(A), expected)
    assert json.loads((folder / "metasched.json").read_text())["signatures"][0]["packed"]
    with pytest.raises(UsageError, match="tuned with 'b' constant"):
        metasched.load(folder)


def test_any_input_can_be_bound_at_load(artifact):
    np.testing.assert_array_equal(metasched.load(artifact, constants={"a": A})(B), A @ B)


def test_several_outputs_and_a_scalar(tmp_path):
    x, scale = te.placeholder((40,), name="x"), tirx.Var("scale", "float32")
    y, z = te.compute((40,), lambda i: x[i] * scale), te.compute((40,), lambda i: x[i] + 1)
    kernel = metasched.load(built(tmp_path / "out", [x, scale, y, z]))
    values = np.arange(40, dtype="f")
    scaled, shifted = kernel(values, 2.5)
    np.testing.assert_array_equal([scaled, shifted], [values * 2.5, values + 1])


def test_an_integer_scalar_that_does_not_fit_is_refused(tmp_path):
    x, n = te.placeholder((4,), "int32", "x"), tirx.Var("n", "int32")
    kernel = metasched.load(built(tmp_path / "out", [x, n, te.compute((4,), lambda i: x[i] + n)]))
    assert list(kernel(np.zeros(4, "i4"), 5)) == [5] * 4
    with pytest.raises(UsageError, match="no int32 holds"):
        kernel(np.zeros(4, "i4"), 2**32 + 5)


def test_an_index_out_of_range_is_refused(tmp_path):
    table, ids = te.placeholder((10, 16), name="table"), te.placeholder((3,), "int64", "ids")
    rows = te.compute((3, 16), lambda i, j: table[ids[i], j])
    kernel = metasched.load(built(tmp_path / "out", [table, ids, rows]))
    values = np.ascontiguousarray(A[:10, :16])
    np.testing.assert_array_equal(kernel(values, np.array([9, 0, 4])), values[[9, 0, 4]])
    for bad in (10, -1, 2**40):
        with pytest.raises(UsageError, match=f"index {bad}.*from 0 to 9"):
            kernel(values, np.array([0, bad, 0]))


@pytest.mark.parametrize(
    ("dtype", "left", "right", "result"),
    [
        ("float16", "f2", "f2", "f4"),
        ("bfloat16", ml_dtypes.bfloat16, ml_dtypes.bfloat16, "f4"),
        ("int8", "u1", "i1", "i4"),
        ("float64", "f8", "f8", "f8"),
    ],
)
def test_other_types(tmp_path, dtype, left, right, result):
    kernel = metasched.load(built(tmp_path / "out", f"{SQUARE},dtype={dtype}"))
    product = kernel(read_only(abs(A).astype(left)), B.astype(right))
    assert product.dtype == result
    np.testing.assert_array_equal(product, abs(A) @ B)


def test_writing_over_an_artifact_gives_the_new_kernel_and_keeps_other_files(artifact, tmp_path):
    folder = shutil.copytree(artifact, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    old = metasched.load(folder)
    new = metasched.load(built(folder, "einsum:ik,jk->ij:i=32,j=32,k=32"))
    np.testing.assert_array_equal([old(A, B), new(A, B)], [A @ B, A @ B.T])
    assert (folder / "notes.txt").read_text() == "mine"
    assert len(list(folder.glob("*.so"))) == 1


def test_an_artifact_for_instructions_that_are_missing(tmp_path):
    if testing.target().machine != "x86_64":
        pytest.skip("needs an x86-64 machine")
    arch = "bdver2" if "xop" not in testing.target().features else "skylake-avx512"
    result = metasched.build(SQUARE, output=tmp_path / "out", target=f"cpu:{arch}")
    assert result.checked_on == str(testing.target())
    with pytest.raises(ArtifactError, match="which this processor lacks"):
        metasched.load(tmp_path / "out")


def edit_manifest(folder, **changes):
    path = folder / "metasched.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "not an artifact"),
        (lambda f: edit_manifest(f, format=4), "format 4.*Upgrade"),
        (lambda f: edit_manifest(f, signatures=None), "damaged"),
        (lambda f: (f / "metasched.json").write_text("{"), "damaged"),
        (lambda f: next(f.glob("*.so")).write_bytes(b"\x7fELF"), "missing or changed"),
    ],
)
def test_a_damaged_artifact(artifact, tmp_path, damage, message):
    folder = shutil.copytree(artifact, tmp_path / "out")
    damage(folder)
    with pytest.raises(ArtifactError, match=message):
        metasched.load(folder)


def exported_again(artifact, folder, **changes):
    old = Artifact.read(artifact)
    files = {name: shutil.copy(path, folder.parent / name) for name, path in old.files.items()}
    new = dataclasses.replace(old, folder=folder, files=files, target=old.target | changes)
    write([(new, lambda files: {})])


def test_an_export_for_a_gpu_clears_the_files_for_c(artifact, tmp_path):
    folder = shutil.copytree(artifact, tmp_path / "out")
    exported_again(artifact, folder, kind="cuda")
    assert [path.name for path in folder.glob("*metasched.*")] == ["metasched.json"]


def test_an_export_clears_the_files_for_c_that_format_1_did_not_list(artifact, tmp_path):
    folder = shutil.copytree(
        Path(__file__).with_name("fixtures") / "format-1/model", tmp_path / "out"
    )
    for name in ("metasched.h", "metasched.txt"):
        (folder / name).touch()
    exported_again(artifact, folder, kind="cuda")
    assert [path.name for path in folder.glob("metasched.*")] == ["metasched.json"]


@pytest.mark.skipif(testing.target().machine != "x86_64", reason="needs an x86-64 machine")
def test_an_artifacts_assembly_keeps_to_its_features(artifact, cli, tmp_path):
    masked = testing.processor("haswell").features
    exported_again(artifact, tmp_path / "out", arch="skylake-avx512", features=masked)
    assembly = cli("show", str(tmp_path / "out"), "--asm").out
    assert "mm0" in assembly and "zmm" not in assembly and "mm31" not in assembly
