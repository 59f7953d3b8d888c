"""A plugin whose rules go wrong in every way that the tuner must survive."""

import os
import time
from typing import Literal

import tvm_ffi
from tvm import tirx

import metasched
from metasched.rules import Choice, Reject, Rule, Space, find

DAWDLE_SECONDS = 0.002


class Miscompile(Rule):
    """Schedules that TVM accepts, and that compute a wrong matmul."""

    name = "miscompile"
    how: Literal["idle-lanes", "buffer-in-vector", "across-rows", "fused-kinds"]

    def rewrite(self, sch):
        (block,) = sch.blocks()
        i, j, k = sch.loops(block)
        if self.how == "idle-lanes":
            sch.rfactor(sch.split(k, [None, 16])[1], 2)
        elif self.how == "buffer-in-vector":
            sch.reverse_compute_at(sch.cache_write(block, 0, "local"), j)
            sch.vectorize(j)
        elif self.how == "across-rows":
            store = sch.cache_write(block, 0, "local")
            sch.reverse_compute_at(store, sch.split(sch.fuse(i, j), [2, 26])[0])
        else:
            outer, inner = sch.split(sch.fuse(j, k), [None, 2])
            sch.reorder(inner, outer)


def _append(sch, statement):
    """Run `statement` after the last store's loops."""
    *_, last = find(sch.func.body, tirx.For)
    extended = tirx.SeqStmt([last, statement])
    swap = (tirx.For, lambda loop: extended if loop.same_as(last) else loop)
    sch.rewrite(sch.func.with_body(tvm_ffi.structural_map(sch.func.body, swap)))


def _call(name, *args):
    return tirx.Evaluate(tirx.call_extern("int32", name, *args))


def _scribble(buffer, *index):
    return tirx.BufferStore(buffer, tirx.const(0.125, "float32"), list(index))


def _hoard(sch):
    hoard = tirx.decl_buffer((1 << 30,), "float64", "hoard", layout=None)
    return tirx.SeqStmt([tirx.AllocBuffer(hoard), _call("puts", hoard.data)])


def _refuse(sch):
    raise Reject("not today")


FAULTS = {
    "kernel-crashes": lambda sch: _append(sch, _call("abort")),
    "kernel-hangs": lambda sch: _append(sch, _call("sleep", 1000)),
    "kernel-hoards": lambda sch: _append(sch, _hoard(sch)),
    "kernel-is-wrong": lambda sch: _append(sch, _scribble(sch.func.params[-1], 0, 0)),
    "kernel-writes-input": lambda sch: _append(sch, _scribble(sch.func.params[0], 0, 0)),
    "kernel-overruns": lambda sch: _append(
        sch, _scribble(sch.func.params[-1], sch.func.params[-1].shape[0], 0)
    ),
    "kernel-dawdles": lambda sch: _append(sch, _call("usleep", int(DAWDLE_SECONDS * 1e6))),
    "rule-crashes": lambda sch: os.abort(),
    "rule-hangs": lambda sch: time.sleep(1000),
    "rule-hoards": lambda sch: bytearray(1 << 36),
    "rule-raises": lambda sch: {}["a typo"],
    "rule-refuses": _refuse,
    "none": lambda sch: None,
}


class Sabotage(Rule):
    """Draws one of `faults`, the first by default, and one of `variants` harmless marks."""

    name = "sabotage"
    faults: tuple[str, ...]
    variants: int = 1

    def rewrite(self, sch):
        variant = sch.sample("variant", Choice(range(self.variants)))
        sch.annotate(sch.blocks()[0], "variant", variant)
        FAULTS[sch.sample("fault", Choice(self.faults))](sch)


def space_of(*rules):
    return Space("faulty", "cpu", rules)


@metasched.hookimpl
def metasched_rules():
    return [Miscompile, Sabotage]
