"""Text in columns."""

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """A line for each row. Control characters, which other people's files may hold, are shown."""
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
