"""Drawing schedules in the test's own process, to assert on."""

import dataclasses
from collections.abc import Iterable, Mapping

from tvm import s_tir, te, tirx

from metasched import SpaceLike, Workload, WorkloadLike, commands
from metasched.commands import Registry, read_program, resolve_target
from metasched.rules import CpuTarget, Schedule, Space, Target, Value
from metasched.searching import Recipe


def workload(definition: WorkloadLike, constants: Iterable[str] = ()) -> Workload:
    """The workload for any form that `metasched.tune` takes. Of a model, its first task."""
    program = read_program(definition, {"constants": constants}, Registry.discover())
    return program.tasks[-1 if program.has_one_call else 0].workload


def opaque_workload() -> Workload:
    """A running sum in one block with no axes, of which `Schedule.info` can tell nothing."""

    def running_sum(inputs: list[tirx.Buffer], outputs: list[tirx.Buffer]) -> tirx.Stmt:
        (x,), (y,) = inputs, outputs
        steps = [tirx.BufferStore(y, y[i - 1] + x[i], [i]) for i in range(1, 4)]
        return tirx.SeqStmt([tirx.BufferStore(y, x[0], [0]), *steps])

    x = te.placeholder((4,), name="x")
    func = te.create_prim_func([x, te.extern(x.shape, [x], running_sum, name="y")])
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", func.body))
    return Workload.of(func.with_body(root), name="running sum")


def load_space(space: SpaceLike, target: Target | None = None) -> Space:
    """The space for any form that `metasched.tune` takes. A function is for `target`."""
    return commands.load_space(space, Registry.discover(), target.kind if target else "cpu")


def target(spec: str = "host") -> Target:
    """The target for any text that `--target` takes."""
    return resolve_target(Registry.discover(), spec)


def processor(arch: str = "skylake-avx512", threads: int = 2) -> CpuTarget:
    """A target that is the same on every machine, for tests of what a rule decides."""
    described = resolve_target(Registry.discover(), f"cpu:{arch}", threads)
    assert isinstance(described, CpuTarget)
    return dataclasses.replace(described, l1_bytes=32 << 10, l2_bytes=1 << 20)


def draw(
    definition: WorkloadLike,
    space: SpaceLike = "cpu",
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
