"""CUDA support for metasched: a back end, an emulator that runs on the CPU, and the last rules."""

import click

from metasched import hookimpl
from metasched.backends import Backend
from metasched.rules import Rule

from .backend import CudaBackend
from .binding import BindThreads
from .bundle.command import bundle
from .fetch_ahead import FetchAhead
from .limits import GpuLimits
from .unroll import GpuUnroll

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [FetchAhead, BindThreads, GpuUnroll, GpuLimits]


@hookimpl
def metasched_backends() -> list[Backend]:
    return [CudaBackend()]


@hookimpl
def metasched_commands() -> list[click.Command]:
    return [bundle]
