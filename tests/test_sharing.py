"""A program of several tasks: who gets the trials, and the conditions that they are timed under."""

import math
import pickle
from types import SimpleNamespace

import pytest

import metasched
from metasched import testing
from metasched.backends import Task
from metasched.search.sharing import promise


def state(latency, stale=0, outlook=None):
    workload = testing.workload("matmul:m=64,n=64,k=64")
    return SimpleNamespace(
        workload=workload, best=latency, stale=stale, trials=[None] * stale, outlook=outlook
    )


def ranked(**tasks):
    states = [each for each, _ in tasks.values()]
    scores = {name: promise(Task(s.workload, n), s, states) for name, (s, n) in tasks.items()}
    return sorted(scores, key=scores.get, reverse=True)


def test_trials_go_where_they_should_save_most():
    assert ranked(rare=(state(1), 1), frequent=(state(1), 9)) == ["frequent", "rare"]
    assert ranked(efficient=(state(1), 4), wasteful=(state(2), 1)) == ["wasteful", "efficient"]
    assert ranked(stuck=(state(1, stale=50), 2), fresh=(state(1), 1)) == ["fresh", "stuck"]
    assert ranked(timed=(state(9), 9), untimed=(state(math.inf), 1)) == ["untimed", "timed"]
    flat, steep = state(1, outlook=0.002), state(1, outlook=0.05)
    assert ranked(flat=(flat, 3), steep=(steep, 1)) == ["steep", "flat"]


def test_a_short_task_of_high_priority_comes_first():
    short, long = states = state(1), state(2)
    step = promise(Task(short.workload, priority=64), short, states)
    assert promise(Task(short.workload), short, states) < promise(Task(long.workload), long, states)
    assert step > promise(Task(long.workload), long, states)


@pytest.mark.slow
def test_cold_weights_are_prefetched_and_have_records_of_their_own(cli):
    warm = testing.workload("matmul:m=48,n=768,k=512", constants=["b"])
    cold = warm.cold()
    assert pickle.loads(pickle.dumps(cold)).key == cold.key != warm.key
    result = metasched.tune(cold, trials=1, threads=1, output="cold")
    assert result.trials == 1 and not result.failures
    assert metasched.build(warm, threads=1, output="warm").sources == ["defaults"]
    fetches = ("prefetcht1", "prfm")
    assert any(word in cli("show", "cold", "--asm").out for word in fetches)
    assert not any(word in cli("show", "warm", "--asm").out for word in fetches)


def test_trials_under_way_count_against_a_task():
    for each in (state(1), state(math.inf)):
        task = Task(each.workload)
        assert promise(task, each, [each], under_way=16) < promise(task, each, [each])
