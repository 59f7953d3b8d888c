"""Programmatic dependent launch: a kernel starts while the one before it ends, and then waits."""

import re

from .architecture import compute_capability

_SINCE = (9, 0)
_KERNEL = re.compile(r'^(extern "C" __global__ [^\n]*\{)(\n.*?^\})', re.MULTILINE | re.DOTALL)
_WAIT = """
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  asm volatile("griddepcontrol.wait;" ::: "memory");"""


def is_offered(arch: str) -> bool:
    return compute_capability(arch) >= _SINCE


def with_waits(source: str) -> str:
    """Each kernel first lets the next one start, and waits for the results of the last."""
    return _KERNEL.sub(lambda kernel: _coherent(*kernel.groups()) + _WAIT + kernel[2], source)


def _coherent(head: str, body: str) -> str:
    """nvcc takes an input with `__restrict__` for a constant, which it may load before the wait."""
    written = set(re.findall(r"^ *(?:\*\(\w+\*\)\()?(\w+)(?:\[| \+ ).* = ", body, re.MULTILINE))
    return re.sub(r"__restrict__ (\w+)", lambda x: x[0] if x[1] in written else x[1], head)
