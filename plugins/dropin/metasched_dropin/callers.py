"""Which result of `torch.compile` a graph is running for, so that `explain` can tell them apart.

Dynamo shares a graph among all that compile the same code, and does not say who calls it. Each of
them has a context object of its own, which the wrapper around the user's function holds.
"""

import dataclasses
import inspect
import sys
import threading
import weakref
from typing import Any

from .report import GraphReport, Report

_WRAPPER = "compile_wrapper"

_ledgers: "weakref.WeakKeyDictionary[Any, Ledger]" = weakref.WeakKeyDictionary()


class Ledger:
    """The graphs that one result of `torch.compile` has called."""

    def __init__(self) -> None:
        self._report, self._lock = Report(), threading.Lock()
        self._seen: dict[int, GraphReport] = {}

    def count(self, graph: GraphReport, *, is_compiled: bool, is_new: bool = False) -> None:
        """`is_new` says that this call waited for the graph."""
        with self._lock:
            if id(graph) not in self._seen:
                self._seen[id(graph)] = graph
                shared = dataclasses.replace(graph, build_s=0.0, is_cached=bool(graph.tasks))
                self._report.graphs.append(graph if is_new else shared)
            self._report.compiled_calls += is_compiled
            self._report.framework_calls += not is_compiled

    def report(self) -> Report:
        return dataclasses.replace(self._report, graphs=list(self._report.graphs))


class Caller:
    """Of a forward graph and its backward graph, which runs after the wrapper has returned."""

    def __init__(self) -> None:
        self._last = Ledger()

    def ledger(self, *, is_backward: bool = False) -> Ledger:
        frame = None if is_backward else sys._getframe().f_back
        while frame and frame.f_code.co_name != _WRAPPER:
            frame = frame.f_back
        if frame is None:
            return self._last
        ledger = self._last = _ledger_of(frame.f_locals["self"])
        return ledger


def report_of(compiled: Any) -> Report | None:
    """None unless it is from `torch.compile`, or a module whose `forward` or call is."""
    calls = (getattr(compiled, name, None) for name in ("_compiled_call_impl", "forward"))
    for function in (compiled, *calls):
        function = getattr(function, "__func__", function)
        if inspect.isfunction(function) and function.__code__.co_name == _WRAPPER:
            return _ledger_of(inspect.getclosurevars(function).nonlocals["self"]).report()
    return None


def _ledger_of(context: Any) -> Ledger:
    return _ledgers.get(context) or _ledgers.setdefault(context, Ledger())
