version: 1
name: cuda
description: Tiles in shared memory and registers, and reductions across threads, for NVIDIA GPUs.
target: cuda
requires: [conv, fastmath, fuse, inline, reduce, tile, cuda]
rules:
  - use: fuse-stages
  - use: tile-recurrence
  - use: skip-zeros
  - use: split-reduction
  - use: fuse-rows
  - use: auto-inline
  - use: fast-math
  - use: cross-thread-reduction
  - use: gpu-tiling
  - use: fuse-epilogue
  - use: cache-write
  - use: stage-shared
  - use: fetch-ahead
  - use: bind-threads
  - use: gpu-unroll
  - use: gpu-limits
