"""What this process may use: which instructions, how many cores, and how much memory."""

import ctypes
import functools
import platform
from collections.abc import Iterable

from metasched_runtime import native

# The extensions that generated code can use: LLVM's name, then Linux's, as in native/features.c.
_SAME_NAME = (
    "sse2 ssse3 sse4a popcnt movbe bmi2 adx f16c fma fma4 xop tbm gfni avx avx2 avx512f avx512cd "
    "avx512bw avx512dq avx512vl avx512ifma avx512vbmi sve sve2 i8mm bf16"
)
FEATURE_FLAGS = {name: name for name in _SAME_NAME.split()} | {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "bmi": "bmi1",
    "lzcnt": "abm",
    "avxvnni": "avx_vnni",
    "avx512vnni": "avx512_vnni",
    "avx512vbmi2": "avx512_vbmi2",
    "avx512bitalg": "avx512_bitalg",
    "avx512vpopcntdq": "avx512_vpopcntdq",
    "avx512bf16": "avx512_bf16",
    "avx512fp16": "avx512_fp16",
    "neon": "asimd",
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "fp16fml": "asimdfhm",
}
_MAX_PROCESSORS = 8192


def machine() -> str:
    return {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())


@functools.cache
def features() -> frozenset[str]:
    """This processor's, by LLVM's names."""
    has = native.own_copy().metasched_native_has_feature
    return frozenset(name for name, flag in FEATURE_FLAGS.items() if has(flag.encode()))


def obstacle(target_machine: str, arch: str, wanted: Iterable[str]) -> str | None:
    """Why code for this target cannot run here; None if it can."""
    if target_machine != machine():
        return f"cpu:{arch} is an {target_machine} processor, and this machine is {machine()}"
    if missing := [name for name in wanted if name not in features()]:
        return f"cpu:{arch} uses {', '.join(missing)}, which this processor lacks"
    return None


def processors() -> list[int]:
    """The logical processors that it may run on, though OpenMP may have pinned this thread."""
    numbers = (ctypes.c_int * _MAX_PROCESSORS)()
    return numbers[: native.own_copy().metasched_native_processors(numbers)]


def parallelism() -> int:
    """How many of those its container's quota lets it keep busy."""
    return min(len(processors()), native.own_copy().metasched_native_quota(b""))


def cores() -> int:
    """The same, with a core's hardware threads counted as one."""
    return int(native.own_copy().metasched_native_cores(b""))


def threads(most: int = 0) -> int:
    """How many a kernel gets if its loader asks for no number. Its builder may have set `most`."""
    return int(native.own_copy().metasched_native_threads(most, 0))


def memory() -> int:
    """The bytes that the machine has, or that the container may use."""
    return int(native.own_copy().metasched_native_memory(b""))
