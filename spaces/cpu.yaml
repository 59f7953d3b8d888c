version: 1
name: cpu
description: Register tiles, packing, fusion and vector code for processors.
target: cpu
requires: [inline, tile, layout, vectorize]
rules:
  - use: auto-inline
  - use: multi-level-tiling
    with: {structure: SSRSRS, ragged: true}
  - use: pad-to-tile
  - use: pack-operands
  - use: fuse-epilogue
  - use: cache-write
  - use: compute-location
  - use: parallelize
  - use: vectorize
  - use: unroll
  - use: hoist-init
