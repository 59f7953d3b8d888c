"""A trace: the decisions of one run and the primitives that it applied, as a value."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from metasched.errors import UsageError
from metasched.ir.saved import load_func
from metasched.language.index_map import IndexMap
from metasched.language.sampler import Decision

FORMAT = 1


@dataclass(frozen=True)
class Name:
    """A block or loop that an earlier step returned."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class PrimitiveCall:
    """One call of a primitive."""

    op: str
    args: tuple[Any, ...] = ()
    results: str | tuple[str, ...] | None = None
    """The name of the one handle returned, or the names in the list returned."""
    rule: str = ""

    @property
    def result_names(self) -> tuple[str, ...]:
        return (self.results,) if isinstance(self.results, str) else self.results or ()

    @property
    def argument_names(self) -> set[str]:
        return set(_names(self.args))


@dataclass(frozen=True)
class Trace:
    """The decisions and the primitives of one run of a space.

    It replays without the rules that made it. The empty trace is the untuned program.
    """

    steps: tuple[PrimitiveCall, ...] = ()
    decisions: tuple[Decision, ...] = ()
    error: float = 0.0
    """The relative error that its rewrites declared, which the result check allows for."""
    warnings: tuple[str, ...] = ()
    """What its rules wanted the user to know."""

    def dumps(self) -> str:
        """The trace as JSON text."""
        data = {
            "format": FORMAT,
            "steps": [[s.op, _encode(s.args), s.results, s.rule] for s in self.steps],
            "decisions": [dataclasses.astuple(decision) for decision in self.decisions],
            "error": self.error,
            "warnings": self.warnings,
        }
        return json.dumps(data, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> "Trace":
        """Read the text that `dumps` wrote."""
        try:
            data = _parse(text)
            steps = tuple(
                PrimitiveCall(op, tuple(_decode(args)), _frozen(results), rule)
                for op, args, results, rule in data["steps"]
            )
            return cls(steps, _decisions(data), data["error"], tuple(data.get("warnings", ())))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UsageError(f"this trace is damaged: {error}") from error

    @staticmethod
    def decisions_in(text: str) -> tuple[Decision, ...]:
        """Much quicker than `loads`, which also rebuilds the programs that rewrites made."""
        return _decisions(_parse(text))


def warnings_of(traces: Iterable[Trace]) -> list[str]:
    """The warnings that rules gave in these traces, each listed once."""
    return list(dict.fromkeys(warning for trace in traces for warning in trace.warnings))


def _parse(text: str) -> Any:
    data = json.loads(text)
    if data["format"] != FORMAT:
        raise UsageError(
            f"this trace has format {data['format']}, and this metasched reads format "
            f"{FORMAT}. Upgrade metasched."
        )
    return data


def _decisions(data: Any) -> tuple[Decision, ...]:
    return tuple(Decision(site, _frozen(value), *rest) for site, value, *rest in data["decisions"])


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _names(values: Sequence[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Name):
            yield value.text
        elif isinstance(value, list | tuple):
            yield from _names(value)


def _encode(value: Any) -> Any:
    match value:
        case Name(text):
            return {"name": text}
        case IndexMap(rank, terms):
            return {"rank": rank, "terms": terms}
        case tirx.PrimFunc():
            return {"ir": ir.save_json(value)}
        case list() | tuple():
            return [_encode(item) for item in value]
    return value


def _decode(value: Any) -> Any:
    match value:
        case {"name": text}:
            return Name(text)
        case {"rank": rank, "terms": terms}:
            return IndexMap(rank, terms)
        case {"ir": text}:
            return load_func(text)
        case list():
            return [_decode(item) for item in value]
    return value
