"""`metasched.explain`: what was compiled, what was not, and why."""

from dataclasses import dataclass, field
from typing import Any

from metasched import UsageError
from metasched.backends import FallbackNode
from metasched.commands import columns


@dataclass
class GraphReport:
    """One graph: a whole model, or a stretch of a function between graph breaks."""

    tasks: list[str] = field(default_factory=list)
    """The names of its compiled kernels."""
    fallbacks: list[FallbackNode] = field(default_factory=list)
    """The nodes that the framework runs. That is all of them, if it runs the graph whole."""
    build_s: float = 0.0
    """How long this process waited for it."""
    is_cached: bool = False
    """Whether it was built earlier, and only loaded now."""
    name: str = ""


@dataclass
class Report:
    """What `explain` gives. Printed, it is a table."""

    graphs: list[GraphReport] = field(default_factory=list)
    compiled_calls: int = 0
    """The calls of a graph that compiled code took, wholly or in part."""
    framework_calls: int = 0
    """Those that the framework ran whole."""

    def __str__(self) -> str:
        names = [graph.name or str(number) for number, graph in enumerate(self.graphs)]
        graphs = [("graph", "tasks", "fallbacks", "build")]
        nodes = [("graph", "operator", "node", "why it is not compiled")]
        for name, graph in zip(names, self.graphs, strict=True):
            wait = f"{graph.build_s:.1f} s" + ", cached" * graph.is_cached
            graphs.append((name, str(len(graph.tasks)), str(len(graph.fallbacks)), wait))
            nodes += [(name, node.op_type, node.name, node.reason) for node in graph.fallbacks]
        calls = f"calls: {self.compiled_calls} compiled, {self.framework_calls} in the framework"
        tables = ["\n".join(columns(rows)) for rows in (graphs, nodes) if len(rows) > 1]
        return "\n\n".join([*tables, calls])


def explain(compiled: Any) -> Report:
    """What became of a function from `torch.compile`, an `InferenceSession` or a loaded artifact.

    It covers the calls so far, so call a compiled function first.
    """
    if callable(getattr(type(compiled), "explain", None)):
        report: Report = compiled.explain()
        return report
    raise UsageError(
        "explain takes what torch.compile, InferenceSession or load gave, "
        f"not a {type(compiled).__name__}."
    )
