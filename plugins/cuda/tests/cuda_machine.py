"""A MOCK of a machine with a GPU: a folder with its driver, nvcc, cuBLAS and compute-sanitizer.

Unlike cuda_mock.py, it replaces nothing of the back end.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import metasched_cuda
from metasched_cuda import driver
from metasched_cuda.backend import CudaBackend

MOCKS = Path(__file__).with_name("mocks")


class Machine:
    def __init__(self, folder, capability=90, serial=1, init_status=0, is_exclusive=True):
        self.folder, self.lock, self.nvcc = folder, folder / "lock", folder / "nvcc"
        folder.mkdir()
        macros = {"CAPABILITY": capability, "SERIAL": serial, "INIT_STATUS": init_status}
        macros["MODE"] = "LOCK_EX" if is_exclusive else "LOCK_SH"
        flags = [f"-D{k}={v}" for k, v in (macros | {"LOCK": f'"{self.lock}"'}).items()]
        command = ["g++", "-xc", "-shared", "-fPIC", *flags, MOCKS / "driver.c"]
        subprocess.run([*command, "-o", folder / "libcuda.so.1"], check=True)
        self.nvcc.write_text(f"#!{sys.executable}\n{(MOCKS / 'nvcc.py').read_text()}")
        self.nvcc.chmod(0o755)
        for name in ("compute-sanitizer", "cublas_v2.h"):
            shutil.copy(MOCKS / name, folder)
        self.edit_sources()

    def edit_sources(self, *replacements):
        """From now on nvcc first makes these, which are the arguments of `re.sub`."""
        (self.folder / "edits.json").write_text(json.dumps(replacements))

    @property
    def environment(self):
        path = f"{self.folder}:{os.environ['PATH']}"
        return os.environ | {"PATH": path, "LD_LIBRARY_PATH": str(self.folder)}

    def enter(self, monkeypatch):
        """Put this process on it, and the workers that it starts."""
        monkeypatch.setenv("PATH", self.environment["PATH"])
        monkeypatch.setattr(driver, "DRIVER", str(self.folder / "libcuda.so.1"))
        monkeypatch.setattr(driver, "hold_context", driver.hold_context.__wrapped__)
        monkeypatch.setattr(metasched_cuda, "CudaBackend", _Travelling)
        return self


class _Travelling(CudaBackend):
    """The workers' server was started on the real machine."""

    def __getstate__(self):
        return os.environ["PATH"], driver.DRIVER

    def __setstate__(self, state):
        os.environ["PATH"], driver.DRIVER = state
