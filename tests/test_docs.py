"""The manual's examples run."""

import re
import runpy
from pathlib import Path

import pytest

from metasched import testing

ROOT = Path(__file__).parents[1]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/commands.md", "docs/plugins.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source,) = examples(page, "python")
    assert "assert" in source
    (tmp_path / "example.py").write_text(source)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize("manifest", examples("docs/spaces.md", "yaml"), ids=["own", "extending"])
def test_manifests(manifest, tmp_path):
    (tmp_path / "space.yaml").write_text(manifest)
    assert testing.draw("matmul:m=32,n=32,k=32", str(tmp_path / "space.yaml")).trace().steps


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page}: {link}"
