"""A program: weighted workloads to tune, and for a model the calls that join their winners."""

import math
from dataclasses import dataclass, field, replace

from metasched.errors import UsageError, unknown
from metasched.ir.limits import require_indexable
from metasched.ir.model import FallbackNode, Whole
from metasched.ir.open_sizes import Sizes
from metasched.ir.ranges import DEFAULT_RANGE, Ranges, sub_ranges
from metasched.ir.workload import Workload
from metasched_runtime.signature import Signature
from metasched_runtime.sizes import Size, value_of

_TIMED_AT = (0.5, 0.15, 0.85)
_AWKWARD = (0, 1, 2, 7, 17, 63, 131)
"""Nothing, one, and sizes on both sides of the usual tiles."""
_MOST_CHECKED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Task:
    """A workload that is tuned on its own, as a part of a program."""

    workload: Workload
    weight: int = 1
    """How many times one run of the program calls it. A model runs once for each of its shapes."""
    serves: Size | None = None
    """For an operator with open sizes, as `SubRange.serves`."""
    priority: float = 1.0
    """How much more the search values its time, as for a decoder's step, which runs many times."""


@dataclass(frozen=True)
class Program:
    """What a workload reader gives."""

    name: str
    tasks: tuple[Task, ...]
    model: Whole | None = None
    """A `Model`. An operator has none, and one task, or with open sizes one for each sub-range."""
    ranges: Ranges = field(default_factory=dict, hash=False)
    """Those that an operator was given for its open sizes."""

    def __post_init__(self) -> None:
        for task in self.tasks:
            require_indexable(task.workload.tensors, task.workload.name)

    @property
    def has_one_call(self) -> bool:
        """If so, a call has the latency and the faults of one kernel, as an operator's has."""
        return self.model is None

    @property
    def weight_bytes(self) -> int:
        return self.model.weight_bytes if self.model else 0

    @property
    def fallbacks(self) -> list[FallbackNode]:
        return list(self.model.fallbacks) if self.model else []

    @classmethod
    def of(cls, workload: Workload, ranges: Ranges | None = None) -> "Program":
        """An operator. An open size that `ranges` leaves out is tuned for `DEFAULT_RANGE`."""
        names, given = workload.size_names, ranges or {}
        for name in sorted(given.keys() - names):
            if not names:
                raise UsageError(f"--dim {name}: {workload.name} has no open dimension.")
            raise UsageError(f"--dim: {unknown('dimension', name, names)}")
        if not names:
            return cls(workload.name, (Task(workload),))
        _require_callable(workload)
        rows, tasks = math.prod(map(Size.named, names)), []
        for part in sub_ranges(rows, {name: given.get(name, DEFAULT_RANGE) for name in names}):
            timed = [sizes for sizes in map(part.at, _TIMED_AT) if _is_valid(workload, sizes, 1)]
            if timed:
                sized = workload.for_sizes(timed, _awkward_sizes(workload))
                typical = ", ".join(f"{name}={size}" for name, size in sized.typical.items())
                named = replace(sized, name=f"{workload.name} near {typical}")
                tasks.append(Task(named, serves=part.serves))
        if not tasks:
            raise UsageError(f"{workload.name} has an empty tensor throughout its range of sizes.")
        return cls(workload.name, (*tasks[:-1], Task(tasks[-1].workload)), ranges=given)


def _awkward_sizes(workload: Workload) -> list[Sizes]:
    """Each size takes each awkward value, beside others that differ from it."""
    names, found = workload.size_names, list[Sizes]()
    for turn in range(len(_AWKWARD)):
        sizes = {name: _AWKWARD[(turn + 3 * n) % len(_AWKWARD)] for n, name in enumerate(names)}
        while math.prod(sizes.values()) > _MOST_CHECKED_ELEMENTS:
            sizes[max(sizes, key=sizes.__getitem__)] //= 2
        found += [sizes] * _is_valid(workload, sizes, 0)
    return found


def _is_valid(workload: Workload, sizes: Sizes, least: int) -> bool:
    return all(value_of(extent, sizes) >= least for a in workload.tensors for extent in a.extents)


def _require_callable(workload: Workload) -> None:
    for name in sorted(workload.size_names - Signature(workload.arguments).origins.keys()):
        raise UsageError(
            f"{workload.name}: a call cannot tell the size '{name}' from its inputs. Give some "
            f"input a dimension of the form a * {name} + b."
        )
    larger = workload.for_sizes([{name: 2 * n + 1 for name, n in workload.typical.items()}])
    for own, other in zip(workload.arguments, larger.arguments, strict=True):
        if own.limit_is_strict and own.index_limit != other.index_limit:
            raise UsageError(
                f"{workload.name}: '{own.name}' holds indices into an open dimension. Give that "
                "dimension a number, or clamp the indices to it."
            )
