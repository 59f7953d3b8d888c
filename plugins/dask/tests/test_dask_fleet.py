"""Who gets which job, among MOCK workers: machines and faults that one host cannot supply."""

import asyncio
import dataclasses
import pickle
from collections import Counter

import pytest

from metasched import MetaschedError, UsageError, testing
from metasched.searching import WorkerSpec
from metasched_dask import parcels
from metasched_dask.fleet import Abandoned, Fleet
from metasched_dask.member import Job
from metasched_dask.worker import Reply, WorkerReport

TARGET = testing.processor()
OTHER = dataclasses.replace(TARGET, device="Another processor")


@dataclasses.dataclass
class Machine:
    hardware: str
    """A letter for each core."""
    target: object = TARGET
    version: str | None = "1"
    fault: str | None = None
    warnings: tuple[str, ...] = ()


class MockConnection:
    url = "mock"

    def __init__(self, machines):
        self.machines, self.beats = machines, 0

    async def open(self):
        pass

    async def heartbeats(self):
        self.beats += 1
        return dict.fromkeys(self.machines, self.beats)

    async def call(self, address, call, is_urgent):
        machine, (function, *arguments) = self.machines[address], call
        if function.__name__ == "versions":
            if machine.version is None:
                raise ModuleNotFoundError("No module named 'metasched_dask'")
            return pickle.dumps({"metasched": machine.version})
        job = arguments[-1]
        if job.__name__ == "report":
            return parcels.pack(Reply(WorkerReport(machine.target, frozenset(machine.hardware), 1)))
        return parcels.pack(Reply(await job(address), None, machine.fault, machine.warnings))


@pytest.fixture
def run(monkeypatch):
    """Runs `scenario(fleet, machines)` on an open fleet of `machines`."""
    monkeypatch.setattr("metasched_dask.member.sealed", lambda *call: call)
    monkeypatch.setattr("metasched_dask.fleet._POLL_SECONDS", 0.005)

    async def main(scenario, machines):
        fleet = Fleet(
            MockConnection(machines), WorkerSpec(None, None, {"metasched": "1"}), patience=1
        )
        await fleet.open()
        fleet.watching = asyncio.create_task(fleet.watch())
        return await asyncio.wait_for(scenario(fleet, machines), 30)

    return lambda scenario, **machines: asyncio.run(main(scenario, machines))


async def brief(address):
    await asyncio.sleep(0.01)


async def served(fleet, machines=None, count=12):
    results = await asyncio.gather(*(fleet.run(Job(brief, 30)) for _ in range(count)))
    return Counter(address for address, _ in results)


def test_workers_that_share_cores_are_one_device(run):
    counts = run(served, a=Machine("01"), b=Machine("01"), c=Machine("12"), d=Machine("34"))
    assert counts.keys() == {"a", "d"}


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (Machine("1", OTHER), r"(?s)not alike.*a: cpu.*b: .*Another processor"),
        (Machine("1", dataclasses.replace(TARGET, threads=7)), r"(?s)not alike.*b: .*7 threads"),
        (Machine("1", version="2"), "b: metasched is 2 there and 1 here"),
        (Machine("1", version=None), "b: it needs metasched and metasched-plugin-dask"),
    ],
)
def test_a_mismatch_at_the_start_is_an_error(run, odd, message):
    with pytest.raises(UsageError, match=message):
        run(served, a=Machine("0"), b=odd)


def test_of_those_that_join_only_the_like_are_used(run):
    async def scenario(fleet, machines):
        machines.update(b=Machine("1"), c=Machine("2", OTHER), d=Machine("3", version="2"))
        while len(fleet.warnings) < 2 or len(fleet.devices) < 2:
            await asyncio.sleep(0.01)
        return await served(fleet), sorted(fleet.warnings)

    counts, (unlike, outdated) = run(scenario, a=Machine("0"))
    assert counts.keys() == {"a", "b"}
    assert "left out the worker c" in unlike and "left out the worker d" in outdated


def test_an_overdue_job_moves_on_and_its_worker_may_return(run):
    async def hangs_on_a(address):
        await asyncio.sleep(1000 * (address == "a"))
        return address

    async def scenario(fleet, machines):
        assert await fleet.run(Job(hangs_on_a, 2)) == ("b", "b")
        assert "lost the worker a: it gave no answer" in fleet.warnings[0]
        while len(fleet.devices) < 2:
            await asyncio.sleep(0.01)
        return await served(fleet)

    assert run(scenario, a=Machine("0"), b=Machine("1")).keys() == {"a", "b"}


def test_a_job_that_kills_workers_does_not_get_them_all(run):
    async def scenario(fleet, machines):
        async def poison(address):
            del machines[address]
            await asyncio.sleep(1000)

        with pytest.raises(Abandoned):
            await fleet.run(Job(poison, 30))
        return await served(fleet)

    assert len(run(scenario, **{name: Machine(name) for name in "abcde"})) == 2


def test_a_broken_worker_fails_no_job(run):
    counts = run(served, a=Machine("0", fault="no space left"), b=Machine("1"))
    assert counts == {"b": 12}


def test_a_noisy_worker_is_named_once(run):
    async def scenario(fleet, machines):
        await served(fleet)
        return fleet.warnings

    machines = {"a": Machine("0"), "b": Machine("1", warnings=("timings are noisy",))}
    assert run(scenario, **machines) == ["on b, timings are noisy"]


def test_with_no_worker_left_the_run_ends(run):
    async def scenario(fleet, machines):
        machines.clear()
        await fleet.watching

    with pytest.raises(MetaschedError, match=r"no worker is left.\n  lost the worker a: it died"):
        run(scenario, a=Machine("0"))
