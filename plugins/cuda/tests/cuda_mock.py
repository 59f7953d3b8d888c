"""A MOCK of a GPU, for the path that only a GPU takes: the emulator, with a made-up clock."""

import dataclasses
import os

from metasched_cuda import emulator
from metasched_cuda.backend import LIBRARY, SOURCE, CudaBackend
from metasched_cuda.executable import CudaExecutable
from metasched_cuda.runs import OwnedLibrary

MADE_UP_SECONDS = 0.005


class MockGpu(CudaBackend):
    """It logs who opens what. Until the log exists, what it builds lacks its barriers."""

    def __init__(self, log):
        self._log = log

    def why_cannot_run(self, target):
        return None

    def require_toolchain(self, target):
        emulator.require_compiler()

    def build(self, staged, target, folder):
        super().build(staged, dataclasses.replace(target, is_emulated=True), folder)
        if not self._log.exists():
            self._log.touch()
            source = (folder / SOURCE).read_text().replace("__syncthreads();", "")
            emulator.compile_library(source, target.arch, folder / LIBRARY)

    def link(self, kernels, entries, target, folder):
        super().link(kernels, entries, dataclasses.replace(target, is_emulated=True), folder)

    def open_linked(self, files, signatures, target):
        entries = super().open_linked(files, signatures, {**target, "is_emulated": True})
        _with_a_made_up_clock(entries[0].library)
        return entries

    def open(self, files, signature, target):
        with self._log.open("a") as log:
            print(os.getpid(), file=log)
        executable = CudaExecutable(OwnedLibrary(files[LIBRARY]), signature)
        _with_a_made_up_clock(executable.library)
        return executable


def _with_a_made_up_clock(library):
    library.time = lambda name, arguments, *_: library.call(name, arguments) or MADE_UP_SECONDS
