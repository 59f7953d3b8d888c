"""Keeping one copy of the weights, in a model that is built for several shapes or sub-ranges.

A weight is stored as its kernel packs it. So the tasks that share a weight have to agree on its
packing: the one with the most work keeps its kernel, and the others follow.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from metasched.driver.picks import Pick
from metasched.driver.records import Records
from metasched.driver.session import Session
from metasched.ir.staging import packed_origins
from metasched.ir.workload import Workload
from metasched.language.sampler import Recipe
from metasched.language.trial import Candidate, Failure, Trial
from metasched.link.assembly import Leader
from metasched.measure.bench import COMPILING
from metasched.measure.builder import Builder
from metasched.measure.measurer import Measurer
from metasched.search.lineage import nearest_moves
from metasched.search.proposer import Proposer
from metasched.workers.deadline import Deadline

_RECORDS = 64
_CLOSE = 2
_NEIGHBOURS = 4
_RACE_SECONDS = 0.02


def agreeing_kernels(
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

    for task, followed in session.assembly.leaders().items():
        leader, shared = followed.task, followed.shared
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
        [
            x.shape
            for x, origins in packed
            if n in origins and Leader.FAR_SMALLER * x.nbytes > sizes[n]
        ]
        for n in weights
    ]
