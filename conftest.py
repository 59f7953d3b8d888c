import json
import os
import sys
from dataclasses import dataclass

import pytest

from metasched.cli.main import main
from metasched.driver import advice
from metasched.measure.fence import perturb_heap
from metasched.workers import neighbours
from metasched.workers.forkserver import ForkServer
from metasched_cuda.nvcc import find_nvcc

NVCC = find_nvcc()
CAN_RACE = advice._can_race


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Also run the tests that are marked slow.")


def pytest_configure(config):
    perturb_heap()  # A use of freed memory then fails its test, and not one run in a hundred.
    if not config.option.all and not config.option.markexpr:
        config.option.markexpr = "not slow"


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvcc") and not NVCC:
        pytest.skip("needs nvcc")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("nvcc") and NVCC:
        report.outcome, report.longrepr = "failed", f"skipped despite {NVCC}: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def warm_workers():
    """One fork server for all tests, so that each need not wait for its import of TVM."""
    with ForkServer.shared():
        yield


def use_store_in(folder, patch):
    patch.setenv("METASCHED_DB", str(folder / "records.db"))
    patch.setenv("METASCHED_CACHE", str(folder / "cache"))


@pytest.fixture(autouse=True)
def private_store(tmp_path, monkeypatch):
    use_store_in(tmp_path, monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def private_host(tmp_path_factory):
    """Tests neither queue behind the machine's other tuners, nor mind its other processes.

    Fixtures that several tests share are made before `private_store`, so they get a store here.
    """
    with pytest.MonkeyPatch.context() as patch:
        use_store_in(tmp_path_factory.mktemp("store"), patch)
        patch.setenv("METASCHED_TURNS", str(tmp_path_factory.mktemp("turns")))
        patch.setattr(neighbours, "NOISY_SHARE", 1.0)
        yield


@pytest.fixture(scope="session", autouse=True)
def repeatable_builds():
    """What a test or a shared fixture builds must not depend on the outcome of a race."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(advice, "_can_race", lambda _: False)
        yield


@pytest.fixture
def racing_builds(monkeypatch):
    """Lets `build` race the trained model's favourites, as it does for users."""
    monkeypatch.setattr(advice, "_can_race", CAN_RACE)


@pytest.fixture
def without_nvcc(monkeypatch):
    """Hide nvcc, which takes seconds for each program. The emulator still checks them."""
    monkeypatch.setattr("metasched_cuda.nvcc.find_nvcc", lambda: None)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main([str(arg) for arg in args])
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a one-file distribution, as far as entry points can tell."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    modules = []

    def install(name, source, distribution=None):
        distribution = distribution or f"acme-{name}"
        module = distribution.replace("-", "_")
        info = site / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n"
        )
        (info / "entry_points.txt").write_text(f"[metasched]\n{name} = {module}\n")
        (site / f"{module}.py").write_text(source)
        modules.append(module)
        monkeypatch.syspath_prepend(site)  # Also clears the import system's caches.

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def forget_drafts(tmp_path, monkeypatch):
    """Unloads the modules that `--plugin` imported from the test's folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
