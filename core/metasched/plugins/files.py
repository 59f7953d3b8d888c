"""Plugins that are not installed: a file, or a package's folder, named by `--plugin`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace

from metasched.errors import UsageError
from metasched.plugins.hookspecs import hookimpl


@dataclass(frozen=True)
class PluginFile:
    path: Path
    """A module's file, or a package's `__init__.py`."""

    @classmethod
    def at(cls, path: Path) -> "PluginFile":
        file = path / "__init__.py" if path.is_dir() else path
        if not file.is_file():
            raise UsageError(f"--plugin: there is no file {file}.")
        if file.suffix != ".py" or "." in file.stem:
            raise UsageError(f"--plugin: {file} must be named like my_rule.py, with one dot.")
        return cls(file)

    @property
    def name(self) -> str:
        """What it would be called once installed: `metasched_my_rule` is the plugin `my-rule`."""
        return self._root.stem.removeprefix("metasched_").replace("_", "-")

    @property
    def digest(self) -> str:
        sources = sorted(self._root.rglob("*.py")) if self._root.is_dir() else [self.path]
        return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]

    def load(self) -> object:
        """Its hooks. A file that has none registers the rules that it defines."""
        module = self._import()
        members = vars(module)
        if any(key.startswith("metasched_") or _is_hook(members[key]) for key in members):
            return module
        rules = [
            member
            for member in members.values()
            if is_rule(member)
            if member.__module__ == module.__name__ and not member.__name__.startswith("_")
        ]
        if not rules:
            raise UsageError("it defines no subclass of metasched.rules.Rule, and no hook")
        return SimpleNamespace(**members, metasched_rules=hookimpl(lambda: rules))

    @property
    def _root(self) -> Path:
        path = self.path.resolve()
        return path.parent if path.stem == "__init__" else path

    def _import(self) -> ModuleType:
        # Workers import it too, and by name, so its folder stays on the path.
        if (folder := str(self._root.parent)) not in sys.path:
            sys.path.append(folder)
        importlib.invalidate_caches()
        name = self._root.stem
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin or Path(spec.origin).resolve() != self.path.resolve():
            raise UsageError(f"Python already has a module '{name}'. Give yours another name")
        try:
            return importlib.import_module(name)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f"line {f.lineno}: " for f in frames if f.filename == spec.origin]
            raise UsageError(f"{''.join(lines[-1:])}{type(error).__name__}: {error}") from error


def is_rule(member: object) -> bool:
    from metasched.language.rule import Rule  # It imports TVM, which `--help` must not wait for.

    return isinstance(member, type) and issubclass(member, Rule)


def _is_hook(member: object) -> bool:
    return inspect.isfunction(member) and hasattr(member, "metasched_impl")
