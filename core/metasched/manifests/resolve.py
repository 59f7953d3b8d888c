"""From a manifest, and those that it extends, to a space of configured rules."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import pydantic

from metasched.errors import UsageError, unknown
from metasched.language.rule import Rule
from metasched.manifests.handwritten import ScheduleFunction, space_of
from metasched.manifests.manifest import MAX_ANCESTORS, Location, ManifestFile, RuleEntry
from metasched.plugins.registry import Registry
from metasched.space.space import Space

SpaceLike: TypeAlias = str | os.PathLike[str] | Space | ScheduleFunction
"""Any form of space: a name, a manifest's path, a `Space`, or a function that schedules."""
Lineage: TypeAlias = dict[Path, ManifestFile]
"""Manifests in the order in which they apply, by their real paths."""


def load_space(space: SpaceLike, registry: Registry, target: str = "host") -> Space:
    """The space that any form stands for. A function is taken to be for that kind of `target`."""
    if callable(space):
        space = space_of(space, target_kind(target, registry))
    elif not isinstance(space, Space):
        space = resolve(
            lineage(space if isinstance(space, str) else Path(space), registry), registry
        )
    library = {**registry.all("rule"), **space.library}
    for rule in space.rules:
        for name in sorted(set(rule.calls).difference(library, (x.name for x in space.rules))):
            problem = (
                f"rule '{rule.name}' calls the rule '{name}', which no loaded plugin provides."
            )
            raise UsageError(" ".join([problem, *registry.absences]))
    owners = [plugin for rule in space.rules if (plugin := registry.owner("rule", rule.name))]
    drafts = sorted({plugin.version for plugin in owners if not plugin.is_installed})
    return dataclasses.replace(
        space,
        library=library,
        intrinsics={**registry.all("intrinsic"), **space.intrinsics},
        revision=space.revision or "".join(drafts),
        versions={plugin.name: plugin.version for plugin in owners if plugin.is_installed},
    )


def target_kind(text: str, registry: Registry) -> str:
    """The name of the back end that `text` stands for, if there is one."""
    name = registry.spelling("back end", text)
    return registry.host.name if name.strip().lower() in ("host", "native") else name


def _locate(name_or_file: str | Path, folder: Path, registry: Registry) -> Path:
    path = Path(name_or_file)
    if isinstance(name_or_file, str) and name_or_file in registry.all("space"):
        return Path(registry.get("space", name_or_file))
    if path.suffix in (".yaml", ".yml") or len(path.parts) > 1 or (folder / path).is_file():
        return folder / path
    return Path(registry.get("space", str(name_or_file)))


def lineage(name_or_file: str | Path, registry: Registry) -> Lineage:
    """A manifest after all those that it extends."""
    path, files = _locate(name_or_file, Path(), registry), list[ManifestFile]()
    while True:
        files.insert(0, file := ManifestFile.read(path))
        if not (parent := file.parse().extends):
            return {each.path.resolve(): each for each in files}
        with _blame(file, ("extends",)):
            path = _locate(parent, path.parent, registry)
            if not path.is_file():
                raise UsageError(f"there is no file {path} to extend.")
            chain = [each.path for each in reversed(files)]
            if any(path.samefile(link) for link in chain):
                cycle = " -> ".join(link.name for link in (*chain, path))
                raise UsageError(f"'extends' goes in a circle: {cycle}. Break it.")
            if len(chain) > MAX_ANCESTORS:
                raise UsageError(f"a chain of 'extends' may be at most {MAX_ANCESTORS} long.")


def resolve(files: Lineage, registry: Registry) -> Space:
    """Each manifest edits what those before it have made."""
    space = None
    for file in files.values():
        space = _edited(space, file, registry)
    assert space is not None
    return space


def _edited(parent: Space | None, file: ManifestFile, registry: Registry) -> Space:
    manifest, path = file.parse(), file.path
    target = manifest.target and target_kind(manifest.target, registry)
    parent = parent or Space(path.stem, target or registry.host.name, ())
    for position, plugin in enumerate(manifest.requires):
        with _blame(file, ("requires", position)):
            registry.require(plugin)
    if target:
        with _blame(file, ("target",)):
            if ":" in target:
                raise UsageError(
                    f"a space is for a kind of target. Write '{target.partition(':')[0]}' here, "
                    f"and give --target {target}."
                )
            registry.get("back end", target)

    rules = list(parent.rules)
    used: set[str] = set()
    for position, written in enumerate(manifest.rules):
        entry = _respelt(written, registry)
        if entry.use in used:
            raise file.error(("rules", position), f"rule '{entry.use}' is used twice. Keep one.")
        used.add(entry.use or "")
        _apply(entry, rules, registry, file, ("rules", position))
    return Space(
        name=manifest.name or path.stem,
        target=target or parent.target,
        rules=tuple(rules),
        description=manifest.description,
    )


def _respelt(entry: RuleEntry, registry: Registry) -> RuleEntry:
    names = entry.model_dump(exclude={"options"}, exclude_none=True)
    return entry.model_copy(update={key: registry.spelling("rule", names[key]) for key in names})


def _apply(
    entry: RuleEntry, rules: list[Rule], registry: Registry, file: ManifestFile, location: Location
) -> None:
    def position_of(key: str) -> int:
        names = [rule.name for rule in rules]
        if getattr(entry, key) not in names:
            problem = unknown("rule in this space", getattr(entry, key), names)
            raise file.error((*location, key), problem)
        return names.index(getattr(entry, key))

    if entry.use is None:
        del rules[position_of("remove")]
        return
    with _blame(file, (*location, "use")):
        rule_class = registry.get("rule", entry.use)
    position, options = len(rules), entry.options
    if any(rule.name == entry.use for rule in rules):
        position = position_of("use")
        options = rules.pop(position).options() | options
    if entry.before or entry.after:
        position = position_of("before") if entry.before else position_of("after") + 1
    try:
        with _blame(file, (*location, "use")):
            rules.insert(position, rule_class.configure(options))
    except pydantic.ValidationError as error:
        known = [field.name for field in dataclasses.fields(rule_class)]
        raise file.invalid((*location, "with"), error, f"{entry.use} option", known) from None
    for key, value in rules[position].options().items():
        if isinstance(options.get(key), bool) and not isinstance(value, bool):  # Pydantic gives 1.
            problem = f"{entry.use} option '{key}' takes a number, not yes or no."
            raise file.error((*location, "with", key), problem)


@contextlib.contextmanager
def _blame(file: ManifestFile, location: Location) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise file.error(location, str(error)) from None
