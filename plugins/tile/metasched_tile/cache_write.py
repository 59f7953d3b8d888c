"""Accumulating in a private buffer."""

from metasched.rules import Block, Choice, Role, Rule, Schedule


class CacheWrite(Rule):
    """Accumulate each tile of the result in a buffer of its own, and store it when it is done."""

    name = "cache-write"

    def place(self, sch: Schedule, block: Block) -> None:
        plan = sch.plan_of(block)
        loop = plan.innermost(Role.OUTPUT) if plan else None
        if plan is None or loop is None or plan.has_accumulator:
            return
        if sch.sample("use", Choice([True, False], [12, 1])):
            copy = sch.cache_write(block, 0, "local")
            sch.reverse_compute_at(copy, loop)
            plan.has_accumulator = True
