"""Work that is remembered gives what doing it again would."""

import json
import math
import random

import pytest
import tvm_ffi
from tvm import ir

from metasched import testing
from metasched.backends import stage
from metasched.ir.saved import load_func
from metasched.rules import Choice
from metasched.search import explored
from metasched.search.proposer import Proposer, draw
from metasched.searching import Recipe, open_session
from metasched.workers.deadline import Deadline
from metasched_cpu import codegen
from metasched_cpu.lowering import lower


class InProcess:
    """A pool that counts its jobs."""

    jobs = 0

    def completed(self, jobs, limits, deadline):
        self.jobs += len(jobs)
        return enumerate(job() for job in jobs)


def proposer_of(spec, space):
    pool, task = InProcess(), (testing.load_space(space), testing.workload(spec), testing.target())
    return Proposer(*task, pool), pool, task


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["matmul:m=12,n=20,k=8", "softmax:m=8,n=64"])
def test_a_recipe_that_leads_to_a_known_program_gives_it_without_running_the_rules(spec):
    proposer, pool, task = proposer_of(spec, "cpu")
    rng, parent, count = random.Random(0), draw(*task, Recipe()).candidate, 60
    for seed in range(count):
        site = rng.choice([d.site for d in parent.decisions if d.choices > 1])
        recipe = Recipe(seed, parent.departures(), 0.02, frozenset([site]), wide=seed % 5 == 0)
        [given], fresh = proposer.propose([recipe], Deadline()), draw(*task, recipe).candidate
        assert (given.fingerprint, given.decisions) == (fresh.fingerprint, fresh.decisions)
        parent = given if seed == count // 2 else parent
    assert pool.jobs < count


def dial(sch, kind=Choice):
    sch.annotate(sch.blocks()[0], "dial", sch.sample("dial", kind(range(8))))


def turned_to(proposer, positions):
    recipes = [Recipe(pinned={"dial/dial": position}) for position in positions]
    return [proposer.propose([recipe], Deadline())[0].decisions[0].value for recipe in recipes]


def test_the_programs_remembered_are_few(monkeypatch):
    monkeypatch.setattr(explored, "_MAX_CANDIDATES", 2)
    proposer, pool, _ = proposer_of("matmul:m=4,n=4,k=4", dial)
    assert (turned_to(proposer, [0, 1, 0, 2, 2, 0]), pool.jobs) == ([0, 1, 0, 2, 2, 0], 4)


def test_a_prior_that_cannot_be_drawn_from_is_still_the_rules_fault():
    def unbounded(sch):
        dial(sch, lambda values: Choice(values, [math.inf] * len(values)))

    with open_session("matmul:m=4,n=4,k=4", {"space": unbounded}) as session:
        proposer = session.proposer(session.program.tasks[0].workload)
        assert proposer.propose([Recipe()], Deadline()) != [None]
        assert proposer.attempt([Recipe(explore=1.0)], Deadline())[0].cause == "rule"


class Homemade(Choice):
    pass


def test_a_rules_own_distribution_runs_only_in_workers():
    proposer, pool, _ = proposer_of("matmul:m=4,n=4,k=4", lambda sch: dial(sch, Homemade))
    proposer.propose([Recipe()], Deadline())
    proposer.propose([Recipe()], Deadline())
    assert pool.jobs == 2


def test_candidates_that_pack_alike_share_the_code_that_packs():
    workload, target = testing.workload("matmul:m=16,n=64,k=16", ["b"]), testing.target()

    def objects(tile):
        recipe = Recipe(pinned={"b0/multi-level-tiling/registers": tile})
        func = testing.load_space("cpu").run(workload, target, recipe).func
        module = lower(stage(workload, func).module, target)
        return list(codegen.object_for_each_function(module, target).values())

    (prepare, run), taller, wider = map(objects, [(2, 16, 1), (4, 16, 1), (2, 32, 1)])
    assert taller[0] is prepare and taller[1] != run
    assert wider[0] != prepare


def test_a_program_saved_by_an_older_tvm_is_upgraded():
    func = testing.workload("matmul:m=4,n=4,k=4").func
    saved = json.loads(ir.save_json(func).replace('"ir.Var"', '"tirx.Var"'))
    saved["metadata"]["tvm_version"] = "0.26.0"
    assert tvm_ffi.structural_equal(load_func(json.dumps(saved)), func)
