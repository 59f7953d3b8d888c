"""Finding the installed plugins, and what they register."""

import contextlib
import difflib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from metasched.errors import UsageError, spelling, unknown
from metasched.plugins import hookspecs
from metasched.plugins.files import PluginFile, is_rule
from metasched.plugins.installed import QUICK_PLUGINS, SUGGESTED, entry_points, normalised

if TYPE_CHECKING:
    from metasched.measure.backend import Backend

_HOOKS = {
    "rule": "metasched_rules",
    "intrinsic": "metasched_intrinsics",
    "lowering": "metasched_lowerings",
    "space": "metasched_spaces",
    "join": "metasched_joins",
    "strategy": "metasched_strategies",
    "cost model": "metasched_cost_models",
    "pretrained model": "metasched_pretrained",
    "measurer": "metasched_measurers",
    "cluster": "metasched_clusters",
    "back end": "metasched_backends",
    "reader": "metasched_readers",
    "operator": "metasched_operators",
    "command": "metasched_commands",
}

_LISTS = {"join": "spaces to lists of types", "pretrained model": "names to lists of kinds"}


@dataclass
class Plugin:
    """A plugin that was found, and what it provides. One with an error provides nothing."""

    name: str
    distribution: str
    version: str
    is_installed: bool = True
    """If not, `distribution` is its file and `version` a digest of its source."""
    error: str | None = None
    provides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each kind of thing, such as "rule", those registered by name."""

    @property
    def failure(self) -> str:
        stop = "" if str(self.error).endswith((".", "?")) else "."
        return f"Plugin '{self.name}' ({self.distribution}) did not load: {self.error}{stop}"

    def names(self, kind: str) -> list[str]:
        """The names of the things of this kind that it registers."""
        return list(self.provides.get(kind, {}))


class Registry:
    """Everything that the loaded plugins provide, by kind and name."""

    def __init__(self, disabled: Iterable[str] = ()) -> None:
        self.plugins: list[Plugin] = []
        self.disabled = frozenset(disabled)

    @classmethod
    def discover(
        cls, disabled: Iterable[str] = (), files: Iterable[str | os.PathLike[str]] = ()
    ) -> "Registry":
        """Load each installed plugin on its own, so that a broken one spoils no other.

        Those in `files` were asked for by name, so a fault in one of them raises `UsageError`.
        """
        entries = entry_points()
        installed = {entry.name for entry in entries}
        registry = cls(spelling(name, installed) for name in disabled)
        for name in sorted(registry.disabled - installed):
            raise UsageError(f"--disable-plugin: {unknown('plugin', name, installed)}")
        registry._add_installed(entry for entry in entries if entry.name not in registry.disabled)
        for path in [files] if isinstance(files, str | os.PathLike) else files:
            file = PluginFile.at(Path(path))
            plugin = Plugin(file.name, str(file.path), file.digest, is_installed=False)
            registry.add(plugin, file.load)
            if plugin.error:
                raise UsageError(plugin.failure)
        return registry

    @classmethod
    def quick(cls) -> "Registry":
        """Only the plugins that declare that they load without the compiler."""
        registry = cls()
        registry._add_installed(entry_points(QUICK_PLUGINS))
        return registry

    def _add_installed(self, entries: Iterable[EntryPoint]) -> None:
        for entry in entries:
            assert entry.dist is not None
            self.add(Plugin(entry.name, entry.dist.name, entry.dist.version), entry.load)

    def add(self, plugin: Plugin, load: Callable[[], object]) -> None:
        """Register the hooks of the object that `load` returns, or note why that failed."""
        try:
            if rival := next((p for p in self.plugins if p.name == plugin.name), None):
                raise UsageError(f"{rival.distribution} has already taken the plugin's name")
            with contextlib.redirect_stdout(sys.stderr):  # Results alone go to stdout.
                provides = _collect(load())
            for name in provides.get("command", {}).keys() & self.all("command"):
                del provides["command"][name]  # A hidden command need not cost it its rules.
            for kind, things in provides.items():
                for name in things:
                    if owner := self.owner(kind, name):
                        raise UsageError(f"{owner.distribution} has already taken {kind} '{name}'")
            plugin.provides = provides
        except UsageError as error:
            plugin.error = str(error)
        except (Exception, SystemExit) as error:
            plugin.error = f"{type(error).__name__}: {error}"
        self.plugins.append(plugin)

    def all(self, kind: str) -> dict[str, Any]:
        """Everything of one kind, such as "rule" or "back end", by name."""
        return {
            name: thing
            for plugin in self.plugins
            for name, thing in plugin.provides.get(kind, {}).items()
        }

    def spelling(self, kind: str, name: str) -> str:
        """`name` as it is registered, however it was typed: `Auto_Inline` is `auto-inline`."""
        return spelling(name, self.all(kind))

    def get(self, kind: str, name: str) -> Any:
        """The thing of this kind and name. Raises `UsageError`, with a suggestion, if none."""
        name = self.spelling(kind, name)
        if owner := self.owner(kind, name):
            return owner.provides[kind][name]
        if not self.all(kind):
            for suggestion in entry_points(SUGGESTED):
                if suggestion.name == kind:
                    self.require(suggestion.value)
        raise UsageError(" ".join([unknown(kind, name, self.all(kind)), *self.absences]))

    @property
    def absences(self) -> list[str]:
        """A sentence for each plugin that is disabled or did not load."""
        notes = [f"Plugin '{disabled}' is disabled." for disabled in sorted(self.disabled)]
        return notes + [plugin.failure for plugin in self.plugins if plugin.error]

    @property
    def host(self) -> "Backend":
        """The back end for this machine's processor. Raises `UsageError` if none is loaded."""
        for backend in self.all("back end").values():
            if backend.is_host:
                return backend
        problem = "no back end for this machine's processor is loaded, and every job needs one."
        raise UsageError(" ".join([problem, *self.absences]))

    def pretrained(self, kind: str) -> str | None:
        """The name of the cost model that arrives trained for this kind of target."""
        known = reversed(self.all("pretrained model").items())
        return next((name for name, kinds in known if kind in kinds), None)

    def owner(self, kind: str, name: str) -> Plugin | None:
        """The plugin that registered this thing, if one did."""
        return next((p for p in self.plugins if name in p.provides.get(kind, {})), None)

    def require(self, name: str) -> None:
        """Raise `UsageError`, with the fix, unless the plugin `name` is loaded."""
        plugins = {normalised(plugin.name): plugin for plugin in reversed(self.plugins)}
        plugin = plugins.get(normalised(name))
        if plugin is None:
            if name in self.disabled:
                raise UsageError(f"plugin '{name}' is needed. Drop --disable-plugin {name}.")
            near = difflib.get_close_matches(normalised(name), plugins, n=1, cutoff=0.7)
            hint = f"Did you mean '{near[0]}'? If not, install" if near else "Install"
            raise UsageError(
                f"plugin '{name}' is not installed. {hint} metasched-plugin-{name}; from a "
                f"checkout that holds it, with: pip install ./plugins/{name}"
            )
        if plugin.error:
            raise UsageError(plugin.failure)


