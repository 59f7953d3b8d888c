"""Programs of several stages, small enough to check many schedules of."""

import math

from tvm import te, tirx

from metasched.rules import recurrence

LOWEST = te.comm_reducer(lambda a, b: tirx.max(a, b), lambda dtype: tirx.const(-math.inf, dtype))


def over(extent):
    return te.reduce_axis((0, extent))


def size(extent):
    return te.var(extent) if isinstance(extent, str) else extent


def blur(rows=101, columns=203, dtype="float32"):
    rows, columns = size(rows), size(columns)
    x = te.placeholder((rows + 2, columns + 2), dtype, "x")
    h = te.compute((rows + 2, columns), lambda i, j: x[i, j] + x[i, j + 1] * x[i, j + 2], "h")
    return [x, te.compute((rows, columns), lambda i, j: h[i, j] - h[i + 1, j] + h[i + 2, j], "y")]


def padded_steps(rows=90, columns=160):
    """Three steps of heat flow, each with zeros around it."""

    def step(u):
        def at(i, j):
            inside = tirx.all(i >= 0, i < rows, j >= 0, j < columns)
            return tirx.if_then_else(inside, u[i, j], 0.0)

        return te.compute(
            u.shape,
            lambda i, j: at(i - 1, j) + at(i + 1, j) + at(i, j - 1) + at(i, j + 1) - u[i, j],
        )

    x = te.placeholder((rows, columns), name="x")
    return [x, step(step(step(x)))]


def clamped_edges(rows=160, columns=128):
    def at(u, i, j):
        return u[tirx.max(tirx.min(i, rows - 1), 0), tirx.max(tirx.min(j, columns - 1), 0)]

    x = te.placeholder((rows, columns), name="x")
    h = te.compute(x.shape, lambda i, j: at(x, i, j - 1) * at(x, i, j + 1) + x[i, j], "h")
    return [x, te.compute(x.shape, lambda i, j: at(h, i - 1, j) + at(h, i + 1, j), "y")]


def volume():
    x, w = te.placeholder((21, 23, 70), name="x"), te.placeholder((5,), name="w")
    a, b, c = over(5), over(5), over(5)
    u = te.compute((21, 23, 66), lambda i, j, k: te.sum(x[i, j, k + a] * w[a], a), "u")
    v = te.compute((21, 19, 66), lambda i, j, k: te.sum(u[i, j + b, k] * w[b], b), "v")
    return [x, w, te.compute((17, 19, 66), lambda i, j, k: te.sum(v[i + c, j, k] * w[c], c), "y")]


def signal():
    x, k = te.placeholder((20011,), name="x"), over(40)
    energy = te.compute((20010,), lambda i: te.tanh(x[i + 1] - x[i]), "energy")
    return [x, te.compute((19971,), lambda i: te.max(energy[i + k], k), "y")]


