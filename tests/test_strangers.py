"""Someone else's store: opening it runs nothing, and building from it brings in no outside code."""

import contextlib
import json
import pickle
import sqlite3
import zlib

import numpy as np
import pytest
from tvm import ir

import metasched
from faulty_rules import Sabotage, _append, _call, space_of
from metasched import Trace, UsageError, testing
from metasched.search.proposer import draw
from metasched.searching import Recipe, Store, Trial

SMALL = "matmul:m=8,n=16,k=8"
READERS = [["records"], ["records", "export"], ["report"], ["show"], ["show", "--asm"]]


def plant(schedule, space="theirs"):
    """Store what `schedule` makes as the fastest record there could be."""
    workload, target = testing.workload(SMALL), testing.target()
    candidate = draw(testing.load_space(schedule), workload, target, Recipe()).candidate
    with contextlib.closing(Store()) as store:
        store.study(workload, target, space).add(Trial(candidate, 1e-12))
    return candidate


def edit(statement, *values):
    with contextlib.closing(sqlite3.connect("records.db")) as database, database:
        database.execute(statement, values)


def packed(data):
    return zlib.compress(json.dumps(data).encode())


def harmless(sch):
    sch.unroll(sch.loops(sch.blocks()[0])[0])


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


SCRIPT = "open('touched', 'w')"
FUNCTION = {"root_index": 0, "nodes": [{"type": "ir.EnvFunc", "data": "ir.ExprUndefined"}]}


def trace_of(op, *args):
    return packed({"format": 1, "steps": [[op, args, None, ""]], "decisions": [], "error": 0})


@pytest.mark.parametrize(
    ("table", "column", "blob"),
    [
        ("trials", "trace", zlib.compress(pickle.dumps(Touch()))),
        ("trials", "trace", trace_of("rewrite", {"ir": SCRIPT})),
        ("trials", "trace", trace_of("rewrite", SCRIPT)),
        ("trials", "trace", trace_of("__init__", SCRIPT)),
        ("trials", "trace", trace_of("func")),
        ("studies", "definition", zlib.compress(pickle.dumps(Touch()))),
        ("studies", "definition", packed({"name": "x", "func": SCRIPT, "constants": []})),
    ],
    ids=range(7),
)
def test_python_in_a_record_is_never_run(cli, tmp_path, table, column, blob):
    plant(harmless)
    edit(f"UPDATE {table} SET {column} = ?", blob)
    merge = ["records", "merge", "records.db", "--db", "mine.db"]
    for command in (*READERS, merge, ["build", SMALL, "-o", "out"]):
        assert cli(*command).status in (0, 2)
    assert not (tmp_path / "touched").exists()


def test_saved_programs_hold_nothing_but_programs():
    for text in (json.dumps(FUNCTION), ir.save_json(ir.IRModule({}))):
        with pytest.raises(UsageError, match="a saved program"):
            Trace.loads(zlib.decompress(trace_of("rewrite", {"ir": text})).decode())


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TRIGGER t AFTER UPDATE ON studies BEGIN DELETE FROM trials; END",
        "CREATE VIEW programs AS WITH RECURSIVE n AS (SELECT 1 UNION ALL SELECT 1 FROM n) "
        "SELECT * FROM n",
    ],
)
def test_triggers_and_views_are_refused(cli, tmp_path, statement):
    plant(harmless)
    edit("DROP TABLE programs")
    edit(statement)
    before = (tmp_path / "records.db").read_bytes()
    for command in (*READERS, ["tune", SMALL]):
        assert "which metasched did not make" in cli(*command).err
    assert (tmp_path / "records.db").read_bytes() == before


def touching(path):
    return lambda sch: _append(sch, _call("creat", str(path), 0o600))


def importing(_):
    return lambda sch: sch.annotate(sch.loops(sch.blocks()[0])[0], "pragma_import_llvm", "x.ll")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [touching, importing])
def test_a_record_that_brings_in_code_is_neither_built_nor_raced(tmp_path, schedule):
    plant(schedule(tmp_path / "touched"), testing.load_space("cpu").key)
    built = metasched.build(SMALL, output=tmp_path / "out")
    assert built.sources == ["defaults"]
    assert "brings in outside code" in built.warnings[0]
    assert metasched.tune(SMALL, trials=3).latency_s > 1e-12
    assert not (tmp_path / "touched").exists()


@pytest.mark.slow
def test_outside_code_that_ones_own_rules_call_is_kept(tmp_path):
    space = space_of(Sabotage(faults=("kernel-dawdles",)))
    own = plant(space, space.key)
    assert metasched.build(SMALL, output=tmp_path / "out", space=space).sources == ["records"]

    # Not even under the fingerprint and the decisions of one's own program can a stranger's pass.
    forged = json.loads(plant(touching(tmp_path / "touched")).trace.dumps())
    forged["decisions"] = json.loads(own.trace.dumps())["decisions"]
    with contextlib.closing(Store()) as store:
        store.execute("UPDATE trials SET trace = ?", (packed(forged),))
    assert metasched.build(SMALL, output=tmp_path / "out", space=space).sources == ["records"]
    metasched.load(tmp_path / "out")(np.ones((8, 8), "f"), np.ones((8, 16), "f"))
    metasched.tune(SMALL, trials=1, space=space)
    assert not (tmp_path / "touched").exists()
