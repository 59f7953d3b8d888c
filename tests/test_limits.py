"""The limits that docs/limits.md states: what is within each works, and what is past is refused."""

import contextlib
import sqlite3

import pytest
from tvm import te

import metasched
from metasched import UsageError, Workload, testing
from metasched.ir import limits
from metasched.manifests import manifest
from metasched.searching import Store

SMALL = "matmul:m=16,n=32,k=16"


def chain(stages):
    first = last = te.placeholder((8,), name="x")
    for number in range(stages):
        last = te.compute((8,), lambda i: last[i] + 1, name=f"s{number}")  # noqa: B023
    return [first, last]


def test_the_count_of_blocks(monkeypatch):
    assert Workload.of(chain(limits.MAX_BLOCKS))
    func = te.create_prim_func(chain(limits.MAX_BLOCKS + 1))
    monkeypatch.delattr(te, "create_prim_func")  # Tensors are refused without that work.
    for definition in (func, chain(2000)):
        with pytest.raises(UsageError, match="more than 1024 blocks"):
            Workload.of(definition)


def test_the_bytes_of_tensors(cli):
    def copy(elements):
        x = te.placeholder((elements >> 20, 1 << 20), "int8", name="x")
        return [x, te.compute(x.shape, lambda i, j: x[i, j])]

    assert Workload.of(copy(limits.MAX_TENSOR_BYTES // 2))
    with pytest.raises(UsageError, match="limit for one operator is 64 GiB"):
        Workload.of(copy(limits.MAX_TENSOR_BYTES // 2 + (1 << 20)))
    for size in (1 << 20, 1 << 31, 1 << 40, 1 << 70):
        outcome = cli("tune", f"matmul:m={size},n={size},k=2")
        assert outcome.status == 2 and outcome.err.count("\n") == 1


def test_tensors_that_this_machine_could_not_check(cli, monkeypatch):
    monkeypatch.setattr("metasched.driver.session._COPIES_IN_A_CHECK", 1 << 40)
    assert "this process may use" in cli("tune", SMALL).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * manifest.MAX_BYTES, "at most 256 KiB"),
        ("name: " + "[" * 100_000, "at most 32 deep"),
        ("name:\n" + "- " * 100_000, "at most 32 deep"),
        ("name: [" + "1," * 100_000 + "]", "at most 20000 values"),
        (f"x-a: &a {'a' * 100_000}\nname: [{'*a,' * 10_000}]", "expand to at most 256 KiB"),
        (
            "x-0: &0 {k: v}\n"
            + "".join(f"x-{n + 1}: &{n + 1} {{<<: [*{n}, *{n}, *{n}]}}\n" for n in range(14)),
            "at most 20000 values",
        ),
        ("name: " + "9" * 100_000, "space.yaml"),
    ],
    ids=["bytes", "brackets", "dashes", "values", "long aliases", "merged aliases", "digits"],
)
def test_a_manifest_past_a_limit(tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(f"version: 1\n{text}")
    with pytest.raises(UsageError, match=message):
        testing.load_space(str(tmp_path / "space.yaml"))


def test_a_chain_of_manifests(tmp_path):
    (tmp_path / "0.yaml").write_text("version: 1")
    for number in range(manifest.MAX_ANCESTORS + 1):
        (tmp_path / f"{number + 1}.yaml").write_text(f"version: 1\nextends: {number}.yaml")
    assert testing.load_space(str(tmp_path / "32.yaml")).name == "32"
    with pytest.raises(UsageError, match="at most 32 long"):
        testing.load_space(str(tmp_path / "33.yaml"))


def test_build_reads_no_more_of_a_large_store_than_of_a_small_one(tmp_path, monkeypatch):
    metasched.tune(SMALL, trials=2)
    steps, connect = [], sqlite3.connect

    def counting(*args, **options):
        connection = connect(*args, **options)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    def steps_of_build(copies):
        with contextlib.closing(Store()) as store, store.transaction():
            numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?)"
            store.execute(
                f"{numbers} INSERT INTO studies SELECT NULL, hex(randomblob(8)), target, space, "
                "name, x'', used, family, extents FROM n, studies WHERE id = 1",
                (copies,),
            )
            for study in ("1", "i + 1"):  # Ever faster, which is the worst order for a scan.
                store.execute(
                    f"{numbers} INSERT INTO trials SELECT NULL, {study}, hex(randomblob(8)), "
                    "trace, features, 1.0 / i, NULL, NULL, 1.0 / i, 0 FROM n, trials WHERE id = 1",
                    (copies,),
                )
        steps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", counting)
            assert metasched.build(SMALL, output=tmp_path / "out").sources == ["records"]
        return len(steps)

    assert steps_of_build(10) == steps_of_build(5000) > 0
