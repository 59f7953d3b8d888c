"""The kit catches each fault that it is there for."""

import os
import random
from typing import Annotated

import pytest
from pydantic import Field

from faulty_rules import Miscompile, space_of
from metasched import testing
from metasched.rules import Choice, Rule

MATMUL = "matmul:m=8,n=16,k=12"


def rule_that(phase, action):
    return type("Flawed", (Rule,), {"name": "flawed", phase: lambda self, *args: action(*args)})()


def split(sch, block, size=2):
    sch.split(sch.loops(block)[0], [None, size])


class Stuck(Choice):
    def neighbours(self, value):
        return [value]


class BadDefault(Rule):
    name = "bad-default"
    size: Annotated[int, Field(ge=1)] = 0

    def tile(self, sch, block):
        split(sch, block)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            rule_that("tile", lambda sch, b: sch.annotate(b, "luck", random.getrandbits(30))),
            "same seed made another program",
        ),
        (rule_that("tile", lambda sch, b: sch.annotate(b, "pid", os.getpid())), "another process"),
        (
            rule_that("tile", lambda sch, b: sch._tvm.unroll(sch.loops(b)[0].rv)),
            "with no primitive",
        ),
        (
            rule_that("tile", lambda sch, b: (sch._tvm.unroll(sch.loops(b)[1].rv), split(sch, b))),
            "replays to another program",
        ),
        (rule_that("plan", split), "changed the program in its plan phase"),
        (rule_that("tile", lambda sch, b: sch.sample("x", Stuck([1, 2]))), "left it as it was"),
        (rule_that("tiel", split), "joins no phase"),
        (BadDefault(), "options of 'bad-default' do not validate"),
        (Miscompile(how="idle-lanes"), "wrong"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flawed_rule_fails(rule, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_conforms(MATMUL, space_of(rule), samples=1)


def test_a_rule_that_never_applies_does_not_pass_for_sound():
    idle = space_of(rule_that("tile", lambda sch, block: None))
    with pytest.raises(AssertionError, match="'flawed' did nothing"):
        testing.assert_conforms(MATMUL, idle, applies="flawed", samples=1)
    testing.assert_declines("flawed", MATMUL, idle)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda sch, block: sch.claim(block), "claim"),
        (lambda sch, block: sch.sample("early", Choice([1, 2])), "early"),
        (lambda sch, block: sch.info(block).axes, "AttributeError"),
    ],
)
def test_half_a_decline_fails(action, message):
    with pytest.raises(AssertionError, match=f"did not decline.*{message}"):
        testing.assert_declines("flawed", space=space_of(rule_that("plan", action)))


def test_every_rule_for_processors_declines_what_it_cannot_understand():
    space = testing.load_space("cpu")
    for rule in space.rules:
        testing.assert_declines(rule.name, space=space, samples=1)
    testing.assert_conforms(testing.opaque_workload(), samples=1)
