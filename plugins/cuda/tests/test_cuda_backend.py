"""The back end and its rules, as a user meets them on a machine with no GPU."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metasched
import metasched_cuda
from cuda_harness import kernel
from cuda_mock import MADE_UP_SECONDS, MockGpu
from metasched import ArtifactError, UsageError
from metasched.rules import Reject
from metasched.testing import draw
from metasched_cuda import driver, nvcc
from metasched_cuda.architecture import describe
from metasched_cuda.backend import CudaBackend, require_fit

MATMUL = "matmul:m=32,n=32,k=32"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "local_gpu", lambda: None)


def test_an_unknown_architecture_lists_the_known():
    with pytest.raises(UsageError, match=r"'sm_91'.*sm_90"):
        CudaBackend().target("sm_91", None)


@pytest.mark.parametrize(("arch", "kib"), [("sm_103", 227), ("sm_110", 227), ("sm_121", 99)])
def test_the_latest_architectures_are_known(arch, kib, no_gpu, without_nvcc):
    assert describe(arch).max_shared_bytes == kib << 10
    assert metasched.sample(MATMUL, 1, target=f"cuda:{arch}").valid == 1


def test_tune_says_that_there_is_no_gpu(no_gpu, tmp_path):
    with pytest.raises(UsageError, match=r"no GPU.*sample.*build"):
        metasched.tune(MATMUL, target="cuda:sm_90", db=tmp_path / "db")


def test_sample_works_without_nvcc_and_says_so(no_gpu, without_nvcc):
    result = metasched.sample(MATMUL, 2, target="cuda:sm_90")
    assert result.valid == 2
    assert "nvcc" in result.not_compiled


@pytest.mark.slow
@pytest.mark.nvcc
def test_build_checks_in_the_emulator_and_load_wants_a_gpu(no_gpu, tmp_path):
    result = metasched.build(
        MATMUL, output=tmp_path / "out", target="cuda:sm_90", db=tmp_path / "db"
    )
    assert result.checked_on == "cuda:sm_90 (emulated on the CPU)"
    assert result.latency_s is None
    with pytest.raises(ArtifactError, match="no GPU"):
        metasched.load(tmp_path / "out")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max_block_threads": 64}, "threads in a block"),
        ({"max_shared_bytes": 1024}, "bytes of shared memory"),
        ({"max_thread_registers": 32}, "registers"),
    ],
)
def test_the_validator_holds_each_limit(limit, message):
    sch = draw("matmul:m=1024,n=4096,k=1024", "cuda", describe("sm_80"))
    sch.target = dataclasses.replace(sch.target, **limit)
    with pytest.raises(Reject, match=message):
        sch.rule("gpu-limits").validate(sch)


@pytest.mark.parametrize(
    ("used", "message"), [((40, 8, 8, 8, 0), "spills"), ((72, 0, 0, 0, 0), "registers than")]
)
def test_what_ptxas_reports_is_refused(used, message):
    kernels = {"handwritten": nvcc.KernelResources(*used)}
    with pytest.raises(Reject, match=message):
        require_fit(kernel("", block=(1024, 1, 1)), kernels, describe("sm_90"))


def test_a_mock_gpu_tunes_past_a_fault_exports_and_loads(monkeypatch, tmp_path):
    monkeypatch.setattr(metasched_cuda, "CudaBackend", lambda: MockGpu(tmp_path / "log"))
    result = metasched.tune(
        MATMUL, trials=3, target="cuda:sm_90", constants=["b"],
        db=tmp_path / "db", output=tmp_path / "out",
    )  # fmt: skip
    assert result.failures == {"crash": 1}
    assert result.latency_s == pytest.approx(MADE_UP_SECONDS)
    faulted, *later = (tmp_path / "log").read_text().split()
    assert later and faulted not in later

    a, b = np.random.default_rng(0).integers(-4, 5, (2, 32, 32)).astype("float32")
    loaded = metasched.load(tmp_path / "out", constants={"b": b})
    np.testing.assert_array_equal(loaded(a.T), a.T @ b)
    with ThreadPoolExecutor(4) as threads:
        for n, product in enumerate(threads.map(loaded, [a + n for n in range(16)])):
            np.testing.assert_array_equal(product, (a + n) @ b)
    with pytest.raises(UsageError, match="dtype"):
        loaded(a.astype("int32"))
