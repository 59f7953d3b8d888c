"""`metasched train`: collecting timings, training on them, and judging the result."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from metasched import UsageError, commands

if TYPE_CHECKING:
    from .judging import Judgement


@click.command()
@click.argument("data", type=click.Path(file_okay=False, path_type=Path))
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write the trained model here.")
@click.option("--time", type=commands.Duration(), help="First collect for this long: 10m, 8h.")
@click.option("--target", help="The processor to collect for.  [default: this one]")
@click.option("--threads", type=int, help="The threads to collect on.  [default: all cores]")
@click.option("--db", type=Path, metavar="FILE", help="Learn from this store's trials too.")
@commands.as_json
def train(
    data: Path,
    output: Path | None,
    time: float | None,
    target: str | None,
    threads: int | None,
    db: Path | None,
    as_json: bool,
) -> None:
    """Train a cost model on the timings in the folder DATA, and judge it on unseen ones.

    To use the model, set METASCHED_TRAINED to its file.
    """
    if output:
        commands.require_place(output)
    if time:
        commands.start_workers()
    else:
        commands.import_compiler()
    from . import files
    from .collecting import collect, samples_in_store
    from .judging import judge
    from .trees import FROM_NOTHING, Trees

    own = samples_in_store(db) if db else []
    for sample in collect(data, time, target, threads) if time else ():
        click.echo(f"{sample.workload}: {len(sample.latencies)} programs", err=True)
    if not (samples := files.read_all(data) + own):
        raise UsageError(f"{data} holds no timings. Collect some with --time, or give --db.")
    if output:
        commands.write_result(output, Trees().trained(samples, FROM_NOTHING).dumps())
    judgements = judge(samples)
    if as_json:
        commands.print_json(list(map(vars, judgements)))
    else:
        click.echo(_table(judgements))


def _table(judgements: Sequence[Judgement]) -> str:
    rows = [
        (x.left_out, x.workloads, *(f"{n:.2f}" for n in (x.correlation, x.first, x.few, x.best)))
        for x in judgements
    ]
    titles = "left out", "workloads", "rank correlation", "first choice", "best of four", "best"
    return "\n".join(commands.columns([titles, *rows]))
