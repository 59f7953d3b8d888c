"""`metasched.explain`: what was compiled, what was not, and why."""

import sys
from dataclasses import dataclass, field
from typing import Any

from metasched import Kernel, UsageError
from metasched.backends import FallbackNode
from metasched.commands import columns


@dataclass
class GraphReport:
    """One graph: a whole model, or a stretch of a function between graph breaks."""

    tasks: list[str] = field(default_factory=list)
    """The names of its compiled kernels."""
    fallbacks: list[FallbackNode] = field(default_factory=list)
    """The nodes that the framework runs. A graph that it runs whole is listed too."""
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
        is_counted = self.compiled_calls or self.framework_calls or not self.graphs
        return "\n\n".join([*tables, *[calls] * bool(is_counted)])


def explain(compiled: Any) -> Report:
    """What became of a function from `torch.compile`, an `InferenceSession` or a loaded artifact.

    It covers the calls so far, so call a compiled function first. An artifact counts no calls.
    """
    if callable(getattr(type(compiled), "explain", None)):
        report: Report = compiled.explain()
        return report
    if isinstance(compiled, Kernel):
        return _of_artifact(compiled)
    if "torch" in sys.modules:
        from .callers import report_of

        if found := report_of(compiled):
            return found
    raise UsageError(
        "explain takes what torch.compile, InferenceSession or load gave, "
        f"not a {type(compiled).__name__}."
    )


def _of_artifact(kernel: Kernel) -> Report:
    if "tasks" not in kernel.notes:
        raise UsageError(f"{kernel.name} was built before artifacts listed this. Build it again.")
    fallbacks = [FallbackNode(**fields) for fields in kernel.notes["fallbacks"]]
    return Report([GraphReport(list(kernel.notes["tasks"]), fallbacks, 0.0, True, kernel.name)])
