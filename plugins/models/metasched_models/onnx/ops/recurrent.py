"""LSTM, GRU and RNN. The inputs' share of the gates is one large matmul, and the rest is a scan.

Within a round, tensors are (1, batch, units).
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...graph import hints
from ...graph.nodes import Node, Unsupported, constant
from ...graph.scanning import scan
from ...graph.symbolic import iota
from ...graph.tensors import (
    along,
    apply,
    broadcast,
    cast,
    concat,
    matmul,
    reshape,
    transpose,
    widened,
)
from .elementwise import clip as clipped
from .table import CONVERTERS, converts

Activation = Callable[[Node], Node]
Cell = Callable[..., list[Node]]
"""From the inputs' share of the gates and the states, to the next states. The first is output."""
Direction = tuple[Node, list[Node]]
"""Every round's output, and the last states."""

_PARAMETERS = {"leakyrelu": ("alpha",), "elu": ("alpha",), "hardsigmoid": ("alpha", "beta")}
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softplus", "LeakyRelu", "Elu", "HardSigmoid")

add, mul = (functools.partial(apply, function) for function in ("add", "mul"))


@converts("LSTM")
def lstm(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    first_h: Node | None = None,
    first_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Node, ...]:
    layer = _Layer(x, w, r, bias, lengths, ("Sigmoid", "Tanh", "Tanh"), **attributes)

    def direction(way: int) -> Direction:
        f, g, h = layer.activations[way]
        peeps = _split(layer.row(peepholes, way), 2, 3) if peepholes else []

        def cell(given: Node, last_h: Node, last_c: Node) -> list[Node]:
            gates = _split(add(matmul(last_h, layer.weights(way)), given), 2, 4)

            def gate(number: int, c: Node) -> Node:
                total = add(gates[number], mul(c, peeps[number])) if peeps else gates[number]
                return f(layer.clip(total))

            keep = apply("sub", 1, gate(0, last_c)) if input_forget else gate(2, last_c)
            c = add(mul(keep, last_c), mul(gate(0, last_c), g(layer.clip(gates[3]))))
            return [mul(gate(1, c), h(c)), c]

        return layer.run(way, cell, add(*layer.biases(way)), first_h, first_c)

    return layer.outputs(direction)


@converts("GRU")
def gru(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    first_h: Node | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Node, ...]:
    layer = _Layer(x, w, r, bias, lengths, ("Sigmoid", "Tanh"), **attributes)

    def direction(way: int) -> Direction:
        f, g = layer.activations[way]
        given_bias, own_bias = layer.biases(way)

        def share(h: Node, gates: slice) -> Node:
            weights, bias = (along(x, 2, gates) for x in (layer.weights(way), own_bias))
            return add(matmul(h, weights), bias)

        def cell(given: Node, h: Node) -> list[Node]:
            given_update, given_reset, given_new = _split(given, 2, 3)
            early = 3 if linear_before_reset else 2  # Else the last waits for the reset gate.
            own = _split(share(h, slice(early * layer.units)), 2, early)
            update = f(layer.clip(add(own[0], given_update)))
            reset = f(layer.clip(add(own[1], given_reset)))
            late = slice(2 * layer.units, None)
            past = mul(reset, own[2]) if linear_before_reset else share(mul(reset, h), late)
            new = g(layer.clip(add(past, given_new)))
            return [add(mul(apply("sub", 1, update), new), mul(update, h))]

        return layer.run(way, cell, given_bias, first_h)

    return layer.outputs(direction)


@converts("RNN")
def rnn(
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    first_h: Node | None = None,
    **attributes: Any,
) -> tuple[Node, ...]:
    layer = _Layer(x, w, r, bias, lengths, ("Tanh",), **attributes)

    def direction(way: int) -> Direction:
        (f,) = layer.activations[way]

        def cell(given: Node, h: Node) -> list[Node]:
            return [f(layer.clip(add(matmul(h, layer.weights(way)), given)))]

        return layer.run(way, cell, add(*layer.biases(way)), first_h)

    return layer.outputs(direction)


