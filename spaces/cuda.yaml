version: 1
name: cuda
description: Tiles in shared memory and registers, and reductions across threads, for NVIDIA GPUs.
target: cuda
requires: [inline, reduce, tile, cuda]
rules:
  - use: auto-inline
  - use: cross-thread-reduction
  - use: gpu-tiling
  - use: fuse-epilogue
  - use: cache-write
  - use: stage-shared
  - use: bind-threads
  - use: gpu-unroll
  - use: gpu-limits