def _collect(module: object) -> dict[str, dict[str, Any]]:
    wanted = getattr(module, "METASCHED_API", hookspecs.API_VERSION)
    if wanted != hookspecs.API_VERSION:
        raise UsageError(
            f"it needs plugin API version {wanted!r}, and this metasched has version "
            f"{hookspecs.API_VERSION}. Upgrade the older of the two"
        )
    manager = pluggy.PluginManager("metasched")
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    marked = {hook.name for hook in manager.get_hookcallers(module) or ()}
    functions = {name for name, _ in inspect.getmembers(module, inspect.isroutine)}
    meant = marked | {name for name in functions if name.startswith("metasched_")}
    for name in sorted(meant.difference(_HOOKS.values())):
        raise UsageError(unknown("hook", name, _HOOKS.values()))
    for name in sorted(meant - marked):
        raise UsageError(f"{name} needs the decorator @metasched.hookimpl")
    return {
        kind: _by_name(kind, things)
        for kind, hook in _HOOKS.items()
        for things in getattr(manager.hook, hook)()
    }


def _by_name(kind: str, things: Any) -> dict[str, Any]:
    if not isinstance(things, Iterable) or isinstance(things, str):
        raise UsageError(f"{_HOOKS[kind]} must return a collection, not {things!r}")
    if kind in _LISTS and not (
        isinstance(things, Mapping) and all(map(_are_names, things.values()))
    ):
        raise UsageError(f"{_HOOKS[kind]} must map {_LISTS[kind]}, not {things!r}")
    named: dict[str, Any] = {}
    for thing in things:
        name = thing if isinstance(things, Mapping) else _name(kind, thing)
        if name in named:
            raise UsageError(f"it registers {kind} '{name}' twice")
        named[name] = things[name] if isinstance(things, Mapping) else thing
    return named


def _are_names(names: object) -> bool:
    return (
        isinstance(names, Collection)
        and not isinstance(names, str)
        and all(isinstance(name, str) for name in names)
    )


def _name(kind: str, thing: Any) -> str:
    if kind == "space":
        return Path(thing).stem
    if kind == "rule" and not is_rule(thing):
        raise UsageError(f"metasched_rules must list subclasses of Rule, not {thing!r}")
    if not isinstance(name := getattr(thing, "name", None), str):
        raise UsageError(f"the {kind} {thing!r} needs a `name`")
    return name
