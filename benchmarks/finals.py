"""Timing the winners of separate searches again, side by side."""

from collections.abc import Sequence

import numpy as np

import metasched


def race(
    workload: str, constants: Sequence[str], results: Sequence[metasched.TuneResult]
) -> list[float]:
    winners = [metasched.Candidate.of(result.traces[0], "", np.zeros(0)) for result in results]
    with metasched.open_session(workload, {"constants": constants}) as session:
        measurer = session.registry.get("measurer", "local")(session.bench)
        latencies = measurer.race(session.program.tasks[0].workload, winners, len(winners) / 2)
    assert all(isinstance(latency, float) for latency in latencies), latencies
    return latencies
