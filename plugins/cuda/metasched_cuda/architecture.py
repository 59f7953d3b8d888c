"""What differs between GPU architectures."""

import re

_MAX_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
_SHARED_KIB_EVERYWHERE = 48


def compute_capability(arch: str) -> tuple[int, int]:
    """Return (9, 0) for "sm_90" or "sm_90a"."""
    match = re.fullmatch(r"sm_(\d+)(\d)[af]?", arch)
    if match is None:
        raise ValueError(f"expected a CUDA architecture such as 'sm_90', got {arch!r}")
    return int(match[1]), int(match[2])


def max_shared_bytes(arch: str) -> int:
    """Return the static plus dynamic shared memory that a block may use once it has opted in."""
    major, minor = compute_capability(arch)
    return 1024 * _MAX_SHARED_KIB.get(10 * major + minor, _SHARED_KIB_EVERYWHERE)
