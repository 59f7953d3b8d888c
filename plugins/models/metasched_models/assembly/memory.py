"""Giving each of a variant's values a place in memory."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.backends import ALIGNMENT, Argument, Entry, Place, Signature, Step
from metasched.sizes import Extent, maximum, value_of

from ..variants import Call, Variant


def lay_out(
    variant: Variant,
    kernels: Sequence[Signature],
    weights: Sequence[Iterable[int]],
    weight_bytes: int,
) -> Entry:
    """`weights` has, for each call, the offsets of its kept and its packed constants."""
    offsets, scratch_bytes = share_scratch(variant, kernels)
    places = {name: Place("scratch", offset) for name, offset in offsets.items()}
    places |= {
        a.name: Place("argument", n) for n, a in enumerate(variant.arguments, len(variant.sizes))
    }
    for name, (cache, offset) in variant.tails.items():
        places[name] = replace(places[cache], offset=offset)
    steps = []
    for call, prepared in zip(variant.calls, weights, strict=True):
        kernel, count = kernels[call.task], len(call.sizes)
        fixed = [Place("weights", offset) for offset in prepared]
        fixed += [Place("size", call.sizes[size.name]) for size in kernel.sizes]
        varying = [position - count for position in kernel.varying[count:]]
        at = {operand: n for n, operand in enumerate(varying, len(fixed))}
        bounds = tuple(replace(bound, operand=at[bound.operand]) for bound in call.bounds)
        operands = (places[call.operands[position]] for position in varying)
        steps.append(Step(call.task, (*fixed, *operands), bounds, call.sizes))
    return Entry(variant.signature, tuple(steps), scratch_bytes, weight_bytes)


def padded(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def share_scratch(
    variant: Variant, kernels: Sequence[Signature]
) -> tuple[dict[str, Extent], Extent]:
    """The offset of each intermediate value, and the size of them all.

    Values whose lives do not overlap share a slot. That keeps the caches warm, and unlike a
    closer packing it holds for any open sizes.
    """
    arguments = {*(argument.name for argument in variant.arguments), *variant.tails}
    last_use = {name: n for n, call in enumerate(variant.calls) for name in call.operands}
    slots: list[dict[str, Extent]] = []
    """The values that each has held, with their sizes."""
    room: list[int] = []
    for number, call in enumerate(variant.calls):
        for name, argument in call.tensors(kernels[call.task].arguments):
            if argument.kind != "output" or name in arguments:
                continue
            nbytes = _nbytes(argument, call)
            typical = value_of(nbytes, variant.sizes)
            free = [n for n, held in enumerate(slots) if last_use[next(reversed(held))] < number]
            slot = min(free, key=lambda n: (max(0, typical - room[n]), room[n]), default=len(slots))
            if not free:
                slots.append({})
                room.append(0)
            slots[slot][name], room[slot] = nbytes, max(room[slot], typical)
    widths = (functools.reduce(maximum, dict.fromkeys(held.values())) for held in slots)
    *starts, total = itertools.accumulate(widths, initial=0)
    return {name: start for held, start in zip(slots, starts, strict=True) for name in held}, total


def _nbytes(argument: Argument, call: Call) -> Extent:
    count: Any = math.prod(value_of(extent, call.sizes) for extent in argument.extents)
    return padded(count * np.dtype(argument.dtype).itemsize)
