"""Whole models, from ONNX and from torch.export.

A model takes this path, which `pipeline` leads:

    onnx/, torch/   a `source`: the inputs, the weights, and a way to have the framework run it
    parts/          where some nodes cannot be compiled, each part between them becomes a source
    shapes          which shapes to build it for
    graph/          the reader's nodes become a few operations. Constants and sizes fold
    importing       that is repeated, with what the operators have demanded of the open sizes
    passes/         transposes cancel, scales fold, and products take bytes or narrow floats
    ranges          the sizes to be fast on, where the user gives none
    sizing          the sub-ranges of the open sizes, and awkward sizes to check
    kernels/        the graph is cut into kernels, and equal ones become one task
    check/          examples to check it on, and who is wrong if the results differ
    model           the `variants` and the weights, which the core gets with the tasks
    assembly/       once each task has a kernel: the weights, the memory and the call table
"""

from metasched import hookimpl
from metasched.backends import Reader

from .readers import OnnxReader, TorchReader

METASCHED_API = 1


@hookimpl
def metasched_readers() -> list[Reader]:
    return [OnnxReader(), TorchReader()]
