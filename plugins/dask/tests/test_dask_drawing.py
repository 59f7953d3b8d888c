"""Sharing draws out. The workers are MOCKS, which run their jobs in this process."""

import asyncio
import dataclasses
import importlib
import sys
from functools import partial
from types import SimpleNamespace

import pytest

from metasched import testing
from metasched.rules import Rule, Space
from metasched.searching import SCHEDULING, Deadline, Failure
from metasched_dask import sources
from metasched_dask.background import BackgroundLoop
from metasched_dask.drawing import Drawing
from metasched_dask.member import Lost, Unfit

EMPTY = Space("empty", "cpu", ())
COUNT = 30


class Pool:
    size = 1

    def __init__(self, name, outcome=None):
        self.name, self.outcome = name, outcome

    def completed(self, jobs, limits, deadline):
        for position, job in enumerate(jobs):
            result = job()
            yield (
                position,
                self.outcome or ((result, self.name) if isinstance(result, int) else result),
            )


class Member:
    busy_since, asked = 0, 0

    def __init__(self, address, outcome=None, error=None, hangs=False):
        self.address, self.error, self.hangs = address, error, hangs
        self.bench = SimpleNamespace(workers=Pool(address, outcome))

    async def run(self, job):
        self.asked += 1
        if self.error:
            raise self.error
        await asyncio.sleep(1000 * self.hangs)
        return job.function(self)


class PromptLoop(BackgroundLoop):
    """Every answer that can come has come by the time that the client looks."""

    def start(self, coroutine):
        async def settle():
            for _ in range(8):
                await asyncio.sleep(0)

        future = super().start(coroutine)
        super().start(settle()).result()
        self.futures.append(future)
        return future


@pytest.fixture
def loop():
    loop = PromptLoop()
    loop.futures = []
    yield loop
    loop.close()


def shared(loop, members, space=EMPTY):
    bench, fleet = SimpleNamespace(workers=Pool("client")), SimpleNamespace(devices=members)
    return Drawing(space, bench, fleet, loop)


def outcomes(workers):
    results = list(
        workers.completed([partial(int, n) for n in range(COUNT)], SCHEDULING, Deadline())
    )
    assert sorted(position for position, _ in results) == list(range(COUNT))
    return results


def drawers(workers):
    results = outcomes(workers)
    assert all(position == number for position, (number, _) in results)
    return {name for _, (_, name) in results}


def test_each_draw_is_given_once_under_its_own_position(loop):
    assert drawers(shared(loop, list(map(Member, "abc")))) == {"a", "b", "c", "client"}


def test_the_workers_that_will_be_free_first_are_asked(loop):
    members = [Member(str(n)) for n in range(40)]
    for n, member in enumerate(members):
        member.busy_since = 100 - n
    assert drawers(shared(loop, members)) == {"client", *map(str, range(26, 40))}


def test_a_small_cluster_is_left_to_measure(loop):
    workers = shared(loop, list(map(Member, "ab")))
    assert (drawers(workers), workers.warnings) == ({"client"}, [])


@pytest.mark.parametrize(
    "fault",
    [{"hangs": True}, {"error": Lost("it died")}, {"outcome": Failure("memory", "it is full")}],
)
def test_the_client_draws_what_a_worker_does_not(loop, fault):
    workers = shared(loop, [Member("a", **fault), Member("b"), Member("c")])
    assert (drawers(workers), workers.warnings) == ({"b", "c", "client"}, [])
    assert all(future.done() for future in loop.futures), "what is left must be withdrawn"


def test_a_refused_sample_is_not_drawn_again(loop):
    refusal = Failure("rejected", "too large")
    workers = shared(loop, [Member("a", refusal), Member("b"), Member("c")])
    assert dict(outcomes(workers))[0] == refusal


def test_a_worker_that_cannot_draw_is_named_and_not_asked_again(loop):
    members = [Member("a", error=Unfit("no such function")), Member("b"), Member("c")]
    workers = shared(loop, members)
    assert drawers(workers) == drawers(workers) == {"b", "c", "client"}
    assert workers.warnings == ["some workers drew no candidates.\n  a: no such function"]
    assert members[0].asked == 1


def test_nothing_is_drawn_after_the_deadline(loop):
    workers = shared(loop, list(map(Member, "abc")))
    assert not list(workers.completed([int] * COUNT, SCHEDULING, Deadline(0)))
    assert not loop.futures


def test_a_function_of_the_users_stays_on_the_client(loop):
    workers = shared(loop, list(map(Member, "abc")), testing.load_space(lambda sch: None))
    assert drawers(workers) == {"client"}
    assert "only the client drew" in workers.warnings[0]


def test_a_rule_of_the_users_script_stays_on_the_client(monkeypatch):
    rule = type("Own", (Rule,), {"name": "own", "__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Own", rule, raising=False)
    assert sources.digests_of(dataclasses.replace(EMPTY, rules=(rule(),))) is None


@pytest.mark.parametrize("change", ["edited", "missing", None])
def test_a_worker_draws_only_from_the_clients_source(loop, tmp_path, monkeypatch, change):
    file = tmp_path / "acme_drawn.py"
    file.write_text("import metasched\nclass Acme(metasched.rules.Rule):\n    name = 'acme'\n")
    monkeypatch.syspath_prepend(tmp_path)
    library = {"acme": importlib.import_module("acme_drawn").Acme}  # Any rule may call it.
    workers = shared(loop, list(map(Member, "abc")), dataclasses.replace(EMPTY, library=library))
    del sys.modules["acme_drawn"]
    sources._digest_as_imported.cache_clear()
    if change == "edited":
        file.write_text(file.read_text() + "    size = 2\n")
    elif change == "missing":
        file.unlink()
    assert (drawers(workers) == {"client"}) == bool(change)
    reason = "a, b, c: it lacks the client's source of acme_drawn."
    assert [reason in warning for warning in workers.warnings] == [True] * bool(change)
