"""The reader of PyTorch's programs. It reads ATen's operators directly, and needs no ONNX.

reading    from a .pt2 file, a module or a traced graph to a program of tasks
exports    torch.export's programs, as pure graphs; `aliases` follows buffers that share memory
program    such a graph, with its weights and its state
strides    what depends on a tensor's layout is made to depend on its values alone
source     the graph, or some of its nodes, as the model to compile and as its judge
importer   ATen's nodes become those of `graph`, by the converters in `ops`
tracing    an operator that has no converter is decomposed, by PyTorch, into those that do
numbers    arithmetic on sizes, and what PyTorch assumes of them
parts      the nodes that PyTorch has to run
"""
