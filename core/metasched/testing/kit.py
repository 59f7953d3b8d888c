"""Drawing schedules in the test's own process, and the properties that every space must have."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

import tvm_ffi

from metasched.cpu import targets
from metasched.driver.sample import sample
from metasched.driver.session import WorkloadLike, make_builder, read_program
from metasched.errors import Reject
from metasched.ir.target import CpuTarget, Target
from metasched.ir.workload import Workload
from metasched.language.distributions import Value
from metasched.language.primitives import replay
from metasched.language.sampler import Recipe
from metasched.language.schedule import Schedule
from metasched.language.trace import Trace
from metasched.plugins.registry import Registry
from metasched.space import resolve
from metasched.space.space import Space


def workload(definition: WorkloadLike, constants: Iterable[str] = ()) -> Workload:
    """From any form that `metasched.tune` takes."""
    return read_program(definition, constants, Registry.discover()).whole


def load_space(space: str | Space) -> Space:
    """By name or file. A `Space` of rule objects gains the installed rules and intrinsics."""
    registry = Registry.discover()
    if isinstance(space, str):
        return resolve.load_space(space, registry)
    return dataclasses.replace(
        space, library=registry.all("rule"), intrinsics=registry.all("intrinsic")
    )


def target(spec: str = "host") -> Target:
    """From what `--target` takes."""
    return make_builder(Registry.discover(), spec, None).target


def processor(arch: str = "skylake-avx512", threads: int = 2) -> CpuTarget:
    """A target that is the same on every machine, for tests of what a rule decides."""
    described = targets.describe(arch, threads)
    return dataclasses.replace(described, l1_bytes=32 << 10, l2_bytes=1 << 20)


def draw(
    definition: WorkloadLike,
    space: str | Space = "cpu",
    target: Target | None = None,
    pinned: Mapping[str, Value] | None = None,
) -> Schedule:
    """The default program, but for the `pinned` sites. The end of a site's name is enough."""
    subject, rules, target = workload(definition), load_space(space), target or processor()
    sch = rules.run(subject, target)
    decided: dict[str, Value] = {}
    for ending, value in (pinned or {}).items():
        sites = [d.site for d in sch.trace().decisions if d.site.endswith(ending)]
        assert sites, f"no site ends in '{ending}'"
        decided |= dict.fromkeys(sites, value)
        sch = rules.run(subject, target, Recipe(pinned=decided))
        taken = [d.value for d in sch.trace().decisions if d.site == sites[0]]
        assert taken == [value], f"{value!r} is not legal at {sites[0]}"
    return sch


def assert_conforms(
    definition: WorkloadLike,
    space: str | Space = "cpu",
    *,
    target: str | None = None,
    samples: int = 4,
    seed: int = 0,
    wide: bool = False,
) -> None:
    """Assert what the search relies on.

    The same seed gives the same trace. A stored trace replays to the same program. A mutation is
    legal or cleanly refused. Some sample is valid, and each valid one computes the right outputs.
    """
    subject, rules = workload(definition), load_space(space)
    device = make_builder(Registry.discover(), target or rules.target, None).target
    for recipe in (Recipe(), Recipe(seed, explore=1.0, wide=wide)):
        with contextlib.suppress(Reject):
            _assert_repeatable(subject, rules, device, recipe)
    result = sample(subject, samples, check=True, seed=seed, wide=wide, space=rules, target=target)
    faults = [s.failure for s in result.samples if s.failure and s.failure.cause != "rejected"]
    assert not faults, f"{subject.name}: {faults[0]}"
    assert result.valid, f"{subject.name}: no sample was valid. {result.samples[0].failure}"


def _assert_repeatable(subject: Workload, space: Space, target: Target, recipe: Recipe) -> None:
    sch = space.run(subject, target, recipe)
    trace = sch.trace()
    again = space.run(subject, target, recipe)
    assert again.trace().decisions == trace.decisions, "the same seed made other decisions"
    assert tvm_ffi.structural_equal(again.func, sch.func), "the same seed made another program"
    try:
        replayed = replay(subject.func, Trace.loads(trace.dumps()), space.intrinsics)
    except Reject as refusal:
        raise AssertionError(f"the trace does not replay: {refusal}") from refusal
    assert tvm_ffi.structural_equal(replayed, sch.func), "the trace replays to another program"

    pinned = {decision.site: decision.value for decision in trace.decisions}
    for site in [decision.site for decision in trace.decisions if decision.choices > 1][:8]:
        with contextlib.suppress(Reject):
            mutant = space.run(subject, target, Recipe(pinned=pinned, mutate=frozenset([site])))
            moved = {d.site: d.value for d in mutant.trace().decisions}
            assert moved[site] != pinned[site], f"mutating {site} left it as it was"
