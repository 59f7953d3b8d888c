"""Use-Tensor-Core. Start reading at rule.py."""

from metasched import hookimpl
from metasched.rules import Intrinsics, Rule

from .instructions import INSTRUCTIONS
from .rule import UseTensorCore

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [UseTensorCore]


@hookimpl
def metasched_joins() -> dict[str, list[str]]:
    return {"cuda-tensorcore": []}


@hookimpl
def metasched_intrinsics() -> Intrinsics:
    return {name: make for row in INSTRUCTIONS for name, make in row.intrinsics().items()}
