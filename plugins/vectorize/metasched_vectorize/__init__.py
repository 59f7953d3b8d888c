"""The finish: parallel, vectorised and unrolled loops."""

from metasched import Rule, hookimpl

from .parallelize import Parallelize
from .vectorize import Vectorize
from .unroll import Unroll
from .hoist_init import HoistInit

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [Parallelize, Vectorize, Unroll, HoistInit]
