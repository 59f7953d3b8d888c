import contextlib
import dataclasses
import shutil
import sqlite3

import numpy as np
import pytest

import made_up
from metasched import testing
from metasched.searching import Candidate, CostModel, Decision, Store, Trial
from metasched.store import programs
from metasched.store.records import study_summaries
from metasched.store.store import Study
from metasched_report import hindsight
from metasched_report.history import History
from metasched_report.influence import influences

HOSTILE = "</title><img src=x onerror=alert(1)><script>alert(2)</script> {{ 7*7 }} \"é'"


def history_of(db):
    with contextlib.closing(Store(db)) as store:
        studies = study_summaries(store)
        return History.read(store, programs.outline_around(store, studies[0]), studies)


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    db = tmp_path_factory.mktemp("report") / "operator.db"
    workload = dataclasses.replace(testing.workload("matmul:m=8,n=8,k=8"), name=HOSTILE)
    made_up.fill(db, workload, failure=HOSTILE)
    return db


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    db = tmp_path_factory.mktemp("report") / "model.db"
    light = made_up.fill(db, "matmul:m=8,n=8,k=4", noises=range(4))
    heavy = made_up.fill(db, "matmul:m=8,n=8,k=2", noises=range(4))
    tasks = {light.key: ("light", 1), heavy.key: (HOSTILE, 3), "none": ("left out", 1)}
    with contextlib.closing(Store(db)) as store:
        programs.note(programs.Outline("net.onnx", tasks, "cpu"), Study(store, 1))
    return db


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs Chromium")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def visit(browser, cli, tmp_path):
    """Opens a store's report, and afterwards checks that it fetched, ran and broke nothing."""
    page, events = browser.new_page(), []
    for kind in ("request", "dialog", "console", "pageerror"):
        page.on(kind, lambda _, kind=kind: events.append(kind))

    def open_report(db):
        assert cli("report", "-o", "report.html", "--db", db).status == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    assert events == ["request"]
    assert page.locator("img, script").count() == 0
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


@pytest.mark.slow
def test_an_operators_page(visit, operator):
    page = visit(operator)
    assert page.inner_text("h1") == HOSTILE
    assert (page.inner_text("#latency"), page.inner_text("#trials")) == ("1 µs", "34")
    assert page.locator("#convergence circle:not(.gain)").count() == 34
    heights = [dot.bounding_box()["y"] for dot in page.locator("#convergence .gain").all()]
    assert np.diff(heights) == pytest.approx([heights[1] - heights[0]] * 3, abs=1)  # 8, 4, 2, 1
    assert heights[1] > heights[0]
    assert page.locator("#predictions circle").count() == 24
    assert page.locator("#decisions td b").all_inner_texts() == ["size"]
    assert page.locator("#failures code").all_inner_texts() == ["KeyError: 'typo'", HOSTILE]
    assert "sch.split(i, [None, 1])" in page.inner_text(".schedule")


@pytest.mark.slow
def test_a_models_page(visit, model):
    page = visit(model)
    assert (page.inner_text("h1"), page.inner_text("#latency")) == ("net.onnx", "4 µs")
    assert page.locator("#tasks .name").all_inner_texts() == [HOSTILE, "light", "left out"]
    assert page.locator("#tasks .meter").all_inner_texts() == ["75%", "25%"]
    second = page.locator(".schedule").last
    assert not second.is_visible()
    page.get_by_role("link", name="light").click()
    second.wait_for(state="visible")


def test_the_decision_that_sets_the_latency_is_found(operator):
    (task,) = history_of(operator).tasks
    (found,) = influences(task.trials, task.winner)
    assert (found.site, found.best, found.worst) == ("schedule/size", 1, 8)
    assert found.slowdown == pytest.approx(8.035 / 1.035)
    assert 0.9 < found.share < 1


def test_a_site_gets_no_credit_for_the_decision_that_opens_it():
    def trial(latency, **decided):
        decisions = tuple(Decision(site, value, False, 2) for site, value in decided.items())
        return Trial(Candidate("", b"", decisions), latency)

    trials = [trial(1, inner=n % 2, algorithm="fast") for n in range(8)]
    trials += [trial(3, algorithm="slow")] * 8
    assert [found.site for found in influences(trials, trials[0])] == ["algorithm"]


class Oracle(CostModel):
    def __init__(self):
        self.learnt = set()

    def update(self, workload, trials):
        self.learnt.update(trial.candidate for trial in trials)

    def predict(self, workload, candidates):
        assert self.learnt.isdisjoint(candidates)
        return np.array(
            [1 / (c.decisions[1].value + c.decisions[0].value / 100) for c in candidates]
        )


def test_a_trial_is_predicted_before_it_is_learnt(model):
    predictions = hindsight.replay(history_of(model).events, Oracle())
    assert len(predictions) == 8 + 10
    assert [p.latency for p in predictions] == pytest.approx(
        [p.event.trial.latency for p in predictions]
    )
    assert hindsight.rank_correlation(predictions) == pytest.approx(1)


def test_a_workload_picks_its_study_and_failures_alone_make_a_page(cli, tmp_path):
    assert "there is no store" in cli("report").err
    made_up.fill(None, "matmul:m=8,n=8,k=4", noises=[0])
    made_up.fill(None, "matmul:m=8,n=8,k=2", noises=[])
    cli("report")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "<h1>matmul:m=8,n=8,k=2</h1>" in text
    assert "No trial succeeded" in text
    assert "matmul:m=8,n=8,k=4" in text

    cli("report", "matmul:m=8,n=8,k=4")
    assert "k=2" not in (tmp_path / "report.html").read_text("utf-8")
    assert "has no trials of" in cli("report", "matmul:m=8,n=8,k=4", "--const", "b").err
    assert "has no trials of" in cli("report", "--space", "cpu").err


@pytest.mark.parametrize("damage", ["latency = 0", "features = x'01'", "trace = x'01'"])
def test_a_damaged_store_gets_a_message(cli, operator, tmp_path, damage):
    db = shutil.copy(operator, tmp_path / "records.db")
    with contextlib.closing(sqlite3.connect(db)) as database, database:
        database.execute(f"UPDATE trials SET {damage} WHERE id = 3")
    outcome = cli("report")
    assert outcome.status == 2
    assert "records.db" in outcome.err
