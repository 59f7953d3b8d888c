"""What the runtime finds out about its host."""

from pathlib import Path

import psutil
import pytest

from metasched_runtime import host, native

NO_QUOTA = 2**31 - 1
PERIOD = {"cpu/cpu.cfs_period_us": "100000", "cpu/a/cpu.cfs_period_us": "50000"}
VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/a\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, NO_QUOTA),
        ("0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0::/\n", {"cpu.max": "1000 100000"}, 1),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b\n", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "400000 100000"}, 4),
        (VERSION_1, PERIOD | {"cpu/a/cpu.cfs_quota_us": "-1"}, NO_QUOTA),
        (VERSION_1, PERIOD | {"cpu/a/cpu.cfs_quota_us": "250000"}, 5),
        ("4:cpu:/docker/unseen\n", PERIOD | {"cpu/cpu.cfs_quota_us": "200000"}, 2),
        ("nonsense\n", {"cpu.max": "nonsense"}, NO_QUOTA),
    ],
)
def test_the_containers_quota(tmp_path, membership, files, cores):
    placed = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    root = tree(tmp_path, placed | {"proc/self/cgroup": membership})
    assert native.own_copy().metasched_native_quota(root) == cores


@pytest.mark.parametrize(
    ("membership", "name"),
    [("0::/a/b\n", "a/memory.max"), ("3:memory:/a/b\n", "memory/a/memory.limit_in_bytes")],
)
def test_the_containers_memory(tmp_path, membership, name):
    files = {"proc/self/cgroup": membership, "sys/fs/cgroup/a/b/memory.max": "max"}
    memory = native.own_copy().metasched_native_memory
    assert memory(tree(tmp_path, files)) == psutil.virtual_memory().total
    assert memory(tree(tmp_path, {f"sys/fs/cgroup/{name}": "12345678"})) == 12345678


def test_a_cores_hardware_threads_count_as_one(tmp_path):
    cores, processors = native.own_copy().metasched_native_cores, host.processors()
    assert cores(bytes(tmp_path)) == len(processors)
    names = (f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list" for n in processors)
    assert cores(tree(tmp_path, dict.fromkeys(names, "0-255"))) == 1


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return bytes(root)


def test_the_features_are_those_that_linux_reports():
    reported = set(Path("/proc/cpuinfo").read_text().split())
    assert host.features() == {n for n, flag in host.FEATURE_FLAGS.items() if flag in reported}


def test_missing_instructions_are_named():
    wanted = [*host.features(), "avx4096"]
    reason = "cpu:future uses avx4096, which this processor lacks"
    assert host.obstacle(host.machine(), "future", wanted) == reason
    assert "is an riscv64 processor" in host.obstacle("riscv64", "future", [])
