"""Writes docs/api.md from the docstrings of the public names: python scripts/api_reference.py

It reads the source, because a constant's or a field's docstring does not exist at run time.
"""

import ast
import copy
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import metasched

PAGE = Path(__file__).parents[1] / "docs/api.md"
AUTHORS_ROOMS = (
    "rules",
    "searching",
    "backends",
    "commands",
    "sizes",
    "runtime",
    "sessions",
    "testing",
)
_SHOWN_DUNDERS = ("__init__", "__call__")
_INTRODUCTION = """# API reference

`python scripts/api_reference.py` writes this page from the docstrings. Each name is listed under
the module to import it from.
"""


@dataclass(frozen=True)
class Entry:
    name: str
    declaration: str
    docstring: str
    members: tuple["Entry", ...] = ()


def rooms() -> dict[str, list[Entry]]:
    """Each public module's entries, in alphabetical order."""
    modules = [f"metasched.{room}" for room in AUTHORS_ROOMS]
    names = {module: set(importlib.import_module(module).__all__) for module in modules}
    names = {"metasched": set(metasched.__all__).difference(AUTHORS_ROOMS), **names}
    public = set().union(*names.values())
    return {
        module: [_entry(module, name, public) for name in sorted(own, key=lambda n: (n.lower(), n))]
        for module, own in names.items()
    }


def page() -> str:
    parts = [_INTRODUCTION.strip()]
    for module, entries in rooms().items():
        parts += [f"## {module}", _summary(module)]
        for entry in entries:
            parts += [f"### {entry.name}", f"`{entry.declaration}`", entry.docstring]
            if entry.members:
                parts.append("\n".join(map(_bullet, entry.members)))
    return "\n\n".join(parts) + "\n"


def _summary(module: str) -> str:
    return str(importlib.import_module(module).__doc__).partition("\n\n")[0]


def _bullet(member: Entry) -> str:
    text = f"- `{member.declaration}`{'<br>' * bool(member.docstring)}{member.docstring}"
    return "\n".join(f"  {line}".rstrip() for line in text.splitlines()).lstrip()


def _entry(module: str, name: str, public: set[str]) -> Entry:
    """Follows the imports, from a room to the definition."""
    if inspect.ismodule(thing := _get(module, name)):
        members = (x for x in _definitions(_source(thing.__name__).body) if x.name[0] != "_")
        return Entry(name, f"module {name}", _summary(thing.__name__), tuple(members))
    body = _source(module).body
    if found := next((entry for entry in _definitions(body) if entry.name == name), None):
        is_class = found.declaration.startswith("class ")
        members = _members(_get(module, name), public) if is_class else ()
        return Entry(name, found.declaration, found.docstring, members)
    for node in body:
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            package = importlib.import_module(module).__package__
            source = importlib.import_module("." * node.level + (node.module or ""), package)
            return _entry(source.__name__, name, public)
    return _entry(_get(module, name).__module__, name, public)  # It is forwarded to a plugin.


def _get(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _members(cls: type, public: set[str]) -> tuple[Entry, ...]:
    """Its own, and those of its bases that have no entry themselves."""
    members: dict[str, Entry] = {}
    for base in cls.__mro__:
        if base is cls or (base.__module__.startswith("metasched") and base.__name__ not in public):
            (node,) = ast.parse(inspect.getsource(base)).body
            assert isinstance(node, ast.ClassDef)
            for entry in _definitions(node.body):
                if not entry.name.startswith("_") or entry.name in _SHOWN_DUNDERS:
                    members.setdefault(entry.name, entry)
    return tuple(members.values())


@functools.cache
def _source(module: str) -> ast.Module:
    """A room's names are in its stub."""
    path = Path(inspect.getfile(importlib.import_module(module)))
    stub = path.with_suffix(".pyi")
    return ast.parse((stub if stub.exists() else path).read_text())


def _definitions(body: list[ast.stmt]) -> Iterator[Entry]:
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.FunctionDef):
            yield Entry(node.name, _signature(node), ast.get_docstring(node) or "")
        elif isinstance(node, ast.ClassDef):
            bases = f"({', '.join(map(ast.unparse, node.bases))})" if node.bases else ""
            yield Entry(node.name, f"class {node.name}{bases}", ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            docstring = ast.get_docstring(ast.Module([following] if following else [], []))
            yield Entry(name, _assignment(name, node), docstring or "")


def _assignment(name: str, node: ast.Assign | ast.AnnAssign) -> str:
    """A computed value or a long text is left out: it would tell the reader nothing."""
    is_text = isinstance(node.value, ast.Constant) and "\n" in str(node.value.value)
    if not (is_text or isinstance(node.value, ast.Call)):
        return ast.unparse(node)
    return f"{name}: {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else name


def _signature(node: ast.FunctionDef) -> str:
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    marks = "".join(f"{word} " for word in ("abstract", "classmethod") if word in decorators)
    returned = ast.unparse(node.returns) if node.returns else "None"
    if "property" in decorators:
        return f"{marks}{node.name}: {returned}"
    arguments = copy.deepcopy(node.args)
    for leading in (arguments.posonlyargs, arguments.args):
        leading[:] = [each for each in leading if each.arg not in ("self", "cls")]
    return f"{marks}{node.name}({ast.unparse(arguments)}) -> {returned}"


if __name__ == "__main__":
    PAGE.write_text(page())
