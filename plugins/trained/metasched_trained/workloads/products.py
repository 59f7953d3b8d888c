"""The families whose work is sums of products."""

from typing import Any

from tvm import te, tirx

from .draws import Draws


def contraction(draw: Draws) -> list[te.Tensor]:
    """A matrix product, perhaps in a batch, with its operands either way round."""
    batch = [draw.size(2, 48)] * draw.chance(0.3)
    rows = 1 if draw.chance(0.12) else draw.length(2, 1500)
    columns, terms = draw.size(8, 3000), draw.size(8, 3000)
    left, right = draw.one_of(1, 1, 1, -1), draw.one_of(1, -1)
    a = draw.tensor(*batch, *(rows, terms)[::left])
    b = (draw.tensor if batch else draw.weight)(*batch, *(terms, columns)[::right])

    def term(*index: Any) -> Any:
        *outer, i, j, k = index
        return a(*outer, *(i, k)[::left]) * b(*outer, *(k, j)[::right])

    return [a, b, *draw.finished(draw.reduction((*batch, rows, columns), [terms], term))]


def convolution(draw: Draws) -> list[te.Tensor]:
    """Full or depthwise, in one or two dimensions, with the channels first or last."""
    rank, is_depthwise, is_last = draw.one_of(1, 2, 2, 2), draw.chance(0.3), draw.chance(0.6)
    window, stride = draw.one_of(1 + 2 * is_depthwise, 3, 3, 5, 7), draw.one_of(1, 1, 1, 2)
    sides = [draw.length(32, 4000)] if rank == 1 else [draw.size(7, 112)] * 2
    batch, inputs, margin = draw.one_of(1, 1, 2, 4), draw.size(3, 512), window // 2
    filters = inputs if is_depthwise else draw.size(16, 512)

    def ordered(channel: Any, position: Any) -> tuple[Any, ...]:
        return (*position, channel) if is_last else (channel, *position)

    def padding(n: Any, *index: Any) -> Any:
        channel, position = (index[-1], index[:-1]) if is_last else (index[0], index[1:])
        position = tuple(p - margin for p in position)
        inside = (tirx.all(p >= 0, p < side) for p, side in zip(position, sides, strict=True))
        return tirx.if_then_else(tirx.all(*inside), x(n, *ordered(channel, position)), 0.0)

    wider = batch, *ordered(inputs, [side + 2 * margin for side in sides])
    is_padded = margin > 0 and (bool(draw.typical) or draw.chance(0.6))
    x = draw.tensor(batch, *ordered(inputs, sides)) if is_padded else draw.tensor(*wider)
    source = draw.stage(wider, padding) if is_padded else x
    summed = [inputs] * (not is_depthwise) + [window] * rank
    w = draw.weight(*ordered(filters, summed))

    def term(n: Any, *index: Any) -> Any:
        own, taps = index[: rank + 1], index[rank + 1 :]
        f, position = (own[-1], own[:-1]) if is_last else (own[0], own[1:])
        at = [p * stride + tap for p, tap in zip(position, taps[-rank:], strict=True)]
        return source(n, *ordered(f if is_depthwise else taps[0], at)) * w(*ordered(f, taps))

    shape = batch, *ordered(filters, [(side - 1) // stride + 1 for side in sides])
    return [x, w, *draw.finished(draw.reduction(shape, summed, term))]


def chain(draw: Draws) -> list[te.Tensor]:
    """Two products in a row, with a function or a normalisation between them."""
    batch = [draw.size(2, 16)] * draw.chance(0.5)
    rows, inner, middle = draw.length(8, 1024), draw.size(16, 256), draw.size(64, 2048)
    make, order = draw.tensor if batch else draw.weight, draw.one_of(1, -1)
    x, up = draw.tensor(*batch, rows, inner), make(*batch, *(inner, middle)[::order])
    down = make(*batch, middle, draw.size(16, 256))
    wide = draw.reduction(
        (*batch, rows, middle),
        [inner],
        lambda *i: x(*i[:-2], i[-1]) * up(*i[:-3], *(i[-1], i[-2])[::order]),
    )
    hidden = draw.mapped(wide)
    if draw.chance(0.4):
        raw, total = (
            hidden,
            draw.reduction(wide.shape[:-1], [middle], lambda *i: te.abs(hidden(*i))),
        )
        hidden = draw.stage(wide.shape, lambda *i: raw(*i) / (1 + total(*i[:-1])))
    shape = *batch, rows, down.shape[-1]
    y = draw.reduction(
        shape, [middle], lambda *i: hidden(*i[:-2], i[-1]) * down(*i[:-3], i[-1], i[-2])
    )
    return [x, up, down, y]


def gradient(draw: Draws) -> list[te.Tensor]:
    """What a backward pass computes: long sums over the batch, often with several results."""
    return draw.one_of(_of_dense, _of_filters, _of_scaling)(draw)


def _of_dense(draw: Draws) -> list[te.Tensor]:
    rows, inputs, outputs = draw.length(32, 4096), draw.size(16, 1024), draw.size(10, 1024)
    x, y, dy = (draw.tensor(rows, size) for size in (inputs, outputs, outputs))
    slope = draw.function()
    dz = draw.stage(y.shape, lambda i, j: dy[i, j] * slope(y[i, j]))
    dw = draw.reduction((outputs, inputs), [rows], lambda j, k, i: dz[i, j] * x[i, k])
    db = draw.reduction([outputs], [rows], lambda j, i: dz[i, j])
    return [x, y, dy, dw, *[db] * draw.chance(0.5)]


def _of_filters(draw: Draws) -> list[te.Tensor]:
    batch, side, window = draw.length(1, 16), draw.size(7, 56), draw.one_of(1, 3, 3, 5)
    inputs, filters = draw.size(3, 128), draw.size(8, 128)
    x = draw.tensor(batch, side + window - 1, side + window - 1, inputs)
    dy = draw.tensor(batch, side, side, filters)
    dw = draw.reduction(
        (window, window, inputs, filters),
        (batch, side, side),
        lambda u, v, c, f, n, i, j: x[n, i + u, j + v, c] * dy[n, i, j, f],
    )
    return [x, dy, dw]


def _of_scaling(draw: Draws) -> list[te.Tensor]:
    rows, width = draw.length(16, 8192), draw.size(32, 2048)
    y, dy, gain = draw.tensor(rows, width), draw.tensor(rows, width), draw.tensor(width)
    along = draw.reduction([rows], [width], lambda i, j: y[i, j] * dy[i, j] * gain[j])
    dx = draw.stage(y.shape, lambda i, j: dy[i, j] * gain[j] - y[i, j] * along[i])
    dgain = draw.reduction([width], [rows], lambda j, i: y[i, j] * dy[i, j])
    return [y, dy, gain, dx, *[dgain] * draw.chance(0.6)]
