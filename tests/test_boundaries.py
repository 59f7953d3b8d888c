"""What import-linter, whose contracts are in pyproject.toml, cannot see."""

import ast
import re
from pathlib import Path

import pytest

import metasched
from metasched.commands import Registry

ROOT = Path(__file__).parents[1]
ROOMS = ["rules", "searching", "backends", "commands", "sizes", "runtime", "sessions"]


@pytest.mark.parametrize("word", ["dask", "catalogue"])
def test_the_core_never_names(word):
    files = [path for path in ROOT.glob("core/**/*.*") if path.is_file() and path.suffix != ".pyc"]
    assert len(files) > 50
    assert [path for path in files if word in f"{path.name} {path.read_text()}".lower()] == []


def imported_by(path):
    """The modules, or for `metasched` itself the names in it."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "metasched":
            yield from (f"metasched.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_plugins_use_only_the_public_api():
    public = {"metasched", *(f"metasched.{name}" for name in metasched.__all__)}
    used = {
        (name, path)
        for path in ROOT.glob("plugins/*/metasched_*/**/*.py")
        for name in imported_by(path)
        if name.startswith("metasched")
    }
    assert used and [(name, path) for name, path in used if name not in public] == []


def test_the_core_and_the_runtime_import_no_plugin():
    paths = [*ROOT.glob("core/**/*.py*"), *ROOT.glob("runtime/metasched_runtime/**/*.py")]
    names = {x.partition(".")[0] for p in paths if p.suffix != ".pyc" for x in imported_by(p)}
    assert {name for name in names if "metasched" in name} == {"metasched", "metasched_runtime"}


def test_a_rule_declares_the_rules_that_it_calls():
    for plugin in Registry.discover().plugins:
        source = "".join(x.read_text() for x in ROOT.glob(f"plugins/{plugin.name}/meta*/**/*.py"))
        called, optional = (
            set(re.findall(rf'sch\.{method}\(\s*"(.*?)"', source))
            for method in ("rule", "has_rule")
        )
        rules = plugin.provides.get("rule", {}).values()
        assert called - optional == {name for rule in rules for name in rule.calls}


def test_the_examples_use_only_the_public_api():
    source = "".join(path.read_text() for path in ROOT.glob("examples/*.py"))
    imported = set(re.findall(r"(?:from|import) metasched\.(\w+)", source))
    assert imported and imported <= set(ROOMS)


def test_a_public_name_has_one_room_and_hides_no_module():
    names = [name for room in ROOMS for name in getattr(metasched, room).__all__]
    assert len(names) == len(set(names))
    # lazy_loader keeps what a room has imported in `metasched`, beside its modules.
    assert set(names).isdisjoint(path.stem for path in ROOT.glob("core/metasched/*"))
