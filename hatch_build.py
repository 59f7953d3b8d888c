"""Puts the plugins in `plugins/` into the wheel, so that one install gives a working tuner.

A plugin stays out with `carried = false` under `[tool.metasched]` in its pyproject.toml. One that
is installed as its own distribution takes the place of the carried copy.
"""

import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).parent
CARRIED = "_metasched_carried"
NativeLibrary = runpy.run_path(str(ROOT / "runtime" / "hatch_build.py"))["NativeLibrary"]


def plugins(*, carried: bool) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in sorted(ROOT.glob("plugins/*/pyproject.toml")):
        settings = load_toml(str(path))
        if settings.get("tool", {}).get("metasched", {}).get("carried", True) == carried:
            yield path.parent, settings["project"]


class Metadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        groups = metadata["entry-points"] = self.config["entry-points"]
        for _, project in plugins(carried=True):
            for group, modules in project["entry-points"].items():
                groups.setdefault(group, {}).update(
                    {name: f"{CARRIED}.{module}" for name, module in modules.items()}
                )
        if not (ROOT / "PKG-INFO").exists():  # A clone, and no unpacked sdist.
            others = [f"{x['name']} @ {folder.as_uri()}" for folder, x in plugins(carried=False)]
            metadata["optional-dependencies"]["all"] = ["metasched[onnx]", *others]


class Files(NativeLibrary):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":  # A release must not point into the clone that made it.
            self.metadata.core.optional_dependencies.pop("all", None)
            return
        super().initialize(version, build_data)
        packages = [x for folder, _ in plugins(carried=True) for x in folder.glob("metasched_*")]
        files = {str(path): f"{CARRIED}/{path.name}" for path in (ROOT / "spaces", *packages)}
        build_data["force_include"] |= files


def get_build_hook() -> type[Files]:
    return Files
