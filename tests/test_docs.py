"""The manual's Python and YAML run. Its shell commands do so in CI, through .ci/run-page."""

import re
import runpy
from pathlib import Path

import pytest

from metasched import testing

ROOT = Path(__file__).parents[1]
PAGES = ["commands", "concepts", "dotprod", "from-tvm", "plugins", "spaces"]


def examples(language):
    return [
        pytest.param(source, id=page)
        for page in PAGES
        for source in re.findall(
            rf"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL
        )
    ]


@pytest.mark.parametrize("source", examples("python"))
def test_python_examples(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in source
    (tmp_path / "example.py").write_text(source)
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.parametrize("manifest", examples("yaml"))
def test_manifests(manifest, tmp_path):
    (tmp_path / "space.yaml").write_text(manifest)
    assert testing.draw("matmul:m=32,n=32,k=32", str(tmp_path / "space.yaml")).trace().steps


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, f"{page}: {link}#{anchor}"
