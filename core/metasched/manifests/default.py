"""A target's default space: the manifest of its name, with the spaces that plugins join to it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import pydantic

from metasched.errors import UsageError
from metasched.language.rule import Rule
from metasched.manifests.resolve import Lineage, lineage, load_space, resolve
from metasched.plugins.registry import Registry
from metasched.space.space import Space


@dataclass(frozen=True)
class Join:
    """A space that a plugin adds to a target's default one."""

    space: str
    plugin: str
    dtypes: tuple[str, ...]
    """It joins for programs that have a tensor of one of these types. With none, for all."""
    target: str | None
    """The kind of target. None if the space does not load."""
    error: str | None
    """Why it cannot join."""


def joins(registry: Registry) -> list[Join]:
    """All that the plugins have asked for, in the order in which they apply."""
    found = []
    for plugin in registry.plugins:
        for name, dtypes in plugin.provides.get("join", {}).items():
            target = error = None
            try:
                files = lineage(name, registry)
                target = resolve(files, registry).target
                if not lineage(target, registry).keys() <= files.keys():
                    error = f"it must extend '{target}'."
            except UsageError as problem:
                error = str(problem)
            found.append(Join(name, plugin.name, tuple(dtypes), target, error))
    return found


def default_space(target: str, registry: Registry, dtypes: Collection[str] = ()) -> Space:
    """For a kind of target, and a program whose tensors have these types.

    Rules from `--plugin` files come first in it.
    """
    files = _with_preferred(lineage(target, registry), registry, dtypes)
    space, names = resolve(files, registry), list[str]()
    for join in joins(registry):
        is_wanted = not join.dtypes or not set(join.dtypes).isdisjoint(dtypes)
        if is_wanted and join.target in (target, None):
            try:
                if join.error:
                    raise UsageError(join.error)
                more = files | lineage(join.space, registry)
                space, files, names = resolve(more, registry), more, [*names, join.space]
            except UsageError as error:  # One broken plugin spoils no other.
                problem = f"the space '{join.space}' of plugin '{join.plugin}' is left out: {error}"
                warnings.warn(f"metasched: {problem}", stacklevel=1)
    rules = *_drafts(space, registry), *space.rules
    space = dataclasses.replace(space, name="+".join(names) or space.name, rules=rules)
    return load_space(space, registry)


def _with_preferred(base: Lineage, registry: Registry, dtypes: Collection[str]) -> Lineage:
    """A manifest's `prefer` joins spaces too. One that does not extend it takes its place."""
    files = base
    for dtype, name in list(base.values())[-1].parse().prefer.items():
        if dtype in dtypes:
            with contextlib.suppress(UsageError):  # A plugin that it requires is missing.
                theirs = lineage(name, registry)
                more = files | theirs if base.keys() <= theirs.keys() else theirs
                resolve(more, registry)
                if more is theirs:
                    return theirs if files is base else files
                files = more
    return files


def _drafts(space: Space, registry: Registry) -> list[Rule]:
    return [
        _with_defaults(rule_class)
        for plugin in registry.plugins
        if not plugin.is_installed
        for name, rule_class in plugin.provides.get("rule", {}).items()
        if name not in (rule.name for rule in space.rules)
    ]


def _with_defaults(rule_class: type[Rule]) -> Rule:
    try:
        return rule_class.configure({})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise UsageError(
            f"rule '{rule_class.name}' cannot run on its defaults "
            f"({': '.join([*map(str, problem['loc']), problem['msg']])}). "
            "Give --space a manifest that sets its options."
        ) from None
