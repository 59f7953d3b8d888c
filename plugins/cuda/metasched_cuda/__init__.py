"""CUDA support for metasched: code generation, an nvcc driver and a CPU emulator."""
