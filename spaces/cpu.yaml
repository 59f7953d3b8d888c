version: 1
name: cpu
description: Register tiles, packing, fusion and vector code for processors.
target: cpu
requires: [conv, fastmath, fuse, inline, layout, reduce, tile, vectorize]
rules:
  - use: fuse-stages
  - use: tile-recurrence
  - use: partition-scatter
  - use: reduce-segments
  - use: skip-zeros
  - use: winograd
  - use: auto-inline
  - use: fast-math
  - use: multi-level-tiling
    with: {structure: SSRSRS, ragged: true, transposed: true}
  - use: unroll-and-jam
  - use: widen-operands
  - use: pad-to-tile
  - use: transpose-result
  - use: vector-reduction
  - use: pack-operands
  - use: prefetch-weights
  - use: fuse-epilogue
  - use: cache-write
  - use: compute-location
  - use: tile-transposition
  - use: parallelize
  - use: vectorize
  - use: unroll
  - use: hoist-init
  - use: skip-padding
