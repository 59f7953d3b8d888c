"""Stores and artifacts that are corrupt, or of a newer format: a message, and nothing changed."""

import contextlib
import json
import random
import shutil
import sqlite3
import zlib

import pytest

import metasched
from metasched import ArtifactError

SMALL = "matmul:m=16,n=32,k=16"
PAGE = 4096
READERS = [["build", SMALL, "-o", "new"], ["show"], ["report"], ["records", "export"]]
WRITERS = [["tune", SMALL, "--trials", 5], ["records", "prune", "--keep", 1]]


@pytest.fixture
def db(tuned, tmp_path):
    return shutil.copy(tuned / "records.db", tmp_path / "records.db")


@pytest.fixture
def out(tuned, tmp_path):
    return shutil.copytree(tuned / "out", tmp_path / "out")


def edit(db, statement, *values):
    with contextlib.closing(sqlite3.connect(db)) as database, database:
        database.execute(statement, values)


def assert_refused(cli, db, commands, message):
    before = db.read_bytes()
    for command in commands:
        outcome = cli(*command)
        assert outcome.status == 2, command
        assert "records.db" in outcome.err and message in outcome.err, command
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:PAGE] + bytes(len(data) - PAGE), "damaged"),
        (lambda data: data.replace(b"CREATE TABLE trials", b"CREATE TA\xffLE trials"), "store"),
        (lambda data: data.replace(b"\n", b"\r\n"), "damaged"),
        (lambda data: random.Random(0).randbytes(len(data)), "is not a"),
        (lambda data: data[:63] + b"\2" + data[64:], "Upgrade"),
    ],
    ids=["cut short", "zeroed", "schema", "sent as text", "noise", "newer"],
)
def test_a_damaged_file(cli, db, damage, message):
    db.write_bytes(damage(db.read_bytes()))
    merge = ["records", "merge", db, "--db", "other.db"]
    assert_refused(cli, db, [*READERS, *WRITERS, ["records"], merge], message)


def test_no_damaged_page_is_written_around(cli, db):
    whole = db.read_bytes()
    for start in range(PAGE, len(whole), PAGE):
        db.write_bytes(whole[:start] + b"\xa5" * PAGE + whole[start + PAGE :])
        assert_refused(cli, db, WRITERS, "damaged")


@pytest.mark.parametrize(
    ("change", "value"),
    [
        ("trace = ?", b"\1"),
        ("trace = ?", None),
        ("trace = ?", "text"),
        ("trace = ?", zlib.compress(b"[]")),
        ("trace = ?", zlib.compress(b"[" * 100_000)),
        ("trace = ?", zlib.compress(bytes(65 << 20), 1)),
        ("features = ?", b"\1"),
        ("latency = ?1, standing = ?1", "fast"),
        ("latency = ?1, standing = ?1", -1.0),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_damaged_record_is_named_and_can_be_pruned(cli, db, change, value):
    edit(db, f"UPDATE trials SET {change}", value)
    assert_refused(cli, db, READERS[:3], "damaged record")
    assert "damaged record" in cli(*WRITERS[0]).err
    assert cli("records").status == cli("records", "prune", "--keep", 0, "--study", 1).status == 0
    assert cli("records").out == "no records\n"


def test_a_study_that_is_pruned_under_a_tuner_gets_no_stray_trials(cli):
    def prune(progress):
        if progress.trials == 1:
            cli("records", "prune", "--keep", 0)

    with pytest.raises(metasched.StoreError, match="pruned while"):
        metasched.tune(SMALL, trials=4, on_progress=prune)


def test_no_changed_byte_of_an_artifact_goes_unnoticed(out):
    manifest, rng = out / "metasched.json", random.Random(0)
    intact = json.loads(manifest.read_text())
    for path in (manifest, *out.glob("*-*")):
        whole = path.read_bytes()
        for position in rng.sample(range(len(whole)), 300 if path == manifest else 5):
            path.write_bytes(
                whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
            )
            try:
                metasched.load(out)
            except ArtifactError:
                continue
            assert path == manifest
            read = json.loads(path.read_text())
            changed = {key for key in intact if read.get(key) != intact[key]}
            assert changed <= {"name", "notes", "companions"}
        path.write_bytes(whole)


@pytest.mark.parametrize("command", ["tune", "build"])
def test_an_artifact_of_a_newer_format_is_not_replaced(cli, out, command):
    (out / "metasched.json").write_text('{"format": 4}')
    before = {path: path.read_bytes() for path in out.iterdir()}
    outcome = cli(command, SMALL, "-o", out)
    assert outcome.status == 2 and "format 4" in outcome.err
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_damaged_artifact_can_be_built_again(out, db):
    (out / "metasched.json").write_text("{")
    next(out.glob("*.so")).write_bytes(b"")
    metasched.build(SMALL, output=out)
    assert metasched.load(out).name == SMALL
    assert len(list(out.iterdir())) == 6
