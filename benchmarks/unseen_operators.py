"""Operators that neither the rules' defaults nor the trained model were made for.

metasched tune benchmarks/unseen_operators.py:cost_volume --time 10s
"""

from tvm import te

KIN = {
    "cost_volume": "convolution",
    "locally_connected": "convolution",
    "bilinear": "contraction",
    "shortest_paths": "pairwise",
    "chamfer": "pairwise",
    "diffusion": "stencil",
    "block_transform": "chain",
    "group_norm": "rowwise",
}
"""For each, the generated family that is most like it. A fair judge's model has not seen that."""
CONSTANTS = {"locally_connected": ("w",), "bilinear": ("w",), "block_transform": ("basis",)}


def over(*extents):
    return [te.reduce_axis((0, extent), f"r{n}") for n, extent in enumerate(extents)]


def cost_volume():
    """For optical flow: each pixel's product with the 7x7 around it in the next frame."""
    a, b = te.placeholder((48, 40, 96), name="a"), te.placeholder((48, 46, 102), name="b")
    [c] = over(48)
    y = te.compute((7, 7, 40, 96), lambda u, v, i, j: te.sum(a[c, i, j] * b[c, i + u, j + v], c))
    return [a, b, y]


def locally_connected():
    """A convolution whose filters differ from place to place."""
    x, w = te.placeholder((12, 44, 24), name="x"), te.placeholder((40, 5, 24, 56), name="w")
    u, c = over(5, 24)
    y = te.compute((12, 40, 56), lambda n, i, f: te.sum(x[n, i + u, c] * w[i, u, c, f], [u, c]))
    return [x, w, y]


def bilinear():
    a, b = te.placeholder((100, 36), name="a"), te.placeholder((100, 28), name="b")
    w, (i, j) = te.placeholder((72, 36, 28), name="w"), over(36, 28)
    y = te.compute((100, 72), lambda n, o: te.sum(a[n, i] * w[o, i, j] * b[n, j], [i, j]))
    return [a, b, w, y]


def shortest_paths():
    """One squaring of a matrix of distances, with minima for sums and sums for products."""
    d, [k] = te.placeholder((300, 300), name="d"), over(300)
    return [d, te.compute(d.shape, lambda i, j: te.min(d[i, k] + d[k, j], k))]


def chamfer():
    """In each of a batch of clouds, each point's distance from the nearest of another cloud."""
    x, y = te.placeholder((6, 700, 3), name="x"), te.placeholder((6, 900, 3), name="y")
    k, m = over(3, 900)

    def squared(n, i, j):
        return te.sum((x[n, i, k] - y[n, j, k]) * (x[n, i, k] - y[n, j, k]), k)

    apart = te.compute((6, 700, 900), squared, "apart")
    return [x, y, te.compute((6, 700), lambda n, i: te.min(apart[n, i, m], m), "nearest")]


def diffusion():
    """Two steps of the heat equation in a volume."""

    def step(u, name):
        def cell(i, j, k):
            faces = u[i, j + 1, k + 1] + u[i + 2, j + 1, k + 1] + u[i + 1, j, k + 1]
            faces += u[i + 1, j + 2, k + 1] + u[i + 1, j + 1, k] + u[i + 1, j + 1, k + 2]
            return 0.4 * u[i + 1, j + 1, k + 1] + 0.1 * faces

        return te.compute([size - 2 for size in u.shape], cell, name)

    u = te.placeholder((68, 84, 124), name="u")
    return [u, step(step(u, "once"), "twice")]


def block_transform():
    """The two-dimensional transform of each 8x8 block of an image, as in JPEG."""
    x, basis = te.placeholder((60, 8, 80, 8), name="x"), te.placeholder((8, 8), name="basis")
    r, s = over(8, 8)
    down = te.compute(x.shape, lambda i, u, j, v: te.sum(basis[u, r] * x[i, r, j, v], r), "down")
    y = te.compute(x.shape, lambda i, u, j, v: te.sum(down[i, u, j, s] * basis[v, s], s), "y")
    return [x, basis, y]


def group_norm():
    """With the channels last, in 12 groups of 10, and then SiLU."""
    x = te.placeholder((2, 900, 12, 10), name="x")
    (p, c), (q, d) = over(900, 10), over(900, 10)
    total = te.compute((2, 12), lambda n, g: te.sum(x[n, p, g, c], [p, c]), "total")
    centred = te.compute(x.shape, lambda n, i, g, k: x[n, i, g, k] - total[n, g] / 9000, "centred")
    squares = te.compute(
        (2, 12), lambda n, g: te.sum(centred[n, q, g, d] * centred[n, q, g, d], [q, d]), "squares"
    )
    scale = te.compute((2, 12), lambda n, g: te.rsqrt(squares[n, g] / 9000 + 1e-5), "scale")

    def activated(n, i, g, k):
        normed = centred[n, i, g, k] * scale[n, g]
        return normed * te.sigmoid(normed)

    return [x, te.compute(x.shape, activated, "y")]
