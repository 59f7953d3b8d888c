"""Reading one manifest file. Every error carries the file and the line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic
import yaml

from metasched.errors import UsageError, unknown
from metasched.manifests.slips import slip_near
from metasched.space.space import FORMAT

MAX_BYTES = 256 << 10
MAX_NODES = 20_000
MAX_DEPTH = 32
MAX_ANCESTORS = 32
OWN_KEYS = "x-"
"""Top-level keys that start so are the writer's own, as a place for anchors."""

_TOO_DEEP = f"nesting may be at most {MAX_DEPTH} deep."
_TOO_MANY = f"a manifest may expand to at most {MAX_NODES} values."

Location = tuple[int | str, ...]


def _none_as(empty: type) -> pydantic.BeforeValidator:
    return pydantic.BeforeValidator(lambda value: empty() if value is None else value)


class RuleEntry(pydantic.BaseModel, extra="forbid", use_attribute_docstrings=True):
    """One item under `rules`."""

    use: str | None = None
    """The rule to add. One that is inherited keeps its place and its other options."""
    options: Annotated[dict[str, Any], _none_as(dict)] = pydantic.Field({}, alias="with")
    """The rule's options."""
    before: str | None = None
    """Put it in front of this rule."""
    after: str | None = None
    """Put it behind this rule."""
    remove: str | None = None
    """An inherited rule to leave out."""

    @pydantic.model_validator(mode="after")
    def _one_action(self) -> "RuleEntry":
        if (self.use is None) == (self.remove is None):
            raise ValueError("an entry has either 'use: RULE' or 'remove: RULE'")
        if self.remove and (self.options or self.before or self.after):
            raise ValueError("'remove' stands alone")
        if self.before and self.after:
            raise ValueError("give 'before' or 'after', not both")
        return self


class Manifest(
    pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True
):
    """A metasched search space."""

    version: int
    """The format's version: 1."""
    name: str | None = None
    """What messages and reports call it. By default, the file's name."""
    description: Annotated[str, _none_as(str)] = ""
    """A line for `metasched spaces`."""
    extends: str | None = None
    """A space to start from: a name, or a file relative to this one."""
    target: str | None = None
    """The kind of target. By default that of the space that it extends, or else the host's."""
    requires: Annotated[list[str], _none_as(list)] = []
    """The plugins that it needs. For a missing one, the error says what to install."""
    prefer: Annotated[dict[str, str], _none_as(dict)] = {}
    """In a target's default space: by element type, one that joins it for such programs."""
    rules: Annotated[list[RuleEntry], _none_as(list)] = []
    """Within each phase, rules run in this order."""