def pyramid():
    """Down by two, back up, and mirrored."""
    x = te.placeholder((130, 130), name="x")
    smooth = te.compute((129, 129), lambda i, j: x[i, j] * x[i + 1, j + 1], "smooth")
    half = te.compute((64, 64), lambda i, j: smooth[2 * i, 2 * j] + smooth[2 * i + 1, 2 * j + 2])
    return [x, te.compute((128, 128), lambda i, j: half[i // 2, j // 2] - smooth[127 - i, j], "y")]


def convolutions():
    x, a = te.placeholder((1, 31, 30, 16), name="x"), te.placeholder((3, 3, 16), name="a")
    b, (r, s, c) = te.placeholder((16, 24), name="b"), (over(3), over(3), over(16))
    depthwise = te.compute(
        (1, 29, 28, 16), lambda n, i, j, o: te.sum(x[n, i + r, j + s, o] * a[r, s, o], [r, s])
    )
    relu = te.compute(depthwise.shape, lambda *i: tirx.max(depthwise(*i), 0.0), "relu")
    y = te.compute((1, 29, 28, 24), lambda n, i, j, o: te.sum(relu[n, i, j, c] * b[c, o], c))
    u, v = over(2), over(2)
    pooled = te.compute(
        (1, 14, 14, 24), lambda n, i, j, o: te.max(y[n, 2 * i + u, 2 * j + v, o], [u, v])
    )
    return [x, a, b, pooled]


def _distances(rows, columns, width):
    x = te.placeholder((size(rows), width), name="x")
    y, k = te.placeholder((size(columns), width), name="y"), over(width)
    shape = x.shape[0], y.shape[0]
    return (
        x,
        y,
        te.compute(shape, lambda i, j: te.sum((x[i, k] - y[j, k]) * (x[i, k] - y[j, k]), k)),
    )


def nearest(rows=131, columns=257, width=20):
    x, y, squared = _distances(rows, columns, width)
    j = over(y.shape[0])
    return [x, y, te.compute(x.shape[:1], lambda i: te.min(squared[i, j], j), "least")]


def forces(rows=131, columns=257):
    x, y, squared = _distances(rows, columns, 3)
    pull = te.compute(squared.shape, lambda i, j: 1 / te.sqrt(squared[i, j] + 0.1), "pull")
    j = over(y.shape[0])
    return [x, y, te.compute(x.shape, lambda i, c: te.sum(pull[i, j] * (y[j, c] - x[i, c]), j))]


def log_sum_exp(rows=70, columns=301):
    x, y, squared = _distances(rows, columns, 12)
    a, b = over(y.shape[0]), over(y.shape[0])
    top = te.compute(x.shape[:1], lambda i: te.max(-squared[i, a], a), "top")
    total = te.compute(top.shape, lambda i: te.sum(te.exp(-squared[i, b] - top[i]), b), "total")
    return [x, y, te.compute(top.shape, lambda i: top[i] + te.log(total[i]), "y")]


def gated_mlp(rows=50, dtype="float32"):
    x = te.placeholder((size(rows), 48), dtype, "x")
    gate, up = (te.placeholder((48, 200), dtype, name) for name in ("gate", "up"))
    down = te.placeholder((200, 48), name="down")

    def times(a, w):
        k = over(w.shape[0])
        return te.compute(
            (a.shape[0], w.shape[1]),
            lambda i, j: te.sum(a[i, k].astype("float32") * w[k, j].astype("float32"), k),
        )

    g, u = times(x, gate), times(x, up)
    hidden = te.compute(g.shape, lambda i, j: g[i, j] * te.sigmoid(g[i, j]) * u[i, j], "hidden")
    return [x, gate, up, down, times(hidden, down)]


def attention(rows=77, keys=141, mask=None, shared=1, largest=te.max, dtype="float32"):
    sizes = {extent: size(extent) for extent in (rows, keys)}
    rows, keys, heads, width = sizes[rows], sizes[keys], 4, 24
    q = te.placeholder((heads, rows, width), dtype, "q")
    k, v = (te.placeholder((heads // shared, keys, width), dtype, name) for name in "kv")
    given = te.placeholder((rows, keys), "bool" if mask == "boolean" else dtype, "mask")
    d, a, b, c = over(width), over(keys), over(keys), over(keys)
    never = tirx.const(-math.inf, dtype)

    def masked(h, i, j):
        x = s[h, i, j] * tirx.const(0.2, dtype)
        return {
            None: x,
            "causal": tirx.if_then_else(j <= i + (keys - rows), x, never),
            "window": x + tirx.Select(tirx.any(j > i, j < i - 20), never, tirx.const(0, dtype)),
            "additive": x + given[i, j].astype(dtype),
            "boolean": tirx.Select(tirx.any(given[i, j].astype("bool"), j < 1), x, never),
        }[mask]

    square = heads, rows, keys
    s = te.compute(square, lambda h, i, j: te.sum(q[h, i, d] * k[h // shared, j, d], d), "s")
    m = te.compute(square, masked, "m")
    top = te.compute(square[:2], lambda h, i: largest(m[h, i, a], a), "top")
    p = te.compute(square, lambda h, i, j: te.exp(m[h, i, j] - top[h, i]), "p")
    total = te.compute(square[:2], lambda h, i: te.sum(p[h, i, b], b), "total")
    w = te.compute(square, lambda h, i, j: p[h, i, j] / total[h, i], "w")
    y = te.compute(q.shape, lambda h, i, j: te.sum(w[h, i, c] * v[h // shared, c, j], c), "y")
    return [q, k, v, *[given] * (mask in ("additive", "boolean")), y]


def narrow_attention(rows=77, keys=141, width=64, is_causal=True, dtype="float16", heads=(2, 1)):
    """As on tensor cores: both products take 16 bits. `heads` are the queries' and the keys'."""
    sizes = {extent: size(extent) for extent in (rows, keys)}
    rows, keys, shared = sizes[rows], sizes[keys], heads[0] // heads[1]
    q = te.placeholder((heads[0], rows, width), dtype, "q")
    k, v = (te.placeholder((heads[1], keys, width), dtype, name) for name in "kv")
    d, a, b, c = over(width), over(keys), over(keys), over(keys)

    def product(x, y, axis):
        return te.sum(x.astype("float32") * y.astype("float32"), axis)

    def logit(h, i, j):
        x = s[h, i, j] * width**-0.5
        return tirx.Select(j <= i, x, tirx.const(-math.inf, "float32")) if is_causal else x

    square = heads[0], rows, keys
    s = te.compute(square, lambda h, i, j: product(q[h, i, d], k[h // shared, j, d], d), "s")
    m = te.compute(square, logit, "m")
    top = te.compute(square[:2], lambda h, i: te.max(m[h, i, a], a), "top")
    p = te.compute(square, lambda h, i, j: te.exp(m[h, i, j] - top[h, i]), "p")
    total = te.compute(square[:2], lambda h, i: te.sum(p[h, i, b], b), "total")
    w = te.compute(square, lambda h, i, j: (p[h, i, j] / total[h, i]).astype(dtype), "w")
    o = te.compute(q.shape, lambda h, i, j: product(w[h, i, c], v[h // shared, c, j], c), "o")
    return [q, k, v, te.compute(q.shape, lambda *i: o(*i).astype(dtype), "y")]


def siblings(rows=70, columns=96, depth=160):
    """Three products of one input, each with its bias."""
    x, tensors = te.placeholder((size(rows), depth), "float16", "x"), []

    def dense(name):
        w, k = te.placeholder((columns, depth), "float16", f"w{name}"), over(depth)
        bias, shape = te.placeholder((columns,), "float16", f"b{name}"), (x.shape[0], columns)
        sums = te.compute(
            shape, lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k)
        )
        tensors.extend([w, bias])
        return te.compute(shape, lambda i, j: (sums[i, j] + bias[j]).astype("float16"), name)

    results = list(map(dense, "qkv"))
    return [x, *tensors, *results]


def residual_and_norm(rows=37, columns=1024):
    x, y = (te.placeholder((size(rows), columns), "float16", name) for name in "xy")
    h, k = te.compute(x.shape, lambda i, j: x[i, j] + y[i, j], "h"), over(columns)
    wide = te.compute(x.shape, lambda i, j: h[i, j].astype("float32"), "wide")
    squares = te.compute(x.shape[:1], lambda i: te.sum(wide[i, k] * wide[i, k], k), "squares")
    scale = te.compute(x.shape[:1], lambda i: te.rsqrt(squares[i] / columns + 1e-6), "scale")
    return [x, y, h, te.compute(x.shape, lambda i, j: (wide[i, j] * scale[i]).astype("float16"))]


def centred_attention():
    """Its sums depend on each other, and not as a softmax's do."""
    x, y, squared = _distances(60, 150, 16)
    a, b = over(150), over(150)
    total = te.compute((60,), lambda i: te.sum(squared[i, a], a), "total")
    w = te.compute(squared.shape, lambda i, j: te.tanh(squared[i, j] - total[i] / 150), "w")
    return [x, y, te.compute((60, 16), lambda i, c: te.sum(w[i, b] * y[b, c], b), "z")]


def mean_shift(rows=131, columns=257):
    """Two outputs, of which one reads the other."""
    x, y, squared = _distances(rows, columns, 3)
    near = te.compute(squared.shape, lambda i, j: te.exp(-squared[i, j] / 8), "near")
    a, b = over(y.shape[0]), over(y.shape[0])
    mass = te.compute(x.shape[:1], lambda i: te.sum(near[i, a], a), "mass")
    pull = te.compute(x.shape, lambda i, c: te.sum(near[i, b] * y[b, c], b), "pull")
    return [x, y, mass, te.compute(x.shape, lambda i, c: pull[i, c] / mass[i], "centre")]


def rnn(steps=50, batch=4, units=32):
    shape = size(steps), size(batch), units
    x, w = te.placeholder(shape, name="x"), te.placeholder((units, units), name="w")
    state, k = te.placeholder(shape, name="state"), over(units)
    mixed = te.compute(shape, lambda t, b, h: te.sum(state[t - 1, b, k] * w[k, h], k), "mixed")
    new = te.compute(shape, lambda t, b, h: te.tanh(mixed[t, b, h] + x[t, b, h]), "new")
    return [x, w, te.scan(te.compute((1, *shape[1:]), lambda _, *i: x(0, *i)), new, state)]


def second_order_filter(steps=70, channels=100):
    shape = size(steps), size(channels)
    x, y = te.placeholder(shape, name="x"), te.placeholder(shape, name="y")
    new = te.compute(shape, lambda t, c: x[t, c] + y[t - 1, c] / 2 - y[t - 2, c] / 4, "new")
    return [x, te.scan(te.compute((2, shape[1]), lambda t, c: 1.0), new, y)]


def state_space(steps=40, channels=72, width=8):
    """A few numbers for each channel. It gives out their sum twice over, and the last state."""
    x, a = te.placeholder((steps, channels), name="x"), te.placeholder((channels, width), name="a")

    def step(t, states):
        (old,), k = states, over(width)
        new = te.compute(a.shape, lambda c, n: te.sigmoid(a[c, n]) * old[c, n] + x[t, c], "new")
        total = te.compute((1, channels), lambda _, c: te.sum(new[c, k], k), "total")
        return [new], [
            total,
            te.compute((1, channels), lambda row, c: x[row, c] + total[row, c], "more"),
        ]

    return [x, a, *recurrence(steps, [a], step, lasts=[0])]
