"""Options and start-up that the commands share."""

import importlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from metasched.workers.forkserver import ForkServer
from metasched.workers.scratch import as_temporary_folder
from metasched_runtime.quick_import import without_torch

if TYPE_CHECKING:
    from metasched.plugins.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

WORKLOAD_HELP = """\b
WORKLOAD is one of:
  matmul:m=1024,n=1024,k=1024                 an operator, by name
  paper:C2D                                   one of the MetaSchedule paper's
  'einsum:bik,bkj->bij:b=12,i=128,j=128,k=64'
  ops.py:my_op                                a PrimFunc or TE tensors of your own
  model.onnx, model.pt2                       a whole model
"""
"""The forms of the WORKLOAD argument, for a command's epilog."""
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


class Duration(click.ParamType):  # type: ignore[type-arg]
    """The type of an option such as `--time 1h30m`. Its value is in seconds."""

    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        part = r"(\d+\.?\d*|\.\d+)\s*(ms|min|s|m|h|$)"
        text = str(value).strip().lower()
        seconds = sum(float(n) * _SECONDS[unit or "s"] for n, unit in re.findall(part, text))
        if not re.fullmatch(rf"(?:{part}\s*)+", text) or seconds <= 0:
            self.fail(f"'{value}' is not a duration. Write it like 30s, 10m or 1h30m.", param, ctx)
        return seconds


def _input_shapes(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[tuple[int, ...]]]:
    inputs: dict[str, list[tuple[int, ...]]] = {}
    for value in values:
        name, _, shapes = value.rpartition("=")
        if not name or not re.fullmatch(r"\d+([x,]\d+)*", shapes):
            raise click.BadParameter(f"'{value}'. Write it like ids=1x128 or ids=1x32,1x128.")
        listed = [tuple(map(int, shape.split("x"))) for shape in shapes.split(",")]
        inputs.setdefault(name, []).extend(listed)
    return inputs


def _ranges(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, tuple[int, int]]:
    ranges = {}
    for value in values:
        if not (found := re.fullmatch(r"(.+?)\s*=\s*(\d+)(?:\s*\.\.\s*(\d+))?", value.strip())):
            raise click.BadParameter(f"'{value}'. Write it like sequence_length=8..512.")
        ranges[found[1]] = int(found[2]), int(found[3] or found[2])
    return ranges


def _all_of(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
"""The option `--json`, passed as `as_json`."""
db = click.option(
    "--db", type=Path, metavar="FILE", help="The store of records.  [default: one per user]"
)
"""The option `--db`."""
disable_plugin = click.option(
    "--disable-plugin", "disable_plugins", multiple=True, metavar="NAME", help="Leave a plugin out."
)
"""The option `--disable-plugin`, passed as `disable_plugins`."""
plugin = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    type=Path,
    metavar="FILE.py",
    help="Load a plugin that is not installed. With no --space, its rules join the default one.",
)
"""The option `--plugin`, passed as `plugins`."""
seed = click.option("--seed", type=int, default=0, help="Seeds every random choice.")
"""The option `--seed`."""
wide = click.option("--wide", is_flag=True, help="No priors: all legal choices are equally likely.")
"""The option `--wide`."""
cluster = _all_of(
    click.option("--cluster", metavar="ADDRESS", help="Use the machines of this cluster."),
    click.option(
        "--allow-unencrypted", is_flag=True, help="Accept a tcp:// cluster that is not on loopback."
    ),
)
shared = _all_of(
    click.option("--space", metavar="NAME|FILE", help="The search space.  [default: the target's]"),
    click.option(
        "--target",
        metavar="TARGET",
        help="host, cpu:MCPU or cuda:sm_90. build takes several, with commas.  [default: host]",
    ),
    click.option(
        "--threads", type=int, help="Threads for the kernel.  [default: the physical cores]"
    ),
    click.option(
        "--const",
        "constants",
        multiple=True,
        metavar="NAME",
        help="This input is a constant weight, which may be packed ahead of time. Repeatable.",
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        callback=_input_shapes,
        metavar="NAME=1x128",
        help="The shape of a model's input, or several: NAME=1x32,1x128. Repeatable.",
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        callback=_ranges,
        metavar="NAME=8..512",
        help="The sizes of an open dimension to be fast on. Others work too. Repeatable.",
    ),
    click.option(
        "--sample-inputs",
        type=Path,
        metavar="FILE.npz",
        help="Check a model on these inputs.  [default: generated ones]",
    ),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "bf16"], case_sensitive=False),
        default="fp32",
        help="bf16 gives a model's matmuls and convolutions bfloat16 operands.  [default: fp32]",
    ),
    click.option(
        "--weights",
        type=click.Choice(["int8", "int4"], case_sensitive=False),
        help="Round the float weights of a model's matmuls to this, in blocks.",
    ),
    click.option(
        "--fallback/--no-fallback",
        default=True,
        help="Run what cannot be compiled in the model's framework, or refuse the model.",
    ),
    plugin,
    disable_plugin,
    db,
    as_json,
)
"""An option for each key of `Settings`, and also `--db` and `--json`."""


def output(help_text: str, *, required: bool = False) -> Callable[[F], F]:
    """The option `-o DIR`, passed as `output`."""
    return click.option(
        "-o", "--output", type=Path, metavar="DIR", required=required, help=help_text
    )


def import_compiler() -> None:
    """Import TVM, without the seconds that it would spend importing PyTorch."""
    with without_torch():
        importlib.import_module("tvm")


def discover(
    disabled: Iterable[str] = (), files: Iterable[str | os.PathLike[str]] = ()
) -> "Registry":
    """Import the compiler, and load the installed plugins and those in `files`."""
    import_compiler()
    from metasched.plugins.registry import Registry

    return Registry.discover(disabled, files)


def running_workers(linger_s: float = 0.0) -> AbstractContextManager[object]:
    """Keeps the process that starts workers. Enter it early, since that process imports TVM.

    A job that begins within `linger_s` after it is left need not wait for that again.
    """
    return ForkServer.shared(linger_s)


def start_workers() -> None:
    """Start the fork server first, so that its import of TVM and ours overlap."""
    context = click.get_current_context()
    context.with_resource(as_temporary_folder(context.with_resource(ForkServer.shared()).scratch))
    import_compiler()


def print_result(as_json: bool, result: object, text: str) -> None:
    """Print `result` as JSON if the user asked for that, and otherwise print `text`."""
    if as_json:
        print_json(result)
    else:
        click.echo(text)


def print_json(value: object) -> None:
    """Print `value` as JSON. Paths and other objects become strings."""
    click.echo(json.dumps(value, indent=2, default=str))
