import os
import sys

import pytest

import metasched


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder to copy from, with the store and the artifact of a short tuning."""
    folder = tmp_path_factory.mktemp("tuned")
    out, db = folder / "out", folder / "records.db"
    metasched.tune("matmul:m=16,n=32,k=16", trials=4, output=out, db=db)
    return folder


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
