"""Use-Dot-Product. Start reading at rule.py."""

from functools import partial

from metasched import hookimpl
from metasched.backends import Lowering
from metasched.rules import Intrinsics, Rule

from .amx import multiply_on_tiles
from .codes import lower_calls
from .instructions import INSTRUCTIONS
from .intrinsics import SCOPES, in_scopes, intrinsic
from .rule import UseDotProduct
from .word_loads import load_whole_words

METASCHED_API = 1


@hookimpl
def metasched_rules() -> list[type[Rule]]:
    return [UseDotProduct]


@hookimpl
def metasched_joins() -> dict[str, list[str]]:
    return {"cpu-dotprod": ["bfloat16", "int8", "uint8"]}


@hookimpl
def metasched_lowerings() -> dict[str, Lowering]:
    return {
        "amx": multiply_on_tiles,
        "dot-of-codes": lower_calls,
        "load-whole-words": load_whole_words,
    }


@hookimpl
def metasched_intrinsics() -> Intrinsics:
    return {
        in_scopes(row.name, scopes): partial(intrinsic, row, scopes)
        for row in INSTRUCTIONS
        for scopes in SCOPES
    }
