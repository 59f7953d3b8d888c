"""Multi-level tiling, and the caches that go with it."""

from metasched import hookimpl
from metasched.rules import Rule

from .cache_write import CacheWrite
from .gpu_tiling import GpuTiling
from .jam import UnrollAndJam
from .multi_level import MultiLevelTiling
from .shared_staging import StageShared
from .split_reduction import SplitReduction
from .transposition import TileTransposition

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [
        UnrollAndJam,
        MultiLevelTiling,
        TileTransposition,
        CacheWrite,
        GpuTiling,
        StageShared,
        SplitReduction,
    ]
