"""Trials a second on a cluster: real workers on one core each, and then a simulation of many.

python benchmarks/cluster.py [WORKLOAD] [--seconds 10] [--simulate 32] [--recorded STORE SECONDS]

The scheduler and the tuner share the real workers' cores. Everything listens on 127.0.0.1 alone.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import metasched
from cluster_replay import CallCost, Machines, simulation
from metasched.measure.measurer import LocalMeasurer
from metasched.searching import ClusterAddress, Deadline, Proposer, Recipe, open_session
from metasched_dask.connection import Connection, sealed
from metasched_dask.measurer import DaskCluster

sys.path.append(str(Path(__file__).parents[1] / "plugins/dask/tests"))
from loopback import Loopback

STRATEGIES = ("evolution", "random")
DRAWERS = ("client", "all")
WARM_UP = 12
"""Trials that are not counted, during which workers compute their references."""
_BURST_GAP_SECONDS = 0.05


class _Enough(Exception):
    pass


def trials_a_second(workload: str, seconds: float, warm_up: int, **options) -> float:
    """Outcomes come in bursts, so the count runs from the start of one to that of another."""
    bursts: list[tuple[float, int]] = []
    last = time.monotonic()

    def on_progress(progress: metasched.Progress) -> None:
        nonlocal last
        before, last = last, time.monotonic()
        if progress.trials >= warm_up and last > before + _BURST_GAP_SECONDS:
            bursts.append((last, progress.trials))
            start, first = bursts[0]
            if last > start + seconds:
                raise _Enough((progress.trials - first) / (last - start))

    try:
        metasched.tune(workload, trials=10**6, threads=1, on_progress=on_progress, **options)
    except _Enough as enough:
        return enough.args[0]
    raise SystemExit("the space ran out of programs")


@contextlib.contextmanager
def new_cluster() -> Iterator[Loopback]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Loopback(Path(folder))) as new:
        yield new


def disturbance(workload: str) -> None:
    """One kernel on all cores, timed in turns here and by a plain worker."""
    with new_cluster() as cluster:
        cluster.add_worker()
        address = ClusterAddress(cluster.address)
        with open_session(workload, {}, cluster=address) as session:
            task, bench = session.program.tasks[0].workload, session.bench
            proposer = Proposer(session.space, task, session.target, bench.workers)
            default = proposer.propose([Recipe()], Deadline())
            both = LocalMeasurer(bench), session.cluster
            rounds = [[each.race(task, default, 0.4)[0] for each in both] for _ in range(7)]
    ratios = sorted(remote / local for local, remote in rounds)
    print(
        f"a worker's timing of the default, over the local one: {statistics.median(ratios):.3f} "
        f"({ratios[0]:.3f} to {ratios[-1]:.3f}), on {session.target.description}\n"
    )


def real(workload: str, seconds: float, folder: Path) -> tuple[Path, float]:
    """Gives the store of one worker's search, and its mean seconds a trial."""
    print("| real workers | strategy | trials a second | against one |\n|--:|---|--:|--:|")
    alone: dict[str, float] = {}
    with new_cluster() as cluster:
        for count, core in enumerate(sorted(os.sched_getaffinity(0))[:2], 1):
            cluster.add_worker(cores={core})
            for strategy in STRATEGIES:
                options = {"strategy": strategy, "db": folder / f"{strategy}{count}"}
                rate = trials_a_second(
                    workload, seconds, WARM_UP, cluster=cluster.address, **options
                )
                gain = rate / alone.setdefault(strategy, rate)
                print(f"| {count} | {strategy} | {rate:.2f} | {gain:.2f}x |", flush=True)
    return folder / "evolution1", 1 / alone["evolution"]


def call_cost(calls: int = 200, at_once: int = 4) -> CallCost:
    """From real calls through Dask, which carry about a draw's bytes each way and do nothing."""

    async def measure(cluster: Loopback) -> CallCost:
        worker, address = cluster.add_worker("--no-nanny")
        processes = psutil.Process(), cluster.scheduler, worker
        connection, call = Connection(cluster.address), sealed(bytes, os.urandom(50_000))
        await connection.open()
        await connection.call(address, call, False)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        for _ in range(calls // at_once):
            await asyncio.gather(*(connection.call(address, call, False) for _ in range(at_once)))
        after = [sum(process.cpu_times()[:2]) for process in processes]
        await connection.close()
        return CallCost(*((end - start) / calls for start, end in zip(before, after, strict=True)))

    with new_cluster() as cluster:
        return asyncio.run(measure(cluster))


def simulated(workload: str, seconds: float, machines: Machines, warm_up: int, **options) -> str:
    """The figures of one row."""
    client, start = machines.client, None

    def totals() -> np.ndarray:
        draws = machines.pool.seconds + machines.client_pool.seconds
        return np.array([client.now(), client.used, len(draws), sum(draws)])

    def on_progress(progress: metasched.Progress) -> None:
        nonlocal start
        client.catch_up()
        if start is None and progress.trials >= warm_up:
            start = totals()
        if start is not None and client.now() > start[0] + seconds:
            raise _Enough

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Enough):
        options |= {"cluster": "tcp://127.0.0.1:1", "db": Path(folder, "db"), "threads": 1}
        metasched.tune(workload, trials=10**6, on_progress=on_progress, **options)
        raise SystemExit("the space ran out of programs")
    elapsed, used, draws, drawing = totals() - start
    window = start[0], start[0] + elapsed
    trials = sum(is_trial and window[0] < end <= window[1] for _, end, is_trial in machines.spans)
    busy = [machines.busy(*window, with_trials=with_trials) for with_trials in (True, False)]
    return (
        f"{trials / elapsed:.0f} | {sum(busy):.1f} | {busy[0]:.1f} | {draws / trials:.1f} "
        f"| {1e3 * drawing / draws:.0f} | {used / elapsed:.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="paper:C2D")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--simulate", type=int, nargs="*", default=[32])
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, help="to simulate")
    parser.add_argument("--drawn-by", nargs="+", default=DRAWERS, choices=DRAWERS)
    parser.add_argument(
        "--recorded",
        nargs=2,
        metavar=("STORE", "SECONDS"),
        help="only simulate, from a store of this workload and the seconds that a trial takes",
    )
    args = parser.parse_args()

    # The open session keeps one fork server for all the runs.
    with (
        tempfile.TemporaryDirectory() as folder,
        open_session(args.workload, {}),
    ):
        if args.recorded:
            recording, trial = Path(args.recorded[0]), float(args.recorded[1])
        else:
            disturbance(args.workload)
            recording, trial = real(args.workload, args.seconds, Path(folder))
        cost = call_cost()
        costs = ", ".join(f"{1e3 * each:.1f} ms on the {name}" for name, each in vars(cost).items())
        print(f"\nSIMULATION: a trial takes {trial:.3f} s, and a call through Dask {costs}\n")
        print(
            "| workers | strategy | drawn by | trials a second | workers busy | measuring "
            "| draws a trial | ms a draw | tuner's process busy |\n|--:|---|---|" + "--:|" * 6
        )
        for count, strategy, drawer in product(args.simulate, args.strategies, args.drawn_by):
            alone = mock.patch.object(DaskCluster, "drawing_workers", lambda *_: None)
            with (
                simulation(count, recording, trial, cost) as machines,
                alone if drawer == "client" else contextlib.nullcontext(),
            ):
                row = simulated(
                    args.workload, args.seconds, machines, 16 * count, strategy=strategy
                )
            print(f"| {count} | {strategy} | {drawer} | {row} |", flush=True)


if __name__ == "__main__":
    main()
