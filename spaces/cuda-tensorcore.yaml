version: 1
name: cuda-tensorcore
description: The cuda space, with 16-bit and 8-bit matmuls and convolutions on tensor cores.
extends: cuda
requires: [tensorcore]
rules:
  - use: use-tensor-core
    after: fast-math
