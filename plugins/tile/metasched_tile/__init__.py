"""Multi-level tiling, and the caches that go with it."""

from metasched import Rule, hookimpl

from .multi_level import MultiLevelTiling
from .cache_write import CacheWrite

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [MultiLevelTiling, CacheWrite]