def manifest_schema() -> dict[str, Any]:
    """A JSON Schema of a manifest's keys, whichever rules are installed."""
    schema = Manifest.model_json_schema()
    schema["properties"]["version"]["const"] = FORMAT
    return schema | {"patternProperties": {f"^{OWN_KEYS}": {}}}


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Reads `064` as 64, `1:30` and dates as text. YAML 1.1 would give 52, 90 and an object."""

    _nodes = 0

    def fetch_more_tokens(self) -> None:
        """Give up early: a token costs time in proportion to the brackets that are open."""
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise _TooLarge(_TOO_DEEP)
        super().fetch_more_tokens()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise _TooLarge(_TOO_MANY)
        return super().compose_node(parent, index)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        text = str(self.construct_scalar(node))
        if re.fullmatch(r"[-+]?0\d+", text):
            return int(text)
        if ":" in text:
            return text
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


@dataclass(frozen=True)
class ManifestFile:
    path: Path
    data: bytes
    root: yaml.Node

    @classmethod
    def read(cls, path: Path) -> "ManifestFile":
        try:
            with path.open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the manifest {path}: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path}: a manifest may have at most {MAX_BYTES >> 10} KiB.")
        try:
            root = yaml.compose(data, _Loader)  # Given bytes, it knows BOMs and UTF-16.
        except yaml.YAMLError as error:
            raise _malformed(path, data, error) from None
        except _TooLarge as error:
            raise UsageError(f"{path}: {error}") from None
        if not isinstance(root, yaml.MappingNode) or root.tag.endswith(":set"):
            raise UsageError(f"{path}:1: a manifest is a mapping that starts with 'version: 1'.")
        file = cls(path, data, root)
        file._check_tree()
        return file

    def parse(self) -> Manifest:
        try:
            data = _Loader("").construct_document(self.root)
        except (yaml.YAMLError, ValueError) as error:
            raise _malformed(self.path, self.data, error) from None
        data = {key: value for key, value in data.items() if not str(key).startswith(OWN_KEYS)}
        if "version" in data and str(data["version"]) not in (f"{FORMAT}", f"{FORMAT}.0"):
            raise self.error(
                ("version",),
                f"this metasched reads manifests of version {FORMAT}, not {data['version']}.",
            )
        try:
            return Manifest.model_validate(data)
        except pydantic.ValidationError as error:
            in_entry = len(_first_problem(error)["loc"]) > 1
            fields = (RuleEntry if in_entry else Manifest).model_fields
            keys = [field.alias or name for name, field in fields.items()]
            raise self.invalid((), error, "key", keys) from None

    def error(self, location: Location, message: str) -> UsageError:
        return self._error_at(self._line(location), message)

    def invalid(
        self, location: Location, error: pydantic.ValidationError, kind: str, known: list[str]
    ) -> UsageError:
        """Word the first of pydantic's complaints about what stands at `location`."""
        problem = _first_problem(error)
        name = next((part for part in reversed(problem["loc"]) if part in known), None)
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            message = unknown(kind, str(problem["loc"][-1]), known)
            message += " Options are indented under 'with'." * ("with" in known)
        elif problem["type"] == "missing":
            message = f"the {kind} '{name}' is missing. Add it."
        elif problem["type"] == "model_type":
            message = f"write an entry as '- use: RULE', not {problem['input']!r}."
        else:
            reason = problem["msg"].removeprefix("Value error, ")
            message = f"{kind} '{name}': {reason}" if name else reason
            message += "." if isinstance(problem["input"], dict) else f", not {problem['input']!r}."
        return self.error((*location, *problem["loc"]), message)

    def _check_tree(self) -> None:
        """Refuse duplicate keys, and trees that aliases blow up or tie in a loop."""
        pending, text = [(self.root, 0)], 0
        for _ in range(MAX_NODES):
            if not pending:
                return
            node, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise UsageError(f"{self.path}: {_TOO_DEEP}")
            if isinstance(node, yaml.ScalarNode):
                text += len(node.value)
            if text > MAX_BYTES:
                raise UsageError(
                    f"{self.path}: a manifest may expand to at most {MAX_BYTES >> 10} KiB."
                )
            if isinstance(node, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in node.value]
            elif isinstance(node, yaml.MappingNode):
                seen = set()
                for key, value in node.value:
                    line = key.start_mark.line + 1
                    if not isinstance(key, yaml.ScalarNode):
                        raise self._error_at(line, "a key must be a plain name.")
                    if key.value in seen:
                        raise self._error_at(
                            line, f"the key '{key.value}' appears twice. Keep one."
                        )
                    seen.add(key.value)
                    pending += [(key, depth + 1), (value, depth + 1)]
        raise UsageError(f"{self.path}: {_TOO_MANY}")

    def _error_at(self, line: int, message: str) -> UsageError:
        slip = slip_near(self.data, line)
        return UsageError(f"{self.path}:{line}: {message}" + (f" {slip}" if slip else ""))

    def _line(self, location: Location) -> int:
        node = anchor = self.root
        for part in location:
            if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
                node = anchor = node.value[part]
            elif isinstance(node, yaml.MappingNode):
                pairs = [pair for pair in node.value if pair[0].value == part]
                anchor, node = pairs[-1] if pairs else (anchor, node)
        return int(anchor.start_mark.line) + 1


def _first_problem(error: pydantic.ValidationError) -> Any:
    # A misspelt key also shows as a missing one, and the misspelling is the cause.
    return min(error.errors(), key=lambda problem: problem["type"] == "missing")


def _malformed(path: Path, data: bytes, error: Exception) -> UsageError:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line + 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        advice = slip_near(data, line) or "Check the indentation, brackets and quotes up to here."
        return UsageError(f"{path}:{line}: this is not valid YAML: {problem}. {advice}")
    if isinstance(error, yaml.reader.ReaderError):
        return UsageError(f"{path}: this is not readable text ({error.reason}). Save it as UTF-8.")
    return UsageError(f"{path}: this is not valid YAML: {error}.")
