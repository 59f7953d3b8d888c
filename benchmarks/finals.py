"""The winners of separate searches, raced for half a second each."""

from collections.abc import Sequence

import metasched
from metasched.searching import open_session
from metasched_report.ablation import retime


def race(
    workload: str, constants: Sequence[str], traces: Sequence["metasched.Trace"]
) -> list[float]:
    with open_session(workload, {"constants": constants}) as session:
        latencies = retime(session, traces, len(traces) / 2)
    assert all(isinstance(latency, float) for latency in latencies), latencies
    return latencies
