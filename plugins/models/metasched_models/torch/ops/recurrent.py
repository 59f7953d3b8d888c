"""LSTM, GRU and RNN, as scans. PyTorch's decompositions unroll them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...graph.nodes import Node, Unsupported, constant
from ...graph.tensors import along, concat, move_axis, reshape, transpose
from ...onnx.ops import recurrent as shared
from .table import converts


def _layers(
    layer: Callable[..., tuple[Node, ...]],
    gates: Sequence[int],
    x: Node,
    first: Node | Sequence[Node],
    parameters: Sequence[Node],
    has_biases: bool,
    count: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> Any:
    """`gates` has PyTorch's number for each of those that `layer` expects."""
    ways, each = 1 + is_bidirectional, 2 + 2 * has_biases
    if dropout and is_training:
        raise Unsupported("random numbers are not supported")
    if len(parameters) != count * ways * each:  # It has projections.
        return NotImplemented

    def stacked(number: int, kind: int) -> Node:
        """One of a layer's parameters, for all its directions."""
        own = parameters[number * ways * each + kind :: each][:ways]
        whole = _joined([reshape(p, (1, len(gates), -1, *p.shape[1:])) for p in own], 0)
        ordered = _joined([along(whole, 1, slice(gate, gate + 1)) for gate in gates], 1)
        return reshape(ordered, (ways, *own[0].shape))

    x, finals = move_axis(x, 1, 0) if is_batch_first else x, []
    for number in range(count):
        bias = _joined([stacked(number, 2), stacked(number, 3)], 1) if has_biases else None
        states = [first] if isinstance(first, Node) else first
        starts = (along(state, 0, slice(number * ways, (number + 1) * ways)) for state in states)
        direction = "bidirectional" if is_bidirectional else "forward"
        weights = stacked(number, 0), stacked(number, 1)
        every, *last = layer(x, *weights, bias, None, *starts, direction=direction)
        x = reshape(transpose(every, (0, 2, 1, 3)), (*x.shape[:2], ways * every.shape[-1]))
        finals.append(last)
    ends = (concat(states, 0) for states in zip(*finals, strict=True))
    return move_axis(x, 0, 1) if is_batch_first else x, *ends


def _joined(parts: Sequence[Node], axis: int) -> Node:
    """Weights stay constants."""
    values = [part.value for part in parts if part.value is not None]
    return (
        constant(np.concatenate(values, axis)) if len(values) == len(parts) else concat(parts, axis)
    )


def _relu_layer(*operands: Any, direction: str) -> tuple[Node, ...]:
    activations = [b"Relu"] * (1 + (direction == "bidirectional"))
    return shared.rnn(*operands, direction=direction, activations=activations)


converts("lstm.input")(partial(_layers, shared.lstm, (0, 3, 1, 2)))
converts("gru.input")(partial(_layers, partial(shared.gru, linear_before_reset=1), (1, 0, 2)))
converts("rnn_tanh.input")(partial(_layers, shared.rnn, (0,)))
converts("rnn_relu.input")(partial(_layers, _relu_layer, (0,)))
