"""Whole models, from ONNX and from torch.export.

A model is read in these steps, each a file:

    onnx_file, torch/       the source: its inputs, its weights, and how its framework runs it
    external                weights in a file beside the model
    partition               if some nodes cannot be compiled, each of the parts between them is
                            read as a model. onnx_parts and torch/parts find those nodes
    onnx_branches           so is each branch of an `If` that the inputs decide
    shapes                  which shapes to build it for
    importer, onnx_ops      ONNX nodes become the few operations of `graph`; constants fold
    torch/, builders        so do ATen's nodes, and the operators that plugins add
    symbolic, constraints   so does arithmetic on open sizes, and operators make demands of them
    opening                 the import is repeated with what those demands have taught
    quantised               products of dequantised values become products of bytes
    blockwise               weights that are quantised in blocks stay packed
    caches                  a decoder's caches get a layout in which they can grow in place
    sinking, folding        transposes and reshapes cancel; scales go into weights
    halves                  float16 intermediates become float32
    narrowing               if asked for or allowed, products take narrower operands
    sizing                  the sub-ranges of the open sizes, and awkward sizes to check
    fusion                  the graph is cut into kernels
    loops                   a kernel becomes a loop program
    extraction, ties        equal programs become one task, and a tied embedding one weight
    checks, specialising    the graph at one variant's sizes, which is all that the check knows
    interpreted             that graph in the framework's place, where a tensor is empty
    examples, guides        inputs to check it on, and what its roundings may give for them
    hints                   which of those inputs are lengths, and which sizes matter
    referee, onnx_audit     who is wrong if the results differ, and at which node
    state                   buffers and inputs that are updated in place, and later calls to check
"""

from metasched import hookimpl
from metasched.backends import Reader

from .readers import OnnxReader, TorchReader

METASCHED_API = 1


@hookimpl
def metasched_readers() -> list[Reader]:
    return [OnnxReader(), TorchReader()]
