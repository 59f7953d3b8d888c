"""Rules before they are installed: a new package, a single file, a bare function."""

import runpy
import sys

import pytest

import metasched
from metasched import Choice, testing

MATMUL = "matmul:m=8,n=16,k=12"

STRIPS = """
import functools, metasched

@functools.cache
def sizes():
    return [2, 4]

class Strips(metasched.Rule):
    name = "strips"

    def tile(self, sch, block):
        sch.split(sch.loops(block)[0], [None, sch.sample("size", metasched.Choice(sizes()))])
"""


@pytest.fixture(autouse=True)
def forget_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("name", ["my-rule", "none"])
def test_a_new_plugin_works_as_it_stands(cli, tmp_path, name):
    folder = tmp_path / cli("new-plugin", name, "--json").json["folder"]
    (package,) = folder.glob("metasched_*")
    assert f'{name} = "{package.name}"' in (folder / "pyproject.toml").read_text()
    args = "matmul:m=24,n=64,k=256", "--plugin", package, "--space", name
    assert cli("build", *args, "-o", "out", "--json").json["sources"] == ["defaults"]
    assert f"# {name}\n" in cli("show", "out").out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("My Rule", "cannot name a plugin"),
        ("../up", "cannot name a plugin"),
        ("tile", "already uses the name"),
        ("unroll", "already uses the name"),
        ("cpu", "already uses the name"),
        ("old", "already exists"),
    ],
)
def test_a_bad_name_writes_nothing(cli, tmp_path, name, message):
    (tmp_path / "metasched-plugin-old").mkdir()
    outcome = cli("new-plugin", name)
    assert outcome.status == 2
    assert message in outcome.err
    assert [path.name for path in tmp_path.rglob("*")] == ["metasched-plugin-old"]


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
        ("draft.py", "x = 1", "no subclass of metasched.Rule"),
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
