"""Drawing a GPU's kernel for a group."""

from metasched.rules import Choice, GpuTarget, MatrixUnit, Rewriter, Schedule

from ..groups import Group, by_components
from ..streaming import Stream, streamed
from .choices import GpuTilings, gpu_tilings
from .costs import unfused_cycles
from .kernel import add_kernel
from .layout import narrow_factors
from .parts import merging

_NO_UNIT = "none"
_DOUBT = 1.3  # Unfused kernels are estimated with none of their waits.


def compute_in_kernel(sch: Schedule, label: str, stream: Stream, rewriter: Rewriter) -> None:
    options = _by_unit(sch, stream)
    names = sorted(options, key=lambda name: options[name].cost(options[name].default))
    weights = [8.0**-rank for rank in range(len(names))]
    choice = Choice(names, weights, fallbacks=names[1:])
    tilings = options[sch.sample(f"{label}.unit", choice) if names[1:] else names[0]]
    layout = tilings.layout(tilings.drawn(sch, label))
    if layout.team.parts == 1:
        add_kernel(rewriter, layout, {})
        return
    saved, rest = merging(stream, layout.team.parts)
    add_kernel(rewriter, layout, {state: rewriter.declare(x) for state, x in saved.items()})
    compute_in_kernel(sch, f"{label}.merge", rest, rewriter)


def streamed_once(group: Group) -> Stream:
    """In chunks, unless the results would then read the inputs a second time, as a norm's do."""
    has_products = any(x.over and all(x.reuse(read) > 1 for read in x.reads) for x in group)
    stream = streamed(group, over_inputs=has_products)
    is_twice = any(stage.buffer in stream.dims for stage in stream.finish)
    return Stream(by_components(group)) if is_twice else stream


def pays(sch: Schedule, group: Group, stream: Stream) -> bool | None:
    """None if there is no tile at all."""
    if not (usual := usual_tilings(sch, stream)).is_possible:
        return None
    assert isinstance(sch.target, GpuTarget)
    rate = max((unit.rate for unit in _units(sch, stream)), default=0)
    return usual.cost(usual.default) < _DOUBT * unfused_cycles(group, sch.target, rate)


def usual_tilings(sch: Schedule, stream: Stream) -> GpuTilings:
    return min(_by_unit(sch, stream).values(), key=lambda each: each.cost(each.default))


def _by_unit(sch: Schedule, stream: Stream) -> dict[str, GpuTilings]:
    assert isinstance(sch.target, GpuTarget)
    found = {unit.name: gpu_tilings(stream, sch.target, unit) for unit in _units(sch, stream)}
    found = {name: each for name, each in found.items() if each.is_possible}
    return found | {_NO_UNIT: gpu_tilings(stream, sch.target, None)}


def _units(sch: Schedule, stream: Stream) -> list[MatrixUnit]:
    types = {str(x.ty) for stage in stream.stages for x, _, _ in narrow_factors(stage)}
    if len(types) != 1:
        return []
    return [unit for rule in sch.rules for unit in rule.matrix_units(min(types), sch.target)]
