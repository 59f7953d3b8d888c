"""The pool, driven by the functions in loops.c."""

import subprocess
from pathlib import Path

import pytest

import metasched
from metasched_runtime import host


@pytest.fixture(scope="module")
def opening(tmp_path_factory):
    """The start of a script, which opens loops.c as `library`."""
    path, source = tmp_path_factory.mktemp("pool") / "loops.so", Path(__file__).with_name("loops.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return f"""
from metasched_runtime.native.functions import Library
library = Library(Path({str(path)!r}), tuned_threads=2, threads=2)
"""


def test_a_call_releases_the_gil(in_fresh_process, opening):
    script = """
meet = library.function("meet")
threading.Thread(target=meet).start()
meet()
result = "met"
"""
    assert in_fresh_process(opening + script, TVM_FFI_RELEASE_GIL_BY_DEFAULT="0") == "met"


def test_a_slow_threads_chunks_are_stolen(in_fresh_process, opening):
    script = """
library.function("lag")()
time.sleep(0.05)
library.function("lag")()  # It has to wake the worker.
result = len(workers())
"""
    assert in_fresh_process(opening + script) == 1


def test_a_workers_error_reaches_the_caller(in_fresh_process, opening):
    script = """
try:
    library.function("fail")()
except IndexError as error:
    result = str(error)
library.function("lag")()
"""
    assert in_fresh_process(opening + script) == "the last chunk"


def test_a_build_for_few_threads_has_work_for_many(in_fresh_process, tmp_path):
    metasched.build("matmul:m=512,n=512,k=512", output=tmp_path, threads=1)
    script = f"""
a, b = rng.integers(-4, 5, (2, 512, 512)).astype("f")
results = [load({str(tmp_path)!r}, threads=n)(a, b) for n in (1, 3, 7, 64)]
result = all(np.array_equal(each, a @ b) for each in results), len(workers())
"""
    assert in_fresh_process(script) == [True, 63]


@pytest.mark.skipif(host.cores() < 2, reason="needs two cores")
def test_openmps_binding_does_not_pin_the_pool(in_fresh_process):
    script = """
import ctypes
from metasched_runtime import host
ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
assert len(os.sched_getaffinity(0)) == 1 and is_right(load("matmul"))
result = host.cores(), [len(os.sched_getaffinity(int(task.name))) for task in workers()]
"""
    found = in_fresh_process(script, OMP_PROC_BIND="close")
    assert found == [host.cores(), [len(host.processors())]]
