"""The whole product, on a real scheduler and real workers."""

import asyncio
import contextlib
import glob
import os
import sqlite3
import time
from functools import partial

import dask
import numpy as np
import psutil
import pytest
import trustme
import tvm_ffi
from distributed import Client
from tvm import tirx

import metasched
from loopback import Loopback, eventually
from metasched import MetaschedError, UsageError
from metasched.rules import Choice, find
from metasched.searching import Bench, ClusterAddress, Deadline, Proposer, Recipe, open_session
from metasched_dask.connection import Connection, sealed
from metasched_dask.drawing import Drawing

WORKLOAD = "matmul:m=16,n=32,k=16"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """One worker as users start it, under a nanny."""
    with contextlib.closing(Loopback(tmp_path_factory.mktemp("plain"))) as cluster:
        cluster.nanny, cluster.worker = cluster.add_worker()
        yield cluster


@pytest.fixture
def laptop(monkeypatch):
    """This process takes itself for another processor, and can neither compile nor run."""
    monkeypatch.setattr("metasched_cpu.hardware.model_name", lambda: "Laptop")
    monkeypatch.setattr("metasched_runtime.host.machine", lambda: "riscv64")
    for method in ("build", "cases", "check", "trial", "race"):
        monkeypatch.setattr(Bench, method, None)


def assert_multiplies(artifact):
    a, b = np.random.default_rng(0).standard_normal((2, 16, 32), np.float32)
    a = np.ascontiguousarray(a[:, :16])
    np.testing.assert_allclose(metasched.load(artifact)(a, b), a @ b, atol=1e-4)


def stored(db):
    with contextlib.closing(sqlite3.connect(db)) as store:
        return store.execute(
            "SELECT count(*) FROM trials WHERE fingerprint != 'untuned'"
        ).fetchone()[0]


@pytest.mark.slow
def test_a_client_that_cannot_run_the_target_tunes_resumes_and_builds(
    plain, cli, laptop, monkeypatch, tmp_path
):
    command = ["tune", WORKLOAD, "--cluster", plain.address, "--json", "-o", "out"]
    first, second = cli(*command, "--trials", 6).json, cli(*command, "--trials", 9).json
    assert (first["trials"], second["trials"], second["reused"]) == (6, 3, 6)
    assert list(first["workers"]) == [plain.worker] and "Laptop" not in first["device"]
    built = cli("build", WORKLOAD, "--cluster", plain.address, "--json", "-o", "built").json
    assert built["sources"] == ["records"] and first["device"].startswith(built["checked_on"])

    monkeypatch.undo()
    assert_multiplies(tmp_path / "out")
    assert_multiplies(tmp_path / "built")
    here = metasched.build(WORKLOAD, output=tmp_path / "here", db=tmp_path / "records.db")
    assert here.sources == ["records"], "the worker is this machine, with all its threads"


@pytest.mark.slow
def test_each_sub_range_of_an_open_size_is_tuned_on_the_worker(
    plain, laptop, monkeypatch, tmp_path
):
    spec, out = "matmul:m=2..64,n=32,k=16", tmp_path / "out"
    result = metasched.tune(spec, cluster=plain.address, trials=4, output=out)
    assert (len(result.traces), result.trials, result.failures) == (2, 4, {})
    monkeypatch.undo()
    assert_multiplies(out)


@pytest.mark.slow
def test_a_model_is_linked_and_checked_on_the_worker(plain, laptop, monkeypatch, tmp_path):
    onnx = pytest.importorskip("onnx")
    weights = np.random.default_rng(0).standard_normal((512, 768), np.float32)  # Over a MiB.
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> net (float[4, 512] x) => (float[4, 768] y) '
        "{ product = MatMul(x, w)  y = Relu(product) }"
    )
    graph.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(graph, tmp_path / "net.onnx")
    result = metasched.tune(
        tmp_path / "net.onnx", cluster=plain.address, trials=3, output=tmp_path / "out"
    )
    assert result.shape_latencies_s and result.relative_error < 1e-5

    monkeypatch.undo()
    x = np.ones((4, 512), np.float32)
    expected = np.maximum(x @ weights, 0)
    np.testing.assert_allclose(metasched.load(result.artifact)(x), expected, atol=1e-3)


