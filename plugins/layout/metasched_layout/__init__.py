"""Padding to the tile, and packing of operands."""

from metasched import hookimpl
from metasched.backends import Lowering
from metasched.rules import Rule

from .next_panel import fetch_next_panels
from .pack import PackOperands
from .pad import PadToTile
from .prefetch import PrefetchWeights
from .prefetch_lowering import insert_prefetches
from .transpose import TransposeResult
from .widen import WidenOperands

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [WidenOperands, PadToTile, TransposeResult, PackOperands, PrefetchWeights]


@hookimpl
def metasched_lowerings() -> dict[str, Lowering]:
    return {"prefetch": insert_prefetches, "next-panel": fetch_next_panels}
