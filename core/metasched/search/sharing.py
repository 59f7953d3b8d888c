"""Sharing the budget between a program's tasks: the next trials go where they should save most."""

import math
from collections.abc import Sequence

from metasched.ir.program import Task
from metasched.search.strategy import SearchState

_ALWAYS_OPEN = 0.1
"""The share of its time that even the most efficient task might still lose."""
_LEAST_OUTLOOK = 1e-3
_FRESH = 8
"""The trials after which a task that has not gained is half as promising."""


def promise(
    task: Task, state: SearchState, peers: Sequence[SearchState], under_way: int = 0
) -> float:
    """The seconds of a whole run that one more trial of `task` can be expected to save.

    What it can lose at all is its distance from the best rates of arithmetic and of memory traffic
    that any task has shown. How likely a trial is to find that falls as trials fail to, and
    those `under_way` count as if they had. The strategy's own outlook has an equal say.
    """
    if state.best == math.inf:
        return 0.0 if under_way else math.inf
    workload = task.workload
    flops = max(peer.workload.flops / peer.best for peer in peers)
    traffic = max(peer.workload.nbytes / peer.best for peer in peers)
    floor = max(workload.flops / flops if flops else 0, workload.nbytes / traffic)
    room = state.best - (1 - _ALWAYS_OPEN) * floor
    stale, trials = state.stale + under_way, len(state.trials) + under_way
    saving = room / (_FRESH + stale + trials / 2)
    if state.outlook is not None:
        saving = math.sqrt(saving * state.best * max(state.outlook, _LEAST_OUTLOOK))
    return task.priority * task.weight * saving


def estimated_cost(task: Task) -> float:
    """For ranking tasks that have not been timed, in operations."""
    operations_a_byte = 8  # About what a processor does in the time that it moves one.
    return task.weight * (task.workload.flops + operations_a_byte * task.workload.nbytes)
