"""Use-Low-Bit. Start reading at rule.py."""

from metasched import hookimpl
from metasched.rules import Rule

from .rule import UseLowBit

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [UseLowBit]


@hookimpl
def metasched_joins() -> dict[str, list[str]]:
    return {"cpu-lowbit": ["uint32"]}  # The words that hold the codes.
