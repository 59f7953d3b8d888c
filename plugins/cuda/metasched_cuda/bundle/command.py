"""`metasched bundle`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from metasched import UsageError


@click.command()
@click.argument("workload", required=False)
@click.option(
    "-o", "--output", type=Path, metavar="DIR", help="Write the bundle to this new folder."
)
@click.option("-n", type=click.IntRange(min=1), default=60, show_default=True, help="Draws.")
@click.option("--seed", type=int, default=0, help="Seeds the draws.")
@click.option("--space", default="cuda", show_default=True, metavar="NAME|FILE")
@click.option("--target", metavar="TARGET", help="The other machine's GPU, such as cuda:sm_90.")
@click.option("--const", "constants", multiple=True, metavar="NAME", help="A constant input.")
@click.option("--import", "measured", type=Path, metavar="DIR", help="Store a bundle's results.")
@click.option("--db", type=Path, metavar="FILE", help="The store.  [default: one per user]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def bundle(
    workload: str | None,
    output: Path | None,
    measured: Path | None,
    db: Path | None,
    as_json: bool,
    **rest: Any,
) -> None:
    """Measure candidates on a GPU machine that has only Python and nvcc.

    \b
      metasched bundle WORKLOAD --target cuda:sm_90 -o DIR
      python3 DIR/measure.py          (on the other machine: writes DIR/results.json)
      metasched bundle --import DIR
    """
    from .results import import_results
    from .write import write_bundle

    if measured and not workload and not output:
        summary = import_results(measured, db)
        result = dataclasses.asdict(summary)
        lines = [f"imported  {summary.trials} trials, {summary.failures} of them failures"]
        for label, seconds in (("fastest", summary.latency_s), ("cuBLAS", summary.cublas_s)):
            lines.append(f"{label:10}" + (f"{seconds * 1e6:.1f} us" if seconds else "no timing"))
        lines.append(f"export    with metasched build, and --target '{summary.target}'")
    elif workload and output and not measured:
        count = write_bundle(workload, output, **rest)
        result = {"bundle": str(output), "candidates": count}
        lines = [f"wrote {count} candidates. On the GPU machine: python3 {output}/measure.py"]
    else:
        raise UsageError("give either WORKLOAD with -o DIR, or --import DIR.")
    click.echo(json.dumps(result, indent=2) if as_json else "\n".join(lines))
