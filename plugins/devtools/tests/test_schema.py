from pathlib import Path

import jsonschema
import pytest
import yaml

ROOT = Path(__file__).parents[3]

ODD_OPTIONS = """
import enum, socket, metasched

class Colour(enum.Enum):
    RED = "red"

class Painted(metasched.rules.Rule):
    name = "painted"
    colour: Colour

class Wired(metasched.rules.Rule):
    name = "wired"
    link: socket.socket = None

@metasched.hookimpl
def metasched_rules():
    return [Painted, Wired]
"""


def validator(cli):
    schema = cli("schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_it_accepts_what_loads_and_refuses_what_does_not(cli):
    checker = validator(cli)
    for path in ROOT.glob("spaces/*.yaml"):
        checker.validate(yaml.safe_load(path.read_text()))
    checker.validate(yaml.safe_load(cli("spaces", "cpu").out))
    checker.validate({"version": 1, "x-mine": 1, "rules": [{"use": "unroll", "with": None}]})
    for entry in [
        {"use": "unrol"},
        {"use": "unroll", "with": {"max_body": 4}},
        {"use": "unroll", "with": {"max_bodies": 0}},
        {"use": "unroll", "remove": "unroll"},
        {"use": "unroll", "before": "vectorize", "after": "vectorize"},
        {},
    ]:
        assert not checker.is_valid({"version": 1, "rules": [entry]}), entry


def test_a_strangers_rules_join_it_and_an_impossible_one_is_named(cli, install_plugin, tmp_path):
    install_plugin("odd", ODD_OPTIONS)
    checker = validator(cli)
    for colour, is_valid in (("red", True), ("blue", False)):
        entry = {"use": "painted", "with": {"colour": colour}}
        assert checker.is_valid({"version": 1, "rules": [entry]}) == is_valid
    reference = cli("schema", "--markdown")
    assert "| `colour` | `red` | required |" in reference.out
    assert "'wired' (acme-odd)" in reference.err

    (tmp_path / "space.yaml").write_text("version: 1\nrules: [{use: wired}]")
    outcome = cli("spaces", "space.yaml")
    assert outcome.status == 2
    assert "space.yaml:2: rule 'wired'" in outcome.err


def test_the_reference_is_current(cli):
    installed = {plugin["name"] for plugin in cli("plugins", "--json").json}
    if installed != {"builtin", *(path.parent.name for path in ROOT.glob("plugins/*/*.toml"))}:
        pytest.skip("needs just this checkout's plugins")
    assert cli("schema", "--markdown").out == (ROOT / "docs/rules.md").read_text("utf-8"), (
        "run: metasched schema --markdown > docs/rules.md"
    )
