"""What the rules that copy an operand have in common."""

import contextlib

from metasched.rules import Block, Reject, Schedule


def absorb_producers(sch: Schedule, copy: Block) -> None:
    """Padding or casting on the way saves a second pass."""
    for producer in absorbable(sch, copy):
        with contextlib.suppress(Reject):
            sch.compute_inline(producer)


def absorbable(sch: Schedule, block: Block) -> list[Block]:
    """Its elementwise producers that have no other use."""

    def is_so(producer: Block) -> bool:
        produced = sch.info(producer)
        is_private = sch.consumers(producer) == [block] and not sch.is_output(producer)
        return bool(
            produced and not produced.is_reduction and is_private and sch.axis_loops(producer)
        )

    return list(filter(is_so, sch.producers(block)))
