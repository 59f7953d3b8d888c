from pathlib import Path

import pytest

from metasched import UsageError, testing


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, name="space.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return testing.load_space(str(tmp_path / name))

    return write_and_load


def names(space):
    return [rule.name for rule in space.rules]


BASE = """version: 1
name: my-cpu
target: cpu
requires: [inline, tile, vectorize]
rules:
  - use: auto-inline
  - use: multi-level-tiling
    with: {structure: SSRSRS, spread: 2}
  - use: vectorize
"""


def test_a_small_space_works(load):
    testing.assert_conforms("conv2d:h=8,w=8,ci=4,co=16,k=3,pad=1", load(BASE), samples=2)


def test_extends_inserts_configures_moves_and_removes(load):
    load(BASE, "base.yaml")
    space = load("""version: 1
extends: base.yaml
rules:
  - {use: unroll, after: vectorize}
  - {use: parallelize, before: vectorize}
  - {use: multi-level-tiling, with: {structure: SRS}}
  - {remove: auto-inline}
""")
    assert names(space) == ["multi-level-tiling", "parallelize", "vectorize", "unroll"]
    assert (space.rules[0].structure, space.rules[0].spread) == ("SRS", 2)
    moved = load("version: 1\nextends: cpu\nrules: [{use: unroll, before: auto-inline}]")
    assert names(moved).index("unroll") + 1 == names(moved).index("auto-inline")


def test_the_key_follows_rules_and_options_and_not_the_name(load):
    key = load(BASE).key
    assert load(BASE.replace("my-cpu", "other")).key == key
    assert load(BASE.replace("spread: 2", "spread: 3")).key != key


def test_a_resolved_space_is_a_manifest_for_the_same_space(cli, load):
    assert load(cli("spaces", "cpu").out).key == testing.load_space("cpu").key


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + BASE.encode(),
        BASE.replace("\n", "\r\n"),
        BASE.encode("utf-16"),
        BASE.replace("spread: 2", 'spread: "2"').replace("version: 1", "version: '1'"),
        b"\xfe\xff" + BASE.encode("utf-16-be"),
        "x-tiles: &tiles {spread: 2}\n" + BASE.replace("{structure: SSRSRS, spread: 2}", "*tiles"),
        f"---\n{BASE}description:\n...\n",
        BASE + "    with:  # 設定なし\n",
        BASE.replace("{structure: SSRSRS,", "{<<: &shared {structure: SSRSRS},"),
    ],
)
def test_a_manifest_as_people_save_it(load, saved):
    assert load(saved).key == load(BASE).key


def test_a_leading_zero_is_not_octal(load):
    space = load("version: 1\nrules: [{use: unroll, with: {max_bodies: 064}}]")
    assert space.rules[0].max_bodies == 64


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1: a manifest is a mapping"),
        ("rules: []", "'version' is missing"),
        ("version: 2", ":1: .*version 1, not 2"),
        ("version: 1\nrule: []", ":2: unknown key 'rule'. Did you mean 'rules'"),
        ("version: 1\nname: a\nname: b", ":3: the key 'name' appears twice"),
        ("version: 1\nrules:\n- unroll", ":3: write an entry as '- use: RULE'"),
        ("version: 1\nrules:\n- usee: unroll", ":3: unknown key 'usee'"),
        ("version: 1\nrules:\n- use: unroll\n- use: unroll", ":4: .*used twice"),
        ("version: 1\nrules:\n- remove: unroll", ":3: unknown rule in this space 'unroll'"),
        ("version: 1\nrules:\n- {use: unroll, after: x}", ":3: unknown rule in this space 'x'"),
        (BASE.replace("SSRSRS", "RRS"), ":8: .*'structure'.*pattern.*'RRS'"),
        (BASE.replace("spread: 2", "spread: -1"), ":8: .*'spread'.*greater than 0"),
        (BASE.replace("spread: 2", "ragged: perhaps"), ":8: .*'ragged'.*boolean"),
        (BASE.replace("spread: 2", "spread: yes"), ":8: .*'spread' takes a number"),
        (BASE.replace("spread: 2", "spread: 2,5"), ":8: .*Line 8 has a comma in a number"),
        (BASE.replace("spread: 2", "spread:2"), ":8: .*Line 8 lacks a space after a colon"),
        (BASE.replace("name: ", "name:\xa0"), ":3: .*Line 2 has a no-break"),
        (BASE.replace("  - use: v", "\t- use: v"), ":9: .*Line 9 has a tab"),
        (f"```yaml\n{BASE}```", ":1: .*Markdown code fence"),
        (f"{BASE}---\n{BASE}", ":10: .*expected a single document"),
        ("version: 1\nrequires: [vectorise]", ":2: .*Did you mean 'vectorize'"),
        ("version: 1\ntarget: cpus", ":2: .*Did you mean 'cpu'"),
        ("version: 1\nextends: space.yaml", ":2: 'extends' goes in a circle"),
        ("version: 1\nextends: gone.yaml", ":2: there is no file"),
        ("version: 1\nname: !!python/object/apply:os.getpid []", ":2: this is not valid YAML"),
        (b"version: 1\n# caf\xe9 au lait", "Save it as UTF-8"),
        (BOMB, "may expand to at most"),
        ("a: &a [*a]", "nesting may be at most"),
        ("a: " + "[" * 5000, "nesting may be at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_line_and_the_cause(load, text, message):
    with pytest.raises(UsageError, match=f"space.yaml.*{message}|space.yaml{message}"):
        load(text)


@pytest.mark.parametrize("target", ["CPU", "Cpu", "' cpu '", '"\uff43pu"', "host"])
def test_names_are_read_however_they_are_typed(load, target):
    typed = BASE.replace("target: cpu", f"target: {target}").replace("inline,", "Inline,")
    typed = typed.replace("auto-inline", "Auto_Inline").replace("multi-level-", "Multi Level ")
    assert load(typed).as_manifest() == load(BASE).as_manifest()
    shorter = load("version: 1\nextends: CPU\nrules: [{remove: HOIST_INIT}]")
    assert names(shorter) == [x for x in names(testing.load_space("cpu")) if x != "hoist-init"]


def test_a_manifest_names_no_architecture(load):
    with pytest.raises(
        UsageError, match=r"yaml:3: .*Write 'cuda' here, and give --target cuda:sm_90"
    ):
        load(BASE.replace("target: cpu", "target: cuda:sm_90"))


def test_targets_are_read_however_they_are_typed():
    for meant, *typed in [
        ("host", "CPU", "Host", "native", "cpu:Native"),
        ("cpu:skylake-avx512", "CPU:Skylake_AVX512", "cpu: skylake-avx512"),
        ("cpu:x86-64-v3", "cpu:x86_64_v3"),
        ("cuda:sm_90", "CUDA:SM_90", "cuda:sm90", "cuda:90", "cuda:9.0"),
    ]:
        assert set(map(testing.target, typed)) == {testing.target(meant)}


def test_a_rule_that_calls_a_missing_one_says_so(cli):
    Path("mine.yaml").write_text("{version: 1, rules: [{use: use-dot-product}]}")
    outcome = cli("sample", "matmul:m=8,n=8,k=8", "--space=mine.yaml", "--disable-plugin=tile")
    assert outcome.status == 2
    assert "'use-dot-product' calls the rule 'multi-level-tiling'" in outcome.err
    assert "Plugin 'tile' is disabled" in outcome.err
