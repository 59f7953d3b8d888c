"""Discovery, and each interface that a plugin can supply."""

import sys
from pathlib import Path

import numpy as np
import pytest

import metasched
from metasched import UsageError, testing
from metasched.plugins.registry import Registry

RULE = """
import metasched
class Mine(metasched.rules.Rule):
    name = "{rule}"
@metasched.hookimpl
def {hook}():
    return [Mine]
"""
SOUND = RULE.format(rule="mine", hook="metasched_rules")


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        (RULE.format(rule="mine", hook="metasched_rule"), "Did you mean 'metasched_rules'"),
        (RULE.format(rule="unroll", hook="metasched_rules"), "already taken rule 'unroll'"),
        (SOUND + "METASCHED_API = 2", "API version 2"),
        (SOUND.replace("@metasched.hookimpl", ""), "needs the decorator @metasched.hookimpl"),
        (SOUND.replace("[Mine]", "Mine"), "must return a collection"),
        (SOUND.replace("[Mine]", "[Mine()]"), "must list subclasses of Rule"),
        (SOUND.replace("[Mine]", "[Mine, Mine]"), "registers rule 'mine' twice"),
        (SOUND.replace("name =", "nmae ="), "needs a `name`"),
    ],
)
def test_a_broken_plugin_breaks_only_the_spaces_that_need_it(install_plugin, source, error):
    install_plugin("aaa", source)
    registry = Registry.discover()
    with pytest.raises(UsageError, match=f"'aaa' \\(acme-aaa\\) did not load: .*{error}"):
        registry.require("aaa")
    assert testing.load_space("cpu").rules


def test_a_stranger_cannot_take_a_plugins_name(install_plugin):
    install_plugin("tile", SOUND, distribution="acme-tile")
    registry = Registry.discover()
    assert registry.get("rule", "multi-level-tiling")
    assert "already taken" in next(
        p.error for p in registry.plugins if p.distribution == "acme-tile"
    )


def test_a_command_whose_name_is_taken_is_hidden_and_its_plugin_still_loads(install_plugin):
    command = """
import click
@metasched.hookimpl
def metasched_commands():
    return [click.Command("show")]
"""
    install_plugin("aaa", SOUND + command)
    registry = Registry.discover()
    assert registry.owner("rule", "mine").name == "aaa"
    assert registry.owner("command", "show").name == "inspect"


def test_what_a_plugin_prints_stays_out_of_the_results(install_plugin, cli):
    install_plugin("chatty", SOUND + "print('hello')")
    outcome = cli("plugins", "--json")
    assert ["mine"] in [plugin["rules"] for plugin in outcome.json]
    assert "hello" in outcome.err


EVERYTHING = """
import click, numpy, metasched
from tvm import ir, te

calls = []

class Backwards(metasched.searching.Strategy):
    def propose(self, count):
        drawn = self.state.take_random(count)
        self.state.model.predict(self.state.workload, drawn)
        return drawn[::-1]

class Indifferent(metasched.searching.CostModel):
    def update(self, workload, trials):
        calls.extend("update" for _ in trials)
    def predict(self, workload, candidates):
        calls.append("predict")
        return numpy.zeros(len(candidates))

class Pair(metasched.backends.Reader):
    "Two tasks. The program is the first, as if it called the second three times too."
    name = example = "pair"
    def accepts(self, spec):
        return spec == "pair"
    def read(self, spec, constants):
        from metasched.backends import Call, Model, Program, Task, Variant
        from metasched.testing import workload
        first, second = workload("matmul:m=8,n=32,k=8"), workload("matmul:m=16,n=32,k=8")
        tasks = Task(first), Task(second, weight=3)
        a, b = numpy.eye(8, dtype="f"), numpy.ones((8, 32), "f")
        calls, examples = (Call(0, ("a", "b", "c")),), ({"a": a, "b": b, "c": b},)
        model = Model((Variant(first.arguments, calls, examples),), {}, "", 0)
        return Program("pair", tasks, model)

@click.command()
def greet():
    click.echo("hello")

@metasched.hookimpl
def metasched_strategies():
    return {"backwards": Backwards}
@metasched.hookimpl
def metasched_cost_models():
    return {"indifferent": Indifferent}
@metasched.hookimpl
def metasched_readers():
    return [Pair()]
@metasched.hookimpl
def metasched_commands():
    return [greet]
"""


def test_a_plugins_strategy_model_reader_and_command(install_plugin, cli):
    install_plugin("everything", EVERYTHING)
    result = metasched.tune(
        "pair", trials=5, strategy="backwards", cost_model="indifferent", output="out"
    )

    calls = sys.modules["acme_everything"].calls
    assert (result.trials, calls.count("update"), len(result.traces)) == (5, 5, 2)
    assert "predict" in calls
    a, b = np.ones((8, 8), "f"), np.ones((8, 32), "f")
    np.testing.assert_array_equal(metasched.load("out")(a, b), a @ b)
    assert cli("greet").out == "hello\n"


def test_a_plugins_reader_comes_before_the_built_in_ones(install_plugin):
    source = """
import metasched
from metasched import testing

class Taker(metasched.backends.Reader):
    name, example = "taker", "einsum:mine"

    def accepts(self, spec):
        return spec == self.example

    def read(self, spec, constants):
        return metasched.backends.Program.of(testing.opaque_workload())

@metasched.hookimpl
def metasched_readers():
    return [Taker()]
"""
    install_plugin("taker", source)
    assert testing.workload("einsum:mine").name == "running sum"


@pytest.mark.slow
def test_trials_of_a_plugins_older_version_are_built_from_and_not_resumed(install_plugin, cli):
    install_plugin("mine", SOUND)
    spec, space = "matmul:m=8,n=16,k=8", Path("mine.yaml")
    space.write_text("version: 1\nextends: cpu\nrules: [{use: mine}]")
    unaffected = testing.load_space("cpu").key
    metasched.tune(spec, trials=1, space=space)
    (metadata,) = Path().glob("site/*/METADATA")
    metadata.write_text(metadata.read_text().replace("1.2", "1.3"))
    assert testing.load_space("cpu").key == unaffected
    assert cli("report", "--space", space).status == 0
    assert metasched.build(spec, output="out", space=space).sources == ["records"]
    assert metasched.tune(spec, trials=1, space=space).reused == 0


def test_a_workload_that_needs_a_disabled_plugin_says_so(cli):
    outcome = cli("sample", "matmul:m=8,n=8,k=8", "--disable-plugin", "catalogue")
    assert outcome.status == 2
    assert "Plugin 'catalogue' is disabled" in outcome.err


def test_the_listing_says_which_plugin_provides_a_reader_or_a_command():
    registry = Registry.discover()
    owners = {name: registry.owner("reader", name).name for name in ("paper", "script")}
    owners |= {
        name: registry.owner("command", name).name for name in Registry.quick().all("command")
    }
    assert owners == {
        "paper": "catalogue",
        "script": "catalogue",
        "records": "records",
        "train": "trained",
        **dict.fromkeys(("show", "tasks", "plugins", "spaces", "doctor"), "inspect"),
        **dict.fromkeys(("report", "ablate"), "report"),
        **dict.fromkeys(("sample", "new-plugin", "schema"), "devtools"),
    }


def test_a_cluster_with_no_plugin_names_the_one_to_install():
    with pytest.raises(UsageError, match="Install metasched-plugin-dask"):
        Registry().get("cluster", "tcp")
