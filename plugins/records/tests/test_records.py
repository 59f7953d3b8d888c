import contextlib
import csv
import dataclasses
import io
import json
import re
import shutil
import sqlite3

import pytest

import made_up
from metasched import testing
from metasched.searching import Store, Study
from metasched.store.programs import Outline, note
from metasched.store.records import study_summaries

MATMUL = "matmul:m=8,n=8,k=8"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "original.db"
    made_up.fill(path, noises=[1, 2])
    odd = dataclasses.replace(testing.workload("matmul:m=8,n=8,k=4"), name='=cmd|"é",\n\x1b[2J')
    made_up.fill(path, odd, noises=[1])
    return path


@pytest.fixture
def mine(original, tmp_path):
    """The default store."""
    return shutil.copy(original, tmp_path / "records.db")


def counts(cli, *args):
    return [(study["trials"], study["failures"]) for study in cli("records", *args, "--json").json]


def test_the_list(cli, mine):
    assert counts(cli) == counts(cli, "--db", mine, "list") == [(6, 2), (10, 2)]
    _, odd, plain = cli("records").out.splitlines()
    assert r"\n\x1b[2J" in odd
    assert plain.split()[:6] == ["1", MATMUL, "10", "2", "1.01", "us"]


def test_a_missing_store_is_not_created(cli, tmp_path):
    assert cli("records").out == "no records\n"
    assert cli("records", "export").status == cli("records", "--db", "typo.db").status == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("source", ["records.db", "all.jsonl"])
def test_merging_loses_nothing_and_adds_nothing_twice(cli, mine, source):
    cli("records", "export", "-o", "all.jsonl")
    merge = "records", "merge", source, "--db", "team.db", "--json"
    assert cli(*merge).json == {"added": 16, "known": 0}
    assert cli(*merge).json == {"added": 0, "known": 16}
    assert cli("records", "export", "--db", "team.db").out == cli("records", "export").out
    with contextlib.closing(Store("team.db")) as team:
        (best,) = team.best(testing.workload(MATMUL), testing.processor())
    assert best.latency == pytest.approx(1.01e-6)


def test_two_peoples_trials_join_one_study(cli, mine):
    made_up.fill("theirs.db", noises=[0, 1])
    assert cli("records", "merge", "theirs.db", "--json").json == {"added": 6, "known": 4}
    study = cli("records", "--json").json[0]
    assert (study["id"], study["trials"], study["latency_s"]) == (1, 16, 1e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_filtered_export_saved_on_windows_merges(cli, mine, tmp_path, encoding):
    lines = cli("records", "export", "--study", 1).out.splitlines()
    assert json.loads(lines[3])["decisions"] == {"schedule/noise": 1, "schedule/size": 1}
    (tmp_path / "some.jsonl").write_bytes("\r\n\r\n".join(lines[3:5]).encode(encoding))
    assert cli("records", "merge", "some.jsonl", "--db", "team.db", "--json").json["added"] == 2


def test_csv_holds_no_formula(cli, mine, tmp_path):
    cli("records", "export", "-o", "all.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "all.csv").read_text("utf-8"))))
    assert len(rows) == 16
    assert float(rows[0]["latency_s"]) == pytest.approx(8.01e-6)
    assert rows[-1]["name"].startswith('\'=cmd|"é",\n')
    assert "Export it again as JSON Lines" in cli("records", "merge", "all.csv").err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latency_s": -1}, "bad.jsonl:16: .*latency_s"),
        ({"format": 2}, "bad.jsonl:16: .*newer format"),
        ({"trace": "AAAA"}, "bad.jsonl:16: .*trace cannot be read"),
        ({"trace": None}, "bad.jsonl:16: .*needs a cause"),
        ({"space": "new", "definition": "AAAA"}, "is damaged: its workload cannot be read"),
        ({"workload": "another"}, "does not match its key"),
        (None, "bad.jsonl:16: .*Invalid JSON"),
    ],
)
def test_one_damaged_record_merges_nothing(cli, mine, tmp_path, change, message):
    first, *rest = cli("records", "export").out.splitlines()
    damaged = json.dumps(json.loads(first) | change) if change else first[:50]
    (tmp_path / "bad.jsonl").write_text("\n".join([*rest, damaged]))
    Store("team.db").close()
    outcome = cli("records", "merge", "bad.jsonl", "--db", "team.db")
    assert outcome.status == 2
    assert re.search(message, outcome.err)
    assert counts(cli, "--db", "team.db") == []


def test_an_export_never_replaces_a_store(cli, mine):
    assert "is a database" in cli("records", "export", "-o", mine).err
    assert counts(cli) == [(6, 2), (10, 2)]


def test_pruning_keeps_the_winner_of_the_final(cli, mine):
    with contextlib.closing(sqlite3.connect(mine)) as database, database:
        database.execute("UPDATE trials SET standing = NULL WHERE latency < 2e-6")
    prune = "records", "prune", "--keep", 1, "--json"
    assert cli(*prune, "--dry-run").json == {"trials": 14, "studies": 0}
    assert cli(*prune, "--older-than", 1).json == {"trials": 0, "studies": 0}
    assert counts(cli) == [(6, 2), (10, 2)]
    cli(*prune)
    assert counts(cli) == [(1, 0), (1, 0)]
    assert cli("records", "--json").json[0]["latency_s"] == pytest.approx(2.01e-6)


def test_pruning_forgets_a_program_with_the_last_of_its_studies(cli, mine):
    with contextlib.closing(Store(mine)) as store:
        for study in study_summaries(store):
            outline = Outline(str(study.id), {study.workload: ("task", 1)}, "cpu")
            note(outline, Study(store, study.id))
        cli("records", "prune", "--keep", 0, "--study", 2)
        assert store.execute("SELECT name FROM programs") == [("1",)]


def test_pruning_drops_only_the_studies_named(cli, mine):
    assert cli("records", "prune").status == 2
    assert "no study 7" in cli("records", "prune", "--keep", 0, "--study", 7).err
    assert cli("records", "prune", "--keep", 0, "--study", 2, "--json").json["studies"] == 1
    assert counts(cli) == [(10, 2)]
