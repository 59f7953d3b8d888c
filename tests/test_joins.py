"""Spaces that join a target's default one."""

import pytest

from metasched import testing
from metasched.commands import Registry, load_space
from metasched.manifests.default import default_space

PLUGIN = """
from pathlib import Path
import metasched

class Mine(metasched.rules.Rule):
    name = "{name}"

    def finish(self, sch, block):
        pass

@metasched.hookimpl
def metasched_rules():
    return [Mine]

@metasched.hookimpl
def metasched_spaces():
    return [Path(r"{manifest}")]

@metasched.hookimpl
def metasched_joins():
    return {joins}
"""


@pytest.fixture
def joining(install_plugin, tmp_path):
    def install(name, manifest, dtypes=()):
        (path := tmp_path / f"{name}.yaml").write_text(f"version: 1\n{manifest}")
        install_plugin(name, PLUGIN.format(name=name, manifest=path, joins={name: dtypes}))

    return install


def names(space):
    return [rule.name for rule in space.rules]


def added(target, dtypes=(), disabled=()):
    registry = Registry.discover(disabled)
    own = names(load_space(target, registry))
    return [name for name in names(default_space(target, registry, dtypes)) if name not in own]


def test_every_space_that_fits_joins():
    assert added("cpu", ["float32"]) == []
    assert added("cpu", ["uint32", "bfloat16"]) == ["use-low-bit", "use-dot-product"]
    assert added("cpu", ["uint32", "int8"], ["dotprod"]) == ["use-low-bit"]
    assert "use-tensor-core" in added("cuda") and not added("cuda", disabled=["tensorcore"])


@pytest.mark.parametrize(
    ("target", "dtype", "space"),
    [
        ("cpu", "int8", "cpu-dotprod"),
        ("cpu", "uint32", "cpu-lowbit"),
        ("cuda", "float16", "cuda-tensorcore"),
    ],
)
def test_a_lone_join_shares_the_records_of_its_space(target, dtype, space):
    assert default_space(target, Registry.discover(), [dtype]).key == testing.load_space(space).key


def test_installing_a_plugin_is_enough_and_changes_no_explicit_space(joining, cli):
    key = testing.load_space("cpu").key
    joining("mine", "extends: cpu\nrules: [{use: mine, before: unroll}]")
    joining("yours", "extends: mine\nrules: [{use: yours, after: mine}]", ["int8"])
    rules = names(default_space("cpu", Registry.discover(), ["int8"]))
    assert rules[rules.index("mine") :][:3] == ["mine", "yours", "unroll"]
    assert added("cpu") == ["mine"] and "mine" not in added("cuda")
    assert testing.load_space("cpu").key == key
    assert "yours, from the plugin yours, joins cpu for programs with int8." in cli("spaces").out
    assert "# With no --space, mine joins it for every program." in cli("spaces", "cpu").out
    (row,) = (row for row in cli("spaces", "--json").json if row["name"] == "mine")
    assert row["join"]["target"] == "cpu"


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        ("rules: [{use: broken}]", "must extend 'cpu'"),
        ("extends: cpu\nrules: [{use: broken, after: nothing}]", "unknown rule in this space"),
        ("extends: cpu\nrules: [{use: broken, after: winograd}]", "'winograd'"),
    ],
)
def test_a_space_that_cannot_join_is_left_out_with_a_warning(joining, manifest, problem):
    joining("apt", "extends: cpu\nrules: [{use: apt}, {remove: winograd}]")
    joining("broken", manifest)
    with pytest.warns(UserWarning, match=f"plugin 'broken' is left out: .*{problem}"):
        assert added("cpu") == ["apt"]


def test_types_must_be_a_list(joining):
    joining("mine", "extends: cpu", "int8")
    (plugin,) = (plugin for plugin in Registry.discover().plugins if plugin.name == "mine")
    assert "lists of types" in plugin.error


def test_a_default_manifest_may_still_prefer_others(tmp_path):
    manifests = {
        "base": "rules: [{use: unroll}]\nprefer: {int8: a, uint8: b, bool: missing, float16: own}",
        "a": "extends: base\nrules: [{use: vectorize}]",
        "b": "extends: base\nrules: [{use: parallelize}]",
        "own": "rules: [{use: auto-inline}]",
    }
    registry = Registry.discover()
    for name, text in manifests.items():
        (path := tmp_path / f"{name}.yaml").write_text(f"version: 1\n{text}")
        registry.owner("space", "cpu").provides["space"][name] = path
    composed = default_space("base", registry, ["int8", "uint8", "bool"])
    assert names(composed) == ["unroll", "vectorize", "parallelize"]
    assert names(default_space("base", registry, ["float16"])) == ["auto-inline"]
