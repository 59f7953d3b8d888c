"""The command that looks into a space: sample."""

from typing import Any

import click

from metasched.cli import options
from metasched.cli.progress import format_counts


@click.command(epilog=options.WORKLOAD_HELP)
@click.argument("workload")
@click.option("-n", type=int, default=10, show_default=True, help="How many programs to draw.")
@click.option("--check", is_flag=True, help="Compare each with the unscheduled program.")
@options.output("Keep each program's generated source and schedule here.")
@options.seed
@options.wide
@options.shared
def sample(as_json: bool, db: object, **arguments: Any) -> int:
    """Draw programs from a space and compile them. Nothing is timed or stored."""
    options.start_workers()
    from metasched.driver.sample import sample

    result = sample(**arguments)
    if result.not_compiled:
        click.echo(f"warning: not compiled for the target. {result.not_compiled}", err=True)
    firsts = {s.failure.cause: s.failure for s in reversed(result.samples) if s.failure}
    for failure in firsts.values():
        click.echo(f"first failure of its kind, {failure}", err=True)
    report: dict[str, Any] = {"sampled": result.sampled, "valid": result.valid}
    if result.checked_on:
        report |= {"correct": result.correct, "checked_on": result.checked_on}
    if as_json:
        options.print_json(report | {"failures": result.failures})
    else:
        for key, value in (report | {"failures": format_counts(result.failures) or "none"}).items():
            click.echo(f"{key.replace('_', ' '):12}{value}")
    return int(result.valid == 0 or result.correct not in (None, result.valid))


COMMANDS = [sample]
