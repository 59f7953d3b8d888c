"""A cost model that arrives trained, and the command that trains it.

`metasched --help` imports this module, so neither it nor the command's module may import TVM.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from metasched import hookimpl

from .command import train

if TYPE_CHECKING:
    from metasched.searching import CostModel

METASCHED_API = 1


def _trained_model() -> CostModel:
    from .model import TrainedModel

    return TrainedModel()


@hookimpl
def metasched_cost_models() -> dict[str, Callable[[], CostModel]]:
    return {"trained": _trained_model}


@hookimpl
def metasched_pretrained() -> dict[str, list[str]]:
    return {"trained": ["cpu"]}


@hookimpl
def metasched_commands() -> list[click.Command]:
    return [train]
