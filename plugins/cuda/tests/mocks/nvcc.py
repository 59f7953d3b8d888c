"""A MOCK of nvcc. It builds for the emulator, with a clock that makes every call take 1 ms.

cuda_machine.py installs it. The file edits.json beside it lists replacements to make in the source.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

if sys.argv[1].startswith("--"):
    print("sm_80\nsm_86\nsm_90\nsm_130" if sys.argv[1] == "--list-gpu-code" else "a mock of nvcc")
    sys.exit()

# The package itself would take seconds to import TVM.
spec = importlib.util.find_spec("metasched_cuda")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
emulator = importlib.import_module("metasched_cuda.emulator")

source = Path(sys.argv[-1]).read_text()
untimed = r"return check\(name, cudaErrorNotSupported\);"
for old, new in [
    (untimed, "*milliseconds = runs; return metasched_call(name, lists[0]);"),
    ("<cublas_v2.h>", f'"{Path(__file__).with_name("cublas_v2.h")}"'),
    ("properties.name", '"Mock GPU"'),
    *json.loads(Path(__file__).with_name("edits.json").read_text()),
]:
    source = re.sub(old, new, source)
emulator.compile_library(source, sys.argv[1].rpartition("=")[2], Path(sys.argv[-2]))
for kernel in set(re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source)):
    print(f"Compiling entry function '{kernel}'\nFunction properties for {kernel}")
    print("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nUsed 16 registers")
