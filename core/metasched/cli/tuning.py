"""The commands that make kernels: tune and build."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from metasched.cli import options
from metasched.cli.progress import (
    format_counts,
    format_fallbacks,
    format_seconds,
    format_speed,
    progress_display,
)

if TYPE_CHECKING:
    from metasched.driver.build import BuildResult
    from metasched.driver.tune import TuneResult

_INTERPRETER_SECONDS = 0.7  # Starting Python and leaving it, which --time covers too.
_NOTHING_LEFT = {
    "peak": "nothing is left to gain: it runs at 90% or more of this processor's peak",
    "converged": "nothing seems left to gain: trials had stopped finding faster kernels",
    "exhausted": "nothing is left to try: the space gives no more new programs",
}


@click.command(epilog=options.WORKLOAD_HELP)
@click.argument("workload")
@options.output("Write the kernel here, for metasched.load.")
@click.option("--time", type=options.Duration(), help="Bound the whole command: 30s, 10m, 1h.")
@click.option("--trials", type=int, help="The total to reach, earlier runs included.")
@options.seed
@click.option(
    "--strategy",
    default="evolution",
    show_default=True,
    help="Or evolution-only (no descent), random, or a plugin's.",
)
@click.option("--cost-model", help="trained (the default on a CPU), xgboost, or a plugin's.")
@click.option("--measurer", default="local", show_default=True, help="Or a plugin's.")
@click.option(
    "--replay", type=Path, metavar="FILE", help="Reuse this store's timings, and add new ones."
)
@options.wide
@options.cluster
@options.shared
def tune(as_json: bool, **arguments: Any) -> int:
    """Search for the fastest kernel. With no budget, stop when it stops improving."""
    started = time.monotonic() - _INTERPRETER_SECONDS
    with progress_display() as on_progress:
        options.start_workers()
        from metasched.driver.tune import Interrupted, tune

        try:
            result = tune(**arguments, on_progress=on_progress, started=started)
            status = 1 if result.error else 0
        except Interrupted as interruption:
            result, status = interruption.result, 130
    _warn(result.warnings)
    if result.error:
        click.echo(f"error: {result.error}\nThe result is the untuned program.", err=True)
    if as_json:
        options.print_json(_as_json(result))
    else:
        click.echo(_summary(result, _is_narrowed(arguments)))
    return status


def _is_narrowed(arguments: dict[str, Any]) -> bool:
    return arguments["precision"] != "fp32" or bool(arguments["weights"])


def _summary(result: TuneResult, is_narrowed: bool) -> str:
    lines = [f"latency   {format_speed(result.latency_s, result.gflops)}"]
    lines += _model_lines(result, is_narrowed)
    if untuned := result.untuned_latency_s:
        lines.append(
            f"untuned   {format_seconds(untuned)} ({untuned / result.latency_s:.1f}x slower)"
        )
    lines.append(
        f"trials    {result.trials} in {result.wall_s:.1f} s, {result.reused} from the store"
    )
    if reason := _NOTHING_LEFT.get(result.stopped):
        lines.append(f"stopped   {reason}")
    if count := len(result.workers):
        lines.append(f"cluster   {count} worker{'s' * (count > 1)}: {result.device}")
    if result.failures:
        lines.append(f"failures  {format_counts(result.failures)}")
    lines.append(f"artifact  {result.artifact or 'none: add -o DIR, or run metasched build'}")
    return "\n".join(lines)


@click.command(epilog=options.WORKLOAD_HELP)
@click.argument("workload")
@options.output("Write the kernel here, for metasched.load.", required=True)
@options.cluster
@options.shared
def build(as_json: bool, **arguments: Any) -> None:
    """Export with no search: the best records, or else the space's defaults."""
    with progress_display():
        options.start_workers()
        from metasched.driver.build import build

        result = build(**arguments)
    _warn(result.warnings)
    if as_json:
        options.print_json(_as_json(result))
        return
    lines = [f"schedule  from the {', '.join(sorted(set(result.sources)))}"]
    lines += [f"latency   {format_seconds(result.latency_s)}"] if result.latency_s else []
    lines += [*_model_lines(result, _is_narrowed(arguments)), f"checked   on {result.checked_on}"]
    click.echo("\n".join([*lines, f"artifact  {result.artifact}"]))


def _model_lines(result: TuneResult | BuildResult, is_narrowed: bool) -> list[str]:
    shapes = result.shape_latencies_s if len(result.shape_latencies_s) > 1 else {}
    lines = [
        f"          {format_seconds(seconds)} for {shape}" for shape, seconds in shapes.items()
    ]
    if result.relative_error is not None:
        reference = "its framework" + " in fp32" * is_narrowed
        lines.append(f"error     {result.relative_error:.1e} of the range, against {reference}")
        lines.append(f"cosine    {result.cosine_similarity:.6f}")
    return lines + format_fallbacks(result.fallbacks)


def _as_json(result: TuneResult | BuildResult) -> dict[str, Any]:
    fields = {key: value for key, value in vars(result).items() if key != "traces"}
    return fields | {"fallbacks": list(map(vars, result.fallbacks))}


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
