"""Slips of typing and pasting that YAML's own errors do not name."""

import json
import re

_NEARBY_LINES = 2
_SLIPS = {
    r"^```": "has a Markdown code fence. Remove it",
    r"[\xa0\u2007\u202f\u3000]": "has a no-break or wide space. Type a plain one",
    r"\t": "has a tab. Use spaces",
    r"(^[\s-]*|[{,]\s*)[\w-]+:\S": "lacks a space after a colon",
    r":\s*\d+,\d": "has a comma in a number. Write it like 2.5 or 1000",
}


def slip_near(data: bytes, line: int) -> str | None:
    """A sentence on the likely cause of an error reported at `line`, counted from 1."""
    lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    for number, text in enumerate(lines, 1):
        for pattern, slip in _SLIPS.items() if abs(number - line) <= _NEARBY_LINES else ():
            if re.search(pattern, text.partition("#")[0]):
                return f"Line {number} {slip}."
    return None
