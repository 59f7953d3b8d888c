"""Fusing what follows a tiled block into its tiles."""

from metasched.rules import Block, BlockInfo, Choice, Reject, Role, Rule, Schedule


class FuseEpilogue(Rule):
    """Apply a tiled block's elementwise consumer to each tile, while that is still in registers."""

    name = "fuse-epilogue"

    def place(self, sch: Schedule, block: Block) -> None:
        plan, info = sch.plan_of(block), sch.info(block)
        loop = plan.innermost(Role.OUTPUT) if plan else None
        if not plan or not info or not loop or plan.has_accumulator or sch.is_output(block):
            return
        consumers = sch.consumers(block)
        if len(consumers) != 1 or sch.plan_of(consumers[0]) or not sch.axis_loops(consumers[0]):
            return
        epilogue = sch.info(consumers[0])
        if not epilogue or not _is_elementwise_on(epilogue, info):
            return
        if not sch.sample("use", Choice([True, False], [12, 1])):
            return
        try:
            sch.reverse_compute_at(consumers[0], loop)
        except Reject:  # It has another producer, which is not under this loop.
            return
        sch.set_scope(block, 0, "local")
        plan.has_accumulator = True


def _is_elementwise_on(consumer: BlockInfo, producer: BlockInfo) -> bool:
    """Whether each iteration reads its own element. TVM moves other consumers wrongly."""
    reads = consumer.reads_of(producer.write.buffer)
    axes = [axis for axis in consumer.spatial_axes if consumer.axes[axis].extent > 1]
    layouts = {tuple(read.dim_of(axis) for axis in axes) for read in reads}
    if consumer.is_reduction or consumer.is_conditional or len(layouts) != 1:
        return False
    (dims,) = layouts
    return None not in dims and len(dims) == sum(extent > 1 for extent in producer.write.shape)
