"""Register tiles for stencils."""

from metasched.rules import Block, BlockInfo, Choice, CpuTarget, Rule, Schedule, evaluate

_ROWS = (1, 2, 3, 4, 6, 8)
_USUAL_ROWS = 4
_MAX_OPERATIONS = 512
_LEAST_STEPS = 2  # Along each axis, so that loops remain for the threads to share.


class UnrollAndJam(Rule):
    """Compute a few rows of a stencil at once, so that they share loads and common terms.

    for i, j: y[i, j] = f(x[i, j], x[i + 1, j])    ->    for i0, j0, unrolled i1, j1: ...
    """

    name = "unroll-and-jam"
    takes_open_sizes = False

    def tile(self, sch: Schedule, block: Block) -> None:
        info, target, loops = sch.info(block), sch.target, sch.axis_loops(block)
        if not isinstance(target, CpuTarget) or not info or not loops or sch.plan_of(block):
            return
        lanes = target.lanes(info.write.dtype)
        if info.is_reduction or info.axes[-1].extent < _LEAST_STEPS * lanes:
            return
        if (row := _row_axis(info)) is None:
            return
        extent = info.axes[row].extent
        most = min(
            extent // (_LEAST_STEPS * target.threads), _MAX_OPERATIONS // (1 + info.operations)
        )
        weights = {
            rows: 1 / (1 + abs(rows - _USUAL_ROWS)) / (4 if extent % rows else 1)
            for rows in _ROWS
            if rows <= max(1, most)
        }
        if (rows := sch.sample("rows", Choice(weights, weights.values()))) > 1:
            _, jammed = sch.split(loops[row], [None, rows])
            vectors, within = sch.split(loops[-1], [None, lanes])
            sch.reorder(*loops[row + 1 : -1], vectors, jammed, within)
            sch.unroll(jammed)


def _row_axis(info: BlockInfo) -> int | None:
    """The innermost axis, but for the last, along which one operand is read at several offsets."""
    for axis in reversed(range(len(info.axes) - 1)):
        step = {info.axes[axis].var: 1}
        for buffer in {read.buffer for read in info.reads}:
            offsets = {
                int(evaluate(index, {}))
                for read in info.reads_of(buffer)
                for index, axes in zip(read.indices, read.dim_axes, strict=True)
                if axes == {axis} and evaluate(index, step) == evaluate(index, {}) + 1
            }
            if len(offsets) > 1:
                return axis
    return None
