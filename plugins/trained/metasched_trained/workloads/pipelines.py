"""The families of several cheap stages, where most depends on what is fused."""

from collections.abc import Callable
from typing import Any

from tvm import te

from .draws import Draws

_COMPARISONS: list[Callable[[Any, Any], Any]] = [
    te.min,
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: te.max(a - b, 0.0),
    lambda a, b: (a - b) * (a - b) / (1 + te.abs(b)),
    lambda a, b: (a + b) * (a - b),
]


def stencil(draw: Draws) -> list[te.Tensor]:
    """A few stages over an image or a volume, each of which reads neighbours in earlier ones."""
    planes = [draw.size(2, 32)] * draw.chance(0.3)
    x = draw.tensor(*planes, draw.size(48, 2500), draw.size(48, 3000))
    stages = [x]
    for _ in range(draw.one_of(1, 2, 2, 3, 3, 4)):
        if len(stages) > 1 and draw.chance(0.3):
            stages.append(_product(draw, stages[-1], draw.rng.choice(stages)))
        stages.append(_window(draw, stages[-1]))
    return [x, stages[-1]]


def _window(draw: Draws, x: te.Tensor) -> te.Tensor:
    height, width = draw.one_of((1, 3), (3, 1), (3, 3), (3, 3), (1, 5), (5, 1), (2, 2), (5, 5))
    shape = *x.shape[:-2], x.shape[-2] - height + 1, x.shape[-1] - width + 1

    def at(*index: Any) -> Any:
        *outer, i, j, u, v = index
        return x(*outer, i + u, j + v)

    if draw.chance(0.2):
        return draw.reduction(shape, (height, width), at, draw.one_of(te.sum, te.max))
    grid = [(u, v) for u in range(height) for v in range(width)]
    taps = sorted(draw.rng.sample(grid, min(len(grid), draw.one_of(5, 9))))
    weights = [draw.one_of(1.0, 1.0, 0.25, -0.5) for _ in taps]
    terms = list(zip(weights, taps, strict=True))
    return draw.stage(shape, lambda *i: sum(weight * at(*i, *tap) for weight, tap in terms))


def _product(draw: Draws, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    function = draw.function()
    return draw.stage(a.shape, lambda *index: a(*index) * function(b(*index)))


def pairwise(draw: Draws) -> list[te.Tensor]:
    """A score for each pair of two sets of points, which may be reduced again over one set."""
    count, others = draw.length(64, 4000), draw.size(64, 4000)
    width = draw.one_of(2, 3, 4, draw.size(8, 256), draw.size(8, 256))
    x, y, compare = (
        draw.tensor(count, width),
        draw.weight(others, width),
        draw.one_of(*_COMPARISONS),
    )
    fold = draw.one_of(te.sum, te.sum, te.sum, te.max)
    scores = draw.reduction(
        (count, others), [width], lambda i, j, k: compare(x[i, k], y[j, k]), fold
    )
    if width > 4 and draw.chance(0.5):
        return [x, y, scores]
    near = draw.mapped(scores)
    if draw.chance(0.3):
        return [x, y, draw.reduction(x.shape, [others], lambda i, k, j: near[i, j] * y[j, k])]
    fold = draw.one_of(te.sum, te.sum, te.min)
    return [x, y, draw.reduction([count], [others], lambda i, j: near[i, j], fold)]


def scan(draw: Draws) -> list[te.Tensor]:
    """A state that is carried along a sequence, and updated elementwise or through a matrix."""
    shape = draw.length(16, 1024), draw.size(1, 32), draw.size(16, 512)
    x, state, function = draw.tensor(*shape), draw.tensor(*shape), draw.one_of(te.tanh, te.sigmoid)
    if draw.chance(0.4):
        w = draw.weight(shape[2], shape[2])
        mixed = draw.reduction(shape, shape[2:], lambda t, b, h, k: state[t - 1, b, k] * w[k, h])
        new = draw.stage(shape, lambda t, b, h: function(mixed[t, b, h] / 64 + x[t, b, h]))
    else:
        w = draw.tensor(*shape)
        new = draw.stage(
            shape, lambda t, b, h: state[t - 1, b, h] * function(w[t, b, h]) + x[t, b, h]
        )
    first = draw.stage((1, *shape[1:]), lambda _, b, h: x[0, b, h])
    return [x, w, *draw.finished(te.scan(first, new, state))]


def rowwise(draw: Draws) -> list[te.Tensor]:
    """Statistics of rows or columns, the elements scaled by them, and plain elementwise work."""
    shape = draw.length(4, 8192), draw.size(16, 8192)
    x, along = draw.tensor(*shape), draw.one_of(1, 1, -1)

    def summary(y: te.Tensor, fold: Any) -> te.Tensor:
        kept, summed = shape[::along]
        return draw.reduction([kept], [summed], lambda i, k: y(*(i, k)[::along]), fold)

    def centred(y: te.Tensor) -> te.Tensor:
        centre, function = summary(y, draw.one_of(te.sum, te.max)), draw.function()
        return draw.stage(shape, lambda *i: function(y(*i) - centre[i[::along][0]] / 64))

    y, passes = x, draw.one_of(0, 1, 1, 2, 2)
    for _ in range(passes):
        y = centred(y)
    if draw.chance(0.25):
        return [x, summary(draw.mapped(y), te.sum)]
    if not passes:
        y = draw.mapped(draw.stage(shape[::along], lambda *i: x(*i[::along])))
    return [x, *draw.finished(y)]
