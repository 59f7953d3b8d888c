import contextlib
import dataclasses
import gc
import json
import math
import random
import weakref

import pytest
import tvm_ffi
from tvm import te, tirx

import metasched
from metasched import Trace, UsageError, testing
from metasched.errors import RuleError
from metasched.rules import Choice, Reject, Role, Rule, Schedule, Space, Tiling, divisors
from metasched.searching import Recipe

SMALL = "matmul:m=24,n=32,k=16"


class SplitRows(Rule):
    """The second site exists, and has its support, only through what the first drew."""

    name = "split-rows"

    def tile(self, sch, block):
        size = sch.sample("size", Choice([1, 4, 6, 12], default=6))
        if size > 1:
            inner = sch.sample("inner", Choice(divisors(size), default=size))
            sch.split(sch.loops(block)[0], [None, size // inner, inner])


def run(recipe=None, rules=(SplitRows(),), spec=SMALL):  # noqa: B008
    return Space("test", "cpu", rules).run(testing.workload(spec), testing.processor(), recipe)


def values(sch):
    return [decision.value for decision in sch.trace().decisions]


SIZE, INNER = "b0/split-rows/size", "b0/split-rows/inner"


def test_defaults_pins_and_decisions_that_follow():
    assert values(run()) == [6, 6]
    assert values(run(Recipe(pinned={SIZE: 1}))) == [1]
    assert values(run(Recipe(pinned={SIZE: 12}))) == [12, 12]
    assert values(run(Recipe(pinned={SIZE: 12, INNER: 3}))) == [12, 3]


def test_a_pin_that_is_no_longer_legal_moves_to_the_nearest_value():
    assert values(run(Recipe(pinned={SIZE: 4, INNER: 3}))) == [4, 4]
    assert values(run(Recipe(pinned={SIZE: 12, INNER: 50}))) == [12, 12]
    assert Tiling(64, (1, 1, 64)).nearest((2, 4, 4)) == [(4, 4, 4)]
    assert Choice(["a", "b"]).nearest("c") == ["a", "b"]


def test_steps_go_through_the_neighbours_nearest_first_when_wide():
    steps = [Recipe(mutate=frozenset([SIZE]), wide=True, step=step) for step in range(3)]
    assert [values(run(recipe))[0] for recipe in steps] == [4, 12, 1]


def test_a_mutation_moves_its_site():
    moved = {values(run(Recipe(seed, mutate=frozenset([SIZE]))))[0] for seed in range(20)}
    assert moved == {1, 4, 12}


def test_priors_weigh_draws_unless_wide():
    choice, rng = Choice(["rare", "common"], [1, 99]), random.Random(0)
    assert choice.default == "common"
    assert sum(choice.draw(rng, choice.support) == "rare" for _ in range(400)) < 20
    assert sum(choice.draw(rng, choice.support, uniform=True) == "rare" for _ in range(400)) > 150


def test_tilings_and_their_neighbours_keep_the_product():
    tiling = Tiling(12, (1, 3, 4))
    assert len(tiling.support) == 18
    assert set(tiling.neighbours((1, 3, 4))) < set(tiling.support)
    assert {math.prod(factors) for factors in tiling.support} == {12}
    assert tiling.weight((1, 3, 4)) > tiling.weight((2, 3, 2)) > tiling.weight((12, 1, 1))


def renamed_matmul():
    x, y = te.placeholder((24, 16), name="left"), te.placeholder((16, 32), name="class")
    r = te.reduce_axis((0, 16), "inner")
    return [x, y, te.compute((24, 32), lambda p, q: te.sum(x[p, r] * y[r, q], r), "my product")]


def test_a_trace_replays_on_the_same_structure_under_other_names():
    drawn = testing.draw(SMALL, pinned={"registers": (5, 32, 1)})
    assert "rewrite" in [step.op for step in drawn.trace().steps]
    renamed = testing.workload(renamed_matmul())
    assert renamed.key == drawn.workload.key
    replayed = metasched.replay(renamed.func, Trace.loads(drawn.trace().dumps()))
    assert tvm_ffi.structural_equal(replayed, drawn.func)
    assert testing.draw(renamed).trace().decisions == testing.draw(SMALL).trace().decisions


def test_primitives_that_no_shipped_rule_needs_replay_too():
    sch = Schedule(testing.workload("matmul:m=7,n=9,k=5"), testing.processor())
    (block,) = sch.blocks()
    copy = sch.reindex(block, ("read", 1))
    sch.pad_einsum(block, [4, 4, 4])
    sch.storage_align(copy, 0, 0, 8, 1)
    sch.blockize(sch.loops(block)[1])
    replayed = metasched.replay(sch.workload.func, Trace.loads(sch.trace().dumps()))
    assert tvm_ffi.structural_equal(replayed, sch.func)
    assert not tvm_ffi.structural_equal(replayed, sch.workload.func)


def test_handles_outlive_their_schedule():
    sch = Schedule(testing.workload(SMALL), testing.processor())
    (block,) = sch.blocks()
    loops = sch.split(sch.loops(block)[0], [4, 6])
    schedule = weakref.ref(sch._tvm)
    del sch
    gc.collect()
    assert schedule() is not None
    assert [loop.extent for loop in loops] == [4, 6]


def test_a_rewrite_removes_loops_and_keeps_blocks():
    sch = Schedule(testing.workload(SMALL), testing.processor())
    (block,) = sch.blocks()
    loops = sch.loops(block)
    assert sch.rewrite(sch.func) == [block]
    assert [loop.node for loop in loops] == [None] * 3
    assert [loop.extent for loop in sch.loops(block)] == [24, 32, 16]


def test_unused_queries_leave_no_steps():
    sch = Schedule(testing.workload(SMALL), testing.processor())
    sch.consumers(sch.blocks()[0])
    assert sch.trace().steps == ()


def test_a_trace_of_another_format_or_with_a_foreign_call_is_refused():
    sch = run()
    data = json.loads(sch.trace().dumps())
    with pytest.raises(UsageError, match="format 2"):
        Trace.loads(json.dumps(data | {"format": 2}))
    foreign = Trace.loads(json.dumps(data | {"steps": [["__init__", [], None, ""]]}))
    with pytest.raises(UsageError, match="no primitive"):
        metasched.replay(sch.workload.func, foreign)


class Claimer(Rule):
    name = "claimer"

    def plan(self, sch, block):
        sch.claim(block)

    def tile(self, sch, block):
        sch.annotate(block, self.name, int(sch.own_plan(block) is not None))


class Latecomer(Claimer):
    name = "latecomer"


def test_the_first_claim_wins():
    sch = run(rules=(Claimer(), Latecomer()))
    assert dict(sch.blocks()[0].node.annotations) == {"claimer": 1, "latecomer": 0}


class Borrower(Rule):
    name = "borrower"

    def plan(self, sch, block):
        sch.rule("multi-level-tiling", structure="SRS").plan(sch, block)

    def tile(self, sch, block):
        sch.rule("multi-level-tiling", structure="SRS").tile(sch, block)


def test_a_rule_can_call_another_by_name():
    sch = testing.draw(SMALL, Space("test", "cpu", (Borrower(),)))
    plan = sch.plan_of(sch.blocks()[0])
    assert plan.owner == "borrower"
    assert plan.roles[Role.LANE]


def test_a_rule_that_is_called_has_the_spaces_options_unless_the_caller_names_others():
    tiling = testing.load_space("cpu").library["multi-level-tiling"]
    space = Space("test", "cpu", (Borrower(), tiling(structure="SSRSRS", max_accumulators=1)))
    sch = testing.draw(SMALL, space)
    plan = sch.plan_of(sch.blocks()[0])
    assert plan.owner == "borrower" and len(plan.tiles[0]) == 2
    assert math.prod(tile[-1] for tile in plan.tiles[:2]) == sch.target.lanes("float32")


def use_a_removed_loop(sch):
    rows = sch.loops(sch.blocks()[0])[0]
    sch.split(rows, [None, 2])
    sch.unroll(rows)


def test_an_error_inside_tvm_is_the_rules_fault_and_no_refusal():
    with pytest.raises(RuleError, match=r"(?s)'use_a_removed_loop'.*loop no longer exists"):
        testing.draw(SMALL, use_a_removed_loop)


def test_a_rule_may_go_on_after_a_primitive_and_only_an_error_is_warned_of():
    def hopeful(sch):
        with contextlib.suppress(Reject):
            sch.parallel(sch.loops(sch.blocks()[0])[-1])
        with contextlib.suppress(Reject):
            use_a_removed_loop(sch)

    (warning,) = testing.draw(SMALL, hopeful).trace().warnings
    assert warning.startswith("hopeful went on after an error in unroll: The loop no longer")


class Overreach(Rule):
    name = "overreach"
    primitive: str
    loop: int

    def finish(self, sch, block):
        getattr(sch, self.primitive)(sch.loops(block)[self.loop])


@pytest.mark.parametrize(
    ("primitive", "loop", "reason"),
    [
        ("parallel", 2, "overreach: parallel"),
        ("vectorize", 1, "validator: a vector of over"),
        ("unroll", 1, "validator: over .* statements"),
    ],
)
def test_illegal_programs_are_rejected_with_the_reason(primitive, loop, reason):
    with pytest.raises(Reject, match=reason):
        run(rules=(Overreach(primitive=primitive, loop=loop),), spec="matmul:m=2,n=40000,k=2")


def test_a_printed_schedule_declares_the_same_error():
    spec, module = "softmax:m=4,n=32", {}
    drawn = testing.draw(spec)
    printed = dataclasses.replace(drawn.trace(), steps=())
    exec(metasched.as_python(printed), module)
    assert testing.draw(spec, module["schedule"]).trace().error == printed.error > 0


@pytest.mark.parametrize("by_input", [False, True])
def test_a_weight_scaled_by_a_scalar_input_is_not_constant(by_input):
    w, x, scale = te.placeholder((8,), name="w"), te.placeholder((8,)), te.var("s", "float32")
    scaled = te.compute((8,), lambda i: w[i] * (scale if by_input else 2.0))
    y = te.compute((8,), lambda i: scaled[i] + x[i] * scale)
    sch = Schedule(testing.workload([w, x, scale, y], ["w"]), testing.processor())
    assert sch.is_constant(sch.info(sch.blocks()[0]).write.buffer) is not by_input


@pytest.mark.parametrize(
    "add", [lambda total, term: total + term, lambda total, term: term + total]
)
@pytest.mark.parametrize("start", [0, 1])
def test_a_sum_from_zero_has_a_summand_in_either_order(add, start):
    x, k = te.placeholder((4, 8)), te.reduce_axis((0, 8))
    total = te.comm_reducer(add, lambda dtype: tirx.const(start, dtype))
    y = te.compute((4,), lambda i: total(x[i, k] * x[i, k], k))
    sch = Schedule(testing.workload([x, y]), testing.processor())
    assert isinstance(sch.info(sch.blocks()[0]).summand, type(None) if start else tirx.Mul)
