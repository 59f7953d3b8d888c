"""Computing several stages together, a tile at a time.

Read `rule.py` and `recurrences.py` first. They call on the others in this order:

    stages     blocks as formulas
    groups     which stages belong together, and which are inlined
    streaming  taking a long reduction in chunks, with the online softmax
    steps      a recurrence whose steps the threads share
    layouts    turning a recurrence's state, so that its vectors are full
    masks      which chunks a mask hides
    cuts       the axes of a tile
    tiling     the rest, which is the same for both rules:
    spans      what part of each stage a tile needs
    frames     a tile's view of the tensors
    sizes      how large a tile is
    gpu/       the rest, for a GPU. For a processor:
    cycles     the time that each size of tile would take
    programs   one tile's work, as small programs for the other rules to schedule
    splicing   putting those under the loops over tiles
    windows    how a tile's loads and stores reach the tensors outside
"""

from metasched import hookimpl
from metasched.rules import Rule

from .recurrences import TileRecurrence
from .rule import FuseRows, FuseStages

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [FuseStages, FuseRows, TileRecurrence]
