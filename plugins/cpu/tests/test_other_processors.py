"""Artifacts for other processors, run under qemu. That shows them correct, and nothing of speed."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from tvm_ffi import libinfo

import metasched
from metasched import testing
from metasched.backends import stage
from metasched_cpu import targets
from metasched_cpu.backend import CpuBackend
from metasched_runtime import host
from metasched_runtime.artifact import Artifact

PROCESSORS = {
    "neoverse-n1": ("aarch64", ["-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"], "fmla"),
    "haswell": ("x86_64", ["-cpu", "Haswell"], "vfmadd"),  # It traps any AVX-512 instruction.
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    ["dense:m=29,n=53,k=40,act=gelu", "conv2d:h=9,w=9,ci=3,co=24,k=3,pad=1", "softmax:m=9,n=77"],
)
@pytest.mark.parametrize("arch", PROCESSORS)
def test_under_emulation_it_agrees_with_this_processor(arch, spec, cli, tmp_path):
    machine, flags, multiply_add = PROCESSORS[arch]
    compiler = "cc" if machine == host.machine() else f"{machine}-linux-gnu-gcc"
    if not (shutil.which(f"qemu-{machine}") and shutil.which(compiler)):
        pytest.skip(f"needs qemu-{machine} and {compiler}")
    includes = [f"-I{path}" for path in libinfo.include_paths()]
    driver, source = tmp_path / "driver", Path(__file__).parents[3] / "tests/driver.c"
    subprocess.run([compiler, "-rdynamic", *includes, source, "-o", driver, "-ldl"], check=True)
    for target in ("host", f"cpu:{arch}"):
        result = metasched.build(spec, output=tmp_path / target.replace(":", "-"), target=target)
        assert result.sources == ["defaults"], result.warnings

    rng, arguments = np.random.default_rng(0), testing.workload(spec).arguments
    arrays = [rng.standard_normal(argument.shape, np.float32) for argument in arguments]
    for argument, array in zip(arguments, arrays, strict=True):
        array.tofile(tmp_path / argument.name)
    library = Artifact.read(result.artifact).files["kernel.so"]
    tensors = [f"{a.name}:{'x'.join(map(str, a.shape))}" for a in arguments]
    command = [f"qemu-{machine}", *flags, driver, library, "__tvm_ffi_run", *tensors]
    subprocess.run(command, check=True, cwd=tmp_path)

    emulated = np.fromfile(tmp_path / arguments[-1].name, "f").reshape(arguments[-1].shape)
    np.testing.assert_allclose(
        emulated, metasched.load(tmp_path / "host")(*arrays[:-1]), 1e-5, 1e-5
    )
    assert multiply_add in cli("show", result.artifact, "--asm").out


@pytest.mark.skipif(host.machine() != "x86_64", reason="it stands in for an x86 processor")
def test_a_processor_that_llvm_cannot_name_gets_code_for_its_features(monkeypatch):
    features = frozenset(testing.processor("alderlake").features)
    monkeypatch.setattr(targets.codegen, "llvm_get_system_cpu", lambda: "generic")
    monkeypatch.setattr(host, "features", lambda: features)
    target = targets.describe(None, 2)
    assert (target.arch, set(target.features)) == ("x86-64-v3", features)
    sch = testing.draw("matmul:m=16,n=64,k=64", "cpu", target)
    assert "ymm" in CpuBackend().source(stage(sch.workload, sch.func), target)
    assert targets.codegen.target_has_features("avxvnni", targets.for_llvm(target))


@pytest.mark.parametrize(
    ("arch", "extension"),
    [("diamondrapids", "egpr"), ("arrowlake", "avxvnniint8"), ("neoverse-v1", "sha3")],
)
def test_code_keeps_to_the_extensions_that_an_artifact_can_name(arch, extension):
    target = testing.processor(arch)
    llvm = targets.for_llvm(target)
    assert extension in targets.codegen.llvm_get_cpu_features(
        targets._tvm_target(target.machine, arch)
    )
    assert not targets.codegen.target_has_features(extension, llvm)
    assert targets.codegen.target_has_features(list(target.features), llvm)
