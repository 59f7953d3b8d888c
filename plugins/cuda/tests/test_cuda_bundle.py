"""The bundle. A MOCK nvcc builds it for the emulator, and every latency here is made up."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from cuda_machine import Machine
from metasched import UsageError
from metasched.measure.compare import Expectation, Tolerance
from metasched.searching import Store
from metasched.testing import workload
from metasched_cuda.architecture import describe
from metasched_cuda.backend import CudaBackend
from metasched_cuda.bundle import cublas
from metasched_cuda.bundle.command import bundle
from metasched_cuda.bundle.measure import count_outside, numbers
from metasched_cuda.bundle.results import import_results

MATMUL = "matmul:m=32,n=48,k=16"


def measure(folder, machine, *flags):
    command = [sys.executable, "-S", folder / "measure.py", *flags]  # -S hides every package.
    return subprocess.run(command, env=machine.environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A bundle whose second candidate has been made wrong, after its measure.py has run."""
    root = tmp_path_factory.mktemp("bundle")
    folder, arguments = root / "bundle", [MATMUL, "--target=cuda:sm_90", "-n2", "--const=b"]
    CliRunner().invoke(bundle, [*arguments, f"-o{folder}"], catch_exceptions=False)
    victim = folder / "candidate_001.cu"
    victim.write_text(victim.read_text().replace("0x0p+0f", "0x1p+0f"))
    measure(folder, Machine(root / "machine")).check_returncode()
    return folder


def edited(measured, tmp_path, **changes):
    folder = shutil.copytree(measured, tmp_path / "bundle")
    results = json.loads((folder / "results.json").read_text())
    (folder / "results.json").write_text(json.dumps(results | changes))
    return folder


@pytest.mark.slow
def test_the_bundle_checks_before_it_times(measured):
    outcomes = json.loads((measured / "results.json").read_text())["outcomes"]
    assert outcomes["candidate_000"] == {"latency_s": 0.001}
    assert outcomes["candidate_001"]["cause"] == "wrong"
    assert outcomes["cublas"] == {"latency_s": 0.001}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "hazard", "report"),
    [
        ("", "candidate_000", '"crash", "detail": "========= a mock hazard'),
        ("", "--child", "fails on the reference program too"),
        ("return 46;", "", "no program is to blame"),
        ("cudaMemcpy((void*)parameters[1], function->name, 1, {});", "", "wrote to its input 'a'"),
    ],
    ids=["a hazard", "a broken sanitizer", "a busy device", "a write to an input"],
)
def test_what_else_the_bundle_finds(call, hazard, report, measured, tmp_path, monkeypatch):
    folder = shutil.copytree(measured, tmp_path / "bundle")
    (folder / "results.json").write_text("{}")
    manifest = json.loads((folder / "bundle.json").read_text())
    del manifest["programs"]["candidate_001"], manifest["programs"]["cublas"]
    (folder / "bundle.json").write_text(json.dumps(manifest))
    victim, last = folder / "candidate_000.cu", "TRY(started ? started"
    victim.write_text(victim.read_text().replace(last, call + last))
    monkeypatch.setenv("MOCK_HAZARD", hazard)
    done = measure(folder, Machine(tmp_path / "machine"), "--sanitize")
    results = json.loads((folder / "results.json").read_text())
    assert report in (done.stderr if done.returncode else json.dumps(results))
    assert not done.returncode or "cause" not in json.dumps(results)


def test_an_emulators_results_are_refused(measured, tmp_path):
    with pytest.raises(UsageError, match="emulator"):
        import_results(edited(measured, tmp_path, device="metasched emulator"), tmp_path / "db")
    assert not (tmp_path / "db").exists()


def test_results_become_records_of_the_named_gpu(measured, tmp_path):
    arguments = [f"--import={edited(measured, tmp_path)}", f"--db={tmp_path / 'db'}", "--json"]
    summary = json.loads(CliRunner().invoke(bundle, arguments, catch_exceptions=False).stdout)
    assert (summary["trials"], summary["failures"], summary["cublas_s"]) == (2, 1, 0.001)
    target = CudaBackend().target(summary["target"].removeprefix("cuda:"), None)
    with contextlib.closing(Store(tmp_path / "db")) as store:
        (best,) = store.best(workload(MATMUL, ["b"]), target, limit=5)
        assert not store.best(workload(MATMUL, ["b"]), describe("sm_90", "another"))
    assert best.latency == 0.001
    assert best.candidate.trace.steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bundle": "0"}, "another bundle"),
        ({"outcomes": {"candidate_000": {"latency_s": -1.0}}}, "damaged"),
        ({"outcomes": {"candidate_999": {"latency_s": 1.0}}}, "does not fit"),
    ],
)
def test_bad_results_are_refused(measured, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        import_results(edited(measured, tmp_path, **changes), tmp_path / "db")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32"])
def test_one_wrong_element_is_counted(dtype):
    expected = np.arange(20).astype(dtype)
    actual = expected.copy()
    actual[19] = 20
    assert count_wrong(actual, Expectation("y", expected, Tolerance(0.05, 64))) == 1


def count_wrong(actual, expectation):
    limits = np.stack(expectation.limits())
    pair = (numbers(x.tobytes(), x.dtype.name) for x in (actual, limits))
    return count_outside(*pair)


@pytest.mark.parametrize(
    ("actual", "wrong"),
    [([0.6, np.nan, np.inf], 0), ([0.8, np.nan, np.inf], 1), ([np.nan, 0, 3e38], 3)],
)
def test_the_bundle_allows_amplified_rounding_as_the_tuner_does(actual, wrong):
    expected, slack = np.array([0.5, np.nan, np.inf], "f"), np.array([0.2, 0, 0])
    expectation = Expectation("y", expected, Tolerance(1e-6, 1 << 22), slack)
    assert count_wrong(np.array(actual, "f"), expectation) == wrong


def test_cublas_gets_plain_products_only():
    call = cublas.source(workload("einsum:bik,bjk->bij:b=2,i=3,j=5,k=7"), "sm_90")
    assert "CUBLAS_OP_T, CUBLAS_OP_N, 5, 3, 7" in call
    assert cublas.source(workload("conv1d:l=8,ci=4,co=4,k=3"), "sm_90") is None
