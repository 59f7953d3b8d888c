"""Rules before they are installed: a single file, or a bare function."""

import runpy

import pytest

import metasched
from metasched import testing
from metasched.rules import Choice

pytestmark = pytest.mark.usefixtures("forget_drafts")

MATMUL = "matmul:m=8,n=16,k=12"

STRIPS = """
import functools, metasched

@functools.cache
def sizes():
    return [2, 4]

class Strips(metasched.rules.Rule):
    name = "strips"

    def tile(self, sch, block):
        sch.split(sch.loops(block)[0], [None, sch.sample("size", metasched.rules.Choice(sizes()))])
"""


def test_a_files_rule_joins_the_default_space(cli, tmp_path):
    (tmp_path / "draft.py").write_text(STRIPS)
    outcome = cli("sample", "einsum:i->i:i=64", "-n", 1, "--plugin", "draft.py", "-o", "drawn")
    assert outcome.status == 0
    schedule = (tmp_path / "drawn/sample_000.py").read_text()
    assert "# strips" in schedule
    assert "# vectorize" in schedule


def test_editing_the_file_starts_a_new_search(cli, tmp_path):
    (tmp_path / "space.yaml").write_text("version: 1\nrequires: [draft]\nrules: [{use: strips}]")

    def reused(source):
        (tmp_path / "draft.py").write_text(source)
        args = "--plugin", "draft.py", "--space", "space.yaml", "--trials", 1, "--json"
        return cli("tune", MATMUL, *args).json["reused"]

    assert [reused(STRIPS), reused(STRIPS), reused(STRIPS.replace("[2, 4]", "[8]"))] == [0, 1, 0]


@pytest.mark.parametrize(
    ("file", "source", "message"),
    [
        ("gone.py", None, "there is no file gone.py"),
        ("draft.txt", STRIPS, "named like my_rule.py"),
        ("draft.py", "x = 1\n1 / 0", "(draft.py) did not load: line 2: ZeroDivisionError"),
        ("draft.py", "def f(:", "SyntaxError"),
        ("draft.py", "x = 1", "no subclass of metasched.rules.Rule"),
        ("random.py", STRIPS, "already has a module 'random'"),
        ("draft.py", STRIPS.replace('"strips"', '"unroll"'), "already taken rule 'unroll'"),
        ("draft.py", STRIPS + "    size: int\n", "cannot run on its defaults (size: Field req"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_one_message(cli, tmp_path, file, source, message):
    if source:
        (tmp_path / file).write_text(source)
    outcome = cli("sample", MATMUL, "--plugin", file)
    assert outcome.status == 2
    assert message in outcome.err


def strips_of(sizes):
    def schedule(sch):
        (block,) = sch.blocks()
        sch.split(sch.loops(block)[1], [None, sch.sample("size", Choice(sizes))])

    return schedule


def test_a_function_is_a_space_of_its_own():
    first = metasched.tune(MATMUL, space=strips_of([2, 4, 8]), trials=9)
    assert (first.trials, first.failures) == (3, {})
    assert metasched.tune(MATMUL, space=strips_of([2, 4, 8]), trials=3).reused == 3
    assert metasched.tune(MATMUL, space=strips_of([16]), trials=1).reused == 0


def test_a_shown_schedule_is_a_space_too(tmp_path):
    drawn = testing.draw(MATMUL)
    (tmp_path / "shown.py").write_text(metasched.as_python(drawn.trace()))
    schedule = runpy.run_path(str(tmp_path / "shown.py"))["schedule"]
    assert metasched.sample(MATMUL, 1, check=True, space=schedule).correct == 1
