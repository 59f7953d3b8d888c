"""A group as one kernel of a GPU. Read `planning.py` first, and then in this order:

teams      the threads that share a tile, and how an axis is dealt to them
layout     which thread computes each element, and which tiles are in shared memory
choices    how large a tile and a team may be; resources and costs judge them
kernel     the grid, and the loop over chunks
memory     a block's buffers, and the barriers between their uses
threads    the code of each stage, from the pieces in loops
products   those that a matrix unit computes
parts      sharing a long reduction among several blocks
"""
