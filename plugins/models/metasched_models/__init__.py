"""Whole models, from ONNX and from torch.export.

A model is read in these steps, each a file:

    onnx_file, torch_file   the source: its inputs, its weights, and how its framework runs it
    shapes                  which shapes to build it for
    importer, onnx_ops      ONNX nodes become the few operations of `graph`; constants fold
    sinking, folding        transposes and reshapes cancel; scales go into weights
    fusion                  the graph is cut into kernels
    loops                   a kernel becomes a loop program
    extraction              equal programs become one task
    examples                inputs to check it on
"""

from metasched import Reader, hookimpl

from .readers import OnnxReader, TorchReader

METASCHED_API = 1


@hookimpl
def metasched_readers() -> list[Reader]:
    return [OnnxReader(), TorchReader()]
