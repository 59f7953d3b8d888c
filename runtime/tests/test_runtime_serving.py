"""What a server relies on: threads, forks, the environment and memory."""

import json
import os

import numpy as np
import pytest

import metasched_runtime
from metasched_runtime import host
from metasched_runtime.weights import open_weights


def test_many_callers_and_artifacts_share_one_pool(in_fresh_process):
    script = """
kernel, model, example = load("matmul", threads=3), load("model", threads=2), np.load("model.npz")
x, y, answers = example["x"], example["y"], []
called, counted = threading.Barrier(9), threading.Barrier(9)

def call(scale):
    for _ in range(30):
        answers.append(is_right(kernel) and np.array_equal(model(scale * x), scale * y))
    called.wait()
    counted.wait()

for scale in range(1, 9):
    threading.Thread(target=call, args=[scale]).start()
called.wait()
result = len(os.listdir("/proc/self/task")) - threading.active_count(), answers
counted.wait()
"""
    assert in_fresh_process(script) == [2, [True] * 240]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_are_chosen_at_load(in_fresh_process, threads):
    script = f"result = is_right(load('matmul', threads={threads})), len(workers())"
    assert in_fresh_process(script, TVM_NUM_THREADS="3") == [True, threads - 1]


@pytest.mark.skipif(host.cores() < 2, reason="needs two cores")
def test_an_artifact_from_one_core_uses_all_of_another_machines(in_fresh_process, tmp_path):
    building = f"""
import metasched
os.sched_setaffinity(0, [{host.processors()[0]}])
result = metasched.build("matmul:m=128,n=128,k=128", output={str(tmp_path)!r}).warnings
"""
    assert in_fresh_process(building) == []
    script = f"result = is_right(load({str(tmp_path)!r})), len(workers()) > 0"
    assert in_fresh_process(script) == [True, True]


def test_by_default_it_uses_the_tuned_threads_that_the_process_may_use(in_fresh_process):
    script = "result = is_right(load('matmul')), 1 + len(workers())"
    pinned = f"os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n{script}"
    assert in_fresh_process(script) == [True, min(2, host.parallelism())]
    assert in_fresh_process(pinned) == [True, 1]
    assert in_fresh_process(script, TVM_NUM_THREADS="3") == [True, 3]


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_number_of_threads_is_refused(artifacts, threads):
    with pytest.raises(metasched_runtime.UsageError, match="threads must be a whole number"):
        metasched_runtime.load(artifacts / "matmul", threads=threads)


def test_a_child_forked_amid_calls_gets_a_pool_of_its_own(in_fresh_process):
    script = """
kernel, ones, result = load("matmul", threads=3), np.ones((128, 128), "f"), []

def call():
    while len(result) < 10:
        kernel(ones, ones)

threading.Thread(target=call).start()
for _ in range(10):
    if os.fork() == 0:
        are_right = is_right(kernel) and is_right(load("matmul"))
        os._exit(len(os.listdir("/proc/self/task")) if are_right else 0)
    result.append(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert in_fresh_process(script) == [3] * 10


def test_the_environment_is_left_alone(in_fresh_process):
    script = """
import subprocess
before = subprocess.check_output("env")
assert is_right(load("matmul", threads=2))
result = subprocess.check_output("env") == before
"""
    assert in_fresh_process(script)


def test_idle_workers_soon_sleep(in_fresh_process):
    script = """
kernel, ones = load("matmul", threads=2), np.ones((128, 128), "f")
kernel(ones, ones)
start = time.process_time()
time.sleep(0.3)
result = time.process_time() - start, is_right(kernel)
"""
    processor_seconds, is_right_after_waking = in_fresh_process(script)
    assert processor_seconds < 0.02 and is_right_after_waking


def test_weights_are_mapped_from_their_file(in_fresh_process):
    script = """
def mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split()[1] for line in lines if "/model/weights-" in line]

model = load("model")
result = [mappings()]
del model
result.append(mappings())
"""
    assert in_fresh_process(script) == [["r--p"], []]


def test_a_shared_weight_may_end_in_the_files_last_page(tmp_path):
    weights, index = tmp_path / "weights", tmp_path / "index"
    np.zeros(81_000, np.uint8).tofile(weights)
    index.write_text(json.dumps([(0, 80_000, "large"), (80_128, 320, "small")]))
    first, second = (open_weights(weights, index) for _ in range(2))
    assert (first == second).tolist() == [True, False]
