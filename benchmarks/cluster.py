"""Trials a second on a cluster: real workers on one core each, and then a simulation of many.

python benchmarks/cluster.py [WORKLOAD] [--seconds 10] [--simulate 4 32]

The scheduler and the tuner share the workers' cores. Everything listens on 127.0.0.1 alone.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import metasched
from cluster_replay import replaying_workers
from metasched.measure.measurer import LocalMeasurer

sys.path.append(str(Path(__file__).parents[1] / "plugins/dask/tests"))
from loopback import Loopback

STRATEGIES = ("evolution", "random")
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
        address = metasched.ClusterAddress(cluster.address)
        with metasched.open_session(workload, {}, cluster=address) as session:
            task, bench = session.program.tasks[0].workload, session.bench
            proposer = metasched.Proposer(session.space, task, session.target, bench.workers)
            default = proposer.propose([metasched.Recipe()], metasched.Deadline())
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


def simulated(workload: str, seconds: float, count: int, recording: Path, trial: float) -> None:
    def dials(sch: metasched.Schedule) -> None:
        """A space with no rules to run. Drawing from it still extracts features."""
        for name in "abcdef":
            sch.annotate(sch.blocks()[-1], name, sch.sample(name, metasched.Choice(range(24))))

    searches = {name: {"strategy": name} for name in STRATEGIES}
    searches |= {
        f"{name}, trivial space": {"strategy": name, "space": dials} for name in STRATEGIES
    }
    with new_cluster() as cluster, replaying_workers(cluster.address, count, recording, trial):
        for name, options in searches.items():
            options |= {"cluster": cluster.address, "db": cluster.folder / name}
            rate = trials_a_second(workload, seconds, max(2 * WARM_UP, 3 * count), **options)
            print(f"| {count} | {name} | {rate:.1f} | {rate * trial:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="paper:C2D")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--simulate", type=int, nargs="*", default=[4, 32])
    args = parser.parse_args()

    # The open session keeps one fork server for all the runs.
    with tempfile.TemporaryDirectory() as folder, metasched.open_session(args.workload, {}):
        disturbance(args.workload)
        recording, trial = real(args.workload, args.seconds, Path(folder))
        print(f"\nSIMULATION: a worker sleeps for a real one's mean trial, {trial:.3f} s\n")
        print("| simulated workers | search | trials a second | workers busy |\n|--:|---|--:|--:|")
        for count in args.simulate:
            simulated(args.workload, args.seconds, count, recording, trial)


if __name__ == "__main__":
    main()
