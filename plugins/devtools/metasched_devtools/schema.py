"""What manifests may say, from the installed rules: a JSON Schema, and a reference for people."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

import pydantic

from metasched import UsageError
from metasched.commands import Registry, manifest_schema

Schema = dict[str, Any]

_DEFINITIONS = "#/definitions/"
_BOUNDS = {
    "minimum": "≥",
    "exclusiveMinimum": ">",
    "maximum": "≤",
    "exclusiveMaximum": "<",
    "multipleOf": "a multiple of",
}


@dataclass(frozen=True)
class RuleEntry:
    name: str
    plugin: str
    phases: list[str]
    summary: str
    options: Schema


def describe_rules(registry: Registry) -> tuple[list[RuleEntry], list[str]]:
    """The rules, and a message for each plugin or rule that had to be left out."""
    entries, problems = [], [plugin.failure for plugin in registry.plugins if plugin.error]
    for plugin in registry.plugins:
        for name, rule in plugin.provides.get("rule", {}).items():
            try:
                options = rule.schema(f"{_DEFINITIONS}{name}/$defs/")
            except (UsageError, pydantic.PydanticUserError) as error:
                problems.append(f"Left out rule '{name}' ({plugin.distribution}): {error}")
                continue
            summary = " ".join(inspect.cleandoc(rule.__doc__).partition("\n\n")[0].split())
            entries.append(RuleEntry(name, plugin.name, rule.phases(), summary, options))
    return entries, problems


def json_schema(rules: list[RuleEntry], registry: Registry) -> Schema:
    """In draft 7, which every editor knows."""
    schema = manifest_schema()
    entry, keys = schema.pop("$defs")["RuleEntry"], schema["properties"]

    def narrow(properties: Schema, key: str, allowed: Schema) -> None:
        properties[key] = {"description": properties[key]["description"], **allowed}

    names = [{"const": rule.name, "description": rule.summary} for rule in rules]
    for key in ("use", "before", "after", "remove"):
        narrow(entry["properties"], key, {"anyOf": names} if names else {"not": {}})
    narrow(entry["properties"], "with", {"type": ["object", "null"]})
    entry["oneOf"] = [{"required": ["use"]}, {"required": ["remove"]}]
    entry["dependencies"] = {"remove": {"maxProperties": 1}}
    entry["not"] = {"required": ["before", "after"]}
    entry["allOf"] = [
        {
            "if": {"properties": {"use": {"const": rule.name}}, "required": ["use"]},
            "then": {"properties": {"with": {"$ref": _DEFINITIONS + rule.name}}},
        }
        for rule in rules
    ] or [{}]

    plugins = {"type": "string", "examples": [p.name for p in registry.plugins if not p.error]}
    narrow(keys, "target", {"enum": list(registry.all("back end"))})
    narrow(keys, "extends", {"type": "string", "examples": list(registry.all("space"))})
    narrow(keys, "requires", {"type": ["array", "null"], "items": plugins})
    narrow(keys, "rules", {"type": ["array", "null"], "items": entry})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **schema,
        # Nothing is required, since an entry may inherit it.
        "definitions": {
            rule.name: rule.options | {"type": ["object", "null"], "required": []} for rule in rules
        },
    }


def as_markdown(rules: list[RuleEntry]) -> str:
    lines = [
        "# Rules",
        "",
        "`metasched schema --markdown` writes this page, from the rules that are installed.",
    ]
    plugin = None
    for rule in rules:
        if rule.plugin != plugin:
            plugin = rule.plugin
            lines += ["", f"## Plugin `{plugin}`"]
        phases = f"Phase{'s' * (len(rule.phases) != 1)}: {', '.join(rule.phases)}."
        lines += ["", f"### `{rule.name}`", "", rule.summary, phases]
        if options := rule.options.get("properties"):
            lines += ["", "| option | values | default | meaning |", "|---|---|---|---|"]
            lines += [_row(name, option, rule.options) for name, option in options.items()]
    return "\n".join(lines) + "\n"


def _row(name: str, option: Schema, root: Schema) -> str:
    default = _code(option["default"]) if "default" in option else "required"
    cells = f"`{name}`", _values(option, root), default, option.get("description", "")
    return f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in cells)} |"


def _values(option: Schema, root: Schema) -> str:
    if "$ref" in option:
        option = root["$defs"][option["$ref"].rpartition("/")[2]]
    if "anyOf" in option:
        return ", or ".join(_values(alternative, root) for alternative in option["anyOf"])
    if "enum" in option:
        return ", ".join(map(_code, option["enum"]))
    if "items" in option:
        return f"a list of {_values(option['items'], root)}"
    limits = [f"{sign} {option[key]}" for key, sign in _BOUNDS.items() if key in option]
    limits += [f"matching `{option['pattern']}`"] if "pattern" in option else []
    return f"{option.get('type', 'anything')} {', '.join(limits)}".strip()


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
