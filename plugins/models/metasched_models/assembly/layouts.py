"""Keeping one copy of the weights, in a model that is built for several shapes or sub-ranges.

A weight is stored as its kernel packs it. So the tasks that share a weight have to agree on its
packing: the one with the most work keeps its kernel, and the others follow.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from metasched import Workload
from metasched.backends import Builder, packed_origins
from metasched.searching import (
    COMPILING,
    Candidate,
    Deadline,
    Failure,
    Measurer,
    Pick,
    Proposer,
    Recipe,
    Records,
    Session,
    Trial,
    nearest_moves,
)

from ..variants import ModelData

_RECORDS = 64
_CLOSE = 2
_NEIGHBOURS = 4
_RACE_SECONDS = 0.02
_FAR_SMALLER = 4
"""What is this many times smaller than a task's largest weight may be stored for each shape."""


class Leader(NamedTuple):
    task: int
    shared: dict[int, int]
    """For each weight that they share: its position among the follower's constants, and here."""


def agreeing_kernels(
    model: ModelData,
    session: Session,
    records: Sequence[Records],
    kernels: Sequence[Pick],
    measurer: Measurer | None,
    warnings: list[str],
) -> dict[int, Pick]:
    """Other kernels, for the tasks whose own would need a second copy.

    With a `measurer`, a new kernel that takes the place of a record is timed, and so becomes one.
    """
    workloads, changes = [task.workload for task in session.program.tasks], {}

    def layout(task: int, weights: Iterable[int], kernel: Pick) -> object:
        job = partial(_packed_shapes, session.bench.builder, workloads[task], kernel.candidate)
        return session.bench.workers.run(partial(job, list(weights)), COMPILING)

    def measured(task: int, kernel: Pick) -> Pick | None:
        study = records[task].study
        if kernel.latency or kernels[task].source != "records" or not (measurer and study):
            return kernel
        (outcome,) = measurer.race(workloads[task], [kernel.candidate], _RACE_SECONDS)
        study.add_loser(Trial(kernel.candidate, outcome))
        return None if isinstance(outcome, Failure) else Pick("records", kernel.candidate, outcome)

    for task, (leader, shared) in leaders_of(model, workloads).items():
        wanted, name = layout(leader, shared.values(), kernels[leader]), workloads[task].name
        own = partial(layout, task, shared.keys())
        if isinstance(wanted, Failure) or own(kernels[task]) == wanted:
            continue
        options = _alternatives(session, workloads[task], records[task], kernels[leader].candidate)
        agreeing = (measured(task, kernel) for kernel in options if own(kernel) == wanted)
        if not (found := next(filter(None, agreeing), None)):
            warnings.append(f"{name} needs its own copy of its weights.")
            continue
        changes[task] = found
        if (kernels[task].source, found.source) == ("records", "defaults"):
            warnings.append(
                f"passed over the records of {name}: none packs its weights as the largest shape "
                "does. To measure one that does, tune the shapes together."
            )
    return changes


def leaders_of(model: ModelData, workloads: Sequence[Workload]) -> dict[int, Leader]:
    """For each task with a main weight that a larger task uses for another shape: the largest."""
    users: dict[str, dict[int, tuple[int, int]]] = {}
    for number, variant in enumerate(model.shipped):
        for call in variant.calls:
            operands = call.tensors(workloads[call.task].arguments)
            weights = [(name, a.nbytes) for name, a in operands if a.kind == "constant"]
            for position, (name, nbytes) in enumerate(weights):
                if _FAR_SMALLER * nbytes > max(each for _, each in weights):
                    users.setdefault(name, {}).setdefault(number, (call.task, position))
    leaders: dict[int, Leader] = {}
    for uses in users.values():
        leader, there = max(uses.values(), key=lambda use: workloads[use[0]].flops)
        for task, here in uses.values():
            if task != leader and leaders.setdefault(task, Leader(leader, {})).task == leader:
                leaders[task].shared[here] = there
    return leaders


def _alternatives(
    session: Session, workload: Workload, records: Records, leader: Candidate
) -> Iterator[Pick]:
    """The task's own records, and then programs near its default."""
    proposer, history = session.proposer(workload), records.history()
    outcomes = {t.candidate.fingerprint: t.outcome for t in reversed(history) if t.candidate}
    seen = {name for name, outcome in outcomes.items() if isinstance(outcome, Failure)}

    def is_new(candidate: Candidate) -> bool:
        was_seen = candidate.fingerprint in seen
        seen.add(candidate.fingerprint)
        return not was_seen

    # Those that lost a final, or never reached one, will do if they did not lose by far.
    bar = _CLOSE * records.best[0].latency if records.best else 0
    close = sorted((t for t in history if t.latency <= bar), key=lambda trial: trial.latency)
    for record in [*records.best, *close][:_RECORDS]:
        if (candidate := records.verified(record, proposer)) and is_new(candidate):
            yield Pick("records", candidate, record.latency)
    for drawn in _near_the_default(proposer, leader):
        if isinstance(drawn, Candidate) and is_new(drawn):
            latency = outcomes.get(drawn.fingerprint)
            assert not isinstance(latency, Failure)
            yield Pick("records" if latency else "defaults", drawn, latency)


def _near_the_default(proposer: Proposer, leader: Candidate) -> Iterator[Candidate | Failure]:
    """With more and more of the leader's choices. Then with one moved, the latest first."""

    def draw(recipe: Recipe) -> Candidate | Failure:
        return proposer.attempt([recipe], Deadline())[0]

    yield (default := draw(Recipe()))
    choices = [(decision.site, decision.value) for decision in leader.decisions]
    for count in range(1, len(choices) + 1):
        yield draw(Recipe(pinned=dict(choices[:count])))
    if isinstance(default, Candidate):
        for site, step in nearest_moves(reversed(default.decisions), _NEIGHBOURS):
            yield draw(Recipe(mutate=frozenset([site]), step=step))


def _packed_shapes(
    builder: Builder, workload: Workload, candidate: Candidate, weights: Sequence[int]
) -> list[list[tuple[int, ...]]]:
    """Of what is made from each of these constants."""
    staged = builder.stage(workload, candidate)
    sizes = [constant.nbytes for constant in staged.signature.constants]
    packed = list(zip(staged.signature.packed, packed_origins(staged), strict=True))
    return [
        [x.shape for x, origins in packed if n in origins and _FAR_SMALLER * x.nbytes > sizes[n]]
        for n in weights
    ]
