"""The whole contract between metasched and its plugins.

A plugin is a module named by an entry point in the `metasched` group. It implements any of these
hooks under `@metasched.hookimpl`. Hooks only register things: order comes from the manifest.
Keep the module quick to import, and import heavy libraries where they are used.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import click

    from metasched.cost.model import CostModel
    from metasched.ir.staging import Lowering
    from metasched.language.primitives import Intrinsics
    from metasched.language.rule import Rule
    from metasched.measure.backend import Backend
    from metasched.measure.cluster import ClusterFactory
    from metasched.measure.measurer import MeasurerFactory
    from metasched.plugins.reader import Reader
    from metasched.search.strategy import StrategyFactory

API_VERSION = 1
"""A plugin may state the version it was written for, as `METASCHED_API = 1`."""

hookspec = pluggy.HookspecMarker("metasched")
hookimpl = pluggy.HookimplMarker("metasched")
"""The decorator that marks a plugin's function as the implementation of a hook."""


@hookspec
def metasched_rules() -> Iterable[type[Rule]]:
    """Rules, for manifests to `use` by name. A validator is a rule that joins `validate`."""
    raise NotImplementedError


@hookspec
def metasched_intrinsics() -> Intrinsics:
    """Intrinsics for `Schedule.tensorize`, named `PLUGIN.NAME`. Each is built on first use."""
    raise NotImplementedError


@hookspec
def metasched_lowerings() -> Mapping[str, Lowering]:
    """Passes that back ends run as they lower a program, in the order of their names."""
    raise NotImplementedError


@hookspec
def metasched_spaces() -> Iterable[Path]:
    """Manifest files. `--space` and `extends` know each by its file name, less the suffix."""
    raise NotImplementedError


@hookspec
def metasched_joins() -> Mapping[str, Collection[str]]:
    """Spaces, by name, whose rules join the default space that they extend.

    Each has the element types of the programs that it is for, or none if it is for all.
    """
    raise NotImplementedError


@hookspec
def metasched_strategies() -> Mapping[str, StrategyFactory]:
    """Search strategies, for `--strategy`."""
    raise NotImplementedError


@hookspec
def metasched_cost_models() -> Mapping[str, Callable[[], CostModel]]:
    """Cost models, for `--cost-model`."""
    raise NotImplementedError


@hookspec
def metasched_pretrained() -> Mapping[str, Collection[str]]:
    """Cost models that need no trials, by name, each with the kinds of target that it knows.

    The last such model for a target is its default, and `build` races its favourites.
    """
    raise NotImplementedError


@hookspec
def metasched_measurers() -> Mapping[str, MeasurerFactory]:
    """Measurers, for `--measurer`."""
    raise NotImplementedError


@hookspec
def metasched_clusters() -> Mapping[str, ClusterFactory]:
    """Ways to measure on other machines, by the schemes of the `--cluster` addresses they serve."""
    raise NotImplementedError


@hookspec
def metasched_backends() -> Iterable[Backend]:
    """Back ends, each for the targets that begin with its name."""
    raise NotImplementedError


@hookspec
def metasched_readers() -> Iterable[Reader]:
    """Readers, which turn the WORKLOAD argument into a program."""
    raise NotImplementedError


@hookspec
def metasched_operators() -> Mapping[str, Callable[..., object]]:
    """Converters for models' operators, by names such as `mylib.swish` or ONNX's `Det`."""
    raise NotImplementedError


@hookspec
def metasched_commands() -> Iterable[click.Command]:
    """Further subcommands of `metasched`.

    A plugin that imports no compiler can be named in the `metasched.commands` group of entry
    points too. Its commands are then listed by `--help`, and start without loading other plugins.
    """
    raise NotImplementedError