class _Layer:
    """What the three have in common. `way` is the number of a direction."""

    def __init__(
        self,
        x: Node,
        w: Node,
        r: Node,
        bias: Node | None,
        lengths: Node | None,
        usual: Sequence[str],
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[bytes] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        output_sequence: int = 0,
    ) -> None:
        self.units = int(r.shape[2])
        self._dtype, self._is_batch_first, self._clip = x.dtype, layout, clip
        self._x, self._w, self._r, self._bias = self._batch_second(x), w, r, bias
        self._backwards = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
        count, self._batch, _ = self._x.shape
        places = iota((count, 1, 1, 1), dtype="int32")
        if lengths:
            hints.is_length(lengths, 1, count)
        self._is_real = lengths and apply("less", places, reshape(lengths, (-1, 1)))
        names = [name.decode() for name in activations] or [*usual] * len(self._backwards)
        given = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
        found = [_activation(name, given) for name in names]
        self.activations = [found[n : n + len(usual)] for n in range(0, len(found), len(usual))]

    def clip(self, x: Node) -> Node:
        return x if self._clip is None else clipped(x, -self._clip, self._clip)

    def row(self, x: Node, way: int) -> Node:
        return reshape(_one(x, way), (1, 1, -1))

    def weights(self, way: int) -> Node:
        return transpose(_one(self._r, way), (0, 2, 1))

    def biases(self, way: int) -> list[Node]:
        """The inputs', and the state's."""
        zeros = broadcast(constant(0, self._dtype), (2, 2 * self._w.shape[1]))
        return _split(self.row(self._bias or zeros, way), 2, 2)

    def run(self, way: int, cell: Cell, bias: Node, *firsts: Node | None) -> Direction:
        def in_turn(x: Node) -> Node:
            return along(x, 0, slice(None, None, -1)) if self._backwards[way] else x

        def step(states: Sequence[Node], rows: Sequence[Node]) -> tuple[list[Node], list[Node]]:
            new = cell(rows[0], *states)
            for is_real in rows[1:]:
                new = [apply("where", is_real, *pair) for pair in zip(new, states, strict=True)]
            return new, new[:1]

        weights = transpose(reshape(_one(self._w, way), self._w.shape[1:]), (1, 0))
        given = add(matmul(widened(self._x), weights), bias)
        count, _, gates = given.shape
        stacks = [reshape(given, (count, 1, self._batch, gates)), *filter(None, [self._is_real])]
        states = [self._first(each, way) for each in firsts]
        lasts, (outputs,) = scan(step, count, states, list(map(in_turn, stacks)))
        every = in_turn(outputs)
        if self._is_real:  # An empty sequence gives zeros, whatever the first state is.
            is_any = reshape(along(self._is_real, 0, slice(1)), (1, -1, 1))
            every = apply("where", self._is_real, every, 0)
            lasts = [apply("where", is_any, last, 0) for last in lasts]
        return every, lasts

    def outputs(self, direction: Callable[[int], Direction]) -> tuple[Node, ...]:
        every, lasts = zip(*map(direction, range(len(self._backwards))), strict=True)
        whole, finals = concat(every, 1), (concat(x, 0) for x in zip(*lasts, strict=True))
        whole = transpose(whole, (2, 0, 1, 3)) if self._is_batch_first else whole
        return tuple(cast(x, self._dtype) for x in (whole, *map(self._batch_second, finals)))

    def _first(self, given: Node | None, way: int) -> Node:
        start = _one(self._batch_second(given), way) if given else widened(constant(0, self._dtype))
        return broadcast(start, (1, self._batch, self.units))

    def _batch_second(self, x: Node) -> Node:
        return transpose(x, (1, 0, 2)) if self._is_batch_first else x


def _one(x: Node, way: int) -> Node:
    return widened(along(x, 0, slice(way, way + 1)))


def _split(x: Node, axis: int, count: int) -> list[Node]:
    width = int(x.shape[axis]) // count
    return [along(x, axis, slice(n * width, (n + 1) * width)) for n in range(count)]


def _activation(name: str, given: dict[str, Iterator[float]]) -> Activation:
    known = next((each for each in _ACTIVATIONS if each.lower() == name.lower()), None)
    if known is None:
        raise Unsupported(f"the activation {name} is not supported")
    options = {key: next(given[key], None) for key in _PARAMETERS.get(name.lower(), ())}
    if None in options.values():
        raise Unsupported(f"its activation {name} has no parameters")
    return functools.partial(CONVERTERS[known], **options)
