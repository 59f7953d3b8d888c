"""The commands show, plugins, spaces and doctor."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from metasched import UsageError, commands

if TYPE_CHECKING:
    from metasched import Settings
    from metasched.commands import Join, Registry

    from .show import Form


@click.command()
@click.argument("what", metavar="[WORKLOAD|DIR]", required=False)
@click.option("--loops", is_flag=True, help="Print the loop nest.")
@click.option("--asm", "--source", is_flag=True, help="Print the assembly, or the CUDA source.")
@commands.shared
def show(
    what: str | None, loops: bool, asm: bool, db: Path | None, as_json: bool, **settings: Any
) -> None:
    """Print a winning schedule as Python.

    It is a workload's best record, an artifact's schedule, or that of the workload tuned last.
    """
    if loops and asm:
        raise UsageError("give --loops or --asm, not both.")
    commands.import_compiler()
    from .show import show

    form: Form = "loops" if loops else "asm" if asm else "python"
    text = show(what, form, db, cast("Settings", settings))
    commands.print_result(as_json, {form: text}, text.removesuffix("\n"))


@click.command()
@commands.plugin
@commands.disable_plugin
@commands.as_json
def plugins(plugins: tuple[Path, ...], disable_plugins: tuple[str, ...], as_json: bool) -> None:
    """List the installed plugins, and what each provides."""
    found = commands.discover(disable_plugins, plugins).plugins
    if as_json:
        fields = ("name", "version", "distribution", "error")
        commands.print_json(
            [{key: getattr(p, key) for key in fields} | {"rules": p.names("rule")} for p in found]
        )
        return
    for plugin in found:
        click.echo(f"{plugin.name} {plugin.version} ({plugin.distribution})")
        if plugin.error:
            click.echo(f"  did not load: {plugin.error}")
        for kind, things in plugin.provides.items():
            is_long = kind == "intrinsic"  # They come in many variants, and no user names one.
            click.echo(f"  {kind:12}{len(things) if is_long else ', '.join(things)}")


@click.command()
@click.argument("space", metavar="[NAME|FILE]", required=False)
@click.option("--space", "space_option", hidden=True)
@commands.plugin
@commands.disable_plugin
@commands.as_json
def spaces(
    space: str | None,
    space_option: str | None,
    plugins: tuple[Path, ...],
    disable_plugins: tuple[str, ...],
    as_json: bool,
) -> None:
    """List the spaces, and those that join a default one.

    Given a space, check it and print it with every option resolved.
    """
    registry = commands.discover(disable_plugins, plugins)
    import yaml

    joins = commands.joins(registry)
    if chosen := space or space_option:
        manifest = commands.load_space(chosen, registry).as_manifest()
        if as_json:
            commands.print_json(manifest)
        else:
            click.echo(yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True), nl=False)
            for join in joins:
                if join.target == chosen and not join.error:
                    click.echo(f"# With no --space, {join.space} joins it {_when(join)}.")
        return
    rows = [_space_row(name, registry) for name in registry.all("space")]
    if as_json:
        by_name = {join.space: vars(join) for join in joins}
        commands.print_json([row | {"join": by_name.get(row["name"])} for row in rows])
        return
    lines = [(row["name"], row.get("description", f"unavailable: {row['error']}")) for row in rows]
    click.echo("\n".join(commands.columns(lines)))
    if joins:
        click.echo("\nWith no --space:")
    for join in joins:
        joined = f"joins {join.target} {_when(join)}"
        outcome = f"cannot join: {join.error}" if join.error else f"{joined}."
        click.echo(f"  {join.space}, from the plugin {join.plugin}, {outcome}")


def _when(join: Join) -> str:
    return f"for programs with {' or '.join(join.dtypes)}" if join.dtypes else "for every program"


def _space_row(name: str, registry: Registry) -> dict[str, Any]:
    try:
        space = commands.load_space(name, registry)
    except UsageError as error:
        return {"name": name, "error": str(error)}
    rules = [rule.name for rule in space.rules]
    details = {"target": space.target, "description": space.description, "rules": rules}
    return {"name": name, **details, "error": None}


@click.command()
@commands.db
@commands.as_json
def doctor(db: Path | None, as_json: bool) -> int:
    """Check that this installation can tune, and say how to mend what cannot."""
    commands.start_workers()
    from .doctor import examine

    findings = list(examine(db))
    if as_json:
        commands.print_json([vars(finding) for finding in findings])
    else:
        for finding in findings:
            click.echo(f"{'ok' if finding.ok else 'FAILED':8}{finding.check:16}{finding.detail}")
    return int(not all(finding.ok for finding in findings))
