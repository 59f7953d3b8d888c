"""The composition experiment, on timings that a simulated measurer makes up."""

from xml.etree import ElementTree

import pytest

import metasched
from metasched.measure.measurer import LocalMeasurer
from metasched.searching import Store

SMALL = "matmul:m=8,n=16,k=8"
MANIFEST = """
version: 1
rules: [use: winograd, use: multi-level-tiling, use: vectorize]
"""


@pytest.fixture(autouse=True)
def each_rule_halves_the_time(monkeypatch, tmp_path):
    def latency(candidate):
        return 0.5 ** len({step.op for step in candidate.trace.steps} & {"reorder", "vectorize"})

    def collect(measurer, deadline):
        requests, measurer._pending = measurer._pending, []
        return [(request, latency(request.candidate)) for request in requests]

    monkeypatch.setattr(LocalMeasurer, "collect", collect)
    monkeypatch.setattr(LocalMeasurer, "race", lambda _, w, finalists, s: map(latency, finalists))
    (tmp_path / "three.yaml").write_text(MANIFEST)


def test_each_rule_is_credited_with_what_it_adds(cli, tmp_path):
    run = cli("ablate", SMALL, "--space", "three.yaml", "--trials", 3, "--json", "-o", "chart.svg")
    assert [(step["rule"], step["applies"], step["gain"], step["trials"]) for step in run.json] == [
        (None, True, None, 1),
        ("winograd", False, None, 0),
        ("multi-level-tiling", True, 2, 3),
        ("vectorize", True, 2, 3),
    ]
    texts = "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert "+ vectorize" in texts and "2.00x" in texts and "winograd" not in texts


def test_the_table_follows_the_order_asked_for(cli):
    run = cli("ablate", SMALL, "--space", "three.yaml", "--trials", 1, "--order", "vectorize")
    _, bare, first, second, third = run.out.splitlines()
    assert bare.startswith("no rules") and first.startswith("+ vectorize")
    assert second.split() == ["+", "winograd", "does", "not", "apply"]
    assert third.endswith("#" * 30)


def test_bad_input_is_refused_before_any_tuning(cli):
    assert "Did you mean 'vectorize'" in cli("ablate", SMALL, "--order", "vectorise").err
    assert cli("ablate", SMALL, "-o", "no/such/folder.svg").status == 2
    with pytest.raises(metasched.UsageError, match="1 or more"):
        metasched.ablate(SMALL, trials=0)


def test_the_chart_does_not_replace_a_store(cli, tmp_path):
    Store(tmp_path / "kept.db").close()
    outcome = cli("ablate", SMALL, "-o", str(tmp_path / "kept.db"))
    assert "is a database" in outcome.err
    assert "tuning with" not in outcome.err
