import contextlib
import re

import pytest

import metasched
from faulty_rules import Sabotage, space_of
from metasched.rules import Choice, Reject, Rule

MATMUL = "matmul:m=8,n=16,k=12"


class Strips(Rule):
    name = "strips"

    def plan(self, sch, block):
        sch.claim(block)

    def tile(self, sch, block):
        size = sch.sample("size", Choice([2, 4]))
        outer, _ = sch.split(sch.loops(block)[0], [None, size])
        if size == 2:
            sch.annotate(outer, "mark", sch.sample("mark", Choice(range(5))))


class Late(Rule):
    name = "late"

    def plan(self, sch, block):
        sch.claim(block)


class Shy(Rule):
    name = "shy"

    def tile(self, sch, block):
        if len(sch.loops(block)) < 99:
            return
        sch.unroll(sch.loops(block)[0])


class Hopeful(Rule):
    name = "hopeful"

    def inline(self, sch, block):
        with contextlib.suppress(Reject):
            sch.compute_inline(block)


class Picky(Rule):
    name = "picky"

    def validate(self, sch):
        if sch.loops(sch.blocks()[0])[1].extent == 4:
            raise Reject("four is too many")


def explained(*rules, n=8):
    result = metasched.sample(MATMUL, n, explain=True, space=space_of(*rules))
    (explanation,) = result.explanations
    return result, explanation


def test_it_tells_who_applied_declined_and_refused():
    result, told = explained(Strips(), Late(), Shy(), Hopeful(), Picky())
    (block,) = told.blocks
    assert list(block.applied) == ["strips"]
    assert block.applied["strips"].actions == ["claim", "split", "annotate"]
    assert told.idle == block.declined
    assert told.idle["late"] == "strips claimed the block first"
    assert re.fullmatch(r"test_explain.py:\d+: if len\(.*\) < 99:", told.idle["shy"])
    assert told.idle["hopeful"].startswith("TVM refused compute_inline")

    (refusal,) = told.refusals
    assert (refusal.by, refusal.reason) == ("picky", "four is too many")
    assert 0 < refusal.samples == result.failures["rejected"] < 8
    assert [(s.site, s.choices, s.default, s.samples) for s in told.sites] == [
        ("b0/strips/size", 2, 2, 8),
        ("b0/strips/mark", 5, 0, result.valid),
    ]
    assert told.size == pytest.approx(5, abs=2)  # Five marks with size 2, and size 4 is refused.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "by", "reason"),
    [("rule-raises", "sabotage", "KeyError"), ("rule-crashes", "crash", "SIGABRT")],
)
def test_it_survives_a_rules_bug(fault, by, reason):
    _, told = explained(Sabotage(faults=(fault,)), Shy(), n=1)
    assert told.refusals[0].by == by
    assert reason in told.refusals[0].reason
    assert (told.size, told.idle["shy"]) == (0, "no sample got as far as its turn")


@pytest.mark.slow
def test_the_command_prints_it(cli):
    text = cli("sample", "dense:m=8,n=32,k=8,act=relu", "-n", 1, "--explain").out
    assert re.search(r"applied +multi-level-tiling +1/1 +claim, split", text)
    assert re.search(r"declined .*winograd", text)
    assert re.search(r"b0/multi-level-tiling/registers +product +\d+ ", text)
    assert re.search(r"size: about [\d.e+]+ valid schedules", text)
    (told,) = cli("sample", MATMUL, "-n", 1, "--explain", "--json").json["explanations"]
    assert told["size"] > 1
