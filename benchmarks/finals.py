"""The winners of separate searches, raced for half a second each."""

from collections.abc import Sequence

import metasched
from metasched.searching import open_session
from metasched_report.ablation import retime


def race(
    workload: str, constants: Sequence[str], results: Sequence[metasched.TuneResult]
) -> list[float]:
    with open_session(workload, {"constants": constants}) as session:
        latencies = retime(session, [result.traces[0] for result in results], len(results) / 2)
    assert all(isinstance(latency, float) for latency in latencies), latencies
    return latencies