def test_bad_kernels_are_caught_and_spare_the_worker(plain):
    def sabotaged(sch):
        output = sch.func.params[-1]
        faults = {
            "none": tirx.Evaluate(0),
            "crash": tirx.Evaluate(tirx.call_extern("int32", "abort")),
            "wrong": tirx.BufferStore(output, tirx.const(0.125, "float32"), [0, 0]),
        }
        *_, last = find(sch.func.body, tirx.For)
        extended = tirx.SeqStmt([last, faults[sch.sample("fault", Choice(list(faults)))]])
        swap = (tirx.For, lambda loop: extended if loop.same_as(last) else loop)
        sch.rewrite(sch.func.with_body(tvm_ffi.structural_map(sch.func.body, swap)))

    result = metasched.tune(WORKLOAD, space=sabotaged, cluster=plain.address, trials=3)
    assert result.failures == {"crash": 1, "wrong": 1}
    assert list(result.workers) == [plain.worker]


def test_a_worker_draws_the_candidates_that_the_client_would(plain, monkeypatch):
    monkeypatch.setattr("metasched_dask.drawing._FED_BY_A_CORE", 0)
    monkeypatch.setattr("metasched_dask.drawing._HEAD_START", 0)
    monkeypatch.setattr("metasched_dask.drawing._EXTRA_SHARE", 100)
    recipes = [Recipe(seed, explore=1.0) for seed in range(8)]

    def drawn(proposer):
        candidates = proposer.propose(recipes, Deadline(time.monotonic() + 90))
        return [c and (c.fingerprint, c.trace.dumps(), c.features.tolist()) for c in candidates]

    address = ClusterAddress(plain.address)
    with open_session(WORKLOAD, {}, cluster=address) as session:
        workload = session.program.tasks[0].workload
        here = drawn(session.proposer(workload))
        monkeypatch.setattr(session.bench.workers, "completed", lambda *_: time.sleep(0.01) or ())
        workers = session.cluster.drawing_workers(session.space)
        there = drawn(Proposer(session.space, workload, session.target, workers))
        assert session.cluster.warnings == []
    assert any(here) and there == here


@pytest.mark.slow
def test_a_seeded_search_is_the_same_whoever_draws(plain, monkeypatch, tmp_path):
    asked, ask = [], Drawing._ask
    monkeypatch.setattr(Drawing, "_ask", lambda *call: asked.append(call) or ask(*call))

    def programs(db):
        metasched.tune(WORKLOAD, cluster=plain.address, strategy="random", trials=7, db=db)
        with contextlib.closing(sqlite3.connect(db)) as store:
            # The untuned program is no draw. Timing decides whether the final stores it.
            return set(store.execute("SELECT fingerprint FROM trials")) - {("untuned",)}

    alone = programs(tmp_path / "alone")
    assert not asked
    monkeypatch.setattr("metasched_dask.drawing._FED_BY_A_CORE", 0)
    monkeypatch.setattr("metasched_dask.drawing._HEAD_START", 0)
    assert programs(tmp_path / "shared") == alone and asked


def test_an_urgent_call_overtakes_those_that_wait_but_not_the_one_that_runs(plain, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"

    def job(name):
        with log.open("a", buffering=1) as file:
            file.write(f"{name} began\n")
            while not gate.exists():
                time.sleep(0.01)
            file.write(f"{name} ended\n")
        return b""

    async def scenario(client):
        def count():
            return client.run(lambda dask_worker: len(dask_worker.state.ready))[plain.worker]

        connection, calls = Connection(plain.address), []
        await connection.open()
        for waiting, name in enumerate(["running", "waiting", "urgent"]):
            call = connection.call(plain.worker, sealed(job, name), name == "urgent")
            calls.append(asyncio.create_task(call))
            await asyncio.to_thread(eventually, lambda n=waiting: log.exists() and count() == n)
        gate.touch()
        await asyncio.gather(*calls)
        await connection.close()

    with Client(plain.address, set_as_default=False) as client:
        asyncio.run(scenario(client))
    order = ["running", "urgent", "waiting"]
    assert log.read_text().splitlines() == [
        f"{n} {did}" for n in order for did in ("began", "ended")
    ]


def test_kernels_are_not_timed_under_the_nannys_settings(plain):
    def environment(bench):
        return dict(os.environ), bench.workers.run(lambda: dict(os.environ), limits)

    limits = metasched.workers.pool.Limits()
    address = ClusterAddress(plain.address)
    with open_session(WORKLOAD, {}, cluster=address) as session:
        in_worker, in_trial = session.cluster.call(environment, 60)
    assert {"OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"} <= in_worker.keys() - in_trial.keys()


def test_the_scheduler_needs_no_metasched_and_workers_keep_nothing(plain):
    def kernels():
        # Path.glob would raise at a folder that the worker has just removed.
        return glob.glob("metasched-*/*/*/*.so", root_dir=plain.folder)  # noqa: PTH207

    held = []
    metasched.tune(
        WORKLOAD, cluster=plain.address, trials=1, on_progress=lambda _: held.extend(kernels())
    )
    with Client(plain.address, set_as_default=False) as client:
        modules = client.run_on_scheduler(lambda: list(__import__("sys").modules))
        eventually(lambda: client.run_on_scheduler(lambda dask_scheduler: not dask_scheduler.tasks))
    assert not [name for name in modules if name.startswith(("tvm", "metasched"))]
    assert held and eventually(lambda: not kernels())


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--threads", 4096], "may use only"), (["--target", "cuda:sm_70"], "GPU")],
)
def test_no_fitting_worker_is_an_error(plain, cli, options, reason):
    outcome = cli("tune", WORKLOAD, "--cluster", plain.address, *options)
    assert outcome.status == 2
    assert "no worker" in outcome.err and plain.worker in outcome.err and reason in outcome.err


