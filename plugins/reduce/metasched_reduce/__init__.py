"""Reductions that have no spatial axis to tile: over lanes or threads, and by indices."""

from metasched import hookimpl
from metasched.rules import Rule

from .cross_thread import CrossThreadReduction
from .scatters import PartitionScatter
from .segments import ReduceSegments
from .vector import VectorReduction

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [PartitionScatter, ReduceSegments, VectorReduction, CrossThreadReduction]
