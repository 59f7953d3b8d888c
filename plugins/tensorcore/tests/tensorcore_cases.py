"""Small products, and running them in the emulator."""

import re

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import tvm
from numpy.testing import assert_array_equal
from tvm import te

from metasched.testing import draw
from metasched_cuda import emulator
from metasched_cuda.architecture import describe
from metasched_cuda.host import render
from metasched_cuda.lowering import lower

SPACE = "cuda-tensorcore"
STEPS = "use-tensor-core/steps"
HALVES, BYTES = ("float16",) * 2, ("int8",) * 2


def lowered(definition, pinned=None, arch="sm_80"):
    return lower(tvm.IRModule({"run": draw(definition, SPACE, describe(arch), pinned).func}), arch)


def product(left, right, dtypes, *, m=40, n=48, k=160):
    """`left` and `right` name each operand's axes, such as "ik"."""
    sizes, total = {"i": m, "j": n, "k": k}, "int32" if "int" in dtypes[0] else "float32"
    a, b = (
        te.placeholder([sizes[axis] for axis in axes], dtype, name)
        for axes, dtype, name in zip((left, right), dtypes, "ab", strict=True)
    )

    def element(i, j):
        at = {"i": i, "j": j, "k": te.reduce_axis((0, k), "k")}
        x, y = (t[tuple(map(at.get, axes))].astype(total) for t, axes in ((a, left), (b, right)))
        return te.sum(x * y, at["k"])

    return [a, b, te.compute((m, n), element, "c")]


def assert_multiplies(program, left="ik", right="kj"):
    """On integers, whose sums are exact. 8-bit types get their whole range."""
    *inputs, result = program.functions[-1].parameters
    rng, output = np.random.default_rng(0), np.empty(result.shape, result.dtype)
    bounds = {"int8": (-128, 128), "uint8": (0, 256)}
    a, b = (rng.integers(*bounds.get(p.dtype, (-8, 9)), p.shape) for p in inputs)
    with emulator.load(render(program), program.arch) as library:
        arrays = (x.astype(p.dtype).view("uint8") for x, p in zip((a, b), inputs, strict=True))
        arguments = [*map(library.upload, arrays), library.allocate(result.nbytes)]
        library.call("run", arguments)
        library.download(arguments[-1], output.view("uint8"))
    assert_array_equal(output, np.einsum(f"{left},{right}->ij", a, b))


def calls(program, name):
    return len(re.findall(rf"^ +{name}", program.kernel_source, re.MULTILINE))