def test_another_version_is_an_error(plain, monkeypatch):
    monkeypatch.setattr("metasched.driver.session.versions", lambda _: {"apache-tvm": "0.1"})
    with pytest.raises(UsageError, match=r"apache-tvm is 0\.2\S+ there and 0\.1 here"):
        metasched.tune(WORKLOAD, cluster=plain.address)


@pytest.mark.slow
def test_workers_join_die_and_hang_and_the_scheduler_goes_away(plain, tmp_path):
    """The workers share their cores, so each is a spare until the one before it is lost."""
    db, reported = tmp_path / "db", []
    with contextlib.closing(Loopback(tmp_path)) as cluster:
        with pytest.raises(UsageError, match="the cluster has no workers"):
            metasched.tune(WORKLOAD, cluster=cluster.address)
        workers = [cluster.add_worker("--no-nanny")]

        def replace(ending):
            workers.append(cluster.add_worker("--no-nanny"))
            ending(workers[-2][0])

        def tune(address, trials, events):
            def on_progress(progress):
                reported.append(progress.trials + progress.reused)
                events.pop(reported[-1], lambda: None)()

            return metasched.tune(
                WORKLOAD, cluster=address, trials=trials, db=db, on_progress=on_progress
            )

        events = {1: partial(replace, psutil.Process.suspend)}
        with dask.config.set({"metasched.patience": "5s"}):
            result = tune(cluster.address, 5, events)
        assert (result.trials, result.failures, stored(db)) == (5, {}, 5)
        assert list(result.workers) == [address for _, address in workers]
        assert f"lost the worker {workers[0][1]}: it was silent for 5 s" in result.warnings

        workers[0][0].kill()
        events = {6: partial(replace, psutil.Process.kill), 24: cluster.scheduler.kill}
        with pytest.raises(MetaschedError, match=r"(?s)lost the scheduler.*same command resumes"):
            tune(cluster.address, 5000, events)
    assert stored(db) == reported[-1] >= 24

    before = reported[-1]
    resumed = tune(plain.address, before + 2, {})
    assert (resumed.reused, resumed.trials, stored(db)) == (before, 2, before + 2)


def certificates(folder):
    """The files of a new authority, and of one identity that it has signed."""
    folder.mkdir()
    authority = trustme.CA()
    identity = authority.issue_cert("127.0.0.1")
    files = {"ca": authority.cert_pem, "cert": identity.cert_chain_pems[0]}
    for name, blob in {**files, "key": identity.private_key_pem}.items():
        blob.write_to_path(folder / name)
    return [str(folder / name) for name in ("ca", "cert", "key")]


@pytest.mark.slow
def test_tls(tmp_path):
    ca, cert, key = certificates(tmp_path / "ours")
    _, *stranger = certificates(tmp_path / "theirs")

    def tune(address, cert, key):
        names = [
            f"distributed.comm.tls.{name}" for name in ("ca-file", "client.cert", "client.key")
        ]
        with dask.config.set(dict(zip(names, (ca, cert, key), strict=True))):
            return metasched.tune(WORKLOAD, cluster=address, trials=2, output=tmp_path / "out")

    flags = ["--tls-ca-file", ca, "--tls-cert", cert, "--tls-key", key]
    with contextlib.closing(Loopback(tmp_path, *flags)) as cluster:
        _, worker = cluster.add_worker()
        assert cluster.address.startswith("tls://") and worker.startswith("tls://")
        assert list(tune(cluster.address, cert, key).workers) == [worker]
        with pytest.raises(UsageError, match="cannot connect"):
            tune(cluster.address, *stranger)
        with pytest.raises(UsageError, match="cannot connect"):
            tune(cluster.address.replace("tls:", "tcp:"), cert, key)
    assert_multiplies(tmp_path / "out")
